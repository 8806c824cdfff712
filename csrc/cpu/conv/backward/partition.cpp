#include "cpu/conv/backward/partition.h"

namespace yk::YK_ISA {
namespace {

constexpr int64_t kFewPixels = 256, kFewTiles = 64;         // at most, for chunks
constexpr int64_t kPointwiseChunk = 192, kTiledChunk = 24;  // output channels
constexpr int64_t kPartPixels = 1024, kPartTiles = 256, kMostParts = 64;
constexpr int64_t kLeastPartPixels = 192, kLeastPartTiles = 48, kWantedTasks = 32;
constexpr int64_t kPointwiseSliceFloats = 350 << 10, kTiledSliceFloats = 2500 << 10;
constexpr int64_t kStripFloats = 9 << 10, kPointwiseStrip = 16;

}  // namespace

Partition::Partition(const Sides& sides, const std::vector<Operand>& operands, const Tensor& weight,
                     const Geometry& geometry, const std::vector<OutputGrad>& output_grads,
                     const std::vector<InputGrad>& requests, bool needs_weight)
    : sides(sides),
      groups(output_grads.begin(), output_grads.end()),
      inputs(weight.shape[1]),
      outputs(weight.shape[0]),
      scale(operands[0].scale),
      height(output_grads[0].x.shape[2] / scale),
      width(output_grads[0].x.shape[3] / scale),
      tiling(output_grads[0].x.shape[0], height, width, geometry, sides.tile, sides.tile),
      threads(threads_for((tiling.count + 16) * sides.window * sides.window * outputs * inputs / 16)),
      overlaps(sides.spill() > 0 &&
               std::any_of(requests.begin(), requests.end(),
                           [](const InputGrad& request) { return bool(request.gradient); })),
      is_chunked(tiling.count <= (sides.tile == 1 ? kFewPixels : kFewTiles)) {
  const bool is_pointwise = sides.window == 1;
  chunk_outputs =
      is_chunked ? std::min<int64_t>(outputs, is_pointwise ? kPointwiseChunk : kTiledChunk) : outputs;
  // The more pixels a tile reads, the fewer tiles stay in the second-level cache.
  const int64_t row_groups = sides.tile == 1 ? 16 : sides.fold > 1 ? 8 : sides.advance > sides.tile ? 2 : 4;
  block_tiles = (is_chunked ? ceil_div(tiling.count, kPanelRows) : row_groups) * kPanelRows;
  // A strip fits the L1 cache. Its length sets the order of the overlaps' sums, so it must not depend on the
  // width of the panels, which follows the number of threads.
  const int64_t lanes =
      std::min<int64_t>(kPanelColumns * kLanes, whole_vectors(inputs * sides.fold * sides.fold));
  strip_tiles = is_pointwise ? kPointwiseStrip
                             : std::max<int64_t>(1, kStripFloats / (sides.window * sides.advance * lanes));
  cut_parts();
  cut_panels(operands, requests, needs_weight);
  cut_slices();
  tile_step = odd_lines(outputs + kLanes - 1);  // an output group's last register is stored whole
  product_step = odd_lines(block_tiles * tile_step);
  point_step = odd_lines(block_tiles * widest);
}

// A part should have enough tiles to repay its own copy of the weight's gradient. One that starts inside an
// image may have to repeat the row above it, for the overlaps. Smaller parts slow a small machine down, so
// they are taken only where a large one could get its tasks in no other way.
void Partition::cut_parts() {
  const int64_t rows = tiling.count / tiling.across, images = rows / tiling.down;
  int64_t most = std::min({rows, tiling.count / (sides.tile == 1 ? kPartPixels : kPartTiles), kMostParts});
  if (overlaps) most = std::min(most, std::max(images, std::min<int64_t>(rows / 8, 8)));
  parts = {rows, 1};
  while (2 * parts.parts <= most) parts.parts *= 2;
  if (is_chunked) return;
  const int64_t most_slices = ceil_div(inputs * sides.fold * sides.fold, kLanes) * (overlaps ? 2 : 1);
  most = std::min(rows, tiling.count / (sides.tile == 1 ? kLeastPartPixels : kLeastPartTiles));
  while (2 * parts.parts <= most && parts.parts * most_slices < kWantedTasks) parts.parts *= 2;
}

// Panels are narrowed where some threads would otherwise have none. If that is not enough, each is listed
// twice: for dgrad alone, and for wgrad alone.
void Partition::cut_panels(const std::vector<Operand>& operands, const std::vector<InputGrad>& requests,
                           bool needs_weight) {
  const int64_t column_channels = kLanes / (sides.fold * sides.fold);
  int64_t columns = kPanelColumns, first = 0;
  while (columns > 1 && parts.parts * ceil_div(inputs, columns * column_channels) < threads) columns /= 2;
  splits_gradients = needs_weight && parts.parts * ceil_div(inputs, column_channels) < threads;
  for (size_t index = 0; index < operands.size(); ++index) {
    const int64_t channels = operands[index].x.shape[1];
    const auto split = EvenSplit::at_most(ceil_div(channels, column_channels), columns);
    for (int64_t i = 0; i < split.parts && (needs_weight || requests[index].gradient); ++i) {
      const int64_t begin = split.begin(i) * column_channels,
                    end = std::min(channels, split.begin(i + 1) * column_channels);
      panels.emplace_back(operands[index], requests[index], first, begin, end - begin, split.size(i));
      if (splits_gradients && requests[index].gradient)
        panels.emplace_back(operands[index], InputGrad{}, first, begin, end - begin, split.size(i));
      widest = std::max(widest, panels.back().width());
    }
    first += channels;
  }
}

// Each slice computes the products' gradients again, so slices are as wide as the threads and the caches
// allow.
void Partition::cut_slices() {
  const int64_t count = panels.size(), floats = sides.window == 1 ? kPointwiseSliceFloats : kTiledSliceFloats;
  slices = {count, 0};
  if (count == 0) return;
  int64_t wanted =
      std::max(is_chunked ? 1 : ceil_div(count * panel_floats(), floats), ceil_div(threads, parts.parts));
  while (wanted * parts.parts % threads && wanted * parts.parts < 4 * threads) ++wanted;
  slices.parts = std::min(wanted, count);
}

}  // namespace yk::YK_ISA
