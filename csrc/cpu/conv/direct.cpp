// Direct convolution: an indirect GEMM with one row per output pixel. A row's inputs are not contiguous, but
// in several *segments*. A 1 x 1 convolution has one per operand, which is read in place. Any other has one
// per row of its kernel, which is read from a padded copy.
#include "cpu/conv/algorithms.h"
#include "cpu/conv/statistics.h"

namespace yk::YK_ISA {
namespace {

constexpr int kBlockRows = 96;
constexpr int kFinishedRows = 4 * kPanelRows;  // go through the epilogue at once

struct Segment {
  const void* rows[kBlockRows];
  int64_t first, depth;  // in the packed weight's rows, each of which takes Traits::kDepth inputs
};

// The micro-kernel takes whole groups of rows. Spare rows repeat the last one, and their sums are dropped.
void fill_last_group(Segment* segments, int count, int rows) {
  for (Segment* segment = segments; segment < segments + count; ++segment)
    std::fill(segment->rows + rows, segment->rows + ceil_div(rows, kPanelRows) * kPanelRows,
              segment->rows[rows - 1]);
}

struct Block {
  Segment* segments;
  int segment_count = 0, rows = 0;
  int64_t pixels[kBlockRows];
};

// The sums of an upsampled operand are taken once per *cell*, the four pixels that share its values.
struct Cells {
  Block block;
  Vector sums[kBlockRows / 4][kPanelColumns];
};

template <class Traits, int Columns>
YK_INLINE void sum_group(Vector (&sums)[kPanelRows][Columns], const Block& block, int first,
                         const float* weights, Prefetcher& prefetcher) {
  // One column has too few sums to hide the latency of a dot product, so alternate steps get their own.
  constexpr bool kAlternates = Columns == 1 && Traits::kDepth > 1;
  Vector others[kPanelRows][Columns] = {};
  for (const Segment* segment = block.segments; segment < block.segments + block.segment_count; ++segment)
    accumulate<Traits>(sums, kAlternates ? others : sums, segment->rows + first,
                       offset_by(weights, segment->first * Columns * sizeof(typename Traits::Weights)),
                       segment->depth, prefetcher);
  if (kAlternates) unrolled<kPanelRows>([&](int row) YK_LAMBDA { sums[row][0] += others[row][0]; });
}

template <class Traits, int Columns>
__attribute__((noinline)) void multiply_panel(const Block& block, Cells& cells, const float* weights,
                                              Prefetcher& shared_prefetcher, const Column* columns) {
  constexpr int kSums = kPanelRows * Columns;
  Prefetcher prefetcher = shared_prefetcher;  // a copy stays in registers
  for (int first = 0; first < cells.block.rows; first += kPanelRows) {
    Vector sums[kPanelRows][Columns] = {};
    sum_group<Traits>(sums, cells.block, first, weights, prefetcher);
    unrolled<kSums>([&](int i) YK_LAMBDA {
      cells.sums[first + i / Columns][i % Columns] = sums[i / Columns][i % Columns];
    });
  }
  Vector finished[Columns][kFinishedRows];
  for (int first = 0, waiting = 0; first < block.rows; first += kPanelRows) {
    Vector sums[kPanelRows][Columns] = {};
    if (cells.block.rows) {
      unrolled<kSums>([&](int i) YK_LAMBDA {
        sums[i / Columns][i % Columns] = cells.sums[(first + i / Columns) / 4][i % Columns];
      });
    }
    sum_group<Traits>(sums, block, first, weights, prefetcher);
    unrolled<kSums>([&](int i) YK_LAMBDA {
      finished[i % Columns][waiting + i / Columns] = sums[i / Columns][i % Columns];
    });
    waiting += kPanelRows;
    if (const int end = first + kPanelRows, begin = end - waiting;
        waiting == kFinishedRows || end >= block.rows) {
      for (int column = 0; column < Columns; ++column)
        columns[column].write(finished[column], std::min(end, block.rows) - begin, 0, block.pixels + begin);
      waiting = 0;
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Traits>
class DirectConvolution {
  using Element = typename Traits::Input;

  // The last multiply-add of a kernel's row may read so many inputs past it, with weights of zero.
  static constexpr int kSpare = Traits::kDepth - 1;

 public:
  DirectConvolution(const Input& input, const float* packed, const Geometry& geometry, const Output& output)
      : input_(input),
        output_(output),
        geometry_(geometry),
        packed_(packed),
        row_depth_(ceil_div(input.channels * geometry.kernel[1], Traits::kDepth)),
        depth_(row_depth_ * geometry.kernel[0]) {}

  void run() const {
    int largest_scale = 1;
    bool has_whole_steps = true, needs_copies = false;
    for (const Operand& operand : input_.operands) {
      largest_scale = std::max(largest_scale, operand.scale);
      has_whole_steps &= operand.x.shape[1] % Traits::kDepth == 0;
      needs_copies |= !is_ready(operand);
    }
    const bool in_place =
        geometry_.is_pointwise() && input_.has_whole_pixels() && largest_scale <= 2 && has_whole_steps;
    const int cell_pixels = in_place ? largest_scale * largest_scale : 1;
    const int64_t segments = in_place ? input_.operands.size() : geometry_.kernel[0];
    const int64_t table = whole_vectors(segments * sizeof(Segment) / sizeof(float));
    const int64_t window_row = std::max(geometry_.kernel[1], geometry_.stride[1]) * input_.channels + kSpare;
    const int64_t copies = kBlockRows * geometry_.kernel[0] * window_row * sizeof(Element) / sizeof(float);
    const Tiling tiling(output_, geometry_, in_place ? largest_scale : 1);
    const Work work{tiling.count,
                    output_.panels.parts,
                    depth_ * cell_pixels,
                    kBlockRows / cell_pixels,
                    table + (in_place && !needs_copies ? 0 : copies),
                    0.05};
    for_each_block(output_, tiling, work, [&](const Task& task) {
      Block block{new (task.scratch) Segment[segments]};
      Cells cells;
      Element* const copies = reinterpret_cast<Element*>(task.scratch + table);
      if (in_place) {
        point_at_operands(task, largest_scale, copies, block, cells.block);
      } else {
        copy_windows(tiling, task, copies, block);
      }
      multiply(tiling, task, block, cells);
    });
  }

 private:
  static bool is_ready(const Operand& operand) {
    return !operand.norm && operand.x.dtype == Traits::kPrecision;
  }

  // A task's rows are cells of `side` x `side` pixels. Operands that are not ready go through `copies`.
  void point_at_operands(const Task& task, int side, Element* copies, Block& block, Block& cells) const {
    block.rows = task.rows * side * side;
    if (side == 1) {
      for (int row = 0; row < block.rows; ++row) block.pixels[row] = task.first_row + row;
    } else {
      const int64_t width = output_.width;
      cells.rows = task.rows;
      for (int row = 0; row < cells.rows; ++row) {
        const int64_t cell = cells.pixels[row] = task.first_row + row,
                      corner = 4 * cell - 2 * (cell % (width / 2));
        for (int i = 0; i < 4; ++i) block.pixels[4 * row + i] = corner + i / 2 * width + i % 2;
      }
    }
    cells.segments = block.segments + input_.operands.size();
    int64_t first = 0;
    for (size_t index = 0; index < input_.operands.size(); ++index) {
      const Operand& operand = input_.operands[index];
      const MapLayout<int64_t> map(operand.x, true);
      const int64_t pixel_bytes = map.pixel_step * operand.x.element_bytes();
      Block& owner = operand.scale == 1 ? block : cells;
      Segment& segment = operand.scale == 1 ? block.segments[block.segment_count] : *--cells.segments;
      ++owner.segment_count;
      for (int row = 0; row < owner.rows; ++row)
        segment.rows[row] = offset_by(operand.x.data, owner.pixels[row] * pixel_bytes);
      if (!is_ready(operand)) {
        const int run =
            side == 1 || operand.scale > 1 ? owner.rows : side;  // of pixels that lie side by side
        with_map_type(operand.x.dtype, [&](auto element) {
          for (int row = 0; row < owner.rows; row += run)
            input_.activate_run(index, static_cast<const decltype(element)*>(segment.rows[row]),
                                map.pixel_step, run, copies + row * map.channels, map.channels);
        });
        for (int row = 0; row < owner.rows; ++row, copies += map.channels) segment.rows[row] = copies;
      }
      segment.first = first;
      first += segment.depth = map.channels / Traits::kDepth;
      fill_last_group(&segment, 1, owner.rows);
    }
  }

  // Neighbouring output pixels have overlapping windows, so each row of them reads from one copy.
  void copy_windows(const Tiling& tiling, const Task& task, Element* copies, Block& block) const {
    const std::array kernel = geometry_.kernel, stride = geometry_.stride;
    const int64_t channels = input_.channels, spare = channels % Traits::kDepth ? kSpare : 0;
    tiling.for_each_strip(task.first_row, task.rows, task.rows, [&](const Region& pixels, int64_t count) {
      const Region region = tiling.input_of(pixels);
      const Window<Element> window{copies, region.width * channels + spare, channels};
      input_.copy(region, window);
      for (int y = 0; spare && y < kernel[0]; ++y) std::fill_n(window.at(y, region.width), kSpare, Element{});
      copies = window.at(kernel[0], 0);
      for (int y = 0; y < kernel[0]; ++y) {
        const void** const rows = block.segments[y].rows + block.rows;
        for (int64_t i = 0; i < count; ++i) rows[i] = window.at(y, i * stride[1]);
      }
      block.rows += count;
    });
    std::iota(block.pixels, block.pixels + block.rows, task.first_row);
    block.segment_count = kernel[0];
    for (int y = 0; y < kernel[0]; ++y) {
      block.segments[y].depth = row_depth_;
      block.segments[y].first = y * row_depth_;
    }
    fill_last_group(block.segments, kernel[0], block.rows);
  }

  void multiply(const Tiling& tiling, const Task& task, const Block& block, Cells& cells) const {
    const EvenSplit& panels = output_.panels;
    int64_t depth = 0;
    for (const Block* part : {&block, static_cast<const Block*>(&cells.block)}) {
      for (int i = 0; i < part->segment_count; ++i)
        depth += part->segments[i].depth * ceil_div(part->rows, kPanelRows);
    }
    const NextLines lines(input_, output_, tiling, task);
    Prefetcher prefetcher = lines.spread_over(output_.steps(task.first_panel, task.last_panel, depth));
    auto weights_of = [&](int64_t panel) { return packed_ + panels.begin(panel) * kLanes * depth_; };
    for (int64_t panel = task.first_panel; panel < task.last_panel; ++panel) {
      const int64_t next = panel + 1 < task.last_panel ? panel + 1 : task.first_panel;
      prefetcher.fetch_weights(weights_of(next), panels.size(next) * kLanes * depth_,
                               ceil_div(depth, step_depth(panels.size(panel))));
      with_constant<kPanelColumns>(panels.size(panel), [&](auto kColumns) {
        multiply_panel<Traits, kColumns>(block, cells, weights_of(panel), prefetcher,
                                         &output_.columns[panels.begin(panel)]);
      });
    }
  }

  const Input& input_;
  const Output& output_;
  const Geometry geometry_;
  const float* const packed_;
  const int64_t row_depth_, depth_;  // the multiply-adds of one row of the kernel, and of all of it
};

}  // namespace

void convolve_direct(const Input& input, const float* packed, const Geometry& geometry, Strategy strategy,
                     const Output& output) {
  with_traits(strategy, [&](auto traits) {
    if constexpr (traits.kSuitsDirect)
      DirectConvolution<decltype(traits)>(input, packed, geometry, output).run();
  });
}

}  // namespace yk::YK_ISA
