// Makes the arguments of attention and of a scan from their shapes alone.
#include "shapes.h"

enum { MAX_TENSORS = 32, ADDRESS_SPACING = 4096 };

typedef struct address_source {
    addresses kind;
    int count;
} address_source;

static ak_tensor dense(address_source *source, ak_type type, int32_t rank, const int64_t *shape) {
    static _Alignas(ADDRESS_SPACING) char bytes[MAX_TENSORS][ADDRESS_SPACING];
    char *data = bytes[source->count++];
    if (source->kind == MISALIGNED_ADDRESSES) data += type == AK_F32 || type == AK_I32 ? 4 : 2;
    return ak_dense_tensor(source->kind == NULL_ADDRESSES ? NULL : data, type, rank, shape);
}

static ak_tensor dense_like(address_source *source, const ak_tensor *model, int32_t type) {
    return dense(source, (ak_type)type, model->rank, model->shape);
}

// The same shape without its last `count` axes.
static ak_tensor dense_leading(address_source *source, const ak_tensor *model, int count, ak_type type) {
    return dense(source, type, model->rank - count, model->shape);
}

static int ceil_div(int a, int b) { return (a + b - 1) / b; }

// ---- Attention ----

static ak_tensor query_rows(address_source *source, const scenario *s, ak_type type, int size) {
    if (s->features & PACKED_Q) return dense(source, type, SHAPE((int64_t)s->batch * s->q_length, s->q_heads, size));
    return dense(source, type, SHAPE(s->batch, s->q_length, s->q_heads, size));
}

static ak_tensor key_rows(address_source *source, const scenario *s, ak_type type, int size) {
    if (s->page_size) {
        int64_t pages = (int64_t)s->batch * ceil_div(s->kv_length, s->page_size);
        return dense(source, type, SHAPE(pages, s->page_size, s->kv_heads, size));
    }
    if (s->features & PACKED_K) return dense(source, type, SHAPE((int64_t)s->batch * s->kv_length, s->kv_heads, size));
    return dense(source, type, SHAPE(s->batch, s->kv_length, s->kv_heads, size));
}

static void add_rows(address_source *source, const scenario *s, ak_attention_args *args) {
    args->q = query_rows(source, s, s->type, s->head_size);
    args->k = key_rows(source, s, s->k_type, s->head_size);
    args->v = s->features & V_IN_K ? args->k : key_rows(source, s, s->v_type, s->value_size);
    args->v.shape[args->v.rank - 1] = s->value_size;
    args->out = query_rows(source, s, out_type_of(s), s->value_size);
    if (s->features & LSE || s->backward) args->lse = dense_leading(source, &args->q, 1, AK_F32);
}

static void add_sequences(address_source *source, const scenario *s, ak_attention_args *args) {
    args->max_q_length = s->q_length;
    args->max_kv_length = s->kv_length;
    if (s->features & PACKED_Q) args->cu_seqlens_q = dense(source, AK_I32, SHAPE(s->batch + 1));
    if (s->features & PACKED_K) args->cu_seqlens_k = dense(source, AK_I32, SHAPE(s->batch + 1));
    if (s->features & Q_LENGTHS) args->q_lengths = dense(source, AK_I32, SHAPE(s->batch));
    if (s->features & KV_LENGTHS || s->page_size) args->kv_lengths = dense(source, AK_I32, SHAPE(s->batch));
    if (s->page_size) args->page_table = dense(source, AK_I32, SHAPE(s->batch, ceil_div(s->kv_length, s->page_size)));
}

static void add_masks(address_source *source, const scenario *s, ak_attention_args *args) {
    if (s->features & BIAS) args->bias = dense(source, s->type, SHAPE(1, s->q_heads, s->q_length, s->kv_length));
    if (s->features & MASK) args->mask = dense(source, AK_BOOL, SHAPE(s->batch, 1, s->q_length, s->kv_length));
    if (s->features & ALIBI) args->alibi_slopes = dense(source, AK_F32, SHAPE(s->q_heads));
    if (s->features & SINKS) args->sinks = dense(source, AK_F32, SHAPE(s->q_heads));
    if (s->listed_keys) {
        args->key_indices = query_rows(source, s, AK_I32, s->listed_keys);
        args->key_indices.shape[args->q.rank - 2] = s->key_lists == MIXED_BY_HEAD ? s->kv_heads : 1;
    }
    if (s->features & SEGMENTS) {
        args->q_segment_ids = dense_leading(source, &args->q, 2, AK_I32);
        args->kv_segment_ids = s->page_size ? dense(source, AK_I32, SHAPE(s->batch, s->kv_length))
                                            : dense_leading(source, &args->k, 2, AK_I32);
    }
}

