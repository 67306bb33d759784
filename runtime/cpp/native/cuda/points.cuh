// Coordinates along a tensor's three axes. They have 32 bits, which a GPU divides several times as fast
// as 64.
#pragma once

namespace scriptoptim::native::cuda {

struct Point {
  // Sets the coordinates along kAxes to those of element `index` of an array that has just these axes.
  template <Axes kAxes>
  SCRIPTOPTIM_INLINE void locate(unsigned index, const Point& lengths) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      if (!(kAxes >> axis & 1)) continue;
      of[axis] = is_outermost(kAxes, axis) ? index : index % lengths.of[axis];
      index /= lengths.of[axis];
    }
  }

  // The reverse.
  template <Axes kAxes>
  SCRIPTOPTIM_INLINE unsigned index(const Point& lengths) const {
    unsigned index = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (kAxes >> axis & 1) index = index * lengths.of[axis] + of[axis];
    }
    return index;
  }

  // To the next element, with no division.
  template <Axes kAxes>
  SCRIPTOPTIM_INLINE void advance(const Point& lengths) {
    bool carry = true;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      if (!(kAxes >> axis & 1)) continue;
      of[axis] += carry;
      carry = !is_outermost(kAxes, axis) && of[axis] == lengths.of[axis];
      if (carry) of[axis] = 0;
    }
  }

  static constexpr bool is_outermost(Axes axes, int axis) { return (axes & ((1 << axis) - 1)) == 0; }

  unsigned of[3];
};

}  // namespace scriptoptim::native::cuda
