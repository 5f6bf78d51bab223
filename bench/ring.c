// The bench's ring mode. Under mpirun, it times one shape in zigzag shards, and then whole on rank 0 with all ranks'
// threads.
#include "options.h"

#include <attnkit/mpi.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ROUNDS = 5, CHECKED_ROWS = 8 };

// Waiting in MPI would take a core from the rank that is being timed.
static void sleep_until_all_arrive(void) {
    MPI_Request barrier;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), !done;) usleep(1000);
}

// mpirun binds a rank to its own cores. Rank 0 would crowd all ranks' threads onto those, and flatter the ring.
static bool unbind(void) {
    cpu_set_t every_core;
    memset(&every_core, 0xff, sizeof every_core);
    return sched_setaffinity(0, sizeof every_core, &every_core) == 0;
}

static double seconds_of(const ak_context *context, const ak_attention_args *args) {
    double start = MPI_Wtime();
    must(ak_flash_attention(context, args));
    must(ak_synchronize(context, NULL));
    return MPI_Wtime() - start;
}

static ak_tensor move_shard(arena *memory, ak_tensor whole, const ak_span *spans, int32_t tokens) {
    ak_shard_args args = {
        sizeof args, whole,
        arena_tensor(memory, (ak_type)whole.type, SHAPE(whole.shape[0], tokens, whole.shape[2], whole.shape[3])),
        .spans = {spans[0], spans[1]}};
    TO_DEVICE(memory, &args.shard);
    must(ak_shard(memory->context, &args));
    return args.shard;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    options o = parse_options(argc, argv);
    if (o.shape.backward) return fputs("attnkit-bench-ring: --backward is not timed in a ring\n", stderr), 2;
    if (o.filter || o.longer > 1)
        return fputs("attnkit-bench-ring: --case and --longer are for the suite\n", stderr), 2;
    if (!unbind()) return perror("attnkit-bench-ring: sched_setaffinity"), 1;
    if (!o.context.threads) o.context.threads = 1;
    ak_context *own, *all;
    ak_transport *transport;
    must(ak_context_create(&o.context, &own));
    const char *trouble = ak_mpi_transport_create(own, MPI_COMM_WORLD, 0, &transport);
    if (trouble) return fprintf(stderr, "attnkit-bench-ring: %s\n", trouble), 1;
    o.context.threads *= transport->size;
    must(ak_context_create(&o.context, &all));

    if (!o.shape.type) o.shape.type = ak_context_backend(own) == AK_BACKEND_CPU ? AK_F32 : AK_BF16;
    arena memory = {.context = own};
    ak_attention_args given = make_call(&memory, o.shape, 1), whole = on_device(&memory, given), part = whole;
    ak_ring_args ring = {sizeof ring, .transport = transport};
    int32_t rows, keys;
    must(ak_shard_spans(AK_SHARD_ZIGZAG, (int32_t)whole.q.shape[1], transport->rank, transport->size, ring.q_spans,
                        &rows));
    must(ak_shard_spans(AK_SHARD_ZIGZAG, (int32_t)whole.k.shape[1], transport->rank, transport->size, ring.kv_spans,
                        &keys));
    arena_upload(&memory);
    part.q = move_shard(&memory, whole.q, ring.q_spans, rows),
    part.out = move_shard(&memory, whole.out, ring.q_spans, rows);
    part.k = move_shard(&memory, whole.k, ring.kv_spans, keys),
    part.v = move_shard(&memory, whole.v, ring.kv_spans, keys);
    part.ring = &ring;

    seconds_of(own, &part);
    must(ak_unshard(own, &(ak_shard_args){sizeof(ak_shard_args), whole.out, part.out,
                                          .spans = {ring.q_spans[0], ring.q_spans[1]}}));
    arena_download(&memory);
    for (int n = 0; n < CHECKED_ROWS; n++) {
        ak_span span = ring.q_spans[n % 2];
        if (span.length && row_error(&given, sequence_at(&given, 0), span.start + span.length / CHECKED_ROWS * n,
                                     n % o.shape.q_heads) > 1)
            return fputs("attnkit-bench-ring: the result is wrong\n", stderr), 1;
    }

    double in_ring = INFINITY, alone = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        sleep_until_all_arrive();
        in_ring = fmin(in_ring, seconds_of(own, &part));
        if (!transport->rank) alone = fmin(alone, seconds_of(all, &whole));
    }
    if (!transport->rank)
        printf(o.json ? "{\"ranks\": %d, \"ring_ms\": %.6g, \"flash_ms\": %.6g, \"ratio\": %.3f}\n"
                      : "%d ranks: ring %.6g ms, flash %.6g ms, ratio of speeds %.3f\n",
               transport->size, in_ring * 1e3, alone * 1e3, alone / in_ring);
    ak_mpi_transport_destroy(transport);
    return MPI_Finalize();
}
