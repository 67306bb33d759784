// The operators of a generated rule that read the same on every target. `V` is a number or a register.
#pragma once

namespace scriptoptim::native {

template <class V>
SCRIPTOPTIM_INLINE V sign(V x) {
  return x > V{} ? splat<V>(1) : x < V{} ? splat<V>(-1) : V{};
}

// A mask is ones and zeros.
#define SCRIPTOPTIM_COMPARISON(name, sign) \
  template <class V>                       \
  SCRIPTOPTIM_INLINE V name(V a, V b) {    \
    return a sign b ? splat<V>(1) : V{};   \
  }
SCRIPTOPTIM_COMPARISON(is_eq, ==)
SCRIPTOPTIM_COMPARISON(is_ne, !=)
SCRIPTOPTIM_COMPARISON(is_lt, <)
SCRIPTOPTIM_COMPARISON(is_le, <=)
SCRIPTOPTIM_COMPARISON(is_gt, >)
SCRIPTOPTIM_COMPARISON(is_ge, >=)

template <class V>
SCRIPTOPTIM_INLINE V where(V mask, V a, V b) {
  return mask != V{} ? a : b;
}

// As torch's: exact at both ends.
template <class V>
SCRIPTOPTIM_INLINE V lerp(V from, V to, V weight) {
  const auto near = fabs(weight) < splat<V>(0.5);
  return fma(near ? weight : weight - splat<V>(1), to - from, near ? from : to);
}

// These two give NaN if either argument is.
template <class V>
SCRIPTOPTIM_INLINE V maximum(V a, V b) {
  return a != a ? a : a > b ? a : b;
}

template <class V>
SCRIPTOPTIM_INLINE V minimum(V a, V b) {
  return a != a ? a : a < b ? a : b;
}

template <class V>
SCRIPTOPTIM_INLINE V at_least(V x, V bound) {
  return bound > x ? bound : x;
}

template <class V>
SCRIPTOPTIM_INLINE V at_most(V x, V bound) {
  return bound < x ? bound : x;
}

}  // namespace scriptoptim::native
