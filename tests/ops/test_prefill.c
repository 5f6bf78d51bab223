// The shortcuts of prefill: a row_max that moves late, tiles that a bias or a mask seems to hide or to leave alone, and
// the kernels for score modifications and for short sequences.
// Runs on: every ISA and GPU.
#include "harness/ramp.h"

enum { QUERIES = 70, KEYS = 304 }; // more than a tile, and more than a KV block, in rows of whole 16 bytes

// A kernel may guess that row_max stands. One key proves it wrong for one row, by a little or by an overflow.
static void a_late_score_far_above_the_others(void **state) {
    const double jumps[] = {4, 12, 80, 200, 30000};
    const int winners[] = {32, 127, 128, 285, 299};
    for (size_t n = 0; n < COUNT(jumps); n++) {
        EACH_FLOAT (type) {
            ak_attention_args a = ramp(type, QUERIES, KEYS);
            a.has_scale = 1;
            a.scale = 1.0f / CHANNELS;
            int winner = winners[(n + type) % COUNT(winners)];
            for (int j = 0; j < KEYS; j++) set_row(&a.k, address_of(&a.k, 0, j, 0, 0), j == winner);
            set_row(&a.q, address_of(&a.q, 0, 17 * (int)n, 0, 0), jumps[n]);
            attend(&a);
            assert_true(worst_error(&memory, &a) <= 1);
            arena_free(&memory);
        }
    }
}

// One entry of the bias, or with AK_BOOL of the mask, is `odd`, and all the others are `usual`.
static void check_one_odd_entry(ak_type type, ak_type entry_type, int i, int j, double usual, double odd) {
    static double entries[QUERIES * KEYS];
    for (int n = 0; n < QUERIES * KEYS; n++) entries[n] = usual;
    entries[i * KEYS + j] = odd;
    ak_attention_args a = ramp(type, QUERIES, KEYS);
    set_row(&a.v, address_of(&a.v, 0, j, 0, 0), 30000); // so that this key shows among all the others
    *(entry_type == AK_BOOL ? &a.mask : &a.bias) = tensor_of(entry_type, SHAPE(1, 1, QUERIES, KEYS), entries);
    attend(&a);
    assert_true(worst_error(&memory, &a) <= 1);
    arena_free(&memory);
}

static void one_entry_makes_a_tile_partial(void **state) {
    const int queries[] = {0, 31, 63, 69};
    const int keys[] = {127, 32, 255, 299};
    for (size_t n = 0; n < COUNT(keys); n++) {
        ak_type type = n % 2 ? AK_F32 : AK_BF16;
        EACH_FLOAT (bias_type) {
            check_one_odd_entry(type, bias_type, queries[n], keys[n], -0.0, -INFINITY);
            check_one_odd_entry(type, bias_type, queries[n], keys[n], 0, -2);
            check_one_odd_entry(type, bias_type, queries[n], keys[n], -INFINITY, 0);
        }
        check_one_odd_entry(type, AK_BOOL, queries[n], keys[n], 1, 0);
        check_one_odd_entry(type, AK_BOOL, queries[n], keys[n], 0, 1);
    }
}

// Such a bias must not be mistaken for one that hides its keys, in the first tile or in a later one.
static void the_most_negative_bias_is_a_number(void **state) {
    static double entries[QUERIES * KEYS];
    for (int n = 0; n < QUERIES * KEYS; n++) entries[n] = n % KEYS < 2 * (n / KEYS) ? -INFINITY : -0x1.fep127;
    EACH_FLOAT (type) {
        ak_attention_args a = ramp(type, QUERIES, KEYS);
        a.bias = tensor_of(type == AK_F16 ? AK_F32 : AK_BF16, SHAPE(1, 1, QUERIES, KEYS), entries);
        attend(&a);
        for (int i = 0; i < QUERIES; i++) expect_out(&a, 0, i, 0, (2 * i + KEYS - 1) / 2.0);
        arena_free(&memory);
    }
}

static void a_bias_hides_a_late_key_of_nan(void **state) {
    enum { HIDDEN = 200 };
    double entries[KEYS] = {[HIDDEN] = -INFINITY};
    EACH_FLOAT (type) {
        ak_attention_args a = ramp(type, QUERIES, KEYS);
        a.bias = tensor_of(type, SHAPE(1, 1, 1, KEYS), entries);
        set_row(&a.k, address_of(&a.k, 0, HIDDEN, 0, 0), NAN);
        expect_all_rows(&a, (KEYS * (KEYS - 1) / 2.0 - HIDDEN) / (KEYS - 1));
        arena_free(&memory);
    }
}

#define CASE(title, b, sq, sk, hq, hkv, d, ...) {CASE_COLUMNS(title, b, sq, sk, hq, hkv, d), .features = __VA_ARGS__}

