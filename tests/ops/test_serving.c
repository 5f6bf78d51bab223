// Writing to a cache, and merging results.
// Runs on: one CPU and the GPUs.
#include "harness/ramp.h"

// ---- Writing to a cache ----

enum { PAGE_SIZE = 4 };

static ak_status write_cache(ak_cache_args a) {
    a.struct_size = sizeof a;
    TO_DEVICE(&memory, &a.k, &a.v, &a.k_cache, &a.v_cache, &a.slots, &a.k_scale, &a.v_scale);
    return ON_DEVICE(&memory, ak_write_cache(memory.context, &a));
}

// Wipes the cache's row once it is checked.
static void expect_stored(const ak_tensor *rows, int token, const ak_tensor *cache, int slot, int head, double scale) {
    char *stored = address_of(cache, slot / PAGE_SIZE, slot % PAGE_SIZE, head, 0);
    const char *given = address_of(rows, token, head, 0, 0);
    assert_true(is_rounded((ak_type)rows->type, given, (ak_type)cache->type, stored, row_size(cache), scale));
    wipe_row(cache, stored);
}

static void rows_reach_their_slots_and_no_others(void **state) {
    enum { TOKENS = 5, HEADS = 2, PAGES = 3, HEAD_SIZE = 96, VALUE_SIZE = 32 };
    const double slots[TOKENS] = {9, -1, 0, 11, 4};
    const double k_scales[HEADS] = {0.5, 3};
    const ak_type caches[] = {AK_F32, CACHE_TYPES};
    EACH_FLOAT (type) {
        for (size_t n = 0; n < COUNT(caches); n++) {
            ak_type k_type = caches[n];
            ak_type v_type = caches[COUNT(caches) - 1 - n];
            ak_cache_args a = {0};
            a.k = arena_random_tensor(&memory, &(rng){1}, type, SHAPE(TOKENS, HEADS, HEAD_SIZE));
            a.v = arena_random_tensor(&memory, &(rng){2}, type, SHAPE(TOKENS, HEADS, VALUE_SIZE));
            a.k_cache = arena_tensor(&memory, k_type, SHAPE(PAGES, PAGE_SIZE, HEADS, HEAD_SIZE));
            a.v_cache = arena_tensor(&memory, v_type, SHAPE(PAGES, PAGE_SIZE, HEADS, VALUE_SIZE));
            a.slots = tensor_of(AK_I32, SHAPE(TOKENS), slots);
            a.k_scale = tensor_of(AK_F32, SHAPE(HEADS), k_scales);
            must(write_cache(a));
            for (int i = 0; i < TOKENS; i++) {
                if (slots[i] < 0) continue;
                for (int head = 0; head < HEADS; head++) {
                    expect_stored(&a.k, i, &a.k_cache, (int)slots[i], head, k_scales[head]);
                    expect_stored(&a.v, i, &a.v_cache, (int)slots[i], head, 1);
                }
            }
            assert_true(is_wiped(&memory, &a.k_cache));
            assert_true(is_wiped(&memory, &a.v_cache));
            arena_free(&memory);
        }
    }
}

static void each_sequence_has_its_own_scales(void **state) {
    enum { BATCH = 3, HEADS = 2 };
    const double scales[BATCH * HEADS] = {0.5, 3, 0.01, 7, -1, 0.2};
    ak_cache_args a = {.k = arena_random_tensor(&memory, &(rng){1}, AK_F32, SHAPE(BATCH, 1, HEADS, 32)),
                       .k_cache = arena_tensor(&memory, AK_FP8_E4M3, SHAPE(1, PAGE_SIZE, HEADS, 32)),
                       .slots = tensor_of(AK_I32, SHAPE(BATCH, 1), VALUES(0, 1, 2)),
                       .k_scale = tensor_of(AK_F32, SHAPE(BATCH, HEADS), scales)};
    must(write_cache(a));
    ak_tensor rows = ak_dense_tensor(a.k.data, AK_F32, SHAPE(BATCH, HEADS, 32));
    for (int n = 0; n < BATCH * HEADS; n++)
        expect_stored(&rows, n / HEADS, &a.k_cache, n / HEADS, n % HEADS, scales[n]);
    assert_true(is_wiped(&memory, &a.k_cache));
}

// K alone, into a cache of one slot.
static ak_cache_args one_row(ak_type cache, const double *values) {
    return (ak_cache_args){.k = tensor_of(AK_F32, SHAPE(1, 1, 1, 32), values),
                           .k_cache = arena_tensor(&memory, cache, SHAPE(1, 1, 1, 32)),
                           .slots = tensor_of(AK_I32, SHAPE(1, 1), VALUES(0))};
}

