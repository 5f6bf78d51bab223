// Dropout and the backward pass.
// Runs on: every ISA and GPU.
#include "harness/gradients.h"
#include "harness/ramp.h"

#define CASE(title, b, sq, sk, hq, hkv, d, dv, ...)                                                                    \
    {CASE_COLUMNS(title, b, sq, sk, hq, hkv, d), .value_size = (dv), .backward = true, .features = __VA_ARGS__}

static const scenario cases[] = {
    // name, batch, q and kv length, q and kv heads, head and value size, features and other options
    CASE("one value", 1, 1, 1, 1, 1, 1, 1, 0),
    CASE("whole tiles", 1, 128, 192, 2, 2, 64, 64, WORKSPACE),
    CASE("causal, grouped", 2, 150, 200, 4, 2, 128, 128, CAUSAL),
    CASE("empty rows", 1, 200, 70, 2, 1, 64, 64, CAUSAL | SINKS),
    CASE("head size 80", 1, 100, 140, 2, 2, 80, 80, HEAD_MAJOR | F32_OUT),
    CASE("head size 192/128", 1, 100, 140, 1, 1, 192, 128, CAUSAL | BIAS),
    CASE("head size 256", 1, 130, 100, 2, 1, 256, 256, 0),
    CASE("head size 512", 1, 40, 70, 1, 1, 512, 512, CAUSAL),
    CASE("values wider than keys", 1, 70, 90, 1, 1, 24, 200, 0),
    CASE("odd sizes", 2, 67, 131, 3, 1, 17, 5, MISALIGNED),
    CASE("long window", 1, 2500, 2500, 1, 1, 16, 16, CAUSAL | LEFT, .window_left = 40),
    CASE("many query tiles", 1, 4300, 20, 2, 1, 16, 16, 0),
    CASE("many key tiles", 1, 20, 4300, 1, 1, 16, 16, KV_VALID),
    CASE("lengths", 4, 100, 150, 2, 1, 64, 64, CAUSAL | Q_LENGTHS | KV_LENGTHS | SINKS),
    CASE("packed", 5, 150, 150, 2, 1, 64, 64, CAUSAL | PACKED | BIAS),
    CASE("softcap and bias", 2, 100, 220, 2, 1, 32, 32, BIAS | BIAS_SCALE | KV_SCALES, .softcap = 1.5f),
    CASE("positions", 1, 150, 200, 2, 1, 32, 32, CAUSAL | Q_POSITIONS | KV_POSITIONS | ALIBI),
    CASE("segments", 2, 300, 300, 1, 1, 32, 32, SEGMENTS | MASK | KEY_LIMITS | Q_VALID),
    CASE("splash", 1, 300, 300, 2, 1, 32, 32, SPLASH),
    CASE("blocks", 1, 200, 300, 4, 2, 32, 32, LISTED, .q_block = 40, .kv_block = 48, .block_percent = 30),
    CASE("dropout", 2, 140, 200, 2, 1, 128, 128, CAUSAL | SINKS | BIAS, .dropout = 0.3f),
    CASE("all dropped", 1, 70, 70, 1, 1, 32, 32, 0, .dropout = 1),
    CASE("f16 products", 1, 100, 140, 2, 1, 64, 64, CAUSAL, .k_type = AK_F16, .compute_type = AK_F16),
};

// ---- The backward pass ----

static void gradients_match_float64(void **state) {
    for (size_t n = 0; n < COUNT(cases); n++) {
        EACH_FLOAT (type) {
            if (is_emulated() && (n + type) % 3) continue; // each case in one type
            scenario s = cases[n];
            s.type = type;
            check_scenario(s, n * 3 + type);
        }
    }
}

// Hopper has three main loops, by head size.
static void each_head_size_takes_each_kind_of_softmax(void **state) {
    const int sizes[][2] = {{64, 64}, {128, 96}, {160, 128}, {192, 128}, {192, 192}, {256, 256}};
    const scenario kinds[] = {
        CASE("whole groups", 3, 70, 520, 2, 1, 0, 0, CAUSAL | KV_LENGTHS),
        CASE("parts of a group", 1, 330, 200, 3, 1, 0, 0, CAUSAL | LEFT, .window_left = 100),
        CASE("dropout alone", 2, 200, 140, 1, 1, 0, 0, CAUSAL | PACKED, .dropout = 0.3f),
        CASE("a dense bias", 2, 200, 200, 2, 1, 0, 0, CAUSAL, .model_bias = BIAS_BY_HEAD),
        CASE("a bias by key, and dropout", 1, 140, 200, 1, 1, 0, 0, 0, .model_bias = BIAS_BY_KEY, .dropout = 0.2f),
        CASE("every modifier", 1, 130, 100, 2, 1, 0, 0, BIAS | MASK | ALIBI, .softcap = 3, .dropout = 0.2f),
        CASE("blocks", 1, 250, 250, 2, 2, 0, 0, LISTED, .q_block = 64, .kv_block = 64, .block_percent = 40),
    };
    if (!is_hopper()) skip();
    for (size_t size = 0; size < COUNT(sizes); size++) {
        for (size_t n = 0; n < COUNT(kinds); n++) {
            scenario s = kinds[n];
            s.head_size = sizes[size][0];
            s.value_size = sizes[size][1];
            s.type = (size + n) % 2 ? AK_F16 : AK_BF16;
            uint64_t seed = size * COUNT(kinds) + n;
            ak_attention_args a = make_call(&memory, s, seed);
            assert_non_null(strstr(kernel_for(&a), "fused"));
            check_scenario(s, seed);
        }
    }
}

