// A gradient's sum of squares.
#pragma once

#include "native/cpu/formats.h"

namespace scriptoptim::native::cpu {

// Short runs are summed in their own precision and the runs in double, so the error does not grow with size.
template <class V, Format kFormat>
double sum_of_squares_as(const char* data, Index begin, Index end) {
  constexpr Index kRun = 4096;
  double total = 0;
  while (end - begin >= 4 * kLanes<V>) {
    V sums[4] = {};
    for (const Index stop = end - begin < kRun ? end : begin + kRun; stop - begin >= 4 * kLanes<V>;) {
#pragma GCC unroll 4
      for (V& sum : sums) {
        const V x = load<V>(data, kFormat, begin);
        sum = fma(x, x, sum);
        begin += kLanes<V>;
      }
    }
    const V sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (int i = 0; i < kLanes<V>; ++i) total += sum[i];
  }
  V padded[4] = {};
  __builtin_memcpy(padded, data + begin * size_of(kFormat), (end - begin) * size_of(kFormat));
  for (Index at = 0; at < end - begin; at += kLanes<V>) {
    const V x = load<V>(reinterpret_cast<const char*>(padded), kFormat, at);
    for (int i = 0; i < kLanes<V>; ++i) total += static_cast<double>(x[i]) * x[i];
  }
  return total;
}

inline double sum_of_squares(const char* data, Format format, Index begin, Index end) {
  if (format == Format::kFloat) return sum_of_squares_as<Floats, Format::kFloat>(data, begin, end);
  if (format == Format::kDouble) return sum_of_squares_as<Doubles, Format::kDouble>(data, begin, end);
  if (format == Format::kHalf) return sum_of_squares_as<Floats, Format::kHalf>(data, begin, end);
  return sum_of_squares_as<Floats, Format::kBFloat16>(data, begin, end);
}

}  // namespace scriptoptim::native::cpu
