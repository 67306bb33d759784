#include "runner/rehearse.h"

#include <cmath>
#include <limits>
#include <map>

#include "runner/input_error.h"

namespace scriptoptim {
namespace {

constexpr int64_t kChunkElements = 1 << 16;

// The two least and the two greatest values, each with a row that holds it. If any label or index is out of
// range, one of these is; two a side, because the outermost may be the one that the loss ignores.
std::map<double, int64_t> extremes(const at::Tensor& tensor) {
  std::map<double, int64_t> found;
  const int64_t width = tensor.numel() / tensor.size(0);
  if (width == 0) return found;
  const int64_t chunk_rows = std::max<int64_t>(1, kChunkElements / width);
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (int64_t first = 0; first < tensor.size(0); first += chunk_rows) {
    const at::Tensor chunk = tensor.slice(0, first, first + chunk_rows).to(at::kDouble).contiguous();
    const double* values = chunk.const_data_ptr<double>();
    for (int64_t i = 0, count = chunk.numel(); i < count; ++i) {
      if (!(values[i] < low || values[i] > high)) continue;
      found.try_emplace(values[i], first + i / width);
      if (found.size() > 4) found.erase(std::next(found.begin(), 2));
      if (found.size() < 2) continue;
      low = std::next(found.begin())->first;
      high = std::next(found.rbegin())->first;
    }
  }
  return found;
}

}  // namespace

void rehearse(const Team& team, Optimizer& job, const std::string& job_path, const Dataset& data,
              int64_t batch_size, DryRun::Mode mode) {
  const DryRun dry_run(job.module(), mode);
  const auto attempt = [&](const std::vector<int64_t>& rows, const std::string& circumstance) {
    try {
      if (const auto own = team.share(rows); !own.empty()) job.call("loss", {data.batch(own)});
    } catch (const std::exception& error) {
      throw InputError(data.path() + " does not fit " + job_path + ": " + message_of(error) + "\n  " +
                       circumstance);
    }
  };
  const int64_t size = std::min(batch_size, data.rows());
  attempt(row_range(0, size), "The data holds " + data.summary() + ".");

  const auto& [tensors, names, checksum] = data.file();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool is_target = i + 1 == tensors.size();
    const bool may_index = tensors[i].scalar_type() == at::kLong || tensors[i].scalar_type() == at::kInt;
    if (tensors[i].is_complex() || !(is_target || may_index)) continue;
    for (const auto& [value, row] : extremes(tensors[i])) {
      if (row < size) continue;
      // In a whole batch, since a traced model or a batch norm may take no other size.
      std::vector<int64_t> rows = row_range(0, size);
      rows.back() = row;
      attempt(rows, c10::str("That is row ", row, "."));
    }
  }

  if (const int64_t rest = data.rows() % size; rest != 0) {
    attempt(row_range(0, rest),
            c10::str("That is the last batch, of size ", rest, "; try another --batch-size."));
  }
}

}  // namespace scriptoptim
