// Checks that a splash mask or a block-sparse layout fits the call.
#include "dispatch/attention/sparse_args.h"

#include "core/attention/mask.h"
#include "dispatch/attention/splash_mask.h"
#include "dispatch/structs.h"

enum { HEAD_AXIS = 1, QUERY_AXIS = 2, KEY_AXIS = 3 }; // of the scores

ak_status ak_read_splash(const ak_context *context, const ak_splash_mask *mask, ak_shape scores, ak_splash *splash) {
    const ak_compiled_mask *compiled = &mask->host;
    int64_t heads = scores.extent[HEAD_AXIS];
    int64_t queries = scores.extent[QUERY_AXIS];
    int64_t keys = scores.extent[KEY_AXIS];
    AK_REQUIRE(mask->context.backend == context->backend && mask->context.device.index == context->device.index,
               "splash_mask was made for %.100s; expected one made for this context's device",
               mask->context.device.description);
    AK_REQUIRE(compiled->q_length == queries && compiled->kv_length == keys,
               "splash_mask was made for %d queries and %d keys; this call has %" PRId64 " and %" PRId64,
               compiled->q_length, compiled->kv_length, queries, keys);
    AK_REQUIRE(compiled->heads == 1 || compiled->heads == heads, "splash_mask has %d heads; expected 1 or %" PRId64,
               compiled->heads, heads);
    *splash = mask->view;
    return AK_OK;
}

// Of a window, where a negative side is no bound.
static int32_t narrower_side(int32_t side, int64_t bound) {
    return (int32_t)ak_min64(side < 0 ? INT32_MAX : side, bound);
}

void ak_splash_as_window(const ak_splash_mask *mask, ak_attention *p) {
    int64_t first = mask->band.first;
    int64_t last = mask->band.last;
    if (!mask->band.exists || ak_has_positions(p)) return;
    bool bounds_left = first > 1 - mask->host.q_length;
    bool bounds_right = last < mask->host.kv_length - 1;

    // A window lies round the position i + offset, which is free to choose unless another option has a use for it.
    bool uses_positions = ak_masks_by_position(p) || p->alibi_slopes.data;
    int64_t offset = ak_max64(first, ak_min64(last, 0));
    if (uses_positions) {
        bool lengths_may_vary = ak_is_varlen(&p->queries) || ak_is_varlen(&p->keys) || p->batch_invariant;
        if (p->align_end && lengths_may_vary) return;
        offset = (int64_t)p->q_offset + (p->align_end ? p->keys.max_length - p->queries.max_length : 0);
    }
    bool positions_fit = ak_max64(offset, -offset) <= INT32_MAX - ak_max(p->queries.max_length, p->keys.max_length);
    if ((bounds_left && offset < first) || (bounds_right && offset > last) || !positions_fit) return;

    p->splash = (ak_splash){0};
    p->align_end = false;
    p->q_offset = (int32_t)offset;
    if (bounds_left) p->window_left = narrower_side(p->window_left, offset - first);
    if (bounds_right) p->window_right = narrower_side(p->window_right, last - offset);
}

// A layout is for all heads alike, for each KV head, or else for each query head.
static int32_t layout_heads(int64_t extent, const ak_attention *p) {
    if (extent == 1) return 1;
    return extent == p->kv_heads ? p->kv_heads : p->q_heads;
}

ak_status ak_read_layout(const ak_layout_args *given, ak_operands *operands, ak_shape scores, ak_attention *p) {
    ak_layout_args copy;
    ak_layout_args *args = &copy;
    AK_TRY(ak_read_struct(args, sizeof *args, given));
    AK_REQUIRE(args->q_block >= 1, "q_block is %d; expected 1 or more", args->q_block);
    AK_REQUIRE(args->kv_block >= 1 && args->kv_block % AK_KEYS_PER_LAYOUT_BIT == 0,
               "kv_block is %d; expected a multiple of %d", args->kv_block, AK_KEYS_PER_LAYOUT_BIT);
    bool has_lists = ak_given(&args->indices) || ak_given(&args->counts);
    AK_REQUIRE(!has_lists || !ak_given(&args->blocks),
               "blocks is given with counts or indices; expected one form of layout");

    const ak_tensor *entries = has_lists ? &args->indices : &args->blocks;
    ak_layout *layout = &p->layout;
    layout->batch = entries->shape[0] == 1 ? 1 : p->batch;
    layout->heads = layout_heads(entries->shape[HEAD_AXIS], p);
    layout->q_blocks = (int32_t)ak_ceil_div(scores.extent[QUERY_AXIS], args->q_block);
    layout->key_blocks = (int32_t)ak_ceil_div(scores.extent[KEY_AXIS], args->kv_block);
    ak_shape rows = AK_SHAPE(layout->batch, layout->heads, layout->q_blocks);
    if (has_lists) {
        AK_CHECK_FIELD(indices, AK_ONLY(AK_I32), ak_with_axis(rows, AK_ANY), AK_REQUIRED);
        AK_CHECK_FIELD(counts, AK_ONLY(AK_I32), rows, AK_REQUIRED);
    } else {
        AK_CHECK_FIELD(blocks, AK_ONLY(AK_BOOL), ak_with_axis(rows, layout->key_blocks), AK_REQUIRED);
    }

    layout->blocks = ak_score_table_of(entries);
    layout->counts = ak_score_table_of(&args->counts);
    layout->columns = ak_last_extent(entries);
    layout->q_block = ak_divisor_of(args->q_block);
    layout->block_bits = ak_divisor_of(args->kv_block / AK_KEYS_PER_LAYOUT_BIT);
    layout->shared_by = ak_divisor_of(layout->heads ? p->q_heads / layout->heads : 1);
    layout->row_words = (int32_t)ak_ceil_div(p->keys.max_length, AK_KEYS_PER_WORD);

    const double max_words = 0x1p50; // of the bits in the workspace
    double words = (double)layout->batch * layout->heads * layout->q_blocks * layout->row_words;
    AK_REQUIRE(words < max_words, "the layout's size overflows the address space");
    return AK_OK;
}
