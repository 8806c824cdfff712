// The two ways to convolve. `packed` is `pack_weight`'s, for the same algorithm and shares.
#pragma once

#include "cpu/convolution_input.h"
#include "cpu/convolution_output.h"

namespace yk::YK_ISA {

void convolve_directly(const Input&, const float* packed, const Geometry&, const Output&);
void convolve_tiles(const Input&, const float* packed, const Geometry&, Algorithm, const Output&);

inline void convolve_by(Algorithm algorithm, const Input& input, const float* packed,
                        const Geometry& geometry, const Output& output) {
  if (algorithm == Algorithm::direct) return convolve_directly(input, packed, geometry, output);
  convolve_tiles(input, packed, geometry, algorithm, output);
}

}  // namespace yk::YK_ISA
