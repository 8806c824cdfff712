// The scales of Winograd's convolutions in int16. They come from the values at hand, so nothing is
// calibrated.
//
// A sum of products must fit in 32 bits. By Cauchy-Schwarz it does if the 2-norms of its two vectors multiply
// to less than 2^31. So each output channel's filters are scaled to one norm, and each tile's points to
// another. With 128 channels, a typical factor then has 12 bits where bfloat16 has 8.
//
// Each input channel also has an *importance*, the size of its weights. That is divided out of the filters
// and multiplied into the points, so that a channel with large values and small weights does not drown the
// rest.
#pragma once

#include <cfloat>
#include <cmath>
#include <functional>

#include "cpu/shuffles.h"
#include "cpu/vector.h"

namespace yk::YK_ISA {

// The 2% that these leave covers what rounding adds to a norm, for up to 65,536 channels.
constexpr float kPointNorm = 65536, kFilterNorm = 0.98f * 32768, kLargestPoint = 32766;
constexpr int64_t kMostFixedPointChannels = 65536;

// They follow the packed filters.
template <class Float>
struct FixedPointScales {
  Float* units;        // the value of 1 in each output channel's filters
  Float* importances;  // of each input channel

  FixedPointScales(Float* first, int64_t columns) : units(first), importances(first + columns * kLanes) {}
  static int64_t floats(int64_t columns, int64_t inputs) { return columns * kLanes + whole_vectors(inputs); }
};

// The largest magnitude in each lane. It compares bits, so that a NaN wins.
class Peak {
 public:
  YK_INLINE void add(Vector values) { bits_ = larger_bits(bits_, bit_cast<Ints>(absolute(values))); }
  YK_INLINE Vector lanes() const { return bit_cast<Vector>(bits_); }
  YK_INLINE float overall() const {
    return bit_cast<Vector>(
        across_lanes(bits_, [](Ints a, Ints b) YK_LAMBDA { return larger_bits(a, b); }))[0];
  }

 private:
  static YK_INLINE Ints larger_bits(Ints a, Ints b) { return a > b ? a : b; }

  Ints bits_{};
};

// Bounds the norm of every point of a tile, by each channel's largest value in any of them.
class TileRange {
 public:
  YK_INLINE void add(Vector peaks) { peak_.add(peaks), squares_ += peaks * peaks; }

  // The value of 1 in the tile's points. It is not finite if one of them is not.
  YK_INLINE float unit(int64_t channels) const {
    const float peak = peak_.overall(), squares = across_lanes(squares_, std::plus<>())[0];
    const bool can_be_squared = peak > 1e-15f && peak < 1e15f;
    const float by_norm = can_be_squared ? std::sqrt(squares) * (1 / kPointNorm)
                                         : peak * (std::sqrt(float(channels)) / kPointNorm);
    return std::max(peak * (1 / kLargestPoint), by_norm) + FLT_MIN;
  }

 private:
  Peak peak_;
  Vector squares_{};
};

}  // namespace yk::YK_ISA
