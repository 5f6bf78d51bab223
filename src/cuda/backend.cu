// The CUDA module: devices, memory, and the choice among its kernels.
#include "cuda/sm90/attention.cuh"

#include <stdlib.h>

namespace ak {
namespace {

constexpr int kOldestArch = 75, kTuringSharedBytes = 64 << 10;

cudaStream_t stream_of(const ak_call *call) { return static_cast<cudaStream_t>(call->stream); }
cudaMemPool_t pool_of(const ak_device *device) { return static_cast<cudaMemPool_t>(const_cast<void *>(device->state)); }

// Runs `action` on the context's device, and leaves the thread's current device as it was.
template <typename Action> ak_status on_device(const ak_device *device, ak_error *error, Action action) {
    int current;
    AK_TRY(report(error, cudaGetDevice(&current), "find the current device"));
    if (current == device->index) return action();
    AK_TRY(report(error, cudaSetDevice(device->index), "select the device"));
    ak_status status = action();
    cudaSetDevice(current);
    return status;
}

[[maybe_unused]] bool is_hopper(const ak_device *device) { return device->level == 90; }

// Tells which architecture's code the driver takes from this module.
__global__ void probe() {}

ak_status find_level(ak_device *device, const cudaDeviceProp &gpu, ak_error *error) {
    cudaFuncAttributes code;
    if (cudaError_t result = cudaFuncGetAttributes(&code, probe))
        return AK_FAIL(error, AK_UNSUPPORTED, "the CUDA module cannot run on %.100s (sm_%d%d): %s", gpu.name, gpu.major,
                       gpu.minor, cudaGetErrorString(result));
    device->level = code.ptxVersion;
    if (device->level == 90 && gpu.major != 9) device->level = 89; // Hopper's own instructions run nowhere else
    const char *cap = getenv("ATTNKIT_CUDA_ARCH");
    if (!cap || !*cap) return AK_OK;
    char *end;
    long level = strtol(cap, &end, 10);
    if (*end || level < kOldestArch)
        return AK_FAIL(error, AK_INVALID, "ATTNKIT_CUDA_ARCH is \"%.64s\"; expected a number such as 75, 80 or 90",
                       cap);
    device->level = static_cast<int>(ak_min64(device->level, level));
    return AK_OK;
}

// Scratch comes from a pool of our own that keeps its memory; the default pool gives it back at every synchronisation.
ak_status create_pool(ak_device *device, ak_error *error) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device->index};
    cudaMemPool_t pool;
    AK_TRY(report(error, cudaMemPoolCreate(&pool, &properties), "create a memory pool"));
    device->state = pool;
    uint64_t kept_bytes = 256 << 20;
    return report(error, cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
                  "set up its pool");
}

ak_status open_device(ak_device *device, ak_error *error) {
    int count = 0;
    if (cudaError_t result = cudaGetDeviceCount(&count))
        return AK_FAIL(error, AK_UNSUPPORTED, "CUDA found no usable driver and device: %s", cudaGetErrorString(result));
    if (device->index >= count)
        return AK_FAIL(error, AK_INVALID, "device is %d; expected 0 to %d for CUDA", device->index, count - 1);
    return on_device(device, error, [&] {
        cudaDeviceProp gpu;
        AK_TRY(report(error, cudaGetDeviceProperties(&gpu, device->index), "describe the device"));
        AK_TRY(find_level(device, gpu, error));
        device->processors = gpu.multiProcessorCount;
        device->shared_bytes = device->level < 80 ? kTuringSharedBytes : static_cast<int>(gpu.sharedMemPerBlockOptin);
        device->cache_bytes = gpu.l2CacheSize;
        snprintf(device->description, sizeof device->description, "%s, sm_%d kernels", gpu.name, device->level);
        AK_TRY(load_forward_kernels(*device, error));
        AK_TRY(load_decode_kernels(*device, error));
        if constexpr (AK_HAS_SM90)
            if (is_hopper(device)) AK_TRY(sm90::load_kernels(error));
        return create_pool(device, error);
    });
}

void close_device(ak_device *device) { cudaMemPoolDestroy(pool_of(device)); }

bool reaches(const ak_device *device, const void *memory) {
    cudaPointerAttributes where;
    if (cudaPointerGetAttributes(&where, memory) != cudaSuccess) return false;
    return where.type == cudaMemoryTypeManaged || (where.type == cudaMemoryTypeDevice && where.device == device->index);
}

ak_status allocate(const ak_call *call, size_t bytes, bool scratch, void **memory) {
    return on_device(call->device, call->error, [&] {
        return report(call->error,
                      scratch ? cudaMallocFromPoolAsync(memory, bytes, pool_of(call->device), stream_of(call))
                              : cudaMalloc(memory, bytes),
                      "allocate memory");
    });
}

void release(const ak_call *call, void *memory, bool scratch) {
    ak_error ignored; // the message of a failed call must survive the release of its scratch
    on_device(call->device, &ignored, [&] {
        return report(&ignored, scratch ? cudaFreeAsync(memory, stream_of(call)) : cudaFree(memory), "free memory");
    });
}

ak_status synchronize(const ak_call *call) {
    return on_device(call->device, call->error,
                     [&] { return report(call->error, cudaStreamSynchronize(stream_of(call)), "finish its work"); });
}

ak_status copy(const ak_call *call, void *to, const void *from, size_t bytes) {
    AK_TRY(on_device(call->device, call->error, [&] {
        return report(call->error, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(call)), "copy");
    }));
    return synchronize(call);
}

const Prefill *fastest_prefill(const ak_device *device) {
    if constexpr (AK_HAS_SM90)
        if (is_hopper(device)) return &sm90::kPrefill;
    return nullptr;
}

ak_plan plan(const ak_device *device, const ak_attention *problem) {
    return plan_attention(*device, *problem, fastest_prefill(device));
}

ak_status attend(const ak_call &call, const ak_attention &problem) {
    return run_attention(call, problem, fastest_prefill(call.device));
}

template <typename Problem, ak_status (*kRun)(const ak_call &, const Problem &)>
ak_status entry(const ak_call *call, const Problem *problem) {
    return on_device(call->device, call->error, [&] { return kRun(*call, *problem); });
}

} // namespace

extern "C" AK_API const ak_backend_table ak_module_table = {
    AK_VERSION,
    sizeof(ak_attention),
    open_device,
    close_device,
    reaches,
    allocate,
    release,
    copy,
    synchronize,
    plan,
    entry<ak_attention, attend>,
    entry<ak_merge, run_merge>,
    entry<ak_cache_write, run_cache_write>,
};

} // namespace ak