static void dbias_sums_along_any_axes(void **state) {
    for (int summed_axes = 0; summed_axes < 16; summed_axes++) { // a bit for each axis
        scenario s = {.batch = 2,
                      .q_length = 70,
                      .kv_length = 140,
                      .q_heads = 2,
                      .kv_heads = 1,
                      .head_size = 16,
                      .features = BIAS,
                      .type = AK_F32,
                      .backward = true};
        ak_attention_args a = make_call(&memory, s, (uint64_t)summed_axes);
        int64_t shape[] = {s.batch, s.q_heads, s.q_length, s.kv_length};
        for (int axis = 0; axis < 4; axis++) {
            if (summed_axes & (1 << axis)) shape[axis] = 1;
        }
        ((ak_gradient_args *)a.gradients)->dbias = arena_tensor(&memory, AK_F32, 4, shape);
        must(arena_both_passes(&memory, &a));
        assert_true(worst_gradient_error(&memory, &a) <= 1);
        arena_free(&memory);
    }
}

static void the_reference_notices_a_missing_key(void **state) {
    EACH_FLOAT (type) {
        scenario s = {
            .q_length = 20, .kv_length = 100, .head_size = 64, .features = CAUSAL, .type = type, .backward = true};
        ak_attention_args args = make_call(&memory, s, 1);
        ak_attention_args shifted = args;
        shifted.q_offset = -1;
        must(arena_both_passes(&memory, &args));
        attend(&shifted);
        int noticed = 0; // a key of little weight may go unnoticed in its row
        for (int i = 0; i < 20; i++) {
            if (query_gradient_error(&args, sequence_at(&args, 0), i, 0) > 1) noticed++;
        }
        assert_in_range(noticed, 10, 20);
        assert_true(key_gradient_error(&args, sequence_at(&args, 0), 83, 0) > 1);
    }
}

static ak_attention_args small_call(int head_size) {
    scenario s = {.batch = 2,
                  .q_length = 5,
                  .kv_length = 8,
                  .q_heads = 4,
                  .kv_heads = 2,
                  .head_size = head_size,
                  .type = AK_F32,
                  .backward = true};
    return make_call(&memory, s, 1);
}

static void expect_zeros(const ak_tensor *t) {
    for (size_t n = 0; n < buffer_bytes(t) / sizeof(float); n++) assert_true(((float *)t->data)[n] == 0);
}

static void expect_finite(const ak_tensor *t) {
    for (size_t n = 0; n < buffer_bytes(t) / sizeof(float); n++) assert_true(isfinite(((float *)t->data)[n]));
}

static void a_side_without_tokens_gives_the_other_zeros(void **state) {
    ak_attention_args a = small_call(32);
    ak_gradient_args *g = (ak_gradient_args *)a.gradients;
    a.q.shape[1] = a.out.shape[1] = a.lse.shape[1] = g->dout.shape[1] = g->dlse.shape[1] = g->dq.shape[1] = 0;
    must(arena_both_passes(&memory, &a));
    expect_zeros(&g->dk);
    expect_zeros(&g->dv);

    a = small_call(32);
    g = (ak_gradient_args *)a.gradients;
    a.k.shape[1] = a.v.shape[1] = g->dk.shape[1] = g->dv.shape[1] = 0;
    must(arena_both_passes(&memory, &a));
    expect_zeros(&g->dq);
}

static void a_huge_bias_gives_finite_gradients(void **state) {
    const double biases[] = {-1e9, -3e38};
    for (size_t n = 0; n < COUNT(biases); n++) {
        ak_attention_args a = small_call(32);
        a.bias = tensor_of(AK_F32, SHAPE(1, 1, 1, 1), &biases[n]);
        must(arena_both_passes(&memory, &a));
        expect_finite(&a.gradients->dq);
        expect_finite(&a.gradients->dk);
        expect_finite(&a.gradients->dv);
    }
}

