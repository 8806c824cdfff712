#pragma once

#include <pybind11/stl.h>

#include "loop_trace.h"

namespace yk {

// trace_loops(function, on_helpers) calls the function, and returns `LoopTrace::threads`.
inline void bind_loops(pybind11::module_ module, TraceLoops* trace_loops) {
  module.def("trace_loops", [=](const pybind11::function& function, bool on_helpers) {
    LoopTrace trace{on_helpers, {}};
    const std::shared_ptr<void> stop(nullptr, [=](void*) { trace_loops(nullptr); });
    trace_loops(&trace);
    function();
    return trace.threads;
  });
}

}  // namespace yk
