// The shortcuts of prefill: a row_max that moves late, and tiles that a bias or a mask seems to hide or to leave alone.
// Runs on: every ISA and GPU.
#include "harness/ramp.h"

enum { QUERIES = 70, KEYS = 300 }; // more than a tile, and more than a KV block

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
        TEST(every_cache_type_multiplies_in_bf16),
        TEST(avx512_bf16_is_chosen_only_for_bf16_and_on_amd),
    };
    return RUN_TESTS(tests);
}
