// First writes to large outputs.
#pragma once

#include "tensor.h"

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

}  // namespace yk::YK_ISA
