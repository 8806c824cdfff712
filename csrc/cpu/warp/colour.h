// Mix-up and HSV gains, on a row in a `Buffer`. They work on whole registers, and so past the row's end.
#pragma once

#include "cpu/warp/pixels.h"
#include "warp.h"

namespace yk::YK_ISA::warp {

// In doubles, like NumPy: whether two equal levels mix to that level or to the one below depends on it.
inline void mix_row(Pixel* row, const Pixel* other, int width, double weight) {
  uint8_t* __restrict first = reinterpret_cast<uint8_t*>(row);
  const uint8_t* __restrict second = reinterpret_cast<const uint8_t*>(other);
  for (int64_t i = 0; i < int64_t{4} * width; ++i)
    first[i] = static_cast<int>(first[i] * weight + second[i] * (1 - weight));
}

// OpenCV's 8-bit HSV, whose hue runs from 0 to 179. On the way there, every product has at most 24
// bits, so floats give the result of its integer arithmetic.
YK_INLINE Ints with_gains(Ints pixels, const HsvGains& gains) {
  const Vector red = to_floats(pixels & 255), green = to_floats(pixels >> 8 & 255);
  const Vector blue = to_floats(pixels >> 16 & 255);
  const Vector value = larger(red, larger(green, blue)), range = value - smaller(red, smaller(green, blue));
  const Vector twice = range + range;
  const Vector angle = value == red     ? green - blue
                       : value == green ? blue - red + twice
                                        : red - green + twice + twice;
  const auto quotient = [](Vector dividend, float scale, Vector divisor) YK_LAMBDA {
    const Vector reciprocal = rounded(scale * 4096 / larger(divisor, splat<Vector>(1)));
    return floored(dividend * (1.0f / 4096) * reciprocal + 0.5f);
  };
  const Vector saturation = quotient(range, 255, value);
  Vector hue = quotient(angle, 30, range);
  hue = hue < 0.0f ? hue + 180.0f : hue;

  hue = floored(hue * gains.hue + gains.hue_shift);
  hue -= 180.0f * floored(hue * (1.0f / 180) + 1.0f / 360);
  const Vector top = floored(clamped(value * gains.value, 0, 255)) * (1.0f / 255);
  const Vector fall = floored(clamped(saturation * gains.saturation, 0, 255)) * (1.0f / 255);

  // A channel falls from `top` over 30 steps of hue. The order of the products decides which whole levels
  // round down to the one below.
  const auto level = [&](Vector steps) YK_LAMBDA {
    return truncated(top * (1.0f - fall * (clamped(steps, 0, 30) * (1.0f / 30))) * 255.0f);
  };
  return level(60.0f - absolute(hue - 90.0f)) | level(absolute(hue - 60.0f) - 30.0f) << 8 |
         level(absolute(hue - 120.0f) - 30.0f) << 16;
}

// A third of a typical mosaic is background, which is converted only once.
inline void scale_hsv(Pixel* row, int width, const HsvGains gains, Pixel fill) {
  const Ints background = with_gains(Ints{} + fill, gains);
  for (int x = 0; x < width; x += kLanes) {
    const Ints pixels = load_pixels(row + x);
    store_lanes(row + x, lane_bits(pixels != fill) ? with_gains(pixels, gains) : background, kLanes);
  }
}

}  // namespace yk::YK_ISA::warp
