// The detection loss, one match or one cell at a time.
//
// Forward: (1) each match scores its box and classes and joins its cell's list; (2) each cell sorts its
// list, takes its objectness target from it, and keeps its gradient; (3) the sums become the loss.
// Backward: the gradient is zeroed, each cell writes its objectness, and the head of each list writes the
// box and class gradients of the whole list. Sums follow the sorted lists, so they need no float atomics.
#pragma once

#include <stdexcept>

#include "math/bce.h"
#include "math/decode.h"
#include "math/matching.h"

namespace yk {

constexpr int kObjectness = 4, kFirstClass = 5;  // channels of the logits

// The fields have upstream's names, and reference/detection_loss.py explains them.
struct LossOptions {
  float box, obj, cls;  // gains
  float obj_pw, cls_pw, fl_gamma, label_smoothing, gr, anchor_t;
  IouKind iou;
  bool sort_obj_iou, classic;
  int autobalance_level;  // the level whose balance stays 1, or -1 to leave the balance alone
};

// One number for each part of the loss.
template <class T>
struct Parts {
  T box, objectness, classes;

  YK_INLINE void operator+=(const Parts& other) {
    box += other.box, objectness += other.objectness, classes += other.classes;
  }
};

// (images, anchors, height, width, 5 + classes) with any strides, per level.
struct Levels {
  Tensor at[kMaxLevels];

  explicit Levels(const std::vector<Tensor>& tensors) {
    for (size_t level = 0; level < tensors.size(); ++level) at[level] = tensors[level];
  }
};

YK_INLINE int64_t offset_of(const Tensor& level, const MatchIndex& index) {
  return index.image * level.stride[0] + index.anchor * level.stride[1] + index.y * level.stride[2] +
         index.x * level.stride[3];
}

// What the backward pass and the cell's objectness need from a match.
struct MatchScore {
  Box<float> gradient;  // of 1 - IoU with respect to the box logits
  float iou;
  int32_t next;  // a link: the next match's slot plus one, or zero
};

// Hands out arrays from a buffer of bytes. Without a buffer, it only adds up their sizes.
class Arena {
 public:
  static constexpr int kAlignment = 64;

  explicit Arena(const Tensor& buffer) : buffer_(buffer) {}

  template <class Element>
  void carve(Element*& array, int64_t count) {
    array = buffer_ ? reinterpret_cast<Element*>(buffer_.as<char>() + bytes_) : nullptr;
    bytes_ += ceil_div(count * sizeof(Element), kAlignment) * kAlignment;
    if (buffer_ && bytes_ > buffer_.elements()) throw std::length_error("a kernel's workspace is too small");
  }

  int64_t bytes() const { return bytes_; }

 private:
  Tensor buffer_;
  int64_t bytes_ = 0;
};

struct Loss {
  static constexpr int kPartialSums = 512;  // per level

  // The workspace is bounded by a sum of these, so that Python can size it from symbolic shapes too.
  static constexpr int kBytesPerCell = sizeof(int32_t) + sizeof(float);
  static constexpr int kBytesPerPair =  // of a target and an anchor
      kNeighbours * (sizeof(MatchScore) + sizeof(MatchIndex) + sizeof(Box<float>));
  static constexpr int kBytesPerLevel = kPartialSums * sizeof(Parts<float>) + 10 * Arena::kAlignment;

  Matching matching;
  Levels logits;
  LossOptions options;
  int64_t first_cell[kMaxLevels + 1] = {};  // cells are numbered by level, image, anchor, y, x

  // The workspace, which the forward pass fills and the backward pass only reads.
  int32_t* heads;               // per cell, a link to its matches, last first
  float* objectness_gradients;  // per cell
  MatchScore* scores;           // per slot
  Parts<float>* partial_sums;
  Parts<float>* weights;  // per level, the derivative of the loss with respect to each sum

  Loss(const std::vector<Tensor>& predictions, const Tensor& targets, const Tensor& anchors,
       const LossOptions& options, const Tensor& workspace)
      : matching(
            targets, anchors, grid_sizes(predictions),
            {static_cast<int>(predictions[0].shape[0]),
             static_cast<int>(predictions[0].shape[4] - kFirstClass), options.anchor_t, options.classic}),
        logits(predictions),
        options(options) {
    const int levels = matching.levels;
    for (int level = 0; level < levels; ++level) {
      first_cell[level + 1] = first_cell[level] + logits.at[level].elements() / logits.at[level].shape[4];
    }
    Arena arena(workspace);
    arena.carve(heads, first_cell[levels]);
    arena.carve(objectness_gradients, first_cell[levels]);
    arena.carve(scores, levels * matching.capacity);
    arena.carve(partial_sums, levels * kPartialSums);
    arena.carve(weights, levels);
    arena.carve(matching.indices, levels * matching.capacity);
    arena.carve(matching.boxes, levels * matching.capacity);
    arena.carve(matching.counts, levels);
  }

  YK_INLINE int64_t cells(int level) const { return first_cell[level + 1] - first_cell[level]; }

  // With a single class there is no class loss.
  YK_INLINE int scored_classes() const { return matching.rule.classes > 1 ? matching.rule.classes : 0; }

