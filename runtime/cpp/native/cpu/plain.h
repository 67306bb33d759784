// The part of registers.h for any CPU. The compiler makes one instruction of such a loop where there is one.
#pragma once

#define SCRIPTOPTIM_BY_LANE(V, call)                                              \
  {                                                                               \
    V result{};                                                                   \
    _Pragma("GCC unroll 4") for (int i = 0; i < kLanes<V>; ++i) result[i] = call; \
    return result;                                                                \
  }

#define SCRIPTOPTIM_TRANSCENDENTAL(name)                                                          \
  SCRIPTOPTIM_INLINE Floats name(Floats x) SCRIPTOPTIM_BY_LANE(Floats, __builtin_##name##f(x[i])) \
      SCRIPTOPTIM_INLINE Doubles name(Doubles x) SCRIPTOPTIM_BY_LANE(Doubles, __builtin_##name(x[i]))

namespace scriptoptim::native {

// clang-format off
SCRIPTOPTIM_TRANSCENDENTAL(sqrt)
SCRIPTOPTIM_TRANSCENDENTAL(floor)
SCRIPTOPTIM_TRANSCENDENTAL(ceil)
SCRIPTOPTIM_TRANSCENDENTAL(trunc)
SCRIPTOPTIM_TRANSCENDENTAL(rint)

SCRIPTOPTIM_INLINE Floats pow(Floats x, Floats y) SCRIPTOPTIM_BY_LANE(Floats, __builtin_powf(x[i], y[i]))
SCRIPTOPTIM_INLINE Doubles pow(Doubles x, Doubles y) SCRIPTOPTIM_BY_LANE(Doubles, __builtin_pow(x[i], y[i]))

SCRIPTOPTIM_INLINE Floats atan2(Floats y, Floats x) SCRIPTOPTIM_BY_LANE(Floats, __builtin_atan2f(y[i], x[i]))
SCRIPTOPTIM_INLINE Doubles atan2(Doubles y, Doubles x) SCRIPTOPTIM_BY_LANE(Doubles, __builtin_atan2(y[i], x[i]))

#if defined(__FP_FAST_FMA) || defined(__aarch64__)
SCRIPTOPTIM_INLINE Floats fma(Floats a, Floats b, Floats c)
    SCRIPTOPTIM_BY_LANE(Floats, __builtin_fmaf(a[i], b[i], c[i]))
SCRIPTOPTIM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c)
    SCRIPTOPTIM_BY_LANE(Doubles, __builtin_fma(a[i], b[i], c[i]))
#else
SCRIPTOPTIM_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
SCRIPTOPTIM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

SCRIPTOPTIM_INLINE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
// clang-format on

SCRIPTOPTIM_INLINE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }
SCRIPTOPTIM_INLINE Bits widen(Bytes x) { return __builtin_convertvector(x, Bits); }
SCRIPTOPTIM_INLINE Bytes to_bytes(Bits x) { return __builtin_convertvector(x, Bytes); }
SCRIPTOPTIM_INLINE void write_bytes(char* to, const Bits (&x)[4]) {
  for (int i = 0; i < 4; ++i) {
    const Bytes bytes = to_bytes(x[i]);
    __builtin_memcpy(to + i * sizeof bytes, &bytes, sizeof bytes);
  }
}
SCRIPTOPTIM_INLINE Doubles doubles_at(const float* x) { return Doubles{x[0], x[1]}; }
SCRIPTOPTIM_INLINE Bits low_and_high(Bits a, Bits b) { return (a & 0xFFFF) | (b & 0xFFFF0000); }

// Of the lanes of `a` and then `b`.
SCRIPTOPTIM_INLINE Floats evens(Floats a, Floats b) { return Floats{a[0], a[2], b[0], b[2]}; }
SCRIPTOPTIM_INLINE Floats odds(Floats a, Floats b) { return Floats{a[1], a[3], b[1], b[3]}; }

// A half's exponent has a bias of 15 and a float's of 127. Around 0.5, a float's last bit is worth what a
// subnormal half's is, so adding or subtracting 0.5 does their shifting and rounding.
constexpr unsigned kRebias = (127 - 15) << 23, kOneHalf = 0x3F000000, kInfinite = 0x7F800000;

SCRIPTOPTIM_INLINE Floats from_half(Shorts half) {
  const Bits size = widen(half) & 0x7FFF;
  const Bits normal = size >= 0x7C00 ? size << 13 | kInfinite : (size << 13) + kRebias;
  return Floats((size < 0x400 ? Bits(Floats(size | kOneHalf) - 0.5f) : normal) | (widen(half) & 0x8000)
                                                                                     << 16);
}

SCRIPTOPTIM_INLINE Shorts to_half(Floats x) {
  const Bits size = Bits(x) & 0x7FFFFFFF;
  const Bits normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
  const Bits finite = size < kRebias + (1 << 23) ? Bits(Floats(size) + 0.5f) - kOneHalf : normal;
  const Bits huge = size > kInfinite ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  return narrow((size >= kRebias + (31 << 23) ? huge : finite) | (Bits(x) >> 16 & 0x8000));
}

}  // namespace scriptoptim::native
