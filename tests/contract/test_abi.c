// Callers from older and newer headers, whose argument structs are shorter and longer than ours.
// Runs on: the CPU only.
#include "harness/ramp.h"

#include "harness/gradients.h"
#include "harness/ssd.h"

typedef enum version { OLDER, NEWER_IN_ZEROS, NEWER_WITH_A_FIELD_SET, VERSION_COUNT } version;

enum { NEW_BYTES = 64 }; // that the newer header adds

// The struct as a caller of that version has it. It ends at a guard page, so that a read past its size faults.
static void *as_version(version v, const void *args, size_t size, size_t older_size) {
    size_t bytes = v == OLDER ? older_size : size + NEW_BYTES;
    void *guarded = arena_bytes(&memory, (int64_t)bytes);
    uint64_t *struct_size = resize_struct(guarded, bytes, args, size, v == NEWER_WITH_A_FIELD_SET);
    *struct_size = bytes;
    return guarded;
}

// The older header's struct ends before `field`.
#define AS_VERSION(v, args, field) as_version(v, &(args), sizeof(args), offsetof(__typeof__(args), field))

// Only a field that we do not know is refused. Returns whether the call was made.
static bool expect_outcome(version v, ak_status status) {
    if (v == NEWER_WITH_A_FIELD_SET) {
        expect_message(status, AK_UNSUPPORTED, "struct_size");
        return false;
    }
    must(status);
    return true;
}

static void expect_attention(version v, ak_status status, const ak_attention_args *args) {
    if (expect_outcome(v, status)) assert_true(worst_error(&memory, args) <= 1);
}

static const scenario small = {
    .batch = 2, .q_length = 5, .kv_length = 20, .q_heads = 2, .kv_heads = 1, .head_size = 8, .type = AK_F32};

static void attention(void **state) {
    const ak_attention_args valid = make_call(&memory, small, 1);
    const ak_team team = {.struct_size = sizeof team, .count = 1};
    const ak_transport alone = {.struct_size = sizeof alone, .size = 1};
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        expect_attention(v, ak_flash_attention(context, AS_VERSION(v, valid, lse)), &valid);

        ak_attention_args a = valid;
        a.team = AS_VERSION(v, team, barrier);
        expect_attention(v, ak_flash_attention(context, &a), &valid);

        ak_ring_args ring = {.struct_size = sizeof ring};
        a = valid;
        a.ring = AS_VERSION(v, ring, transport);
        expect_attention(v, ak_ring_attention(context, &a), &valid);

        ring.transport = AS_VERSION(v, alone, user);
        a.ring = &ring;
        expect_attention(v, ak_ring_attention(context, &a), &valid);
    }
}

static void layouts_and_gradients(void **state) {
    scenario s = small;
    s.q_block = 4;
    s.kv_block = 16;
    s.backward = true;
    const ak_attention_args valid = make_call(&memory, s, 2);
    ak_attention_args a = valid;
    a.gradients = NULL;
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        a.layout = AS_VERSION(v, *valid.layout, counts);
        expect_attention(v, ak_blocksparse_attention(context, &a), &valid);
    }

    a.layout = valid.layout;
    must(ak_blocksparse_attention(context, &a));
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        a.gradients = AS_VERSION(v, *valid.gradients, dsinks);
        if (expect_outcome(v, ak_attention_backward(context, &a))) {
            assert_true(worst_gradient_error(&memory, &valid) <= 1);
        }
    }
}

static void contexts_and_masks(void **state) {
    const ak_context_args wanted = {.struct_size = sizeof wanted, .backend = AK_BACKEND_CPU};
    const ak_mask_piece causal = {.struct_size = sizeof causal, .kind = AK_MASK_CAUSAL};
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        ak_context *made = NULL;
        if (expect_outcome(v, ak_context_create(AS_VERSION(v, wanted, threads), &made))) assert_non_null(made);
        ak_context_destroy(made);

        const ak_mask_piece *root = AS_VERSION(v, causal, left);
        ak_splash_args args = {.struct_size = sizeof args, .q_length = 4, .kv_length = 4, .heads = 1, .pieces = &root};
        ak_splash_mask *mask = NULL;
        if (expect_outcome(v, ak_splash_mask_create(context, &args, &mask))) {
            assert_true(ak_splash_mask_density(mask) == 10.0 / 16);
        }
        ak_splash_mask_destroy(mask);
    }
}

