// Decodes and encodes a register of each format. With a constant format, all but one case folds away.
#pragma once

#include "native/cpu/registers.h"
#include "native/rounding.h"

namespace scriptoptim::native::cpu {

template <class Raw>
SCRIPTOPTIM_INLINE Raw read(const char* from) {
  Raw raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return raw;
}

template <class Raw>
SCRIPTOPTIM_INLINE void write(char* to, Raw raw) {
  __builtin_memcpy(to, &raw, sizeof raw);
}

SCRIPTOPTIM_INLINE Floats decode(Shorts x, Format format) {
  return format == Format::kHalf ? from_half(x) : Floats(widen(x) << 16);
}

// To the nearest, and a tie to even.
SCRIPTOPTIM_INLINE Shorts encode(Floats x, Format format) {
  if (format == Format::kHalf) return to_half(x);
  const Bits bits = Bits(x);
  return narrow(x != x ? Bits{} + 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Twice as many bf16 fill a register, a pair to each lane. Where the order of the elements does not matter,
// they come apart and go together with no move between lanes, and one rounding serves both.
SCRIPTOPTIM_INLINE Floats of_pairs(Bits pairs, int which) {
  return Floats(which == 0 ? pairs << 16 : pairs & 0xFFFF0000);
}

typedef short Halves __attribute__((vector_size(sizeof(Bits))));

// The next two give the bits of `encode` and of `bfloat16_at_random`, but for NaNs that no arithmetic gives.
SCRIPTOPTIM_INLINE Bits to_pairs(Floats first, Floats second) {
  const Halves kept = Halves(low_and_high(Bits(first) >> 16, Bits(second)));
  const Halves rest = Halves(low_and_high(Bits(first), Bits(second) << 16));
  const Halves up = ((rest | (kept & 1)) ^ -0x8000) > 0;  // -1 or 0.
  return Bits((kept & 0x7FFF) > 0x7F80 ? Halves{} + 0x7FC0 : kept - up);
}

// `counters` are those of `first`.
SCRIPTOPTIM_INLINE Bits to_pairs_at_random(Floats first, Floats second, Bits counters, unsigned stride) {
  const Halves pairs = Halves(low_and_high((Bits(first) + random_bits(counters, 16)) >> 16,
                                           Bits(second) + random_bits(counters + stride, 16)));
  return Bits((pairs & 0x7FFF) > 0x7F80 ? Halves{} + 0x7FC0 : pairs);
}

// Where someone else has written the parameter, their value wins over the master's.
SCRIPTOPTIM_INLINE Floats mastered(Floats param, Floats master, Format format) {
  const Bits bits = Bits(master);
  const Floats rounded = format == Format::kHalf ? from_half(to_half(master))
                                                 : Floats((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return rounded == param && master == master ? master : param;
}

// 0, 1, 2 and so on, times `stride`.
SCRIPTOPTIM_INLINE Bits lanes_times(unsigned stride) {
  Bits lanes{};
  for (int lane = 0; lane < kLanes<Bits>; ++lane) lanes[lane] = lane;
  return lanes * stride;
}

template <class V>
SCRIPTOPTIM_INLINE V load(const char* data, Format format, Index at) {
  if constexpr (sizeof(V{}[0]) == sizeof(float)) {
    if (format != Format::kFloat) return decode(read<Shorts>(data + 2 * at), format);
  }
  return read<V>(data + sizeof(V{}[0]) * at);
}

}  // namespace scriptoptim::native::cpu
