// ak_merge_attention: combines attention results over disjoint sets of keys.
#include "core/util/merge.h"
#include "dispatch/request.h"

// For messages, which may come after `read` has returned.
typedef struct part_names {
    char out[sizeof "outs[99]"];
    char lse[sizeof "lses[99]"];
} part_names;

_Static_assert(AK_MAX_PARTS <= 100, "the name of a part has two digits");

typedef struct merge_request {
    ak_request base;
    ak_merge problem;
    part_names names[AK_MAX_PARTS];
} merge_request;

static ak_status read_result(ak_merge_args *args, ak_operands *operands, ak_merge *p) {
    AK_CHECK_FIELD(out, AK_FLOAT_TYPES, ak_any_rows(ak_is_packed(&args->out)), AK_OUTPUT_ROWS);
    AK_TRY(ak_check_head_size("out", &args->out));
    ak_shape tokens = ak_token_axes(&args->out);
    AK_CHECK_FIELD(lse, AK_ONLY(AK_F32), ak_with_axis(tokens, ak_head_count(&args->out)), AK_OUTPUT);
    *p = (ak_merge){
        .count = (int32_t)args->count,
        .batch = ak_batch_count(&args->out),
        .tokens = ak_token_count(&args->out),
        .heads = ak_head_count(&args->out),
        .value_size = ak_last_extent(&args->out),
        .out = ak_rows_of(&args->out, tokens.rank),
        .lse = ak_rows_of(&args->lse, tokens.rank),
    };
    return AK_OK;
}

static ak_status read_parts(const ak_merge_args *args, ak_operands *operands, part_names *names, ak_merge *p) {
    ak_shape tokens = ak_token_axes(&args->out);
    ak_shape lse_shape = ak_with_axis(tokens, p->heads);
    ak_shape out_shape = ak_shape_of(&args->out);
    for (int n = 0; n < ak_min(p->count, AK_MAX_PARTS); n++) { // the limit shows the compiler that the names fit
        ak_tensor out = args->outs[n];
        ak_tensor lse = args->lses[n];
        snprintf(names[n].out, sizeof names[n].out, "outs[%d]", n);
        snprintf(names[n].lse, sizeof names[n].lse, "lses[%d]", n);
        AK_TRY(ak_check_tensor(operands, names[n].out, &out, AK_FLOAT_TYPES, out_shape, AK_INPUT_ROWS));
        AK_TRY(ak_check_tensor(operands, names[n].lse, &lse, AK_ONLY(AK_F32), lse_shape, AK_REQUIRED));
        p->outs[n] = ak_rows_of(&out, tokens.rank);
        p->lses[n] = ak_rows_of(&lse, tokens.rank);
    }
    return AK_OK;
}

static ak_status read_merge(ak_request *base, const void *given) {
    merge_request *request = (merge_request *)base;
    ak_merge_args args;
    AK_TRY(ak_read_struct(&args, sizeof args, given));
    AK_TRY(ak_join_team(base, args.team));
    if (args.count < 1 || args.count > AK_MAX_PARTS)
        return AK_REFUSE(args.count < 1 ? AK_INVALID : AK_UNSUPPORTED, "count is %" PRId64 "; expected 1 to %d",
                         args.count, AK_MAX_PARTS);
    AK_REQUIRE(args.outs && args.lses, "%s is NULL", args.outs ? "lses" : "outs");

    ak_merge *p = &request->problem;
    AK_TRY(read_result(&args, &base->operands, p));
    AK_TRY(read_parts(&args, &base->operands, request->names, p));
    base->operation = (ak_operation){
        .op = AK_OP_MERGE,
        .problem = p,
        .is_empty = !p->batch || !p->tokens || !p->heads,
        .stream = args.stream,
    };
    return AK_OK;
}

static const ak_entry_point entry = {.read = read_merge};

ak_status ak_merge_attention(const ak_context *context, const ak_merge_args *args) {
    merge_request request;
    return ak_enter(&entry, &request.base, context, args);
}

ak_status ak_merge_query(const ak_context *context, const ak_merge_args *args, uint64_t *workspace_size,
                         const char **kernel) {
    merge_request request;
    return ak_query(&entry, &request.base, context, args, workspace_size, kernel);
}
