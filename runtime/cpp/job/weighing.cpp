#include "job/weighing.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <cmath>

#include "common/input_error.h"
#include "data/extremes.h"
#include "data/random.h"
#include "job/dry_run.h"
#include "job/rows_apart.h"

namespace scriptoptim {
namespace {

using RowLists = std::vector<std::vector<int64_t>>;

// The likeliest first, since a trial in which every label counts cannot tell the means apart.
constexpr Weighing kWeighings[] = {Weighing::WeightedLabels, Weighing::Labels, Weighing::Rows, Weighing::Sum};
constexpr size_t kSum = std::size(kWeighings) - 1;
// How far random numbers may move a result, in standard deviations.
constexpr double kDeviations = 4.5;

// A loss and some elements of each of its gradients. An untrained classifier gives every row much the same
// loss, so that any weights would fit the losses alone.
struct Measurement {
  std::array<at::Tensor, 2> values;
  // Of those means, if the model draws random numbers.
  std::array<double, 2> variances = {};
  std::array<double, std::size(kWeighings)> weights = {};
};

at::Tensor sample_of(const c10::IValue& grads) {
  constexpr int64_t kEach = 256;
  const at::Tensor sample = at::zeros({std::ssize(grads.toListRef()), kEach}, at::kDouble);
  for (int64_t i = 0; i < sample.size(0); ++i) {
    if (grads.toListRef()[i].isNone()) continue;
    at::Tensor grad = grads.toListRef()[i].toTensor();
    if (grad.is_sparse()) grad = grad._values().sum(0);
    if (grad.is_complex()) grad = at::view_as_real(grad.resolve_conj());
    // An odd stride, so as not to stay in one column.
    const at::Tensor some = grad.flatten().slice(0, 0, grad.numel(), (grad.numel() + kEach - 1) / kEach | 1);
    sample[i].narrow(0, 0, some.numel()).copy_(some);
  }
  return sample.flatten();
}

// The parameters' dtypes do not show a trace made under autocast, but its gradients' digits do.
bool looks_like_halves(const at::Tensor& gradients) {
  const at::Tensor values = gradients.masked_select(gradients.ne(0));
  const at::Tensor short_ones =
      values.eq(values.to(at::kBFloat16)).logical_or(values.eq(values.to(at::kHalf)));
  return 2 * short_ones.sum().item<int64_t>() > values.numel();
}

double squared(const at::Tensor& values) { return values.square().sum().item<double>(); }

class Trials {
 public:
  Trials(const Optimizer& job, const Dataset& data)
      : job_(job), data_(data), forward_(with_rows_apart(model_of(job).get_method("forward"))) {}

  // Whether the model takes these parts and their whole. With `joins_outputs` it gets only the parts.
  bool add(const RowLists& parts, bool joins_outputs) try {
    std::vector<int64_t> all = parts[0];
    all.insert(all.end(), parts[1].begin(), parts[1].end());
    const Measurement whole = measure(joins_outputs ? parts : RowLists{all});
    const Measurement first = measure({parts[0]}), second = measure({parts[1]});
    // As when no label of these rows counts, or one holds a NaN.
    if (!std::isfinite(squared(whole.values[0]) + squared(whole.values[1]))) return true;
    greatest_loss_ = std::max(greatest_loss_, std::sqrt(squared(whole.values[0])));
    for (size_t way = 0; way < std::size(kWeighings); ++way) compare(way, whole, {&first, &second});
    return true;
  } catch (const DataLost&) {
    throw;
  } catch (const std::exception& error) {
    failure_ = message_of(error);
    return false;
  }

  // Under much noise a mean and the sum both fit, until there are enough trials.
  bool is_undecided() const { return fits(kSum) && first_fit() != kSum; }

  Weighing result() const {
    // So near its minimum, rounding may be all that is left of a loss.
    constexpr double kTiny = 1e-6;
    if (is_undecided() || (!first_fit() && greatest_loss_ < kTiny)) return without_evidence();
    if (const std::optional<size_t> way = first_fit()) return kWeighings[*way];
    throw InputError(
        "on a trial, the loss of some rows was not the sum of their parts' losses, nor their mean by rows or "
        "by the labels that a cross-entropy counts");
  }

 private:
  struct Tally {
    // Sums of squares, each relative to the size of what was compared.
    double misfit = 0;
    double allowed = 0;
    // Of the loss alone: a plain sum, in which noise cancels and a wrong weighing does not.
    double bias = 0;
    double bias_of_rounding = 0;
    double variance_of_bias = 0;
  };

  bool fits(size_t way) const {
    return std::ranges::all_of(tallies_[way], [](const Tally& tally) {
      return tally.misfit <= tally.allowed &&
             std::abs(tally.bias) <= tally.bias_of_rounding + kDeviations * std::sqrt(tally.variance_of_bias);
    });
  }

  std::optional<size_t> first_fit() const {
    for (size_t way = 0; way < std::size(kWeighings); ++way) {
      if (fits(way)) return way;
    }
    return std::nullopt;
  }

  Measurement measure(const RowLists& pieces) {
    constexpr int64_t kRepeats = 8;
    Measurement found;
    std::array<std::vector<at::Tensor>, 2> runs;
    at::Generator generator = at::globalContext().defaultGenerator(data_.device());
    for (bool drew = true; drew && std::ssize(runs[0]) < kRepeats;) {
      generator.set_current_seed(++seed_);
      const at::Tensor before = generator.get_state();
      const auto values = run(pieces, found);
      for (const size_t i : {0, 1}) runs[i].push_back(values[i]);
      drew = !generator.get_state().equal(before);
    }
    for (const size_t i : {0, 1}) {
      const at::Tensor all = at::stack(runs[i]);
      found.values[i] = all.mean(0);
      if (all.size(0) > 1)
        found.variances[i] = squared(all - found.values[i]) / (all.size(0) * (all.size(0) - 1));
    }
    in_halves_ |= looks_like_halves(runs[1].front());
    // peft keeps an adapter in float32, whatever its base is.
    for (const at::Tensor& param : model_of(job_).parameters()) in_halves_ |= param.element_size() == 2;
    return found;
  }

