// The runtime calls that CUDA and HIP share, over the state in host.h. RUNTIME(Name) gives the vendor's spelling, and
// GPU_NAME_PREFIX the start of its GPUs' names.
#pragma once

#include "device_memory.h"
#include "host.h"
#include "machine.h"

#include <stdio.h>
#include <string.h>

enum RUNTIME(Error_t) {
    RUNTIME(Success),
    RUNTIME(ErrorInvalidValue),
    RUNTIME(ErrorMemoryAllocation),
    RUNTIME(ErrorDevicesUnavailable),
    RUNTIME(ErrorNotSupported),
    RUNTIME(ErrorStreamCaptureUnsupported),
    // The sticky ones.
    RUNTIME(ErrorAssert),
    RUNTIME(ErrorECCUncorrectable),
    RUNTIME(ErrorHardwareStackError),
    RUNTIME(ErrorIllegalAddress),
    RUNTIME(ErrorIllegalInstruction),
    RUNTIME(ErrorInvalidAddressSpace),
    RUNTIME(ErrorInvalidPc),
    RUNTIME(ErrorLaunchFailure),
    RUNTIME(ErrorLaunchTimeout),
    RUNTIME(ErrorMisalignedAddress),
};
enum RUNTIME(MemoryType) {
    RUNTIME(MemoryTypeUnregistered),
    RUNTIME(MemoryTypeHost),
    RUNTIME(MemoryTypeDevice),
    RUNTIME(MemoryTypeManaged)
};
enum RUNTIME(StreamCaptureMode) { RUNTIME(StreamCaptureModeGlobal), RUNTIME(StreamCaptureModeRelaxed) };
enum RUNTIME(StreamCaptureStatus) { RUNTIME(StreamCaptureStatusNone), RUNTIME(StreamCaptureStatusActive) };
enum {
    RUNTIME(MemcpyDefault),
    RUNTIME(StreamNonBlocking),
    RUNTIME(MemAllocationTypePinned),
    RUNTIME(MemLocationTypeDevice),
    RUNTIME(MemPoolAttrReleaseThreshold)
};

using RUNTIME(Stream_t) = void *;
using RUNTIME(MemPool_t) = void *;

struct RUNTIME(MemPoolProps) {
    int allocType;
    struct {
        int type, id;
    } location;
};

// The fields of both vendors.
struct DeviceProperties {
    char name[256];
    char gcnArchName[256];
    int major = emulator::gpu().is_hopper ? 9 : 8;
    int minor = 0;
    int multiProcessorCount = emulator::gpu().processors;
    int l2CacheSize = emulator::gpu().l2_bytes;
    size_t sharedMemPerBlockOptin;
};

struct PointerAttributes {
    RUNTIME(MemoryType) type;
    int device;
    int isManaged;
};

#define RUNTIME_CALL(name) inline RUNTIME(Error_t) RUNTIME(name)
#define DOES_NOTHING(name)                                                                                             \
    template <typename... Arguments> RUNTIME_CALL(name)(Arguments...) { return RUNTIME(Success); }

DOES_NOTHING(StreamDestroy)
DOES_NOTHING(MemPoolSetAttribute)

// ---- What many calls have in common ----

namespace emulator {

inline emulated_host &host() { return *emulated_host_state(); }

static inline RUNTIME(Error_t) fail(RUNTIME(Error_t) error) {
    host().last_error = error;
    return error;
}

inline void make_current(int device) {
    host().current_device = device;
    if (device != EMULATED_NO_DEVICE) host().used_devices |= 1u << device;
}

// A call that works on the current device, which is 0 for a thread that has chosen none.
static inline RUNTIME(Error_t) use_device() {
    if (host().is_gpu_taken) return fail(RUNTIME(ErrorDevicesUnavailable));
    if (host().current_device == EMULATED_NO_DEVICE) make_current(0);
    return host().has_failed_kernel ? fail(RUNTIME(ErrorAssert)) : RUNTIME(Success);
}

static inline RUNTIME(Error_t) invalidate_capture() {
    host().is_capture_invalidated = true;
    return fail(RUNTIME(ErrorStreamCaptureUnsupported));
}

// A call that CUDA's manual calls potentially unsafe during a capture.
static inline RUNTIME(Error_t) use_device_unsafely() {
    return host().captured_stream && !host().is_capture_mode_relaxed ? invalidate_capture() : use_device();
}

} // namespace emulator

// ---- Errors ----

RUNTIME_CALL(GetLastError)() {
    auto error = static_cast<RUNTIME(Error_t)>(emulator::host().last_error);
    emulator::host().last_error = RUNTIME(Success);
    return error;
}

inline const char *RUNTIME(GetErrorString)(int error) {
    switch (error) {
    case RUNTIME(ErrorMemoryAllocation): return "out of memory";
    case RUNTIME(ErrorDevicesUnavailable): return "the device is busy or unavailable";
    case RUNTIME(ErrorNotSupported): return "operation not supported";
    case RUNTIME(ErrorStreamCaptureUnsupported): return "operation not permitted when stream is capturing";
    case RUNTIME(ErrorAssert): return "device-side assert triggered";
    default: return "unknown error";
    }
}

