// Opens the contexts under test, and makes and checks the calls that many tests share.
#include "fixture.h"

#include "gradients.h"

enum { EXIT_SKIPPED = 77 };

ak_context *context;
ak_context *checked_context;
arena memory;

static void skip_unless(bool present, const char *reason) {
    if (present) return;
    printf("skipped: %s\n", reason);
    exit(EXIT_SKIPPED);
}

// A back end that EXPECTED_BACKEND names must open, so that a broken module cannot pass for a missing GPU.
static void require_expected_backend(void) {
    const char *value = getenv("EXPECTED_BACKEND");
    if (!value || !*value) return;
    char expected[16]; // a copy, since the next getenv may reuse the value's memory
    snprintf(expected, sizeof expected, "%s", value);
    const char *tested = getenv("ATTNKIT_BACKEND");
    if (tested && strcmp(tested, expected) != 0) return;
    setenv("ATTNKIT_BACKEND", expected, true);
    ak_context *trial;
    if (ak_context_create(NULL, &trial) != AK_OK) {
        printf("failed: EXPECTED_BACKEND is %s, but %s\n", expected, ak_last_error());
        exit(EXIT_FAILURE);
    }
    ak_context_destroy(trial);
}

void open_test_context(void) {
    require_expected_backend();
    ak_status status = ak_context_create(NULL, &context);
    skip_unless(status != AK_UNSUPPORTED, ak_last_error());
    must(status);
    const char *description = ak_context_description(context);
    const char *cap = getenv(on_gpu() ? "ATTNKIT_CUDA_ARCH" : "ATTNKIT_CPU_ISA");
    skip_unless(!cap || strstr(description, cap), description);
    printf("testing on %s\n", description);
    must(ak_context_create(&(ak_context_args){.struct_size = sizeof(ak_context_args), .checked = 1}, &checked_context));
    memory.context = context;
    cmocka_set_skip_filter(getenv("SKIPPED_TESTS"));
}

int close_test_context(void **state) {
    ak_context_destroy(context);
    ak_context_destroy(checked_context);
    return 0;
}

int empty_memory(void **state) {
    memory.context = context;
    arena_free(&memory);
    return 0;
}

int int_argument(int argc, char **argv, int index, int absent) {
    return index < argc ? (int)strtol(argv[index], NULL, 10) : absent;
}

bool on_gpu(void) { return ak_context_backend(context) != AK_BACKEND_CPU; }

bool is_hopper(void) { return strstr(ak_context_description(context), "sm_90"); }

bool is_emulated(void) { return getenv("EMULATED_GPU"); }

ak_context *context_with_threads(int threads) {
    ak_context *made;
    must(ak_context_create(&(ak_context_args){.struct_size = sizeof(ak_context_args), .threads = threads}, &made));
    return made;
}

ak_context *context_with_sms(int sms) {
    // Only the message for too large a margin tells how many SMs the GPU has.
    const char *before_count = "fewer than the GPU's ";
    ak_context_args args = {.struct_size = sizeof args, .sm_margin = INT32_MAX};
    ak_context *made;
    expect_message(ak_context_create(&args, &made), AK_INVALID, before_count);
    const char *count = strstr(ak_last_error(), before_count) + strlen(before_count);
    args.sm_margin = (int32_t)strtol(count, NULL, 10) - sms;
    must(ak_context_create(&args, &made));
    return made;
}

size_t buffer_bytes(const ak_tensor *t) { return (size_t)buffer_of(&memory, t->data)->bytes; }

const char *kernel_for(const ak_attention_args *args) {
    const char *kernel;
    ak_attention_args device_args = on_device(&memory, *args);
    must(ak_attention_query(memory.context, &device_args, NULL, &kernel));
    return kernel;
}

void attend(const ak_attention_args *args) {
    if (arena_attention(&memory, args) != AK_OK) fail_msg("%s", ak_last_error());
}

void check_scenario(scenario s, uint64_t seed) {
    memory.guard_front = seed % 3 == 0;
    ak_attention_args args = make_call(&memory, s, seed);
    must(s.backward ? arena_both_passes(&memory, &args) : arena_attention(&memory, &args));
    double error = s.backward ? worst_gradient_error(&memory, &args) : 0;
    error = fmax(error, worst_error(&memory, &args));
    s = with_defaults(s);
    if (!(error <= 1)) {
        fail_msg("%s, seed %d, on %s: %g times the allowed error (%s/%s/%s B%d S%d/%d H%d/%d D%d/%d, pages of %d, "
                 "features %#x)",
                 s.name, (int)seed, kernel_for(&args), error, type_name(s.type), type_name(s.k_type),
                 type_name(s.v_type), s.batch, s.q_length, s.kv_length, s.q_heads, s.kv_heads, s.head_size,
                 s.value_size, s.page_size, s.features);
    }
    arena_free(&memory);
}

void expect_message(ak_status got, ak_status expected, const char *words) {
    if (got != expected || !strstr(ak_last_error(), words)) {
        fail_msg("status %d, \"%s\"; expected status %d and \"%s\"", got, ak_last_error(), expected, words);
    }
}