// In a 16-bit type that follows from the seed. On Hopper the kernel's name must have `kernel` in it.
static void check_on_kernel(scenario s, int seed, const char *kernel) {
    s.type = (seed + seed / 2) % 2 ? AK_F16 : AK_BF16;
    s.features |= LSE;
    if (is_hopper()) {
        ak_attention_args a = make_call(&memory, s, (uint64_t)seed);
        if (!strstr(kernel_for(&a), kernel)) fail_msg("%s runs on %s", s.name, kernel_for(&a));
        arena_free(&memory);
    }
    check_scenario(s, (uint64_t)seed);
}

static void common_calls_have_their_own_hopper_kernels(void **state) {
    if (!is_hopper()) skip();
    const struct {
        const char *kernel;
        scenario call;
    } cases[] = {
        {"d128-softcap", CASE("softcap", 2, 150, 500, 4, 2, 128, CAUSAL, .softcap = 2)},
        {"d128-softcap", CASE("softcap and lost bets", 2, 150, 500, 2, 2, 128, PACKED, .softcap = 50, .scale = 1)},
        {"d128-alibi", CASE("ALiBi", 2, 150, 500, 4, 2, 128, CAUSAL | ALIBI)},
        {"d128-alibi", CASE("ALiBi on both sides", 2, 400, 400, 2, 2, 104, ALIBI | PACKED | LEFT, .window_left = 200)},
        {"d64-80-keys", CASE("77 keys", 1, 400, 77, 2, 2, 64, 0)},
        {"d64-80-keys", CASE("up to 80 keys", 2, 300, 80, 2, 1, 40, KV_LENGTHS)},
    };
    for (size_t n = 0; n < 2 * COUNT(cases); n++) check_on_kernel(cases[n / 2].call, (int)n, cases[n / 2].kernel);
}

// A tile whose keys the tables all hide has one step, which positions alone would leave visible.
static void segments_alone_hide_whole_tiles(void **state) {
    EACH_FLOAT (type) {
        scenario s = CASE("segments", 1, 300, 300, 2, 1, 128, SEGMENTS | LSE, .type = type);
        ak_attention_args a = make_call(&memory, s, 1);
        int32_t *of_queries = a.q_segment_ids.data;
        int32_t *of_keys = a.kv_segment_ids.data;
        for (int n = 0; n < s.q_length; n++) {
            of_queries[n] = n < 140 ? 7 : n / 100;
            of_keys[n] = n / 100;
        }
        attend(&a);
        assert_true(worst_error(&memory, &a) <= 1);
        arena_free(&memory);
    }
}

// Seeds choose a bias's type, and the axes along which it broadcasts.
static void score_modifications_have_their_own_hopper_kernel(void **state) {
    if (!is_hopper()) skip();
    const scenario cases[] = {
        // name, batch, q and kv length, q and kv heads, head size, features and other options
        CASE("a bias", 2, 150, 400, 6, 2, 128, CAUSAL, .model_bias = BIAS_BY_HEAD),
        CASE("a bias by key", 3, 150, 400, 2, 2, 64, KV_LENGTHS | Q_LENGTHS, .model_bias = BIAS_BY_KEY),
        CASE("softcap and ALiBi", 3, 200, 333, 4, 2, 256, ALIBI | PACKED | KV_SCALES, .softcap = 3),
        CASE("ALiBi in pages", 2, 130, 500, 4, 1, 128, CAUSAL | ALIBI | KV_LENGTHS, .page_size = 16),
        CASE("softcap in splits", 1, 40, 9000, 2, 1, 128, CAUSAL, .softcap = 20),
        CASE("a negative scale", 1, 140, 300, 2, 2, 64, ALIBI, .scale = -0.1f),
        CASE("dropout", 2, 150, 333, 6, 2, 128, CAUSAL, .dropout = 0.3f),
        CASE("dropout and a bias", 2, 70, 200, 2, 2, 256, CAUSAL_BIAS, .dropout = 0.7f),
        CASE("head size 100", 2, 150, 300, 3, 3, 100, CAUSAL),
        CASE("misaligned rows", 2, 150, 300, 4, 2, 64, CAUSAL | MISALIGNED),
    };
    for (size_t n = 0; n < 2 * COUNT(cases); n++) check_on_kernel(cases[n / 2], (int)n, "scoremod");
    const scenario any_bias = CASE("any bias", 3, 140, 392, 6, 2, 0, BIAS | PACKED);
    for (int seed = 0; seed < 24; seed++) {
        scenario s = any_bias;
        s.head_size = 64 << seed % 3;
        check_on_kernel(s, seed, "hopper");
    }
}

