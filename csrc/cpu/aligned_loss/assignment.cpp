// The forward pass of math/aligned_loss.h. Threads share step 1 by runs of cells. For the other steps a
// thread owns an image, whose workspace then stays in its cache. Lanes hold anchors throughout.
#include <atomic>

#include "cpu/aligned_loss/sweeps.h"

namespace yk::YK_ISA {
namespace {

template <class Element>
void decode_run(const AlignedLoss& loss, const CellRun& run, const Element* logits) {
  const int64_t* const stride = loss.boxes.at[run.level].stride;
  const int bins = loss.bins, first_slot = loss.first_slot(run);
  Vector values[4 * kMostBins];
  for_each_vector(0, run.count, [&](int64_t cell, int count) {
    read_rows(logits + cell * stride[2], stride[1], stride[2], 4 * bins, count, values, 1);
    for (int side = 0; side < 4; ++side) {
      prefetch_cells(logits + (cell + kCellsAhead) * stride[2], stride, 4 * bins, side, 4);
      const auto distance =
          decode_distance<Vector>(bins, [&](int bin) YK_LAMBDA { return values[side * bins + bin]; });
      store(loss.distances[side] + first_slot + cell, distance.mean, count);
      store(loss.log_sums[side] + first_slot + cell, distance.log_sum, count);
    }
  });
}

// The highest of the keys that it is offered, best first.
class BestKeys {
 public:
  explicit BestKeys(int limit) : limit_(limit) {}

  YK_INLINE void offer(Key key) {
    if (key <= threshold_) return;
    int place = count < limit_ ? count++ : limit_ - 1;
    for (; place > 0 && keys[place - 1] < key; --place) keys[place] = keys[place - 1];
    keys[place] = key;
    if (count == limit_) threshold_ = keys[count - 1];
  }

  Key keys[kMostClaims];
  int count = 0;

 private:
  int limit_;
  Key threshold_ = 0;
};

// The highest value that at least `count` lanes reach, or zero.
YK_INLINE int32_t reached_by(int count, Ints values) {
  Ints reaching{};
  for (int lane = 0; lane < kLanes; ++lane) reaching -= values[lane] >= values;
  values &= reaching >= count;
  int32_t highest = 0;
  for (int lane = 0; lane < kLanes; ++lane) highest = std::max<int32_t>(highest, values[lane]);
  return highest;
}

YK_INLINE void set_lane(Box<Vector>& boxes, int lane, const Box<float>& box) {
  for (int i = 0; i < 4; ++i) boxes.at[i][lane] = box.at[i];
}

// Steps 2 to 5, for one image after another.
class Assigner {
 public:
  explicit Assigner(const AlignedLoss& loss)
      : loss_(loss), pitch_(odd_lines(loss.anchors + kLanes)), columns_(5 * pitch_), anchors_(pitch_) {}

  AlignedSums<double> assign(int image, const std::vector<int>& rows) {
    image_ = image, first_slot_ = loss_.slot(image, 0);
    std::fill_n(loss_.weights + first_slot_, loss_.anchors, 0.0f);
    if (rows.empty()) return {};
    std::fill_n(loss_.closest + first_slot_, loss_.anchors, 0);
    std::fill_n(loss_.claims + first_slot_, loss_.anchors, 0);
    std::fill_n(loss_.owners + first_slot_, loss_.anchors, -1);
    for (int row : rows) claim_anchors(row);
    const int owned = settle_owners();
    if (loss_.options.topk2) {
      for (int row : rows) cut_off(row);
    }
    return score_foreground(owned);
  }

 private:
  static constexpr int kLogits = 4;  // the column after the four corners

  YK_INLINE float* column(int index) { return columns_.data() + index * pitch_; }
  YK_INLINE Goal& goal_at(int anchor) const { return loss_.goals[loss_.owners[first_slot_ + anchor]]; }