  std::array<at::Tensor, 2> run(const RowLists& pieces, Measurement& found) const {
    const DryRun dry_run(job_.module(), DryRun::Mode::Training);
    const LabelWatch watch;
    Batch batch;
    c10::IValue output;
    int64_t rows = 0;
    for (const std::vector<int64_t>& piece : pieces) {
      Batch next = data_.batch(piece);
      const c10::IValue given = forward_of(job_, inputs_of(job_, next), forward_.get());
      output = batch.empty() ? given : at::cat({output.toTensor(), given.toTensor()});
      if (!batch.empty()) next.back() = at::cat({batch.back(), next.back()});
      batch = next;
      rows += std::ssize(piece);
    }
    const at::Tensor loss = loss_from(job_, output, batch);
    for (size_t way = 0; way < std::size(kWeighings); ++way)
      found.weights[way] = weight_of(kWeighings[way], watch.losses(), rows);
    return {loss.detach().flatten().to(c10::kCPU, at::kDouble),
            sample_of(job_.call("_gradients_of", {loss}))};
  }

  void compare(size_t way, const Measurement& whole, std::array<const Measurement*, 2> parts) {
    // Another size of batch sums in another order, and may tip a ReLU. A GPU multiplies with 10 bits.
    const double rounding = in_halves_ ? 0.1 : data_.device().is_cpu() ? 0.003 : 0.03;
    const double total = way == kSum ? 1 : parts[0]->weights[way] + parts[1]->weights[way];
    for (const size_t i : {0, 1}) {
      at::Tensor rest = whole.values[i];
      double size = squared(rest), variance = whole.variances[i];
      for (const Measurement* part : parts) {
        if (part->weights[way] == 0) continue;
        const double share = part->weights[way] / total;
        rest = rest - part->values[i] * share;
        size += squared(part->values[i]) * share * share;
        variance += part->variances[i] * share * share;
      }
      if (size == 0) continue;
      Tally& tally = tallies_[way][i];
      tally.misfit += squared(rest) / size;
      tally.allowed += rounding * rounding + kDeviations * kDeviations * variance / size;
      if (i != 0) continue;
      tally.bias += rest.item<double>();
      tally.bias_of_rounding += rounding * std::sqrt(size);
      tally.variance_of_bias += variance;
    }
  }

  Weighing without_evidence() const {
    const torch::jit::Module criterion = job_.module().attr("criterion").toModule();
    if (criterion.type()->name()->qualifiedName().starts_with("__torch__.torch.nn.modules.loss."))
      return criterion.attr("reduction").toStringRef() == "sum" ? Weighing::Sum : Weighing::WeightedLabels;
    throw InputError("no trial shows whether the loss is a sum or a mean, since " +
                     (failure_.empty() ? "it was nearly 0, NaN or noise in each"
                                       : "the model takes no other size of batch: " + failure_));
  }

  const Optimizer& job_;
  const Dataset& data_;
  const std::unique_ptr<torch::jit::Function> forward_;
  // For each weighing, of the loss and of the gradients.
  std::array<std::array<Tally, 2>, std::size(kWeighings)> tallies_ = {};
  uint64_t seed_ = 0;
  double greatest_loss_ = 0;
  bool in_halves_ = false;
  std::string failure_;
};

}  // namespace

double weight_of(Weighing weighing, const std::vector<LabelLoss>& losses, int64_t rows) {
  if (weighing == Weighing::Sum) return 1;
  if (weighing == Weighing::Rows || losses.empty()) return static_cast<double>(rows);
  double total = 0;
  for (const LabelLoss& loss : losses)
    total += weighing == Weighing::Labels ? loss.count() : loss.weighted_count();
  return total / static_cast<double>(losses.size());
}

Weighing find_weighing(const Optimizer& job, const Dataset& data, int64_t batch_size) {
  constexpr int64_t kLeastOfEachKind = 3, kMostTrials = 100, kMostRows = 8;
  // Padding and ignored labels may be rare, so each of these rows gets a trial.
  const std::vector<int64_t> extreme = extreme_rows(data);
  const int64_t size = std::clamp<int64_t>(batch_size, 2, kMostRows);
  // Unequal parts tell the means apart best, and equal ones a mean from a sum.
  const int64_t unequal = std::max(kLeastOfEachKind, std::ssize(extreme));
  Trials trials(job, data);
  for (int64_t trial = 0;
       trial < unequal + kLeastOfEachKind || (trials.is_undecided() && trial < kMostTrials); ++trial) {
    const auto drawn = [&](int64_t first, int64_t second) {
      RowLists parts(2);
      for (int64_t i = 0; i < first + second; ++i)
        parts[i >= first].push_back(shuffled(i % data.rows(), data.rows(), trial));
      if (trial < std::ssize(extreme)) parts[0][0] = extreme[trial];
      return parts;
    };
    // A model may need two rows or more, and a trace just the size that it was made with.
    const int64_t first = trial < unequal ? 1 : size / 2;
    if (trials.add(drawn(first, size - first), false) || trials.add(drawn(2, 4), false)) continue;
    if (has_criterion(job)) trials.add(drawn(batch_size, batch_size), /*joins_outputs=*/true);
  }
  return trials.result();
}

}  // namespace scriptoptim
