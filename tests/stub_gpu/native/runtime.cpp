// A libcudart whose kernels do nothing, but which keeps CUDA's rules on streams, capture and memory. The
// rules on capture are those of the CUDA Programming Guide's "Creating a Graph Using Stream Capture".
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "card.h"

// A capture under way, and afterwards the graph that it made.
struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  std::set<cudaStream_t> streams, unjoined;
  bool is_invalid = false;
  long nodes = 0;
};

struct CUstream_st {
  bool is_blocking;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  cudaGraph_t capture = nullptr;
  long clock = 0;
};

namespace {

constexpr size_t kLargestRealCopy = 64 << 10;  // a larger copy would count as host time
constexpr float kMillisecondsPerLaunch = 0.01f;

// In the order of the fields of `Totals` in counts.py.
struct Totals {
  long launches, captured, replays, captures, waits, violations, memory, peak_memory;
};

using Ranges = std::map<char*, size_t>;

struct State {
  std::recursive_mutex mutex;
  Totals totals{};
  long clock = 0;  // pieces of work done, which is the only time that passes on this card
  std::set<cudaGraph_t> captures;
  Ranges device_memory, pinned_memory, written;
  std::unordered_map<const void*, const char*> kernel_names;
  std::unordered_map<const char*, long> launches_by_name;
};

// It is never destroyed, because torch frees memory while the process exits.
State& state() {
  static State* state = new State;
  return *state;
}

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(state().mutex) {}
};

struct LaunchShape {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local std::vector<LaunchShape> launch_shapes;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <class Place, class Value>
cudaError_t answer(Place* place, Value value) {
  if (place) *place = value;
  return cudaSuccess;
}

size_t capacity() { return stub::setting("STUB_GPU_MEMORY") << 20; }

bool holds(const Ranges& ranges, const void* pointer) {
  auto after = ranges.upper_bound((char*)pointer);
  return after != ranges.begin() && pointer < std::prev(after)->first + std::prev(after)->second;
}

bool is_default(cudaStream_t stream) { return stream <= cudaStreamPerThread; }
cudaGraph_t capture_of(cudaStream_t stream) { return is_default(stream) ? nullptr : stream->capture; }
cudaGraph_t capture_of(cudaEvent_t event) {
  return state().captures.count(event->capture) ? event->capture : nullptr;
}

cudaError_t invalidate(cudaGraph_t capture, const char* cause,
                       cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture->is_invalid = true;
  ++state().totals.violations;
  std::fprintf(stderr, "[stub GPU] %s during a capture\n", cause);
  return fail(error);
}

// CUDA forbids "potentially unsafe" calls in a capturing thread, and in the global mode in every thread.
cudaError_t unsafe_call(const char* name) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (cudaGraph_t capture : state().captures) {
    const bool is_forbidden =
        capture->thread == std::this_thread::get_id()
            ? capture->mode != cudaStreamCaptureModeRelaxed
            : capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_forbidden) return invalidate(capture, name);
  }
  return cudaSuccess;
}

// Zeroes what copies have left in a range of device memory.
void forget(char* start, size_t size) {
  Ranges& written = state().written;
  auto range = written.lower_bound(start);
  for (; range != written.end() && range->first < start + size; range = written.erase(range)) {
    std::memset(range->first, 0, range->second);
  }
}

void note_written(void* start, size_t size) {
  size_t& known = state().written[(char*)start];
  known = std::max(known, size);
}

struct Card {
  int multiprocessors, threads_per_multiprocessor, shared_kilobytes;
  int clock_megahertz, memory_megahertz, memory_bus_bits;
};

// Roughly a T4, A100, RTX 3060, RTX 4090, H100, B200 and RTX 5090.
Card card() {
  static const std::map<long, Card> cards = {
      {75, {40, 1024, 64, 1590, 5001, 256}},    {80, {108, 2048, 163, 1410, 1593, 5120}},
      {86, {28, 1536, 99, 1777, 7501, 192}},    {89, {128, 1536, 99, 2520, 10501, 384}},
      {90, {132, 2048, 227, 1980, 2619, 5120}}, {100, {148, 2048, 227, 1965, 3996, 7680}},
      {120, {170, 1536, 99, 2407, 14001, 512}}};
  return cards.at(stub::setting("STUB_GPU_SM"));
}

}  // namespace

cudaError_t stub::launch(const char* name, dim3 grid, dim3 block, cudaStream_t stream) {
  const unsigned threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024) {
    return fail(cudaErrorInvalidConfiguration);
  }
  return stub_enqueue(name, stream);
}

bool stub::take_memory(long bytes) {
  Lock lock;
  Totals& totals = state().totals;
  if (bytes > 0 && size_t(totals.memory + bytes) > capacity()) return false;
  totals.peak_memory = std::max(totals.peak_memory, totals.memory += bytes);
  return true;
}

