// What tests and benchmarks can learn of the CPU kernels' parallel loops.
#pragma once

#include <vector>

namespace yk {

struct LoopTrace {
  bool on_helpers;           // runs the loops as on a busy machine
  std::vector<int> threads;  // for each loop, how many threads it has tasks for
};

// Notes the calling thread's loops in the trace, until it is called again with null.
using TraceLoops = void(LoopTrace*);

// clang-format off
namespace baseline { TraceLoops trace_loops; }
namespace avx2 { TraceLoops trace_loops; }
namespace avx512 { TraceLoops trace_loops; }
// clang-format on

}  // namespace yk