static void large_values_saturate(void **state) {
    const struct {
        ak_type cache;
        double least, zero; // what -3.4e38 and 0 become
    } cases[] = {
        {AK_F16, -65504, 0},
        {AK_BF16, -0x1.fep127, 0},
        {AK_FP8_E4M3, -448, 0},
        {AK_Q8_0, -127 * 65504.0, 0},
        {AK_Q4_0, -8 * 65504.0, 0},
        {AK_Q5_0, -16 * 65504.0, 0},
        {AK_Q4_1, -65504, -65504 + 15 * 4368},
        {AK_Q5_1, -65504, -65504 + 31 * 2114},
        {AK_IQ4_NL, -127 * 65504.0, 65504},
    };
    for (size_t n = 0; n < COUNT(cases); n++) {
        ak_type cache = cases[n].cache;
        ak_cache_args a = one_row(cache, (double[32]){-3.4e38});
        must(write_cache(a));
        double stored[32];
        decode_row(cache, a.k_cache.data, 32, stored);
        assert_true(stored[0] == cases[n].least && stored[1] == cases[n].zero);
    }
}

// Halves round away from zero in q8_0. In q4_0 they round up, and the first of two extremes becomes -8.
static void blocks_round_as_ggml_does(void **state) {
    ak_cache_args q8 = one_row(AK_Q8_0, (double[32]){-254, 1, -1, 5, [31] = 2.9});
    ak_cache_args q4 = one_row(AK_Q4_0, (double[32]){0, 8, 0.5, -0.5, [16] = -8, 3});
    must(write_cache(q8));
    must(write_cache(q4));
    assert_memory_equal(q8.k_cache.data, ((signed char[34]){0x00, 0x40, -127, 1, -1, 3, [33] = 1}), 34);
    assert_memory_equal(q4.k_cache.data, "\x00\xbc\xf8\x50\x88\x89\x88\x88\x88\x88\x88\x88\x88\x88\x88\x88\x88\x88",
                        18);
}

// Narrow blocks are full of ties, and every third block is all positive.
static ak_tensor blocks_of_every_range(int blocks) {
    ak_tensor t = arena_tensor(&memory, AK_F32, SHAPE(blocks, 1, QUANT_BLOCK));
    rng r = {1};
    for (int n = 0; n < blocks * QUANT_BLOCK; n++) {
        int block = n / QUANT_BLOCK;
        int most = 4 << block % 20;
        int least = block % 3 ? -most : 1;
        ((float *)t.data)[n] = ldexpf((float)(3 * random_int(&r, least, most)), -6 - block % 16);
    }
    return t;
}

// The checksums are of what ggml's quantize_row_TYPE_ref makes of the same values, built for x86-64.
static void blocks_have_ggml_s_bytes(void **state) {
    enum { BLOCKS = 256 };
    const struct {
        ak_type type;
        uint64_t checksum;
    } recorded[] = {
        {AK_Q8_0, 0xaa19bf01d23c3f56}, {AK_Q4_0, 0x8d8cc718d16ee75d}, {AK_Q4_1, 0x5b6d20215933c561},
        {AK_Q5_0, 0xcaff186699bc0cf6}, {AK_Q5_1, 0xe8faef833d8f9587}, {AK_IQ4_NL, 0x192c666baa382de9},
    };
    ak_cache_args a = {.k = blocks_of_every_range(BLOCKS), .slots = arena_tensor(&memory, AK_I32, SHAPE(BLOCKS))};
    for (int n = 0; n < BLOCKS; n++) ((int32_t *)a.slots.data)[n] = n;
    for (size_t n = 0; n < COUNT(recorded); n++) {
        a.k_cache = arena_tensor(&memory, recorded[n].type, SHAPE(1, BLOCKS, 1, QUANT_BLOCK));
        must(write_cache(a));
        const uint8_t *bytes = a.k_cache.data;
        uint64_t checksum = 0;
        for (size_t i = 0; i < buffer_bytes(&a.k_cache); i++) checksum = checksum * 31 + bytes[i];
        assert_int_equal(checksum, recorded[n].checksum);
    }
}

static void bad_writes_change_nothing(void **state) {
    ak_cache_args valid = one_row(AK_F16, (double[32]){0});
    ak_cache_args a = valid;
    a.v = a.k;
    expect_message(write_cache(a), AK_INVALID, "v_cache is missing");
    a.v_cache = a.k_cache;
    expect_message(write_cache(a), AK_INVALID, "k_cache overlaps v_cache");
    a = valid;
    a.k_cache.shape[3] = 16;
    expect_message(write_cache(a), AK_INVALID, "k_cache has shape");
    a = valid;
    a.slots = tensor_of(AK_I32, SHAPE(1, 1), VALUES(1));
    assert_int_equal(write_cache(a), on_gpu() ? AK_OK : AK_INVALID);
    memory.context = checked_context;
    expect_message(write_cache(a), AK_INVALID, "slots has 1 at entry 0; the cache has 1 slots");
    assert_true(is_wiped(&memory, &valid.k_cache));
}

