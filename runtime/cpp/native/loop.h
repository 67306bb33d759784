// The fixed loop around a generated rule: loads, stores, half precision and master weights.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "native/abi.h"
#include "native/prefetch.h"

#define SCRIPTOPTIM_INLINE inline __attribute__((always_inline))

namespace scriptoptim::native {
namespace {

template <class T>
using Vec = at::vec::Vectorized<T>;

// The operators that generated code needs beside Vectorized's own.

template <class V>
SCRIPTOPTIM_INLINE V sign(const V& x) {
  return x.gt(V(0)) - x.lt(V(0));
}

// As torch's: exact at both ends.
template <class V>
SCRIPTOPTIM_INLINE V lerp(const V& from, const V& to, const V& weight) {
  const V near = weight.abs() < V(0.5);
  return at::vec::fmadd(V::blendv(weight - V(1), weight, near), to - from, V::blendv(to, from, near));
}

template <class V>
SCRIPTOPTIM_INLINE V lerp(const V& from, const V& to, const V& weight, bool near) {
  return near ? at::vec::fmadd(weight, to - from, from) : at::vec::fmadd(weight - V(1), to - from, to);
}

// One register's worth of each stream, at one offset.
template <class T>
struct Lanes {
  T* const* data;
  std::int64_t offset;

  SCRIPTOPTIM_INLINE Vec<T> load(int stream) const { return Vec<T>::loadu(data[stream] + offset); }
  SCRIPTOPTIM_INLINE void store(int stream, const Vec<T>& value) const { value.store(data[stream] + offset); }
};

// `count` is a multiple of the register's width.
template <class Rule, class T>
__attribute__((noinline)) void update_whole(const Coefficients& in, T* const* streams, std::int64_t count) {
  // Local copies, which the compiler can see that no store touches.
  Vec<T> values[Rule::kCoefficients + 1];
  for (int i = 0; i < Rule::kCoefficients; ++i) values[i] = Vec<T>(static_cast<T>(in.value[i]));
  T* data[Rule::kStreams];
  std::copy_n(streams, Rule::kStreams, data);
  const Vec<T> factor(static_cast<T>(in.grad_factor));
  const std::uint64_t branches = in.branches;
  const std::uint32_t read = in.read, written = in.written;
  const auto step = [&](std::int64_t begin, std::int64_t end) __attribute__((always_inline)) {
    for (std::int64_t offset = begin; offset < end; offset += Vec<T>::size()) {
      const Lanes<T> lanes{data, offset};
      Rule::update(lanes, lanes.load(kGrad) * factor, values, branches, read, written);
    }
  };
  // One core fetches more from memory when it reads in more places, so a long run is walked in two halves
  // at once. They lie half a page out of phase, or they would compete for the same sets of the cache.
  constexpr std::int64_t kLine = kCacheLine / sizeof(T), kPage = 4096 / sizeof(T);
  const std::int64_t half = count < 8 * kPage ? 0 : count / (2 * kPage) * kPage - kPage / 2;
  for (std::int64_t first = 0; first < half; first += kLine) {
    for (const std::int64_t line : {first, half + first}) {
#pragma GCC unroll 12
      for (int i = 0; i < Rule::kStreams; ++i) {
        if (read >> i & 1) prefetch(data[i] + line + 8 * kLine, 1);
      }
      step(line, line + kLine);
    }
  }
  step(2 * half, count);
}

template <class Half>
void widen_as(const char* from, float* to, std::int64_t count) {
  const auto* halves = reinterpret_cast<const Half*>(from);
  std::int64_t i = 0;
  for (; i + Vec<float>::size() <= count; i += Vec<float>::size()) {
    Vec<float> wide;
    if constexpr (std::is_same_v<Half, c10::Half>) {
      at::vec::load_fp32_from_fp16(halves + i, wide);
    } else {
      at::vec::load_fp32_from_bf16(halves + i, wide);
    }
    wide.store(to + i);
  }
  for (; i < count; ++i) to[i] = halves[i];
}

template <class Half>
void narrow_as(const float* from, char* to, std::int64_t count) {
  auto* halves = reinterpret_cast<Half*>(to);
  constexpr std::int64_t kWidth = Vec<float>::size();
  std::int64_t i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    at::vec::convert_from_float<Half>(Vec<float>::loadu(from + i), Vec<float>::loadu(from + i + kWidth))
        .store(halves + i);
  }
  for (; i < count; ++i) halves[i] = from[i];
}

template <class T>
void widen(const char* from, Type type, T* to, std::int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == Type::kHalf) return widen_as<c10::Half>(from, to, count);
    if (type == Type::kBFloat16) return widen_as<c10::BFloat16>(from, to, count);
  }
  std::memcpy(to, from, count * sizeof(T));
}

