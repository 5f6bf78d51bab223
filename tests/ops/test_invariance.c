// Under batch_invariant a sequence's bits depend on neither the threads nor its batch mates, whatever the options, and
// the workspace stays small. An argument sets how many random calls.
// Runs on: every ISA and GPU.
#include "harness/fixture.h"

#include "harness/shapes.h"
#include "harness/sparse.h"

static int rounds;

// ---- Comparing two calls ----

static void run_on(const ak_context *on, const ak_attention_args *args) {
    memory.context = on;
    ak_status status = args->gradients ? arena_both_passes(&memory, args) : arena_attention(&memory, args);
    memory.context = context;
    must(status);
}

enum { RESULTS = 5 }; // out, lse, dq, dk and dv

static void list_results(const ak_attention_args *args, const ak_tensor *results[RESULTS]) {
    static const ak_gradient_args absent;
    const ak_gradient_args *gradients = args->gradients ? args->gradients : &absent;
    results[0] = &args->out;
    results[1] = &args->lse;
    results[2] = &gradients->dq;
    results[3] = &gradients->dk;
    results[4] = &gradients->dv;
}

// The buffers of a call's results, which the next call will overwrite.
typedef struct snapshot {
    char *copies[RESULTS];
} snapshot;

static snapshot take_snapshot(const ak_attention_args *args) {
    const ak_tensor *results[RESULTS];
    list_results(args, results);
    snapshot taken = {0};
    for (int n = 0; n < RESULTS; n++) {
        if (!results[n]->data) continue;
        const buffer *b = buffer_of(&memory, results[n]->data);
        taken.copies[n] = arena_struct(&memory, (size_t)b->bytes);
        memcpy(taken.copies[n], b->host, (size_t)b->bytes);
    }
    return taken;
}

static bool matches_snapshot(const ak_attention_args *args, const snapshot *taken) {
    const ak_tensor *results[RESULTS];
    list_results(args, results);
    for (int n = 0; n < RESULTS; n++) {
        if (!results[n]->data) continue;
        const buffer *b = buffer_of(&memory, results[n]->data);
        if (memcmp(taken->copies[n], b->host, (size_t)b->bytes) != 0) return false;
    }
    return true;
}

// ---- One sequence of a batch, in the same memory ----

// Keeps `count` entries from b of the first axis, unless the tensor is absent or broadcasts along it.
static void keep_entries(ak_tensor *t, int b, int count) {
    if (!t->data || t->shape[0] == 1) return;
    t->data = address_of(t, b, 0, 0, 0);
    t->shape[0] = count;
}

static void keep_sequence(ak_tensor *const *tensors, int b) {
    for (; *tensors; tensors++) keep_entries(*tensors, b, 1);
}
#define KEEP_SEQUENCE(b, ...) keep_sequence((ak_tensor *[]){__VA_ARGS__, NULL}, b)

static ak_attention_args sequence_alone(ak_attention_args a, int b) {
    ak_gradient_args *g = arena_gradients(&memory);
    if (a.gradients) {
        *g = *a.gradients;
        g->dbias = (ak_tensor){0}; // it may be a sum over the batch
        a.gradients = g;
    }
    if (a.layout) {
        ak_layout_args *layout = arena_layout(&memory, 0, 0);
        *layout = *a.layout;
        KEEP_SEQUENCE(b, &layout->blocks, &layout->counts, &layout->indices);
        a.layout = layout;
    }
    // A tighter bound may change the kernel. These options take their shapes from it.
    bool needs_bounds = a.bias.data || a.mask.data || a.layout || a.splash_mask;
    if (a.cu_seqlens_q.data && !needs_bounds) a.max_q_length = sequence_at(&a, b).q_rows;

    KEEP_SEQUENCE(b, &a.q_lengths, &a.kv_lengths, &a.page_table, &a.bias, &a.mask);
    keep_entries(&a.cu_seqlens_q, b, 2);
    keep_entries(&a.cu_seqlens_k, b, 2);
    if (a.k_scale.rank == 2) KEEP_SEQUENCE(b, &a.k_scale);
    if (a.v_scale.rank == 2) KEEP_SEQUENCE(b, &a.v_scale);
    if (!a.cu_seqlens_q.data) {
        KEEP_SEQUENCE(b, &a.q, &a.out, &a.lse, &g->dout, &g->dlse, &g->dq);
        KEEP_SEQUENCE(b, &a.q_positions, &a.q_segment_ids, &a.q_valid, &a.key_limits);
    }
    if (!a.cu_seqlens_k.data) KEEP_SEQUENCE(b, &a.kv_positions, &a.kv_segment_ids, &a.kv_valid);
    if (!a.cu_seqlens_k.data && !a.page_table.data) KEEP_SEQUENCE(b, &a.k, &a.v, &g->dk, &g->dv);
    return a;
}

