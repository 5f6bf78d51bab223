// Ring attention over real MPI processes, against float64 on the whole sequence. The argument is the ring's size.
// Runs on: the targets that CMakeLists.txt names.
#include "harness/gradients.h"
#include "harness/ramp.h"
#include "harness/shards.h"
#include "harness/transport.h"

#include <attnkit/mpi.h>

static ak_transport spy; // the real transport, but it counts what is sent
static uint64_t sent_bytes;

static const char *count_and_start(void *user, const void *send, uint64_t send_bytes, void *receive,
                                   uint64_t receive_bytes, void *stream) {
    sent_bytes += send_bytes;
    return transport->start(user, send, send_bytes, receive, receive_bytes, stream);
}

static ak_attention_args local_part(ak_attention_args whole, sharding how) {
    return shard_call(&memory, whole, how, &spy);
}

static bool is_last_rank(void) { return transport->rank + 1 == transport->size; }

static ak_status call(const ak_attention_args *a) {
    return arena_call(&memory, a->gradients ? ak_attention_backward : ak_ring_attention, context, a);
}

// Through the library's ak_unshard, which this tests too.
static void unshard_result(ak_tensor whole, ak_tensor shard, const ak_span *spans) {
    if (whole.rank == 3) { // an lse, whose heads may be strided, becomes rows of one value
        whole.rank = shard.rank = 4;
        whole.shape[3] = shard.shape[3] = 1;
    }
    ak_shard_args args = {.struct_size = sizeof args, .whole = whole, .shard = shard, .spans = {spans[0], spans[1]}};
    TO_DEVICE(&memory, &args.whole, &args.shard);
    must(ON_DEVICE(&memory, ak_unshard(context, &args)));
}

// Makes this rank's part of the call, and returns the worst error of its rows.
static double forward_error(const ak_attention_args *whole, sharding how) {
    ak_attention_args local = local_part(*whole, how);
    if (call(&local) != AK_OK) fail_msg("%s", ak_last_error());
    const ak_span *spans = local.ring->q_spans;
    unshard_result(whole->out, local.out, spans);
    if (whole->lse.data) unshard_result(whole->lse, local.lse, spans);

    double worst = 0;
    for (int b = 0; b < sequence_count(whole); b++) {
        sequence s = sequence_at(whole, b);
        for (const ak_span *span = spans; span < spans + AK_MAX_SPANS; span++) {
            for (int i = span->start; i < span->start + span->length; i++) {
                for (int head = 0; head < head_count(&whole->q); head++) {
                    worst = fmax(worst, row_error(whole, s, i, head));
                }
            }
        }
    }
    return worst;
}

// Gives every rank all ranks' rows. The rows of others are still wiped to all ones, so a bitwise AND does it.
static void gather_rows(const ak_tensor *whole, const ak_tensor *local, const ak_span *spans) {
    const buffer *b = buffer_of(&memory, whole->data);
    unshard(whole, local, TOKEN_AXIS, spans);
    MPI_Allreduce(MPI_IN_PLACE, b->host, (int)b->bytes, MPI_BYTE, MPI_BAND, MPI_COMM_WORLD);
}

