// Every kernel in the registry runs, and agrees with float64. Each is forced by ATTNKIT_KERNEL, and offered small calls
// until it accepts one. The most demanding calls come first, so that a kernel meets its widest heads and its options.
// Runs on: every ISA and GPU.
#include "harness/ramp.h"

#include "core/util/elementwise.h"
#include "dispatch/context.h"
#include "harness/conv.h"
#include "harness/delta.h"
#include "harness/shapes.h"

#include <ctype.h>
#include <strings.h>

// With it, check_scenario aligns every tensor, and make_ssd_call makes no query, which a forced kernel might refuse.
enum { SEED = SEED_WITHOUT_WORKSPACE };

// Makes one call on `context`, whose kernel is forced, and checks its results. Returns false if the kernel accepts
// none.
typedef bool trial(void);

// Whether the forced kernel accepted a call. Any failure but its refusal fails the test.
static bool was_accepted(ak_status status) {
    if (status == AK_OK) return true;
    expect_message(status, AK_UNSUPPORTED, "cannot serve this call because");
    return false;
}

// ---- Attention ----

typedef struct head_sizes {
    int head_size, value_size;
    unsigned features;
} head_sizes;

static const head_sizes attention_sizes[] = {
    {.head_size = 576, .value_size = 512, .features = V_IN_K},
    {.head_size = 512, .value_size = 512},
    {.head_size = 256, .value_size = 256},
    {.head_size = 256, .value_size = 256, .features = V_IN_K}, // in half the smem
    {.head_size = 192, .value_size = 128},
    {.head_size = 160, .value_size = 160},
    {.head_size = 128, .value_size = 128},
    {.head_size = 96, .value_size = 96},
    {.head_size = 64, .value_size = 64},
    {.head_size = 32, .value_size = 32},
};

static bool try_scenario(scenario s) {
    s = with_defaults(s);
    attention_shapes call;
    make_attention_shapes(&call, s, ALIGNED_ADDRESSES);
    const char *kernel;
    if (!was_accepted(ak_attention_query(context, &call.args, NULL, &kernel))) return false;
    assert_string_equal(kernel, context->device.forced_kernel->name);
    check_scenario(s, SEED);
    return true;
}

// Offers a call in every type, and unless it is backward, with every kind of cache and last with int8 and fp8 products.
static bool try_types(scenario s) {
    const ak_type caches[] = {AK_NONE, AK_FP8_E4M3, AK_Q8_0, AK_Q4_0};
    for (size_t n = 0; n < (s.backward ? 1 : COUNT(caches)); n++) {
        EACH_FLOAT (type) {
            s.type = type;
            s.k_type = caches[n];
            if (try_scenario(s)) return true;
        }
    }
    if (s.backward) return false;
    s.compute_type = AK_INT8;
    if (try_scenario(s)) return true;
    s.type = s.k_type = s.compute_type = AK_FP8_E4M3;
    return try_scenario(s);
}

static bool try_head_sizes(scenario s) {
    for (size_t n = 0; n < COUNT(attention_sizes); n++) {
        scenario sized = s;
        sized.head_size = attention_sizes[n].head_size;
        sized.value_size = attention_sizes[n].value_size;
        sized.features |= attention_sizes[n].features;
        if (s.backward && sized.head_size > AK_MAX_BACKWARD_SIZE) continue;
        if (try_types(sized)) return true;
    }
    return false;
}

static bool try_options_and_queries(scenario s) {
    const unsigned options[] = {CAUSAL | LSE | ALIBI | SINKS | MASK, CAUSAL | LSE | ALIBI, CAUSAL | LSE};
    const int q_lengths[] = {25, 1}; // more than decode takes, and then fewer
    for (size_t option = 0; option < COUNT(options); option++) {
        for (size_t n = 0; n < COUNT(q_lengths); n++) {
            s.features = options[option];
            s.q_length = q_lengths[n];
            if (try_head_sizes(s)) return true;
        }
    }
    return false;
}

static const scenario small_attention = {.name = "a forced kernel", .kv_length = 70, .q_heads = 2, .kv_heads = 1};

