// The forward pass of each algorithm. `packed` comes from `pack_weight`, for the same algorithm and groups.
#pragma once

#include "cpu/conv/epilogue.h"
#include "cpu/conv/prologue.h"

namespace yk::YK_ISA {

void convolve_direct(const Input&, const float* packed, const Geometry&, const Output&);
void convolve_winograd(const Input&, const float* packed, const Geometry&, Algorithm, const Output&);
void convolve_depthwise(const Input&, const float* packed, const Geometry&, const Output&);

inline void convolve_by(Algorithm algorithm, const Input& input, const float* packed,
                        const Geometry& geometry, const Output& output) {
  if (algorithm == Algorithm::direct) return convolve_direct(input, packed, geometry, output);
  if (algorithm == Algorithm::depthwise) return convolve_depthwise(input, packed, geometry, output);
  convolve_winograd(input, packed, geometry, algorithm, output);
}

}  // namespace yk::YK_ISA
