// A convolution's prologue. Its input is its operands side by side, each normalised, activated and upsampled,
// and all padded with zeros. That is never stored whole: `Input::copy` makes one region of it at a time.
#pragma once

#include "convolution.h"
#include "cpu/affine.h"
#include "cpu/gemm/micro_kernel.h"
#include "cpu/layout.h"
#include "cpu/pair_products.h"
#include "cpu/shuffles.h"

namespace yk::YK_ISA {

// Some pixels of one image. They may lie outside it.
struct Region {
  int64_t image, top, left, height, width;
};

// Pixels in memory, each a run of channels.
template <class Element>
struct Window {
  Element* data;
  int64_t row_step, pixel_step;

  YK_INLINE Element* at(int64_t y, int64_t x) const { return data + y * row_step + x * pixel_step; }
};

// In the sense of layout.h, so a slice of channels counts.
inline bool is_channels_last(const Tensor& map) {
  int64_t step = MapLayout<int64_t>(map, true).pixel_step;
  for (const int axis : {3, 2, 0}) {
    if (map.shape[axis] > 1 && map.stride[axis] != step) return false;
    step *= map.shape[axis];
  }
  return map.stride[1] == 1 || map.shape[1] == 1;
}

template <class Element = float>
YK_INLINE Window<Element> window_of(const Tensor& map, int64_t image) {
  return {map.as<Element>() + image * map.stride[0], map.stride[2], map.stride[3]};
}

// The offset of a tap, numbered row by row, in one of a weight's kernels.
inline int64_t tap_offset(const Tensor& weight, int64_t tap) {
  return tap / weight.shape[3] * weight.stride[2] + tap % weight.shape[3] * weight.stride[3];
}

struct Input {
  const std::vector<Operand>& operands;
  std::vector<Affine> affines;  // one for each operand
  int64_t channels = 0, height, width;

  explicit Input(const std::vector<Operand>& operands)
      : operands(operands),
        height(operands[0].x.shape[2] * operands[0].scale),
        width(operands[0].x.shape[3] * operands[0].scale) {
    for (const auto& [map, norm, scale] : operands) {
      channels += map.shape[1];
      affines.push_back(norm ? Affine(*norm, map.shape[1]) : Affine(0));
    }
  }

  // Whether each operand's values can be used as they lie in memory.
  bool is_in_place() const {
    return has_whole_pixels() && std::none_of(operands.begin(), operands.end(), [](const Operand& operand) {
             return operand.norm.has_value();
           });
  }

  // Whether the input is a single map that can be read in place, in whole registers.
  bool is_one_plain_map() const {
    return operands.size() == 1 && operands[0].scale == 1 && is_in_place() && channels % kLanes == 0;
  }

  bool has_whole_pixels() const {
    return std::all_of(operands.begin(), operands.end(),
                       [](const Operand& operand) { return is_channels_last(operand.x); });
  }

  bool contains(const Region& region) const {
    return region.top >= 0 && region.left >= 0 && region.top + region.height <= height &&
           region.left + region.width <= width;
  }

  // With a `Fold` of 2, each square of four pixels becomes one pixel, with channels in (channel, y, x) order.
  template <int Fold = 1, class To = float>
  void copy(const Region& region, const Window<To>& to) const {
    if (!contains(region)) {
      for (int64_t y = 0; y < region.height / Fold; ++y)
        memset(to.at(y, 0), 0, region.width / Fold * to.pixel_step * sizeof(To));
    }
    const int64_t top = std::max<int64_t>(0, region.top), left = std::max<int64_t>(0, region.left);
    const Region inside{region.image, top, left, std::min(height, region.top + region.height) - top,
                        std::min(width, region.left + region.width) - left};
    if (inside.height <= 0 || inside.width <= 0) return;
    const uint64_t down = top - region.top, across = left - region.left;
    Window<To> part = to;
    for (size_t index = 0; index < operands.size(); ++index) {
      with_map_type(operands[index].x.dtype, [&](auto element) {
        copy_operand<Fold, decltype(element)>(index, inside, part, down, across);
      });
      part.data += operands[index].x.shape[1] * Fold * Fold;
    }
  }