static bool try_attention(void) {
    scenario listed = small_attention;
    listed.listed_keys = 40;
    bool takes_lists = try_options_and_queries(listed);
    scenario few_keys = small_attention;
    few_keys.kv_length = 60;
    scenario capped = small_attention;
    capped.softcap = 2;
    return try_options_and_queries(small_attention) || try_options_and_queries(few_keys) || takes_lists ||
           try_options_and_queries(capped);
}

static bool try_backward(void) {
    scenario s = small_attention;
    s.backward = true;
    return try_options_and_queries(s);
}

// ---- The convolution ----

static bool try_conv_kind(conv_kind kind, unsigned layout) {
    conv_scenario s = {.kind = kind, .batch = 2, .length = kind == CONV_STEP ? 3 : 40, .channels = 20};
    s.features = CONV_BIAS | CONV_SILU | CONV_STATES | layout;
    for (s.width = AK_MAX_CONV_WIDTH; s.width >= 4; s.width /= 2) {
        EACH_FLOAT (type) {
            s.type = type;
            memory.guard_front = true; // which aligns the tensors
            conv_call call = make_conv_call(&memory, s, SEED);
            ak_tensor before = conv_states_before(&memory, &call);
            if (!was_accepted(ON_DEVICE(&memory, run_conv(context, kind, conv_on_device(&memory, &call))))) continue;
            assert_true(conv_result_error(&memory, &call, before, 1) <= 1);
            return true;
        }
    }
    return false;
}

static bool try_conv(void) { return try_conv_kind(CONV_FORWARD, 0) || try_conv_kind(CONV_FORWARD, CONV_DENSE_TOKENS); }
static bool try_conv_step(void) { return try_conv_kind(CONV_STEP, 0); }
static bool try_conv_backward(void) { return try_conv_kind(CONV_BACKWARD, 0); }

// ---- The SSD ----

static bool try_ssd_scenario(ssd_scenario s) {
    arena_free(&memory);
    memory.guard_front = true; // which aligns the tensors
    ak_ssd_args args = make_ssd_call(&memory, s, SEED);
    ak_tensor states_before = ssd_states_before(&memory, &args);
    if (!was_accepted(arena_ssd(&memory, context, &args))) return false;
    assert_true(ssd_result_error(&memory, &args, args.states.data, states_before, 1) <= 1);
    return true;
}

static bool try_state_sizes(ssd_scenario s) {
    const int state_sizes[] = {AK_MAX_SSD_SIZE, 128, 64, 16};
    const unsigned alignments[] = {FUSED, 0};
    unsigned features = s.features | SKIP | GATE | SOFTPLUS;
    for (size_t size = 0; size < COUNT(state_sizes); size++) {
        for (size_t n = 0; n < COUNT(alignments); n++) {
            EACH_FLOAT (type) {
                s.state_size = state_sizes[size];
                s.features = features | alignments[n];
                s.type = type;
                s.state_type = type;
                if (try_ssd_scenario(s)) return true;
            }
        }
    }
    return false;
}

// Two chunks of the longest that a kernel has.
static bool try_scan(void) {
    return try_state_sizes((ssd_scenario){.length = 70, .head_size = 64, .features = INITIAL});
}

// Two chunks, and two tiles of the channels and of the state.
static bool try_scan_backward(void) {
    EACH_FLOAT (type) {
        ssd_scenario s = {.length = 70, .head_size = 72, .state_size = 136, .features = INITIAL | SKIP, .type = type};
        ak_ssd_args args = make_ssd_call(&memory, s, SEED);
        add_ssd_gradients(&memory, &args, SEED);
        ak_ssd_args device_args = ssd_backward_on_device(&memory, args);
        if (!was_accepted(ON_DEVICE(&memory, ak_ssd_scan_backward(context, &device_args)))) continue;
        assert_true(ssd_gradient_error(&memory, &args, 1) <= 1);
        return true;
    }
    return false;
}

static bool try_step(void) {
    return try_state_sizes((ssd_scenario){.batch = 2, .length = 2, .head_size = 16, .features = STEP});
}

// ---- The gated delta rule ----

