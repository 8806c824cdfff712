// The steps of a convolution's backward pass that depend on its Winograd method. Those of the output and of
// the gradients are the forward pass's, transposed. Lanes are input channels, but in the products' gradients.
#pragma once

#include "cpu/convolution_gradient_division.h"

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

  virtual void read_products(const Division&, const TileBlock&, float* products) const = 0;
  virtual void read_points(const Division&, const TileBlock&, const OutgoingPanel&, float* strip,
                           float* points) const = 0;
  virtual void write_windows(const Division&, const TileBlock&, const OutgoingPanel&, const float* points,
                             float* strip, float* overlaps, TileSums<true>&) const = 0;

  virtual void read_filters(const Tensor& weight, const OutgoingPanel&, const Filters&) const = 0;

  // The filters' gradients go to `taps` as (output channel, column, tap), or without that, to `grad_weight`.
  virtual void write_filters(const Filters&, const OutgoingPanel&, Vector* taps,
                             const Tensor& grad_weight) const = 0;

  // Sums the taps of all parts, for some output channels.
  virtual void write_taps(const Vector* taps, int64_t parts, int64_t part_step, const OutgoingPanel&,
                          int64_t begin, int64_t end, const Tensor& grad_weight) const = 0;
};

}  // namespace yk::YK_ISA
