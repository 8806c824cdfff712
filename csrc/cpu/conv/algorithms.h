// The forward pass of each algorithm. `packed` comes from `pack_weight`, for the same strategy and groups.
#pragma once

#include "cpu/conv/epilogue.h"
#include "cpu/conv/prologue.h"

namespace yk::YK_ISA {

void convolve_direct(const Input&, const float* packed, const Geometry&, Strategy, const Output&);
void convolve_winograd(const Input&, const float* packed, const Geometry&, Strategy, const Output&);
void convolve_depthwise(const Input&, const float* packed, const Geometry&, const Output&);

inline void convolve_by(Strategy strategy, const Input& input, const float* packed, const Geometry& geometry,
                        const Output& output) {
  if (strategy.algorithm == Algorithm::direct)
    return convolve_direct(input, packed, geometry, strategy, output);
  if (strategy.algorithm == Algorithm::depthwise) return convolve_depthwise(input, packed, geometry, output);
  convolve_winograd(input, packed, geometry, strategy, output);
}

}  // namespace yk::YK_ISA
