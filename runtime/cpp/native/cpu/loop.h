// The loop of an elementwise rule whose streams have one format, with no copy on the way.
#pragma once

#include "native/cpu/pass.h"

#define SCRIPTOPTIM_EACH_STREAM(s) _Pragma("GCC unroll 12") for (int s = 0; s < Part::kStreams; ++s)

namespace scriptoptim::native::cpu {

// `count` is a whole number of registers as they lie in memory.
template <class Part, class V, Format kFormat>
__attribute__((noinline)) void update_whole(const Coefficients& in, char* const* streams, Index begin,
                                            Index count) {
  // Local copies, which the compiler can see that no store touches.
  V c[Part::kCoefficients + 1];
  for (int i = 0; i < Part::kCoefficients; ++i) c[i] = splat<V>(in.value[i]);
  constexpr Index kSize = size_of(kFormat);
  char* data[Part::kStreams];
  SCRIPTOPTIM_EACH_STREAM(s) data[s] = streams[s] ? streams[s] + begin * kSize : nullptr;
  const V factor = splat<V>(in.grad_factor);
  const Word branches = in.branches;
  const unsigned read = (in.read & Part::kEverRead) | Part::kAlwaysRead;
  const unsigned written = (in.written & Part::kEverWritten) | Part::kAlwaysWritten;

  const auto step = [&](Index from, Index to) __attribute__((always_inline)) {
    constexpr bool kPairs = kFormat == Format::kBFloat16;
    for (Index at = from * kSize; at < to * kSize; at += sizeof(V)) {
      V x[Part::kStreams], y[Part::kStreams];
      SCRIPTOPTIM_EACH_STREAM(s) {
        x[s] = read >> s & 1 ? cpu::read<V>(data[s] + at) : V{};
        if constexpr (kPairs) y[s] = of_pairs(Bits(x[s]), 1), x[s] = of_pairs(Bits(x[s]), 0);
      }
      x[kGrad] *= factor;
      Part::update(x, c, branches);
      if constexpr (kPairs) y[kGrad] *= factor, Part::update(y, c, branches);
      SCRIPTOPTIM_EACH_STREAM(s) {
        if (!(written >> s & 1)) continue;
        if constexpr (kPairs) x[s] = V(to_pairs(x[s], y[s]));
        write(data[s] + at, x[s]);
      }
    }
  };
  // One core fetches more from memory when it reads in more places, so a long run is walked in two halves
  // at once. They lie half a page out of phase, or they would compete for the same sets of the cache.
  constexpr Index kLine = kCacheLine / kSize, kPage = 4096 / kSize;
  const Index half = count < 8 * kPage ? 0 : count / (2 * kPage) * kPage - kPage / 2;
  for (Index turn = 0; turn < 2 * half; turn += kLine) {
    const Index line = turn / (2 * kLine) * kLine + (turn & kLine ? half : 0);
    SCRIPTOPTIM_EACH_STREAM(s) {
      if (read >> s & 1) prefetch(data[s] + line * kSize + 8 * kCacheLine, 1);
    }
    step(line, line + kLine);
  }
  step(2 * half, count);
}

template <class Part, class V, Format kFormat>
void update_as(const Coefficients& in, const Streams& streams, Index begin, Index end) {
  constexpr Index kAtOnce = sizeof(V) / size_of(kFormat);
  const Index rest = (end - begin) % kAtOnce, bytes = rest * size_of(kFormat);
  if (end - rest > begin) update_whole<Part, V, kFormat>(in, streams.data, begin, end - rest - begin);
  if (rest == 0) return;
  // The last elements are stepped as copies, padded to a whole register.
  V padded[Part::kStreams] = {};
  char* copies[Part::kStreams];
  const auto tail = [&](int s) { return streams.data[s] + end * size_of(kFormat) - bytes; };
  for (int s = 0; s < Part::kStreams; ++s) {
    copies[s] = reinterpret_cast<char*>(padded + s);
    if (in.read >> s & 1) __builtin_memcpy(padded + s, tail(s), bytes);
  }
  update_whole<Part, V, kFormat>(in, copies, 0, kAtOnce);
  for (int s = 0; s < Part::kStreams; ++s) {
    if (in.written >> s & 1) __builtin_memcpy(tail(s), padded + s, bytes);
  }
}

template <class Rule, class Part, const Pass* kPass>
void update(const Coefficients& in, const Streams& streams, Index begin, Index end) {
  Format all = streams.compact ? Format::kAbsent : streams.format[kParam];
  for (int s = 0; s < Part::kStreams; ++s) {
    if (streams.data[s] && streams.format[s] != all) all = Format::kAbsent;
  }
  if (all == Format::kFloat) return update_as<Part, Floats, Format::kFloat>(in, streams, begin, end);
  if (all == Format::kDouble) return update_as<Part, Doubles, Format::kDouble>(in, streams, begin, end);
  if (all == Format::kBFloat16) return update_as<Part, Floats, Format::kBFloat16>(in, streams, begin, end);
  run_pass<Rule>(*kPass, in, streams, nullptr, begin, end);
}

}  // namespace scriptoptim::native::cpu