void* stub::reserve_addresses(size_t size) {
  Lock lock;
  void* start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(start, size, MADV_NOHUGEPAGE);
  state().device_memory[(char*)start] = size;
  return start;
}

void stub::discard(void* start, size_t size) {
  Lock lock;
  forget((char*)start, size);
}

// Torch's allocator reports each block that it hands out through this function of libc10's, which this one
// shadows. Zeroing the block here keeps an earlier tensor's values from passing for a kernel's results.
namespace c10 {
struct Device {
  int8_t type, index;
};

void reportMemoryUsageToProfiler(void* block, int64_t size, size_t allocated, size_t reserved,
                                 Device device) {
  static const auto shadowed = reinterpret_cast<decltype(&reportMemoryUsageToProfiler)>(dlsym(
      dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"));
  if (size > 0) {
    Lock lock;
    forget((char*)block, size);
  }
  shadowed(block, size, allocated, reserved, device);
}
}  // namespace c10

extern "C" {

// What the Python side calls.

cudaError_t stub_enqueue(const char* name, cudaStream_t stream) {
  Lock lock;
  State& s = state();
  if (cudaGraph_t capture = capture_of(stream)) {
    if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
    ++capture->nodes, ++s.totals.captured;
    return cudaSuccess;
  }
  for (cudaGraph_t capture : s.captures) {
    if (stream <= cudaStreamLegacy && capture->origin->is_blocking) {
      return invalidate(capture, "work on the legacy stream", cudaErrorStreamCaptureImplicit);
    }
  }
  ++s.totals.launches, ++s.clock, ++s.launches_by_name[name];
  return cudaSuccess;
}

void stub_totals(Totals* totals) {
  Lock lock;
  *totals = state().totals;
}

// One line for each kernel: its eager launches, a space, and its name.
const char* stub_launches_by_name() {
  Lock lock;
  static thread_local std::string lines;
  lines.clear();
  for (auto [name, count] : state().launches_by_name) lines += std::to_string(count) + " " + name + "\n";
  return lines.c_str();
}

void stub_name_kernel(const void* function, const char* name) {
  Lock lock;
  state().kernel_names[function] = strdup(name);
}

// Gives a kernel's result a value, without counting a launch.
void stub_set_bytes(void* start, int value, size_t size) {
  Lock lock;
  std::memset(start, value, size);
  note_written(start, size);
}

// Errors.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  static const std::map<cudaError_t, const char*> texts = {
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorInvalidDevice, "invalid device ordinal"},
      {cudaErrorNotSupported, "the stub GPU does not model this call"},
      {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
      {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"},
      {cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"},
      {cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream"},
      {cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capture"}};
  return texts.count(error) ? texts.at(error) : "error on the stub GPU";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// The body of every function of the real runtime that is neither here nor harmless. See build.py.
cudaError_t stub_unsupported(const char* name) {
  std::fprintf(stderr, "[stub GPU] %s is not modelled\n", name);
  return fail(cudaErrorNotSupported);
}

// The device. There is one.

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  const int sm = stub::setting("STUB_GPU_SM");
  *p = {};
  std::snprintf(p->name, sizeof p->name, "Stub GPU sm_%d", sm);
  p->major = sm / 10, p->minor = sm % 10;
  p->totalGlobalMem = capacity();
  p->multiProcessorCount = card().multiprocessors;
  p->maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
  p->maxBlocksPerMultiProcessor = 16;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = card().shared_kilobytes << 10;
  p->sharedMemPerMultiprocessor = p->sharedMemPerBlockOptin + 1024;
  p->memoryBusWidth = card().memory_bus_bits;
  p->l2CacheSize = 50 << 20;
  p->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, device);
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrClockRate, 1000 * card().clock_megahertz},
      {cudaDevAttrMemoryClockRate, 1000 * card().memory_megahertz},
      {cudaDevAttrGlobalMemoryBusWidth, p.memoryBusWidth},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin}};
  return answer(value, known.count(attribute) ? known.at(attribute) : 1024);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(driver, name) ?: dlsym(driver, "stub_unsupported_by_driver");
  return answer(result, cudaDriverEntryPointSuccess);
}

// Kernels. The functions with two underscores are those that nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  Lock lock;
  state().kernel_names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  launch_shapes.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  const LaunchShape shape = launch_shapes.back();
  launch_shapes.pop_back();
  *grid = shape.grid, *block = shape.block, *shared = shape.shared, *stream = shape.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  Lock lock;
  return stub::launch(state().kernel_names[function] ?: "unnamed", grid, block, stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, const void* function, void** arguments) {
  return cudaLaunchKernel(function, shape->gridDim, shape->blockDim, arguments, 0, shape->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = stub::setting("STUB_GPU_SM");
  attributes->maxThreadsPerBlock = 1024, attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  return answer(blocks, 2);
}

// Memory. The device's is host memory, of which only the pages that small copies touch really exist.

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Lock lock;
  if (cudaError_t error = unsafe_call("cudaMalloc")) return error;
  if (!stub::take_memory(size)) return fail(cudaErrorMemoryAllocation);
  return answer(pointer, stub::reserve_addresses(size));
}

cudaError_t cudaFree(void* pointer) {
  Lock lock;
  if (cudaError_t error = unsafe_call("cudaFree")) return error;
  if (auto block = state().device_memory.extract((char*)pointer)) {
    stub::discard(pointer, block.mapped());
    munmap(pointer, block.mapped());
    stub::take_memory(-block.mapped());
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  Lock lock;
  if (cudaError_t error = unsafe_call("cudaHostAlloc")) return error;
  if (posix_memalign(pointer, 4096, size)) return fail(cudaErrorMemoryAllocation);
  state().pinned_memory[(char*)*pointer] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock;
  state().pinned_memory.erase((char*)pointer);
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  *total = capacity();
  return answer(free, capacity() - state().totals.memory);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock;
  *attributes = {};
  if (holds(state().device_memory, pointer)) attributes->type = cudaMemoryTypeDevice;
  if (holds(state().pinned_memory, pointer)) attributes->type = cudaMemoryTypeHost;
  return answer(&attributes->devicePointer, (void*)pointer);
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) { return answer(device, host); }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  Lock lock;
  if (!capture_of(stream)) {
    const bool is_to_device = holds(state().device_memory, target);
    if (size <= kLargestRealCopy) {
      std::memmove(target, source, size);
      if (is_to_device) note_written(target, size);
    } else if (!is_to_device) {
      std::memset(target, 0, size);
    }
  }
  return stub_enqueue("memcpy", stream);
}

cudaError_t cudaMemsetAsync(void* target, int, size_t size, cudaStream_t stream) {
  Lock lock;
  if (!capture_of(stream)) forget((char*)target, size);
  return stub_enqueue("memset", stream);
}

// Streams and events. All work is finished as soon as it is queued.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return answer(stream, new CUstream_st{!(flags & cudaStreamNonBlocking)});
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  ++state().totals.waits;
  return state().captures.empty() ? cudaSuccess
                                  : invalidate(*state().captures.begin(), "cudaDeviceSynchronize");
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock;
  const char* name = "a query of, or a wait for, a stream";
  return capture_of(stream) ? invalidate(capture_of(stream), name) : unsafe_call(name);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  ++state().totals.waits;
  return cudaStreamQuery(stream);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new CUevent_st); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  return answer(event, CUevent_st{stream, capture_of(stream), state().clock});
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  const char* name = "a query of, or a wait for, an event";
  return capture_of(event) ? invalidate(capture_of(event), name) : unsafe_call(name);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  ++state().totals.waits;
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return answer(milliseconds, kMillisecondsPerLaunch * (end->clock - start->clock + 1));
}

