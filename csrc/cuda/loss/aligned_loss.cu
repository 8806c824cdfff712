// The passes of math/aligned_loss.h: one launch for each step forward, and one for each gradient. A block
// owns a run of cells or a target, so the grids depend on shapes alone.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

static_assert(AlignedLoss::kRunCells == kThreads && kMostClaims <= kThreads);

// A run's logits are read in tiles, with several loads in flight in each thread.
constexpr int kTileCells = 64, kTileChannels = kWarp, kPerThread = kTileCells * kTileChannels / kThreads;

struct TileIndex {
  int cell, channel;
};

// A thread's n-th element of a tile. A warp takes consecutive channels, or consecutive cells.
__device__ TileIndex tile_index(int n, bool along_channels) {
  const int i = n * kThreads + threadIdx.x;
  return along_channels ? TileIndex{i / kTileChannels, i % kTileChannels}
                        : TileIndex{i % kTileCells, i / kTileCells};
}

// Calls use(index within the tile, logit) for the elements of the tile at `corner` whose cell is wanted.
template <class IsWanted, class Use>
__device__ void read_tile(const LevelMaps& maps, const CellRun& run, TileIndex corner, IsWanted is_wanted,
                          Use use) {
  const Tensor& map = maps.at[run.level];
  const bool along_channels = map.stride[2] != 1;
  float logits[kPerThread];
  bool is_read[kPerThread];
  YK_UNROLL
  for (int n = 0; n < kPerThread; ++n) {
    const TileIndex index = tile_index(n, along_channels);
    const int cell = corner.cell + index.cell, channel = corner.channel + index.channel;
    is_read[n] = cell < run.count && channel < map.shape[1] && is_wanted(cell);
    logits[n] = is_read[n] ? maps.get(run.level, run.image, channel, run.first + cell) : 0;
  }
  YK_UNROLL
  for (int n = 0; n < kPerThread; ++n) {
    if (is_read[n]) use(tile_index(n, along_channels), logits[n]);
  }
}

template <class Body>
__device__ void for_each_tile(const CellRun& run, int channels, Body body) {
  for (int cell = 0; cell < run.count; cell += kTileCells) {
    for (int channel = 0; channel < channels; channel += kTileChannels) body(TileIndex{cell, channel});
  }
}

