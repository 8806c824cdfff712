// A score and an index as one integer, for ranking.
#pragma once

#include "math/elementary.h"

namespace yk {

// The score's bits, then the complement of the index. A score's sign bit is never set, so the larger key is
// the better score, with NaN best, or between equal scores the lower index. Zero stands for no key.
using Key = unsigned long long;  // as CUDA's atomics spell it

YK_INLINE Key key_of(float score, uint32_t index) { return Key{bit_cast<uint32_t>(score)} << 32 | ~index; }
YK_INLINE float score_of(Key key) { return bit_cast<float>(static_cast<uint32_t>(key >> 32)); }
YK_INLINE uint32_t index_of(Key key) { return ~static_cast<uint32_t>(key); }

}  // namespace yk
