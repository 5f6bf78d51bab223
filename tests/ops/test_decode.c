// Known answers for decode over paged caches, and for split-KV.
// Runs on: every ISA and GPU.
#include "harness/ramp.h"

// Its cache could hold three keys more than it does. A `page_size` of 0 gives an unpaged one.
static ak_attention_args paged_ramp(ak_type type, int rows, int length, int page_size) {
    scenario s = {.q_length = rows,
                  .kv_length = length + 3,
                  .features = KV_LENGTHS,
                  .type = type,
                  .page_size = page_size,
                  .kv_lengths = &length};
    return ramp_of(s);
}

// The harness leaves NaN in every slot that is not in use.
static void nan_in_unused_slots(void **state) {
    EACH_TYPE_AND_HEIGHT (type, rows) {
        for (int page_size = 0; page_size <= 4; page_size += 4) {
            ak_attention_args a = paged_ramp(type, rows, 13, page_size);
            expect_all_rows(&a, 6);
            arena_free(&memory);
        }
    }
}

// The window lies in the last of four pages. The other three entries name the pool's spare page, which holds NaN.
static void freed_pages(void **state) {
    EACH_FLOAT (type) {
        ak_attention_args a = paged_ramp(type, 1, 64, 16);
        int32_t *table = a.page_table.data;
        int32_t spare = (0 + 1 + 2 + 3 + 4) - (table[0] + table[1] + table[2] + table[3]);
        table[0] = table[1] = table[2] = spare;
        a.window_left = 7;
        a.has_window_right = 1;
        expect_all_rows(&a, 59.5);
    }
}

static void large_page_ids(void **state) {
    enum { LAST_PAGE = 65536, PAGE_STRIDE = 65536 }; // so the last page lies 2^32 values after the first
    EACH_TYPE_AND_HEIGHT (type, rows) {
        ak_attention_args a = ramp(type, rows, 1);
        int64_t page_bytes = bytes_of(type, PAGE_STRIDE);
        char *pages = arena_segments(&memory, 2, LAST_PAGE * page_bytes, 1024);
        a.k = ak_dense_tensor(pages, type, SHAPE(LAST_PAGE + 1, 1, 1, CHANNELS));
        a.k.stride[0] = page_bytes;
        a.v = a.k;
        set_row(&a.v, address_of(&a.v, 0, 0, 0, 0), 3);
        set_row(&a.v, address_of(&a.v, LAST_PAGE, 0, 0, 0), 7);
        a.page_table = tensor_of(AK_I32, SHAPE(1, 1), VALUES(LAST_PAGE));
        a.kv_lengths = tensor_of(AK_I32, SHAPE(1), VALUES(1));
        expect_all_rows(&a, 7);
        arena_free(&memory);
    }
}

static void attend_with(int threads, const ak_attention_args *a) {
    ak_context *with_threads = context_with_threads(threads);
    memory.context = with_threads;
    attend(a);
    memory.context = context;
    ak_context_destroy(with_threads);
}

// The sink weighs as much as the four visible keys. A mask hides the others, so that every KV split still exists.
static void a_sink_counts_once(void **state) {
    EACH_FLOAT (type) {
        for (int threads = 1; threads <= 8; threads *= 2) {
            ak_attention_args a = ramp(type, 1, 1024 * threads);
            set_values(&a, 1, 0, 0);
            a.sinks = tensor_of(AK_F32, SHAPE(1), VALUES(log(4)));
            a.kv_valid = arena_tensor(&memory, AK_BOOL, SHAPE(1, 1024 * threads));
            memset(a.kv_valid.data, 0, (size_t)(1024 * threads - 4));
            attend_with(threads, &a);
            expect_out(&a, 0, 0, 0, 0.5);
            arena_free(&memory);
        }
    }
}

// Far fewer KV tiles are visible than there are splits, so most splits have no keys.
static void empty_splits_add_nothing(void **state) {
    enum { KEYS = 8192, VISIBLE_KEYS = 200 };
    EACH_TYPE_AND_HEIGHT (type, rows) {
        ak_attention_args a = ramp(type, rows, KEYS);
        a.kv_valid = arena_tensor(&memory, AK_BOOL, SHAPE(1, KEYS));
        memset((char *)a.kv_valid.data + VISIBLE_KEYS, 0, KEYS - VISIBLE_KEYS);
        expect_all_rows(&a, (VISIBLE_KEYS - 1) / 2.0);
        arena_free(&memory);
    }
}

