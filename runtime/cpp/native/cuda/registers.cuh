// A thread's elements of every stream. The kernels are compiled for one format of each, four bits each in
// SCRIPTOPTIM_FORMATS, so that every index below is a constant and the arrays stay in registers.
#pragma once

#ifdef SCRIPTOPTIM_FORMATS

namespace scriptoptim::native::cuda {

constexpr Format format_of(int stream) { return Format(SCRIPTOPTIM_FORMATS >> 4 * stream & 7); }
constexpr bool is_random(int stream) { return SCRIPTOPTIM_FORMATS >> 4 * stream & 8; }
constexpr bool has(int stream) { return format_of(stream) != Format::kAbsent; }
constexpr int count_before(int stream) {
  return stream == 0 ? 0 : count_before(stream - 1) + has(stream - 1);
}
constexpr int coded_before(int stream) {
  return stream == 0 ? 0 : coded_before(stream - 1) + is_coded(format_of(stream - 1));
}
constexpr bool any_coded(unsigned streams, int from = 0) {
  return from < Rule::kStreams &&
         ((streams >> from & 1 && is_coded(format_of(from))) || any_coded(streams, from + 1));
}

constexpr int kPointers = count_before(Rule::kStreams) + coded_before(Rule::kStreams);
constexpr bool kCoded = coded_before(Rule::kStreams) > 0;

using V = Codec<format_of(kParam)>::Value;

// Where a tensor's streams lie.
struct Memory {
  char* data[Rule::kStreams];
  unsigned char* scales[Rule::kStreams];
  unsigned position;

  // Returns whether every stream is aligned for the widest access.
  template <int s = 0>
  SCRIPTOPTIM_INLINE bool unpack(const Word* pointers) {
    constexpr int kAt = count_before(s), kScalesAt = count_before(Rule::kStreams) + coded_before(s);
    const Word address = has(s) ? pointers[kAt] : 0;
    data[s] = reinterpret_cast<char*>(address);
    scales[s] = is_coded(format_of(s)) ? reinterpret_cast<unsigned char*>(pointers[kScalesAt]) : nullptr;
    // A pointer that has come through memory could be to any space, and its accesses would be slower.
    if constexpr (has(s)) __builtin_assume(__isGlobal(data[s]));
    if constexpr (is_coded(format_of(s))) __builtin_assume(__isGlobal(scales[s]));
    if constexpr (s + 1 < Rule::kStreams) {
      return unpack<s + 1>(pointers) & (address % 16 == 0);
    } else {
      return address % 16 == 0;
    }
  }
};

// A unit's place in the gradient and in the other streams, which differ if the gradient is sparse.
template <int kWidth>
struct Places {
  Place<kWidth> grad, own;
};

// `count` elements in rows of `width`, which are the rows `rows` of the other streams if that is set.
struct Grid {
  Index count, width;
  const Index* rows;
  bool aligned;

  SCRIPTOPTIM_INLINE bool is_flat() const { return !rows && width == count; }

  // Whether this unit and those before it are full and aligned.
  template <int kWidth>
  SCRIPTOPTIM_INLINE bool is_whole(Index unit) const {
    return aligned && (is_flat() || (rows && width % kWidth == 0)) && (unit + 1) * kWidth <= count;
  }

  template <int kWidth>
  SCRIPTOPTIM_INLINE Places<kWidth> unit(Index unit, bool whole) const {
    if (whole || width == count) return from<kWidth>(unit * kWidth, count, whole);
    const Index per_row = divided_up(width, kWidth), start = unit / per_row * width;
    return from<kWidth>(start + unit % per_row * kWidth, start < count ? start + width : 0, false);
  }

