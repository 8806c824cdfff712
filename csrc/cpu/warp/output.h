// Writes rows of pixels to a (3, height, width) array of bytes or floats, with any strides.
#pragma once

#include "cpu/warp/pixels.h"
#include "warp.h"

namespace yk::YK_ISA::warp {

class Output {
 public:
  Output(const Array& out, bool is_mirrored)
      : out_(out),
        width_(out.shape[2]),
        is_mirrored_(is_mirrored),
        is_interleaved_(out.stride[2] == 3 * out.item_bytes && std::abs(out.stride[0]) == out.item_bytes),
        levels_(3 * whole_vectors(width_)) {
    // Each 16 bytes of a register sort their four pixels into three words. Then the words are gathered: in
    // order if the channels are interleaved, and otherwise channel by channel.
    constexpr int kQuads = kLanes / 4;
    const auto place = [&](int number, int count) { return is_mirrored ? count - 1 - number : number; };
    for (int quad = 0; quad < kQuads; ++quad) {
      for (int at = 0; at < 12; ++at) {
        const int word = at / 4, pixel = is_interleaved_ ? at / 3 : at % 4;
        const int channel = !is_interleaved_ ? word : out.stride[0] > 0 ? at % 3 : 2 - at % 3;
        bytes_[4 * quad + word] |= (4 * place(pixel, 4) + channel) << 8 * (at % 4);
        words_[is_interleaved_ ? 3 * quad + word : kQuads * word + quad] = 4 * place(quad, kQuads) + word;
      }
    }
  }

  // Stores that miss the caches would stall, so a row's lines are asked for before it is computed.
  void prefetch(int y) const {
    if (!is_direct()) return;
    for (int c = 0; c < 3; ++c) {
      const uint8_t* plane = out_.data + c * out_.stride[0] + y * out_.stride[1];
      for (int x = 0; x < width_; x += 64) prefetch_to_write(plane + x);
    }
  }

  // `row` is in a `Buffer`.
  void write(int y, const Pixel* row) const {
    uint8_t *to = out_.data + y * out_.stride[1], *levels = levels_.data();
    const Ints words = words_, bytes = bytes_;
    const int64_t width = width_, step = is_mirrored_ ? -1 : 1;
    const Pixel* first = is_mirrored_ ? row + width - kLanes : row;
    const auto sorted = [=](int64_t x) YK_LAMBDA {
      return permute_across(shuffle_bytes(load_pixels(first + step * x), bytes), words);
    };
    if (is_interleaved_) {
      for (int64_t x = 0; x < width; x += kLanes) store_lanes(levels + 3 * x, sorted(x), kLanes);
      return copy_levels(levels, to + std::min<int64_t>(2 * out_.stride[0], 0), out_.item_bytes, 3 * width);
    }
    uint8_t* planes = is_direct() ? to : levels;
    const int64_t plane_step = is_direct() ? out_.stride[0] : width;
    for_each_vector(0, width, [&](int64_t x, int count) YK_LAMBDA {
      const auto channels = bit_cast<std::array<Bytes, 4>>(sorted(x));
      for (int c = 0; c < 3; ++c) store_lanes(planes + c * plane_step + x, channels[c], count);
    });
    if (is_direct()) return;
    for (int c = 0; c < 3; ++c)
      copy_levels(levels + c * width, to + c * out_.stride[0], out_.stride[2], width);
  }

 private:
  bool is_direct() const { return out_.item_bytes == 1 && out_.stride[2] == 1; }

  void copy_levels(const uint8_t* levels, uint8_t* to, int64_t step, int64_t count) const {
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
  bool is_mirrored_, is_interleaved_;
  Buffer<uint8_t> levels_;  // a row's bytes, in the order that they go to memory
  Ints words_{}, bytes_{};
};

}  // namespace yk::YK_ISA::warp