// The first half of the values averages 257, which bf16 cannot hold, and the second -256.
static void partial_results_keep_their_precision(void **state) {
    ak_attention_args a = ramp(AK_BF16, 1, 8192);
    for (int j = 0; j < 8192; j++) set_row(&a.v, address_of(&a.v, 0, j, 0, 0), j < 4096 ? 256 + j % 2 * 2 : -256);
    expect_all_rows(&a, 0.5);
}

static void a_huge_bias_does_not_swallow_the_sums(void **state) {
    EACH_FLOAT (type) {
        ak_attention_args a = ramp(type, 1, 4200); // the last split is shorter
        set_values(&a, 0, 1.0 / 8, 0);
        a.bias = tensor_of(AK_F32, SHAPE(1, 1, 1, 1), VALUES(-1e30));
        expect_all_rows(&a, 4199 / 16.0);
    }
}

// A call with only the first sequence of another, and unpaged copies of its keys and values.
static ak_attention_args first_alone(const ak_attention_args *all) {
    sequence s = sequence_at(all, 0);
    scenario alone = {.q_length = s.q_length,
                      .kv_length = s.kv_length,
                      .q_heads = 8,
                      .kv_heads = 2,
                      .head_size = 64,
                      .features = CAUSAL | INVARIANT | F32_OUT,
                      .type = (ak_type)all->q.type,
                      .k_type = (ak_type)all->k.type};
    ak_attention_args a = make_call(&memory, alone, 1);
    memcpy(a.q.data, all->q.data, (size_t)(s.q_length * a.q.stride[1]));
    for (int j = 0; j < s.kv_length; j++) {
        memcpy(address_of(&a.k, 0, j, 0, 0), key_row(all, &all->k, s, j, 0), (size_t)a.k.stride[1]);
        memcpy(address_of(&a.v, 0, j, 0, 0), key_row(all, &all->v, s, j, 0), (size_t)a.v.stride[1]);
    }
    return a;
}

// With batch_invariant, a sequence's bits depend neither on its batch, nor on the page size, nor on the thread count.
static void batch_mates_change_no_bit(void **state) {
    enum { BATCH = 64, FIRST_KV_LENGTH = 8192 };
    const int threads[] = {1, 2, 7};
    const int page_sizes[] = {16, 3, 256};
    const int first_q_lengths[] = {1, 3, 9, PREFILL_ROWS};
    int q_lengths[BATCH];
    int kv_lengths[BATCH] = {FIRST_KV_LENGTH};
    for (int b = 1; b < BATCH; b++) {
        q_lengths[b] = b % 9 ? 1 : b + 2;
        kv_lengths[b] = 100 + 9 * b;
    }
    EACH_FLOAT (type) {
        for (size_t n = 0; n < COUNT(first_q_lengths); n++) {
            size_t variant = (n + type) % 3;
            if (is_emulated() && variant != 0) continue;
            q_lengths[0] = first_q_lengths[n];
            scenario s = {.batch = BATCH,
                          .q_length = PREFILL_ROWS,
                          .kv_length = FIRST_KV_LENGTH,
                          .q_heads = 8,
                          .kv_heads = 2,
                          .head_size = 64,
                          .features = CAUSAL | INVARIANT | F32_OUT | PACKED_Q,
                          .type = type,
                          .k_type = variant == 0 ? AK_Q8_0 : type,
                          .page_size = page_sizes[n % 3],
                          .q_lengths = q_lengths,
                          .kv_lengths = kv_lengths};
            ak_attention_args all = make_call(&memory, s, 1);
            ak_attention_args alone = first_alone(&all);
            attend_with(threads[variant], &all);
            attend_with(threads[(variant + 1) % 3], &alone);
            assert_memory_equal(all.out.data, alone.out.data, (size_t)(q_lengths[0] * all.out.stride[0]));
            assert_true(worst_error(&memory, &alone) <= 1);
            arena_free(&memory);
        }
    }
}

// A GPU converts a compressed cache before prefill where a copy fits the workspace, and as it loads where none does.
static void a_generous_page_table_changes_no_bit(void **state) {
    const ak_type caches[] = {AK_FP8_E4M3, AK_Q8_0, AK_Q4_0};
    const int kv_lengths[] = {300, 170};
    for (ak_type type = AK_F16; type <= AK_BF16; type++) {
        for (size_t n = 0; n < COUNT(caches); n++) {
            scenario s = {CASE_COLUMNS("", 2, 40, 1 << 20, 2, 2, 96), .type = type, .k_type = caches[n]};
            s.features = CAUSAL | INVARIANT | F32_OUT;
            s.page_size = 128;
            s.kv_lengths = kv_lengths;
            ak_attention_args generous = make_call(&memory, s, 1);
            ak_attention_args tight = generous;
            tight.max_kv_length = 300;
            tight.out = arena_copy(&memory, generous.out);
            attend(&generous);
            attend(&tight);
            assert_memory_equal(generous.out.data, tight.out.data, (size_t)(s.batch * tight.out.stride[0]));
            assert_true(worst_error(&memory, &generous) <= 1);
            arena_free(&memory);
        }
    }
}

