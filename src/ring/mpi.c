#include <attnkit/mpi.h>

#include <stdbool.h>
#include <stdlib.h>

enum { UNIT = 256 }; // long messages are counted in these, since MPI counts in an int

typedef struct link {
    ak_transport transport;
    const ak_context *context;
    MPI_Comm comm;
    MPI_Datatype unit;
    MPI_Request requests[2];
    bool stages;
    char *pinned;
    uint64_t pinned_bytes, receive_bytes;
    void *receive;
} link;

static const char *explain(int code) {
    static _Thread_local char text[MPI_MAX_ERROR_STRING];
    if (code == MPI_SUCCESS) return NULL;
    MPI_Error_string(code, text, &(int){0});
    return text;
}

static const char *explain_own(ak_status status) { return status == AK_OK ? NULL : ak_last_error(); }

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        const char *trouble = (call);                                                                                  \
        if (trouble) return trouble;                                                                                   \
    } while (0)

static const char *gather(void *user, const void *own, void *all, uint64_t bytes) {
    return explain(MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, ((link *)user)->comm));
}

static const char *start(void *user, const void *send, uint64_t send_bytes, void *receive, uint64_t receive_bytes,
                         void *stream) {
    link *l = user;
    l->receive = receive, l->receive_bytes = receive_bytes;
    if (l->stages && l->pinned_bytes < send_bytes + receive_bytes) {
        ak_free_pinned(l->context, l->pinned);
        l->pinned = NULL, l->pinned_bytes = 0;
        TRY(explain_own(ak_allocate_pinned(l->context, send_bytes + receive_bytes, (void **)&l->pinned)));
        l->pinned_bytes = send_bytes + receive_bytes;
    }
    TRY(explain_own(l->stages ? ak_copy(l->context, l->pinned + receive_bytes, send, send_bytes, stream)
                              : ak_synchronize(l->context, stream)));
    if (l->stages) receive = l->pinned, send = l->pinned + receive_bytes;
    int rank = l->transport.rank, size = l->transport.size;
#define COUNTED(bytes) (int)((bytes) % UNIT ? (bytes) : (bytes) / UNIT), (bytes) % UNIT ? MPI_BYTE : l->unit
    if (receive_bytes)
        TRY(explain(MPI_Irecv(receive, COUNTED(receive_bytes), (rank + size - 1) % size, 0, l->comm, &l->requests[0])));
    return send_bytes ? explain(MPI_Isend(send, COUNTED(send_bytes), (rank + 1) % size, 0, l->comm, &l->requests[1]))
                      : NULL;
}

// Open MPI moves data only inside its calls.
static const char *progress(void *user) {
    return explain(MPI_Testall(2, ((link *)user)->requests, &(int){0}, MPI_STATUSES_IGNORE));
}

static const char *finish(void *user, void *stream) {
    link *l = user;
    TRY(explain(MPI_Waitall(2, l->requests, MPI_STATUSES_IGNORE)));
    return l->stages ? explain_own(ak_copy(l->context, l->receive, l->pinned, l->receive_bytes, stream)) : NULL;
}

static const char *connect(link *l, MPI_Comm comm) {
    TRY(explain(MPI_Comm_dup(comm, &l->comm)));
    TRY(explain(MPI_Comm_set_errhandler(l->comm, MPI_ERRORS_RETURN)));
    TRY(explain(MPI_Comm_rank(l->comm, &l->transport.rank)));
    TRY(explain(MPI_Comm_size(l->comm, &l->transport.size)));
    TRY(explain(MPI_Type_contiguous(UNIT, MPI_BYTE, &l->unit)));
    return explain(MPI_Type_commit(&l->unit));
}

static bool is_running(void) {
    int started, ended;
    return !MPI_Initialized(&started) && !MPI_Finalized(&ended) && started && !ended;
}

const char *ak_mpi_transport_create(const ak_context *context, MPI_Comm comm, int32_t gpu_aware,
                                    ak_transport **transport) {
    if (!is_running()) return "MPI is not initialised, or is finalised";
    if (!transport || comm == MPI_COMM_NULL) return transport ? "comm is MPI_COMM_NULL" : "transport is NULL";
    link *l = malloc(sizeof *l);
    if (!l) return "no memory for a transport";
    *l = (link){{sizeof l->transport, 0, 0, l, gather, start, progress, finish},
                context,
                MPI_COMM_NULL,
                MPI_DATATYPE_NULL,
                {MPI_REQUEST_NULL, MPI_REQUEST_NULL},
                .stages = !gpu_aware && ak_context_backend(context) != AK_BACKEND_CPU};
    const char *trouble = connect(l, comm);
    if (trouble)
        ak_mpi_transport_destroy(&l->transport);
    else
        *transport = &l->transport;
    return trouble;
}

const char *ak_mpi_transport_create_f(const ak_context *context, MPI_Fint comm, int32_t gpu_aware,
                                      ak_transport **transport) {
    return ak_mpi_transport_create(context, is_running() ? MPI_Comm_f2c(comm) : MPI_COMM_NULL, gpu_aware, transport);
}

void ak_mpi_transport_destroy(ak_transport *transport) {
    if (!transport) return;
    link *l = transport->user;
    if (is_running() && l->unit != MPI_DATATYPE_NULL) MPI_Type_free(&l->unit);
    if (is_running() && l->comm != MPI_COMM_NULL) MPI_Comm_free(&l->comm);
    ak_free_pinned(l->context, l->pinned);
    free(l);
}
