// Reads the logits of an anchor-free head into registers.
#pragma once

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "kernels.h"

namespace yk::YK_ISA {

// Reads a matrix into registers, whichever of its axes is contiguous: to[row * to_step] gets
// from[row * row_step + lane * lane_step] in each of its first `lanes` lanes.
template <class Element>
void read_rows(const Element* from, int64_t row_step, int64_t lane_step, int rows, int lanes, Vector* to,
               int64_t to_step) {
  if (row_step == 1 && lane_step != 1) {
    for_each_vector(0, rows, [&](int64_t row, int count) YK_LAMBDA {
      read_transposed(from + row, lane_step, lanes, count, to + row * to_step, to_step);
    });
    return;
  }
  for (int row = 0; row < rows; ++row)
    to[row * to_step] = load_strided(from + row * row_step, lane_step, lanes);
}

constexpr int kCellsAhead = 32;

// Asks for one of `parts` shares of the logits of a register's worth of cells. A planar map has more channels
// than the processor's own prefetcher follows, and the shares spread the requests among the arithmetic.
template <class Element>
YK_INLINE void prefetch_cells(const Element* first, const int64_t* stride, int channels, int part,
                              int parts) {
  const int64_t step = stride[2] == 1 ? stride[1] : kLanes;
  for (int i = part; i < channels; i += parts) prefetch(first + i * step);
}

// Calls body(first) with a pointer to the run's first logit, in the map's own element type.
template <class Body>
void with_run(const LevelMaps& maps, const CellRun& run, Body body) {
  const Tensor& map = maps.at[run.level];
  with_element_type(map.dtype, [&](auto element) {
    body(map.as<decltype(element)>() + maps.offset(run.level, run.image, 0, run.first));
  });
}

}  // namespace yk::YK_ISA
