// NMS for a whole batch, with one column of blocks per image. Grids and memory depend on shapes alone, and
// every count stays on the device, so nothing waits for the host and the launches can be captured.
//
// (1) Gather each image's keys. (2) Sort them, by tiles and then by rank among the tiles. (3) Go through them
// greedily, until enough are kept. Keys are gathered in any order, but they are unique, so the sorted list
// and the result are the same on every run.
//
// An image can have more keys than there is room for. Then a radix search raises a floor under them, a digit
// per round, until those above it fit and still include the best kMostCandidates. Images that fit, as most do
// from the start, skip the later rounds.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

constexpr int kRoom = 1 << 16;  // keys per image
constexpr int kDigitBits = 12, kDigits = 1 << kDigitBits, kRounds = 4;
constexpr int kKeyBits = 63;  // scores have no sign
static_assert(kMostCandidates + (1 << (kKeyBits - kRounds * kDigitBits)) <= kRoom, "the last round must fit");
constexpr int kTile = 2048;  // keys that one block sorts

struct Search {
  Key floor;
  int count;  // of the keys from the floor up, whether or not they fit
  bool is_over;
};

struct Workspace {
  int room, most_ranked;  // per image
  bool can_overflow;
  Candidate* ranked;
  Key* keys;
  Search* searches;
  int* histograms;
  int64_t bytes;

  Workspace(int64_t images, int possible, const Tensor& memory)
      : room(minimum(possible, kRoom)),
        most_ranked(minimum(possible, kMostCandidates)),
        can_overflow(possible > kRoom) {
    Arena arena(memory);
    arena.carve(ranked, images * most_ranked);
    arena.carve(keys, images * room);
    arena.carve(searches, images);
    arena.carve(histograms, can_overflow ? images * kDigits : 0);
    bytes = arena.bytes();
  }
};

__device__ int shift_of(int round) { return kKeyBits - (round + 1) * kDigitBits; }

// A block owns an image's search.
__global__ void reset_kernel(Workspace workspace) {
  const int64_t image = blockIdx.x;
  if (threadIdx.x == 0) workspace.searches[image] = {};
  for (int digit = threadIdx.x; workspace.can_overflow && digit < kDigits; digit += kThreads) {
    workspace.histograms[image * kDigits + digit] = 0;
  }
}

// Calls visit(key) for each of a row's candidates from `floor` up.
template <class Visit>
__device__ void for_each_key(const Nms& nms, int64_t image, int row, Key floor, Visit visit) {
  const Place place = nms.predictions.place_of(image, row);
  const float threshold = nms.options.confidence_threshold;
  const float objectness = nms.predictions.probability(place, kObjectness);
  if (!(objectness > threshold)) return;
  Key best = 0;
  bool has_nan = false;
  for (int label = 0; label < nms.classes; ++label) {
    const float score = nms.predictions.probability(place, kFirstClass + label) * objectness;
    const Key key = nms.key_of(score, row, label);
    has_nan |= score != score;
    if (!(score > threshold) || key < floor) continue;
    best = maximum(best, key);
    if (nms.options.multi_label && nms.is_wanted(label)) visit(key);
  }
  if (nms.is_sole_candidate(best, row, has_nan)) visit(best);
}

// A thread owns a row, since few rows get past their objectness. It counts its keys before it writes them, so
// that it claims their room with one atomic. The block counts their digits in shared memory.
__global__ void gather_kernel(const __grid_constant__ Nms nms, Workspace workspace, int round) {
  __shared__ int histogram[kDigits];
  const int64_t image = blockIdx.x;
  Search& search = workspace.searches[image];
  if (search.is_over) return;
  const Key floor = search.floor;
  const bool counts_digits = workspace.can_overflow && round < kRounds;
  if (counts_digits) {
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) histogram[digit] = 0;
    __syncthreads();
  }

  for (int row = blockIdx.y * kThreads + threadIdx.x; row < nms.predictions.rows;
       row += gridDim.y * kThreads) {
    int count = 0;
    for_each_key(nms, image, row, floor, [&](Key key) {
      ++count;
      if (counts_digits)
        atomicAdd(&histogram[minimum<Key>((key - floor) >> shift_of(round), kDigits - 1)], 1);
    });
    if (count == 0) continue;
    int slot = atomicAdd(&search.count, count);
    if (slot + count > workspace.room) continue;  // there will be another round
    for_each_key(nms, image, row, floor,
                 [&](Key key) { workspace.keys[image * workspace.room + slot++] = key; });
  }

  if (!counts_digits) return;
  __syncthreads();
  for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
    if (histogram[digit]) atomicAdd(&workspace.histograms[image * kDigits + digit], histogram[digit]);
  }
}

