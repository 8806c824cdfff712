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

// Gains in OpenCV's 8-bit HSV, whose hue runs from 0 to 179.
//
// A pixel's way there and back is a chain of about 100 cycles. As one loop, that leaves the processor mostly
// waiting, so it is cut into stages, each of which runs over many registers.
class HsvScaler {
 public:
  HsvScaler(const HsvGains& gains, Pixel fill) : gains_(gains), fill_(fill) {
    gains_.saturation = std::max(gains.saturation, 0.0f), gains_.value = std::max(gains.value, 0.0f);
    Pixel pixels[kLanes];
    fill_pixels(pixels, kLanes, fill);
    Pixel* place = pixels;
    convert(&place, 1);
    background_ = pixels[0];
  }

  // A third of a typical mosaic is background, which is converted only once.
  void scale(Pixel* row, int width) const {
    Pixel* places[kRegisters];
    int count = 0;
    const Ints fill = Ints{} + fill_, background = Ints{} + background_;
    for (Pixel* at = row; at < row + width; at += kLanes) {
      if (at[0] != fill[0] || lane_bits(load_pixels(at) != fill)) {
        places[count++] = at;
        if (count == kRegisters) convert(places, std::exchange(count, 0));
      } else {
        store_lanes(at, background, kLanes);
      }
    }
    convert(places, count);
  }

 private:
  using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
  static constexpr int kRegisters = 40;

  // scale * dividend / divisor, by way of a reciprocal with 12 bits after the point. Every product has at
  // most 24 bits, so floats give the result of OpenCV's integer arithmetic.
  static YK_INLINE Vector reciprocal(float scale, Vector divisor) {
    return rounded(scale * 4096 / larger(divisor, splat<Vector>(1)));
  }
  static YK_INLINE Vector quotient(Vector dividend, Vector reciprocal) {
    return floored(multiply_add(dividend * (1.0f / 4096), reciprocal, splat<Vector>(0.5f)));
  }

  void convert(Pixel* const* places, int count) const {
    const HsvGains gains = gains_;
    Vector hues[kRegisters], saturations[kRegisters], values[kRegisters];
    for (int i = 0; i < count; ++i) {
      const Ints pixels = load_pixels(places[i]);
      const Vector red = to_floats(pixels & 255), green = to_floats(pixels >> 8 & 255);
      const Vector blue = to_floats(pixels >> 16 & 255);
      const Vector value = larger(red, larger(green, blue)),
                   range = value - smaller(red, smaller(green, blue));
      hues[i] = value == red     ? green - blue
                : value == green ? multiply_add(range, 2, blue - red)
                                 : multiply_add(range, 4, red - green);
      saturations[i] = range, values[i] = value;
    }
    for (int i = 0; i < count; ++i) {
      hues[i] = quotient(hues[i], reciprocal(30, saturations[i]));
      saturations[i] = quotient(saturations[i], reciprocal(255, values[i]));
    }
    for (int i = 0; i < count; ++i) {
      hues[i] = floored((hues[i] < 0.0f ? hues[i] + 180.0f : hues[i]) * gains.hue + gains.hue_shift) - 30.0f;
      saturations[i] = floored(at_most(saturations[i] * gains.saturation, 255)) * (1.0f / 255);
      values[i] = floored(at_most(values[i] * gains.value, 255));
    }
    // Over the first third of the hues, green rises to the value and then red falls from it, while blue stays
    // lowest. The other thirds are the same with the channels rotated.
    Ints rotations[kRegisters];
    for (int i = 0; i < count; ++i) {
      const Vector third = floored(multiply_add(hues[i], 1.0f / 60, splat<Vector>(30.5f / 60)));
      const Vector turns = floored(multiply_add(third, 1.0f / 3, splat<Vector>(0.5f / 3)));
      hues[i] = multiply_add(third, -60, hues[i]);  // from the middle of the third
      rotations[i] = truncated(multiply_add(turns, -3, third)) << 3;
    }
    for (int i = 0; i < count; ++i) {
      // The order of the products decides which whole levels round down to the one below.
      const Vector top = values[i] * (1.0f / 255);
      const auto level = [&](Vector fall) YK_LAMBDA { return truncated(top * (1.0f - fall) * 255.0f); };
      const Ints high = truncated(values[i]),
                 middle = level(saturations[i] * (absolute(hues[i]) * (1.0f / 30)));
      const Ints pixels = (hues[i] < 0.0f ? high | middle << 8 : middle | high << 8) | level(saturations[i])
                                                                                           << 16;
      const Words words = bit_cast<Words>(pixels), by = bit_cast<Words>(rotations[i]);
      store_lanes(places[i], words << by | words >> (24 - by), kLanes);
    }
  }

  HsvGains gains_;
  Pixel fill_, background_;
};

}  // namespace yk::YK_ISA::warp
