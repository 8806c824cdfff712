// The part of libcuda that torch and Triton call, on top of the stub runtime. The two APIs share their
// numbers for errors and device attributes, and their stream handles.
#include <cstring>

#include "card.h"

namespace {

constexpr int kMaxThreadsPerBlockAttribute = 0;
void* const kContext = reinterpret_cast<void*>(8);  // any handle that is not null

// The start of CUlaunchConfig.
struct LaunchConfig {
  dim3 grid, block;
  unsigned shared;
  cudaStream_t stream;
};

template <class Value>
int give(Value* place, Value value) {
  *place = value;
  return 0;
}

}  // namespace

extern "C" {

int stub_unsupported_by_driver() { return cudaErrorNotSupported; }

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuGetErrorString(cudaError_t error, const char** text) { return give(text, cudaGetErrorString(error)); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cuCtxGetCurrent(void** context) { return give(context, kContext); }
int cuDevicePrimaryCtxRetain(void** context, int) { return give(context, kContext); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  return give(flags, 0u) | give(is_active, 1);
}
int cuStreamCreate(cudaStream_t* stream, unsigned flags) { return cudaStreamCreateWithFlags(stream, flags); }

int cuStreamBeginCapture_v2(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return cudaStreamBeginCapture(stream, mode);
}

int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

// Triton asks for a tensor's device address, and so refuses one that is on the CPU.
int cuPointerGetAttribute(void** address, int, void* pointer) {
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, pointer);
  return attributes.type == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : give(address, pointer);
}

// Virtual memory, for torch's expandable segments. A handle points to the size of its memory.
int cuMemAddressReserve(void** start, size_t size) { return give(start, stub::reserve_addresses(size)); }

int cuMemCreate(long** handle, size_t size) {
  return stub::take_memory(size) ? give(handle, new long(size)) : cudaErrorMemoryAllocation;
}

int cuMemRelease(long* handle) {
  stub::take_memory(-*handle);
  delete handle;
  return 0;
}

int cuMemUnmap(void* start, size_t size) {
  stub::discard(start, size);
  return 0;
}

// A function's handle is its name.
int cuModuleLoadData(void** module, const void*) { return give(module, kContext); }
int cuModuleGetFunction(char** function, void*, const char* name) { return give(function, strdup(name)); }

int cuFuncGetAttribute(int* value, int attribute, const char*) {
  return give(value, attribute == kMaxThreadsPerBlockAttribute ? 1024 : 0);
}

int cuLaunchKernelEx(const LaunchConfig* config, const char* function) {
  const cudaError_t error = stub::launch(function, config->grid, config->block, config->stream);
  if (error) cudaGetLastError();  // the driver's errors are not the runtime's to remember
  return error;
}

int cuLaunchKernel(const char* function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, cudaStream_t stream) {
  const LaunchConfig config = {{x, y, z}, {threads_x, threads_y, threads_z}, shared, stream};
  return cuLaunchKernelEx(&config, function);
}

}  // extern "C"
