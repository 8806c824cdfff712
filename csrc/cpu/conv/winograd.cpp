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
#include "cpu/shuffles.h"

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
  // block, which must be large enough to hide that. 16-bit points take half the room, so theirs is always
  // large.
  int64_t block_size() const {
    const int64_t weights = Method::kFilters * depth_ * output_.columns.size() * sizeof(Vector);
    const bool are_cached = weights <= (Method::kStride + 1) * (256 << 10), is_shallow = channels_ <= 16;
    return are_cached && !is_shallow && Traits::kDepth == 1 ? 2 * kPanelRows : kMostTiles;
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
            *units = transform_unscaled(window, unscaled).unit(channels_);
            round_points(unscaled, *units++, transformed);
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
  __attribute__((noinline)) void transform_window(const Window<Element> window, Factor* to) const {
    const int64_t point_step = point_step_, channels = channels_;
    for (int64_t c = 0; c < channels; c += kLanes) {
      transform_square<Method::kInput>([&](int y, int x) YK_LAMBDA { return load(window.at(y, x) + c); },
                                       [&](int y, int x, Vector value) YK_LAMBDA {
                                         store(to + (y * kWindow + x) * point_step + c, value);
                                       });
    }
  }

  // Fills `unscaled` as (register of channels, point).
  template <class Element>
  __attribute__((noinline)) TileRange transform_unscaled(const Window<Element> window,
                                                         Vector* unscaled) const {
    const int64_t channels = channels_;
    TileRange range;
    for (int64_t c = 0; c < channels; c += kLanes, unscaled += Method::kPoints) {
      Peak peaks[2];  // two chains hide the latency
      transform_square<Method::kInput>(
          [&](int y, int x) YK_LAMBDA { return load(window.at(y, x) + c); },
          [&](int y, int x, Vector value) YK_LAMBDA { peaks[x % 2].add(unscaled[y * kWindow + x] = value); });
      peaks[0].add(peaks[1].lanes());
      range.add(peaks[0].lanes() * load(scales_.importances + c));
    }
    return range;
  }

  __attribute__((noinline)) void round_points(const Vector* unscaled, float unit, Factor* to) const {
    const int64_t point_step = point_step_, channels = tile_step_;
    auto scale_at = [inverse = 1 / unit, importances = scales_.importances](int64_t c) {
      return load(importances + c) * inverse;
    };
    int64_t c = 0;
    for (; c + 2 * kLanes <= channels; c += 2 * kLanes, unscaled += 2 * Method::kPoints) {
      const Vector first = scale_at(c), second = scale_at(c + kLanes);
#pragma GCC unroll 3
      for (int point = 0; point < Method::kPoints; ++point) {
        const Ints both = low_halves(Traits::rounded(unscaled[point] * first),
                                     Traits::rounded(unscaled[Method::kPoints + point] * second));
        store_lanes(to + point * point_step + c, both, kLanes);
      }
    }
    if (c == channels) return;
    const Vector scale = scale_at(c);
#pragma GCC unroll 3
    for (int point = 0; point < Method::kPoints; ++point)
      store_lanes(to + point * point_step + c,
                  __builtin_convertvector(Traits::rounded(unscaled[point] * scale), Shorts), kLanes);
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
    int64_t offsets[kTile * kTile];  // of a tile's pixels from its corner
    for (int i = 0; i < kTile * kTile; ++i) offsets[i] = i / kTile * map_width + i % kTile;
    tiling_.for_each_strip(task.first_row, task.rows, 1, [&](const Region& tile, int64_t) {
      const int64_t corner = (tile.image * output_.height + tile.top) * map_width + tile.left;
      const int rows = std::min<int64_t>(kTile, output_.height - tile.top),
                pixels = std::min<int64_t>(kTile, map_width - tile.left);
      for (int column = 0; column < columns; ++column) {
        const Column& own = output_.columns[first_column + column];
        const Vector unit = Traits::kIsFixedPoint
                                ? load(scales_.units + (first_column + column) * kLanes) * *units
                                : splat<Vector>(1.0f);
        auto transform_tile = [&](auto write) YK_LAMBDA {
          transform_square<Method::kOutput>(
              [&](int y, int x)
                  YK_LAMBDA { return load(sums + (y * kProductSide + x) * width + column * kLanes); },
              write);
        };
        // The usual epilogue is inlined, since its divisions then overlap the transform.
        auto finish_tile = [&](Dtype dtype) YK_LAMBDA {
          const Column known = own.as_whole(ActivationKind::silu, dtype).scaled(unit);
          transform_tile([&](int y, int x, Vector sum)
                             YK_LAMBDA { known.finish(corner + y * map_width + x, sum); });
        };
        if (own.is_whole() && own.activation.kind == ActivationKind::silu && rows + pixels == 2 * kTile) {
          own.dtype == Dtype::bfloat16 ? finish_tile(Dtype::bfloat16) : finish_tile(Dtype::float32);
          continue;
        }
        Vector values[kTile][kTile];
        transform_tile([&](int y, int x, Vector sum) YK_LAMBDA { values[y][x] = sum; });
        if (pixels == kTile) {
          own.write(values[0], rows * kTile, corner, offsets, unit);
        } else {
          for (int y = 0; y < rows; ++y) own.write(values[y], pixels, corner, offsets + y * kTile, unit);
        }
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