// With both kinds of gate, at the longest keys that the kernel takes.
static bool try_delta(delta_scenario s) {
    memory.guard_front = true; // which aligns the tensors
    int accepted = 0;
    for (s.key_size = AK_MAX_DELTA_SIZE; s.key_size >= 128 && !accepted; s.key_size /= 2) {
        for (s.type = AK_F32; s.type <= AK_BF16 && !accepted; s.type++) {
            for (unsigned gate = 0; gate <= DELTA_CHANNEL_GATE; gate++) {
                s.features = DELTA_INITIAL | gate;
                ak_delta_args args = make_delta_call(&memory, s, SEED);
                ak_tensor before = delta_states_before(&memory, &args);
                if (was_accepted(arena_delta(&memory, context, &args, s.is_step))) {
                    assert_true(delta_result_error(&memory, &args, s.is_step, before, 1) <= 1);
                    accepted++;
                }
                arena_free(&memory);
            }
        }
    }
    return accepted;
}

static bool try_delta_scan(void) { return try_delta((delta_scenario){.length = 70, .value_size = 24}); }
static bool try_delta_step(void) { return try_delta((delta_scenario){.is_step = true, .length = 2, .value_size = 24}); }

// ---- The utility operators, on tensors [BATCH, TOKENS, HEADS, SIZE] ----

enum { BATCH = 2, TOKENS = 3, HEADS = 2, SIZE = 64, ROWS = BATCH * TOKENS * HEADS };

static ak_tensor wiped_rows(ak_type type) { return arena_tensor(&memory, type, SHAPE(BATCH, TOKENS, HEADS, SIZE)); }

static ak_tensor random_rows(ak_type type, uint64_t seed) {
    return arena_random_tensor(&memory, &(rng){seed}, type, SHAPE(BATCH, TOKENS, HEADS, SIZE));
}

static char *row_at(const ak_tensor *t, int row) { return (char *)t->data + row * t->stride[2]; }

static void expect_row(const ak_tensor *t, int row, const double *expected) {
    double allowed = type_tolerance(t->type) * sqrt(dot(expected, expected, SIZE));
    assert_true(row_distance((ak_type)t->type, row_at(t, row), expected, SIZE) <= allowed);
}

static bool try_merge(void) {
    enum { PARTS = 2 };
    ak_tensor outs[PARTS];
    ak_tensor lses[PARTS];
    ak_tensor device_outs[PARTS];
    ak_tensor device_lses[PARTS];
    for (int n = 0; n < PARTS; n++) {
        outs[n] = random_rows(AK_F16, (uint64_t)n);
        lses[n] = arena_random_tensor(&memory, &(rng){(uint64_t)n}, AK_F32, SHAPE(BATCH, TOKENS, HEADS));
        device_outs[n] = outs[n];
        device_lses[n] = lses[n];
        TO_DEVICE(&memory, &device_outs[n], &device_lses[n]);
    }
    ak_tensor out = wiped_rows(AK_F32);
    ak_merge_args args = {
        .struct_size = sizeof args, .count = PARTS, .outs = device_outs, .lses = device_lses, .out = out};
    TO_DEVICE(&memory, &args.out);
    if (!was_accepted(ON_DEVICE(&memory, ak_merge_attention(context, &args)))) return false;

    for (int row = 0; row < ROWS; row++) {
        double weights[PARTS];
        double sum = 0;
        for (int n = 0; n < PARTS; n++) {
            weights[n] = exp((double)((const float *)lses[n].data)[row]);
            sum += weights[n];
        }
        double expected[SIZE] = {0};
        for (int n = 0; n < PARTS; n++) {
            double values[SIZE];
            read_row(&outs[n], row_at(&outs[n], row), values);
            add_scaled(expected, weights[n] / sum, values, SIZE);
        }
        expect_row(&out, row, expected);
    }
    return true;
}

