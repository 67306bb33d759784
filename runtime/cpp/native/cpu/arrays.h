// Spreads an array over a chunk of a pass, and folds a chunk into an array.
#pragma once

#include "native/cpu/columns.h"
#include "native/extents.h"

namespace scriptoptim::native::cpu {

template <class V>
using Lane = decltype(+V{}[0]);

// Follows a pass through an array, since finding the place anew for each chunk takes four divisions.
class Cursor {
 public:
  Cursor() = default;

  Cursor(const Spread& spread, Index element) : spread_(spread), base_(0), time_(0), place_(0), done_(0) {
    if (element == 0) return;
    const Index run = element / spread.repeat, row = run / spread.length;
    base_ = row / spread.times * spread.length, time_ = row % spread.times;
    place_ = run % spread.length, done_ = element % spread.repeat;
  }

  bool repeats() const { return spread_.repeat > 1; }
  // The elements to the end of the piece.
  Index left() const { return repeats() ? spread_.repeat - done_ : spread_.length - place_; }

  // Passes `count` elements, and calls body(at, index, count) for each piece of them: what belongs to one
  // element of the array if the spread repeats them, and else to neighbouring ones.
  template <bool kRepeats, class Body>
  SCRIPTOPTIM_INLINE void advance(Index count, Body body) {
    // A convolution's pieces are so short that loops over them must be unrolled.
    const Index whole = kRepeats ? spread_.repeat : spread_.length;
    if (whole == 3) return advance_by<kRepeats>(3, count, body);
    if (whole == 4) return advance_by<kRepeats>(4, count, body);
    advance_by<kRepeats>(whole, count, body);
  }

 private:
  template <bool kRepeats, class Body>
  SCRIPTOPTIM_INLINE void advance_by(Index whole, Index count, Body body) {
    // Local copies, which the compiler can see that no store touches.
    const Index length = kRepeats ? spread_.length : whole, times = spread_.times;
    Index base = base_, time = time_, place = place_, at = 0;
    const auto pass = [&](Index piece) __attribute__((always_inline)) {
      body(at, base + place, piece);
      at += piece;
      if (kRepeats && ++place < length) return;
      place = 0;
      if (++time == times) time = 0, base += length;
    };
    if (left() <= count) {
      pass(left());
      while (at + whole <= count) pass(whole);
    }
    if (at < count) body(at, base + place, count - at);
    base_ = base, time_ = time, place_ = place;
    if (at > 0) done_ = 0;
    (kRepeats ? done_ : place_) += count - at;
  }

  Spread spread_;
  Index base_, time_, place_, done_;
};

// Returns where the chunk's values lie: in `column`, or in the array itself. Moves whole registers, so the
// array and the column each have one to spare.
template <class V>
char* spread_out(char* array, Cursor& cursor, Index count, char* column) {
  constexpr Index kSize = sizeof(Lane<V>);
  if (cursor.repeats()) {
    cursor.advance<true>(count, [=](Index at, Index index, Index piece) __attribute__((always_inline)) {
      const V x = read<Lane<V>>(array + index * kSize) - V{};
      write(column + at * kSize, x);
      for (Index i = kLanes<V>; i < piece; i += kLanes<V>) write(column + (at + i) * kSize, x);
    });
    return column;
  }
  if (count <= cursor.left()) {
    cursor.advance<false>(count, [&](Index, Index index, Index) { column = array + index * kSize; });
    return column;
  }
  cursor.advance<false>(count, [=](Index at, Index index, Index piece) __attribute__((always_inline)) {
    write(column + at * kSize, read<V>(array + index * kSize));
    for (Index i = kLanes<V>; i < piece; i += kLanes<V>)
      write(column + (at + i) * kSize, read<V>(array + (index + i) * kSize));
  });
  return column;
}

using native::doubles_at;
SCRIPTOPTIM_INLINE Doubles doubles_at(const double* x) {
  return read<Doubles>(reinterpret_cast<const char*>(x));
}

template <Fold kFold, class V>
SCRIPTOPTIM_INLINE V combined(V a, V b) {
  return kFold == Fold::kSum ? a + b : maximum(a, b);
}

// A piece is summed in its own precision and the pieces in double, so the error does not grow with size.
template <class V, Fold kFold>
SCRIPTOPTIM_INLINE double fold_piece(const Lane<V>* terms, Index count) {
  const auto at = [&](Index i) { return read<V>(reinterpret_cast<const char*>(terms + i)); };
  Lane<V> total = terms[0];
  Index i = 1;
  if (count >= 2 * kLanes<V>) {
    const auto two = [&](Index i) { return combined<kFold>(at(i), at(i + kLanes<V>)); };
    V all = two(0);
    for (i = 2 * kLanes<V>; i + 4 * kLanes<V> <= count; i += 4 * kLanes<V>)
      all = combined<kFold>(all, combined<kFold>(two(i), two(i + 2 * kLanes<V>)));
    for (; i + kLanes<V> <= count; i += kLanes<V>) all = combined<kFold>(all, at(i));
    Lane<V> lanes[kLanes<V>];
    __builtin_memcpy(lanes, &all, sizeof all);
#pragma GCC unroll 4
    for (int half = kLanes<V> / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int lane = 0; lane < half; ++lane) lanes[lane] = combined<kFold>(lanes[lane], lanes[lane + half]);
    }
    total = lanes[0];
  }
#pragma GCC unroll 4
  for (; i < count; ++i) total = combined<kFold>(total, terms[i]);
  return total;
}

template <class V, Fold kFold>
void fold_in(const Array& array, Cursor& cursor, Index count, const char* column) {
  double* totals = reinterpret_cast<double*>(array.data);
  const Index first = array.first;
  const Lane<V>* terms = reinterpret_cast<const Lane<V>*>(column);
  if (cursor.repeats()) {
    return cursor.advance<true>(count,
                                [=](Index at, Index index, Index piece) __attribute__((always_inline)) {
                                  double& total = totals[index - first];
                                  total = combined<kFold>(total, fold_piece<V, kFold>(terms + at, piece));
                                });
  }
  cursor.advance<false>(count, [=](Index at, Index index, Index piece) __attribute__((always_inline)) {
    double* total = totals + (index - first);
    Index i = 0;
    for (; i + kLanes<Doubles> <= piece; i += kLanes<Doubles>) {
      char* to = reinterpret_cast<char*>(total + i);
      write(to, combined<kFold>(read<Doubles>(to), doubles_at(terms + at + i)));
    }
#pragma GCC unroll 4
    for (; i < piece; ++i) total[i] = combined<kFold, double>(total[i], terms[at + i]);
  });
}

}  // namespace scriptoptim::native::cpu
