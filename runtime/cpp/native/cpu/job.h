// Takes one tensor through the stages of its form.
//
// A pass is cut into shares that depend on the shape alone, and their results are folded in order. So the
// bits do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "native/batches.h"
#include "native/cpu/parallel.h"
#include "native/extents.h"

namespace scriptoptim::native::cpu {

// The nearest place, at or before `element`, where a range may begin or end.
inline Index block_start(const Streams& streams, Index element) {
  const bool coded = streams.compact && streams.compact->width > 0;
  return coded ? element - element % streams.compact->width % kBlock : element;
}

constexpr double neutral(Fold fold) {
  return fold == Fold::kSum ? 0 : -std::numeric_limits<double>::infinity();
}

class Job {
 public:
  Job(const Kernel& kernel, const Form& form, const Given& given, const Streams& streams,
      const Extents& extents)
      : form(form),
        extents(extents),
        kernel_(kernel),
        given_(given),
        streams_(streams),
        doubles_(streams.format[kParam] == Format::kDouble) {
    std::copy_n(extents.of, 3, facts);
    facts[kDtypeFact] = double(doubles_ ? c10::kDouble : c10::kFloat);
  }

  // With `parallel`, threads share each pass.
  void run(bool parallel) {
    for (int stage = 0; stage < form.stages; ++stage) run_stage(stage, parallel);
  }

  void run_stage(int stage, bool parallel) {
    if (stage == 0 && form.array_count > 0) arrays_.reset(new char[offset(form.array_count) + kCacheLine]);
    prepare();
    for (int i = 0; i < form.pass_count; ++i) {
      if (form.passes[i].stage == stage && coefficients_.passes >> i & 1) run_pass(form.passes[i], parallel);
    }
  }

  const Coefficients& prepare() {
    std::copy_n(given_.scalars, kMaxScalars, scalars);
    form.prepare(given_.options, given_.step, scalars, facts, coefficients_);
    coefficients_.grad_factor = given_.grad_factor;
    coefficients_.step = Index(given_.step);
    return coefficients_;
  }

  const Form& form;
  const Extents extents;
  double facts[kMaxFacts] = {};
  double scalars[kMaxScalars];

 private:
  // A share's terms for the elements of an array that another share has terms for too.
  struct Edge {
    int operand;
    Index first;
    std::vector<double> totals;
  };

  struct Share {
    double numbers[kMaxOperands];
    std::vector<Edge> edges;
  };

  Index offset(int array) const { return extents.offset(form.array_axes, array, doubles_ ? 8 : 4); }

  void store(const Operand& operand, Index first, const double* totals, Index count) {
    char* array = arrays_.get() + offset(operand.place);
    doubles_ ? void(std::copy_n(totals, count, reinterpret_cast<double*>(array) + first))
             : void(std::copy_n(totals, count, reinterpret_cast<float*>(array) + first));
  }

  void run_pass(const Pass& pass, bool parallel) {
    const Index count = extents.count(pass.axes);
    const int operands = pass.inputs + pass.outputs;
    Array arrays[kMaxOperands];
    Index size = 16384;
    for (int k = 0; k < operands; ++k) {
      const Operand& operand = pass.operands[k];
      const Spread spread = extents.spread(pass.axes, operand.axes);
      arrays[k] = {operand.axes ? arrays_.get() + offset(operand.place) : nullptr, spread, 0};
      // Each share has totals for all the columns, which must be few beside its terms.
      if (operand.fold != Fold::kNone && spread.times > 1)
        size = std::max(size, 64 * spread.length * spread.repeat);
    }
    const auto bound = [&](Index share) {
      return share * size >= count ? count : block_start(streams_, share * size);
    };
    const Index share_count = divided_up(count, size);
    Share only;
    std::vector<Share> several(share_count > 1 ? share_count : 0);
    Share* shares = share_count > 1 ? several.data() : &only;
    parallel_for(share_count, parallel ? 1 : share_count, [&](std::int64_t first, std::int64_t last) {
      for (Index turn = first; turn < last; ++turn) {
        const Index i = backwards_ ? first + last - 1 - turn : turn;
        run_share(pass, arrays, bound(i), bound(i + 1), shares[i]);
      }
    });
    if (count == extents.count(7)) backwards_ = !backwards_;
    for (int k = pass.inputs; k < operands; ++k) {
      if (pass.operands[k].fold != Fold::kNone) fold_shares(pass.operands[k], k, shares, share_count);
    }
  }

  void run_share(const Pass& pass, const Array* given, Index begin, Index end, Share& share) {
    const int operands = pass.inputs + pass.outputs;
    Array arrays[kMaxOperands];
    std::copy_n(given, operands, arrays);
    std::vector<double> totals[kMaxOperands];
    // So many terms in a row go into so many elements of the array, and into no others.
    const auto width = [&](int k) { return arrays[k].spread.times > 1 ? arrays[k].spread.length : 1; };
    const auto period = [&](int k) { return arrays[k].spread.repeat * arrays[k].spread.times * width(k); };
    for (int k = pass.inputs; k < operands; ++k) {
      const Operand& operand = pass.operands[k];
      if (operand.fold == Fold::kNone) continue;
      arrays[k].data = reinterpret_cast<char*>(&(share.numbers[k] = neutral(operand.fold)));
      if (!operand.axes) continue;
      arrays[k].first = begin / period(k) * width(k);
      totals[k].assign(divided_up(end, period(k)) * width(k) - arrays[k].first, neutral(operand.fold));
      arrays[k].data = reinterpret_cast<char*>(totals[k].data());
    }
    kernel_.run_pass(pass, coefficients_, streams_, arrays, begin, end);
    for (int k = pass.inputs; k < operands; ++k) {
      Index from = 0, to = totals[k].size();
      const auto keep = [&](Index at) {
        share.edges.push_back(
            {k, arrays[k].first + at, {totals[k].data() + at, totals[k].data() + at + width(k)}});
      };
      if (from < to && begin % period(k) != 0) keep(0), from = width(k);
      if (from < to && end % period(k) != 0) keep(to -= width(k));
      if (from < to) store(pass.operands[k], arrays[k].first + from, totals[k].data() + from, to - from);
    }
  }

  void fold_shares(const Operand& operand, int k, Share* shares, Index count) {
    if (!operand.axes) {
      double total = neutral(operand.fold);
      for (Index i = 0; i < count; ++i) total = folded(operand.fold, total, shares[i].numbers[k]);
      facts[operand.place] = total;
      return;
    }
    Edge* open = nullptr;
    const auto close = [&] {
      if (open) store(operand, open->first, open->totals.data(), open->totals.size());
    };
    for (Index i = 0; i < count; ++i) {
      for (Edge& edge : shares[i].edges) {
        if (edge.operand != k) continue;
        if (!open || open->first != edge.first) {
          close();
          open = &edge;
          continue;
        }
        for (std::size_t j = 0; j < edge.totals.size(); ++j)
          open->totals[j] = folded(operand.fold, open->totals[j], edge.totals[j]);
      }
    }
    close();
  }

  const Kernel& kernel_;
  const Given& given_;
  const Streams& streams_;
  const bool doubles_;
  // A pass begins where the last one ended, with what is still in the cache.
  bool backwards_ = false;
  Coefficients coefficients_;
  std::unique_ptr<char[]> arrays_;
};

}  // namespace scriptoptim::native::cpu