// The tokens go to the slots in reverse order.
static bool try_write_cache(void) {
    ak_tensor k = random_rows(AK_F32, 1);
    ak_tensor cache = wiped_rows(AK_Q8_0);
    ak_cache_args args = {.struct_size = sizeof args, .k = k, .k_cache = cache};
    args.slots = tensor_of(AK_I32, SHAPE(BATCH, TOKENS), VALUES(5, 4, 3, 2, 1, 0));
    TO_DEVICE(&memory, &args.k, &args.k_cache, &args.slots);
    if (!was_accepted(ON_DEVICE(&memory, ak_write_cache(context, &args)))) return false;

    for (int row = 0; row < ROWS; row++) {
        int slot = BATCH * TOKENS - 1 - row / HEADS;
        assert_true(is_rounded(AK_F32, row_at(&k, row), AK_Q8_0, row_at(&cache, slot * HEADS + row % HEADS), SIZE, 1));
    }
    return true;
}

// The first sequence has one token, and the second has all.
static bool try_repack(void) {
    ak_tensor padded = random_rows(AK_F16, 1);
    ak_tensor packed = arena_tensor(&memory, AK_F16, SHAPE(1 + TOKENS, HEADS, SIZE));
    ak_pack_args args = {.struct_size = sizeof args, .padded = padded, .packed = packed};
    args.cu_seqlens = tensor_of(AK_I32, SHAPE(BATCH + 1), VALUES(0, 1, 1 + TOKENS));
    TO_DEVICE(&memory, &args.padded, &args.packed, &args.cu_seqlens);
    if (!was_accepted(ON_DEVICE(&memory, ak_pack(context, &args)))) return false;

    size_t token_bytes = (size_t)packed.stride[0];
    assert_memory_equal(packed.data, padded.data, token_bytes);
    assert_memory_equal(address_of(&packed, 1, 0, 0, 0), address_of(&padded, 1, 0, 0, 0), TOKENS * token_bytes);
    return true;
}

// Fill and convert have no public call, so this launches the forced kernel as the library does.
static bool launch_forced_kernel(const void *problem) {
    const ak_kernel *kernel = context->device.forced_kernel;
    if (ak_why_not(kernel, &context->device, problem)) return false;
    ak_error error = {""};
    ak_call call = {.device = &context->device, .error = &error};
    const ak_backend_table *table = context->table;
    ak_status status = ON_DEVICE(&memory, (table->launch ? table->launch : kernel->launch)(kernel, &call, problem));
    if (status != AK_OK) fail_msg("%s", error.text);
    return true;
}

static ak_rows device_rows(const ak_tensor *t) {
    return (ak_rows){
        .data = device_pointer(&memory, t->data),
        .batch_stride = t->stride[0],
        .token_stride = t->stride[1],
        .head_stride = t->stride[2],
        .type = t->type,
    };
}

static bool try_fill(void) {
    bool accepted_any = false;
    EACH_FLOAT (type) {
        ak_tensor to = wiped_rows(type);
        ak_fill fill = {.batch = BATCH, .tokens = TOKENS, .heads = HEADS, .size = SIZE, .to = device_rows(&to)};
        fill.value = -2.5f;
        if (!launch_forced_kernel(&fill)) continue;
        accepted_any = true;
        double expected[SIZE];
        for (int i = 0; i < SIZE; i++) expected[i] = fill.value;
        for (int row = 0; row < ROWS; row++) expect_row(&to, row, expected);
    }
    return accepted_any;
}

// The first sequence comes from the second, and the second, whose index is out of range, gets zeros.
static bool try_conversion(ak_type from_type, ak_type to_type) {
    enum { SEQUENCE_ROWS = TOKENS * HEADS };
    ak_tensor from = random_rows(from_type, 1);
    ak_tensor to = wiped_rows(to_type);
    ak_tensor indices = tensor_of(AK_I32, SHAPE(BATCH), VALUES(1, -1));
    ak_convert convert = {
        .batch = BATCH,
        .tokens = TOKENS,
        .heads = HEADS,
        .size = SIZE,
        .to = device_rows(&to),
        .from = device_rows(&from),
        .indices = {.data = device_pointer(&memory, indices.data), .inner_stride = indices.stride[0]},
        .from_batch = BATCH,
    };
    if (!launch_forced_kernel(&convert)) return false;
    for (int row = 0; row < ROWS; row++) {
        double expected[SIZE] = {0};
        if (row < SEQUENCE_ROWS) read_row(&from, row_at(&from, SEQUENCE_ROWS + row), expected);
        expect_row(&to, row, expected);
    }
    return true;
}

