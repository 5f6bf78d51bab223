// ak_pack and ak_unpack: copy tokens between a padded batch and a packed (varlen) one.
#include "dispatch/packing/args.h"
#include "dispatch/varlen.h"

typedef struct pack_request {
    ak_request base;
    bool packs; // which of the two calls it is
    ak_packing problem;
} pack_request;

static bool writes_cu_seqlens(const ak_packing *p) { return p->packs && p->valid.data; }

static ak_status read_pack(ak_request *base, const void *given) {
    pack_request *request = (pack_request *)base;
    ak_operands *operands = &base->operands;
    ak_packing *p = &request->problem;
    ak_pack_args copy;
    ak_pack_args *args = &copy;
    AK_TRY(ak_read_struct(args, sizeof *args, given));

    int padded_flags = request->packs ? AK_REQUIRED : AK_OUTPUT;
    int packed_flags = request->packs ? AK_OUTPUT : AK_REQUIRED;
    AK_TRY(ak_read_padded(operands, "padded", &args->padded, padded_flags, p));
    AK_TRY(ak_read_packed(operands, "packed", &args->packed, packed_flags, AK_SHAPE(AK_ANY), &args->padded, p));
    p->packs = request->packs;
    p->sequences.tokens = (int32_t)args->packed.shape[0];
    p->sequences.max_length = p->tokens;

    AK_READ_TABLE(p->valid, valid, AK_BOOL, AK_SHAPE(p->batch, p->tokens), AK_OPTIONAL);
    if (p->packs) ak_mark_if_given(&p->valid, &args->valid); // an empty one still asks for cu_seqlens
    AK_READ_TABLE(p->sequences.cu_seqlens, cu_seqlens, AK_I32, AK_SHAPE((int64_t)p->batch + 1),
                  AK_REQUIRED | (writes_cu_seqlens(p) ? AK_OUTPUT : 0));
    base->operation = (ak_operation){.op = AK_OP_REPACK, .problem = p, .stream = args->stream};
    return AK_OK;
}

static ak_status check_cu_seqlens(const ak_packing *p) {
    const ak_varlen_names names = {.cu_seqlens = "cu_seqlens", .max_length = "padded.shape[1]"};
    AK_REQUIRE(*ak_packed_start(p, 0) == 0, "cu_seqlens[0] is %d; expected 0", *ak_packed_start(p, 0));
    return ak_check_varlen(&p->sequences, p->batch, names);
}

static ak_status check_valid_tokens(const ak_packing *p) {
    int64_t total = 0;
    for (int32_t b = 0; b < p->batch; b++) {
        for (int32_t i = 0; i < p->tokens; i++) {
            if (ak_is_valid_token(p, b, i)) total++;
        }
        if (writes_cu_seqlens(p)) continue;
        int32_t end = *ak_packed_start(p, b + 1);
        AK_REQUIRE(end == total, "cu_seqlens[%d] is %d; valid gives %" PRId64, b + 1, end, total);
    }
    AK_REQUIRE(total <= p->sequences.tokens, "packed has room for %d tokens; valid picks %" PRId64, p->sequences.tokens,
               total);
    return AK_OK;
}

static ak_status check_sequences(const ak_request *request, ak_readback *readback) {
    ak_packing p = ((const pack_request *)request)->problem;
    if (p.batch && p.tokens) AK_TRY(ak_read_back(readback, &p.valid.data));
    if (!writes_cu_seqlens(&p)) {
        AK_TRY(ak_read_back(readback, &p.sequences.cu_seqlens.data));
        AK_TRY(check_cu_seqlens(&p));
    }
    return p.valid.data ? check_valid_tokens(&p) : AK_OK;
}

static const ak_entry_point entry = {.read = read_pack, .check_indices = check_sequences};

ak_status ak_pack(const ak_context *context, const ak_pack_args *args) {
    pack_request request;
    request.packs = true;
    return ak_enter(&entry, &request.base, context, args);
}

ak_status ak_unpack(const ak_context *context, const ak_pack_args *args) {
    pack_request request;
    request.packs = false;
    return ak_enter(&entry, &request.base, context, args);
}

ak_status ak_pack_query(const ak_context *context, const ak_pack_args *args, uint64_t *workspace_size,
                        const char **kernel) {
    pack_request request;
    request.packs = true;
    return ak_query(&entry, &request.base, context, args, workspace_size, kernel);
}

ak_status ak_unpack_query(const ak_context *context, const ak_pack_args *args, uint64_t *workspace_size,
                          const char **kernel) {
    pack_request request;
    request.packs = false;
    return ak_query(&entry, &request.base, context, args, workspace_size, kernel);
}
