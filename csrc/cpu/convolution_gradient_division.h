// How a convolution's backward pass is divided.
//
// The pixels are cut into *parts* by size alone, each with sums of its own, and the input channels into
// *slices* of panels, which share no sum. A task is one slice of one part, so threads change no result.
#pragma once

#include <deque>

#include "cpu/convolution_gradient_maps.h"

namespace yk::YK_ISA {

// The sizes of a Winograd method, on one axis. A 1 x 1 convolution has all ones.
struct Sides {
  int tile, window, advance, products, filters, taps, fold;

  int spill() const { return window - advance; }
  int64_t strip_width(int64_t tiles) const { return (tiles - 1) * advance + window; }
};

// Steps of an odd number of cache lines spread over all of the cache's sets.
inline int64_t odd_lines(int64_t floats) { return ceil_div(floats, 16) * 16 | 16; }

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

struct Division {
  const Sides sides;
  const std::vector<IncomingShare> shares;
  const int64_t inputs, outputs;
  const int64_t scale, height, width;  // an enlarged operand's tiles are its own pixels
  const Tiling tiling;
  const int threads;
  const bool overlaps;  // whether the windows of an input's gradient do

  // With few tiles, all go in one block, and the filters pass through the cache in chunks of output channels.
  // Otherwise a task keeps all its filters, and the blocks pass through.
  const bool is_chunked;
  int64_t chunk_outputs, block_tiles, strip_tiles;

  EvenSplit parts;  // of the rows of tiles
  std::deque<OutgoingPanel> panels;
  int64_t widest = 0;
  EvenSplit slices;

  // The products' gradients are (product, tile, output channel), and points are (point, tile, lane).
  int64_t tile_step, product_step, point_step;

  Division(const Sides&, const std::vector<Operand>&, const Tensor& weight, const Geometry&,
           const std::vector<Incoming>&, const std::vector<Outgoing>&, bool needs_weight);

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
  void cut_panels(const std::vector<Operand>&, const std::vector<Outgoing>&, bool needs_weight);
  void cut_slices();
};

}  // namespace yk::YK_ISA