static void ssd(void **state) {
    ssd_scenario s = {.length = 9, .heads = 2, .head_size = 4, .state_size = 4, .type = AK_F32};
    ak_ssd_args a = make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
    a.final_states = (ak_tensor){0};
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        if (expect_outcome(v, ak_ssd_scan(context, AS_VERSION(v, a, D)))) {
            assert_true(ssd_result_error(&memory, &a, /*is_step=*/false, (ak_tensor){0}, 1) <= 1);
        }
    }
}

static void expect_seven(version v, ak_status status, const ak_tensor *t) {
    if (!expect_outcome(v, status)) return;
    float *value = t->data;
    assert_true(*value == 7);
    *value = 0;
}

// Each of these calls copies one value.
static void serving_and_packing(void **state) {
    ak_tensor from = tensor_of(AK_F32, SHAPE(1, 1, 1, 1), VALUES(7));
    ak_tensor to = arena_tensor(&memory, AK_F32, SHAPE(1, 1, 1, 1));
    ak_tensor lse = tensor_of(AK_F32, SHAPE(1, 1, 1), VALUES(0));
    ak_tensor slots = tensor_of(AK_I32, SHAPE(1, 1), VALUES(0));
    ak_tensor cu_seqlens = tensor_of(AK_I32, SHAPE(2), VALUES(0, 1));
    ak_tensor packed = ak_dense_tensor(to.data, AK_F32, SHAPE(1, 1, 1));
    ak_cache_args write = {.struct_size = sizeof write, .k = from, .k_cache = to, .slots = slots};
    ak_merge_args merge = {.struct_size = sizeof merge, .count = 1, .outs = &from, .lses = &lse, .out = to};
    ak_pad_args pad = {.struct_size = sizeof pad, .x = from, .out = to};
    ak_shard_args shard = {.struct_size = sizeof shard, .whole = from, .shard = to, .spans = {{.length = 1}}};
    ak_pack_args pack = {.struct_size = sizeof pack, .padded = from, .packed = packed, .cu_seqlens = cu_seqlens};
    for (version v = OLDER; v < VERSION_COUNT; v++) {
        expect_seven(v, ak_write_cache(context, AS_VERSION(v, write, k_scale)), &to);
        expect_seven(v, ak_merge_attention(context, AS_VERSION(v, merge, lse)), &to);
        expect_seven(v, ak_pad(context, AS_VERSION(v, pad, value)), &to);
        expect_seven(v, ak_shard(context, AS_VERSION(v, shard, stream)), &to);
        expect_seven(v, ak_pack(context, AS_VERSION(v, pack, valid)), &to);
    }
}

// A later version may give them a meaning.
static void reserved_fields_must_be_zero(void **state) {
    const ak_attention_args valid = make_call(&memory, small, 1);
    ak_attention_args a = valid;
    a.reserved = 1;
    expect_message(ak_flash_attention(context, &a), AK_UNSUPPORTED, "reserved is 1");

    a = valid;
    a.reserved_2 = 6;
    expect_message(ak_flash_attention(context, &a), AK_UNSUPPORTED, "reserved is 6");

    a = valid;
    a.ring = &(ak_ring_args){.struct_size = sizeof(ak_ring_args), .reserved = 2};
    expect_message(ak_ring_attention(context, &a), AK_UNSUPPORTED, "reserved is 2");

    a = valid;
    a.gradients = &(ak_gradient_args){.struct_size = sizeof(ak_gradient_args), .reserved = 3};
    expect_message(ak_attention_backward(context, &a), AK_UNSUPPORTED, "reserved is 3");

    ak_context_args wanted = {.struct_size = sizeof wanted, .reserved = 4};
    ak_context *made = NULL;
    expect_message(ak_context_create(&wanted, &made), AK_UNSUPPORTED, "reserved is 4");

    const ak_mask_piece *root =
        &(ak_mask_piece){.struct_size = sizeof(ak_mask_piece), .kind = AK_MASK_CAUSAL, .reserved = 5};
    ak_splash_args args = {.struct_size = sizeof args, .q_length = 1, .kv_length = 1, .heads = 1, .pieces = &root};
    ak_splash_mask *mask = NULL;
    expect_message(ak_splash_mask_create(context, &args, &mask), AK_UNSUPPORTED, "reserved is 5");
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(attention),           TEST(layouts_and_gradients),
                                       TEST(contexts_and_masks),  TEST(ssd),
                                       TEST(serving_and_packing), TEST(reserved_fields_must_be_zero)};
    return RUN_TESTS(tests);
}
