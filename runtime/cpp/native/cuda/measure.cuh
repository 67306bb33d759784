// What comes before an update when the host is not to wait: the norm, the verdict on it, and the counts.
// These serve every format, so they are compiled without SCRIPTOPTIM_FORMATS.
#pragma once

#ifndef SCRIPTOPTIM_FORMATS

namespace scriptoptim::native::cuda {

template <Format kFormat, bool kWhole>
SCRIPTOPTIM_INLINE double squares_from(const char* data, Index start, Index end, bool poison) {
  using Value = typename Codec<kFormat>::Value;
  constexpr int kWidth = 16 / size_of(kFormat);
  Value sum = 0, zero = 0;
#pragma unroll(kWhole ? 8 : 1)
  for (int unit = 0; unit < kNormChunk / (kThreads * kWidth); ++unit) {
    const auto place = Place<kWidth>::from(start + (unit * kThreads + threadIdx.x) * kWidth, end, kWhole);
    if (place.count == 0) break;
    Value g[kWidth];
    load<kFormat>(data, nullptr, place, g);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      sum = fma(g[k], g[k], sum);
      zero = fma(g[k], Value(0), zero);
    }
  }
  return poison ? sum + zero : sum;
}

template <Format kFormat>
SCRIPTOPTIM_INLINE double own_squares(const Word* run, bool poison) {
  const Index start = Index(blockIdx.x - unsigned(run[0])) * kNormChunk, end = run[1];
  const char* data = reinterpret_cast<const char*>(run[2]);
  return run[2] % 16 == 0 && start + kNormChunk <= end
             ? squares_from<kFormat, true>(data, start, end, poison)
             : squares_from<kFormat, false>(data, start, end, poison);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_square(SCRIPTOPTIM_ARGUMENT Square in) {
  const Word* run = find_run(in.runs, 3);
  const Format format = Format(run[0] >> 32);
  const double total =
      block_fold(Fold::kSum, format == Format::kFloat    ? own_squares<Format::kFloat>(run, in.poison)
                             : format == Format::kDouble ? own_squares<Format::kDouble>(run, in.poison)
                             : format == Format::kHalf   ? own_squares<Format::kHalf>(run, in.poison)
                                                         : own_squares<Format::kBFloat16>(run, in.poison));
  if (threadIdx.x == 0) in.partials[blockIdx.x] = total;
}

// One block. The factor is `clip_factor`'s, in scripted/control.py.
extern "C" __global__ void __launch_bounds__(kThreads) so_judge(SCRIPTOPTIM_ARGUMENT Judge in) {
  double sum = 0;
  for (Index i = threadIdx.x; i < in.count; i += kThreads) sum += in.partials[i];
  sum = block_fold(Fold::kSum, sum);
  if (threadIdx.x != 0) return;
  const double scale = !in.scale                            ? in.grad_scale
                       : in.scale_format == Format::kDouble ? *reinterpret_cast<const double*>(in.scale)
                                                            : *reinterpret_cast<const float*>(in.scale);
  const double shrink = in.limit < 0 ? 1 : in.limit / (sqrt(sum) / scale + 1e-6);
  // A step that GradScaler withholds is not counted, as when the host reads its flag.
  const bool withheld = in.found_inf && *in.found_inf != 0,
             skipped = !withheld && in.skip_nonfinite && sum != sum;
  *in.verdict = {sqrt(sum) / scale, (shrink > 1 ? 1 : shrink) / scale, withheld || skipped};
  if (!in.tally) return;
  in.tally->applied += !in.verdict->skip;
  in.tally->skipped += skipped;
  in.tally->last_skipped = in.verdict->skip;
}

// One thread for each parameter of an elementwise rule.
extern "C" __global__ void __launch_bounds__(kThreads) so_prepare(SCRIPTOPTIM_ARGUMENT Prepare in) {
  const int position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= in.count || in.start.verdict->skip) return;
  double facts[kMaxFacts] = {};
  prepare<0>(in.start, in.indices[position], in.advances, facts, in.prepared[in.indices[position]]);
}

}  // namespace scriptoptim::native::cuda

#endif