// Waiting for a captured event makes a stream part of that capture, until the capture waits for it in turn.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock;
  cudaGraph_t waiting = capture_of(stream), awaited = capture_of(event);
  if (waiting && waiting != awaited) {
    return invalidate(waiting, "a wait for uncaptured work", cudaErrorStreamCaptureIsolation);
  }
  if (awaited && is_default(stream)) {
    return invalidate(awaited, "a wait on the legacy stream", cudaErrorStreamCaptureImplicit);
  }
  if (awaited) {
    stream->capture = awaited;
    awaited->streams.insert(stream);
    awaited->unjoined.erase(event->stream);
    if (stream != awaited->origin) awaited->unjoined.insert(stream);
  }
  return cudaSuccess;
}

// Capture and graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(thread_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock;
  if (is_default(stream) || stream->capture) return fail(cudaErrorIllegalState);
  const unsigned long long id = ++state().totals.captures;
  stream->capture = new CUgraph_st{id, mode, std::this_thread::get_id(), stream, {stream}};
  state().captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  cudaGraph_t capture = capture_of(stream);
  *graph = nullptr;
  if (!capture || capture->origin != stream) return fail(cudaErrorIllegalState);
  for (cudaStream_t member : capture->streams) member->capture = nullptr;
  state().captures.erase(capture);
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!capture->unjoined.empty()) return invalidate(capture, "unjoined work", cudaErrorStreamCaptureUnjoined);
  return answer(graph, capture);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock;
  cudaGraph_t capture = capture_of(stream);
  if (!capture) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status,
                capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  Lock lock;
  if (cudaGraph_t capture = capture_of(stream)) answer(id, capture->id), answer(graph, capture);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, graph->nodes);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  Lock lock;
  return unsafe_call("cudaGraphExecDestroy");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Lock lock;
  if (cudaGraph_t capture = capture_of(stream)) return invalidate(capture, "cudaGraphLaunch");
  ++state().totals.replays;
  state().clock += reinterpret_cast<cudaGraph_t>(executable)->nodes;
  return cudaSuccess;
}

}  // extern "C"
