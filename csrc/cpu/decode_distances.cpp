// A task owns a run of one level's cells. Lanes hold cells, as the output does, so logits that are stored
// by cell are transposed in registers.
#include "cpu/anchor_free.h"

namespace yk::YK_ISA {
namespace {

constexpr int kRunCells = 256;

template <class Element, class Output>
void write_boxes(const DistanceDecoding& head, const CellRun& run, const Element* logits, Output* out) {
  const int64_t* const stride = head.boxes.at[run.level].stride;
  const int width = head.widths[run.level];
  Vector values[4 * kMostBins];
  for_each_vector(0, run.count, [&](int64_t first, int count) {
    read_rows(logits + first * stride[2], stride[1], stride[2], 4 * head.bins, count, values, 1);
    const int cell = run.first + first;
    const auto [x, y] = cell_places(cell, width);
    const Box<Vector> box = head.box(run.level, x, y, [&](int channel) YK_LAMBDA { return values[channel]; });
    for (int i = 0; i < 4; ++i)
      store(out + head.decoded_offset(run.level, run.image, i, cell), box.at[i], count);
  });
}

// A few classes at a time, so that few rows of the output are being written at once.
template <class Element, class Output>
void write_scores(const DistanceDecoding& head, const CellRun& run, const Element* logits, Output* out) {
  const int64_t* const stride = head.scores.at[run.level].stride;
  Vector values[kLanes];
  for_each_vector(0, head.classes, [&](int64_t label, int labels) {
    for_each_vector(0, run.count, [&](int64_t first, int count) {
      read_rows(logits + label * stride[1] + first * stride[2], stride[1], stride[2], labels, count, values,
                1);
      for (int i = 0; i < labels; ++i) {
        const int64_t to = head.decoded_offset(run.level, run.image, 4 + label + i, run.first + first);
        store(out + to, sigmoid(values[i]), count);
      }
    });
  });
}

}  // namespace

void decode_distances(const DistanceDecoding& head, Stream) {
  prefer_huge_pages(head.decoded);
  for (int level = 0; level < head.levels; ++level) {
    const int cells = head.cells(level), runs = ceil_div(cells, kRunCells);
    const int threads = threads_for(head.boxes.at[level].elements() + head.scores.at[level].elements());
    parallel_for(head.images * runs, threads, [&](int64_t number) {
      const int first = number % runs * kRunCells;
      const CellRun run = {static_cast<int>(number / runs), level, first, std::min(kRunCells, cells - first)};
      with_element_type(head.decoded.dtype, [&](auto element) {
        auto* const out = head.decoded.as<decltype(element)>();
        with_run(head.boxes, run, [&](auto* logits) { write_boxes(head, run, logits, out); });
        with_run(head.scores, run, [&](auto* logits) { write_scores(head, run, logits, out); });
      });
    });
  }
}

}  // namespace yk::YK_ISA
