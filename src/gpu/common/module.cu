// A GPU back end's table (core/backend.h): opening a device, its memory, and launching, over the vendor's runtime.
#include AK_VENDOR_HEADER

#include "core/interface_hash.h"
#include "gpu/common/module.cuh"

namespace ak {
namespace {

// How much freed scratch memory a context keeps for its next calls.
constexpr uint64_t kPoolReleaseThreshold = 256 << 20;

GPU(MemPool_t) pool_of(const ak_device *device) {
    return static_cast<GPU(MemPool_t)>(const_cast<void *>(device->memory_pool));
}

// ---- The calling thread's device, and its graph captures ----

// Runs `action` on the context's device, and leaves the thread's current device as it was.
template <typename Action> ak_status on_device(const ak_device *device, ak_error *error, Action action) {
    PreviousDevice previous;
    AK_TRY(enter_device(device, &previous, error));
    ak_status status = action();
    if (previous.was_another) restore_device(previous);
    return status;
}

// The same for an action that allocates, frees or waits. In its default mode the runtime takes that for a mistake
// while any thread captures a graph, and invalidates the capture.
template <typename Action> ak_status beside_captures(const ak_device *device, ak_error *error, Action action) {
    return on_device(device, error, [&] {
        GPU(StreamCaptureMode) mode = GPU(StreamCaptureModeRelaxed);
        AK_TRY(report(error, GPU(ThreadExchangeStreamCaptureMode)(&mode), "set the capture mode"));
        ak_status status = action();
        (void)GPU(ThreadExchangeStreamCaptureMode)(&mode);
        return status;
    });
}

ak_status is_being_captured(const ak_call &call, bool *is_captured) {
    GPU(StreamCaptureStatus) capture;
    AK_TRY(report(call.error, GPU(StreamIsCapturing)(stream_of(call), &capture), "use the stream"));
    *is_captured = capture != GPU(StreamCaptureStatusNone);
    return AK_OK;
}

// For work that a graph cannot hold. Refusing it leaves the capture valid.
ak_status refuse_capture(const ak_call &call, const char *reason) {
    bool is_captured;
    AK_TRY(is_being_captured(call, &is_captured));
    return is_captured ? AK_FAIL(call.error, AK_UNSUPPORTED, "stream is being captured, but %s", reason) : AK_OK;
}

// ---- Opening a device ----

// Scratch comes from a pool of our own that keeps its memory; the default pool gives it back at every synchronisation.
ak_status create_pool(ak_device *device, ak_error *error) {
    GPU(MemPoolProps) properties = {};
    properties.allocType = GPU(MemAllocationTypePinned);
    properties.location.type = GPU(MemLocationTypeDevice);
    properties.location.id = device->index;
    GPU(MemPool_t) pool;
    GPU(Error_t) result = GPU(MemPoolCreate)(&pool, &properties);
    ak_status status = report(error, result, "create a memory pool");
    if (status != AK_OK) return result == GPU(ErrorNotSupported) ? AK_OK : status; // a vGPU may have no pools
    device->memory_pool = pool;
    uint64_t threshold = kPoolReleaseThreshold;
    return report(error, GPU(MemPoolSetAttribute)(pool, GPU(MemPoolAttrReleaseThreshold), &threshold),
                  "set up its pool");
}

ak_status open_device(ak_device *device, ak_error *error) {
    int count = 0;
    GPU(Error_t) result = GPU(GetDeviceCount)(&count);
    if (result != GPU(Success)) {
        (void)GPU(GetLastError)(); // the host may share this runtime
        return AK_FAIL(error, AK_UNSUPPORTED, AK_RUNTIME " found no usable driver and device: %s",
                       GPU(GetErrorString)(result));
    }
    if (device->index >= count) {
        ak_status status = count ? AK_INVALID : AK_UNSUPPORTED;
        return AK_FAIL(error, status, "device is %d; " AK_RUNTIME " found %d, counted from 0", device->index, count);
    }
    AK_TRY(attach_device(device, error));
    return beside_captures(device, error, [&] {
        AK_TRY(describe_device(device, error));
        return create_pool(device, error);
    });
}

void close_device(ak_device *device) {
    if (!pool_of(device)) return;
    ak_error ignored;
    beside_captures(device, &ignored,
                    [&] { return report(&ignored, GPU(MemPoolDestroy)(pool_of(device)), "destroy its pool"); });
}

// ---- Memory ----

ak_status check_address(const ak_call *call, const char *name, const void *memory) {
    return on_device(call->device, call->error, [&] {
        Location location;
        AK_TRY(locate(call->device, memory, &location, call->error));
        bool is_addressable = location == Location::kDevice;
        // During a capture, cudaMallocAsync gives out addresses that have no memory until the graph runs.
        if (location == Location::kUnknown) AK_TRY(is_being_captured(*call, &is_addressable));
        if (is_addressable) return AK_OK;
        return AK_FAIL(call->error, AK_INVALID,
                       "%s.data is %p, which is host memory or another device's; expected memory of GPU %d", name,
                       memory, call->device->index);
    });
}

GPU(Error_t) allocate_kind(const ak_call &call, size_t bytes, ak_memory kind, void **memory) {
    GPU(MemPool_t) pool = pool_of(call.device);
    if (kind == AK_PINNED) return allocate_pinned(memory, bytes);
    if (kind == AK_SCRATCH && pool) return GPU(MallocFromPoolAsync)(memory, bytes, pool, stream_of(call));
    return GPU(Malloc)(memory, bytes);
}

GPU(Error_t) free_kind(const ak_call &call, void *memory, ak_memory kind) {
    if (kind == AK_PINNED) return free_pinned(memory);
    if (kind == AK_SCRATCH && pool_of(call.device)) return GPU(FreeAsync)(memory, stream_of(call));
    if (kind == AK_SCRATCH) (void)GPU(StreamSynchronize)(stream_of(call)); // its kernels may still be running
    return GPU(Free)(memory);
}

ak_status allocate(const ak_call *call, size_t bytes, ak_memory kind, void **memory) {
    return beside_captures(call->device, call->error, [&] {
        if (kind == AK_SCRATCH && !pool_of(call->device))
            AK_TRY(refuse_capture(*call, "this GPU has no memory pools; give the call a workspace"));
        return report(call->error, allocate_kind(*call, bytes, kind, memory), "allocate memory");
    });
}

void release(const ak_call *call, void *memory, ak_memory kind) {
    ak_error ignored; // the message of a failed call must survive the release of its scratch
    beside_captures(call->device, &ignored,
                    [&] { return report(&ignored, free_kind(*call, memory, kind), "free memory"); });
}

// ---- Streams ----

constexpr char kMustWait[] =
    "this call waits for it; make the call before the capture, or on a context without checked";

ak_status wait_for(GPU(Stream_t) stream, ak_error *error) {
    return report(error, GPU(StreamSynchronize)(stream), "finish its work");
}

ak_status copy_and_wait(void *to, const void *from, size_t bytes, GPU(Stream_t) stream, ak_error *error) {
    AK_TRY(report(error, GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), stream), "copy"));
    return wait_for(stream, error);
}