// A block owns an image's search, and a thread a run of digits. The one that finds the digit of the worst
// candidate that matters raises the floor to it.
__global__ void raise_floor_kernel(Workspace workspace, int round) {
  constexpr int kRun = kDigits / kThreads;
  __shared__ int sums[kThreads];
  Search& search = workspace.searches[blockIdx.x];
  if (search.count <= workspace.room) {
    if (threadIdx.x == 0) search.is_over = true;
    return;
  }
  int* const run = workspace.histograms + int64_t{blockIdx.x} * kDigits + threadIdx.x * kRun;
  int sum = 0, above = 0;
  for (int i = 0; i < kRun; ++i) sum += run[i];
  sums[threadIdx.x] = sum;
  __syncthreads();
  for (int other = threadIdx.x + 1; other < kThreads; ++other) above += sums[other];
  for (int i = kRun - 1; i >= 0; --i) {
    if (above < kMostCandidates && above + run[i] >= kMostCandidates) {
      search.floor += static_cast<Key>(threadIdx.x * kRun + i) << shift_of(round);
      search.count = 0;
    }
    above += run[i];
    run[i] = 0;
  }
}

// A block owns a tile of keys, and sorts it in shared memory with the smallest bitonic network that holds it.
__global__ void sort_tiles_kernel(Workspace workspace) {
  __shared__ Key tile[kTile];
  const int first = blockIdx.y * kTile, count = minimum(workspace.searches[blockIdx.x].count - first, kTile);
  if (count <= 1) return;
  Key* const keys = workspace.keys + int64_t{blockIdx.x} * workspace.room + first;
  int size = 2;
  while (size < count) size *= 2;
  for (int i = threadIdx.x; i < size; i += kThreads) tile[i] = i < count ? keys[i] : 0;
  __syncthreads();
  for (int span = 2; span <= size; span *= 2) {
    for (int distance = span / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const Key a = tile[low], b = tile[high];
        if ((a < b) == ((low & span) == 0)) tile[low] = b, tile[high] = a;
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < count; i += kThreads) keys[i] = tile[i];
}

// A thread owns a key. Its rank is the number of better keys, found by bisecting each tile. It also fetches
// its box, so that the one block of the greedy pass reads consecutive memory.
__global__ void rank_kernel(const __grid_constant__ Nms nms, Workspace workspace) {
  const int64_t image = blockIdx.x;
  const int count = workspace.searches[image].count;
  const Key* const keys = workspace.keys + image * workspace.room;
  for (int own = blockIdx.y * kThreads + threadIdx.x; own < count; own += gridDim.y * kThreads) {
    const Key key = keys[own];
    int rank = 0;
    for (int first = 0; first < count; first += kTile) {
      int low = first, high = minimum(first + kTile, count);
      while (low < high) {
        const int middle = (low + high) / 2;
        if (keys[middle] > key) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      rank += low - first;
    }
    if (rank < kMostCandidates)
      workspace.ranked[image * workspace.most_ranked + rank] = nms.candidate(image, key);
  }
}

__device__ bool suppresses(const Nms& nms, const Candidate& better, const Candidate& worse) {
  return better.group == worse.group && intersection_of(better.corners, worse.corners) > 0 &&
         overlaps(better.corners, worse.corners, nms.options.iou_threshold);
}

// Which lanes of a warp stay, given the lanes before each that would suppress it. Every pass settles at least
// one more lane, and chains of suppression are short.
__device__ unsigned settle_warp(bool is_alive, unsigned rivals) {
  unsigned staying = __ballot_sync(kAllLanes, is_alive), previous = 0;
  while (staying != previous) {
    previous = staying;
    staying = __ballot_sync(kAllLanes, is_alive && !(rivals & previous));
  }
  return staying;
}

// A block owns an image, and a thread one candidate of each chunk. A candidate first meets the boxes kept
// from earlier chunks, which have moved to the front of the list. Then it notes its rivals within the chunk,
// as bits in registers, and the warps settle in turn.
__global__ void suppress_kernel(const __grid_constant__ Nms nms, Workspace workspace) {
  __shared__ Candidate chunk[kThreads];
  __shared__ unsigned alive[kWarps], staying[kWarps];
  const int64_t image = blockIdx.x;
  const int count = minimum(workspace.searches[image].count, workspace.most_ranked);
  const int lane = threadIdx.x % kWarp, own_warp = threadIdx.x / kWarp;
  const unsigned lanes_before = (1u << lane) - 1;
  Candidate* const ranked = workspace.ranked + image * workspace.most_ranked;

  int kept = 0;
  for (int first = 0; first < count && kept < nms.most_kept; first += kThreads) {
    bool is_alive = first + static_cast<int>(threadIdx.x) < count;
    const Candidate own = is_alive ? ranked[first + threadIdx.x] : Candidate{};
    for (int other = 0; is_alive && other < kept; ++other) is_alive = !suppresses(nms, ranked[other], own);
    chunk[threadIdx.x] = own;
    const unsigned alive_lanes = __ballot_sync(kAllLanes, is_alive);
    if (lane == 0) alive[own_warp] = alive_lanes;
    __syncthreads();

    unsigned rivals[kWarps];
    YK_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      rivals[warp] = 0;
      if (!is_alive || warp > own_warp) continue;
      for (unsigned rest = alive[warp] & (warp < own_warp ? ~0u : lanes_before); rest; rest &= rest - 1) {
        const int other = __ffs(rest) - 1;
        if (suppresses(nms, chunk[warp * kWarp + other], own)) rivals[warp] |= 1u << other;
      }
    }

    int position = kept;
    YK_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == own_warp) {
        const unsigned lanes = settle_warp(is_alive, rivals[warp]);
        if (lane == 0) staying[warp] = lanes;
        position = kept + __popc(lanes & lanes_before);
      }
      __syncthreads();
      is_alive = is_alive && !(rivals[warp] & staying[warp]);
      kept += __popc(staying[warp]);
    }
    if (is_alive && position < nms.most_kept) {
      ranked[position] = own;
      nms.record(image, position, own);
    }
    __syncthreads();
  }

  kept = minimum(kept, nms.most_kept);
  if (threadIdx.x == 0) nms.counts[image] = kept;
  float* const padding = nms.output(image, kept);
  for (int64_t i = threadIdx.x; i < nms.output(image + 1, 0) - padding; i += kThreads) padding[i] = 0;
}

}  // namespace

int64_t nms_workspace_bytes(int64_t images, int rows, int classes, bool multi_label) {
  return Workspace(images, possible_candidates(rows, classes, multi_label), {}).bytes;
}

void nms(const Nms& nms, const Tensor& memory, Stream stream) {
  const int64_t images = nms.predictions.images;
  const int rows = nms.predictions.rows;
  const Workspace workspace(images, possible_candidates(rows, nms.classes, nms.options.multi_label), memory);
  const unsigned row_blocks = blocks_for(rows, kThreads, 1024);

  launch(reset_kernel, images, 1, stream, workspace);
  launch(gather_kernel, images, row_blocks, stream, nms, workspace, 0);
  for (int round = 0; workspace.can_overflow && round < kRounds; ++round) {
    launch(raise_floor_kernel, images, 1, stream, workspace, round);
    launch(gather_kernel, images, row_blocks, stream, nms, workspace, round + 1);
  }
  launch(sort_tiles_kernel, images, blocks_for(workspace.room, kTile), stream, workspace);
  launch(rank_kernel, images, blocks_for(workspace.room, kThreads, 64), stream, nms, workspace);
  launch(suppress_kernel, images, 1, stream, nms, workspace);
}

}  // namespace yk::cuda
