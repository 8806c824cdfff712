// The forward pass of Winograd's convolutions. A thread takes a block of tiles through all three steps while
// the block is in its cache:
// 1. The input transform turns each tile's window of pixels into *points*: (point, tile, input channel).
// 2. For each panel of weights, one GEMM per *product* gives (tile, product, output channel).
// 3. The output transform turns a tile's products into its pixels, which go through the epilogue.
#include "cpu/conv/winograd.h"
#include "cpu/conv/algorithms.h"
#include "cpu/conv/statistics.h"
#include "cpu/gemm/gemm.h"

namespace yk::YK_ISA {
namespace {

template <class Method>
class WinogradConvolution {
  static constexpr int kTile = Method::kTile, kWindow = Method::kWindow, kFold = Method::kFold;
  static constexpr int kAdvance = kTile * Method::kStride;  // from one window to the next
  static constexpr int kProductSide = Method::kOutput.kColumns;

 public:
  WinogradConvolution(const Input& input, const float* packed, const Geometry& geometry, const Output& output)
      : input_(input),
        output_(output),
        packed_(packed),
        tiling_(output, geometry, kTile),
        depth_(input.channels * kFold * kFold),
        tile_step_(whole_vectors(depth_)),
        block_tiles_(block_size()),
        point_step_(block_tiles_ * tile_step_ | 16),
        reads_in_place_(kFold == 1 && input.is_one_plain_map()),
        strip_tiles_(reads_in_place_ ? 1 : std::max<int64_t>(1, 4096 / (kWindow * kAdvance * tile_step_))) {}

  void run() const {
    const int64_t points = Method::kPoints * point_step_,
                  products = block_tiles_ * Method::kProducts * kPanelColumns * kLanes,
                  strip = kWindow * strip_width(strip_tiles_) * tile_step_;
    const Work work{tiling_.count, output_.panels.parts,      Method::kPoints * depth_,
                    block_tiles_,  points + products + strip, 0.1};
    for_each_block(output_, tiling_, work, [&](const Task& task) {
      float *const transformed = task.scratch, *const sums = transformed + points;
      read_tiles(task, sums + products, transformed);
      const NextLines next(input_, output_, tiling_, task);
      Prefetcher prefetcher = next.spread_over(output_.steps(task.first_panel, task.last_panel, depth_) *
                                               Method::kPoints * ceil_div(task.rows, kPanelRows));
      for (int64_t panel = task.first_panel; panel < task.last_panel; ++panel) {
        multiply_panel(task, panel, transformed, sums, prefetcher);
        write_tiles(task, panel, sums);
      }
    });
  }

 private:
  // Weights that fit in the second-level cache stay there beside a small block. Others are fetched for each
  // block, which must be large enough to hide that.
  int64_t block_size() const {
    const int64_t weights = Method::kFilters * depth_ * output_.columns.size() * sizeof(Vector);
    const bool are_cached = weights <= (Method::kStride + 1) * (256 << 10), is_shallow = depth_ <= 16;
    return (are_cached && !is_shallow ? 2 : 5) * kPanelRows;
  }

  static int64_t strip_width(int64_t tiles) { return (tiles - 1) * kAdvance + kWindow; }

  void read_tiles(const Task& task, float* strip, float* transformed) const {
    // The lanes past the last channel are transformed too, though never multiplied.
    if (depth_ < tile_step_) std::fill_n(strip, kWindow * strip_width(strip_tiles_) * tile_step_, 0.0f);
    tiling_.for_each_strip(task.first_row, task.rows, strip_tiles_, [&](const Region& pixels, int64_t tiles) {
      const Region region = tiling_.input_of(pixels);
      Window<float> window{strip, strip_width(tiles) * tile_step_, tile_step_};
      if (reads_in_place_ && input_.contains(region)) {
        window = window_of(input_.operands[0].x, region.image);
        window.data = window.at(region.top, region.left);
      } else {
        input_.copy<kFold>(region, window);
      }
      for (int64_t i = 0; i < tiles;
           ++i, transformed += tile_step_, window.data += kAdvance * window.pixel_step)
        transform_window(window, transformed);
    });
  }

  void transform_window(const Window<float> window, float* to) const {
    const int64_t point_step = point_step_, depth = depth_;
    for (int64_t c = 0; c < depth; c += kLanes) {
      transform_square<Method::kInput>([&](int y, int x) YK_LAMBDA { return load(window.at(y, x) + c); },
                                       [&](int y, int x, Vector value) YK_LAMBDA {
                                         store(to + (y * kWindow + x) * point_step + c, value);
                                       });
    }
  }

  void multiply_panel(const Task& task, int64_t panel, const float* transformed, float* sums,
                      Prefetcher& prefetcher) const {
    constexpr const auto& kSchedule = Method::kSchedule;
    auto weights_of = [&](int64_t panel) {
      return packed_ + output_.panels.begin(panel) * kLanes * depth_ * Method::kFilters;
    };
    const int columns = output_.panels.size(panel);
    const int64_t width = columns * kLanes, slot_step = depth_ * width;
    const float* const weights = weights_of(panel);
    Gemm<ConvTraits> product{0, columns, task.rows, tile_step_ * kFloatBytes, depth_, kFloatBytes, false};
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

  void write_tiles(const Task& task, int64_t panel, const float* sums) const {
    const int columns = output_.panels.size(panel);
    const Column* const first_column = &output_.columns[output_.panels.begin(panel)];
    const int64_t width = columns * kLanes, map_width = output_.width;
    tiling_.for_each_strip(task.first_row, task.rows, 1, [&](const Region& tile, int64_t) {
      const int64_t corner = (tile.image * output_.height + tile.top) * map_width + tile.left;
      const int64_t rows = output_.height - tile.top, pixels = map_width - tile.left;
      for (int column = 0; column < columns; ++column) {
        first_column[column].write([&](auto finish) YK_LAMBDA {
          transform_square<Method::kOutput>(
              [&](int y, int x)
                  YK_LAMBDA { return load(sums + (y * kProductSide + x) * width + column * kLanes); },
              [&](int y, int x, Vector sum) YK_LAMBDA {
                if (y < rows && x < pixels) finish(corner + y * map_width + x, sum);
              });
        });
      }
      sums += Method::kProducts * width;
    });
  }

  const Input& input_;
  const Output& output_;
  const float* const packed_;
  const Tiling tiling_;
  const int64_t depth_, tile_step_, block_tiles_;
  const int64_t point_step_;  // an odd number of cache lines, so that a tile's points fall in different sets
  const bool reads_in_place_;
  const int64_t strip_tiles_;  // how many windows are copied at once
};

}  // namespace

void convolve_winograd(const Input& input, const float* packed, const Geometry& geometry, Algorithm algorithm,
                       const Output& output) {
  with_winograd(algorithm, [&](auto method) {
    WinogradConvolution<decltype(method)>(input, packed, geometry, output).run();
  });
}

}  // namespace yk::YK_ISA