static bool try_convert(void) {
    bool accepted_any = false;
    EACH_FLOAT (from_type) {
        EACH_FLOAT (to_type) accepted_any |= try_conversion(from_type, to_type);
    }
    return accepted_any;
}

// ---- The registry ----

static trial *const trials[AK_OP_COUNT] = {
    [AK_OP_ATTENTION] = try_attention,
    [AK_OP_BACKWARD] = try_backward,
    [AK_OP_SSD_SCAN] = try_scan,
    [AK_OP_SSD_STEP] = try_step,
    [AK_OP_MERGE] = try_merge,
    [AK_OP_WRITE_CACHE] = try_write_cache,
    [AK_OP_REPACK] = try_repack,
    [AK_OP_FILL] = try_fill,
    [AK_OP_CONVERT] = try_convert,
    [AK_OP_SSD_BACKWARD] = try_scan_backward,
    [AK_OP_CONV] = try_conv,
    [AK_OP_CONV_STEP] = try_conv_step,
    [AK_OP_CONV_BACKWARD] = try_conv_backward,
    [AK_OP_DELTA_SCAN] = try_delta_scan,
    [AK_OP_DELTA_STEP] = try_delta_step,
};

#define OPERATOR_NAME(number, name) [number] = #name,
static const char *const operator_names[] = {AK_OPERATORS(OPERATOR_NAME)};

enum { MAX_KERNELS = 1024 };

typedef struct registered_kernel {
    const ak_kernel *kernel;
    ak_op op;
} registered_kernel;

// Returns how many there are.
static int list_kernels(registered_kernel list[MAX_KERNELS]) {
    int count = 0;
    for (int op = 0; op < AK_OP_COUNT; op++) {
        ak_kernel_list kernels = context->table->operators[op]->kernels;
        if (!ak_kernel_at(kernels, 0)) fail_msg("%s has no kernel", operator_names[op]);
        for (int n = 0; ak_kernel_at(kernels, n); n++) {
            assert_true(count < MAX_KERNELS);
            list[count++] = (registered_kernel){.kernel = ak_kernel_at(kernels, n), .op = (ak_op)op};
        }
    }
    return count;
}

static ak_status open_with_variable(const char *value, ak_context **opened) {
    setenv("ATTNKIT_KERNEL", value, 1);
    ak_status status = ak_context_create(NULL, opened);
    unsetenv("ATTNKIT_KERNEL");
    return status;
}

// Replaces the fixture's context.
static void force(const char *name) {
    ak_context *forcing;
    must(open_with_variable(name, &forcing));
    arena_free(&memory);
    ak_context_destroy(context);
    context = forcing;
    memory.context = forcing;
}

static int force_nothing(void **state) {
    force("");
    return 0;
}

static void every_operator_has_a_trial(void **state) {
    for (int op = 0; op < AK_OP_COUNT; op++) {
        if (!trials[op]) fail_msg("%s has no trial in this file", operator_names[op]);
    }
}

static const char *own_prefix(void) {
    if (!on_gpu()) return "cpu-";
    return ak_context_backend(context) == AK_BACKEND_CUDA ? "cuda-" : "hip-";
}

static void names_are_unique_and_begin_with_the_back_end(void **state) {
    registered_kernel list[MAX_KERNELS];
    int count = list_kernels(list);
    for (int n = 0; n < count; n++) {
        const char *name = list[n].kernel->name;
        if (strncmp(name, own_prefix(), strlen(own_prefix())) != 0) fail_msg("%s lacks %s", name, own_prefix());
        for (int earlier = 0; earlier < n; earlier++) {
            if (strcasecmp(name, list[earlier].kernel->name) == 0) fail_msg("two kernels are named %s", name);
        }
    }
}

