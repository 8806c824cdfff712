#include "cpu/gemm/gemm.h"

template struct yk::YK_ISA::Gemm<yk::YK_ISA::Float32Traits>;