// ---- Merging partial results ----

static ak_status merge(const ak_attention_args *parts, int count, const ak_attention_args *whole) {
    ak_tensor outs[AK_MAX_PARTS], lses[AK_MAX_PARTS];
    for (int n = 0; n < count && n < AK_MAX_PARTS; n++) {
        outs[n] = parts[n].out;
        lses[n] = parts[n].lse;
        TO_DEVICE(&memory, &outs[n], &lses[n]);
    }
    ak_merge_args a = {
        .struct_size = sizeof a, .count = count, .outs = outs, .lses = lses, .out = whole->out, .lse = whole->lse};
    TO_DEVICE(&memory, &a.out, &a.lse);
    return ON_DEVICE(&memory, ak_merge_attention(context, &a));
}

static ak_attention_args part_of(ak_type type, double out, double lse) {
    ak_attention_args a = ramp(type, 1, 1);
    set_row(&a.out, a.out.data, out);
    encode(AK_F32, a.lse.data, lse);
    return a;
}

static void empty_parts_drop_out(void **state) {
    EACH_FLOAT (type) {
        ak_attention_args parts[] = {part_of(type, 0, -INFINITY), part_of(type, NAN, -INFINITY), part_of(type, 5, 2),
                                     part_of(type, 0, -INFINITY)};
        ak_attention_args whole = ramp(type, 1, 1);
        for (int first = 0; first < 3; first++) { // two neighbours at a time; only the first two are both empty
            must(merge(parts + first, 2, &whole));
            expect_out(&whole, 0, 0, 0, first ? 5 : 0);
            expect_lse(&whole, 0, 0, 0, first ? 2 : -INFINITY);
        }
        arena_free(&memory);
    }
}

static void merged_shards_give_the_whole(void **state) {
    EACH_FLOAT (type) {
        scenario s = {.batch = 2,
                      .q_length = 37,
                      .kv_length = 300,
                      .q_heads = 6,
                      .kv_heads = 2,
                      .head_size = 64,
                      .value_size = 150,
                      .features = LSE | SINKS | HEAD_MAJOR,
                      .type = type};
        ak_attention_args whole = make_call(&memory, s, 1);
        ak_attention_args parts[3];
        for (int n = 0; n < 3; n++) {
            ak_attention_args *a = &parts[n];
            *a = whole;
            a->k.data = address_of(&whole.k, 0, 100 * n, 0, 0);
            a->v.data = address_of(&whole.v, 0, 100 * n, 0, 0);
            a->k.shape[1] = a->v.shape[1] = 100;
            a->out = arena_tensor(&memory, n ? AK_F32 : type, 4, whole.out.shape);
            a->lse = arena_tensor(&memory, AK_F32, 3, whole.lse.shape);
            if (n) a->sinks = (ak_tensor){0}; // they must count once
            attend(a);
        }
        must(merge(parts, 3, &whole));
        assert_true(worst_error(&memory, &whole) <= 1);
    }
}

static void bad_merges_write_nothing(void **state) {
    ak_attention_args parts[AK_MAX_PARTS] = {part_of(AK_F32, 1, 1), ramp(AK_F32, 2, 1)};
    ak_attention_args whole = ramp(AK_F32, 1, 1);
    expect_message(merge(parts, 0, &whole), AK_INVALID, "count is 0");
    expect_message(merge(parts, 33, &whole), AK_UNSUPPORTED, "count is 33");
    expect_message(merge(parts, 2, &whole), AK_INVALID, "outs[1] has shape [1, 2, 1, 64]");
    expect_message(merge(parts, 1, parts), AK_INVALID, "out overlaps outs[0]");
    assert_true(is_wiped(&memory, &whole.out));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(rows_reach_their_slots_and_no_others),
        TEST(each_sequence_has_its_own_scales),
        TEST(large_values_saturate),
        TEST(blocks_round_as_ggml_does),
        TEST(blocks_have_ggml_s_bytes),
        TEST(bad_writes_change_nothing),
        TEST(empty_parts_drop_out),
        TEST(merged_shards_give_the_whole),
        TEST(bad_merges_write_nothing),
    };
    return RUN_TESTS(tests);
}