// Sums dsinks or dbias over the ranks.
static void add_shares(const ak_tensor *whole, const ak_tensor *local, const ak_span *spans) {
    if (!whole->data) return;
    size_t bytes = buffer_bytes(whole);
    if (local->data != whole->data) {
        memset(whole->data, 0, bytes);
        unshard(whole, local, BIAS_QUERY_AXIS, spans);
    }
    MPI_Allreduce(MPI_IN_PLACE, whole->data, (int)(bytes / sizeof(float)), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

// Rank 0 checks the gradients of all.
static double backward_error(const ak_attention_args *whole, sharding how) {
    ak_attention_args forward = *whole;
    forward.gradients = NULL;
    attend(&forward);
    ak_attention_args local = local_part(*whole, how);
    if (call(&local) != AK_OK) fail_msg("%s", ak_last_error());

    const ak_gradient_args *all = whole->gradients;
    const ak_gradient_args *part = local.gradients;
    gather_rows(&all->dq, &part->dq, local.ring->q_spans);
    gather_rows(&all->dk, &part->dk, local.ring->kv_spans);
    gather_rows(&all->dv, &part->dv, local.ring->kv_spans);
    add_shares(&all->dsinks, &part->dsinks, local.ring->q_spans);
    add_shares(&all->dbias, &part->dbias, local.ring->q_spans);
    return transport->rank == 0 ? worst_gradient_error(&memory, whole) : 0;
}

static scenario random_ring(rng *r, sharding how) {
    const unsigned not_in_a_ring = PACKED | WORKSPACE | SPLASH;
    scenario s = {.q_heads = 4};
    s.batch = random_int(r, 1, 2);
    int max_q_length = how == SHARED_QUERIES ? 4 : PICK(r, 9, 300);
    s.q_length = random_int(r, 2, max_q_length);
    s.kv_length = random_int(r, 2, 400);
    s.kv_heads = PICK(r, 1, 2, 4);
    s.head_size = PICK(r, 32, 64);
    for (int bit = 0; bit < FEATURE_COUNT; bit++) {
        unsigned feature = 1u << bit;
        if (random_chance(r, feature & (CAUSAL | LSE) ? 60 : 13)) s.features |= feature;
    }
    s.features &= ~not_in_a_ring;
    s.type = (ak_type)random_int(r, AK_F32, AK_BF16);
    s.k_type = (ak_type)PICK(r, AK_NONE, AK_NONE, AK_NONE, AK_NONE, AK_Q8_0, AK_Q5_1);
    if (s.features & LEFT) s.window_left = random_int(r, 0, 99);
    s.chunk = PICK(r, 0, 0, 0, 70);
    s.causal_block = PICK(r, 0, 0, 0, 30);
    s.q_offset = PICK(r, 0, 0, -9);
    s.softcap = (float)PICK(r, 0, 0, 5);
    s.dropout = (float)PICK(r, 0, 0, 1) / 4;
    return s;
}

static void random_rings_match_float64(void **state) {
    enum { FORWARD_ROUNDS = 80, BACKWARD_ROUNDS = 40 };
    for (uint64_t seed = 0; seed < FORWARD_ROUNDS + BACKWARD_ROUNDS; seed++) {
        bool backward = seed >= FORWARD_ROUNDS;
        sharding last = backward ? UNEVEN : SHARED_QUERIES;
        sharding how = (sharding)(seed % (last + 1));
        scenario s = random_ring(&(rng){seed}, how);
        if (backward) {
            s.backward = true;
            s.k_type = AK_NONE;
            if (seed % 4 == 0) s.features |= BIAS | SINKS;
        }
        ak_attention_args whole = make_call(&memory, s, seed);
        double error = backward ? backward_error(&whole, how) : forward_error(&whole, how);
        if (!(error <= 1)) fail_msg("seed %d: %g times the allowed error (features %#x)", (int)seed, error, s.features);
        arena_free(&memory);
    }
}

// A ring zeroes dbias itself before its blocks add to it. Each rank here is a ring of one.
static void dbias_may_be_transposed(void **state) {
    enum { BATCH = 2, HEADS = 2, QUERIES = 5, KEYS = 7 };
    scenario s = {.batch = BATCH, .q_length = QUERIES, .kv_length = KEYS, .q_heads = HEADS, .head_size = 32};
    s.type = AK_F32;
    s.backward = true;
    ak_attention_args args = make_call(&memory, s, 1);
    args.bias = arena_random_tensor(&memory, &(rng){1}, AK_F32, SHAPE(BATCH, HEADS, QUERIES, KEYS));
    ak_tensor dbias = arena_tensor(&memory, AK_F32, SHAPE(BATCH, HEADS, QUERIES, KEYS));
    dbias.stride[2] = sizeof(float);
    dbias.stride[3] = QUERIES * sizeof(float);
    ((ak_gradient_args *)args.gradients)->dbias = dbias;
    args.ring = &(ak_ring_args){.struct_size = sizeof(ak_ring_args)};
    must(arena_both_passes(&memory, &args));
    assert_true(worst_gradient_error(&memory, &args) <= 1);
}

// A quarter of what f32 is allowed, at every size of ring.
static void error_does_not_grow(void **state) {
    scenario s = {.q_length = 64, .kv_length = 2048, .q_heads = 2, .head_size = 64, .type = AK_F32};
    ak_attention_args whole = make_call(&memory, s, 1);
    assert_true(forward_error(&whole, ZIGZAG) < 0.25);
}

static void expect_all_local_rows(const ak_attention_args *whole, sharding how, double expected) {
    ak_attention_args local = local_part(*whole, how);
    must(call(&local));
    for (int i = 0; i < local.q.shape[1]; i++) expect_out(&local, 0, i, 0, expected);
}

static void known_answers(void **state) {
    enum { KEYS = 1024 };
    for (sharding how = CONTIGUOUS; how <= SHARED_QUERIES; how++) {
        // A sink counts once, and weighs as much as the four visible keys.
        ak_attention_args a = ramp(AK_BF16, 8, KEYS);
        set_values(&a, 1, 0, 0);
        a.sinks = tensor_of(AK_F32, SHAPE(1), VALUES(log(4)));
        a.kv_valid = arena_tensor(&memory, AK_BOOL, SHAPE(1, KEYS));
        memset(a.kv_valid.data, 0, KEYS - 4);
        expect_all_local_rows(&a, how, 0.5);

        // Partial results keep more than bf16's precision, and a huge bias does not swallow the logarithms of their
        // sums.
        a.sinks = a.kv_valid = (ak_tensor){0};
        a.bias = tensor_of(AK_F32, SHAPE(1, 1, 1, 1), VALUES(-1e30));
        for (int j = 0; j < KEYS; j++) {
            set_row(&a.v, address_of(&a.v, 0, j, 0, 0), j < KEYS / 2 ? 256 + j % 2 * 2 : -256);
        }
        expect_all_local_rows(&a, how, 0.5);
        arena_free(&memory);
    }
}

// The window is one shard long, so only the next rank needs this one's K and V.
static void a_shard_goes_no_further_than_it_is_seen(void **state) {
    enum { TOKENS = 64, SIZE = 64 };
    scenario s = {.q_length = TOKENS * transport->size,
                  .head_size = SIZE,
                  .features = CAUSAL | LEFT,
                  .type = AK_F32,
                  .window_left = TOKENS};
    ak_attention_args whole = make_call(&memory, s, 1);
    sent_bytes = 0;
    assert_true(forward_error(&whole, CONTIGUOUS) <= 1);
    assert_int_equal(sent_bytes, is_last_rank() ? 0 : 2 * sizeof(float[TOKENS][SIZE]));
}

// `change` is a statement that breaks the valid arguments `a`, on the last rank alone.
#define REFUSED(change, words)                                                                                         \
    do {                                                                                                               \
        ak_attention_args valid = local_part(ramp(AK_F16, 64, 64), CONTIGUOUS);                                        \
        ak_attention_args a = valid;                                                                                   \
        if (is_last_rank()) {                                                                                          \
            change;                                                                                                    \
        }                                                                                                              \
        expect_message(call(&a), AK_INVALID, words);                                                                   \
        assert_true(is_wiped(&memory, &valid.out));                                                                    \
        arena_free(&memory);                                                                                           \
    } while (0)
#define RING ((ak_ring_args *)a.ring)

static void one_rank_s_mistake_reaches_all(void **state) {
    REFUSED(a.scale = NAN, "scale is nan");
    REFUSED(a.k.data = NULL, "k.data is NULL");
    REFUSED(RING->kv_spans[0].length++, "kv_spans has");
    REFUSED(RING->q_spans[0].start++, "q_spans leave out token");
    if (transport->size == 1) return;
    REFUSED(a.causal = 1, "the ranks disagree on causal");
    REFUSED(a.seed = 5, "the ranks disagree on seed");
    REFUSED(a.kv_lengths = tensor_of(AK_I32, SHAPE(1), VALUES(3)), "the ranks disagree on kv_lengths");
    REFUSED(RING->kv_spans[0].start--, "kv_spans overlap");
}

// Every receive is too short for its message, which MPI reports.
static const char *start_badly(void *user, const void *send, uint64_t send_bytes, void *receive, uint64_t receive_bytes,
                               void *stream) {
    return transport->start(user, send, 2, receive, 1, stream);
}

static void a_transport_s_failure_is_a_status(void **state) {
    if (transport->size == 1) skip();
    ak_attention_args a = local_part(ramp(AK_F32, 64, 64), CONTIGUOUS);
    spy.start = start_badly;
    expect_message(call(&a), AK_DEVICE_FAILURE, "the transport failed: MPI_ERR");
    assert_true(is_wiped(&memory, &a.out));
}

int main(int argc, char **argv) {
    open_test_context();
    MPI_Init(&argc, &argv);
    setenv("CMOCKA_TEST_ABORT", "1", 1); // the other ranks would wait for one that goes on to the next test
    const char *error = ak_mpi_transport_create(context, MPI_COMM_WORLD, 0, &transport);
    if (!error && transport->size != int_argument(argc, argv, 1, 0)) error = "the ring has another size";
    if (error) {
        puts(error);
        return EXIT_FAILURE;
    }
    spy = *transport;
    spy.start = count_and_start;
    const struct CMUnitTest tests[] = {TRANSPORT_TESTS,
                                       TEST(random_rings_match_float64),
                                       TEST(dbias_may_be_transposed),
                                       TEST(error_does_not_grow),
                                       TEST(known_answers),
                                       TEST(a_shard_goes_no_further_than_it_is_seen),
                                       TEST(one_rank_s_mistake_reaches_all),
                                       TEST(a_transport_s_failure_is_a_status)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    ak_mpi_transport_destroy(transport);
    close_test_context(NULL);
    MPI_Finalize();
    return failures;
}
