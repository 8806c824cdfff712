// Large tensors and the memory system.
#pragma once

#include "cpu/vector.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace yk::YK_ISA {

// A large tensor fresh from malloc has no pages yet, and faulting them in 4 KiB at a time costs several
// times the kernel. Asks for huge pages over the dense tensor, as NumPy does for its arrays.
inline void prefer_huge_pages(const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!fresh || fresh.bytes() < static_cast<int64_t>(2 * kHugePage)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(fresh.data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + fresh.bytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Rounds up to an odd number of cache lines. Rows that lie so far apart spread over all of the cache's sets.
inline int64_t odd_lines(int64_t floats) { return ceil_div(floats, 16) * 16 | 16; }

// Asks for a cache line early. The address need not be valid.
YK_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

// Fills an output. One too large to be in the cache when it is next read is streamed to memory, which
// saves reading each line before overwriting it.
class Writer {
 public:
  // The output is written in runs of `run` contiguous elements, each from a multiple of `run`.
  Writer(const Tensor& out, int64_t run, bool is_fresh = true) {
    constexpr int64_t kStreamedBytes = 4 << 20;
    if (!out || !is_fresh) return;
    prefer_huge_pages(out);
    streams_ = out.bytes() >= kStreamedBytes && run % kLanes == 0 &&
               reinterpret_cast<uintptr_t>(out.data) % sizeof(Vector) == 0;
  }

  template <class Element>
  YK_INLINE void store(Element* to, Vector values, int count) const {
    streams_&& count == kLanes ? stream(to, values) : YK_ISA::store(to, values, count);
  }

  void copy(void* to, const void* from, int64_t bytes) const {
    constexpr int64_t kLine = 64;
    char* const target = static_cast<char*>(to);
    const char* const source = static_cast<const char*>(from);
    const int64_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
    const int64_t begin = streams_ ? std::min(head, bytes) : bytes,
                  end = begin + (bytes - begin) / kLine * kLine;
    memcpy(target, source, begin);
    for (int64_t i = begin; i < end; i += sizeof(Vector)) {
      stream(reinterpret_cast<float*>(target + i), load_lanes<Vector>(source + i, kLanes));
    }
    memcpy(target + end, source + end, bytes - end);
  }

  // Each thread calls this after its stores.
  YK_INLINE void finish() const {
    if (streams_) finish_streaming();
  }

 private:
  bool streams_ = false;
};

}  // namespace yk::YK_ISA