// A GPU counts the splits that have ended in the workspace. Between two calls, others may write any part of it.
static void a_used_workspace_serves_again(void **state) {
    enum { BATCH = 3, KEYS = 2000 };
    const int full[BATCH] = {KEYS, KEYS, KEYS};
    const size_t overwritten_bytes[] = {0, 0, 1, 2, 1024, 0};
    scenario s = {CASE_COLUMNS("", BATCH, 1, KEYS, 4, 2, 64), .type = AK_F16, .kv_lengths = full};
    s.features = KV_LENGTHS | WORKSPACE;
    ak_attention_args a = make_call(&memory, s, 1);
    rng r = {1};
    for (size_t n = 0; n < COUNT(overwritten_bytes); n++) {
        char *aligned = (char *)a.workspace + -(uintptr_t)a.workspace % 256; // where the library starts
        memset(aligned, 1, overwritten_bytes[n]);
        for (int b = 0; b < BATCH; b++) ((int32_t *)a.kv_lengths.data)[b] = random_int(&r, KEYS / 2, KEYS);
        attend(&a);
        assert_true(worst_error(&memory, &a) <= 1);
    }
}

static void dispatch_picks_the_decode_kernel(void **state) {
    EACH_FLOAT (type) {
        const ak_type caches[] = {CACHE_TYPES};
        for (size_t n = 0; n < COUNT(caches); n++) {
            scenario s = {.batch = 2,
                          .q_length = 1,
                          .kv_length = 300,
                          .q_heads = 8,
                          .kv_heads = 2,
                          .head_size = 128,
                          .type = type,
                          .k_type = caches[n],
                          .page_size = 16};
            ak_attention_args a = make_call(&memory, s, 1);
            assert_non_null(strstr(kernel_for(&a), "decode"));
            arena_free(&memory);
        }
    }
}

static void every_fp8_code_comes_through(void **state) {
    EACH_TYPE_AND_HEIGHT (type, rows) {
        scenario s = {
            .q_length = rows, .kv_length = 1, .q_heads = 4, .head_size = 64, .type = type, .k_type = AK_FP8_E4M3};
        ak_attention_args a = make_call(&memory, s, 1);
        for (int code = 0; code < 256; code++) ((unsigned char *)a.v.data)[code] = (unsigned char)code;
        attend(&a);
        double stored[256], got[256];
        decode_row(AK_FP8_E4M3, a.v.data, 256, stored);
        decode_row(type, a.out.data, 256, got);
        for (int code = 0; code < 256; code++) {
            if (isnan(stored[code])) {
                assert_true(isnan(got[code]));
            } else {
                expect_near(got[code], stored[code], type);
            }
        }
    }
}

// A kernel may multiply a quantised cache in f16, but bf16 queries can lie outside f16's range.
static void queries_beyond_f16(void **state) {
    for (int power = -40; power <= 40; power += 80) {
        scenario s = {.q_length = 1,
                      .kv_length = 300,
                      .q_heads = 4,
                      .kv_heads = 1,
                      .head_size = 64,
                      .type = AK_BF16,
                      .k_type = AK_Q8_0,
                      .scale = ldexpf(0.125f, -power)};
        ak_attention_args a = make_call(&memory, s, 1);
        for (int i = 0; i < 4 * 64; i++) ((uint16_t *)a.q.data)[i] += (uint16_t)(power * 128); // adds to the exponent
        attend(&a);
        assert_true(worst_error(&memory, &a) <= 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(nan_in_unused_slots),
        TEST(freed_pages),
        TEST(large_page_ids),
        TEST(a_sink_counts_once),
        TEST(empty_splits_add_nothing),
        TEST(partial_results_keep_their_precision),
        TEST(a_huge_bias_does_not_swallow_the_sums),
        TEST(batch_mates_change_no_bit),
        TEST(a_generous_page_table_changes_no_bit),
        TEST(a_used_workspace_serves_again),
        TEST(dispatch_picks_the_decode_kernel),
        TEST(every_fp8_code_comes_through),
        TEST(queries_beyond_f16),
    };
    return RUN_TESTS(tests);
}
