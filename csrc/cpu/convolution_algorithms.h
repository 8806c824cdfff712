// The two ways to convolve. `packed` is `pack_weight`'s, for the same algorithm and shares.
#pragma once

#include "cpu/convolution_input.h"
#include "cpu/convolution_output.h"

namespace yk::YK_ISA {

void convolve_directly(const Input&, const float* packed, const Geometry&, const Output&);
void convolve_tiles(const Input&, const float* packed, const Geometry&, Algorithm, const Output&);

}  // namespace yk::YK_ISA
