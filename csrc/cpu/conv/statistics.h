// BatchNorm's statistics of a convolution's output, taken from each block while it is in the cache.
#pragma once

#include <functional>

#include "cpu/channel_sweep.h"
#include "cpu/conv/tiling.h"

namespace yk::YK_ISA {

// The output is cut into blocks by its size alone, and consecutive blocks form a *part* with sums of its own,
// so the number of threads changes no sum. A part sums the differences from the mean of its first block, so
// that the variance does not cancel.
class BatchStats {
 public:
  explicit BatchStats(const Tensor& out);

  // As `for_each_task`. It takes no statistics of a map with few blocks, which stays in the cache anyway.
  void run(const Tiling&, const Work&, const std::function<void(const Task&)>& body);

  bool is_taken() const { return !counts_.empty(); }

  // Writes the statistics of the output group whose channels start at `first`.
  void record(int64_t first, const OutputGroup& group) const;

 private:
  static constexpr int64_t kParts = 64;

  void add(int64_t part, const Tiling&, const Task&, Vector* sums);
  int64_t sum(const Tiling&, const Task&, const Vector* pivots, Vector* sums) const;

  const Tensor& out_;
  const MapLayout<int64_t> map_;
  const int64_t columns_;
  std::vector<int64_t> counts_;
  std::vector<Vector> pivots_;
  std::vector<Totals> totals_;
};

inline void for_each_block(const Output& output, const Tiling& tiling, const Work& work,
                           const std::function<void(const Task&)>& body) {
  output.stats ? output.stats->run(tiling, work, body) : for_each_task(work, std::cref(body));
}

}  // namespace yk::YK_ISA