  // `end` is in the row of `at`.
  template <int kWidth>
  SCRIPTOPTIM_INLINE Places<kWidth> from(Index at, Index end, bool whole) const {
    const auto place = Place<kWidth>::from(at, end, whole);
    if (is_flat() || (whole && !rows) || place.count == 0) return {place, place};
    const Index row = at / width, column = at - row * width, target = rows ? rows[row] : row;
    const Index block = target * divided_up(width, kBlock) + column / kBlock;
    return {place, {target * width + column, block, place.count, whole}};
  }
};

template <class Part>
struct Constants {
  SCRIPTOPTIM_INLINE Constants(const Coefficients& in, const Verdict* verdict)
      : factor(V(in.grad_factor * (verdict ? verdict->factor : 1))),
        branches(in.branches),
        written(in.written),
        step(in.step) {
#pragma unroll
    for (int i = 0; i < Part::kCoefficients; ++i) c[i] = V(in.value[i]);
  }

  V c[Part::kCoefficients + 1], factor;
  Word branches;
  unsigned written, step;
};

// The streams, then a pass's inputs and outputs.
template <class Part, int kWidth>
struct Registers {
  static constexpr int kColumns = Part::kStreams + Part::kInputs + Part::kOutputs;
  V x[kColumns][kWidth] = {};

  template <int s = 0>
  SCRIPTOPTIM_INLINE void load_all(const Memory& memory, const Places<kWidth>& places) {
    if constexpr (has(s) && Part::kEverRead >> (s == kMaster ? kParam : s) & 1)
      load<format_of(s)>(memory.data[s], memory.scales[s], s == kGrad ? places.grad : places.own, x[s]);
    if constexpr (s + 1 < Part::kStreams) load_all<s + 1>(memory, places);
  }

  SCRIPTOPTIM_INLINE void step(const Constants<Part>& constants) {
    using Param = Codec<format_of(kParam)>;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      V one[kColumns];
#pragma unroll
      for (int s = 0; s < kColumns; ++s) one[s] = x[s][k];
      one[kGrad] *= constants.factor;
      // Where someone else has written the parameter, their value wins over the master's.
      if (has(kMaster) && Param::decode(Param::encode(one[kMaster])) == one[kParam])
        one[kParam] = one[kMaster];
      Part::update(one, constants.c, constants.branches);
      one[kMaster] = one[kParam];
#pragma unroll
      for (int s = 0; s < kColumns; ++s) x[s][k] = one[s];
    }
  }

  template <int s = 0>
  SCRIPTOPTIM_INLINE void store_all(const Memory& memory, const Place<kWidth>& place,
                                    const Constants<Part>& constants) const {
    constexpr int kFlag = s == kMaster ? kParam : s;
    if constexpr (has(s) && Part::kEverWritten >> kFlag & 1) {
      const unsigned key = key_of(constants.step, memory.position, Rule::hashed_name(s));
      if (constants.written >> kFlag & 1)
        store<format_of(s), is_random(s)>(memory.data[s], memory.scales[s], key, stride_of(constants.step),
                                          place, x[s]);
    }
    if constexpr (s + 1 < Part::kStreams) store_all<s + 1>(memory, place, constants);
  }
};

// Loads this thread's units of the block's chunk, and calls work(places, registers) for each. kTogether of
// them are loaded before the first is used, so that they are in flight together.
template <class Part, int kWidth, int kTogether, int kElements, class Work>
SCRIPTOPTIM_INLINE void for_units(const Memory& memory, const Grid& grid, Index block, Work& work) {
  constexpr int kUnits = kElements / (kThreads * kWidth);
#pragma unroll 1
  for (int done = 0; done < kUnits; done += kTogether) {
    const Index first = (block * kUnits + done) * kThreads + threadIdx.x;
    if (grid.is_whole<kWidth>(first + (kTogether - 1) * kThreads)) {
      Places<kWidth> places[kTogether];
      Registers<Part, kWidth> registers[kTogether];
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        places[k] = grid.unit<kWidth>(first + k * kThreads, true);
        registers[k].load_all(memory, places[k]);
      }
#pragma unroll
      for (int k = 0; k < kTogether; ++k) work(places[k], registers[k]);
      continue;
    }
#pragma unroll 1
    for (int k = 0; k < kTogether; ++k) {
      const Places<kWidth> places = grid.unit<kWidth>(first + k * kThreads, false);
      if (places.own.count == 0) return;
      Registers<Part, kWidth> registers;
      registers.load_all(memory, places);
      work(places, registers);
    }
  }
}

}  // namespace scriptoptim::native::cuda

#endif
