// The sizes of a tensor's passes and arrays, and how their elements correspond. Host and device both read it.
#pragma once

#include "native/abi.h"

namespace scriptoptim::native {

constexpr Index divided_up(Index count, Index by) { return (count + by - 1) / by; }

// The lengths of a tensor's three stretches of dimensions.
struct Extents {
  Index of[3];

  constexpr Index count(Axes axes) const {
    return (axes & 1 ? of[0] : 1) * (axes & 2 ? of[1] : 1) * (axes & 4 ? of[2] : 1);
  }

  constexpr Spread spread(Axes of_pass, Axes of_array) const {
    Spread found{1, 1, 1};
    for (int axis = 2; axis >= 0; --axis) {
      if (!(of_pass >> axis & 1)) continue;
      if (of_array >> axis & 1) {
        if (found.times == 1) found.length *= of[axis];
      } else if (found.length == 1) {
        found.repeat *= of[axis];
      } else {
        found.times *= of[axis];
      }
    }
    return found;
  }

  // In bytes. A form's arrays lie one after the other.
  constexpr Index offset(const Axes* array_axes, int array, Index element_size) const {
    Index bytes = 0;
    for (int i = 0; i < array; ++i) bytes += divided_up(count(array_axes[i]) * element_size, 16) * 16;
    return bytes;
  }
};

// A maximum is NaN if any term is.
constexpr double folded(Fold fold, double a, double b) {
  return fold == Fold::kSum ? a + b : a != a || a > b ? a : b;
}

}  // namespace scriptoptim::native