// Says what changed the bits, or gives NULL. Each later call overwrites the first one's results, or a part of them.
static const char *find_dependence(const ak_attention_args *args, int threads, int b) {
    run_on(context, args);
    snapshot first = take_snapshot(args);
    if (!on_gpu()) {
        const int thread_counts[] = {1, threads};
        for (size_t n = 0; n < COUNT(thread_counts); n++) {
            ak_context *with_threads = context_with_threads(thread_counts[n]);
            run_on(with_threads, args);
            ak_context_destroy(with_threads);
            if (!matches_snapshot(args, &first)) return "the threads";
        }
    }
    ak_attention_args alone = sequence_alone(*args, b);
    run_on(context, &alone);
    return matches_snapshot(args, &first) ? NULL : "the batch mates";
}

// ---- Bits ----

// A task of many heads starts at the first key that any of them sees. Here that is the window's first key for the even
// heads, and a later multiple of 64 for the odd ones.
static void a_splash_mask_for_each_head_under_a_window(void **state) {
    enum { HEADS = 8, KEYS = 2000 };
    const ak_mask_piece early = {.struct_size = sizeof early, .kind = AK_MASK_KEYS, .size = 1100};
    const ak_mask_piece late = {.struct_size = sizeof late, .kind = AK_MASK_NOT, .first = &early};
    const ak_mask_piece all = {.struct_size = sizeof all, .kind = AK_MASK_KEYS, .size = KEYS};
    const ak_mask_piece *pieces[HEADS];
    for (int head = 0; head < HEADS; head++) pieces[head] = head % 2 ? &late : &all;
    scenario s = {.q_length = 1,
                  .kv_length = KEYS,
                  .q_heads = HEADS,
                  .head_size = 128,
                  .features = CAUSAL | LEFT | INVARIANT,
                  .type = AK_F32,
                  .window_left = 1001};
    ak_attention_args args = make_call(&memory, s, 1);
    args.splash_mask = arena_splash(&memory, 1, KEYS, HEADS, pieces);
    assert_null(find_dependence(&args, 8, 0));
    assert_true(worst_error(&memory, &args) <= 1);
}

// Most calls are short ones against many keys, since those are divided in the most ways.
static scenario random_scenario(rng *r) {
    scenario s = {.name = "random", .features = INVARIANT | LSE | F32_OUT};
    bool is_prefill = random_chance(r, 30);
    s.batch = random_int(r, 2, 4);
    s.kv_heads = is_prefill ? random_int(r, 1, 2) : PICK(r, 2, 3, 8);
    s.q_heads = s.kv_heads * PICK(r, 1, 1, 2, 4);
    s.q_length = random_int(r, 1, is_prefill ? 200 : PICK(r, 1, 4, 20));
    s.kv_length = random_int(r, 200, is_prefill ? 500 : 1200);
    s.head_size = PICK(r, 32, 64, 40);
    s.type = (ak_type)PICK(r, AK_F32, AK_F16, AK_BF16, AK_BF16);

    int percent = PICK(r, 5, 15, 30);
    for (int bit = 0; bit < FEATURE_COUNT; bit++) {
        if (random_chance(r, percent)) s.features |= 1u << bit;
    }
    s.features &= ~(unsigned)WORKSPACE;    // its size depends on the threads
    s.features &= ~(unsigned)BY_REMAINDER; // sequence_alone takes entry b of a bias
    if (random_chance(r, 50)) s.features |= CAUSAL;
    if (random_chance(r, 40)) s.features |= LEFT;
    if (random_chance(r, 40)) s.features |= SPLASH;
    if (s.features & LEFT) s.window_left = random_int(r, 0, s.kv_length);
    if (s.features & RIGHT) s.window_right = random_int(r, 0, 100);
    if (random_chance(r, percent)) s.chunk = random_int(r, 1, 600);
    if (random_chance(r, percent)) s.softcap = 20;
    if (random_chance(r, 20)) {
        s.q_block = PICK(r, 1, 7, 64);
        s.kv_block = PICK(r, 16, 48, 128);
        s.block_percent = random_int(r, 0, 100);
        s.layout_heads = random_int(r, FOR_EACH_HEAD, SHARED_BY_ALL);
    }
    if (random_chance(r, 10)) s.dropout = 0.3f;
    s.backward = random_chance(r, 15);
    if (!s.backward && !(s.features & PACKED_K) && random_chance(r, 30)) s.page_size = PICK(r, 1, 7, 16, 256);
    if (s.page_size && random_chance(r, 30)) s.hidden_percent = 20;
    return s;
}

