// Writes rows of pixels to a (3, height, width) array of bytes or floats, with any strides.
#pragma once

#include "cpu/warp/pixels.h"
#include "warp.h"

namespace yk::YK_ISA::warp {

class Output {
 public:
  explicit Output(const Array& out)
      : out_(out),
        width_(out.shape[2]),
        is_interleaved_(out.stride[2] == 3 * out.item_bytes && std::abs(out.stride[0]) == out.item_bytes),
        levels_(int64_t{3} * width_) {
    // Each 16 bytes of a register pack their four pixels into three words, and then the gaps are closed.
    for (int lane = 0; lane < kLanes; ++lane) {
      words_[lane] = std::min(lane / 3 * 4 + lane % 3, kLanes - 1);
      for (int byte = 0; byte < 4; ++byte) {
        const int at = lane % 4 * 4 + byte, channel = out.stride[0] > 0 ? at % 3 : 2 - at % 3;
        bytes_[lane] |= (at / 3 * 4 + channel) % 16 << 8 * byte;
      }
    }
  }

  // `row` is in a `Buffer`.
  void write(int y, const Pixel* row) const {
    uint8_t *to = out_.data + y * out_.stride[1], *levels = levels_.data();
    if (is_interleaved_) {
      const Ints words = words_, bytes = bytes_;
      for (int64_t x = 0, width = width_; x < width; x += kLanes)
        store_lanes(levels + 3 * x, permute(shuffle_bytes(load_pixels(row + x), bytes), words), kLanes);
      return copy_levels(to + std::min<int64_t>(2 * out_.stride[0], 0), out_.item_bytes, int64_t{3} * width_);
    }
    const bool is_direct = out_.item_bytes == 1 && out_.stride[2] == 1;
    for (int c = 0; c < 3; ++c, to += out_.stride[0]) {
      uint8_t* plane = is_direct ? to : levels;
      for_each_vector(0, width_, [&](int64_t x, int count) YK_LAMBDA {
        store_lanes(plane + x, from_ints<Bytes>(load_pixels(row + x) >> 8 * c & 255), count);
      });
      if (!is_direct) copy_levels(to, out_.stride[2], width_);
    }
  }

 private:
  void copy_levels(uint8_t* to, int64_t step, int64_t count) const {
    const uint8_t* levels = levels_.data();
    if (out_.item_bytes == 1) {
      if (step == 1) return void(memcpy(to, levels, count));
      for (int64_t i = 0; i < count; ++i) to[i * step] = levels[i];
      return;
    }
    for_each_vector(0, count, [&](int64_t i, int lanes) YK_LAMBDA {
      const Vector fractions = to_floats(to_ints(load_lanes<Bytes>(levels + i, kLanes))) / 255.0f;
      store_strided(reinterpret_cast<float*>(to + i * step), step / kFloatBytes, fractions, lanes);
    });
  }

  Array out_;
  int width_;
  bool is_interleaved_;
  Buffer<uint8_t> levels_;  // a row's bytes, in the order that they go to memory
  Ints words_{}, bytes_{};
};

}  // namespace yk::YK_ISA::warp
