// The forward pass of Winograd's convolutions. A thread takes a block of tiles through all three steps while
// the block is in its cache:
// 1. The input transform turns each tile's window of pixels into *points*: (point, tile, input channel).
// 2. For each panel of weights, one GEMM per *product* gives (tile, product, output channel).
// 3. The output transform turns a tile's products into its pixels, which go through the epilogue.
#include "cpu/conv/winograd.h"
#include "cpu/conv/algorithms.h"
#include "cpu/conv/fixed_point.h"
#include "cpu/conv/statistics.h"
#include "cpu/gemm/gemm.h"

namespace yk::YK_ISA {
namespace {

template <class Traits, class Method>
class WinogradConvolution {
  using Factor = typename Traits::Input;
  static constexpr int kTile = Method::kTile, kWindow = Method::kWindow, kFold = Method::kFold;
  static constexpr int kAdvance = kTile * Method::kStride;  // from one window to the next
  static constexpr int kProductSide = Method::kOutput.kColumns;
  static constexpr int kMostTiles = 5 * kPanelRows;  // in a block

 public:
  WinogradConvolution(const Input& input, const float* packed, const Geometry& geometry, const Output& output)
      : input_(input),
        output_(output),
        packed_(packed),
        tiling_(output, geometry, kTile),
        channels_(input.channels * kFold * kFold),
        depth_(ceil_div(channels_, Traits::kDepth)),
        tile_step_(whole_vectors(channels_)),
        block_tiles_(block_size()),
        point_step_(odd_lines(block_tiles_ * tile_step_ / Traits::kDepth) * Traits::kDepth),
        scales_(packed + Method::kFilters * depth_ * output.columns.size() * kLanes, output.columns.size()),
        reads_in_place_(kFold == 1 && input.is_one_plain_map()),
        strip_tiles_(reads_in_place_ ? 1 : std::max<int64_t>(1, 4096 / (kWindow * kAdvance * tile_step_))) {}

  void run() const {
    const int64_t points = Method::kPoints * point_step_ / Traits::kDepth,
                  products = block_tiles_ * Method::kProducts * kPanelColumns * kLanes,
                  strip = strip_floats(), unscaled = Traits::kIsFixedPoint ? Method::kPoints * tile_step_ : 0;
    const Work work{tiling_.count,
                    output_.panels.parts,
                    Method::kPoints * depth_,
                    block_tiles_,
                    points + products + strip + unscaled,
                    0.1};
    for_each_block(output_, tiling_, work, [&](const Task& task) {
      Factor* const transformed = reinterpret_cast<Factor*>(task.scratch);
      float* const sums = task.scratch + points;
      float units[kMostTiles];  // of each tile's fixed-point points
      read_tiles(task, sums + products, transformed, units);
      const NextLines next(input_, output_, tiling_, task);
      Prefetcher prefetcher = next.spread_over(output_.steps(task.first_panel, task.last_panel, depth_) *
                                               Method::kPoints * ceil_div(task.rows, kPanelRows));
      for (int64_t panel = task.first_panel; panel < task.last_panel; ++panel) {
        multiply_panel(task, panel, transformed, sums, prefetcher);
        write_tiles(task, panel, sums, units);
      }
    });
  }

 private:
  // Weights that fit in the second-level cache stay there beside a small block. Others are fetched for each
  // block, which must be large enough to hide that.
  int64_t block_size() const {
    const int64_t weights = Method::kFilters * depth_ * output_.columns.size() * sizeof(Vector);
    const bool are_cached = weights <= (Method::kStride + 1) * (256 << 10), is_shallow = channels_ <= 16;
    return are_cached && !is_shallow ? 2 * kPanelRows : kMostTiles;
  }

  static int64_t strip_width(int64_t tiles) { return (tiles - 1) * kAdvance + kWindow; }
  int64_t strip_floats() const { return kWindow * strip_width(strip_tiles_) * tile_step_; }

  void read_tiles(const Task& task, float* strip, Factor* transformed, float* units) const {
    // The lanes past the last channel are transformed too.
    if (channels_ < tile_step_) std::fill_n(strip, strip_floats(), 0.0f);
    Vector* const unscaled = reinterpret_cast<Vector*>(strip + strip_floats());
    tiling_.for_each_strip(task.first_row, task.rows, strip_tiles_, [&](const Region& pixels, int64_t tiles) {
      auto transform_strip = [&](auto window) {
        for (int64_t i = 0; i < tiles;
             ++i, transformed += tile_step_, window.data += kAdvance * window.pixel_step) {
          if constexpr (Traits::kIsFixedPoint) {
            *units++ = transform_to_fixed_point(window, unscaled, transformed);
          } else {
            transform_window(window, transformed);
          }
        }
      };
      const Region region = tiling_.input_of(pixels);
      if constexpr (kFold == 1) {
        if (reads_in_place_ && input_.contains(region)) {
          const Tensor& map = input_.operands[0].x;
          return with_map_type(map.dtype, [&](auto element) {
            auto window = window_of<decltype(element)>(map, region.image);
            window.data = window.at(region.top, region.left);
            transform_strip(window);
          });
        }
      }
      const Window<float> window{strip, strip_width(tiles) * tile_step_, tile_step_};
      input_.copy<kFold>(region, window);
      transform_strip(window);
    });
  }

