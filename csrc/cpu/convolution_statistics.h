// BatchNorm's statistics of a convolution's output, taken from each block while it is in the cache.
#pragma once

#include <functional>

#include "cpu/channel_sweep.h"
#include "cpu/convolution_blocks.h"

namespace yk::YK_ISA {

// Blocks are cut by size alone, and consecutive ones form a *part*, so threads change no sum. A part sums
// about the mean of its first block, so that the variance does not cancel.
class Measurement {
 public:
  explicit Measurement(const Tensor& out);

  // As `for_each_task`. It measures only if there are enough blocks: a smaller map stays in the cache anyway.
  void run(const Tiling&, const Work&, const std::function<void(const Task&)>& body);

  bool is_taken() const { return !counts_.empty(); }

  // For the share whose channels start at `first`.
  void record(int64_t first, const Statistics& share) const;

 private:
  static constexpr int64_t kParts = 64;

  void add(int64_t part, const Tiling&, const Task&, Vector* sums);
  int64_t sum(const Tiling&, const Task&, const Vector* pivots, Vector* sums) const;

  const Tensor& out_;
  const FeatureMap<float> map_;
  const int64_t columns_;
  std::vector<int64_t> counts_;
  std::vector<Vector> pivots_;
  std::vector<Totals> totals_;
};

inline void for_each_block(const Output& output, const Tiling& tiling, const Work& work,
                           const std::function<void(const Task&)>& body) {
  output.measurement ? output.measurement->run(tiling, work, body) : for_each_task(work, std::cref(body));
}

}  // namespace yk::YK_ISA
