// The functions of ggml's CPU back end that the plug-in calls. They are looked up at run time, because a build with
// GGML_BACKEND_DL chooses among several CPU back ends, and keeps the symbols of that one to itself.
#pragma once

#include <ggml-cpu.h>
#include <traits.h>

struct cpu_backend {
    decltype(&ggml_backend_cpu_get_extra_buffer_types) extra_buffer_types;
    decltype(&ggml_barrier) barrier;
    decltype(&ggml_graph_plan) graph_plan;
};

// Throws std::runtime_error unless the device's library is one that the plug-in was built for.
cpu_backend find_cpu_backend(ggml_backend_dev_t device);
