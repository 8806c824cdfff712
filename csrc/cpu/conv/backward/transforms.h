// The steps of the backward pass that depend on the Winograd method: the forward pass's transforms and their
// transposes. Lanes hold input channels, except in the products' gradients, where they hold output channels.
#pragma once

#include "cpu/conv/backward/partition.h"
#include "cpu/pair_products.h"

namespace yk::YK_ISA {

// Some consecutive tiles.
struct TileBlock {
  int64_t first, tiles, next_tiles;
  bool is_first;
  bool is_counted;  // otherwise it belongs to the part before, and only its overlaps are wanted
};

// Calls body(Traits{}) for factors that need no scales, which are the only ones that the backward pass uses.
template <class Body>
void with_direct_traits(Factors factors, Body body) {
  with_traits({Algorithm::direct, factors}, [&](auto traits) {
    if constexpr (decltype(traits)::kSuitsDirect) body(traits);
  });
}

// To bfloat16, as `store_map` rounds. The array stays in a register.
YK_INLINE Shorts rounded(Vector values) {
  BFloat16 lanes[kLanes];
  store_map(lanes, values);
  return load_lanes<Shorts>(lanes, kLanes);
}

// Stores one row's register in a matrix whose rows are a GEMM's depth. With bfloat16 products, rows 2i and
// 2i + 1 are interleaved in the one register at `to`, and must come in that order. A last row is paired with
// zeros.
template <class Traits>
YK_INLINE void store_by_depth(float* to, int64_t row, Vector values) {
  if constexpr (Traits::kDepth == 1) {
    store(to, values);
  } else {
    const Ints bits = to_ints(rounded(values));
    store_lanes(to, row % 2 ? load_lanes<Ints>(to, kLanes) | Traits::pair_of(Ints{}, bits) : bits, kLanes);
  }
}

// A block's gradients of one product, as (tile, output channel). wgrad sums over the tiles, and dgrad over
// the channels. In float32 both read the same matrix. A bfloat16 dot product takes pairs along the axis that
// it sums over, so there each has a copy of its own, in half the memory.
template <class Traits>
class Products {
 public:
  using Input = typename Traits::Input;

  Products(const Partition& partition, float* memory)
      : by_depth_(memory),
        by_row_(reinterpret_cast<Input*>(memory + (Traits::kDepth - 1) * partition.block_tiles / 2 *
                                                      partition.tile_step)),
        tile_step_(partition.tile_step),
        product_step_(partition.product_step) {}

  YK_INLINE Products of(int product) const {
    return shifted(product * product_step_, product * product_step_ * Traits::kDepth);
  }
  Products from_channel(int64_t channel) const { return shifted(channel, channel); }

  // For wgrad, and for dgrad.
  YK_INLINE float* by_depth(uint64_t tile, int64_t channel) const {
    return by_depth_ + tile / Traits::kDepth * tile_step_ + channel;
  }
  YK_INLINE Input* by_row(int64_t tile, int64_t channel) const {
    return by_row_ + tile * tile_step_ + channel;
  }

  YK_INLINE void store(int64_t tile, int64_t channel, Vector values) const {
    store_by_depth<Traits>(by_depth(tile, channel), tile, values);
    if constexpr (Traits::kDepth > 1) store_lanes(by_row(tile, channel), rounded(values), kLanes);
  }

  // As `store` for an even tile and the next, in bfloat16.
  YK_INLINE void store_pair(int64_t tile, int64_t channel, Vector even, Vector odd) const {
    const Shorts first = rounded(even), second = rounded(odd);
    store_lanes(by_depth(tile, channel), Traits::pair_of(to_ints(first), to_ints(second)), kLanes);
    store_lanes(by_row(tile, channel), first, kLanes);
    store_lanes(by_row(tile + 1, channel), second, kLanes);
  }

 private:
  YK_INLINE Products shifted(int64_t by_depth, int64_t by_row) const {
    Products other = *this;
    other.by_depth_ += by_depth, other.by_row_ += by_row;
    return other;
  }

  float* by_depth_;
  Input* by_row_;
  int64_t tile_step_, product_step_;
};

class Transforms {
 public:
  struct Term {
    int point, product;
  };

  Factors factors;
  Sides sides;
  std::vector<std::vector<Term>> terms;  // of each filter

  static const Transforms& of(const Geometry&, Dtype maps);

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
