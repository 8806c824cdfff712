// A thread owns a level. It tests one target per lane and keeps the answers as bit masks, so that each
// (neighbour, anchor) group is then written in order by walking set bits, with no unpredictable branch.
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kWordBits = 64;

// `masks` has one row of `words` per neighbour, then one per anchor. It arrives zeroed.
int match_level(const Matching& matching, int level, const std::vector<Target>& targets,
                const std::vector<Box<Vector>>& boxes, uint64_t* masks, int words) {
  uint64_t* const anchor_masks = masks + kNeighbours * words;
  for (int row = 0; row < matching.rows; row += kLanes) {
    const Box<Vector> box = matching.on_grid(boxes[row / kLanes], level);
    auto mark = [&](uint64_t* mask, Ints lanes) {
      mask[row / kWordBits] |= uint64_t{lane_bits(lanes != 0)} << row % kWordBits;
    };
    const Ints neighbours = matching.neighbours(box, level);
    for (int n = 0; n < kNeighbours; ++n) mark(masks + n * words, neighbours & (1 << n));
    for (int a = 0; a < matching.anchors; ++a) mark(anchor_masks + a * words, matching.fits(box, level, a));
  }

  int count = 0;
#pragma GCC unroll 5
  for (int n = 0; n < kNeighbours; ++n) {
    for (int a = 0; a < matching.anchors; ++a) {
      for (int word = 0; word < words; ++word) {
        for (uint64_t bits = masks[n * words + word] & anchor_masks[a * words + word]; bits;
             bits &= bits - 1) {
          matching.record(level, count++, targets[word * kWordBits + __builtin_ctzll(bits)], a, n);
        }
      }
    }
  }
  return count;
}

}  // namespace

void build_targets(const Matching& matching, bool pad, Stream) {
  std::vector<Target> targets(matching.rows);
  std::vector<Box<Vector>> boxes(ceil_div(matching.rows, kLanes));  // a zero box matches nothing
  for (int row = matching.rows - 1; row >= 0; --row) {
    targets[row] = matching.target(row);
    if (const Fault fault = matching.fault_of(targets[row]); fault != Fault::none) {
      *matching.status = status_word(row, fault);
      continue;
    }
    for (int i = 0; i < 4; ++i) boxes[row / kLanes].at[i][row % kLanes] = targets[row].box.at[i];
  }

  const int words = ceil_div(matching.rows, kWordBits);
  const int64_t words_per_level = int64_t{words} * (kNeighbours + matching.anchors);
  std::vector<uint64_t> masks(matching.levels * words_per_level);
  parallel_for(
      matching.levels, threads_for(int64_t{matching.levels} * matching.capacity), [&](int64_t level) {
        const Matching local = matching;  // the stores cannot alias a copy, so its fields stay in registers
        const int count =
            match_level(local, level, targets, boxes, masks.data() + level * words_per_level, words);
        matching.counts[level] = count;
        if (pad && count < matching.capacity) {
          const size_t unused = matching.capacity - count;
          memset(matching.indices + matching.slot(level, count), 0, unused * sizeof(MatchIndex));
          memset(matching.boxes + matching.slot(level, count), 0, unused * sizeof(Box<float>));
        }
      });
}

}  // namespace yk::YK_ISA
