// A block owns one (neighbour, anchor) group of one level, and a thread one target at a time. Each block
// counts for itself the matches of the groups before its own. That repeats a little arithmetic, but then no
// block waits for another, and one launch writes every match in order.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

__global__ void match_kernel(const __grid_constant__ Matching matching, bool pad) {
  const int level = blockIdx.y, neighbour = blockIdx.x / matching.anchors,
            anchor = blockIdx.x % matching.anchors;

  int earlier = 0, total = 0;
  int64_t status = kNoFault;
  for (int row = threadIdx.x; row < matching.rows; row += kThreads) {
    const Target target = matching.target(row);
    if (const Fault fault = matching.fault_of(target); fault != Fault::none) {
      status = minimum(status, status_word(row, fault));
      continue;
    }
    const Box<float> box = matching.on_grid(target.box, level);
    const unsigned neighbours = matching.neighbours(box, level);
    for (int other = 0; other < matching.anchors; ++other) {
      if (!matching.fits(box, level, other)) continue;
      total += __popc(neighbours);
      earlier += __popc(neighbours & ((1u << (neighbour + (other < anchor))) - 1));
    }
  }
  earlier = block_sum(earlier);
  total = block_sum(total);

  for (int first_row = 0; first_row < matching.rows; first_row += kThreads) {
    const int row = first_row + threadIdx.x;
    const Target target =
        row < matching.rows ? matching.target(row) : Target{};  // a zero box matches nothing
    const Box<float> box = matching.on_grid(target.box, level);
    const bool is_match = matching.fault_of(target) == Fault::none && matching.fits(box, level, anchor) &&
                          (matching.neighbours(box, level) >> neighbour & 1);
    const Rank rank = block_rank(is_match);
    if (is_match) matching.record(level, earlier + rank.before, target, anchor, neighbour);
    earlier += rank.total;
  }

  for (int64_t position = total + thread_index(); pad && position < matching.capacity;
       position += thread_count()) {
    matching.indices[matching.slot(level, position)] = {};
    matching.boxes[matching.slot(level, position)] = {};
  }
  if (thread_index() == 0) matching.counts[level] = total;
  if (blockIdx.x == 0 && level == 0) {
    status = block_reduce(status, [](int64_t a, int64_t b) { return minimum(a, b); });
    if (threadIdx.x == 0 && status != kNoFault) *matching.status = status;  // in pinned host memory
  }
}

}  // namespace

void build_targets(const Matching& matching, bool pad, Stream stream) {
  launch(match_kernel, kNeighbours * matching.anchors, matching.levels, stream, matching, pad);
}

}  // namespace yk::cuda
