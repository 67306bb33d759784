// CUDA's table: a generated rule's `V` is one float or double, and its functions are CUDA's own.
#pragma once

#define SCRIPTOPTIM_INLINE __forceinline__

#if __CUDA_ARCH__ >= 700
#define SCRIPTOPTIM_ARGUMENT const __grid_constant__
#else
#define SCRIPTOPTIM_ARGUMENT const
#endif

SCRIPTOPTIM_INLINE float from_half(unsigned short half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

SCRIPTOPTIM_INLINE unsigned short to_half(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

// To the nearest, and a tie to even.
SCRIPTOPTIM_INLINE unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;  // The instruction for one number is slower than that for two.
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
  return pair;
#else
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

namespace scriptoptim::native {

template <class V>
SCRIPTOPTIM_INLINE V splat(double x) {
  return V(x);
}

SCRIPTOPTIM_INLINE unsigned bits_of(float x) { return __float_as_uint(x); }
SCRIPTOPTIM_INLINE float floats_of(unsigned x) { return __uint_as_float(x); }

SCRIPTOPTIM_INLINE double infinity() { return __uint_as_float(0x7F800000); }
SCRIPTOPTIM_INLINE double not_a_number() { return __uint_as_float(0x7FC00000); }

}  // namespace scriptoptim::native