  // Some pixels of a channels-last operand, with its `norm` applied if it has one.
  template <int Fold = 1, class From, class To>
  void activate_run(size_t index, const From* from, int64_t from_step, int64_t pixels, To* to,
                    int64_t to_step) const {
    const int64_t channels = operands[index].x.shape[1];
    if (Fold == 1 && !operands[index].norm) return copy_run(from, from_step, pixels, channels, to, to_step);
    const Affine::Tables tables = affines[index].tables();
    specialize(operands[index].norm->nonlinearity(), [&](Activation activation) YK_LAMBDA {
      for_each_vector(0, channels, [&](int64_t c, int count) YK_LAMBDA {
        const AffineLanes lanes = tables.from(c);
        for (int64_t x = 0; x < pixels; ++x) {
          const Vector values = lanes.forward(activation, load(from + x * from_step + c, count));
          Fold == 1 ? store_map(to + x * to_step + c, values, count)
                    : store_strided(to + x * to_step + c * Fold * Fold, Fold * Fold, values, count);
        }
      });
    });
  }

 private:
  template <int Fold, class To>
  static YK_INLINE To* folded(const Window<To>& to, uint64_t y, uint64_t x) {
    return to.at(y / Fold, x / Fold) + y % Fold * Fold + x % Fold;
  }

  // The region's corner lands `down` rows and `across` columns from the corner of `to`, before any folding.
  template <int Fold, class From, class To>
  void copy_operand(size_t index, const Region& region, const Window<To>& to, uint64_t down,
                    uint64_t across) const {
    const auto& [map, norm, scale] = operands[index];
    if (norm) return activate_pixels<Fold, From>(index, region, to, down, across);
    if (scale > 1) return copy_pixels<Fold, From>(map, scale, region, to, down, across);
    if constexpr (Fold == 2) {
      const Window<To> squares{to.at(down / 2, across / 2), to.row_step, to.pixel_step};
      if ((down | across | region.height | region.width) % 2 == 0) {
        if (map.stride[3] == 1 && map.dtype == Dtype::float32) return fold_planes(map, region, squares);
        if (map.stride[3] == 3) return fold_colours<From>(map, region, squares);
      }
    }
    copy_pixels<Fold, From>(map, 1, region, to, down, across);
  }

  template <int Fold, class From, class To>
  void activate_pixels(size_t index, const Region region, const Window<To> to, uint64_t down,
                       uint64_t across) const {
    const auto& [map, norm, scale] = operands[index];
    const Window<From> from = window_of<From>(map, region.image);
    const int64_t run = scale == 1 && Fold == 1 ? region.width : 1;
    for (int64_t y = 0; y < region.height; ++y) {
      for (int64_t x = 0; x < region.width; x += run) {
        const From* const source = scale == 1 ? from.at(region.top + y, region.left + x)
                                              : from.at((region.top + y) / scale, (region.left + x) / scale);
        activate_run<Fold>(index, source, from.pixel_step, run, folded<Fold>(to, down + y, across + x),
                           to.pixel_step);
      }
    }
  }

  // Folds a planar image, as it usually arrives. Interleaving two short loads gives two squares.
  static void fold_planes(const Tensor& map, const Region region, const Window<float> to) {
    using Pairs = double __attribute__((vector_size(16)));
    constexpr std::integer_sequence<int, 0, 1> kBoth;
    const Window<float> from = window_of(map, region.image);
    for (int64_t y = 0; y < region.height; y += 2) {
      for (int64_t c = 0; c < map.shape[1]; ++c) {
        const float *const upper = from.at(region.top + y, region.left) + c * map.stride[1],
                           *const lower = upper + from.row_step;
        float* square = to.at(y / 2, 0) + 4 * c;
        int64_t x = 0;
        for (; x + 4 <= region.width; x += 4, square += 2 * to.pixel_step) {
          const Pairs a = load_lanes<Pairs>(upper + x, kLanes), b = load_lanes<Pairs>(lower + x, kLanes);
          store_lanes(square, interleave<0>(a, b, kBoth), kLanes);
          store_lanes(square + to.pixel_step, interleave<1>(a, b, kBoth), kLanes);
        }
        if (x < region.width) std::copy_n(lower + x, 2, std::copy_n(upper + x, 2, square));
      }
    }
  }