// Step 1, and the goals. The first block also looks for the first bad row.
__global__ void sweep_kernel(const __grid_constant__ AlignedLoss loss) {
  for (int64_t row = thread_index(); row < loss.rows; row += thread_count()) loss.prepare_goal(row);
  if (blockIdx.x == 0) {
    int64_t status = kNoFault;
    for (int row = threadIdx.x; row < loss.rows; row += kThreads)
      status = minimum(status, loss.status_of(row));
    status = block_reduce(status, [](int64_t a, int64_t b) { return minimum(a, b); });
    if (threadIdx.x == 0 && status != kNoFault) *loss.status = status;  // in pinned host memory
  }

  const CellRun run = loss.run(blockIdx.x);
  if (const int cell = threadIdx.x; cell < run.count) {
    const int slot = loss.first_slot(run) + cell;
    for (int side = 0; side < 4; ++side) {
      const Distance<float> distance = decode_distance<float>(loss.bins, [&](int bin) {
        return loss.boxes.get(run.level, run.image, side * loss.bins + bin, run.first + cell);
      });
      loss.distances[side][slot] = distance.mean, loss.log_sums[side][slot] = distance.log_sum;
    }
    loss.closest[slot] = 0, loss.claims[slot] = 0, loss.owners[slot] = -1, loss.weights[slot] = 0;
  }

  float sum = 0;
  for_each_tile(run, loss.classes, [&](TileIndex corner) {
    read_tile(
        loss.scores, run, corner, [](int) { return true; },
        [&](TileIndex index, float logit) {
          sum += loss.class_weight(corner.channel + index.channel) * loss.class_term(logit, 0.0f).loss;
        });
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) loss.partial_sums[blockIdx.x] = {0, sum, 0, 0};
}

struct BestKeys {
  const Key* keys;  // in shared memory, best first
  int count;
};

// The `limit` highest of key_at(anchor), over the anchors inside the box. In each round, every thread takes
// an anchor, and the keys that beat the last of the best so far join them in a pool. Keys are distinct, so a
// key's place is the number of higher ones, in whatever order they joined.
template <class KeyAt>
__device__ BestKeys best_in_box(const AlignedLoss& loss, const Goal& goal, int limit, KeyAt key_at) {
  __shared__ Window windows[kMaxLevels];
  __shared__ Key pool[kMostClaims + kThreads];
  __shared__ int pooled;
  const int thread = threadIdx.x;
  if (thread < loss.levels) windows[thread] = loss.window_of(goal, thread);
  if (thread == 0) pooled = 0;
  __syncthreads();
  int candidates = 0, kept = 0;
  for (int level = 0; level < loss.levels; ++level) candidates += windows[level].cells();

  for (int first = 0; first < candidates; first += kThreads) {
    Key key = 0;
    if (int index = first + thread; index < candidates) {
      int level = 0;
      while (index >= windows[level].cells()) index -= windows[level++].cells();
      const Window window = windows[level];
      const Grid& grid = loss.grids[level];
      key = key_at(grid.first_anchor + (window.y + index / window.width) * grid.width + window.x +
                   index % window.width);
    }
    const Key earlier = thread < kept ? pool[thread] : 0;
    if (kept == limit && key < pool[limit - 1]) key = 0;
    if (key) pool[atomicAdd(&pooled, 1)] = key;
    __syncthreads();
    const int size = pooled;
    int place = 0, earlier_place = 0;
    for (int i = 0; (key || earlier) && i < size; ++i)
      place += pool[i] > key, earlier_place += pool[i] > earlier;
    __syncthreads();
    kept = minimum(size, limit);
    if (key && place < limit) pool[place] = key;
    if (earlier && earlier_place < limit) pool[earlier_place] = earlier;
    if (thread == 0) pooled = kept;
    __syncthreads();
  }
  return {pool, kept};
}

__device__ Alignment<float> alignment_at(const AlignedLoss& loss, const Goal& goal, int anchor) {
  const AnchorPlace place = loss.place_of(anchor);
  const Box<float> predicted =
      loss.predicted_box(loss.slot(goal.image, anchor), place, loss.grids[place.level].stride);
  return loss.alignment_of(predicted, goal.box, loss.class_logit(goal, place));
}

// Step 2. Which claimant an anchor remembers matters only if there is no other.
__global__ void claim_kernel(const __grid_constant__ AlignedLoss loss) {
  const int row = blockIdx.x, limit = loss.options.topk, thread = threadIdx.x;
  const Goal goal = loss.goals[row];
  if (goal.image < 0) return;
  const BestKeys best = best_in_box(loss, goal, limit, [&](int anchor) {
    const Alignment<float> alignment = alignment_at(loss, goal, anchor);
    atomicMax(&loss.closest[loss.slot(goal.image, anchor)], key_of(alignment.overlap, row));
    return candidate_key(alignment.metric, anchor, limit);
  });
  if (thread < best.count && thread < count_within(best.keys, best.count, limit)) {
    const int slot = loss.slot(goal.image, index_of(best.keys[thread]));
    atomicAdd(&loss.claims[slot], 1);
    atomicExch(&loss.owners[slot], row);
  }
}

// Step 3. A thread owns an anchor.
__global__ void settle_kernel(const __grid_constant__ AlignedLoss loss) {
  const int64_t slot = thread_index();
  if (slot >= loss.slots() || loss.claims[slot] == 0) return;
  Goal& goal = loss.goals[loss.settle_owner(slot)];
  const Alignment<float> alignment = alignment_at(loss, goal, slot - loss.slot(goal.image, 0));
  loss.overlaps[slot] = alignment.overlap, loss.weights[slot] = alignment.metric;
  if (loss.options.topk2) return;
  atomicMax(&goal.best_metric, bits_of(alignment.metric));
  atomicMax(&goal.best_overlap, bits_of(alignment.overlap));
}

// Step 4.
__global__ void cut_off_kernel(const __grid_constant__ AlignedLoss loss) {
  const int row = blockIdx.x;
  Goal& goal = loss.goals[row];
  if (goal.image < 0) return;
  const BestKeys best = best_in_box(loss, goal, loss.options.topk2,
                                    [&](int anchor) { return loss.owned_key(row, goal.image, anchor); });
  if (threadIdx.x == 0) loss.keep_best(goal, best.keys, best.count);
}

template <class T>
__device__ AlignedSums<T> block_sums(const AlignedSums<T>& own) {
  return {block_sum(own.box), block_sum(own.classes), block_sum(own.distance), block_sum(own.weight)};
}

// Step 5. A thread owns an anchor.
__global__ void score_kernel(const __grid_constant__ AlignedLoss loss) {
  const CellRun run = loss.run(blockIdx.x);
  const int cell = threadIdx.x, anchor = loss.first_anchor(run) + cell, slot = loss.slot(run.image, anchor);
  AlignedSums<float> sums = {};
  if (cell < run.count && loss.owners[slot] >= 0) {
    const Goal& goal = loss.goals[loss.owners[slot]];
    if (loss.settle_weight(goal, anchor) != 0) {
      const AnchorPlace place = loss.place_of(anchor);
      const Iou<float> iou =
          loss.box_term(loss.predicted_box(slot, place, 1), loss.in_cells(goal, place.level));
      loss.slopes[slot] = iou.gradient;
      sums = loss.terms_of(goal, slot, place, iou.value);
    }
  }
  sums = block_sums(sums);
  if (threadIdx.x == 0) loss.partial_sums[blockIdx.x] += sums;
}

// Step 6, in one block.
__global__ void finish_kernel(const __grid_constant__ AlignedLoss loss, float* total, float* parts) {
  AlignedSums<double> sums = {};
  for (int number = threadIdx.x; number < loss.runs(); number += kThreads) sums += loss.partial_sums[number];
  sums = block_sums(sums);
  if (threadIdx.x == 0) loss.finish(sums, total, parts);
}

// Writes slope(cell, channel, logit) for the run's wanted cells, and zero for the others. Tiles pass through
// shared memory, so that the logits are read, and the gradient is written, each in its own order.
template <class IsWanted, class Slope>
__device__ void write_gradient(const LevelMaps& logits, const LevelMaps& gradient, const CellRun& run,
                               IsWanted is_wanted, Slope slope) {
  __shared__ float tile[kTileCells][kTileChannels + 1];
  const int channels = logits.at[0].shape[1];
  for_each_tile(run, channels, [&](TileIndex corner) {
    read_tile(logits, run, corner, is_wanted,
              [&](TileIndex index, float logit) { tile[index.cell][index.channel] = logit; });
    __syncthreads();
    for (int n = 0; n < kPerThread; ++n) {
      const TileIndex index = tile_index(n, true);
      const int cell = corner.cell + index.cell, channel = corner.channel + index.channel;
      if (cell >= run.count || channel >= channels) continue;
      gradient.at[run.level].set(
          gradient.offset(run.level, run.image, channel, run.first + cell),
          is_wanted(cell) ? slope(cell, channel, tile[index.cell][index.channel]) : 0.0f);
    }
    __syncthreads();
  });
}

// Each cell's label and weight, for the whole block.
struct RunLabels {
  int labels[kThreads];
  float weights[kThreads];

  __device__ void read(const AlignedLoss& loss, const CellRun& run) {
    if (const int cell = threadIdx.x; cell < run.count) {
      labels[cell] = loss.label_of(loss.first_slot(run) + cell);
      weights[cell] = loss.weights[loss.first_slot(run) + cell];
    }
    __syncthreads();
  }
};

__global__ void score_gradient_kernel(const __grid_constant__ AlignedLoss loss,
                                      const __grid_constant__ LevelMaps gradient,
                                      const __grid_constant__ Tensor grad_loss) {
  __shared__ RunLabels cells;
  const CellRun run = loss.run(blockIdx.x);
  const float factor = loss.sum_gradients(grad_loss).classes;
  cells.read(loss, run);
  write_gradient(
      loss.scores, gradient, run, [](int) { return true; },
      [&](int cell, int label, float logit) {
        const float target = label == cells.labels[cell] ? cells.weights[cell] : 0.0f;
        return factor * loss.class_weight(label) * loss.class_term(logit, target).gradient;
      });
}

__global__ void box_gradient_kernel(const __grid_constant__ AlignedLoss loss,
                                    const __grid_constant__ LevelMaps gradient,
                                    const __grid_constant__ Tensor grad_loss) {
  __shared__ RunLabels cells;
  const CellRun run = loss.run(blockIdx.x);
  const AlignedSums<float> factors = loss.sum_gradients(grad_loss);
  cells.read(loss, run);
  write_gradient(
      loss.boxes, gradient, run, [&](int cell) { return cells.labels[cell] >= 0; },
      [&](int cell, int channel, float logit) {
        const AnchorPlace place = loss.place_of(loss.first_anchor(run) + cell);
        const SideGradient side =
            loss.side_gradient(loss.first_slot(run) + cell, place, channel / loss.bins, factors);
        return loss.bins == 1 ? side.of_only_bin() : side.of_bin<float>(logit, channel % loss.bins);
      });
}

}  // namespace

void aligned_loss_forward(const AlignedLoss& loss, const Tensor& total, const Tensor& parts, Stream stream) {
  launch(sweep_kernel, loss.runs(), 1, stream, loss);
  if (loss.rows > 0) {
    launch(claim_kernel, loss.rows, 1, stream, loss);
    launch(settle_kernel, ceil_div(loss.slots(), kThreads), 1, stream, loss);
    if (loss.options.topk2) launch(cut_off_kernel, loss.rows, 1, stream, loss);
    launch(score_kernel, loss.runs(), 1, stream, loss);
  }
  launch(finish_kernel, 1, 1, stream, loss, total.as<float>(), parts.as<float>());
}

void aligned_loss_backward(const AlignedLoss& loss, const Tensor& grad_loss,
                           const AlignedGradients& gradients, Stream stream) {
  launch(score_gradient_kernel, loss.runs(), 1, stream, loss, gradients.scores, grad_loss);
  launch(box_gradient_kernel, loss.runs(), 1, stream, loss, gradients.boxes, grad_loss);
}

}  // namespace yk::cuda