  // Packs the anchors inside the box, their predicted corners and their logits for its class. Most boxes are
  // a few cells wide, so that their rows would leave most lanes idle.
  int pack_candidates(const Goal& goal) {
    const Ints lanes = __builtin_convertvector(lane_numbers(), Ints);
    int packed = 0;
    for (int level = 0; level < loss_.levels; ++level) {
      const Grid grid = loss_.grids[level];
      const Window window = loss_.window_of(goal, level);
      const int64_t* const stride = loss_.scores.at[level].stride;
      with_run(loss_.scores, {image_, level, 0, 0}, [&](const auto* logits) {
        for (int y = window.y; y < window.y + window.height; ++y) {
          for_each_vector(window.x, window.x + window.width, [&](int x, int count) YK_LAMBDA {
            const int cell = y * grid.width + x, anchor = grid.first_anchor + cell;
            Box<Vector> sides;
            for (int i = 0; i < 4; ++i) sides.at[i] = load(loss_.distances[i] + first_slot_ + anchor, count);
            const Box<Vector> box =
                box_around(lane_numbers() + (x + 0.5f), splat<Vector>(y + 0.5f), sides, grid.stride);
            for (int i = 0; i < 4; ++i) store(column(i) + packed, box.at[i]);
            store(column(kLogits) + packed,
                  load_strided(logits + goal.label * stride[1] + cell * stride[2], stride[2], count));
            store_lanes(anchors_.data() + packed, lanes + anchor, kLanes);
            packed += count;
          });
        }
      });
    }
    return packed;
  }

  void claim_anchors(int row) {
    const Goal goal = loss_.goals[row];
    const int candidates = pack_candidates(goal), limit = loss_.options.topk;
    Box<Vector> wanted;
    for (int i = 0; i < 4; ++i) wanted.at[i] = splat<Vector>(goal.box.at[i]);
    float *const overlaps = column(0), *const metrics = column(1);
    Ints highest{};  // the bits of each lane's best metric
    for (int first = 0; first < candidates; first += kLanes) {
      Box<Vector> predicted;
      for (int i = 0; i < 4; ++i) predicted.at[i] = load(column(i) + first);
      const Alignment<Vector> alignment =
          loss_.alignment_of(predicted, wanted, load(column(kLogits) + first));
      store(overlaps + first, alignment.overlap);
      store(metrics + first, alignment.metric);
      const Ints bits = bit_cast<Ints>(first_lanes(alignment.metric, candidates - first));
      highest = bits > highest ? bits : highest;
    }

    Key* const closest = loss_.closest + first_slot_;
    for (int i = 0; i < candidates; ++i) {
      closest[anchors_[i]] = std::max(closest[anchors_[i]], key_of(overlaps[i], row));
    }

    // An offer's branches are hard to predict, so candidates that are sure to lose are not offered.
    BestKeys best(limit);
    const int32_t least = reached_by(limit, highest);
    for_each_vector(0, candidates, [&](int first, int count) YK_LAMBDA {
      const unsigned passing = lane_bits(bit_cast<Ints>(load(metrics + first)) >= least);
      for (unsigned left = passing & ((1u << count) - 1); left; left &= left - 1) {
        const int i = first + __builtin_ctz(left);
        best.offer(candidate_key(metrics[i], anchors_[i], limit));
      }
    });
    for (int i = count_within(best.keys, best.count, limit); i-- > 0;) {
      const int slot = first_slot_ + index_of(best.keys[i]);
      ++loss_.claims[slot], loss_.owners[slot] = row;
    }
  }

  // Lists the owned anchors, and returns their number.
  int settle_owners() {
    int owned = 0;
    for (int anchor = 0; anchor < loss_.anchors; ++anchor) {
      anchors_[owned] = anchor;
      owned += loss_.claims[first_slot_ + anchor] > 0;
    }
    for (int first = 0; first < owned; first += kLanes) {
      const int count = std::min(kLanes, owned - first);
      Box<Vector> predicted{}, wanted{};
      Vector logits{};
      for (int lane = 0; lane < count; ++lane) {
        const int anchor = anchors_[first + lane], slot = first_slot_ + anchor;
        const Goal& goal = loss_.goals[loss_.settle_owner(slot)];
        const AnchorPlace place = loss_.place_of(anchor);
        set_lane(predicted, lane, loss_.predicted_box(slot, place, loss_.grids[place.level].stride));
        set_lane(wanted, lane, goal.box);
        logits[lane] = loss_.class_logit(goal, place);
      }
      const Alignment<Vector> alignment = loss_.alignment_of(predicted, wanted, logits);
      for (int lane = 0; lane < count; ++lane) {
        const int anchor = anchors_[first + lane];
        const float overlap = loss_.overlaps[first_slot_ + anchor] = alignment.overlap[lane];
        const float metric = loss_.weights[first_slot_ + anchor] = alignment.metric[lane];
        if (loss_.options.topk2) continue;
        Goal& goal = goal_at(anchor);
        goal.best_metric = std::max(goal.best_metric, bits_of(metric));
        goal.best_overlap = std::max(goal.best_overlap, bits_of(overlap));
      }
    }
    return owned;
  }

