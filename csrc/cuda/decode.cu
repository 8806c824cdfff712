// One launch, with a row of blocks per level. A block owns a tile of one anchor's cells, which is one run of
// each output, so its writes are coalesced in any layout. Logits that are stored by channel are read across
// the grain, but the same block wants the rest of each sector next, and finds it in L1.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

constexpr int kTile = 64;

__global__ void decode_kernel(const __grid_constant__ Predictions predictions, Tensor decoded,
                              const __grid_constant__ Levels copies) {
  const int index = blockIdx.y;
  const Level& level = predictions.at[index];
  const Tensor& copy = copies.at[index];
  const unsigned channels = predictions.channels;
  const int64_t tiles = predictions.images * predictions.tiles_per_image(index, kTile);

  for (int64_t number = blockIdx.x; number < tiles; number += gridDim.x) {
    const Tile tile = predictions.tile(index, kTile, number);
    const unsigned cells = tile.end - tile.begin;
    const int64_t from = level.offset(tile.image, tile.anchor, tile.begin);
    const int64_t to = (tile.image * predictions.rows + level.row(tile.anchor, tile.begin)) * channels;
    const int64_t copied = level.packed_row(tile.image, tile.anchor, tile.begin) * channels;

    // A thread owns one logit at a time.
    for (unsigned i = threadIdx.x; i < cells * channels; i += kThreads) {
      const unsigned cell = i / channels, channel = i % channels;
      const float logit = level.values.get(from + cell * level.cell_step + channel * level.channel_step);
      if (copy) copy.set(copied + i, logit);
      if (channel >= kObjectness) decoded.set(to + i, sigmoid(logit));
    }

    // Then a cell's box.
    if (const int cell = threadIdx.x; threadIdx.x < cells) {
      const Box<float> box =
          predictions.box({index, tile.anchor, tile.begin + cell, from + cell * level.cell_step});
      for (int i = 0; i < 4; ++i) decoded.set(to + cell * channels + i, box.at[i]);
    }
  }
}

}  // namespace

void decode(const Predictions& predictions, const Tensor& decoded, const Levels& copies, Stream stream) {
  int64_t tiles = 0;
  for (int level = 0; level < predictions.levels; ++level) {
    tiles = std::max(tiles, predictions.images * predictions.tiles_per_image(level, kTile));
  }
  launch(decode_kernel, blocks_for(tiles, 1), predictions.levels, stream, predictions, decoded, copies);
}

}  // namespace yk::cuda