static void every_kernel_runs(void **state) {
    registered_kernel list[MAX_KERNELS];
    int count = list_kernels(list);
    int never_ran = 0;
    for (int n = 0; n < count; n++) {
        const ak_kernel *kernel = list[n].kernel;
        if (!ak_can_run(&context->device, kernel)) {
            print_message("this device cannot run %s\n", kernel->name);
            continue;
        }
        print_message("forcing %s\n", kernel->name);
        force(kernel->name);
        assert_ptr_equal(context->device.forced_kernel, kernel);
        trial *try_operator = trials[list[n].op];
        if (try_operator && try_operator()) continue;
        print_error("%s accepted no call\n", kernel->name);
        never_ran++;
    }
    assert_int_equal(never_ran, 0);
}

// ---- The variable ----

static ak_attention_args one_query(void) {
    return make_call(&memory, (scenario){.q_length = 1, .kv_length = 9, .head_size = 64, .type = AK_F16}, SEED);
}

static const char *decode_kernel(void) {
    ak_attention_args args = one_query();
    return kernel_for(&args);
}

static void a_name_may_be_in_any_letter_case(void **state) {
    const char *name = decode_kernel();
    char upper[128] = "";
    for (size_t i = 0; name[i] && i + 1 < sizeof upper; i++) upper[i] = (char)toupper((unsigned char)name[i]);
    force(upper);
    assert_string_equal(context->device.forced_kernel->name, name);
}

static void an_empty_name_or_another_back_end_s_is_ignored(void **state) {
    const char *names[] = {"", "cpu-anything", "CUDA-anything", "hip-anything"};
    for (size_t n = 0; n < COUNT(names); n++) {
        if (strncasecmp(names[n], own_prefix(), strlen(own_prefix())) == 0) continue;
        force(names[n]);
        assert_null(context->device.forced_kernel);
    }
}

static void an_unknown_name_is_refused(void **state) {
    ak_context *opened = NULL;
    expect_message(open_with_variable("fastest", &opened), AK_INVALID, "ATTNKIT_KERNEL is \"fastest\"; expected");
    expect_message(open_with_variable(own_prefix(), &opened), AK_INVALID, "expected the name of a kernel");
    assert_null(opened);
}

static void a_kernel_that_the_device_cannot_run_is_refused(void **state) {
    registered_kernel list[MAX_KERNELS];
    int count = list_kernels(list);
    int refused = 0;
    for (int n = 0; n < count; n++) {
        const ak_kernel *kernel = list[n].kernel;
        if (ak_can_run(&context->device, kernel)) continue;
        ak_context *opened = NULL;
        const char *cause = ak_has_features(&context->device, kernel->features) ? "shared memory" : "needs a feature";
        expect_message(open_with_variable(kernel->name, &opened), AK_UNSUPPORTED, cause);
        assert_non_null(strstr(ak_last_error(), kernel->name));
        assert_null(opened);
        refused++;
    }
    if (!refused) skip();
}

static void a_forced_kernel_says_why_it_refuses_a_call(void **state) {
    const char *name = decode_kernel();
    force(name);
    ak_attention_args args = one_query();
    args.dropout = 0.5f; // which no decode kernel has
    expect_message(arena_attention(&memory, &args), AK_UNSUPPORTED, "cannot serve this call because");
    assert_non_null(strstr(ak_last_error(), name));
    assert_non_null(strstr(ak_last_error(), "no dropout"));
    assert_true(is_wiped(&memory, &args.out));

    assert_true(try_repack()); // other operators choose their kernels as usual
}

#define FORCING_TEST(function) cmocka_unit_test_teardown(function, force_nothing)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_operator_has_a_trial),
        TEST(names_are_unique_and_begin_with_the_back_end),
        FORCING_TEST(every_kernel_runs),
        FORCING_TEST(a_name_may_be_in_any_letter_case),
        FORCING_TEST(an_empty_name_or_another_back_end_s_is_ignored),
        TEST(an_unknown_name_is_refused),
        TEST(a_kernel_that_the_device_cannot_run_is_refused),
        FORCING_TEST(a_forced_kernel_says_why_it_refuses_a_call),
    };
    return RUN_TESTS(tests);
}