  void cut_off(int row) {
    Goal& goal = loss_.goals[row];
    BestKeys best(loss_.options.topk2);
    for (int level = 0; level < loss_.levels; ++level) {
      const Grid grid = loss_.grids[level];
      const Window window = loss_.window_of(goal, level);
      for (int y = window.y; y < window.y + window.height; ++y) {
        const int first = grid.first_anchor + y * grid.width + window.x;
        for (int x = 0; x < window.width; ++x) best.offer(loss_.owned_key(row, image_, first + x));
      }
    }
    loss_.keep_best(goal, best.keys, best.count);
  }

  AlignedSums<double> score_foreground(int owned) {
    int foreground = 0;
    for (int i = 0; i < owned; ++i) {
      const int anchor = anchors_[foreground] = anchors_[i];
      foreground += loss_.settle_weight(goal_at(anchor), anchor) != 0;
    }
    AlignedSums<double> sums = {};
    for (int first = 0; first < foreground; first += kLanes) {
      const int count = std::min(kLanes, foreground - first);
      Box<Vector> predicted{}, wanted{};
      AnchorPlace places[kLanes];
      for (int lane = 0; lane < count; ++lane) {
        const int anchor = anchors_[first + lane];
        places[lane] = loss_.place_of(anchor);
        set_lane(predicted, lane, loss_.predicted_box(first_slot_ + anchor, places[lane], 1));
        set_lane(wanted, lane, loss_.in_cells(goal_at(anchor), places[lane].level));
      }
      const Iou<Vector> iou = AlignedLoss::box_term(predicted, wanted);
      for (int lane = 0; lane < count; ++lane) {
        const int anchor = anchors_[first + lane], slot = first_slot_ + anchor;
        for (int side = 0; side < 4; ++side) loss_.slopes[slot].at[side] = iou.gradient.at[side][lane];
        sums += loss_.terms_of(goal_at(anchor), slot, places[lane], iou.value[lane]);
      }
    }
    return sums;
  }

  const AlignedLoss& loss_;
  const int64_t pitch_;
  std::vector<float> columns_;
  std::vector<int32_t> anchors_;  // a target's candidates, and later the image's owned anchors
  int image_ = 0, first_slot_ = 0;
};

}  // namespace

void aligned_loss_forward(const AlignedLoss& loss, const Tensor& total, const Tensor& parts, Stream) {
  std::vector<std::vector<int>> rows(loss.images);
  int64_t status = kNoFault;
  for (int row = 0; row < loss.rows; ++row) {
    status = std::min(status, loss.status_of(row));
    loss.prepare_goal(row);
    if (const int image = loss.goals[row].image; image >= 0) rows[image].push_back(row);
  }
  if (status != kNoFault) *loss.status = status;

  const int threads = threads_for(loss.slots() * (int64_t{4} * loss.bins + loss.classes));
  parallel_for(loss.runs(), threads, [&](int64_t number) {
    const CellRun run = loss.run(number);
    with_run(loss.boxes, run, [&](const auto* logits) { decode_run(loss, run, logits); });
    loss.partial_sums[number] = {0, background_loss(loss, run), 0, 0};
  });

  // Images differ widely in their targets, so each thread takes the next one that is left.
  std::vector<AlignedSums<double>> image_sums(loss.images);
  std::atomic<int> next{0};
  parallel_for(std::min(threads, loss.images), threads, [&](int64_t) {
    Assigner assigner(loss);
    for (int image; (image = next++) < loss.images;) image_sums[image] = assigner.assign(image, rows[image]);
  });

  AlignedSums<double> sums = {};
  for (int number = 0; number < loss.runs(); ++number) sums += loss.partial_sums[number];
  for (const AlignedSums<double>& image : image_sums) sums += image;
  loss.finish(sums, total.as<float>(), parts.as<float>());
}

}  // namespace yk::YK_ISA
