// The CUDA module's entry point, and what it knows of a device.
#include "cuda/vendor.cuh"

#include "cuda/driver.cuh"
#include "gpu/common/module.cuh"

#include <stdlib.h>

namespace ak {
namespace {

// Architectures are numbered as in sm_80.
constexpr int kTuring = 75; // the oldest that is supported
constexpr int kAmpere = 80;
constexpr int kAda = 89;
constexpr int kHopper = 90;

// Its attributes tell which architecture's code the driver takes from this module.
__global__ void probe_kernel() {}

// The architecture of the code that will run, which may be older than the GPU.
ak_status find_code_arch(const cudaDeviceProp &gpu, int *arch, ak_error *error) {
    cudaFuncAttributes code;
    cudaError_t result = cudaFuncGetAttributes(&code, probe_kernel);
    if (is_kernel_failure(result) || result == cudaErrorMemoryAllocation) return report(error, result, "load a kernel");
    if (result != cudaSuccess) {
        (void)cudaGetLastError(); // the host may share this runtime
        return AK_FAIL(error, AK_UNSUPPORTED, "the CUDA module cannot run on %.100s (sm_%d%d): %s", gpu.name, gpu.major,
                       gpu.minor, cudaGetErrorString(result));
    }
    *arch = code.ptxVersion;
    return AK_OK;
}

// The most smem that a CTA can have on the GPUs of an architecture before Hopper.
int smem_bytes_of(long arch) {
    if (arch < kAmpere) return 64 << 10;
    return (arch == kAmpere ? 163 : 99) << 10;
}

// Lowers the architecture and the smem to those of ATTNKIT_CUDA_ARCH, if that is set.
ak_status apply_arch_limit(int *arch, int *smem_bytes, ak_error *error) {
    const char *text = getenv("ATTNKIT_CUDA_ARCH");
    if (!text || !*text) return AK_OK;
    char *end;
    long limit = strtol(text, &end, 10);
    if (*end || limit < kTuring) {
        return AK_FAIL(error, AK_INVALID, "ATTNKIT_CUDA_ARCH is \"%.64s\"; expected a number such as 75, 80 or 86",
                       text);
    }
    *arch = static_cast<int>(ak_min64(*arch, limit));
    if (limit < kHopper) *smem_bytes = ak_min(*smem_bytes, smem_bytes_of(limit));
    return AK_OK;
}

uint32_t features_of(int arch) {
    uint32_t features = 0;
    if (arch >= kAmpere) features |= kBf16Mma;
    if (arch >= kHopper) features |= kDependentLaunch;
    if (arch == kHopper) features |= kTma | kWgmma;
    return features;
}

// The runtime works in whichever context the driver has current. We switch that and not the runtime's device, since
// going back with cudaSetDevice would create a context on GPU 0 for a thread that had never chosen a device.
struct ContextFunctions {
    decltype(&cuDeviceGet) get_device = AK_DRIVER_FUNCTION(cuDeviceGet);
    decltype(&cuDevicePrimaryCtxRetain) retain_primary = AK_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
    decltype(&cuCtxGetCurrent) get_current = AK_DRIVER_FUNCTION(cuCtxGetCurrent);
    decltype(&cuCtxSetCurrent) set_current = AK_DRIVER_FUNCTION(cuCtxSetCurrent);
};

const ContextFunctions &driver() {
    static const ContextFunctions functions;
    return functions;
}

} // namespace

// Like the runtime, we never release the primary context: masks and memory may outlive the ak_context.
ak_status attach_device(ak_device *device, ak_error *error) {
    if (!driver().get_device) return AK_FAIL(error, AK_UNSUPPORTED, "the CUDA driver, libcuda.so.1, did not load");
    CUdevice handle;
    AK_TRY(report_driver(error, driver().get_device(&handle, device->index), "find the device"));
    CUcontext primary;
    AK_TRY(report_driver(error, driver().retain_primary(&primary, handle), "open the device"));
    device->primary_context = primary;
    return AK_OK;
}

ak_status enter_device(const ak_device *device, PreviousDevice *previous, ak_error *error) {
    CUcontext current;
    AK_TRY(report_driver(error, driver().get_current(&current), "find the current context"));
    auto primary = static_cast<CUcontext>(device->primary_context);
    if (current == primary) return AK_OK;
    if (current) {
        int index;
        AK_TRY(report(error, cudaGetDevice(&index), "find the current device"));
        if (index == device->index) return AK_OK; // the host has a context of its own on this device
    }
    previous->was_another = true;
    previous->context = current;
    return report_driver(error, driver().set_current(primary), "select the device");
}

void restore_device(const PreviousDevice &previous) { driver().set_current(static_cast<CUcontext>(previous.context)); }

ak_status describe_device(ak_device *device, ak_error *error) {
    cudaDeviceProp gpu;
    AK_TRY(report(error, cudaGetDeviceProperties(&gpu, device->index), "describe the device"));
    int arch;
    AK_TRY(find_code_arch(gpu, &arch, error));
    device->smem_bytes = static_cast<int>(gpu.sharedMemPerBlockOptin);
    AK_TRY(apply_arch_limit(&arch, &device->smem_bytes, error));
    if (arch == kHopper && gpu.major != kHopper / 10) arch = kAda; // Hopper's own instructions run nowhere else
    device->features = features_of(arch);
    device->processors = gpu.multiProcessorCount;
    device->l2_bytes = gpu.l2CacheSize;
    snprintf(device->description, sizeof device->description, "%s, sm_%d kernels", gpu.name, arch);
    return AK_OK;
}

ak_status locate(const ak_device *device, const void *memory, Location *location, ak_error *error) {
    cudaPointerAttributes where = {};
    cudaError_t result = cudaPointerGetAttributes(&where, memory);
    ak_status status = report(error, result, "look up an address");
    if (status != AK_OK && result != cudaErrorInvalidValue) return status;

    bool is_on_a_gpu = where.type == cudaMemoryTypeDevice && where.device >= 0;
    if (where.type == cudaMemoryTypeManaged || (is_on_a_gpu && where.device == device->index))
        *location = Location::kDevice;
    else
        *location = is_on_a_gpu || where.type == cudaMemoryTypeHost ? Location::kElsewhere : Location::kUnknown;
    return AK_OK;
}

} // namespace ak

// An ak_module_function. One table serves every NVIDIA GPU.
extern "C" AK_API const ak_backend_table *ak_cuda_tables(int family) {
    return family == 0 ? ak::backend_table() : nullptr;
}
