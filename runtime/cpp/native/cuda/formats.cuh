// Decodes and encodes each format, and moves a thread's neighbouring elements in one access.
#pragma once

namespace scriptoptim::native::cuda {

template <Format kFormat>
struct Codec {
  using Raw = float;
  using Value = float;
  static SCRIPTOPTIM_INLINE float decode(float raw) { return raw; }
  static SCRIPTOPTIM_INLINE float encode(float x) { return x; }
};

template <>
struct Codec<Format::kDouble> {
  using Raw = double;
  using Value = double;
  static SCRIPTOPTIM_INLINE double decode(double raw) { return raw; }
  static SCRIPTOPTIM_INLINE double encode(double x) { return x; }
};

template <>
struct Codec<Format::kBFloat16> {
  using Raw = unsigned short;
  using Value = float;
  static SCRIPTOPTIM_INLINE float decode(Raw raw) { return __uint_as_float(unsigned(raw) << 16); }
  static SCRIPTOPTIM_INLINE Raw encode(float x) { return to_bfloat16(x); }
};

template <>
struct Codec<Format::kHalf> {
  using Raw = unsigned short;
  using Value = float;
  static SCRIPTOPTIM_INLINE float decode(Raw raw) { return from_half(raw); }
  static SCRIPTOPTIM_INLINE Raw encode(float x) { return to_half(x); }
};

template <>
struct Codec<Format::kSigned8> : Codes<true> {
  using Raw = unsigned char;
};

template <>
struct Codec<Format::kUnsigned8> : Codes<false> {
  using Raw = unsigned char;
};

// A unit, or as much of one as its row has left.
template <int kWidth>
struct Place {
  // With `whole`, which is always a constant, the unit is full and aligned. A test at run time would put a
  // branch between a thread's loads, and each would wait for the one before.
  static SCRIPTOPTIM_INLINE Place from(Index at, Index end, bool whole) {
    return {at, at / kBlock, whole || end - at >= kWidth ? kWidth : end > at ? int(end - at) : 0, whole};
  }

  Index at;
  Index block;  // Of codes.
  int count;
  bool whole;
};

template <class Raw, int kWidth>
struct alignas(sizeof(Raw) * kWidth < 16 ? sizeof(Raw) * kWidth : 16) Wide {
  Raw at[kWidth];
};

template <Format kFormat, int kWidth, class V>
SCRIPTOPTIM_INLINE void load(const char* data, const unsigned char* scales, const Place<kWidth>& place,
                             V* to) {
  using Code = Codec<kFormat>;
  using Raw = typename Code::Raw;
  const Raw* from = reinterpret_cast<const Raw*>(data) + place.at;
  Wide<Raw, kWidth> wide;
  if (place.whole) {
    wide = *reinterpret_cast<const Wide<Raw, kWidth>*>(from);
  } else {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) wide.at[k] = k < place.count ? from[k] : Raw(0);
  }
  if constexpr (is_coded(kFormat)) {
    const float unit = Code::unit_of(place.count > 0 ? unsigned(scales[place.block]) : 0u);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) to[k] = Code::decode(unsigned(wide.at[k]), unit);
  } else {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) to[k] = Code::decode(wide.at[k]);
  }
}

// Codes are stored a whole block at a time.
template <Format kFormat, bool kRandom, int kWidth, class V>
SCRIPTOPTIM_INLINE void store(char* data, unsigned char* scales, unsigned key, unsigned stride,
                              const Place<kWidth>& place, const V* from) {
  using Code = Codec<kFormat>;
  using Raw = typename Code::Raw;
  Raw* to = reinterpret_cast<Raw*>(data) + place.at;
  float inverse = 0;
  if constexpr (is_coded(kFormat)) {
    static_assert(kWidth == kBlock);
    float largest = 0;
#pragma unroll
    for (int k = 0; k < kWidth; ++k)
      largest = larger(k < place.count ? Code::finite_size(from[k]) : 0.0f, largest);
    const unsigned scale = Code::scale_for(largest);
    if (place.count > 0) scales[place.block] = scale;
    inverse = Code::inverse_of(scale);
  }
  Wide<Raw, kWidth> wide;
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    const unsigned counter = key + (unsigned(place.at) + k) * stride;
    if constexpr (is_coded(kFormat)) {
      wide.at[k] = Code::encode(from[k], inverse, counter);
    } else if constexpr (kRandom) {
      wide.at[k] =
          kFormat == Format::kHalf ? half_at_random(from[k], counter) : bfloat16_at_random(from[k], counter);
    } else {
      wide.at[k] = Code::encode(from[k]);
    }
  }
  if (place.whole) {
    *reinterpret_cast<Wide<Raw, kWidth>*>(to) = wide;
  } else {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      if (k < place.count) to[k] = wide.at[k];
    }
  }
}

}  // namespace scriptoptim::native::cuda