// One key takes all of a row's weight, so its dv is dout. Scores of 10^6 are 1/8 apart in f32, and an exponent that
// kept their rounding error would put that weight several per cent off.
static void huge_scores_give_exact_weights(void **state) {
    enum { QUERIES = 64, KEYS = 200, WINNER = 70 };
    EACH_FLOAT (type) {
        ak_attention_args a =
            ramp_of((scenario){.q_length = QUERIES, .kv_length = KEYS, .type = type, .backward = true});
        const ak_gradient_args *g = a.gradients;
        a.has_scale = 1;
        // AMX scales its scores after the product, and the CPU's backward pass before, so there they must not round.
        a.scale = on_gpu() || type != AK_BF16 ? 0.11f : 0.125f;
        for (int j = 0; j < KEYS; j++) set_row(&a.k, address_of(&a.k, 0, j, 0, 0), j == WINNER ? 500 : 400);
        for (int i = 0; i < QUERIES; i++) {
            set_row(&a.q, address_of(&a.q, 0, i, 0, 0), 300 + 2 * i);
            set_row(&g->dout, address_of(&g->dout, 0, i, 0, 0), 0);
            encode(type, address_of(&g->dout, 0, i, 0, i), 1); // so channel i of dv is row i's weight
        }
        must(arena_both_passes(&memory, &a));
        double weights[CHANNELS];
        read_row(&g->dv, address_of(&g->dv, 0, WINNER, 0, 0), weights);
        for (int i = 0; i < QUERIES; i++) expect_near(weights[i], 1, type);
    }
}

static void reproducible_gives_the_same_bits(void **state) {
    bool has_fused_kernel = on_gpu() && !is_emulated(); // it takes 16-bit operands, and its sums need many CTAs to vary
    scenario s = {.batch = 2,
                  .q_length = has_fused_kernel ? 2000 : 300,
                  .q_heads = 2,
                  .kv_heads = 1,
                  .head_size = 32,
                  .features = CAUSAL | BIAS | SINKS | F32_OUT,
                  .type = has_fused_kernel ? AK_BF16 : AK_F32,
                  .backward = true,
                  .reproducible = true};
    for (int n = 0; n < 2; n++) {
        ak_attention_args a = make_call(&memory, s, 1);
        must(arena_both_passes(&memory, &a));
    }
    int per_call = memory.count / 2;
    const buffer *first = memory.buffers;
    const buffer *second = memory.buffers + per_call;
    for (int n = 0; n < per_call; n++) assert_memory_equal(first[n].host, second[n].host, first[n].bytes);
}

// ---- Dropout ----

// With equal scores and V the identity, out shows which weights were kept.
static ak_attention_args identity(int batch, int queries, int heads, float dropout) {
    scenario s = {.batch = batch, .q_length = queries, .kv_length = CHANNELS, .q_heads = heads, .type = AK_F32};
    ak_attention_args a = ramp_of(s);
    float *v = a.v.data;
    for (int row = 0; row < batch * CHANNELS * heads; row++) {
        int j = row / heads % CHANNELS;
        for (int d = 0; d < CHANNELS; d++) v[row * CHANNELS + d] = d == j ? 1 : 0;
    }
    a.dropout = dropout;
    return a;
}

// The published answer of Philox-4x32-10 for a zero counter and key is 6627e8d5 e169c58d bc57ac4c 9b00dbd8.
static void the_hash_is_philox(void **state) {
    const int bits_of_key[] = {0xe8d5, 0x6627, 0xc58d, 0xe169, 0xac4c, 0xbc57, 0xdbd8, 0x9b00};
    ak_attention_args a = identity(1, 1, 1, 0);
    for (size_t j = 0; j < COUNT(bits_of_key); j++) {
        for (int threshold = bits_of_key[j]; threshold <= bits_of_key[j] + 1; threshold++) {
            a.dropout = (float)threshold / 65536;
            attend(&a);
            bool is_kept = bits_of_key[j] >= threshold;
            expect_near(((float *)a.out.data)[j], is_kept ? 1.0 / CHANNELS / (1 - a.dropout) : 0, AK_F32);
            expect_lse(&a, 0, 0, 0, log(CHANNELS));
        }
    }
}