  YK_INLINE int64_t cell_of(int level, const MatchIndex& index) const {
    const int64_t* shape = logits.at[level].shape;
    return first_cell[level] + ((index.image * shape[1] + index.anchor) * shape[2] + index.y) * shape[3] +
           index.x;
  }

  YK_INLINE bool is_head(int level, int slot) const {
    return heads[cell_of(level, matching.indices[slot])] == slot + 1;
  }

  // The IoU of a match, and the gradient of 1 - IoU with respect to its logits.
  template <class T>
  YK_INLINE Iou<T> box_term(const Box<T>& box_logits, const T (&anchor)[2], const Box<T>& target) const {
    const Decoded<T> decoded = decode_box(box_logits, anchor, options.classic);
    Iou<T> iou = iou_of(decoded.box, target, options.iou, BoxFormat::xywh);
    for (int i = 0; i < 4; ++i) {
      iou.gradient.at[i] = nan_if_nan(box_logits.at[i]) - iou.gradient.at[i] * decoded.slope.at[i];
    }
    return iou;
  }

  template <class T>
  YK_INLINE Bce<T> class_term(T logit, T class_id, int slot) const {
    const float negative = options.label_smoothing / 2,
                label = wrapped(matching.indices[slot].label, matching.rule.classes);
    const T target = class_id == label ? splat<T>(1 - negative) : splat<T>(negative);
    return bce_of(logit, target, options.cls_pw, options.fl_gamma);
  }

  template <class T>
  YK_INLINE Bce<T> objectness_term(T logit, T target) const {
    return bce_of(logit, target, options.obj_pw, options.fl_gamma);
  }

  // Sorts the cell's list, which arrives in order or nearly so, and returns its objectness target.
  YK_INLINE float settle_cell(int64_t cell) const {
    if (heads[cell] == 0) return 0;
    float highest = scores[heads[cell] - 1].iou;
    for (int32_t tail = heads[cell], link; (link = scores[tail - 1].next) != 0;) {
      highest = maximum(highest, scores[link - 1].iou);
      if (link < tail) {
        tail = link;
        continue;
      }
      scores[tail - 1].next = scores[link - 1].next;
      int32_t* place = &heads[cell];
      while (*place > link) place = &scores[*place - 1].next;
      scores[link - 1].next = *place;
      *place = link;
    }
    const float iou = options.sort_obj_iou ? highest : scores[heads[cell] - 1].iou;
    return (1 - options.gr) + options.gr * maximum(0.0f, iou);
  }

  YK_INLINE Parts<float> scaled_weights(int level, float grad_loss) const {
    const Parts<float> weight = weights[level];
    return {grad_loss * weight.box, grad_loss * weight.objectness, grad_loss * weight.classes};
  }

  // Gradients of the list that starts at `slot`, before their weights.
  YK_INLINE float box_gradient(int slot, int channel) const {
    float sum = 0;
    for (; slot >= 0; slot = scores[slot].next - 1) sum += scores[slot].gradient.at[channel];
    return sum;
  }

  template <class T>
  YK_INLINE T class_gradient(T logit, T class_id, int slot) const {
    T sum{};
    for (; slot >= 0; slot = scores[slot].next - 1) sum += class_term(logit, class_id, slot).gradient;
    return sum;
  }

  YK_INLINE void finish(const Parts<double>* sums, float* balance, float* loss, float* parts) const {
    const double images = matching.rule.images;
    Parts<double> total = {};
    for (int level = 0; level < matching.levels; ++level) {
      const double per_match = 1.0 / maximum(1, matching.counts[level]);
      const Parts<double> weight = {options.box * per_match,
                                    static_cast<double>(options.obj) * balance[level] / cells(level),
                                    options.cls * per_match / matching.rule.classes};
      total.box += weight.box * sums[level].box;
      total.objectness += weight.objectness * sums[level].objectness;
      total.classes += weight.classes * sums[level].classes;
      weights[level] = {static_cast<float>(weight.box * images),
                        static_cast<float>(weight.objectness * images),
                        static_cast<float>(weight.classes * images)};
    }
    *loss = (total.box + total.objectness + total.classes) * images;
    parts[0] = total.box;
    parts[1] = total.objectness;
    parts[2] = total.classes;
    if (options.autobalance_level >= 0) rebalance(sums, balance);
  }

 private:
  // A step that overflowed is skipped by GradScaler, so it must not reach the balance either.
  YK_INLINE void rebalance(const Parts<double>* sums, float* balance) const {
    auto updated = [&](int level) {
      return 0.9999 * balance[level] + 0.0001 * cells(level) / sums[level].objectness;
    };
    for (int level = 0; level < matching.levels; ++level) {
      if (nan_unless_finite(sums[level].objectness + updated(level)) != 0) return;
    }
    const double unit = updated(options.autobalance_level);
    for (int level = 0; level < matching.levels; ++level) balance[level] = updated(level) / unit;
  }

  static GridSizes grid_sizes(const std::vector<Tensor>& predictions) {
    GridSizes sizes;
    for (const Tensor& level : predictions) {
      sizes.push_back({static_cast<int>(level.shape[2]), static_cast<int>(level.shape[3])});
    }
    return sizes;
  }
};

}  // namespace yk
