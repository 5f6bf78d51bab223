// Random calls with wide heads, as in MLA, against float64. Where Hopper's kernel for them exists, it is forced, since
// only large calls would reach it otherwise.
// Runs on: one CPU and the GPUs.
#include "harness/fixture.h"

// A context whose calls in this type go to Hopper's MLA kernel, or NULL.
static ak_context *context_with_mla_kernel(ak_type type) {
    if (!is_hopper()) return NULL;
    ak_context *forced = NULL;
    setenv("ATTNKIT_KERNEL", type == AK_F16 ? "cuda-hopper-f16-mla" : "cuda-hopper-bf16-mla", true);
    ak_status status = ak_context_create(NULL, &forced);
    unsetenv("ATTNKIT_KERNEL");
    must(status);
    return forced;
}

// Heads, a cache and options that the kernel takes.
static scenario random_wide_heads(rng *r, ak_type type) {
    scenario s = {.name = "wide heads", .type = type, .features = LSE};
    s.head_size = PICK(r, 576, 576, 576, 512, 320);
    s.value_size = PICK(r, 512, 512, 288);
    s.kv_heads = PICK(r, 1, 1, 2);
    s.q_heads = s.kv_heads * PICK(r, 4, 16, 20, 64);
    s.page_size = PICK(r, 0, 0, 1, 16, 24, 64);
    s.hidden_percent = s.page_size ? PICK(r, 0, 0, 20) : 0;
    s.k_type = PICK(r, type, type, AK_FP8_E4M3);
    s.softcap = (float)PICK(r, 0, 0, 0, 5);
    s.window_left = random_int(r, 0, 200);
    const unsigned options[] = {CAUSAL, LEFT, SINKS, KV_SCALES, F32_OUT, KV_LENGTHS, WORKSPACE};
    for (size_t n = 0; n < COUNT(options); n++) s.features |= random_chance(r, 35) ? options[n] : 0;
    s.features |= (unsigned)PICK(r, 0, Q_LENGTHS, PACKED_Q);
    if (s.value_size <= s.head_size && random_chance(r, 70)) s.features |= V_IN_K;
    return s;
}

// `set_lengths` completes each scenario. Other kernels get fewer calls, and so does the emulator.
static void check_random_calls(int count, void (*set_lengths)(rng *r, scenario *s)) {
    for (ak_type type = AK_F16; type <= AK_BF16; type++) {
        ak_context *forced = context_with_mla_kernel(type);
        memory.context = forced ? forced : context;
        int calls = count / (forced ? 1 : 8) / (is_emulated() ? 5 : 1);
        for (int seed = 0; seed < calls; seed++) {
            rng r = {(uint64_t)(seed * 2 + type)};
            scenario s = random_wide_heads(&r, type);
            set_lengths(&r, &s);
            check_scenario(s, (uint64_t)seed);
        }
        memory.context = context;
        ak_context_destroy(forced);
    }
}

static void set_short_lengths(rng *r, scenario *s) {
    s->batch = random_int(r, 1, 3);
    s->q_length = PICK(r, 1, 1, 2, 5);
    s->kv_length = random_int(r, 1, 260);
    s->listed_keys = PICK(r, 0, 0, 7, 100);
}

static void short_calls(void **state) { check_random_calls(40, set_short_lengths); }

static void set_long_lengths(rng *r, scenario *s) {
    s->batch = random_int(r, 1, 3);
    s->q_length = PICK(r, 1, 2);
    s->kv_length = random_int(r, 3000, 5000);
    s->window_left *= 20;
    s->listed_keys = PICK(r, 0, 0, 2500);
}

static void keys_that_are_split(void **state) { check_random_calls(8, set_long_lengths); }

static void set_many_queries(rng *r, scenario *s) {
    s->batch = 2;
    s->q_heads = 16 * s->kv_heads;
    s->listed_keys = PICK(r, 0, 60);
    s->q_length = s->listed_keys ? 200 : 700;
    s->kv_length = random_int(r, 40, 150);
}

static void several_work_tiles_for_each_cta(void **state) { check_random_calls(6, set_many_queries); }

// It is long enough for Hopper's kernel, which has no such products.
static void a_call_in_another_compute_type_goes_to_decode(void **state) {
    scenario s = {CASE_COLUMNS("f32 products", 2, 1, 4096, 128, 1, 576), .value_size = 512, .features = V_IN_K};
    s.type = AK_BF16;
    s.compute_type = AK_F32;
    s.listed_keys = 2048;
    ak_attention_args args = make_call(&memory, s, 1);
    assert_null(strstr(kernel_for(&args), "mla"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(short_calls),
        TEST(keys_that_are_split),
        TEST(several_work_tiles_for_each_cta),
        TEST(a_call_in_another_compute_type_goes_to_decode),
    };
    return RUN_TESTS(tests);
}
