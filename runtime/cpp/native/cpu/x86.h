// The part of registers.h for AVX2 and AVX-512.
#pragma once

// GCC 12 warns of its own header's undefined registers.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#ifdef __AVX512F__
#define SCRIPTOPTIM_X86(name) _mm512_##name
#define SCRIPTOPTIM_HALF_WIDTH(name) _mm256_##name
#define SCRIPTOPTIM_ROUND(type) _mm512_roundscale_##type
#define SCRIPTOPTIM_SLEEF_F(name) Sleef_##name##f16_u10
#define SCRIPTOPTIM_SLEEF_D(name) Sleef_##name##d8_u10
#else
#define SCRIPTOPTIM_X86(name) _mm256_##name
#define SCRIPTOPTIM_HALF_WIDTH(name) _mm_##name
#define SCRIPTOPTIM_ROUND(type) _mm256_round_##type
#define SCRIPTOPTIM_SLEEF_F(name) Sleef_##name##f8_u10
#define SCRIPTOPTIM_SLEEF_D(name) Sleef_##name##d4_u10
#endif

// From SLEEF, which libtorch exports and computes its own with.
#define SCRIPTOPTIM_TRANSCENDENTAL(name)                                            \
  extern "C" Floats SCRIPTOPTIM_SLEEF_F(name)(Floats);                              \
  extern "C" Doubles SCRIPTOPTIM_SLEEF_D(name)(Doubles);                            \
  SCRIPTOPTIM_INLINE Floats name(Floats x) { return SCRIPTOPTIM_SLEEF_F(name)(x); } \
  SCRIPTOPTIM_INLINE Doubles name(Doubles x) { return SCRIPTOPTIM_SLEEF_D(name)(x); }

#define SCRIPTOPTIM_OF_TWO(name)                                                                 \
  extern "C" Floats SCRIPTOPTIM_SLEEF_F(name)(Floats, Floats);                                   \
  extern "C" Doubles SCRIPTOPTIM_SLEEF_D(name)(Doubles, Doubles);                                \
  SCRIPTOPTIM_INLINE Floats name(Floats x, Floats y) { return SCRIPTOPTIM_SLEEF_F(name)(x, y); } \
  SCRIPTOPTIM_INLINE Doubles name(Doubles x, Doubles y) { return SCRIPTOPTIM_SLEEF_D(name)(x, y); }

#define SCRIPTOPTIM_ROUNDING(name, mode)                                                                  \
  SCRIPTOPTIM_INLINE Floats name(Floats x) { return SCRIPTOPTIM_ROUND(ps)(x, mode | _MM_FROUND_NO_EXC); } \
  SCRIPTOPTIM_INLINE Doubles name(Doubles x) { return SCRIPTOPTIM_ROUND(pd)(x, mode | _MM_FROUND_NO_EXC); }

namespace scriptoptim::native {

SCRIPTOPTIM_OF_TWO(pow)
SCRIPTOPTIM_OF_TWO(atan2)

SCRIPTOPTIM_INLINE Floats sqrt(Floats x) { return SCRIPTOPTIM_X86(sqrt_ps)(x); }
SCRIPTOPTIM_INLINE Doubles sqrt(Doubles x) { return SCRIPTOPTIM_X86(sqrt_pd)(x); }
SCRIPTOPTIM_INLINE Floats fma(Floats a, Floats b, Floats c) { return SCRIPTOPTIM_X86(fmadd_ps)(a, b, c); }
SCRIPTOPTIM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return SCRIPTOPTIM_X86(fmadd_pd)(a, b, c); }

SCRIPTOPTIM_ROUNDING(floor, _MM_FROUND_TO_NEG_INF)
SCRIPTOPTIM_ROUNDING(ceil, _MM_FROUND_TO_POS_INF)
SCRIPTOPTIM_ROUNDING(trunc, _MM_FROUND_TO_ZERO)
SCRIPTOPTIM_ROUNDING(rint, _MM_FROUND_TO_NEAREST_INT)

#ifdef __AVX512F__
using RawShorts = __m256i;
SCRIPTOPTIM_INLINE Shorts narrow(Bits x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
SCRIPTOPTIM_INLINE Bits widen(Bytes x) { return Bits(_mm512_cvtepu8_epi32(__m128i(x))); }
SCRIPTOPTIM_INLINE Bytes to_bytes(Bits x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }
SCRIPTOPTIM_INLINE void write_bytes(char* to, const Bits (&x)[4]) {
  for (int i = 0; i < 4; ++i) {
    const Bytes bytes = to_bytes(x[i]);
    __builtin_memcpy(to + i * sizeof bytes, &bytes, sizeof bytes);
  }
}
SCRIPTOPTIM_INLINE Bits low_and_high(Bits a, Bits b) { return (a & 0xFFFF) | (b & 0xFFFF0000); }

// Of the lanes of `a` and then `b`.
constexpr Bits kEvens{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
SCRIPTOPTIM_INLINE Floats evens(Floats a, Floats b) { return _mm512_permutex2var_ps(a, __m512i(kEvens), b); }
SCRIPTOPTIM_INLINE Floats odds(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, __m512i(kEvens + 1), b);
}
#else
using RawShorts = __m128i;
SCRIPTOPTIM_INLINE Shorts narrow(Bits x) {
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
SCRIPTOPTIM_INLINE Bits widen(Bytes x) { return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Index(x)))); }
SCRIPTOPTIM_INLINE Bytes to_bytes(Bits x) {
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(__m128i(narrow(x)), __m128i(narrow(x)))));
}
SCRIPTOPTIM_INLINE void write_bytes(char* to, const Bits (&x)[4]) {
  const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(__m256i(x[0]), __m256i(x[1])),
                                            _mm256_packus_epi32(__m256i(x[2]), __m256i(x[3])));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(mixed, __m256i(Bits{0, 4, 1, 5, 2, 6, 3, 7})));
}
SCRIPTOPTIM_INLINE Bits low_and_high(Bits a, Bits b) {
  return Bits(_mm256_blend_epi16(__m256i(a), __m256i(b), 0xAA));
}

// Of the lanes of `a` and then `b`.
SCRIPTOPTIM_INLINE Floats evens(Floats a, Floats b) {
  return Floats(_mm256_permute4x64_pd(Doubles(_mm256_shuffle_ps(a, b, 0x88)), 0xD8));
}
SCRIPTOPTIM_INLINE Floats odds(Floats a, Floats b) {
  return Floats(_mm256_permute4x64_pd(Doubles(_mm256_shuffle_ps(a, b, 0xDD)), 0xD8));
}
#endif

SCRIPTOPTIM_INLINE Bits widen(Shorts x) { return Bits(SCRIPTOPTIM_X86(cvtepu16_epi32)(RawShorts(x))); }
SCRIPTOPTIM_INLINE Doubles doubles_at(const float* x) {
  return SCRIPTOPTIM_X86(cvtps_pd)(SCRIPTOPTIM_HALF_WIDTH(loadu_ps)(x));
}
SCRIPTOPTIM_INLINE Floats from_half(Shorts x) { return SCRIPTOPTIM_X86(cvtph_ps)(RawShorts(x)); }
SCRIPTOPTIM_INLINE Shorts to_half(Floats x) {
  return Shorts(SCRIPTOPTIM_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace scriptoptim::native
