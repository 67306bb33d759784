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
#pragma GCC unroll 4
  for (Index i = 0; i < whole; ++i) body(i, read<Raw>(from + i * sizeof(Raw)));
  if (count % kFloats == 0) return;
  Raw last{};
  __builtin_memcpy(&last, from + whole * sizeof(Raw), count % kFloats * kSize);
  body(whole, last);
}

// The counter of a chunk's first element, and the distance to the next one's.
struct Draws {
  unsigned first = 0, stride = 0;
};

// Stores body(i, counters) for each register.
template <class Raw, class Body>
SCRIPTOPTIM_INLINE void write_each(char* to, Index count, Draws draws, Body body) {
  constexpr Index kSize = sizeof(Raw) / kFloats;
  Bits counters = lanes_times(draws.stride) + draws.first;
  const Index whole = count / kFloats;
#pragma GCC unroll 2
  for (Index i = 0; i < whole; ++i, counters += kFloats * draws.stride) {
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
void encode_halves(const Floats* column, Index count, char* to, bool random, Draws draws) {
  if (!random)
    return write_each<Shorts>(to, count, {}, [&](Index i, Bits) { return encode(column[i], kFormat); });
  write_each<Shorts>(to, count, draws, [&](Index i, Bits counters) {
    return narrow(kFormat == Format::kHalf ? half_at_random(column[i], counters)
                                           : bfloat16_at_random(column[i], counters));
  });
}

constexpr int kPerBlock = kBlock / kFloats;

// Whether a whole chunk has no code for infinity or NaN.
template <class Code>
SCRIPTOPTIM_INLINE bool are_ordinary(const char* codes) {
  typedef unsigned char Run __attribute__((vector_size(sizeof(Halves) > 32 ? 32 : sizeof(Halves))));
  Run most{};
  for (Index at = 0; at < kChunk; at += sizeof(Run))
    most = larger(most, read<Run>(codes + at) & (unsigned char)(Code::kInfinite | 1));
  const Run special = Run(most >= (unsigned char)(Code::kInfinite)), none{};
  return __builtin_memcmp(&special, &none, sizeof none) == 0;
}

template <class Code>
void decode_codes(const char* from, const unsigned char* scales, Index count, Floats* column) {
  Floats units[kChunk / kBlock / kFloats];
  read_each<Bytes>(reinterpret_cast<const char*>(scales), (count + kBlock - 1) / kBlock,
                   [&](Index i, Bytes raw) { units[i] = Code::unit_of(widen(raw)); });
  const auto unit = [&](Word i) { return reinterpret_cast<const float*>(units)[i / kPerBlock] - Floats{}; };
  if (count < kChunk || !are_ordinary<Code>(from))
    return read_each<Bytes>(from, count,
                            [&](Index i, Bytes raw) { column[i] = Code::decode(widen(raw), unit(i)); });
#pragma GCC unroll 4
  for (int i = 0; i < kChunk / kFloats; ++i)
    column[i] = Code::template decode<true>(widen(read<Bytes>(from + i * kFloats)), unit(i));
}

// The greatest bits of `size` in each block. Neighbours are compared four times over, so that 16 registers
// become one with a lane for each block.
template <class Size>
SCRIPTOPTIM_INLINE Bits tops(const Floats* x, Size size) {
  const auto paired = [](Floats a, Floats b) { return Floats(larger(Bits(evens(a, b)), Bits(odds(a, b)))); };
  Floats level[kFloats];
#pragma GCC unroll 16
  for (int block = 0; block < kFloats; ++block) {
    Bits top = Bits(size(x[block * kPerBlock]));
#pragma GCC unroll 4
    for (int i = 1; i < kPerBlock; ++i) top = larger(top, Bits(size(x[block * kPerBlock + i])));
    level[block] = Floats(top);
  }
#pragma GCC unroll 4
  for (int count = kFloats / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) level[i] = paired(level[2 * i], level[2 * i + 1]);
  }
  return Bits(level[0]);
}

// Writes zeros after the column's last element.
template <bool kSigned>
void encode_codes(Floats* column, Index count, char* to, unsigned char* scales, Draws draws) {
  using Code = Codes<kSigned>;
  const Index blocks = (count + kBlock - 1) / kBlock, groups = registers_for(blocks);
  if (const Index rest = groups * kBlock * kFloats - count)
    __builtin_memset(reinterpret_cast<float*>(column) + count, 0, rest * sizeof(float));
  Floats inverses[kChunk / kBlock / kFloats];
  bool is_ordinary = true;
  write_each<Bytes>(reinterpret_cast<char*>(scales), blocks, {}, [&](Index group, Bits) {
    Bits largest = tops(column + group * kBlock, [](Floats x) { return kSigned ? fabs(x) : x; });
    if (const Bits special = Bits(largest >= 0x7F800000), none{};
        __builtin_memcmp(&special, &none, sizeof none)) {
      is_ordinary = false;
      largest = tops(column + group * kBlock, Code::template finite_size<Floats>);
    }
    const Bits scale = Code::scale_for(Floats(largest));
    inverses[group] = Code::inverse_of(scale);
    return to_bytes(scale);
  });
  const auto inverse = [&](Word i) {
    return reinterpret_cast<const float*>(inverses)[i / kPerBlock] - Floats{};
  };
  if (count < kChunk || !is_ordinary) {
    return write_each<Bytes>(to, count, draws, [&](Index i, Bits counters) {
      return to_bytes(Code::encode(column[i], inverse(i), counters));
    });
  }
  Bits counters = lanes_times(draws.stride) + draws.first;
  for (int i = 0; i < kChunk / kFloats; i += 4) {
    Bits codes[4];
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k, counters += kFloats * draws.stride)
      codes[k] = Code::template encode<true>(column[i + k], inverse(i + k), counters);
    write_bytes(to + i * kFloats, codes);
  }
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

inline void store_column(const Streams& streams, int s, const Chunk& chunk, void* from, Draws of_stream) {
  const Format format = streams.format[s];
  const Compact* compact = streams.compact;
  char* to = streams.data[s] + chunk.begin * size_of(format);
  Floats* column = static_cast<Floats*>(from);
  const bool random = compact && compact->random >> s & 1;
  const unsigned origin = random ? compact->origin + chunk.begin : 0;
  const Draws draws{of_stream.first + origin * of_stream.stride, of_stream.stride};
  switch (format) {
    case Format::kBFloat16:
      return encode_halves<Format::kBFloat16>(column, chunk.count, to, random, draws);
    case Format::kHalf:
      return encode_halves<Format::kHalf>(column, chunk.count, to, random, draws);
    case Format::kSigned8:
      return encode_codes<true>(column, chunk.count, to, compact->scales[s] + chunk.block, draws);
    case Format::kUnsigned8:
      return encode_codes<false>(column, chunk.count, to, compact->scales[s] + chunk.block, draws);
    default:
      __builtin_memcpy(to, from, chunk.count * size_of(format));
  }
}

inline void take_master(const Streams& streams, const Chunk& chunk, void* param) {
  const char* from = streams.data[kMaster] + chunk.begin * sizeof(float);
  const Format half = streams.format[kParam];
  Floats* column = static_cast<Floats*>(param);
  read_each<Floats>(from, chunk.count,
                    [&](Index i, Floats master) { column[i] = mastered(column[i], master, half); });
}

}  // namespace scriptoptim::native::cpu
