// The CPU back end: choice of ISA, and memory.
#include "cpu/backend.h"

#include "cpu/kernels.h"
#include "cpu/operations.h"
#include "cpu/threads.h"

#include <stdlib.h>
#include <strings.h>

#ifdef __x86_64__
// Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask for.
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#define ISA_NAMES "portable, avx2 or avx512"
#else
#define ISA_NAMES "portable"
#endif

// From the slowest up; each needs the ones before it.
static const struct {
    const ak_cpu_isa *kernels;
    bool (*available)(void);
} isas[] = {
    {&ak_isa_portable, NULL},
#ifdef __x86_64__
    {&ak_isa_avx2, has_avx2},
    {&ak_isa_avx512, has_avx512},
#endif
};

static ak_status open_cpu(ak_device *device, ak_error *error) {
    if (device->index) return AK_FAIL(error, AK_INVALID, "device is %d; the CPU back end has only 0", device->index);
    const char *cap = getenv("ATTNKIT_CPU_ISA");
    int highest = (int)AK_COUNT(isas) - 1;
    while (cap && *cap && highest >= 0 && strcasecmp(cap, isas[highest].kernels->name) != 0) highest--;
    if (highest < 0) return AK_FAIL(error, AK_INVALID, "ATTNKIT_CPU_ISA is \"%.64s\"; expected " ISA_NAMES, cap);
    while (device->level < highest && isas[device->level + 1].available()) device->level++;
    const ak_cpu_isa *isa = isas[device->level].kernels;
    device->state = isa;
    device->processors = ak_thread_count(device);
    snprintf(device->description, sizeof device->description, "CPU, %s, %d thread%s", isa->name, device->processors,
             device->processors == 1 ? "" : "s");
    return AK_OK;
}

static ak_status allocate(const ak_call *call, size_t bytes, ak_memory kind, void **memory) {
    // malloc reuses a block that it has just got back, where aligned allocation may map fresh pages every time.
    void *block = kind == AK_SCRATCH ? malloc(bytes) : aligned_alloc(64, (bytes + 63) / 64 * 64);
    if (!block) return AK_FAIL(call->error, AK_OUT_OF_MEMORY, "could not allocate %zu bytes of host memory", bytes);
    *memory = block;
    return AK_OK;
}

static void release(const ak_call *call, void *memory, ak_memory kind) { free(memory); }

static ak_status copy(const ak_call *call, void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return AK_OK;
}

static ak_status synchronize(const ak_call *call) { return AK_OK; }

const ak_backend_table ak_cpu_table = {
    .open = open_cpu,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .synchronize = synchronize,
    .plan_attention = ak_cpu_plan_attention,
    .attention = ak_cpu_attention,
    .plan_backward = ak_cpu_plan_backward,
    .backward = ak_cpu_backward,
    .merge = ak_cpu_merge,
    .write_cache = ak_cpu_write_cache,
    .repack = ak_cpu_repack,
    .plan_scan = ak_cpu_plan_scan,
    .scan = ak_cpu_scan,
    .step = ak_cpu_step,
};
