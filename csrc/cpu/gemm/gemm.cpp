#include "cpu/gemm/gemm.h"

namespace yk::YK_ISA {

template struct Gemm<Float32Traits>;
#ifdef __AVX512F__
template struct Gemm<BFloat16Traits>;
template struct Gemm<Int16Traits>;
#endif

}  // namespace yk::YK_ISA