// ---- Devices ----

RUNTIME_CALL(GetDevice)(int *index) {
    int current = emulator::host().current_device;
    *index = current == EMULATED_NO_DEVICE ? 0 : current;
    return RUNTIME(Success);
}

RUNTIME_CALL(SetDevice)(int index) {
    emulator::make_current(index);
    return RUNTIME(Success);
}

RUNTIME_CALL(GetDeviceCount)(int *count) {
    bool is_this_vendors = strstr(emulator::gpu().name, GPU_NAME_PREFIX);
    *count = is_this_vendors ? EMULATED_GPU_COUNT : 0;
    return RUNTIME(Success);
}

RUNTIME_CALL(GetDeviceProperties)(DeviceProperties *gpu, int index) {
    strcpy(gpu->name, "emulated GPU");
    snprintf(gpu->gcnArchName, sizeof gpu->gcnArchName, "%s:xnack-", emulator::gpu().name);
    gpu->sharedMemPerBlockOptin = emulator::gpu().smem_bytes;
    return RUNTIME(Success);
}

// ---- Streams. Every call is done when it returns, whatever its stream. ----

RUNTIME_CALL(StreamCreateWithFlags)(void **stream, int flags) {
    static char handle;
    *stream = &handle;
    return emulator::use_device();
}

RUNTIME_CALL(StreamSynchronize)(void *stream) {
    void *captured = emulator::host().captured_stream;
    bool waits_for_capture = captured && (stream == captured || !stream); // the default stream waits for blocking ones
    return waits_for_capture ? emulator::invalidate_capture() : emulator::use_device_unsafely();
}

RUNTIME_CALL(StreamIsCapturing)(void *stream, RUNTIME(StreamCaptureStatus) * status) {
    bool is_captured = stream && stream == emulator::host().captured_stream;
    *status = is_captured ? RUNTIME(StreamCaptureStatusActive) : RUNTIME(StreamCaptureStatusNone);
    return emulator::use_device();
}

RUNTIME_CALL(ThreadExchangeStreamCaptureMode)(RUNTIME(StreamCaptureMode) * mode) {
    bool was_relaxed = emulator::host().is_capture_mode_relaxed;
    emulator::host().is_capture_mode_relaxed = *mode == RUNTIME(StreamCaptureModeRelaxed);
    *mode = was_relaxed ? RUNTIME(StreamCaptureModeRelaxed) : RUNTIME(StreamCaptureModeGlobal);
    return RUNTIME(Success);
}

// ---- Memory ----

RUNTIME_CALL(MemPoolCreate)(void **pool, const void *properties) {
    static char handle;
    if (emulator::host().lacks_memory_pools) return emulator::fail(RUNTIME(ErrorNotSupported));
    *pool = &handle;
    return emulator::use_device_unsafely();
}

RUNTIME_CALL(MemPoolDestroy)(void *pool) {
    if (!pool) emulator::fault("a NULL pool was destroyed");
    return emulator::use_device_unsafely();
}

RUNTIME_CALL(Malloc)(void **memory, size_t bytes) {
    RUNTIME(Error_t) result = emulator::use_device_unsafely();
    if (result != RUNTIME(Success)) return result;
    *memory = emulator::allocate(bytes, emulator::host().current_device);
    return *memory ? RUNTIME(Success) : emulator::fail(RUNTIME(ErrorMemoryAllocation));
}

RUNTIME_CALL(MallocFromPoolAsync)(void **memory, size_t bytes, void *pool, void *stream) {
    return pool ? RUNTIME(Malloc)(memory, bytes) : emulator::fail(RUNTIME(ErrorInvalidValue));
}

RUNTIME_CALL(Free)(void *memory) {
    emulator::release(memory);
    return emulator::use_device_unsafely();
}

RUNTIME_CALL(FreeAsync)(void *memory, void *stream) {
    if (emulator::host().lacks_memory_pools) return emulator::fail(RUNTIME(ErrorNotSupported));
    return RUNTIME(Free)(memory);
}

RUNTIME_CALL(MemsetAsync)(void *to, int byte, size_t bytes, void *stream) {
    memset(to, byte, bytes);
    return emulator::use_device();
}

RUNTIME_CALL(MemcpyAsync)(void *to, const void *from, size_t bytes, int direction, void *stream) {
    memcpy(to, from, bytes);
    return emulator::use_device();
}

RUNTIME_CALL(PointerGetAttributes)(PointerAttributes *attributes, const void *address) {
    *attributes = {};
    attributes->device = emulator::device_of(address);
    attributes->type = attributes->device < 0 ? RUNTIME(MemoryTypeUnregistered) : RUNTIME(MemoryTypeDevice);
    return emulator::use_device();
}

#undef RUNTIME_CALL
#undef DOES_NOTHING
