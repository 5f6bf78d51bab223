// The CPU back end: choice of ISA, and memory.
#include "cpu/backend.h"

#include "cpu/kernels.h"
#include "cpu/operations.h"
#include "cpu/threads.h"
#include "cpu/xsmm.h"

#include <stdlib.h>
#include <strings.h>

#ifdef __x86_64__
// Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask for.
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_amx(void) { return ak_matrix_amx.present(); }
#define ISA_NAMES "portable, avx2, avx512 or amx"
#elif defined(__aarch64__)
#define ISA_NAMES "portable or neon"
#else
#define ISA_NAMES "portable"
#endif

// From the slowest up; each needs the ones before it.
static const struct level {
    const char *name;
    const ak_cpu_isa *kernels;
    bool (*available)(void); // NULL where it always is
    const ak_matrix_unit *matrix;
} levels[] = {
    {"portable", .kernels = &ak_isa_portable},
#ifdef __x86_64__
    {"avx2", &ak_isa_avx2, .available = has_avx2},
    {"avx512", &ak_isa_avx512, .available = has_avx512},
    {"amx", &ak_isa_avx512, has_amx, &ak_matrix_amx},
#elif defined(__aarch64__)
    {"neon", .kernels = &ak_isa_neon},
#endif
};

static ak_status choose_level(ak_device *device, ak_error *error) {
    const char *cap = getenv("ATTNKIT_CPU_ISA");
    int highest = (int)AK_COUNT(levels) - 1;
    while (cap && *cap && highest >= 0 && strcasecmp(cap, levels[highest].name) != 0) highest--;
    if (highest < 0) return AK_FAIL(error, AK_INVALID, "ATTNKIT_CPU_ISA is \"%.64s\"; expected " ISA_NAMES, cap);
    for (int n = 1; n <= highest && (!levels[n].available || levels[n].available()); n++) device->level = n;
    return AK_OK;
}

static ak_status open_cpu(ak_device *device, ak_error *error) {
    if (device->index) return AK_FAIL(error, AK_INVALID, "device is %d; the CPU back end has only 0", device->index);
    AK_TRY(choose_level(device, error));
    const struct level *level = &levels[device->level];
    ak_gemm *gemm = ak_choose_gemm((ak_products)device->products);
    if (device->products == AK_PRODUCTS_LIBXSMM && !gemm)
        return AK_FAIL(error, AK_UNSUPPORTED, "libxsmm's products were asked for, and this build has none");
    ak_cpu_isa *isa = malloc(sizeof *isa);
    if (!isa) return AK_FAIL(error, AK_OUT_OF_MEMORY, "no memory for a context");
    *isa = *level->kernels;
    isa->matrix = level->matrix, isa->gemm = gemm;
    device->state = isa;
    device->processors = ak_thread_count(device);
    snprintf(device->description, sizeof device->description, "CPU, %s%s, %d thread%s", level->name,
             gemm ? " with libxsmm" : "", device->processors, device->processors == 1 ? "" : "s");
    return AK_OK;
}

static void close_cpu(ak_device *device) { free((void *)device->state); }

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
    .close = close_cpu,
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
