#include <attnkit/nccl.h>

#include <stdlib.h>

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <rccl/rccl.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#include <nccl.h>
#define GPU(name) cuda##name
#endif

typedef struct link {
    ak_transport transport;
    ncclComm_t comm;
    GPU(Stream_t) stream;
    GPU(Event_t) event;
    char *notes; // on the device, since NCCL gathers nothing else
    uint64_t notes_bytes;
} link;

#define TRY(type, explain, call)                                                                                       \
    do {                                                                                                               \
        type code = (call);                                                                                            \
        if (code) return explain(code);                                                                                \
    } while (0)
#define TRY_GPU(call) TRY(GPU(Error_t), GPU(GetErrorString), call)
#define TRY_NCCL(call) TRY(ncclResult_t, ncclGetErrorString, call)

static const char *gather(void *user, const void *own, void *all, uint64_t bytes) {
    link *l = user;
    uint64_t total = bytes * (uint64_t)l->transport.size;
    if (l->notes_bytes < total) {
        TRY_GPU(GPU(Free)(l->notes));
        l->notes = NULL, l->notes_bytes = 0;
        TRY_GPU(GPU(Malloc)((void **)&l->notes, total));
        l->notes_bytes = total;
    }
    char *place = l->notes + bytes * (uint64_t)l->transport.rank;
    TRY_GPU(GPU(MemcpyAsync)(place, own, bytes, GPU(MemcpyDefault), l->stream));
    TRY_NCCL(ncclAllGather(place, l->notes, bytes, ncclChar, l->comm, l->stream));
    TRY_GPU(GPU(MemcpyAsync)(all, l->notes, total, GPU(MemcpyDefault), l->stream));
    TRY_GPU(GPU(StreamSynchronize)(l->stream));
    return NULL;
}

static const char *order(const link *l, GPU(Stream_t) earlier, GPU(Stream_t) later) {
    TRY_GPU(GPU(EventRecord)(l->event, earlier));
    TRY_GPU(GPU(StreamWaitEvent)(later, l->event, 0));
    return NULL;
}

static const char *start(void *user, const void *send, uint64_t send_bytes, void *receive, uint64_t receive_bytes,
                         void *stream) {
    const link *l = user;
    const char *trouble = order(l, stream, l->stream);
    if (trouble) return trouble;
    int rank = l->transport.rank, size = l->transport.size;
    TRY_NCCL(ncclGroupStart());
    ncclResult_t sent =
        send_bytes ? ncclSend(send, send_bytes, ncclChar, (rank + 1) % size, l->comm, l->stream) : ncclSuccess;
    ncclResult_t received =
        receive_bytes ? ncclRecv(receive, receive_bytes, ncclChar, (rank + size - 1) % size, l->comm, l->stream)
                      : ncclSuccess;
    TRY_NCCL(ncclGroupEnd());
    TRY_NCCL(sent ? sent : received);
    return NULL;
}

static const char *finish(void *user, void *stream) {
    const link *l = user;
    ncclResult_t state;
    TRY_NCCL(ncclCommGetAsyncError(l->comm, &state));
    TRY_NCCL(state);
    return order(l, l->stream, stream);
}

// The stream has priority, or a kernel that fills the GPU would keep the messages waiting.
static const char *connect(link *l) {
    int least, greatest;
    TRY_NCCL(ncclCommUserRank(l->comm, &l->transport.rank));
    TRY_NCCL(ncclCommCount(l->comm, &l->transport.size));
    TRY_GPU(GPU(DeviceGetStreamPriorityRange)(&least, &greatest));
    TRY_GPU(GPU(StreamCreateWithPriority)(&l->stream, GPU(StreamNonBlocking), greatest));
    TRY_GPU(GPU(EventCreateWithFlags)(&l->event, GPU(EventDisableTiming)));
    return NULL;
}

const char *ak_nccl_transport_create(struct ncclComm *comm, ak_transport **transport) {
    if (!comm || !transport) return comm ? "transport is NULL" : "comm is NULL";
    link *l = malloc(sizeof *l);
    if (!l) return "no memory for a transport";
    *l = (link){{sizeof l->transport, 0, 0, l, gather, start, NULL, finish}, .comm = comm};
    const char *trouble = connect(l);
    if (trouble)
        ak_nccl_transport_destroy(&l->transport);
    else
        *transport = &l->transport;
    return trouble;
}

void ak_nccl_transport_destroy(ak_transport *transport) {
    if (!transport) return;
    link *l = transport->user;
    if (l->stream) GPU(StreamDestroy)(l->stream);
    if (l->event) GPU(EventDestroy)(l->event);
    GPU(Free)(l->notes);
    free(l);
}
