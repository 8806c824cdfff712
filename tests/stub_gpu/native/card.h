// The state of the imaginary card, which the stub runtime and the stub driver share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>

namespace stub {

// A number from the environment, which `python -m tests.stub_gpu` fills in from its options.
inline long setting(const char* name) { return std::atol(std::getenv(name)); }

// Counts one kernel launch, after checking its grid. `name` must outlive the process.
cudaError_t launch(const char* name, dim3 grid, dim3 block, cudaStream_t stream);

// Takes bytes from the card's capacity, or with a negative number gives them back. False if too few are left.
bool take_memory(long bytes);

// Addresses for device memory, and the end of a range's contents.
void* reserve_addresses(size_t size);
void discard(void* start, size_t size);

}  // namespace stub

// Counts one piece of GPU work on a stream, or adds it to the graph that the stream is capturing.
extern "C" cudaError_t stub_enqueue(const char* name, cudaStream_t stream);
