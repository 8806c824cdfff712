// The passes of math/loss.h, on logits in memory, where the time goes: one cache line read per cell, and the
// gradient written.
#include "cpu/loss/steps.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// Matches are scattered over the logits, so each asks early for the channels of one further on.
template <class Element>
YK_INLINE void prefetch_match(const Loss& loss, int level, const Tensor& tensor, int slot) {
  constexpr int kDistance = 8, kLine = 64 / sizeof(Element);
  if (slot + kDistance >= loss.matching.slot(level, loss.matching.counts[level]) || tensor.stride[4] != 1)
    return;
  const MatchIndex& index = loss.matching.indices[slot + kDistance];
  prefetch(loss.heads + loss.cell_of(level, index));
  const Element* cell = tensor.as<Element>() + offset_of(tensor, index);
  for (int64_t c = 0; c < std::min<int64_t>(tensor.shape[4] + kLine - 1, 8 * kLine); c += kLine)
    prefetch(cell + c);
}

// The objectness loss of one anchor's grid in one image. The logits are first gathered where their
// gradients will go, in a loop with nothing else in it, so that many cache misses are in flight at once.
template <class Element>
double score_grid(const Loss& loss, int level, int image, int anchor) {
  const Tensor& logits = loss.logits.at[level];
  const MatchIndex corner = {image, anchor, 0, 0, 0};
  const Element* grid = logits.as<Element>() + offset_of(logits, corner) + kObjectness * logits.stride[4];
  const int64_t height = logits.shape[2], width = logits.shape[3], first = loss.cell_of(level, corner);
  const int64_t row_step = logits.stride[2], step = logits.stride[3];
  constexpr int64_t kCellsAhead = 192;
  float* const values = loss.objectness_gradients;
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      const Element* logit = grid + y * row_step + x * step;
      prefetch(logit + kCellsAhead * step);
      values[first + y * width + x] = read(logit);
    }
  }
  return score_cells(loss, first, first + height * width);
}

// Adds up what body(task, sums) gives for each task, in an order that the threads cannot change.
template <class Body>
void accumulate(int64_t tasks, int64_t elements, Parts<double>& total, Body body) {
  std::vector<Parts<double>> sums(tasks);
  parallel_for(tasks, threads_for(elements), [&](int64_t task) { body(task, sums[task]); });
  for (const Parts<double>& sum : sums) total += sum;
}

template <class Element>
Parts<double> score_level(const Loss& loss, int level) {
  const Matching& matching = loss.matching;
  const int matches = matching.counts[level], first_slot = matching.slot(level, 0);
  const Tensor& logits = loss.logits.at[level];
  Parts<double> total = {};
  accumulate(ceil_div(matches, kLanes), matches * (loss.scored_classes() + int64_t{32}), total,
             [&](int64_t task, Parts<double>& sums) {
               const int first = task * kLanes;
               sums = score_matches(
                   loss, level, std::min(kLanes, matches - first), logits.stride[4], [&](int lane) YK_LAMBDA {
                     const int slot = first_slot + first + lane;
                     prefetch_match<Element>(loss, level, logits, slot);
                     return std::pair(slot, logits.as<Element>() + offset_of(logits, matching.indices[slot]));
                   });
             });
  link_matches(loss, level);
  accumulate(int64_t{matching.rule.images} * matching.anchors, 4 * loss.cells(level), total,
             [&](int64_t grid, Parts<double>& sums) {
               sums.objectness =
                   score_grid<Element>(loss, level, grid / matching.anchors, grid % matching.anchors);
             });
  return total;
}

// The span of as many of a dense tensor's innermost axes as outweigh the work per slab and fit a cache.
int64_t slab_size(const Tensor& dense) {
  constexpr int64_t kEnough = 4096, kMost = 1 << 18;
  int64_t slab = 1;
  for (int round = 0; round < dense.rank; ++round) {
    for (int axis = 0; axis < dense.rank && slab < kEnough; ++axis) {
      if (dense.stride[axis] == slab && (slab == 1 || slab * dense.shape[axis] <= kMost))
        slab *= dense.shape[axis];
    }
  }
  return slab;
}

