// Software prefetching that is spread thinly over a GEMM, since asking for many lines at once would stall it.
#pragma once

#include "cpu/vector.h"

namespace yk::YK_ISA {

// Each `advance` asks for two cache lines that the next piece of work will need: one of its weights, which
// are contiguous, and one from a list of the lines of its feature maps.
class Prefetcher {
 public:
  // The list is spread over `steps` advances, and no more may follow. Even an empty one holds an address.
  Prefetcher(const uintptr_t* lines, int64_t count, int64_t steps)
      : lines_(lines), rate_((count << 32) / steps), weights_(*lines) {}

  // For work that has nothing to prefetch. Each thread asks for a line of its own, since it asks to write.
  static Prefetcher idle() {
    thread_local const uintptr_t line = reinterpret_cast<uintptr_t>(&line);
    return {&line, 0, 1};
  }

  // Spreads these weights over the next `steps` advances.
  void fetch_weights(const float* first, int64_t floats, int64_t steps) {
    weights_ = reinterpret_cast<uintptr_t>(first);
    weight_step_ = ceil_div(floats * sizeof(float), steps);
  }

  YK_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(weights_), 0, 2);
    prefetch_to_write(reinterpret_cast<const void*>(lines_[position_ >> 32]));
    weights_ += weight_step_;
    position_ += rate_;
  }

 private:
  const uintptr_t* lines_;
  uint64_t position_ = 0, rate_;  // in 2^-32 of a line
  uintptr_t weights_, weight_step_ = 0;
};

}  // namespace yk::YK_ISA
