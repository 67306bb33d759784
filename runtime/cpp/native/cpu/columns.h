// Brings a chunk of a stream into a column of floats, and back.
#pragma once

#include "native/cpu/formats.h"
#include "native/prefetch.h"
#include "native/rounding.h"

namespace scriptoptim::native::cpu {

// Few enough for all of a pass's columns to stay in the first cache.
constexpr Index kChunk = 512;
constexpr int kFloats = kLanes<Floats>;

constexpr Index registers_for(Index count) { return (count + kFloats - 1) / kFloats; }

// Calls body(i, raw) for each register. The last is filled up with zeros.
template <class Raw, class Body>
SCRIPTOPTIM_INLINE void read_each(const char* from, Index count, Body body) {
  constexpr Index kSize = sizeof(Raw) / kFloats;
  const Index whole = count / kFloats;
  for (Index i = 0; i < whole; ++i) body(i, read<Raw>(from + i * sizeof(Raw)));
  if (count % kFloats == 0) return;
  Raw last{};
  __builtin_memcpy(&last, from + whole * sizeof(Raw), count % kFloats * kSize);
  body(whole, last);
}

// Stores body(i, counters) for each register.
template <class Raw, class Body>
SCRIPTOPTIM_INLINE void write_each(char* to, Index count, unsigned first_counter, Body body) {
  constexpr Index kSize = sizeof(Raw) / kFloats;
  Bits counters{};
  for (int lane = 0; lane < kFloats; ++lane) counters[lane] = lane * kCounterStep;
  counters += first_counter;
  const Index whole = count / kFloats;
  for (Index i = 0; i < whole; ++i, counters += kFloats * kCounterStep) {
    write<Raw>(to + i * sizeof(Raw), body(i, counters));
  }
  if (count % kFloats == 0) return;
  const Raw last = body(whole, counters);
  __builtin_memcpy(to + whole * sizeof(Raw), &last, count % kFloats * kSize);
}

template <Format kFormat>
void decode_halves(const char* from, Index count, Floats* column) {
  read_each<Shorts>(from, count, [&](Index i, Shorts raw) { column[i] = decode(raw, kFormat); });
}

template <Format kFormat>
void encode_halves(const Floats* column, Index count, char* to, bool random, unsigned counter) {
  if (!random)
    return write_each<Shorts>(to, count, 0, [&](Index i, Bits) { return encode(column[i], kFormat); });
  write_each<Shorts>(to, count, counter, [&](Index i, Bits counters) {
    return narrow(kFormat == Format::kHalf ? half_at_random(column[i], counters)
                                           : bfloat16_at_random(column[i], counters));
  });
}

template <class Code>
void decode_codes(const char* from, const unsigned char* scales, Index count, Floats* column) {
  Floats units[kChunk / kBlock / kFloats];
  read_each<Bytes>(reinterpret_cast<const char*>(scales), (count + kBlock - 1) / kBlock,
                   [&](Index i, Bytes raw) { units[i] = Code::unit_of(widen(raw)); });
  read_each<Bytes>(from, count, [&](Index i, Bytes raw) {
    const float unit = reinterpret_cast<const float*>(units)[Word(i) * kFloats / kBlock];
    column[i] = Code::decode(widen(raw), unit - Floats{});
  });
}

// Writes zeros after the column's last element.
template <class Code>
void encode_codes(Floats* column, Index count, char* to, unsigned char* scales, unsigned counter) {
  // Neighbours are compared four times over, so that 16 registers become one with a lane for each block.
  const Index blocks = (count + kBlock - 1) / kBlock, groups = registers_for(blocks);
  if (const Index rest = groups * kBlock * kFloats - count)
    __builtin_memset(reinterpret_cast<float*>(column) + count, 0, rest * sizeof(float));
  Floats inverses[kChunk / kBlock / kFloats];
  write_each<Bytes>(reinterpret_cast<char*>(scales), blocks, 0, [&](Index group, Bits) {
    const auto paired = [](Floats a, Floats b) { return larger(evens(a, b), odds(a, b)); };
    const auto of_four = [&](const Floats* x) {
      return paired(paired(Code::finite_size(x[0]), Code::finite_size(x[1])),
                    paired(Code::finite_size(x[2]), Code::finite_size(x[3])));
    };
    Floats quarters[4];
    for (int k = 0; k < 4; ++k) quarters[k] = of_four(column + group * kBlock + 4 * k);
    const Bits scale =
        Code::scale_for(paired(paired(quarters[0], quarters[1]), paired(quarters[2], quarters[3])));
    inverses[group] = Code::inverse_of(scale);
    return to_bytes(scale);
  });
  write_each<Bytes>(to, count, counter, [&](Index i, Bits counters) {
    const float inverse = reinterpret_cast<const float*>(inverses)[Word(i) * kFloats / kBlock];
    return to_bytes(Code::encode(column[i], inverse - Floats{}, counters));
  });
}

// Some elements of one row of codes, if there are codes. `block` is the first one's.
struct Chunk {
  Index begin, count, block;
};

inline void load_column(const Streams& streams, int s, const Chunk& chunk, void* to) {
  const Format format = streams.format[s];
  const char* from = streams.data[s] + chunk.begin * size_of(format);
  Floats* column = static_cast<Floats*>(to);
  switch (format) {
    case Format::kBFloat16:
      return decode_halves<Format::kBFloat16>(from, chunk.count, column);
    case Format::kHalf:
      return decode_halves<Format::kHalf>(from, chunk.count, column);
    case Format::kSigned8:
      return decode_codes<Codes<true>>(from, streams.compact->scales[s] + chunk.block, chunk.count, column);
    case Format::kUnsigned8:
      return decode_codes<Codes<false>>(from, streams.compact->scales[s] + chunk.block, chunk.count, column);
    default:
      column[(chunk.count * size_of(format) - 1) / sizeof(Floats)] = Floats{};
      __builtin_memcpy(to, from, chunk.count * size_of(format));
  }
}

inline void store_column(const Streams& streams, int s, const Chunk& chunk, void* from, unsigned key) {
  const Format format = streams.format[s];
  const Compact* compact = streams.compact;
  char* to = streams.data[s] + chunk.begin * size_of(format);
  Floats* column = static_cast<Floats*>(from);
  const bool random = compact && compact->random >> s & 1;
  const unsigned counter = random ? key + unsigned(compact->origin + chunk.begin) * kCounterStep : 0;
  switch (format) {
    case Format::kBFloat16:
      return encode_halves<Format::kBFloat16>(column, chunk.count, to, random, counter);
    case Format::kHalf:
      return encode_halves<Format::kHalf>(column, chunk.count, to, random, counter);
    case Format::kSigned8:
      return encode_codes<Codes<true>>(column, chunk.count, to, compact->scales[s] + chunk.block, counter);
    case Format::kUnsigned8:
      return encode_codes<Codes<false>>(column, chunk.count, to, compact->scales[s] + chunk.block, counter);
    default:
      __builtin_memcpy(to, from, chunk.count * size_of(format));
  }
}

// Where someone else has written the parameter, their value wins over the master's.
inline void take_master(const Streams& streams, const Chunk& chunk, void* param) {
  const char* from = streams.data[kMaster] + chunk.begin * sizeof(float);
  const Format half = streams.format[kParam];
  Floats* column = static_cast<Floats*>(param);
  read_each<Floats>(from, chunk.count, [&](Index i, Floats master) {
    column[i] = decode(encode(master, half), half) == column[i] ? master : column[i];
  });
}

}  // namespace scriptoptim::native::cpu