// Writes the gradient as if nothing had matched, in contiguous slabs that span the innermost axes in memory,
// whichever those are. Every slab with objectness has it in the same places, so a thread keeps one zeroed
// slab in its cache, updates those places, and copies it out.
template <class Element>
void write_objectness(const Loss& loss, int level, const Tensor& gradient, float weight) {
  const int64_t *shape = gradient.shape, *stride = gradient.stride, slab = slab_size(gradient);
  const int64_t slabs = gradient.elements() / slab;
  const int threads = std::min<int64_t>(slabs, threads_for(gradient.elements()));
  const std::vector<Element> zeros(slab);
  std::vector<Element> drafts(threads * slab);
  const Writer writer(gradient, kLanes);

  parallel_ranges(slabs, threads, [&](int thread, int64_t first, int64_t last) {
    Element* const draft = drafts.data() + thread * slab;
    for (int64_t start = first * slab; start < last * slab; start += slab) {
      int begin[5], end[5];
      for (int axis = 0; axis < 5; ++axis) {
        const bool is_inner = shape[axis] == 1 || stride[axis] < slab;
        begin[axis] = is_inner ? 0 : start / stride[axis] % shape[axis];
        end[axis] = is_inner ? shape[axis] : begin[axis] + 1;
      }
      const bool has_objectness = begin[4] <= kObjectness && kObjectness < end[4];
      for (int image = begin[0]; has_objectness && image < end[0]; ++image) {
        for (int anchor = begin[1]; anchor < end[1]; ++anchor) {
          for (int y = begin[2]; y < end[2]; ++y) {
            const MatchIndex corner = {image, anchor, y, begin[3], 0};
            const float* from = loss.objectness_gradients + loss.cell_of(level, corner);
            Element* to = draft + (offset_of(gradient, corner) + kObjectness * stride[4] - start);
            for_each_vector(0, end[3] - begin[3], [&](int64_t x, int count) YK_LAMBDA {
              store_strided(to + x * stride[3], stride[3], weight * load(from + x, count), count);
            });
          }
        }
      }
      writer.copy(gradient.as<Element>() + start, has_objectness ? draft : zeros.data(),
                  slab * sizeof(Element));
    }
    writer.finish();
  });
}

template <class Element>
void write_matches(const Loss& loss, int level, const Tensor& gradient, Parts<float> weight) {
  const Tensor& logits = loss.logits.at[level];
  const int64_t matches = loss.matching.counts[level], step = logits.stride[4], out_step = gradient.stride[4];
  parallel_for(matches, threads_for(matches * loss.scored_classes()), [&](int64_t match) {
    const int slot = loss.matching.slot(level, match);
    prefetch_match<Element>(loss, level, logits, slot);
    prefetch_match<Element>(loss, level, gradient, slot);
    if (!loss.is_head(level, slot)) return;
    const Element* from = logits.as<Element>() + offset_of(logits, loss.matching.indices[slot]);
    Element* to = gradient.as<Element>() + offset_of(gradient, loss.matching.indices[slot]);
    write_cell_gradient(loss, slot, weight, from, step, to, out_step);
  });
}

}  // namespace

void loss_forward(const Loss& loss, const Tensor& balance, const Tensor& total, const Tensor& parts,
                  Stream stream) {
  build_targets(loss.matching, false, stream);
  Parts<double> sums[kMaxLevels];
  for (int level = 0; level < loss.matching.levels; ++level) {
    with_element_type(loss.logits.at[level].dtype,
                      [&](auto element) { sums[level] = score_level<decltype(element)>(loss, level); });
  }
  finish_loss(loss, sums, balance, total, parts);
}

void loss_backward(const Loss& loss, const Tensor& grad_loss, const Levels& gradients, Stream) {
  for (int level = 0; level < loss.matching.levels; ++level) {
    const Tensor& gradient = gradients.at[level];
    const Parts<float> weight = loss.scaled_weights(level, *grad_loss.as<float>());
    with_element_type(gradient.dtype, [&](auto element) {
      write_objectness<decltype(element)>(loss, level, gradient, weight.objectness);
      write_matches<decltype(element)>(loss, level, gradient, weight);
    });
  }
}

}  // namespace yk::YK_ISA