  // Folds a channels-last image of three colours. The ends of two short loads make one colour's square.
  template <class From>
  static void fold_colours(const Tensor& map, const Region region, const Window<float> to) {
    using Four = float __attribute__((vector_size(16)));
    const Window<From> from = window_of<From>(map, region.image);
    for (int64_t y = 0; y < region.height; y += 2) {
      for (int64_t c = 0; c < map.shape[1]; ++c) {
        const From* upper = from.at(region.top + y, region.left) + c * map.stride[1];
        float* square = to.at(y / 2, 0) + 4 * c;
        for (int64_t x = 0; x < region.width; x += 2, upper += 6, square += to.pixel_step) {
          const From* const lower = upper + from.row_step;
          if constexpr (std::is_same_v<From, float>) {
            const Four a = load_lanes<Four>(upper, kLanes), b = load_lanes<Four>(lower, kLanes);
            store_lanes(square, Four{a[0], a[3], b[0], b[3]}, kLanes);
          } else {
            store_lanes(square, Four{read(upper), read(upper + 3), read(lower), read(lower + 3)}, kLanes);
          }
        }
      }
    }
  }

  template <class From, class To>
  static YK_INLINE void copy_run(const From* from, int64_t from_step, int64_t pixels, int64_t channels,
                                 To* to, int64_t to_step) {
    if (from_step == channels && to_step == channels) {
      channels *= std::exchange(pixels, 1);
      if (std::is_same_v<From, To>) return void(memcpy(to, from, channels * sizeof(To)));
    }
    for (int64_t x = 0; x < pixels; ++x, from += from_step, to += to_step) {
      for_each_vector(0, channels, [&](int64_t c, int count) YK_LAMBDA {
        if constexpr (std::is_same_v<From, To> && sizeof(To) == 2) {
          store_lanes(to + c, load_lanes<Shorts>(from + c, count), count);
        } else {
          store_map(to + c, load(from + c, count), count);
        }
      });
    }
  }

  // A row of a planar image of three colours, as it usually arrives.
  template <class From, class To>
  static void interleave_planes(const From* from, int64_t plane_step, int64_t pixels, To* to) {
    for_each_vector(0, pixels, [&](int64_t x, int count) YK_LAMBDA {
      const Vector a = load(from + x, count), b = load(from + plane_step + x, count),
                   c = load(from + 2 * plane_step + x, count);
      unrolled<3>([&](auto part) YK_LAMBDA {
        if (const int left = 3 * count - part * kLanes; left > 0)
          store_map(to + 3 * x + part * kLanes,
                    interleave<part>(a, b, c, std::make_integer_sequence<int, kLanes>{}),
                    std::min(left, kLanes));
      });
    });
  }

  template <int Fold, class From, class To>
  static YK_INLINE void copy_pixels(const Tensor& map, int scale, const Region region, const Window<To> to,
                                    uint64_t down, uint64_t across) {
    const Window<From> from = window_of<From>(map, region.image);
    const int64_t channels = map.shape[1], channel_step = map.stride[1];
    for (int64_t y = 0; y < region.height; ++y) {
      auto source = [&](int64_t x)
                        YK_LAMBDA { return from.at((region.top + y) / scale, (region.left + x) / scale); };
      auto target = [&](int64_t x) YK_LAMBDA { return folded<Fold>(to, down + y, across + x); };
      if (Fold == 1 && channel_step == 1) {
        const int64_t run = scale == 1 ? region.width : 1;
        for (int64_t x = 0; x < region.width; x += run)
          copy_run(source(x), from.pixel_step, run, channels, target(x), to.pixel_step);
      } else if (Fold == 1 && scale == 1 && channels == 3 && from.pixel_step == 1 && to.pixel_step == 3) {
        interleave_planes(source(0), channel_step, region.width, target(0));
      } else {
        for (int64_t c = 0; c < channels; ++c) {
#pragma GCC unroll 4
          for (int64_t x = 0; x < region.width; ++x)
            write(target(x) + c * Fold * Fold, read(source(x) + c * channel_step));
        }
      }
    }
  }
};

}  // namespace yk::YK_ISA