ak_status synchronize(const ak_call *call) {
    return beside_captures(call->device, call->error, [&] {
        AK_TRY(refuse_capture(*call, kMustWait));
        return wait_for(stream_of(*call), call->error);
    });
}

ak_status copy(const ak_call *call, void *to, const void *from, size_t bytes) {
    return beside_captures(call->device, call->error, [&] {
        AK_TRY(refuse_capture(*call, kMustWait));
        return copy_and_wait(to, from, bytes, stream_of(*call), call->error);
    });
}

// The default stream would wait for the host's streams, which is an error if one of them is being captured.
ak_status upload(const ak_call *call, void *to, const void *from, size_t bytes) {
    return beside_captures(call->device, call->error, [&] {
        GPU(Stream_t) stream;
        AK_TRY(report(call->error, GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "create a stream"));
        ak_status status = copy_and_wait(to, from, bytes, stream, call->error);
        (void)GPU(StreamDestroy)(stream);
        return status;
    });
}

ak_status launch_kernel(const ak_kernel *kernel, const ak_call *call, const void *problem) {
    return on_device(call->device, call->error, [&] { return kernel->launch(kernel, call, problem); });
}

ak_backend_table make_table() {
    ak_backend_table table = {};
    table.version = AK_VERSION;
    table.interface_hash = AK_INTERFACE_HASH;
    table.open = open_device;
    table.close = close_device;
    table.check_address = check_address;
    table.allocate = allocate;
    table.release = release;
    table.copy = copy;
    table.synchronize = synchronize;
    table.upload = upload;
    table.launch = launch_kernel;
#define AK_SET_OPERATOR(number, name) table.operators[number] = name##_operator();
    AK_OPERATORS(AK_SET_OPERATOR)
#undef AK_SET_OPERATOR
    return table;
}

} // namespace

const ak_backend_table *backend_table() {
    static const ak_backend_table table = make_table();
    return &table;
}

} // namespace ak
