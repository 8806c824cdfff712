// How a forward pass is cut into tasks, and the threads' scratch memory. No sum is split between threads.
#pragma once

#include <cmath>
#include <memory>
#include <new>

#include "cpu/gemm/micro_kernel.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace yk::YK_ISA {

// Aligned memory for each thread of a team, valid until the calling thread next asks for some. It holds a
// block and never a whole map, so it is kept between calls: faulting in fresh pages would cost more than a
// small layer. Each thread's piece also keeps its address, since taking cache lines from another core is
// slow.
class Scratch {
 public:
  static const Scratch& of(int threads, int64_t floats) {
    thread_local Scratch scratch;
    if (threads > scratch.threads_ || floats > scratch.step_)
      scratch = Scratch(std::max(threads, scratch.threads_), std::max(floats, scratch.step_));
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(scratch[0], scratch.threads_ * scratch.step_ * sizeof(float));
    for (int thread = 0; thread < threads; ++thread)
      ASAN_UNPOISON_MEMORY_REGION(scratch[thread], floats * sizeof(float));
#endif
    return scratch;
  }

  float* operator[](int thread) const { return memory_.get() + thread * step_; }

 private:
  static constexpr std::align_val_t kHugePage{2 << 20};
  static constexpr int64_t kGrowth = 1 << 19;

  struct Release {
    void operator()(float* memory) const { operator delete(memory, kHugePage); }
  };

  Scratch() = default;
  Scratch(int threads, int64_t floats)
      : threads_(threads),
        step_(ceil_div(floats, kGrowth) * kGrowth),
        memory_(static_cast<float*>(operator new(threads * step_ * sizeof(float), kHugePage))) {
    prefer_huge_pages(Tensor{memory_.get(), Dtype::float32, 1, {threads * step_}, {1}});
  }

  int threads_ = 0;
  int64_t step_ = 0;
  std::unique_ptr<float, Release> memory_;
};

// Cuts rows into blocks of at most `largest`. All but the last are multiples of the micro-kernel's rows, and
// any block past the last is empty.
class Blocks {
 public:
  Blocks(int64_t rows, int64_t largest)
      : rows_(rows),
        group_(std::min<int64_t>(kPanelRows, largest)),
        split_(EvenSplit::at_most(ceil_div(rows, group_), largest / group_)) {}

  int64_t count() const { return split_.parts; }
  int64_t begin(int64_t block) const { return std::min(rows_, split_.begin(block) * group_); }
  int64_t size(int64_t block) const { return begin(block + 1) - begin(block); }

 private:
  int64_t rows_, group_;
  EvenSplit split_;
};

// A block of rows, and the panels to multiply it by.
struct Task {
  int64_t first_row, rows, next_rows, first_panel, last_panel;
  float* scratch;
  bool is_first;  // otherwise this thread's last task was the block before, and `scratch` is as that left it
};

struct Work {
  int64_t rows, panels;
  int64_t depth;        // multiplications per row and output channel
  int64_t block_rows;   // at most
  int64_t scratch;      // floats per thread
  double reading_cost;  // of a row, in panels
};

// Calls body(task) for every block. Threads split the rows, and also the panels where rows are few: each then
// reads fewer weights, but several read the same rows. A thread that is done takes over blocks of others.
template <class Body>
void for_each_task(const Work& work, Body body) {
  constexpr double kFetchCost = 15;  // of a panel, in rows. Fetching overlaps the arithmetic
  constexpr int64_t kMultiplicationsPerElement = 16;
  const int threads =
      threads_for(work.rows * work.panels * kPanelColumns * kLanes * work.depth / kMultiplicationsPerElement);
  EvenSplit rows{}, panels{};
  double least = INFINITY;
  for (int parts = 1; parts <= std::min<int64_t>(threads, work.panels); ++parts) {
    const int64_t row_parts = std::min<int64_t>(threads / parts, work.rows);
    const double height = ceil_div(work.rows, row_parts), width = ceil_div(work.panels, parts);
    if (const double cost = std::max(height, kFetchCost) * width + height * work.reading_cost; cost < least) {
      least = cost;
      rows = {work.rows, row_parts};
      panels = {work.panels, parts};
    }
  }
  const int workers = rows.parts * panels.parts;
  const int64_t most_blocks = Blocks(ceil_div(rows.total, rows.parts), work.block_rows).count();
  const Scratch& scratch = Scratch::of(workers, work.scratch);
  parallel_claims(workers * most_blocks, workers, [&](const Claim& claim) {
    const int64_t worker = claim.task / most_blocks, block = claim.task % most_blocks;
    const int64_t row_part = worker / panels.parts, panel_part = worker % panels.parts;
    const Blocks blocks(rows.size(row_part), work.block_rows);
    if (block >= blocks.count()) return;
    body(Task{rows.begin(row_part) + blocks.begin(block), blocks.size(block), blocks.size(block + 1),
              panels.begin(panel_part), panels.begin(panel_part + 1), scratch[claim.thread],
              block == 0 || !claim.follows_on()});
  });
}

}  // namespace yk::YK_ISA
