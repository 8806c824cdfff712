// The passes of math/head_loss.h: five launches in each direction, for all levels at once, with one row of
// blocks per level. Grids depend on shapes alone; the number of matches is read on the device.
#include "cuda/loss/matches.cuh"

namespace yk::cuda {
namespace {

constexpr int kBlocksPerLevel = 256;  // where blocks keep sums of their own: enough to fill the largest GPUs

// A thread owns a weight or a bias, and adds up its gradient's partial sums.
__global__ void parameter_gradients_kernel(const __grid_constant__ HeadLoss loss,
                                           const __grid_constant__ Head gradients,
                                           const __grid_constant__ SharedSums objectness,
                                           const __grid_constant__ SharedSums matched) {
  const int level = blockIdx.y, anchors = loss.matching.anchors,
            channels = loss.head.features[level].channels;
  const unsigned width = channels + 1, count = anchors * loss.outputs * width;
  for (unsigned n = thread_index(); n < count; n += thread_count()) {
    const int row = n / width, column = n % width;
    const bool is_objectness = row % loss.outputs == kObjectness;
    const SharedSums& sums = is_objectness ? objectness : matched;
    const float* from = sums.at[level] + (is_objectness ? row / loss.outputs * width + column : n);
    const int64_t step = is_objectness ? anchors * width : count;
    float sum = 0;
    for (int split = 0; split < sums.splits[level]; ++split) sum += from[split * step];
    (column < channels ? gradients.weights[level][row * channels + column] : gradients.biases[level][row]) =
        sum;
  }
}

// The backward pass's scratch memory, and its blocks per level.
struct Plan {
  Lists lists;
  SharedSums objectness = {}, matched = {};
  int64_t pixel_blocks = 0, feature_tiles = 0, weight_blocks = 0, parameters = 0;
  Arena arena;

  Plan(const HeadLoss& loss, const Tensor& scratch) : arena(scratch) {
    constexpr int kMostSplits = 8;  // of the matched cells: each costs a copy of the weights
    const Matching& matching = loss.matching;
    const int64_t list_count = Lists::number(matching, matching.levels, 0);
    arena.carve(lists.slots, list_count * Lists::room(matching));
    arena.carve(lists.counts, list_count);
    for (int level = 0; level < matching.levels; ++level) {
      const int64_t channels = loss.head.features[level].channels, pixels = all_pixels(loss, level);
      const int64_t spans = ceil_div(channels, kSweptChannels), tiles = weight_tiles(loss, level);
      const int64_t matched_pixels = std::min(pixels, Lists::room(matching)),
                    row_floats = matching.anchors * (channels + 1);
      objectness.splits[level] = blocks_for(pixels, kSweptPixels, ceil_div(kBlocksPerLevel, spans));
      matched.splits[level] = blocks_for(matched_pixels, kTileColumns,
                                         std::min<int>(kMostSplits, ceil_div(kBlocksPerLevel / 2, tiles)));
      arena.carve(objectness.at[level], objectness.splits[level] * row_floats);
      arena.carve(matched.at[level], matched.splits[level] * row_floats * loss.outputs);
      pixel_blocks = std::max(pixel_blocks, objectness.splits[level] * spans);
      feature_tiles =
          std::max(feature_tiles, ceil_div(matched_pixels, kTileRows) * ceil_div(channels, kPassChannels));
      weight_blocks = std::max(weight_blocks, matched.splits[level] * tiles);
      parameters = std::max(parameters, row_floats * loss.outputs);
    }
  }
};

// Calls body(Element{}, packed), where `packed` is a constant. Gradients are dense, so packed if features
// are.
template <class Body>
void with_packets(const HeadLoss& loss, Body body) {
  const Features* maps = loss.head.features;
  auto call = [&](auto element) {
    if (std::all_of(maps, maps + loss.matching.levels, is_packed)) return body(element, std::true_type{});
    body(element, std::false_type{});
  };
  if (loss.head.dtype == Dtype::float32) return call(float{});
  return loss.head.dtype == Dtype::float16 ? call(Float16{}) : call(BFloat16{});
}

}  // namespace

void head_loss_forward(const HeadLoss& loss, const Tensor& balance, const Tensor& total, const Tensor& parts,
                       Stream stream) {
  const int levels = loss.matching.levels;
  int64_t tiles = ceil_div(Lists::room(loss.matching), kTileRows) * ceil_div(loss.outputs, kTileColumns);
  for (int level = 0; level < levels; ++level)
    tiles = std::max(tiles, ceil_div(all_pixels(loss, level), kSweptPixels));
  const int blocks = blocks_for(tiles, 1, Loss::kPartialSums);
  start_loss(loss, stream);
  with_packets(loss, [&](auto element, auto packed) {
    launch(score_tiles_kernel<decltype(element)>, blocks, levels, stream, loss);
    launch(score_pixels_kernel<decltype(element), decltype(packed)::value>, blocks, levels, stream, loss);
  });
  finish_loss(loss, blocks, balance, total, parts, stream);
}

int64_t head_loss_scratch_bytes(const HeadLoss& loss) { return Plan(loss, {}).arena.bytes(); }

void head_loss_backward(const HeadLoss& loss, const Tensor& grad_loss, const Head& gradients,
                        const Tensor& scratch, Stream stream) {
  const Plan plan(loss, scratch);
  const int levels = loss.matching.levels;
  const float* incoming = grad_loss.as<float>();
  launch(list_kernel, loss.matching.anchors + 1, levels, stream, loss, plan.lists);
  with_packets(loss, [&](auto element, auto packed) {
    using Element = decltype(element);
    launch(pixel_gradients_kernel<Element, decltype(packed)::value>, plan.pixel_blocks, levels, stream, loss,
           gradients, plan.objectness, incoming);
    launch(feature_gradients_kernel<Element>, blocks_for(plan.feature_tiles, 1, kBlocksPerLevel), levels,
           stream, loss, gradients, plan.lists, incoming);
    launch(weight_gradients_kernel<Element>, plan.weight_blocks, levels, stream, loss, plan.matched,
           plan.lists, incoming);
  });
  launch(parameter_gradients_kernel, blocks_for(plan.parameters, kThreads, 2 * kBlocksPerLevel), levels,
         stream, loss, gradients, plan.objectness, plan.matched);
}

}  // namespace yk::cuda