  template <class Element>
  void transform_window(const Window<Element> window, Factor* to) const {
    const int64_t point_step = point_step_, channels = channels_;
    for (int64_t c = 0; c < channels; c += kLanes) {
      transform_square<Method::kInput>([&](int y, int x) YK_LAMBDA { return load(window.at(y, x) + c); },
                                       [&](int y, int x, Vector value) YK_LAMBDA {
                                         store(to + (y * kWindow + x) * point_step + c, value);
                                       });
    }
  }

  // Returns the value of 1 in the points.
  template <class Element>
  float transform_to_fixed_point(const Window<Element> window, Vector* unscaled, Factor* to) const {
    const int64_t point_step = point_step_, channels = channels_;
    const float* const importances = scales_.importances;
    TileRange range;
    Vector* points = unscaled;
    for (int64_t c = 0; c < channels; c += kLanes, points += Method::kPoints) {
      Peak peak;
      transform_square<Method::kInput>([&](int y, int x) YK_LAMBDA { return load(window.at(y, x) + c); },
                                       [&](int y, int x, Vector value)
                                           YK_LAMBDA { peak.add(points[y * kWindow + x] = value); });
      range.add(peak.lanes() * load(importances + c));
    }
    const float unit = range.unit(channels), inverse = 1 / unit;
    for (int64_t c = 0; c < channels; c += kLanes, unscaled += Method::kPoints) {
      const Vector scale = load(importances + c) * inverse;
#pragma GCC unroll 9
      for (int point = 0; point < Method::kPoints; ++point) {
        const Ints rounded = Traits::rounded(unscaled[point] * scale);
        store_lanes(to + point * point_step + c, __builtin_convertvector(rounded, Shorts), kLanes);
      }
    }
    return unit;
  }

  void multiply_panel(const Task& task, int64_t panel, const Factor* transformed, float* sums,
                      Prefetcher& prefetcher) const {
    constexpr const auto& kSchedule = Method::kSchedule;
    auto weights_of = [&](int64_t panel) {
      return packed_ + output_.panels.begin(panel) * kLanes * depth_ * Method::kFilters;
    };
    const int columns = output_.panels.size(panel);
    const int64_t width = columns * kLanes, slot_step = depth_ * width;
    const float* const weights = weights_of(panel);
    Gemm<Traits> product{
        0, columns, task.rows, tile_step_ * int64_t{sizeof(Factor)}, depth_, kStepBytes<Traits>, false};
    for (int index = 0; index < Method::kProducts; ++index) {
      product.terms = kSchedule.first_term[index + 1] - kSchedule.first_term[index];
      for (int i = 0; i < product.terms; ++i) {
        const auto [point, slot] = kSchedule.terms[kSchedule.first_term[index] + i];
        product.left[i] = transformed + point * point_step_;
        product.right[i] = weights + slot * slot_step;
      }
      const int next = (index + 1) % Method::kProducts, slot = kSchedule.first_new_slot[next];
      const float* const upcoming =
          next ? weights + slot * slot_step
               : weights_of(panel + 1 < task.last_panel ? panel + 1 : task.first_panel);
      prefetcher.fetch_weights(
          upcoming, (kSchedule.first_new_slot[next + 1] - slot) * slot_step,
          ceil_div(task.rows, kPanelRows) * product.terms * ceil_div(depth_, step_depth(columns)));
      product.run(sums + index * width, Method::kProducts * width, prefetcher);
    }
  }

  void write_tiles(const Task& task, int64_t panel, const float* sums, const float* units) const {
    const int columns = output_.panels.size(panel);
    const int64_t first_column = output_.panels.begin(panel);
    const int64_t width = columns * kLanes, map_width = output_.width;
    tiling_.for_each_strip(task.first_row, task.rows, 1, [&](const Region& tile, int64_t) {
      const int64_t corner = (tile.image * output_.height + tile.top) * map_width + tile.left;
      const int64_t rows = output_.height - tile.top, pixels = map_width - tile.left;
      for (int column = 0; column < columns; ++column) {
        Column own = output_.columns[first_column + column];
        if (Traits::kIsFixedPoint)
          own.affine.scale *= load(scales_.units + (first_column + column) * kLanes) * *units;
        own.write([&](auto finish) YK_LAMBDA {
          transform_square<Method::kOutput>(
              [&](int y, int x)
                  YK_LAMBDA { return load(sums + (y * kProductSide + x) * width + column * kLanes); },
              [&](int y, int x, Vector sum) YK_LAMBDA {
                if (y < rows && x < pixels) finish(corner + y * map_width + x, sum);
              });
        });
      }
      sums += Method::kProducts * width, ++units;
    });
  }

  const Input& input_;
  const Output& output_;
  const float* const packed_;
  const Tiling tiling_;
  const int64_t channels_, depth_, tile_step_, block_tiles_;  // the depth is in multiply-adds
  const int64_t point_step_;  // an odd number of cache lines, so that a tile's points fall in different sets
  const FixedPointScales<const float> scales_;
  const bool reads_in_place_;
  const int64_t strip_tiles_;  // how many windows are copied at once
};

}  // namespace

void convolve_winograd(const Input& input, const float* packed, const Geometry& geometry, Strategy strategy,
                       const Output& output) {
  with_traits(strategy, [&](auto traits) {
    using Traits = decltype(traits);
    with_winograd<Traits>(strategy.algorithm, [&](auto method) {
      WinogradConvolution<Traits, decltype(method)>(input, packed, geometry, output).run();
    });
  });
}

}  // namespace yk::YK_ISA
