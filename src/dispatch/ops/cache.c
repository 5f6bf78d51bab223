// ak_write_cache: stores new keys and values in the slots of a KV cache.
#include "core/util/cache.h"
#include "dispatch/request.h"

#define CACHE_TYPES (AK_FLOAT_TYPES | AK_COMPRESSED_TYPES)

typedef struct cache_request {
    ak_request base;
    ak_cache_write problem;
} cache_request;

static void add_tensor(ak_cache_write *p, const ak_tensor *rows, const ak_tensor *cache, const ak_tensor *scale) {
    p->tensors[p->tensor_count++] = (ak_cache_tensor){
        .from = ak_rows_of(rows, ak_token_axes(rows).rank),
        .to = ak_rows_of(cache, ak_token_axes(cache).rank),
        .scale = ak_table_of(scale),
        .size = ak_last_extent(rows),
    };
}

static ak_status read_keys(ak_cache_args *args, ak_operands *operands, ak_cache_write *p) {
    AK_CHECK_FIELD(k, AK_FLOAT_TYPES, ak_any_rows(ak_is_packed(&args->k)), AK_INPUT_ROWS);
    AK_TRY(ak_check_head_size("k", &args->k));
    *p = (ak_cache_write){
        .batch = ak_batch_count(&args->k),
        .tokens = ak_token_count(&args->k),
        .heads = ak_head_count(&args->k),
    };
    AK_CHECK_FIELD(k_cache, CACHE_TYPES, AK_SHAPE(AK_ANY, AK_ANY, p->heads, ak_last_extent(&args->k)), AK_OUTPUT_ROWS);
    AK_READ_TABLE(p->slots, slots, AK_I32, ak_token_axes(&args->k), AK_REQUIRED);
    AK_CHECK_FIELD(k_scale, AK_ONLY(AK_F32), ak_kv_scale_shape(&args->k_scale, p->batch, p->heads), AK_BROADCASTS);
    p->page_size = ak_divisor_of(ak_token_count(&args->k_cache));
    p->slot_count = args->k_cache.shape[0] * p->page_size.value;
    add_tensor(p, &args->k, &args->k_cache, &args->k_scale);
    return AK_OK;
}

static ak_status read_values(ak_cache_args *args, ak_operands *operands, ak_cache_write *p) {
    AK_CHECK_FIELD(v_scale, AK_ONLY(AK_F32), ak_kv_scale_shape(&args->v_scale, p->batch, p->heads), AK_BROADCASTS);
    if (!ak_given(&args->v) && !ak_given(&args->v_cache)) return AK_OK;
    AK_CHECK_FIELD(v, AK_FLOAT_TYPES, ak_rows_shape(ak_token_axes(&args->k), p->heads, AK_ANY), AK_INPUT_ROWS);
    AK_TRY(ak_check_head_size("v", &args->v));
    ak_shape cache_shape = ak_rows_shape(ak_token_axes(&args->k_cache), p->heads, ak_last_extent(&args->v));
    AK_CHECK_FIELD(v_cache, CACHE_TYPES, cache_shape, AK_OUTPUT_ROWS);
    add_tensor(p, &args->v, &args->v_cache, &args->v_scale);
    return AK_OK;
}

static ak_status read_write_cache(ak_request *base, const void *given) {
    ak_cache_write *p = &((cache_request *)base)->problem;
    ak_cache_args args;
    AK_TRY(ak_read_struct(&args, sizeof args, given));
    AK_TRY(ak_join_team(base, args.team));
    AK_TRY(read_keys(&args, &base->operands, p));
    AK_TRY(read_values(&args, &base->operands, p));
    base->operation = (ak_operation){
        .op = AK_OP_WRITE_CACHE,
        .problem = p,
        .is_empty = !p->batch || !p->tokens || !p->heads,
        .stream = args.stream,
    };
    return AK_OK;
}

static ak_status check_slots(const ak_request *request, ak_readback *readback) {
    if (request->operation.is_empty) return AK_OK;
    const ak_cache_write *p = request->operation.problem;
    ak_table slots = p->slots;
    AK_TRY(ak_read_back(readback, &slots.data));
    for (int32_t b = 0; b < p->batch; b++) {
        for (int32_t i = 0; i < p->tokens; i++) {
            int32_t slot = ak_int_at(&slots, b, i, -1);
            AK_REQUIRE(slot < p->slot_count, "slots has %d at entry %" PRId64 "; the cache has %" PRId64 " slots", slot,
                       (int64_t)b * p->tokens + i, p->slot_count);
        }
    }
    return AK_OK;
}

static const ak_entry_point entry = {.read = read_write_cache, .check_indices = check_slots};

ak_status ak_write_cache(const ak_context *context, const ak_cache_args *args) {
    cache_request request;
    return ak_enter(&entry, &request.base, context, args);
}

ak_status ak_write_cache_query(const ak_context *context, const ak_cache_args *args, uint64_t *workspace_size,
                               const char **kernel) {
    cache_request request;
    return ak_query(&entry, &request.base, context, args, workspace_size, kernel);
}
