// What the kernels share that does not depend on formats.
#pragma once

namespace scriptoptim::native::cuda {

// The run that this block works on.
SCRIPTOPTIM_INLINE const Word* find_run(const Runs& runs, int stride) {
  int low = 0, high = runs.count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (unsigned(runs.words[middle * stride]) <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return runs.words + low * stride;
}

SCRIPTOPTIM_INLINE double neutral(Fold fold) { return fold == Fold::kSum ? 0 : -infinity(); }

// Thread 0 gets the result. The order is fixed, so the same input gives the same bits.
SCRIPTOPTIM_INLINE double block_fold(Fold fold, double x) {
  constexpr int kSide = 16;
  static_assert(kSide * kSide == kThreads);
  __shared__ double all[kThreads], sides[kSide];
  all[threadIdx.x] = x;
  __syncthreads();
  if (threadIdx.x < kSide) {
    for (int i = 1; i < kSide; ++i) x = folded(fold, x, all[threadIdx.x + i * kSide]);
    sides[threadIdx.x] = x;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 1; i < kSide; ++i) x = folded(fold, x, sides[i]);
  }
  return x;
}

// Runs a form's `prepare` for the parameter with that index. Column 0 of the table is the step count.
template <int kForm>
SCRIPTOPTIM_INLINE void prepare(const Start& in, Index index, bool advance, double* facts,
                                Coefficients& out) {
  double options[Rule::kOptions + 1], scalars[Rule::kScalars + 1];
  for (int i = 0; i < Rule::kOptions && i < kMaxOptions; ++i) options[i] = in.options[i];
  if (in.rate) {
    options[in.rate_option] = in.rate_format == Format::kDouble ? *reinterpret_cast<const double*>(in.rate)
                                                                : *reinterpret_cast<const float*>(in.rate);
  }
  double* row = in.table ? in.table + index * in.width : nullptr;
  for (int i = 0; i < Rule::kScalars && i < kMaxScalars; ++i)
    scalars[i] = row ? row[in.columns[i]] : in.scalars[i];
  const double step = row ? row[0] + 1 : in.step;
  Numbers<kForm>::prepare(options, step, scalars, facts, out);
  out.grad_factor = in.grad_factor;
  out.step = Index(step);
  if (!row || !advance) return;
  row[0] = step;
  for (int i = 0; i < Rule::kScalars && i < kMaxScalars; ++i) row[in.columns[i]] = scalars[i];
}

}  // namespace scriptoptim::native::cuda