static void add_layout(address_source *source, const scenario *s, attention_shapes *call) {
    int q_blocks = ceil_div(s->q_length, s->q_block);
    int key_blocks = ceil_div(s->kv_length, s->kv_block);
    call->layout = (ak_layout_args){
        .struct_size = sizeof call->layout,
        .q_block = s->q_block,
        .kv_block = s->kv_block,
        .blocks = dense(source, AK_BOOL, SHAPE(s->batch, s->kv_heads, q_blocks, key_blocks)),
    };
    if (s->blocks_per_row) {
        call->layout.counts = dense_leading(source, &call->layout.blocks, 1, AK_I32);
        call->layout.indices = dense(source, AK_I32, SHAPE(s->batch, s->kv_heads, q_blocks, s->blocks_per_row));
        call->layout.blocks = (ak_tensor){0};
    }
    call->args.layout = &call->layout;
}

static void add_gradients(address_source *source, const scenario *s, attention_shapes *call) {
    const ak_attention_args *args = &call->args;
    ak_gradient_args *gradients = &call->gradients;
    *gradients = (ak_gradient_args){.struct_size = sizeof *gradients, .reproducible = s->reproducible};
    gradients->dout = dense_like(source, &args->out, args->out.type);
    gradients->dq = dense_like(source, &args->q, args->q.type);
    gradients->dk = dense_like(source, &args->k, args->k.type);
    gradients->dv = dense_like(source, &args->v, args->v.type);
    if (args->sinks.rank) gradients->dsinks = dense_like(source, &args->sinks, AK_F32);
    if (args->bias.rank) gradients->dbias = dense_like(source, &args->bias, AK_F32);
    call->args.gradients = gradients;
}

void make_attention_shapes(attention_shapes *call, scenario s, addresses kind) {
    address_source source = {.kind = kind};
    call->args = (ak_attention_args){
        .struct_size = sizeof call->args,
        .compute_type = (int32_t)s.compute_type,
        .softcap = s.softcap,
        .causal = (s.features & CAUSAL) != 0,
        .window_left = s.window_left,
        .has_window_left = (s.features & LEFT) != 0,
        .batch_invariant = (s.features & INVARIANT) != 0,
        .dropout = s.dropout,
    };
    add_rows(&source, &s, &call->args);
    add_sequences(&source, &s, &call->args);
    add_masks(&source, &s, &call->args);
    if (s.q_block) add_layout(&source, &s, call);
    if (s.backward) add_gradients(&source, &s, call);
}

// ---- The scan ----

static void add_segments(address_source *source, const ssd_scenario *s, ak_ssd_args *args) {
    if (!s->chunk_size) {
        args->cu_seqlens = dense(source, AK_I32, SHAPE(s->batch + 1));
        return;
    }
    int64_t chunks = (int64_t)s->batch * (s->length ? ceil_div(s->length, s->chunk_size) : 1);
    args->chunk_size = s->chunk_size;
    args->cu_chunk_seqlens = dense(source, AK_I32, SHAPE(chunks + 1));
    args->seq_idx = dense(source, AK_I32, SHAPE(chunks));
    args->last_chunk_indices = dense(source, AK_I32, SHAPE(s->batch));
}

static void add_states(address_source *source, const ssd_scenario *s, ak_ssd_args *args) {
    args->final_states = dense(source, s->state_type, SHAPE(s->batch, s->heads, s->head_size, s->state_size));
    if (s->features & (INITIAL | POOLS)) args->initial_states = dense_like(source, &args->final_states, s->state_type);
    if (s->features & IN_PLACE) args->initial_states = args->final_states;
    if (s->features & POOLS) {
        args->state_indices = dense(source, AK_I32, SHAPE(s->batch));
        args->final_state_indices = dense(source, AK_I32, SHAPE(s->batch));
    }
}

ak_ssd_args make_scan_shapes(ssd_scenario s, addresses kind) {
    address_source source = {.kind = kind};
    int64_t tokens = (int64_t)s.batch * s.length;
    ak_ssd_args args = {.struct_size = sizeof args, .compute_type = (int32_t)s.compute_type};
    args.x = dense(&source, s.type, SHAPE(tokens, s.heads, s.head_size));
    args.out = dense_like(&source, &args.x, s.type);
    args.dt = dense_leading(&source, &args.x, 1, AK_F32);
    args.A = dense(&source, AK_F32, SHAPE(s.heads));
    args.B = dense(&source, s.type, SHAPE(tokens, s.groups, s.state_size));
    args.C = dense_like(&source, &args.B, s.type);
    if (s.features & GATE) args.z = dense_like(&source, &args.x, s.type);
    add_segments(&source, &s, &args);
    add_states(&source, &s, &args);
    return args;
}
