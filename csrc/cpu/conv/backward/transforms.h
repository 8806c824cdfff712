// The steps of the backward pass that depend on the Winograd method: the forward pass's transforms and their
// transposes. Lanes hold input channels, except in the products' gradients, where they hold output channels.
#pragma once

#include "cpu/conv/backward/partition.h"

namespace yk::YK_ISA {

// Some consecutive tiles.
struct TileBlock {
  int64_t first, tiles, next_tiles;
  bool is_first;
  bool is_counted;  // otherwise it belongs to the part before, and only its overlaps are wanted
};

class Transforms {
 public:
  struct Term {
    int point, product;
  };

  Sides sides;
  std::vector<std::vector<Term>> terms;  // of each filter

  static const Transforms& of(const Geometry&);

  virtual void read_products(const Partition&, const TileBlock&, float* products) const = 0;
  virtual void read_points(const Partition&, const TileBlock&, const InputPanel&, float* strip,
                           float* points) const = 0;
  virtual void write_windows(const Partition&, const TileBlock&, const InputPanel&, const float* points,
                             float* strip, float* overlaps, TileSums<true>&) const = 0;

  virtual void read_filters(const Tensor& weight, const InputPanel&, const Filters&) const = 0;

  // The filters' gradients go to `taps` as (output channel, column, tap), or without that, to `grad_weight`.
  virtual void write_filters(const Filters&, const InputPanel&, Vector* taps,
                             const Tensor& grad_weight) const = 0;

  // Sums the taps of all parts, for some output channels.
  virtual void write_taps(const Vector* taps, int64_t parts, int64_t part_step, const InputPanel&,
                          int64_t begin, int64_t end, const Tensor& grad_weight) const = 0;
};

}  // namespace yk::YK_ISA
