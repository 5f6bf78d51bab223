// fp8 queries and products.
// Runs on: every ISA and GPU.
#include "harness/ramp.h"

#define CASE(title, b, sq, sk, hq, hkv, d, ...)                                                                        \
    {CASE_COLUMNS(title, b, sq, sk, hq, hkv, d), .type = AK_FP8_E4M3, .features = __VA_ARGS__}

static void fp8_queries_match_float64(void **state) {
    const scenario cases[] = {
        // name, batch, q and kv length, q and kv heads, head size, features and other options
        CASE("no scales", 1, 140, 400, 2, 1, 128, CAUSAL | LSE),
        CASE("scales", 3, 70, 300, 4, 2, 128, KV_SCALES | KV_LENGTHS | SINKS),
        CASE("packed", 4, 100, 290, 3, 3, 64, CAUSAL | PACKED | KV_SCALES | F32_OUT),
        CASE("a window", 1, 90, 330, 2, 2, 256, CAUSAL | LEFT | KV_SCALES, .window_left = 200),
        CASE("narrower values", 1, 40, 270, 1, 1, 192, HEAD_MAJOR, .value_size = 128),
        CASE("head size 80", 1, 40, 270, 2, 2, 80, LSE),
        CASE("pages", 2, 40, 200, 2, 1, 128, CAUSAL | KV_SCALES, .page_size = 16),
        CASE("score modifications", 2, 40, 144, 2, 1, 64, BIAS | ALIBI | KV_SCALES, .softcap = 5),
        CASE("misaligned", 1, 40, 70, 2, 1, 35, MISALIGNED | KV_SCALES),
        CASE("bf16 values", 1, 40, 270, 2, 1, 128, KV_SCALES, .v_type = AK_BF16),
        CASE("f32 products", 1, 40, 70, 2, 1, 64, F32_OUT | KV_SCALES, .compute_type = AK_F32),
        CASE("decode", 2, 1, 700, 8, 2, 128, KV_SCALES | KV_LENGTHS | LSE, .page_size = 16),
        CASE("decode over f16", 2, 3, 150, 2, 2, 72, CAUSAL | KV_SCALES, .k_type = AK_F16),
        CASE("decode over q8_0", 1, 1, 150, 2, 1, 64, KV_SCALES, .k_type = AK_Q8_0, .compute_type = AK_INT8),
    };
    for (size_t n = 0; n < COUNT(cases); n++) check_scenario(cases[n], n);
}

static void any_queries_may_allow_fp8_products(void **state) {
    EACH_TYPE_AND_HEIGHT (type, rows) {
        scenario s = {CASE_COLUMNS("allowed", 1, rows, 70, 1, 1, 64), .type = type, .k_type = AK_FP8_E4M3,
                      .compute_type = AK_FP8_E4M3};
        check_scenario(s, 1);
    }
}

// One key has half of the weight, and so 127,999 times that of each other key. Weights in fp8 would lose the others,
// and short sums would lose either side.
static void one_key_is_found_among_128000(void **state) {
    enum { KEYS = 128000 };
    if (is_emulated()) skip();
    // The second shape has so many rows that a GPU does not split the keys.
    const struct {
        int queries, heads;
    } shapes[] = {{1, 1}, {on_gpu() ? 1056 : 70, on_gpu() ? 16 : 1}};
    const int places[] = {0, 70001, KEYS - 1};
    for (size_t shape = 0; shape < COUNT(shapes); shape++) {
        ak_attention_args a = ramp_of((scenario){.q_length = shapes[shape].queries,
                                                 .kv_length = KEYS,
                                                 .q_heads = shapes[shape].heads,
                                                 .kv_heads = 1,
                                                 .type = AK_FP8_E4M3});
        a.scale = logf(KEYS - 1) / CHANNELS;
        for (int i = 0; i < shapes[shape].queries; i++) set_row(&a.q, address_of(&a.q, 0, i, 0, 0), 1);
        memset(a.k.data, 0, buffer_bytes(&a.k));
        set_values(&a, 1, 0, 0);
        for (size_t n = 0; n < COUNT(places); n++) {
            set_row(&a.k, address_of(&a.k, 0, places[n], 0, 0), 1);
            set_row(&a.v, address_of(&a.v, 0, places[n], 0, 0), 5);
            expect_all_rows(&a, (5 + 1) / 2.0);
            set_row(&a.k, address_of(&a.k, 0, places[n], 0, 0), 0);
            set_row(&a.v, address_of(&a.v, 0, places[n], 0, 0), 1);
        }
        if (shape > 0 && is_hopper()) assert_non_null(strstr(kernel_for(&a), "fp8"));
        arena_free(&memory);
    }
}

// Prefill converts V before it multiplies. With one key, out is V.
static void every_code_keeps_its_value(void **state) {
    enum { CODES = 256 };
    scenario s = {CASE_COLUMNS("codes", 1, 20, 1, 1, 1, CODES), .type = AK_FP8_E4M3};
    ak_attention_args a = make_call(&memory, s, 0);
    for (int code = 0; code < CODES; code++) ((uint8_t *)a.v.data)[code] = (uint8_t)code;
    attend(&a);
    double expected[CODES];
    double got[CODES];
    read_row(&a.v, a.v.data, expected);
    read_row(&a.out, a.out.data, got);
    for (int code = 0; code < CODES; code++)
        assert_true(isnan(expected[code]) ? isnan(got[code]) : got[code] == expected[code]);
}

static void a_backward_pass_is_refused(void **state) {
    const double scale = 2;
    scenario s = {CASE_COLUMNS("backward", 1, 4, 4, 1, 1, 32), .type = AK_BF16, .backward = true};
    ak_attention_args a = make_call(&memory, s, 1);
    a.q_scale = tensor_of(AK_F32, SHAPE(1), &scale);
    expect_message(arena_both_passes(&memory, &a), AK_UNSUPPORTED, "q is fp8 or has a q_scale");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(fp8_queries_match_float64),  TEST(any_queries_may_allow_fp8_products), TEST(one_key_is_found_among_128000),
        TEST(every_code_keeps_its_value), TEST(a_backward_pass_is_refused),
    };
    return RUN_TESTS(tests);
}
