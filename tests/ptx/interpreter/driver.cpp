// The face of the interpreter: the few functions of libcuda that Triton's launcher calls.
//
// Device memory is the memory of torch's CPU tensors. This library is loaded before torch and replaces its
// two allocation functions, so it knows each live tensor's bounds, and new tensors start as NaN.
#include <cuda.h>

#include <cstdlib>
#include <mutex>
#include <optional>

#include "block.h"

namespace {

struct Kernel {
  std::optional<ptx::Program> program;  // none: launches are only counted
  long launches = 0;
};

// Never destroyed, since tensors are freed until the process ends.
struct Heap {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> stops;  // by start
}& heap = *new Heap;

thread_local std::string last_error;

ptx::Allocation allocation_of(uint64_t address) {
  const std::lock_guard lock(heap.mutex);
  auto entry = heap.stops.upper_bound(address);
  ptx::require(entry != heap.stops.begin() && address <= (--entry)->second,
               "a pointer argument is not in a live tensor");
  return {entry->first, entry->second};
}

template <class Action>
CUresult reporting(Action action) {
  try {
    action();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    last_error = error.what();
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

template <class Place, class Value>
CUresult answer(Place* place, Value value) {
  *place = (Place)value;
  return CUDA_SUCCESS;
}

void launch(const ptx::Program& program, const CUlaunchConfig& config, void** values) {
  std::vector<uint64_t> arguments;
  std::vector<ptx::Allocation> allocations;
  for (const auto [size, is_pointer] : program.parameters) {
    std::memcpy(&arguments.emplace_back(), *values++, size);
    if (is_pointer && arguments.back()) allocations.push_back(allocation_of(arguments.back()));
  }
  ptx::run(program, {{config.gridDimX, config.gridDimY, config.gridDimZ},
                     config.blockDimX,
                     config.sharedMemBytes,
                     arguments,
                     ptx::GlobalMemory(allocations)});
}

}  // namespace

namespace c10 {

void* alloc_cpu(size_t size) {
  void* start = nullptr;
  if (size == 0) return start;
  if (posix_memalign(&start, 64, size)) throw std::bad_alloc();
  const std::lock_guard lock(heap.mutex);
  heap.stops[reinterpret_cast<uint64_t>(start)] = reinterpret_cast<uint64_t>(start) + size;
  return std::memset(start, 0xff, size);
}

void free_cpu(void* start) {
  const std::lock_guard lock(heap.mutex);
  heap.stops.erase(reinterpret_cast<uint64_t>(start));
  std::free(start);
}

}  // namespace c10

extern "C" {

// These four are for card.py.
int ptx_shared_memory;
// A real driver is given machine code, so the PTX has to come this way.
CUresult ptx_load(Kernel* kernel, const char* text) {
  return reporting([&] { kernel->program.emplace(text); });
}
long ptx_launches(const Kernel* kernel) { return kernel->launches; }
const char* ptx_error() { return last_error.c_str(); }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values, void**) {
  Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  ++kernel.launches;
  return reporting([&] {
    ptx::require(config->gridDimY < 65536 && config->gridDimZ < 65536, "the grid is too large");
    if (kernel.program) launch(*kernel.program, *config, values);
  });
}

// What Triton 3.2 calls.
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                        unsigned, unsigned shared_bytes, CUstream, void** values, void**) {
  const CUlaunchConfig config{x, y, z, threads, 1, 1, shared_bytes};
  return cuLaunchKernelEx(&config, function, values, nullptr);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new Kernel); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return answer(function, module);
}
CUresult cuModuleUnload(CUmodule module) { return delete reinterpret_cast<Kernel*>(module), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, ptx_error()); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, &heap); }  // any handle will do
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

// This is the one attribute that matters: Triton refuses to load a kernel that needs more.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return answer(value,
                attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? ptx_shared_memory : 0);
}

CUresult cuPointerGetAttribute(void* device_address, CUpointer_attribute, CUdeviceptr address) {
  return answer(static_cast<CUdeviceptr*>(device_address), address);
}

}  // extern "C"
