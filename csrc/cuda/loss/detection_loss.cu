// The passes of math/loss.h: five launches forward and two backward, for all levels at once, with one row
// of blocks per level. Grids depend on shapes alone; the number of matches is read on the device.
#include "cuda/loss/steps.cuh"

namespace yk::cuda {
namespace {

// Memory to clear. Each buffer starts on a 16-byte boundary.
struct Buffers {
  void* data[kMaxLevels];
  int64_t bytes[kMaxLevels];
};

// A row of blocks owns a buffer.
__global__ void clear_kernel(const __grid_constant__ Buffers buffers) {
  void* const data = buffers.data[blockIdx.y];
  const int64_t bytes = buffers.bytes[blockIdx.y], words = bytes / sizeof(uint4);
  for (int64_t i = thread_index(); i < words; i += thread_count()) static_cast<uint4*>(data)[i] = uint4{};
  const int64_t tail = words * sizeof(uint4) + thread_index();
  if (tail < bytes) static_cast<char*>(data)[tail] = 0;
}

void clear(const Buffers& buffers, int count, Stream stream) {
  const int64_t largest = *std::max_element(buffers.bytes, buffers.bytes + count);
  launch(clear_kernel, blocks_for(largest, 4 * kThreads * sizeof(uint4)), count, stream, buffers);
}

// The offset of a level's n-th objectness logit, or of its gradient. A level has under 2^31 cells.
__device__ int64_t objectness_offset(const Tensor& level, unsigned n) {
  int64_t offset = kObjectness * level.stride[4];
  for (int axis = 3; axis >= 0; --axis) {
    const unsigned size = level.shape[axis];
    offset += n % size * level.stride[axis];
    n /= size;
  }
  return offset;
}

// For the boxes a thread owns a match; for the classes a warp does, so that it reads the logits together.
__global__ void score_matches_kernel(const __grid_constant__ Loss loss) {
  const int level = blockIdx.y, matches = loss.matching.counts[level];
  const Tensor& logits = loss.logits.at[level];
  float box_sum = 0, class_sum = 0;

  for (int64_t match = thread_index(); match < matches; match += thread_count()) {
    const int slot = loss.matching.slot(level, match);
    const MatchIndex index = loss.matching.indices[slot];
    Box<float> box_logits;
    for (int i = 0; i < 4; ++i)
      box_logits.at[i] = logits.get(offset_of(logits, index) + i * logits.stride[4]);
    box_sum += score_box(loss, level, slot, box_logits);
  }

  for (int64_t match = thread_index() / kWarp; match < matches; match += thread_count() / kWarp) {
    const int slot = loss.matching.slot(level, match);
    const int64_t cell = offset_of(logits, loss.matching.indices[slot]);
    for (int id = threadIdx.x % kWarp; id < loss.scored_classes(); id += kWarp) {
      class_sum +=
          loss.class_term<float>(logits.get(cell + (kFirstClass + id) * logits.stride[4]), id, slot).loss;
    }
  }

  keep_match_sums(loss, box_sum, class_sum);
}

// A thread owns a cell, and with it the cell's list.
__global__ void score_cells_kernel(const __grid_constant__ Loss loss) {
  const int level = blockIdx.y;
  const Tensor& logits = loss.logits.at[level];
  float sum = 0;
  for (int64_t n = thread_index(); n < loss.cells(level); n += thread_count()) {
    sum += score_cell(loss, loss.first_cell[level] + n, logits.get(objectness_offset(logits, n)));
  }
  keep_objectness_sum(loss, sum);
}

// One block, in which a warp owns a level's partial sums.
__global__ void finish_kernel(const __grid_constant__ Loss loss, int blocks, float* balance, float* total,
                              float* parts) {
  static_assert(kMaxLevels <= kWarps);
  __shared__ Parts<double> sums[kMaxLevels];
  const int level = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (level < loss.matching.levels) {
    double box = 0, objectness = 0, classes = 0;
    for (int block = lane; block < blocks; block += kWarp) {
      const Parts<float> sum = partial_sum(loss, level, block);
      box += sum.box, objectness += sum.objectness, classes += sum.classes;
    }
    const Parts<double> sum = {warp_sum(box), warp_sum(objectness), warp_sum(classes)};
    if (lane == 0) sums[level] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) loss.finish(sums, balance, total, parts);
}

// A thread owns a cell's objectness, and a warp the other channels of a matched cell.
__global__ void gradient_kernel(const __grid_constant__ Loss loss, const __grid_constant__ Levels gradients,
                                const float* grad_loss) {
  const int level = blockIdx.y, lane = threadIdx.x % kWarp, matches = loss.matching.counts[level];
  const Tensor &logits = loss.logits.at[level], &gradient = gradients.at[level];
  const Parts<float> weight = loss.scaled_weights(level, *grad_loss);

  for (int64_t n = thread_index(); n < loss.cells(level); n += thread_count()) {
    gradient.set(objectness_offset(gradient, n),
                 weight.objectness * loss.objectness_gradients[loss.first_cell[level] + n]);
  }

  for (int64_t match = thread_index() / kWarp; match < matches; match += thread_count() / kWarp) {
    const int slot = loss.matching.slot(level, match);
    if (!loss.is_head(level, slot)) continue;
    const int64_t from = offset_of(logits, loss.matching.indices[slot]);
    const int64_t to = offset_of(gradient, loss.matching.indices[slot]);
    if (lane < 4) gradient.set(to + lane * gradient.stride[4], weight.box * loss.box_gradient(slot, lane));
    for (int id = lane; id < loss.scored_classes(); id += kWarp) {
      const float logit = logits.get(from + (kFirstClass + id) * logits.stride[4]);
      gradient.set(to + (kFirstClass + id) * gradient.stride[4],
                   weight.classes * loss.class_gradient<float>(logit, id, slot));
    }
  }
}

// Blocks per level: a few cells per thread on the largest grid, and a few slots per warp.
unsigned blocks_per_level(const Loss& loss) {
  int64_t threads = int64_t{loss.matching.capacity} * kWarp / 4;
  for (int level = 0; level < loss.matching.levels; ++level) threads = std::max(threads, loss.cells(level));
  return blocks_for(threads, 2 * kThreads, Loss::kPartialSums);
}

}  // namespace

void start_loss(const Loss& loss, Stream stream) {
  clear({{loss.heads}, {loss.first_cell[loss.matching.levels] * int64_t{sizeof *loss.heads}}}, 1, stream);
  build_targets(loss.matching, false, stream);
}

void finish_loss(const Loss& loss, int blocks, const Tensor& balance, const Tensor& total,
                 const Tensor& parts, Stream stream) {
  launch(finish_kernel, 1, 1, stream, loss, blocks, balance.as<float>(), total.as<float>(),
         parts.as<float>());
}

void loss_forward(const Loss& loss, const Tensor& balance, const Tensor& total, const Tensor& parts,
                  Stream stream) {
  const int levels = loss.matching.levels, blocks = blocks_per_level(loss);
  start_loss(loss, stream);
  launch(score_matches_kernel, blocks, levels, stream, loss);
  launch(score_cells_kernel, blocks, levels, stream, loss);
  finish_loss(loss, blocks, balance, total, parts, stream);
}

void loss_backward(const Loss& loss, const Tensor& grad_loss, const Levels& gradients, Stream stream) {
  const int levels = loss.matching.levels;
  Buffers buffers = {};
  for (int level = 0; level < levels; ++level) {
    buffers.data[level] = gradients.at[level].data;
    buffers.bytes[level] = gradients.at[level].bytes();
  }
  clear(buffers, levels, stream);
  launch(gradient_kernel, blocks_per_level(loss), levels, stream, loss, gradients,
         grad_loss.as<const float>());
}

}  // namespace yk::cuda
