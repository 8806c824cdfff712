// A task owns a tile of one anchor's cells. It packs a few cells at a time into the output's order, by a
// transposition in registers if they are stored by channel. While they are in L1, it takes their sigmoids as
// one run of full registers, and then overwrites the boxes, with one cell per lane.
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kTile = 128;

// Lays up to a register's worth of cells end to end.
template <class Element, class Output>
YK_INLINE void pack(const Level& level, const Element* from, int cells, int64_t channels, Output* to) {
  if (level.channel_step == 1) {
    for (int cell = 0; cell < cells; ++cell) {
      const Element* const logits = from + cell * level.cell_step;
      for_each_vector(0, channels, [&](int64_t first, int count) YK_LAMBDA {
        __builtin_prefetch(logits + kLanes * level.cell_step + first, 0, 2);
        store(to + cell * channels + first, load(logits + first, count), count);
      });
    }
    return;
  }
  for_each_vector(0, channels, [&](int64_t first, int count) YK_LAMBDA {
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const Element* const logits = from + (first + std::min(i, count - 1)) * level.channel_step;
      __builtin_prefetch(logits + 128 / sizeof(Element), 0,
                         2);  // too many streams for the hardware to follow
      square[i] = load_strided(logits, level.cell_step, cells);
    }
    transpose<kLanes>(square);
#pragma GCC unroll 16
    for (int cell = 0; cell < kLanes; ++cell) {
      if (cell < cells) store(to + cell * channels + first, square[cell], count);
    }
  });
}

template <class Element, class Output>
YK_INLINE void store_sigmoids(const Element* from, Output* to, int64_t values) {
  for_each_vector(0, values, [&](int64_t i, int count) YK_LAMBDA {
    store(to + i, sigmoid(load(from + i, count)), count);
  });
}

template <class Element, class Output>
void decode_tile(const Predictions& predictions, int index, const Tile& tile, Output* decoded,
                 Element* copy) {
  const Level level = predictions.at[index];
  const int64_t channels = predictions.channels;
  for (int first_cell = tile.begin; first_cell < tile.end; first_cell += kLanes) {
    const int cells = std::min(kLanes, tile.end - first_cell);
    const Element* const from =
        level.values.as<Element>() + level.offset(tile.image, tile.anchor, first_cell);
    Output* const to =
        decoded + (tile.image * predictions.rows + level.row(tile.anchor, first_cell)) * channels;
    if (copy) {
      Element* const packed = copy + level.packed_row(tile.image, tile.anchor, first_cell) * channels;
      pack(level, from, cells, channels, packed);
      store_sigmoids(packed, to, cells * channels);
    } else {
      pack(level, from, cells, channels, to);
      store_sigmoids(to, to, cells * channels);
    }

    const auto [x, y] = cell_places(first_cell, level.width);
    Box<Vector> box;
    for (int i = 0; i < 4; ++i)
      box.at[i] = load_strided(from + i * level.channel_step, level.cell_step, cells);
    box = predictions.in_pixels(box, index, tile.anchor, x, y);
    for (int i = 0; i < 4; ++i) store_strided(to + i, channels, box.at[i], cells);
  }
}

}  // namespace

void decode(const Predictions& predictions, const Tensor& decoded, const Levels& copies, Stream) {
  prefer_huge_pages(decoded);
  for (int level = 0; level < predictions.levels; ++level) {
    const Tensor& logits = predictions.at[level].values;
    prefer_huge_pages(copies.at[level]);
    with_element_type(logits.dtype, [&](auto element) {
      using Element = decltype(element);
      const int64_t tiles = predictions.images * predictions.tiles_per_image(level, kTile);
      parallel_for(tiles, threads_for(logits.elements()), [&](int64_t number) {
        const Tile tile = predictions.tile(level, kTile, number);
        Element* const copy = copies.at[level].as<Element>();
        if (decoded.dtype == logits.dtype) {
          decode_tile(predictions, level, tile, decoded.as<Element>(), copy);
        } else {
          decode_tile(predictions, level, tile, decoded.as<float>(), copy);
        }
      });
    });
  }
}

}  // namespace yk::YK_ISA
