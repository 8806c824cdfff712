// The entry point of `warp_pictures`, and its arguments. reference/warp.py defines what they mean.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace yk {

// A NumPy array. Unlike a tensor's, its strides are in bytes and may be negative. None has no data.
struct Array {
  uint8_t* data = nullptr;
  int64_t item_bytes = 0;
  int64_t shape[3] = {};
  int64_t stride[3] = {};
};

// The pixels from (left, top) up to, but without, (right, bottom).
struct Rect {
  int left = 0, top = 0, right = 0, bottom = 0;

  int width() const { return right - left; }
  int height() const { return bottom - top; }
  bool is_empty() const { return right <= left || bottom <= top; }
  Rect moved(int x, int y) const { return {left + x, top + y, right + x, bottom + y}; }

  Rect within(const Rect& other) const {
    return {std::max(left, other.left), std::max(top, other.top), std::min(right, other.right),
            std::min(bottom, other.bottom)};
  }

  Rect joined(const Rect& other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {std::min(left, other.left), std::min(top, other.top), std::max(right, other.right),
            std::max(bottom, other.bottom)};
  }
};

struct PictureTile {
  Array pixels;  // (height, width, 3) bytes, or none if the tile is out of view
  int left = 0, top = 0, width = 0, height = 0;
  Array labels;  // (boxes, 5) float32, or none
  std::optional<std::array<float, 4>> label_frame;
  bool area = false;

  Rect rect() const { return {left, top, left + width, top + height}; }
};

using Homography = std::array<std::array<double, 3>, 3>;

struct PictureCanvas {
  std::vector<PictureTile> tiles;
  int width = 0, height = 0;
  std::optional<Homography> matrix;
  double zoom = 1;
  bool clip_boxes = true;
};

struct HsvGains {
  float hue = 1, saturation = 1, value = 1, hue_shift = 0;
};

struct BoxRule {
  double min_side = 0, min_area = 0, max_aspect = 0;
  std::optional<double> inset;
  bool drops_empty = false;
};

struct WarpOptions {
  std::vector<PictureCanvas> canvases;  // one, or two to mix
  double weight = 0;
  std::optional<HsvGains> hsv;
  bool flip_lr = false, flip_ud = false;
  int fill = 0;
  BoxRule rule;
  float index = 0;
};

// `out` is (3, height, width), bytes or float32. `targets` is contiguous float32, with a row of six for each
// label. Returns how many of the rows it has filled. It uses the calling thread alone.
using WarpPictures = int64_t(const WarpOptions&, const Array& out, const Array& targets);

// clang-format off
namespace baseline { WarpPictures warp_pictures; }
namespace avx2 { WarpPictures warp_pictures; }
namespace avx512 { WarpPictures warp_pictures; }
// clang-format on

}  // namespace yk