static void dropout_keeps_its_share_independently(void **state) {
    enum { QUERIES = 128, HEADS = 4 };
    enum { SEQUENCE = QUERIES * HEADS * CHANNELS, ALL = 3 * SEQUENCE, SAMPLES = 2 * SEQUENCE }; // values of out
    ak_attention_args a = identity(3, QUERIES, HEADS, 0.25f);
    ak_attention_args reseeded = a;
    reseeded.out = arena_tensor(&memory, AK_F32, 4, a.out.shape);
    reseeded.seed = UINT64_C(1) << 32;
    attend(&a);
    attend(&reseeded);
    const float *first = a.out.data;
    // Each weight is paired with the one at the same offset from these. Eight keys share a hash.
    const float *others[] = {
        first,                    // itself
        first + 1,                // the next key
        first + 8,                // the next hash
        first + CHANNELS,         // the next head
        first + HEADS * CHANNELS, // the next query
        first + SEQUENCE,         // the next sequence
        reseeded.out.data,        // another seed
    };
    for (size_t other = 0; other < COUNT(others); other++) {
        double both_kept = 0;
        for (int n = 0; n < SAMPLES; n++) {
            if (first[n] != 0 && others[other][n] != 0) both_kept++;
        }
        double expected = others[other] == first ? 0.75 : 0.75 * 0.75;
        assert_true(fabs(both_kept / SAMPLES - expected) < 0.01); // four standard deviations
    }

    // seed_offset adds to the seed, with a carry into its high half.
    a.seed = UINT32_MAX;
    a.seed_offset = tensor_of(AK_I32, SHAPE(2), VALUES(1, 0));
    attend(&a);
    assert_memory_equal(a.out.data, reseeded.out.data, ALL * sizeof(float));
}

// ---- Bad input ----

static void expect_refusal(const ak_gradient_args *valid, const ak_attention_args *bad, ak_status status,
                           const char *words) {
    expect_message(arena_call(&memory, ak_attention_backward, context, bad), status, words);
    assert_true(is_wiped(&memory, &valid->dq));
    assert_true(is_wiped(&memory, &valid->dk));
    assert_true(is_wiped(&memory, &valid->dv));
    arena_free(&memory);
}

// `change` is a statement that breaks the valid arguments `a`, or their gradients `g`.
#define REFUSED(status, change, words)                                                                                 \
    do {                                                                                                               \
        ak_attention_args a = small_call(32);                                                                          \
        ak_gradient_args *g = (ak_gradient_args *)a.gradients;                                                         \
        ak_gradient_args valid = *g;                                                                                   \
        change;                                                                                                        \
        expect_refusal(&valid, &a, status, words);                                                                     \
    } while (0)

static void make_fp8(ak_tensor *t) {
    t->type = AK_FP8_E4M3;
    t->stride[3] = 1;
}

static void make_paged(ak_attention_args *a) {
    a->page_table = tensor_of(AK_I32, SHAPE(2, 1), VALUES(0, 1));
    a->kv_lengths = tensor_of(AK_I32, SHAPE(2), VALUES(8, 8));
}

static void bad_arguments_are_refused(void **state) {
    REFUSED(AK_INVALID, a.gradients = NULL, "gradients is NULL");
    REFUSED(AK_INVALID, a.lse = (ak_tensor){0}, "lse is missing");
    REFUSED(AK_INVALID, g->dk = (ak_tensor){0}, "dk is missing");
    REFUSED(AK_INVALID, g->dout.shape[1] = 4, "dout has shape");
    REFUSED(AK_INVALID, g->dv.type = AK_F16, "dv has type f16");
    REFUSED(AK_INVALID, g->dq.data = g->dout.data, "dq overlaps dout");
    REFUSED(AK_INVALID, g->dsinks = arena_tensor(&memory, AK_F32, SHAPE(4)), "dsinks is given without sinks");
    REFUSED(AK_INVALID, g->dbias = g->dq, "dbias is given without bias");
    REFUSED(AK_INVALID, a.dropout = 1.5f, "dropout is 1.5");
    REFUSED(AK_INVALID, a.dropout = -0.1f, "dropout is -0.1");
    REFUSED(AK_INVALID, a.dropout = NAN, "dropout is nan");
    REFUSED(AK_INVALID, a.seed_offset = arena_tensor(&memory, AK_I32, SHAPE(1)), "seed_offset has shape");
    REFUSED(AK_UNSUPPORTED, make_fp8(&a.v), "v is a quantised cache");
    REFUSED(AK_UNSUPPORTED, make_paged(&a), "a paged cache is unsupported");
    REFUSED(AK_UNSUPPORTED, a = small_call(513), "q has head size 513");
    ak_attention_args with_gradients = on_device(&memory, small_call(32));
    expect_message(ak_flash_attention(context, &with_gradients), AK_INVALID, "only ak_attention_backward");
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(gradients_match_float64),
                                       TEST(each_head_size_takes_each_kind_of_softmax),
                                       TEST(dbias_sums_along_any_axes),
                                       TEST(the_reference_notices_a_missing_key),
                                       TEST(a_side_without_tokens_gives_the_other_zeros),
                                       TEST(a_huge_bias_gives_finite_gradients),
                                       TEST(huge_scores_give_exact_weights),
                                       TEST(reproducible_gives_the_same_bits),
                                       TEST(the_hash_is_philox),
                                       TEST(dropout_keeps_its_share_independently),
                                       TEST(bad_arguments_are_refused)};
    return RUN_TESTS(tests);
}
