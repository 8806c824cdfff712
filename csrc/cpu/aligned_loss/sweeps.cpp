// The dense passes of math/aligned_loss.h whose results pick no branch: the class loss and the gradients.
// The forward pass reads the scores once. The backward pass reads them again, and writes each gradient once.
#include "cpu/aligned_loss/sweeps.h"

namespace yk::YK_ISA {
namespace {

YK_INLINE Vector class_weights(const AlignedLoss& loss, int64_t first, int count) {
  const Tensor& weights = loss.options.class_weights;
  return weights ? load(weights.as<float>() + first, count) : splat<Vector>(1.0f);
}

template <class Element>
YK_INLINE Vector background_terms(const Element* logits, int64_t step, int count) {
  return first_lanes(AlignedLoss::class_term(load_strided(logits, step, count), Vector{}).loss, count);
}

// Both sum in two stages, which keeps float32's error small.
template <class Element>
Vector sum_by_class(const AlignedLoss& loss, const Element* logits, const int64_t* stride, int cells) {
  Vector total{};
  for (int label = 0; label < loss.classes; ++label, logits += stride[1]) {
    Vector sum{};
    for_each_vector(0, cells, [&](int64_t cell, int count) YK_LAMBDA {
      prefetch(logits + cell + 2 * stride[1]);
      sum += background_terms(logits + cell, 1, count);
    });
    total += loss.class_weight(label) * sum;
  }
  return total;
}

template <class Element>
Vector sum_by_cell(const AlignedLoss& loss, const Element* logits, const int64_t* stride, int cells) {
  Vector total{};
  for (int cell = 0; cell < cells; ++cell, logits += stride[2]) {
    Vector sum{};
    for_each_vector(0, loss.classes, [&](int64_t label, int count) YK_LAMBDA {
      prefetch(logits + label + kLanes * stride[2]);
      sum +=
          class_weights(loss, label, count) * background_terms(logits + label * stride[1], stride[1], count);
    });
    total += sum;
  }
  return total;
}

// Reads `channels` logits of each of some cells, and gives each cell `pitch` registers of `rows`.
template <class Element>
YK_INLINE void read_cells(const Element* from, const int64_t* stride, int cells, int channels, Vector* rows,
                          int64_t pitch) {
  for_each_vector(0, channels, [&](int64_t channel, int count) YK_LAMBDA {
    read_rows(from + channel * stride[1], stride[2], stride[1], cells, count, rows + channel / kLanes, pitch);
  });
}

// Lanes hold classes, so that the gradient is written in the order of its memory.
template <class Element>
void write_scores(const AlignedLoss& loss, const CellRun& run, const Element* logits, Element* out,
                  const Writer writer, float factor, Vector* rows) {
  const int64_t *const stride = loss.scores.at[run.level].stride, classes = loss.classes;
  const int64_t pitch = ceil_div(classes, kLanes);
  const Ints lanes = __builtin_convertvector(lane_numbers(), Ints);
  for_each_vector(0, run.count, [&](int64_t first, int cells) {
    read_cells(logits + first * stride[2], stride, cells, classes, rows, pitch);
    for (int cell = 0; cell < cells; ++cell, out += classes) {
      prefetch_cells(logits + (first + kCellsAhead) * stride[2], stride, classes, cell, kLanes);
      const int slot = loss.first_slot(run) + first + cell, own = loss.label_of(slot);
      const Vector weight = splat<Vector>(loss.weights[slot]);
      for_each_vector(0, classes, [&](int64_t label, int count) YK_LAMBDA {
        const Vector target = lanes == own - static_cast<int>(label) ? weight : Vector{};
        const Vector slope = AlignedLoss::class_term(rows[cell * pitch + label / kLanes], target).gradient;
        writer.store(out + label, factor * class_weights(loss, label, count) * slope, count);
      });
    }
  });
}

// Lanes hold bins. The logits of a register's worth of cells are read only if one of them is foreground.
template <class Element>
void write_boxes(const AlignedLoss& loss, const CellRun& run, const Element* logits, Element* out,
                 const Writer writer, const AlignedSums<float>& factors, Vector* rows) {
  const int64_t *const stride = loss.boxes.at[run.level].stride, bins = loss.bins;
  const int64_t pitch = ceil_div(bins, kLanes);
  for_each_vector(0, run.count, [&](int64_t first, int cells) {
    const int first_slot = loss.first_slot(run) + first;
    const unsigned foreground = lane_bits(load(loss.weights + first_slot, cells) != 0.0f);
    for (int side = 0; foreground && bins > 1 && side < 4; ++side) {
      read_cells(logits + side * bins * stride[1] + first * stride[2], stride, cells, bins,
                 rows + side * pitch, 4 * pitch);
    }
    for (int cell = 0; cell < cells; ++cell) {
      if (!(foreground >> cell & 1)) {
        for_each_vector(0, 4 * bins,
                        [&](int64_t i, int count) YK_LAMBDA { writer.store(out + i, Vector{}, count); });
        out += 4 * bins;
        continue;
      }
      const AnchorPlace place = loss.place_of(loss.first_anchor(run) + first + cell);
      for (int side = 0; side < 4; ++side, out += bins) {
        const SideGradient gradient = loss.side_gradient(first_slot + cell, place, side, factors);
        if (bins == 1) {
          write(out, gradient.of_only_bin());
          continue;
        }
        for_each_vector(0, bins, [&](int64_t bin, int count) YK_LAMBDA {
          const Vector logit = rows[(4 * cell + side) * pitch + bin / kLanes];
          writer.store(out + bin, gradient.of_bin(logit, lane_numbers() + static_cast<float>(bin)), count);
        });
      }
    }
  });
}

// Calls body(run, logits, gradient, writer, rows) for each run. The gradient is written in pieces of `piece`
// channels, and `rows` has room for every piece of a register's worth of cells.
template <class Body>
void write_gradient(const AlignedLoss& loss, const LevelMaps& logits, const LevelMaps& gradients, int piece,
                    Body body) {
  const int64_t channels = logits.at[0].shape[1];
  std::vector<Writer> writers;
  for (int level = 0; level < loss.levels; ++level) {
    Tensor span = gradients.at[level];  // up to the end of the last image's part, with other levels' between
    span.shape[2] += (span.shape[0] - 1) * (span.stride[0] / channels), span.shape[0] = 1;
    writers.emplace_back(span, piece);
  }
  parallel_ranges(loss.runs(), threads_for(loss.slots() * channels), [&](int, int64_t begin, int64_t end) {
    std::vector<Vector> rows(kLanes * channels / piece * ceil_div(piece, kLanes));
    for (int number = begin; number < end; ++number) {
      const CellRun run = loss.run(number);
      with_run(logits, run, [&](auto* from) {
        auto* const to = static_cast<decltype(from)>(gradients.at[run.level].data);
        body(run, from, to + gradients.offset(run.level, run.image, 0, run.first), writers[run.level],
             rows.data());
      });
    }
    for (const Writer& writer : writers) writer.finish();
  });
}

}  // namespace

float background_loss(const AlignedLoss& loss, const CellRun& run) {
  const int64_t* const stride = loss.scores.at[run.level].stride;
  Vector total;
  with_run(loss.scores, run, [&](const auto* logits) {
    total = stride[2] == 1 ? sum_by_class(loss, logits, stride, run.count)
                           : sum_by_cell(loss, logits, stride, run.count);
  });
  return sum_of(total);
}

void aligned_loss_backward(const AlignedLoss& loss, const Tensor& grad_loss,
                           const AlignedGradients& gradients, Stream) {
  const AlignedSums<float> factors = loss.sum_gradients(grad_loss);
  write_gradient(loss, loss.scores, gradients.scores, loss.classes,
                 [&](const CellRun& run, auto* from, auto* to, const Writer& writer, Vector* rows) {
                   write_scores(loss, run, from, to, writer, factors.classes, rows);
                 });
  write_gradient(loss, loss.boxes, gradients.boxes, loss.bins,
                 [&](const CellRun& run, auto* from, auto* to, const Writer& writer, Vector* rows) {
                   write_boxes(loss, run, from, to, writer, factors, rows);
                 });
}

}  // namespace yk::YK_ISA