static void random_calls_keep_their_bits(void **state) {
    for (int seed = 0; seed < rounds; seed++) {
        rng r = {(uint64_t)seed};
        scenario s = random_scenario(&r);
        ak_attention_args args = make_call(&memory, s, (uint64_t)seed);
        int b = s.dropout > 0 ? 0 : random_int(&r, 0, s.batch - 1); // dropout's pattern depends on the index
        const char *cause = find_dependence(&args, PICK(&r, 3, 8, 64), b);
        if (cause) {
            fail_msg("seed %d, on %s: %s change the bits (%s B%d S%d/%d H%d/%d D%d, features %#x)", seed,
                     kernel_for(&args), cause, type_name(s.type), s.batch, s.q_length, s.kv_length, s.q_heads,
                     s.kv_heads, s.head_size, s.features);
        }
        arena_free(&memory);
    }
}

// ---- Memory ----

static uint64_t workspace_size_of(const ak_attention_args *args) {
    uint64_t size;
    must(ak_attention_query(context, args, &size, NULL));
    return size;
}

// Without max_q_length and max_kv_length, any one sequence might have all the tokens.
static void many_short_sequences_need_little_workspace(void **state) {
    scenario s = {.batch = 4096,
                  .q_length = 4,
                  .q_heads = 32,
                  .kv_heads = 8,
                  .head_size = 128,
                  .features = CAUSAL | PACKED | INVARIANT,
                  .type = AK_BF16};
    attention_shapes call;
    make_attention_shapes(&call, with_defaults(s), NULL_ADDRESSES);
    call.args.max_q_length = 0;
    call.args.max_kv_length = 0;
    uint64_t out_bytes = (uint64_t)bytes_of(AK_BF16, 4096 * 4 * 32 * 128);
    assert_in_range(workspace_size_of(&call.args), 0, 4 * out_bytes);
}

// The CPU reuses its memory for partial results. All of these at once would take 131 MB.
static void many_long_sequences_take_turns_in_the_workspace(void **state) {
    if (on_gpu()) skip();
    enum { BATCH = 1000, QUERIES = 16, HEADS = 8, KEYS = 8192, CHANNELS = 4 };
    scenario s = {.batch = BATCH,
                  .q_length = QUERIES,
                  .kv_length = 1,
                  .q_heads = HEADS,
                  .kv_heads = 1,
                  .head_size = CHANNELS,
                  .features = INVARIANT,
                  .type = AK_F32};
    ak_attention_args args = make_call(&memory, s, 2);
    // All sequences share one cache, of which each sees 16 keys in every 1024.
    args.k = arena_random_tensor(&memory, &(rng){1}, AK_F32, SHAPE(1, KEYS, 1, CHANNELS));
    args.k.shape[0] = BATCH;
    args.k.stride[0] = 0;
    args.v = args.k;
    ak_layout_args *layout = arena_layout(&memory, QUERIES, 16);
    layout->blocks = arena_tensor(&memory, AK_BOOL, SHAPE(1, 1, 1, KEYS / 16));
    for (int n = 0; n < KEYS / 16; n++) ((char *)layout->blocks.data)[n] = (char)(n % 64 == 0);
    args.layout = layout;

    args.workspace_size = workspace_size_of(&args);
    assert_in_range(args.workspace_size, 0, 100 << 20);
    args.workspace = arena_bytes(&memory, (int64_t)args.workspace_size);
    attend(&args);
    snapshot together = take_snapshot(&args);
    for (int b = 0; b < BATCH; b++) {
        ak_attention_args alone = args;
        KEEP_SEQUENCE(b, &alone.q, &alone.k, &alone.v, &alone.out);
        attend(&alone);
    }
    assert_true(matches_snapshot(&args, &together));
}

int main(int argc, char **argv) {
    rounds = int_argument(argc, argv, 1, is_emulated() ? 15 : 150);
    const struct CMUnitTest tests[] = {
        TEST(a_splash_mask_for_each_head_under_a_window),
        TEST(random_calls_keep_their_bits),
        TEST(many_short_sequences_need_little_workspace),
        TEST(many_long_sequences_take_turns_in_the_workspace),
    };
    return RUN_TESTS(tests);
}
