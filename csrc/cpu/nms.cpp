// A thread owns an image at a time. With threads to spare, several share the search for an image's
// candidates, which is most of the memory traffic. Each candidate then meets only the boxes kept so far in
// its own group, one per lane, so there is no matrix of overlaps and nothing is done past the last box kept.
#include <memory>

#include "cpu/candidates.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// Each group's boxes, as a list of registers.
class KeptBoxes {
 public:
  void reserve(const Nms& nms) {
    groups_ = nms.options.agnostic ? 1 : nms.classes;
    heads_.reset(new Block*[groups_]);
    blocks_.reset(new Block[std::min(groups_, nms.most_kept) + nms.most_kept / kLanes]);
  }

  void clear() {
    std::fill_n(heads_.get(), groups_, nullptr);
    used_ = 0;
  }

  YK_INLINE bool suppress(const Candidate& candidate, float threshold) const {
    Box<Vector> box;
    for (int i = 0; i < 4; ++i) box.at[i] = splat<Vector>(candidate.corners.at[i]);
    for (const Block* block = heads_[candidate.group]; block; block = block->next) {
      if (!lane_bits(intersection_of(block->boxes, box) > 0.0f)) continue;  // saves the division
      if (lane_bits(overlaps(block->boxes, box, threshold))) return true;
    }
    return false;
  }

  YK_INLINE void add(const Candidate& candidate) {
    Block*& head = heads_[candidate.group];
    if (!head || head->count == kLanes) head = &(blocks_[used_++] = {{}, head, 0});
    for (int i = 0; i < 4; ++i) head->boxes.at[i][head->count] = candidate.corners.at[i];
    ++head->count;
  }

 private:
  struct Block {
    Box<Vector> boxes;  // spare lanes hold empty boxes, which suppress nothing
    Block* next;
    int count;
  };

  std::unique_ptr<Block*[]> heads_;
  std::unique_ptr<Block[]> blocks_;
  int groups_, used_;
};

// Tiles are dealt out in turn, since candidates crowd into some levels.
Candidates search(const Nms& nms, int64_t image, int part, int parts, Key* keys) {
  const Predictions& predictions = nms.predictions;
  Candidates candidates(nms, keys);
  for (int level = 0; level < predictions.levels; ++level) {
    const int64_t tiles = predictions.tiles_per_image(level, Candidates::kTile);
    with_element_type(predictions.at[level].values.dtype, [&](auto element) {
      for (int64_t tile = part; tile < tiles; tile += parts) {
        candidates.scan<decltype(element)>(predictions.at[level],
                                           predictions.tile(level, Candidates::kTile, image * tiles + tile));
      }
    });
  }
  return candidates;
}

YK_INLINE void prefetch_box(const Nms& nms, int64_t image, Key key) {
  const Place place = nms.predictions.place_of(image, index_of(key) / nms.classes);
  const Level& level = nms.predictions.at[place.level];
  const int64_t bytes = level.values.dtype == Dtype::float32 ? 4 : 2;
  for (int i = 0; i < 4; ++i) {
    __builtin_prefetch(level.values.as<char>() + (place.offset + i * level.channel_step) * bytes);
  }
}

void suppress(const Nms& nms, int64_t image, const Candidates* found, int parts, Key* sorted,
              KeptBoxes& kept) {
  int count = 0;
  kept.clear();
  best_first(found, parts, sorted, [&](Key key, Key upcoming) YK_LAMBDA {
    prefetch_box(nms, image, upcoming);
    const Candidate candidate = nms.candidate(image, key);
    if (kept.suppress(candidate, nms.options.iou_threshold)) return true;
    kept.add(candidate);
    nms.record(image, count++, candidate);
    return count < nms.most_kept;
  });
  nms.counts[image] = count;
  std::fill(nms.output(image, count), nms.output(image + 1, 0), 0.0f);
}

}  // namespace

// Per thread: the keys as they are found, and in order.
int64_t nms_workspace_bytes(int64_t images, int rows, int classes, bool multi_label) {
  const int64_t keys = Candidates::capacity(rows, classes, multi_label);
  return threads_for(4 * images * rows) * 2 * keys * sizeof(Key);
}

void nms(const Nms& nms, const Tensor& workspace, Stream) {
  const int64_t images = nms.predictions.images;
  const int64_t capacity = Candidates::capacity(nms.predictions.rows, nms.classes, nms.options.multi_label);
  // The workspace decides, since the pool may have grown after it was sized.
  const int threads = workspace.elements() / (2 * capacity * sizeof(Key)), parts = threads / images;
  Key *const keys = workspace.as<Key>(), *const sorted = keys + threads * capacity;
  std::vector<KeptBoxes> kept(std::min<int64_t>(threads, images));
  for (KeptBoxes& boxes : kept) boxes.reserve(nms);

  if (parts > 1) {
    std::vector<Candidates> found(images * parts);
    parallel_for(images * parts, threads, [&](int64_t task) {
      found[task] = search(nms, task / parts, task % parts, parts, keys + task * capacity);
    });
    parallel_for(images, threads, [&](int64_t image) {
      suppress(nms, image, &found[image * parts], parts, sorted + image * parts * capacity, kept[image]);
    });
    return;
  }
  parallel_claims(images, threads, [&](const Claim& claim) {
    const Candidates found = search(nms, claim.task, 0, 1, keys + claim.thread * capacity);
    suppress(nms, claim.task, &found, 1, sorted + claim.thread * capacity, kept[claim.thread]);
  });
}

}  // namespace yk::YK_ISA
