// One table of cases, each in three types, against float64.
// Runs on: every ISA and GPU.
#include "harness/fixture.h"

#define CASE(title, b, sq, sk, hq, hkv, d, dv, ...)                                                                    \
    {CASE_COLUMNS(title, b, sq, sk, hq, hkv, d), .value_size = (dv), .features = __VA_ARGS__}

static const int mixed[] = {1, 140, 0, 3, 1, 17};
static const int uneven_keys[] = {5200, 1300, 0, 40, 700, 2100};

static const scenario cases[] = {
    // name, batch, q and kv length, q and kv heads, head and value size, features and other options
    CASE("one value", 1, 1, 1, 1, 1, 1, 1, LSE),
    CASE("whole tiles", 2, 256, 256, 2, 2, 64, 64, 0),
    CASE("ragged tiles", 2, 197, 389, 2, 2, 128, 128, LSE),
    CASE("causal, grouped", 2, 300, 300, 8, 2, 128, 128, CAUSAL | LSE),
    CASE("causal, odd group", 1, 150, 411, 7, 1, 64, 64, CAUSAL),
    CASE("causal from the start", 1, 200, 330, 3, 1, 96, 96, CAUSAL | ALIGN_START, .q_offset = 5),
    CASE("more queries than keys", 1, 400, 130, 2, 1, 64, 64, CAUSAL | LSE),
    CASE("many tiles", 5, 520, 520, 16, 4, 32, 32, CAUSAL),
    CASE("a group wider than a tile", 1, 5, 140, 200, 1, 32, 32, CAUSAL),
    CASE("head size 72", 1, 140, 270, 2, 2, 72, 72, CAUSAL),
    CASE("head size 80", 1, 140, 270, 2, 2, 80, 80, HEAD_MAJOR),
    CASE("head size 160", 1, 140, 270, 2, 2, 160, 160, CAUSAL),
    CASE("head size 192/128", 1, 270, 270, 2, 2, 192, 128, CAUSAL | LSE),
    CASE("head size 256", 1, 270, 350, 2, 1, 256, 256, CAUSAL),
    CASE("head size 256, all modifiers", 2, 140, 350, 2, 1, 256, 256, CAUSAL | BIAS | KV_VALID | ALIBI, .softcap = 9),
    CASE("head size 576", 1, 70, 150, 2, 1, 576, 576, CAUSAL),
    CASE("values inside keys", 2, 3, 200, 16, 1, 576, 512, CAUSAL | V_IN_K),
    CASE("values wider than keys", 1, 90, 150, 2, 2, 24, 300, LSE),
    CASE("odd sizes", 2, 67, 131, 3, 3, 17, 5, MISALIGNED | LSE),
    CASE("misaligned", 1, 140, 140, 2, 1, 64, 64, MISALIGNED | CAUSAL),
    CASE("f32 results", 1, 140, 200, 4, 2, 128, 128, F32_OUT | HEAD_MAJOR | LSE),
    CASE("window", 1, 700, 700, 2, 1, 64, 64, CAUSAL | LEFT, .window_left = 200),
    CASE("two-sided window", 1, 400, 500, 2, 2, 128, 128, LEFT | RIGHT, .window_left = 30, .window_right = 150),
    CASE("window of one", 1, 200, 200, 1, 1, 64, 64, LEFT | RIGHT | LSE),
    CASE("chunks", 1, 500, 500, 2, 2, 64, 64, CAUSAL, .chunk = 96),
    CASE("blocks at negative positions", 1, 300, 200, 2, 2, 64, 64, LSE, .causal_block = 48, .q_offset = -20),
    CASE("lengths", 6, 200, 300, 4, 2, 128, 128, CAUSAL | Q_LENGTHS | KV_LENGTHS | SINKS | LSE),
    CASE("packed", 7, 300, 300, 4, 2, 128, 128, CAUSAL | PACKED | LSE),
    CASE("packed with lengths", 9, 150, 280, 2, 2, 64, 64, PACKED | Q_LENGTHS | KV_LENGTHS | LSE),
    CASE("packed with masks", 5, 200, 300, 2, 1, 64, 64, PACKED | BIAS | SEGMENTS | KEY_LIMITS),
    CASE("negative scale", 1, 140, 140, 1, 1, 64, 64, CAUSAL | LSE, .scale = -0.2f),
    CASE("sharp scores", 1, 140, 700, 2, 2, 64, 64, LSE, .scale = 2),
    CASE("softcap", 1, 200, 300, 2, 2, 128, 128, CAUSAL | LSE, .softcap = 1.5f),
    CASE("huge softcap", 1, 70, 140, 1, 1, 64, 64, LSE, .softcap = 1e6f),
    CASE("alibi", 1, 300, 400, 6, 2, 64, 64, CAUSAL | ALIBI | LSE),
    CASE("sinks", 1, 200, 100, 8, 1, 64, 64, CAUSAL | SINKS | LSE),
    CASE("bias", 2, 300, 650, 4, 2, 128, 128, BIAS | BIAS_SCALE | LSE),
    CASE("causal bias", 1, 400, 500, 4, 1, 128, 128, CAUSAL_BIAS | WORKSPACE),
    CASE("repeating bias and mask", 4, 70, 450, 12, 3, 64, 64, BIAS | MASK | BY_REMAINDER | LSE),
    CASE("mask", 2, 300, 650, 2, 1, 64, 64, MASK | LSE),
    CASE("segments", 2, 600, 600, 2, 2, 128, 128, CAUSAL | SEGMENTS | LSE),
    CASE("padding", 3, 300, 500, 2, 1, 64, 64, Q_VALID | KV_VALID | SINKS | LSE),
    CASE("key limits", 2, 300, 500, 2, 2, 64, 64, KEY_LIMITS),
    CASE("positions", 2, 300, 400, 2, 1, 64, 64, CAUSAL | LEFT | Q_POSITIONS | KV_POSITIONS | ALIBI, .window_left = 90),
    CASE("sparse over many keys", 1, 40, 70000, 1, 1, 16, 16, SEGMENTS | KV_VALID | LSE),
    CASE("documents", 2, 700, 700, 2, 1, 128, 128, CAUSAL, .document = 300),
    CASE("splash", 2, 400, 650, 4, 2, 128, 128, SPLASH | LSE),
    CASE("splash, packed", 4, 300, 400, 2, 2, 256, 256, SPLASH | PACKED | SINKS),
    CASE("splash window", 1, 200, 70000, 2, 1, 64, 64, 0, .splash_window = 300, .global_keys = 4),
    CASE("blocks", 2, 500, 1300, 4, 2, 128, 128, LSE, .q_block = 128, .kv_block = 128, .block_percent = 20),
    CASE("small blocks", 2, 150, 1100, 4, 2, 64, 64, CAUSAL | LISTED, .q_block = 3, .kv_block = 48, .block_percent = 30,
         .layout_heads = SHARED_BY_GROUP),
    CASE("top blocks of a paged cache", 3, 1, 9000, 8, 2, 128, 128, LISTED | KV_LENGTHS, .page_size = 16, .q_block = 1,
         .kv_block = 64, .block_percent = 10, .layout_heads = SHARED_BY_GROUP),
    CASE("pages", 3, 200, 500, 4, 2, 128, 128, CAUSAL | KV_LENGTHS | PACKED_Q, .page_size = 16),
    CASE("pages of one", 2, 140, 300, 2, 1, 64, 64, CAUSAL | KV_LENGTHS, .page_size = 1),
    CASE("freed pages", 3, 130, 900, 2, 1, 128, 128, CAUSAL | LEFT, .window_left = 70, .page_size = 24),
    CASE("hidden pages", 3, 140, 900, 4, 2, 128, 128, CAUSAL | KV_LENGTHS | LSE, .page_size = 48, .hidden_percent = 30),
    CASE("hidden pages of one", 2, 140, 300, 2, 1, 64, 64, LSE, .k_type = AK_Q8_0, .page_size = 1, .hidden_percent = 5),
    CASE("every page hidden", 2, 70, 300, 2, 1, 64, 64, LSE, .page_size = 16, .hidden_percent = 100),
    CASE("decode, hidden pages", 3, 2, 2500, 8, 4, 128, 128, CAUSAL | KV_LENGTHS | LSE, .page_size = 256,
         .hidden_percent = 40),
    CASE("decode, hidden pages of one", 2, 1, 900, 8, 4, 80, 80, 0, .page_size = 1, .hidden_percent = 50),
    CASE("decode", 5, 1, 3000, 8, 2, 128, 128, CAUSAL | KV_LENGTHS | SINKS | LSE),
    CASE("decode, many sequences", 150, 1, 300, 4, 2, 64, 64, KV_LENGTHS | Q_LENGTHS | LSE, .page_size = 16),
    CASE("decode, one head", 1, 1, 30000, 1, 1, 80, 80, LSE),
    CASE("decode, window", 3, 2, 2500, 6, 2, 128, 128, CAUSAL | LEFT | KV_LENGTHS, .window_left = 900, .page_size = 24),
    CASE("decode, speculative", 3, 8, 1500, 16, 2, 128, 128, CAUSAL | MASK | PACKED_Q | LSE, .page_size = 16),
    CASE("decode, invariant", 4, 3, 2500, 8, 2, 256, 256, CAUSAL | KV_LENGTHS | Q_LENGTHS | INVARIANT | SINKS | LSE),
    CASE("decode, fp8", 2, 1, 1500, 8, 2, 128, 128, KV_SCALES | KV_LENGTHS, .k_type = AK_FP8_E4M3, .page_size = 16),
    CASE("decode, q8_0", 2, 2, 1500, 8, 2, 128, 128, CAUSAL | KV_LENGTHS, .k_type = AK_Q8_0),
    CASE("decode, q4_0", 2, 1, 1500, 3, 3, 256, 192, KV_LENGTHS | LSE, .k_type = AK_Q4_0),
    CASE("decode, eight q4_0 heads", 3, 1, 1100, 16, 8, 64, 64, KV_LENGTHS | LSE, .k_type = AK_Q4_0, .page_size = 1,
         .hidden_percent = 2),
    CASE("decode, q8_0 and fp8", 2, 2, 700, 6, 3, 96, 96, CAUSAL | KV_LENGTHS, .k_type = AK_Q8_0,
         .v_type = AK_FP8_E4M3),
    CASE("decode, bf16 and q8_0", 2, 1, 700, 4, 4, 160, 160, LSE, .k_type = AK_BF16, .v_type = AK_Q8_0),
    CASE("decode, head-major q8_0", 2, 1, 701, 4, 2, 64, 64, HEAD_MAJOR, .k_type = AK_Q8_0),
    CASE("decode, clustered blocks", 2, 1, 40000, 2, 1, 32, 32, LSE, .q_block = 1, .kv_block = 128, .block_percent = 20,
         .clusters_blocks = true),
    CASE("decode, short sequences", 1100, 1, 20, 4, 4, 32, 32, KV_LENGTHS | LSE, .page_size = 4),
    CASE("decode, f32 products", 2, 2, 1500, 8, 2, 128, 128, CAUSAL | F32_OUT | LSE, .k_type = AK_F16,
         .compute_type = AK_F32),
    CASE("decode, q4_1 and q5_0", 2, 2, 700, 8, 2, 128, 128, CAUSAL | KV_LENGTHS, .k_type = AK_Q4_1, .v_type = AK_Q5_0),
    CASE("decode, q5_1 and iq4_nl", 2, 1, 700, 3, 3, 96, 64, LSE, .k_type = AK_Q5_1, .v_type = AK_IQ4_NL,
         .page_size = 16),
    CASE("decode, int8 products", 2, 3, 700, 8, 2, 128, 128, CAUSAL | LSE, .k_type = AK_Q8_0, .compute_type = AK_INT8),
    CASE("decode, repeating bias", 6, 2, 700, 8, 2, 64, 64, BIAS | BY_REMAINDER),
    CASE("decode, mixed types", 1, 1, 900, 8, 1, 64, 64, CAUSAL_BIAS, .k_type = AK_Q8_0, .v_type = AK_F16,
         .compute_type = AK_F16),
    CASE("decode, MLA", 3, 2, 700, 32, 1, 576, 512, CAUSAL | V_IN_K | KV_LENGTHS, .page_size = 64),
    CASE("decode, MLA in fp8", 2, 1, 700, 16, 1, 576, 512, V_IN_K | KV_SCALES, .k_type = AK_FP8_E4M3),
    CASE("continuous batch", 6, 140, 900, 8, 2, 128, 128, CAUSAL | PACKED_Q | KV_LENGTHS | LSE, .page_size = 16,
         .q_lengths = mixed),
    CASE("continuous batch, padded", 6, 140, 900, 4, 2, 64, 64, CAUSAL | Q_LENGTHS | LEFT, .window_left = 300,
         .k_type = AK_Q8_0, .page_size = 16, .q_lengths = mixed),
    CASE("split keys", 1, 40, 4200, 4, 1, 128, 128, CAUSAL | SINKS | LSE),
    CASE("split keys, pages of one", 1, 20, 4200, 2, 1, 192, 128, CAUSAL, .page_size = 1, .hidden_percent = 1),
    CASE("split keys, wide values", 1, 20, 4200, 1, 1, 24, 301, MISALIGNED | LSE),
    CASE("split keys, clustered blocks", 1, 30, 9000, 2, 2, 64, 64, LSE, .q_block = 128, .kv_block = 64,
         .block_percent = 10, .clusters_blocks = true),
    CASE("split keys, dropout", 1, 20, 4200, 1, 1, 64, 64, LSE, .dropout = 0.2f),
    CASE("split keys, continuous batch", 6, 140, 5200, 4, 2, 64, 64, CAUSAL | PACKED_Q | LSE, .page_size = 4,
         .q_lengths = mixed, .kv_lengths = uneven_keys),
    CASE("split keys, padded batch", 6, 140, 5200, 2, 1, 256, 256, CAUSAL | Q_LENGTHS | KV_LENGTHS | ALIBI | LSE,
         .q_lengths = mixed, .kv_lengths = uneven_keys),
    CASE("converted in the loader", 2, 70, 300, 2, 1, 256, 192, CAUSAL | Q_POSITIONS, .k_type = AK_Q4_0,
         .v_type = AK_FP8_E4M3, .page_size = 3, .hidden_percent = 5),
    CASE("fp8 cache", 2, 70, 300, 4, 2, 128, 128, CAUSAL | KV_SCALES, .k_type = AK_FP8_E4M3),
    CASE("quantised cache", 2, 70, 300, 4, 2, 96, 64, CAUSAL, .k_type = AK_Q8_0, .v_type = AK_Q4_0),
    CASE("q5_0 and q4_1 cache", 2, 70, 300, 4, 2, 128, 128, CAUSAL, .k_type = AK_Q5_0, .v_type = AK_Q4_1),
    CASE("iq4_nl and q5_1 cache", 2, 70, 300, 4, 2, 64, 64, CAUSAL | INVARIANT, .k_type = AK_IQ4_NL, .v_type = AK_Q5_1),
    CASE("int8 products", 1, 70, 300, 4, 2, 64, 64, CAUSAL | LSE, .k_type = AK_Q4_0, .compute_type = AK_INT8),
    CASE("f16 products", 1, 200, 300, 4, 1, 128, 128, CAUSAL_BIAS, .k_type = AK_F16, .compute_type = AK_F16),
    CASE("f32 products", 1, 70, 140, 2, 1, 64, 64, CAUSAL | F32_OUT, .compute_type = AK_F32),
};