template <class T>
void narrow(const T* from, Type type, char* to, std::int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == Type::kHalf) return narrow_as<c10::Half>(from, to, count);
    if (type == Type::kBFloat16) return narrow_as<c10::BFloat16>(from, to, count);
  }
  std::memcpy(to, from, count * sizeof(T));
}

constexpr std::int64_t kBlock = 256;

// Replaces each parameter by its master weight, unless someone else has written the parameter since.
template <class T>
void take_masters(T* params, Type type, const T* masters, std::int64_t count) {
  alignas(64) char halves[kBlock * sizeof(T)];
  alignas(64) T rounded[kBlock];
  narrow(masters, type, halves, count);
  widen(halves, type, rounded, count);
  for (std::int64_t i = 0; i < count; ++i) {
    const T master = masters[i], param = params[i];
    params[i] = rounded[i] == param ? master : param;
  }
}

// For halves, and for a run's last elements: steps copies on the stack, padded to whole registers.
template <class Rule, class T>
void update_staged(const Coefficients& in, const Streams& streams, std::int64_t begin, std::int64_t count) {
  alignas(64) T stage[Rule::kStreams][kBlock];
  T* data[Rule::kStreams];
  const auto at = [&](int i) { return streams.data[i] + begin * size_of(streams.type[i]); };
  const std::int64_t whole = count - count % Vec<T>::size();
  for (int i = 0; i < Rule::kStreams; ++i) {
    data[i] = stage[i];
    if (!(in.read >> i & 1)) continue;
    if (whole != count) Vec<T>(1).store(stage[i] + whole);
    widen(at(i), streams.type[i], stage[i], count);
  }
  T* masters = streams.data[kMaster] ? reinterpret_cast<T*>(at(kMaster)) : nullptr;
  if (masters) take_masters(stage[kParam], streams.type[kParam], masters, count);
  update_whole<Rule>(in, data, whole == count ? whole : whole + Vec<T>::size());
  if (masters) std::copy_n(stage[kParam], count, masters);
  for (int i = 0; i < Rule::kStreams; ++i) {
    if (in.written >> i & 1) narrow(stage[i], streams.type[i], at(i), count);
  }
}

template <class Rule, class T>
void update_as(const Coefficients& in, const Streams& streams, std::int64_t begin, std::int64_t end) {
  if (size_of(streams.type[kParam]) == sizeof(T)) {
    T* data[Rule::kStreams];
    for (int i = 0; i < Rule::kStreams; ++i) {
      data[i] = streams.data[i] ? reinterpret_cast<T*>(streams.data[i]) + begin : nullptr;
    }
    const std::int64_t whole = (end - begin) - (end - begin) % Vec<T>::size();
    update_whole<Rule>(in, data, whole);
    begin += whole;
  }
  for (; begin < end; begin += kBlock)
    update_staged<Rule, T>(in, streams, begin, std::min(kBlock, end - begin));
}

template <class Rule>
void update(const Coefficients& in, const Streams& streams, std::int64_t begin, std::int64_t end) {
  if (streams.type[kParam] == Type::kDouble) return update_as<Rule, double>(in, streams, begin, end);
  update_as<Rule, float>(in, streams, begin, end);
}

template <class T>
double sum_of_squares_as(const T* data, std::int64_t count) {
  constexpr std::int64_t kWidth = Vec<T>::size();
  Vec<T> sums[4] = {Vec<T>(0), Vec<T>(0), Vec<T>(0), Vec<T>(0)};
  std::int64_t i = 0;
  for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
    for (int k = 0; k < 4; ++k) {
      const Vec<T> x = Vec<T>::loadu(data + i + k * kWidth);
      sums[k] = at::vec::fmadd(x, x, sums[k]);
    }
  }
  T lanes[kWidth];
  ((sums[0] + sums[1]) + (sums[2] + sums[3])).store(lanes);
  double total = 0;
  for (const T lane : lanes) total += lane;
  for (; i < count; ++i) total += static_cast<double>(data[i]) * data[i];
  return total;
}

// Short runs are summed in their own precision and the runs in double, so the error does not grow with size.
double sum_of_squares(const char* data, Type type, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kRun = 4096;
  double total = 0;
  for (; begin < end; begin += kRun) {
    const std::int64_t count = std::min(kRun, end - begin);
    const char* run = data + begin * size_of(type);
    if (type == Type::kDouble) {
      total += sum_of_squares_as(reinterpret_cast<const double*>(run), count);
    } else if (type == Type::kFloat) {
      total += sum_of_squares_as(reinterpret_cast<const float*>(run), count);
    } else {
      alignas(64) float wide[kRun];
      widen(run, type, wide, count);
      total += sum_of_squares_as(wide, count);
    }
  }
  return total;
}

template <class Rule>
const Kernel* kernel_of() {
  static constexpr Kernel kKernel{Rule::kOptions, Rule::kScalars, Rule::kState,
                                  Rule::prepare,  update<Rule>,   sum_of_squares};
  return &kKernel;
}

}  // namespace
}  // namespace scriptoptim::native
