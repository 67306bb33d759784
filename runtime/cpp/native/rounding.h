// Random rounding and 8-bit codes, for every target: `F` is floats and `B` their bits, one or a register.
// The bits are those of scripted/state/rounding.py and codes.py, and docs/memory.md has the format.
#pragma once

#include "native/abi.h"

namespace scriptoptim::native {

// Wellons's lowbias32.
constexpr unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// An element's counter is its stream's key plus its index times this.
constexpr unsigned stride_of(unsigned step) { return mix(step + 0x9E3779B1u) >> 1 | 1; }

constexpr unsigned key_of(unsigned step, unsigned position, unsigned hashed_name) {
  return mix(mix(mix(step) + position) + hashed_name);
}

template <class B>
SCRIPTOPTIM_INLINE B random_bits(B counter, int count) {
  return (counter ^ counter >> 16) * 0x7FEB352Du >> (32 - count);
}

template <class F>
SCRIPTOPTIM_INLINE F larger(F a, F b) {
  return a > b ? a : b;
}

template <class F>
SCRIPTOPTIM_INLINE F smaller(F a, F b) {
  return a < b ? a : b;
}

// A small float's code, with 23 bits of mantissa. The sum puts the numbers below `least_normal` into one
// binade, and doubling moves the others above it.
template <class F>
SCRIPTOPTIM_INLINE auto lifted(F size, float least_normal) {
  const F floor = splat<F>(least_normal);
  return bits_of(larger(size + floor, size + size)) - bits_of(floor);
}

template <class F, class B>
SCRIPTOPTIM_INLINE B bfloat16_at_random(F x, B counter) {
  return x != x ? B{} + 0x7FC0 : (bits_of(x) + random_bits(counter, 16)) >> 16;
}

template <class F, class B>
SCRIPTOPTIM_INLINE B half_at_random(F x, B counter) {
  const B size = (lifted(fabs(x), 6.103515625e-05f) + random_bits(counter, 13)) >> 13;  // 2^-14
  return (x != x ? B{} + 0x7E00 : smaller(size, B{} + 0x7C00)) | (bits_of(x) >> 16 & 0x8000);
}

template <bool kSigned>
struct Codes {
  static constexpr unsigned kInfinite = kSigned ? 126 : 254;  // NaN follows it.

  // What counts towards a block's largest size.
  template <class F>
  static SCRIPTOPTIM_INLINE F finite_size(F x) {
    return fabs(x) < splat<F>(infinity()) ? fabs(x) : F{};
  }

  // A scale is a float's biased exponent.
  template <class F>
  static SCRIPTOPTIM_INLINE auto scale_for(F largest) {
    using B = decltype(bits_of(largest));
    constexpr unsigned kTop = kSigned ? 14 : 30;
    return larger(bits_of(largest) >> 23, B{} + kTop + 1) - kTop;
  }

  template <class B>
  static SCRIPTOPTIM_INLINE auto unit_of(B scale) {
    return floats_of(scale << 23);
  }

  template <class B>
  static SCRIPTOPTIM_INLINE auto inverse_of(B scale) {
    return floats_of((254 - scale) << 23);
  }

  // The next two are quicker if they are told that nothing needs the code of infinity or of NaN.
  template <bool kOrdinary = false, class F, class B>
  static SCRIPTOPTIM_INLINE F decode(B code, F unit) {
    const B size = kSigned ? code & 127 : code;
    const F high = floats_of((size + 1024) << 20);
    B bits = bits_of(smaller(high - 2.0f, high * 0.5f));
    if constexpr (!kOrdinary) bits = size >= kInfinite ? size << 22 | 0x7F800000 : bits;
    return floats_of(kSigned ? bits | (code << 24 & 0x80000000) : bits) * unit;
  }

  template <bool kOrdinary = false, class F, class B>
  static SCRIPTOPTIM_INLINE B encode(F x, F inverse, B counter) {
    const F unsigned_x = kOrdinary && !kSigned ? x : fabs(x);
    const B rounded = (lifted(unsigned_x * inverse, 2.0f) + random_bits(counter, 20)) >> 20;
    const B size = smaller(rounded, B{} + kInfinite), not_a_number = B{} + kInfinite + 1;
    if constexpr (kSigned) {
      return (kOrdinary ? rounded : x != x ? not_a_number : size) | (bits_of(x) >> 24 & 128);
    } else if constexpr (kOrdinary) {
      return larger(rounded, smaller(bits_of(x), B{} + 1));
    } else {
      return x > F{} ? larger(size, B{} + 1) : x == F{} ? B{} : not_a_number;
    }
  }
};

}  // namespace scriptoptim::native
