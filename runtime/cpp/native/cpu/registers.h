// The CPU's table: what a generated rule's types and functions are. The types are the compiler's own vectors,
// so that a kernel reads none of torch's headers.
#pragma once

#include "native/abi.h"

#define SCRIPTOPTIM_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define SCRIPTOPTIM_FLOATS 16
#define SCRIPTOPTIM_DOUBLES 8
#elif defined(__AVX2__)
#define SCRIPTOPTIM_FLOATS 8
#define SCRIPTOPTIM_DOUBLES 4
#else
#define SCRIPTOPTIM_FLOATS 4
#define SCRIPTOPTIM_DOUBLES 2
#endif

namespace scriptoptim::native {

typedef float Floats __attribute__((vector_size(4 * SCRIPTOPTIM_FLOATS)));
typedef double Doubles __attribute__((vector_size(8 * SCRIPTOPTIM_DOUBLES)));
typedef unsigned Bits __attribute__((vector_size(4 * SCRIPTOPTIM_FLOATS)));
typedef unsigned char Bytes __attribute__((vector_size(SCRIPTOPTIM_FLOATS)));
typedef unsigned short Shorts __attribute__((vector_size(2 * SCRIPTOPTIM_FLOATS)));

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(V{}[0]);

template <class V>
SCRIPTOPTIM_INLINE V splat(double x) {
  return static_cast<decltype(+V{}[0])>(x) - V{};  // Adding would lose the sign of a zero.
}

template <>
SCRIPTOPTIM_INLINE double splat<double>(double x) {
  return x;
}

SCRIPTOPTIM_INLINE Bits bits_of(Floats x) { return Bits(x); }
SCRIPTOPTIM_INLINE Floats floats_of(Bits x) { return Floats(x); }

constexpr double infinity() { return __builtin_inf(); }
constexpr double not_a_number() { return __builtin_nan(""); }

}  // namespace scriptoptim::native

#ifdef __AVX2__
#include "native/cpu/x86.h"
#else
#include "native/cpu/plain.h"
#endif

namespace scriptoptim::native {

#define SCRIPTOPTIM_ON_NUMBERS(name) \
  SCRIPTOPTIM_INLINE double name(double x) { return __builtin_##name(x); }
SCRIPTOPTIM_ON_NUMBERS(sqrt)
SCRIPTOPTIM_ON_NUMBERS(fabs)
SCRIPTOPTIM_ON_NUMBERS(floor)
SCRIPTOPTIM_ON_NUMBERS(ceil)
SCRIPTOPTIM_ON_NUMBERS(trunc)
SCRIPTOPTIM_ON_NUMBERS(rint)
SCRIPTOPTIM_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
SCRIPTOPTIM_INLINE double atan2(double y, double x) { return __builtin_atan2(y, x); }
SCRIPTOPTIM_INLINE double pow(double x, double y) { return __builtin_pow(x, y); }

#define SCRIPTOPTIM_EVERYWHERE(name) SCRIPTOPTIM_ON_NUMBERS(name) SCRIPTOPTIM_TRANSCENDENTAL(name)
SCRIPTOPTIM_EVERYWHERE(exp)
SCRIPTOPTIM_EVERYWHERE(expm1)
SCRIPTOPTIM_EVERYWHERE(log)
SCRIPTOPTIM_EVERYWHERE(log1p)
SCRIPTOPTIM_EVERYWHERE(log2)
SCRIPTOPTIM_EVERYWHERE(log10)
SCRIPTOPTIM_EVERYWHERE(sin)
SCRIPTOPTIM_EVERYWHERE(cos)
SCRIPTOPTIM_EVERYWHERE(tan)
SCRIPTOPTIM_EVERYWHERE(tanh)
SCRIPTOPTIM_EVERYWHERE(atan)
SCRIPTOPTIM_EVERYWHERE(erf)

SCRIPTOPTIM_INLINE Floats fabs(Floats x) { return Floats(Bits(x) & ~Bits(splat<Floats>(-0.0))); }
SCRIPTOPTIM_INLINE Doubles fabs(Doubles x) { return Doubles(Bits(x) & ~Bits(splat<Doubles>(-0.0))); }

}  // namespace scriptoptim::native

#include "native/functions.h"
