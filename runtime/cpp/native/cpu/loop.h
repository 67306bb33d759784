// The loop of an elementwise rule whose streams have one of the usual mixes of formats, with no copy on the
// way.
#pragma once

#include "native/cpu/pass.h"

#define SCRIPTOPTIM_EACH_STREAM(s) _Pragma("GCC unroll 12") for (int s = 0; s < Part::kStreams; ++s)

namespace scriptoptim::native::cpu {

// All streams are floats, doubles, or bf16 that is rounded to the nearest or at random. Or the parameter and
// its gradient are bf16, and the master weights and the state floats.
enum class Mix { kFloats, kDoubles, kPairs, kRandomPairs, kMastered };

constexpr Format format_in(Mix mix, int stream) {
  if (mix == Mix::kMastered) return stream == kParam || stream == kGrad ? Format::kBFloat16 : Format::kFloat;
  return mix == Mix::kFloats ? Format::kFloat : mix == Mix::kDoubles ? Format::kDouble : Format::kBFloat16;
}

// The elements that fill a register as they lie in memory, in the widest stream.
template <class V, Mix kMix>
constexpr Index kAtOnce = sizeof(V) / size_of(format_in(kMix, kMaster));

// `count` is a multiple of kAtOnce. `draws` has an entry for each stream, for the element `begin`.
template <class Part, class V, Mix kMix>
__attribute__((noinline)) void update_whole(const Coefficients& in, char* const* streams, Index begin,
                                            Index count, const Draws* draws) {
  constexpr bool kPairs = kMix == Mix::kPairs || kMix == Mix::kRandomPairs;
  constexpr auto size = [](int s) { return size_of(format_in(kMix, s)); };
  constexpr auto is_widened = [](int s) { return kMix == Mix::kMastered && (s == kParam || s == kGrad); };
  // Local copies, which the compiler can see that no store touches.
  V c[Part::kCoefficients + 1];
  for (int i = 0; i < Part::kCoefficients; ++i) c[i] = splat<V>(in.value[i]);
  char* data[Part::kStreams];
  Bits counters[Part::kStreams];
  const unsigned stride = draws[kParam].stride;
  SCRIPTOPTIM_EACH_STREAM(s) {
    data[s] = streams[s] ? streams[s] + begin * size(s) : nullptr;
    counters[s] = lanes_times(2 * stride) + draws[s].first;
  }
  const V factor = splat<V>(in.grad_factor);
  const Word branches = in.branches;
  unsigned read = (in.read & Part::kEverRead) | Part::kAlwaysRead;
  unsigned written = (in.written & Part::kEverWritten) | Part::kAlwaysWritten;
  if (kMix == Mix::kMastered)
    read |= (read >> kParam & 1) << kMaster, written |= (written >> kParam & 1) << kMaster;

  const auto step = [&](Index from, Index to) __attribute__((always_inline)) {
    for (Index at = from; at < to; at += kAtOnce<V, kMix>) {
      V x[Part::kStreams], y[Part::kStreams];
      SCRIPTOPTIM_EACH_STREAM(s) {
        x[s] = !(read >> s & 1) ? V{}
               : is_widened(s)  ? load<V>(data[s], Format::kBFloat16, at)
                                : cpu::read<V>(data[s] + at * size(s));
        if constexpr (kPairs) y[s] = of_pairs(Bits(x[s]), 1), x[s] = of_pairs(Bits(x[s]), 0);
      }
      if constexpr (kMix == Mix::kMastered) x[kParam] = mastered(x[kParam], x[kMaster], Format::kBFloat16);
      x[kGrad] *= factor;
      Part::update(x, c, branches);
      if constexpr (kPairs) y[kGrad] *= factor, Part::update(y, c, branches);
      x[kMaster] = x[kParam];
      SCRIPTOPTIM_EACH_STREAM(s) {
        if (!(written >> s & 1)) continue;
        if constexpr (kMix == Mix::kPairs) x[s] = V(to_pairs(x[s], y[s]));
        if constexpr (kMix == Mix::kRandomPairs)
          x[s] = V(to_pairs_at_random(x[s], y[s], counters[s] + unsigned(at) * stride, stride));
        is_widened(s) ? write(data[s] + at * size(s), encode(Floats(x[s]), Format::kBFloat16))
                      : write(data[s] + at * size(s), x[s]);
      }
    }
  };
  // One core fetches more from memory when it reads in more places, so a long run is walked in two halves
  // at once. They lie half a page out of phase, or they would compete for the same sets of the cache.
  constexpr Index kLine = kCacheLine / size(kMaster), kPage = 4096 / size(kMaster);
  const Index half = count < 8 * kPage ? 0 : count / (2 * kPage) * kPage - kPage / 2;
  for (Index turn = 0; turn < 2 * half; turn += kLine) {
    const Index line = turn / (2 * kLine) * kLine + (turn & kLine ? half : 0);
    SCRIPTOPTIM_EACH_STREAM(s) {
      if (read >> s & 1) prefetch(data[s] + line * size(s) + 8 * kCacheLine, 1);
    }
    step(line, line + kLine);
  }
  step(2 * half, count);
}

template <class Rule, class Part, class V, Mix kMix>
void update_as(const Coefficients& in, const Streams& streams, Index begin, Index end) {
  Draws draws[Part::kStreams];
  const auto draw_from = [&](Index element) {
    for (int s = 0; kMix == Mix::kRandomPairs && s < Part::kStreams; ++s) {
      const unsigned key = key_of(in.step, streams.compact->position, Rule::hashed_name(s));
      draws[s] = {key + unsigned(streams.compact->origin + element) * stride_of(in.step), stride_of(in.step)};
    }
    return draws;
  };
  const Index rest = (end - begin) % kAtOnce<V, kMix>, last = end - rest;
  if (last > begin) update_whole<Part, V, kMix>(in, streams.data, begin, last - begin, draw_from(begin));
  if (rest == 0) return;
  // The last elements are stepped as copies, padded to a whole register.
  V padded[Part::kStreams] = {};
  char* copies[Part::kStreams];
  const auto size = [](int s) { return size_of(format_in(kMix, s)); };
  const auto has = [&](unsigned flags, int s) {
    return streams.data[s] && flags >> (s == kMaster ? kParam : s) & 1;
  };
  for (int s = 0; s < Part::kStreams; ++s) {
    copies[s] = reinterpret_cast<char*>(padded + s);
    if (has(in.read, s)) __builtin_memcpy(padded + s, streams.data[s] + last * size(s), rest * size(s));
  }
  update_whole<Part, V, kMix>(in, copies, 0, kAtOnce<V, kMix>, draw_from(last));
  for (int s = 0; s < Part::kStreams; ++s) {
    if (has(in.written, s)) __builtin_memcpy(streams.data[s] + last * size(s), padded + s, rest * size(s));
  }
}

template <class Rule, class Part, const Pass* kPass>
void update(const Coefficients& in, const Streams& streams, Index begin, Index end) {
  const auto is = [&](Mix mix) {
    const unsigned random = streams.compact ? streams.compact->random : 0;
    bool fits = (streams.data[kMaster] != nullptr) == (mix == Mix::kMastered) &&
                (mix == Mix::kRandomPairs ? random != 0 && (in.written & ~random) == 0 : random == 0);
    for (int s = 0; fits && s < Part::kStreams; ++s)
      fits = !streams.data[s] || streams.format[s] == format_in(mix, s);
    return fits;
  };
  if (is(Mix::kFloats)) return update_as<Rule, Part, Floats, Mix::kFloats>(in, streams, begin, end);
  if (is(Mix::kDoubles)) return update_as<Rule, Part, Doubles, Mix::kDoubles>(in, streams, begin, end);
  if (is(Mix::kPairs)) return update_as<Rule, Part, Floats, Mix::kPairs>(in, streams, begin, end);
  if (is(Mix::kRandomPairs)) return update_as<Rule, Part, Floats, Mix::kRandomPairs>(in, streams, begin, end);
  if (is(Mix::kMastered)) return update_as<Rule, Part, Floats, Mix::kMastered>(in, streams, begin, end);
  run_pass<Rule>(*kPass, in, streams, nullptr, begin, end);
}

}  // namespace scriptoptim::native::cpu
