// One launch, with a row of blocks per level. A thread owns a cell, so writes are coalesced in any layout.
// Logits that are stored by cell are read across the grain, but the thread wants the rest of each sector
// next.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

__global__ void decode_distances_kernel(const __grid_constant__ DistanceDecoding head) {
  const int level = blockIdx.y, cells = head.cells(level), width = head.widths[level];
  for (int64_t i = thread_index(); i < int64_t{head.images} * cells; i += thread_count()) {
    const int image = static_cast<int>(i) / cells, cell = static_cast<int>(i) % cells;
    const auto logit = [&](int channel) { return head.boxes.get(level, image, channel, cell); };
    const Box<float> box = head.box<float>(level, cell % width, cell / width, logit);
    for (int side = 0; side < 4; ++side) {
      head.decoded.set(head.decoded_offset(level, image, side, cell), box.at[side]);
    }
    for (int label = 0; label < head.classes; ++label) {
      const float score = sigmoid(head.scores.get(level, image, label, cell));
      head.decoded.set(head.decoded_offset(level, image, 4 + label, cell), score);
    }
  }
}

}  // namespace

void decode_distances(const DistanceDecoding& head, Stream stream) {
  int64_t cells = 0;
  for (int level = 0; level < head.levels; ++level) cells = std::max<int64_t>(cells, head.cells(level));
  launch(decode_distances_kernel, blocks_for(head.images * cells, kThreads), head.levels, stream, head);
}

}  // namespace yk::cuda
