// A task owns a tile of one anchor's cells, and reads each logit once. Outputs have each cell's channels side
// by side. Logits that are stored by channel get there through a transposition in registers.
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kTile = 128;

// Calls use(cell, first channel, logits, count) for all the channels of up to a register's worth of cells.
template <class Element, class Use>
YK_INLINE void for_each_run(const Level& level, const Element* from, int cells, int channels, Use use) {
  if (level.channel_step == 1) {
    for (int cell = 0; cell < cells; ++cell) {
      for_each_vector(0, channels, [&](int64_t first, int count) YK_LAMBDA {
        use(cell, first, load(from + cell * level.cell_step + first, count), count);
      });
    }
    return;
  }
  for_each_vector(0, channels, [&](int64_t first, int count) YK_LAMBDA {
    Vector square[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      square[i] = load_strided(from + (first + i) * level.channel_step, level.cell_step, cells);
    }
    transpose<kLanes>(square);
    for (int cell = 0; cell < cells; ++cell) use(cell, first, square[cell], count);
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
    const int64_t copied = ((tile.image * level.anchors + tile.anchor) * level.cells + first_cell) * channels;

    for_each_run(level, from, cells, channels, [&](int cell, int first, Vector logits, int count) YK_LAMBDA {
      if (copy) store(copy + copied + cell * channels + first, logits, count);
      store(to + cell * channels + first, sigmoid(logits), count);
    });

    Vector x, y;
    for (int lane = 0, column = first_cell % level.width, line = first_cell / level.width; lane < kLanes;
         ++lane) {
      x[lane] = column, y[lane] = line;
      if (++column == level.width) column = 0, ++line;
    }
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