static bool one_type_each; // the emulator is slow, so there the cases take the types in turn

static void matches_float64(void **state) {
    const scenario *given = *state;
    uint64_t index = (uint64_t)(given - cases);
    EACH_FLOAT (type) {
        if (one_type_each && (index + type) % 3 != 0) continue;
        scenario s = *given;
        s.type = type;
        check_scenario(s, index * 3 + type);
    }
}

static void what_models_use_stays_on_the_hopper_kernel(void **state) {
    if (!is_hopper()) skip();
    const unsigned features[] = {0,    LEFT, PACKED, Q_LENGTHS | KV_LENGTHS, SINKS | LSE, ALIBI, Q_VALID | KV_VALID,
                                 BIAS, MASK};
    const struct {
        int head, value;
    } sizes[] = {{64, 64}, {72, 72}, {80, 80}, {96, 96}, {128, 128}, {192, 128}, {256, 256}};
    for (size_t n = 0; n < COUNT(features) * COUNT(sizes); n++) {
        scenario s = {.batch = 2,
                      .q_length = 99,
                      .q_heads = 4,
                      .kv_heads = 2,
                      .head_size = sizes[n % COUNT(sizes)].head,
                      .value_size = sizes[n % COUNT(sizes)].value,
                      .features = CAUSAL | features[n / COUNT(sizes)],
                      .type = n % 2 ? AK_F16 : AK_BF16,
                      .chunk = n % 3 ? 0 : 32,
                      .softcap = n % 5 ? 0 : 30};
        ak_attention_args args = make_call(&memory, s, 1);
        assert_non_null(strstr(kernel_for(&args), "hopper"));
        arena_free(&memory);
    }
}

// An argument picks cases by name, with * and ? as wildcards.
int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    one_type_each = is_emulated() && argc == 1;
    struct CMUnitTest tests[COUNT(cases) + 1] = {[COUNT(cases)] = TEST(what_models_use_stays_on_the_hopper_kernel)};
    for (size_t i = 0; i < COUNT(cases); i++) {
        tests[i] = (struct CMUnitTest){.name = cases[i].name,
                                       .test_func = matches_float64,
                                       .teardown_func = empty_memory,
                                       .initial_state = (void *)&cases[i]};
    }
    return RUN_TESTS(tests);
}
