#include "deploy/predictor.h"

#include <algorithm>

#include "common/output.h"
#include "data/widths.h"

namespace scriptoptim {
namespace {

// Whether `other` is `tensor` with its first entry along `axis` put last.
bool is_rotated(const at::Tensor& other, const at::Tensor& tensor, int64_t axis) {
  if (other.sizes() != tensor.sizes()) return false;
  const at::Tensor before = tensor.to_dense().to(at::kComplexDouble),
                   after = other.to_dense().to(at::kComplexDouble);
  const auto distance = [&](const at::Tensor& from) { return after.sub(from).abs().nansum().item<double>(); };
  return distance(before.roll(-1, axis)) <= distance(before) / 10;
}

}  // namespace

Predictor::Predictor(Optimizer& job, Dataset& data, int64_t batch_size)
    : job_(job), data_(data), model_(job) {
  choose_widths(job, data, /*has_target=*/false,
                [&] { return outputs(row_range(0, std::min(batch_size, data.rows()))).at(0).second; });
}

Outputs Predictor::outputs(std::span<const int64_t> rows) {
  const Batch batch = data_.batch(rows);
  const c10::IValue output = model_.forward(std::span(batch).first(batch.size() - skips_last_));
  // A model that computes its own loss may give its predictions if it gets no target.
  if (!skips_last_ && !has_criterion(job_) && output.isTensor() && output.toTensor().dim() == 0 &&
      forward_arguments(job_)[batch.size() - 1].default_value()) {
    skips_last_ = true;
    return outputs(rows);
  }
  return named_outputs(output);
}

// Any axis may happen to be as long as the batch. That of the rows grows with one more row or, in a trace
// that takes only one size, moves with the rows.
std::vector<std::optional<int64_t>> Predictor::axes_of_rows(const Outputs& found,
                                                            std::span<const int64_t> rows) {
  std::vector<int64_t> more(rows.begin(), rows.end());
  more.push_back(rows.front());
  std::optional<Outputs> longer = tried(more);
  // Such a trace need not fail on another size: it may cut the batch down to its own.
  const auto size_of = [](const Outputs::value_type& output) { return output.second.numel(); };
  if (longer && std::ranges::equal(*longer, found, {}, size_of, size_of)) longer.reset();
  const std::optional<Outputs> rotated = longer ? std::nullopt : tried({more.begin() + 1, more.end()});
  std::vector<std::optional<int64_t>> axes;
  for (const auto& [name, tensor] : found) {
    const at::Tensor grown = longer ? output_named(*longer, name) : at::Tensor();
    const at::Tensor moved = rotated ? output_named(*rotated, name) : at::Tensor();
    std::vector<int64_t> fitting;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (tensor.size(axis) != std::ssize(rows)) continue;
      std::vector<int64_t> sizes = tensor.sizes().vec();
      ++sizes[axis];
      if (longer ? grown.defined() && grown.sizes() == sizes
                 : moved.defined() && is_rotated(moved, tensor, axis))
        fitting.push_back(axis);
    }
    // Of one row, all axes that fit give the same bytes.
    if (fitting.size() > 1 && rows.size() > 1)
      throw std::runtime_error("no trial shows which axis of the output " + in_quotes(name) +
                               " has the rows");
    axes.push_back(fitting.empty() ? std::nullopt : std::optional(fitting.front()));
  }
  return axes;
}

std::optional<Outputs> Predictor::tried(const std::vector<int64_t>& rows) try {
  const DryRun dry_run(job_.module(), DryRun::Mode::Evaluation);
  return outputs(rows);
} catch (const std::exception&) {
  return std::nullopt;
}

}  // namespace scriptoptim