// Each call's work tiles fill four SMs once or twice, and leave a few. Room for partial results shows that those split.
static void the_last_wave_is_split(void **state) {
    if (!on_gpu()) skip();
    const scenario cases[] = {
        CASE("one tile too many", 1, 640, 3400, 1, 1, 128, 0),
        CASE("a chunk", 1, 280, 3700, 4, 1, 128, CAUSAL | SINKS),
        CASE("a tile for each sequence", 5, 120, 3400, 1, 1, 128, F32_OUT),
        CASE("pages", 1, 900, 3700, 1, 1, 64, CAUSAL | KV_LENGTHS, .page_size = 16),
    };
    ak_context *four_sms = context_with_sms(4);
    memory.context = four_sms;
    for (size_t n = 0; n < COUNT(cases); n++) {
        scenario s = cases[n];
        s.type = n % 2 ? AK_F16 : AK_BF16;
        s.features |= LSE;
        ak_attention_args a = on_device(&memory, make_call(&memory, s, 1));
        uint64_t workspace_size;
        must(ak_attention_query(four_sms, &a, &workspace_size, NULL));
        assert_true(workspace_size > 128 * s.head_size * sizeof(float));
        arena_free(&memory);
        check_scenario(s, 1);
    }
    ak_context_destroy(four_sms);
}

// The batches are large enough for the kernels and tasks that are meant for many short sequences.
static void many_short_sequences(void **state) {
    const scenario cases[] = {
        CASE("packed", 140, 16, 16, 4, 2, 32, CAUSAL | PACKED | KV_SCALES),
        CASE("windows of an image", 48, 49, 49, 6, 6, 32, 0, .model_bias = BIAS_BY_HEAD),
        CASE("padded", 70, 40, 60, 4, 4, 72, Q_LENGTHS | KV_LENGTHS | SINKS | LEFT, .window_left = 20),
        CASE("every mask", 140, 20, 33, 2, 2, 32, BIAS | MASK | SEGMENTS | KEY_LIMITS | ALIBI, .softcap = 4),
        CASE("positions", 140, 20, 20, 6, 2, 32, CAUSAL | Q_POSITIONS | KV_POSITIONS | ALIBI),
        CASE("few keys", 14, 300, 9, 10, 10, 32, KV_VALID),
    };
    for (size_t n = 0; n < (is_emulated() ? 2 : COUNT(cases)); n++)
        check_on_kernel(cases[n], 2 * (int)n + 1, "short"); // an odd seed gives the maximum lengths
    scenario in_f32 = cases[0];
    in_f32.type = AK_F32;
    if (!on_gpu()) check_scenario(in_f32, 1);
}

// llama.cpp's call: f32 queries over a small cache.
static scenario prompt(ak_type cache, ak_type compute_type) {
    return (scenario){CASE_COLUMNS("a prompt", 1, 50, KEYS, 3, 1, 64), .features = CAUSAL_BIAS | LSE, .type = AK_F32,
                      .k_type = cache, .compute_type = compute_type};
}

static void every_cache_type_multiplies_in_bf16(void **state) {
    const ak_type caches[] = {AK_F32,  AK_F16,  AK_BF16, AK_FP8_E4M3, AK_Q8_0,
                              AK_Q4_0, AK_Q4_1, AK_Q5_0, AK_Q5_1,     AK_IQ4_NL};
    for (size_t n = 0; n < COUNT(caches); n++) check_scenario(prompt(caches[n], AK_BF16), n);
}

static void avx512_bf16_is_chosen_only_for_bf16_and_on_amd(void **state) {
    if (!strstr(ak_context_description(context), "avx512_bf16")) skip();
#ifdef __x86_64__
    EACH_FLOAT (compute_type) {
        ak_attention_args a = make_call(&memory, prompt(AK_F16, compute_type), 1);
        bool is_expected = compute_type == AK_BF16 && __builtin_cpu_is("amd");
        assert_int_equal(strcmp(kernel_for(&a), "cpu-prefill-avx512_bf16") == 0, is_expected);
    }
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_late_score_far_above_the_others),
        TEST(one_entry_makes_a_tile_partial),
        TEST(the_most_negative_bias_is_a_number),
        TEST(a_bias_hides_a_late_key_of_nan),
        TEST(common_calls_have_their_own_hopper_kernels),
        TEST(segments_alone_hide_whole_tiles),
        TEST(score_modifications_have_their_own_hopper_kernel),
        TEST(the_last_wave_is_split),
        TEST(many_short_sequences),
        TEST(every_cache_type_multiplies_in_bf16),
        TEST(avx512_bf16_is_chosen_only_for_bf16_and_on_amd),
    };
    return RUN_TESTS(tests);
}
