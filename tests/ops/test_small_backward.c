// Backward passes small enough for compute-sanitizer's racecheck, which .ci/gpu-sanitizer runs.
// With the arguments STEP and FIRST, it takes every STEP-th case from FIRST on.
// Runs on: one CPU and the GPUs.
#include "harness/fixture.h"

#define CASE(title, sq, sk, hq, d, value_type, ...)                                                                    \
    {CASE_COLUMNS(title, 1, sq, sk, hq, 1, d), .type = (value_type), .backward = true, .features = __VA_ARGS__}

// Three tiles of 64 along an axis make a CTA refill a stage that it has read.
static const scenario cases[] = {
    // name, q and kv length, q heads, head size, type, features and other options
    CASE("three query tiles", 130, 20, 1, 64, AK_BF16, 0),
    CASE("three key tiles", 20, 130, 1, 128, AK_F16, 0),
    CASE("causal, grouped, dsinks", 70, 70, 2, 64, AK_F16, CAUSAL | SINKS),
    CASE("dbias", 66, 66, 2, 64, AK_BF16, BIAS),
    CASE("dropout", 66, 66, 1, 64, AK_F16, 0, .dropout = 0.3f),
    CASE("masks", 66, 130, 1, 64, AK_BF16, MASK | SEGMENTS),
    CASE("five steps, and two CTAs", 300, 200, 1, 128, AK_BF16, 0),
    CASE("wide heads, in three steps", 130, 66, 1, 192, AK_BF16, 0),
    CASE("wide heads and narrow values", 130, 66, 1, 192, AK_BF16, MASK, .value_size = 128),
    CASE("a dense bias", 130, 130, 1, 128, AK_BF16, 0, .model_bias = BIAS_BY_HEAD),
    CASE("sliced heads", 66, 66, 1, 272, AK_BF16, 0),
    CASE("converted rows", 66, 66, 1, 40, AK_F16, MISALIGNED),
    CASE("f32", 66, 20, 1, 16, AK_F32, 0),
};

static int case_step;
static int first_case;

static void gradients_match_float64(void **state) {
    assert_in_range(first_case, 0, COUNT(cases) - 1);
    for (int n = first_case; n < (int)COUNT(cases); n += case_step) check_scenario(cases[n], (uint64_t)n);
}

int main(int argc, char **argv) {
    case_step = int_argument(argc, argv, 1, 1);
    first_case = int_argument(argc, argv, 2, 0);
    const struct CMUnitTest tests[] = {TEST(gradients_match_float64)};
    return RUN_TESTS(tests);
}
