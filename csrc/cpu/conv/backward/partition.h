// How the backward pass of a dense convolution is cut into tasks.
//
// The pixels are cut into *parts*, by their number alone. Each part has its own partial sums of wgrad, which
// are added in order at the end. The input channels are cut into *slices* of panels, which have no sum in
// common. A task is one slice of one part, so the number of threads changes no bit of the result.
#pragma once

#include <deque>

#include "cpu/conv/backward/maps.h"

namespace yk::YK_ISA {

// The sizes of a Winograd method, on one axis. A direct convolution has a tile of 1.
struct Sides {
  int tile, window, advance, products, filters, taps, fold;
  int depth;  // how many factors one multiply-add takes: 2 in bfloat16

  int spill() const { return window - advance; }
  int64_t strip_width(int64_t tiles) const { return (tiles - 1) * advance + window; }
};

// A panel's transformed weights for some output channels, in a thread's scratch. They lie in the order of
// their use: (filter, its gradient or its values, output channel, lane).
struct Filters {
  float* memory;
  int64_t first_output, outputs, width;

  int64_t size() const { return outputs * width; }
  int64_t step() const { return odd_lines(2 * size()); }
  float* gradient(int filter) const { return memory + filter * step(); }
  float* values(int filter) const { return gradient(filter) + size(); }
};

struct Partition {
  const Sides sides;
  const std::vector<OutputGradReader> groups;
  const int64_t inputs, outputs;
  const int64_t scale, height, width;  // an upsampled operand is tiled at its own size
  const Tiling tiling;
  const int threads;
  const bool overlaps;  // whether neighbouring tiles add to the same pixels in dgrad

  // With few tiles, all go in one block, and the filters pass through the cache in chunks of output channels.
  // Otherwise a task keeps all its filters, and the blocks pass through.
  const bool is_chunked;
  int64_t chunk_outputs, block_tiles, strip_tiles;

  EvenSplit parts;  // of the rows of tiles
  std::deque<InputPanel> panels;
  bool splits_gradients;
  int64_t widest = 0;
  EvenSplit slices;

  // The products' gradients are (product, tile, output channel), and points are (point, tile, lane).
  int64_t tile_step, product_step, point_step;

  Partition(const Sides&, const std::vector<Operand>&, const Tensor& weight, const Geometry&,
            const std::vector<OutputGrad>&, const std::vector<InputGrad>&, bool needs_weight);

  // Whether a panel leaves its channels' wgrad to the one after it.
  bool skips_wgrad(const InputPanel& panel) const { return splits_gradients && panel.request.gradient; }

  // The floats that a task keeps for each panel.
  int64_t filter_floats() const {
    return sides.filters * sides.filters * Filters{nullptr, 0, chunk_outputs, widest}.step();
  }
  int64_t panel_floats() const {
    return filter_floats() +
           overlaps * Overlaps::floats(sides.window, sides.spill(), panels[0].input().width, widest);
  }

 private:
  void cut_parts();
  void cut_panels(const std::vector<Operand>&, const std::vector<InputGrad>&, bool needs_weight);
  void cut_slices();
};

}  // namespace yk::YK_ISA
