// Finds the blocks that the masks leave visible, and makes a problem of each.
#include "ring/blocks.h"

#include "core/attention/mask.h"

static bool has_lengths(const ak_attention *p) { return p->queries.lengths.data || p->keys.lengths.data; }

static ak_sequence whole_sequence(const ak_ring *ring, int32_t b) {
    const ak_attention *p = &ring->problem;
    return (ak_sequence){
        .index = b,
        .q = {.padded_length = ring->q_length, .length = ak_int_at(&p->queries.lengths, 0, b, ring->q_length)},
        .kv = {.padded_length = ring->kv_length, .length = ak_int_at(&p->keys.lengths, 0, b, ring->kv_length)},
    };
}

// From causality, windows and chunks alone, since the other masks lie on the device.
static bool may_be_visible(const ak_attention *p, const ak_sequence *sequence, ak_block block) {
    if (block.q.length <= 0 || block.kv.length <= 0) return false;
    if (ak_has_positions(p)) return true;
    int32_t first_position = ak_default_position(p, sequence, block.q.start);
    int32_t first_visible = ak_position_mask(p, sequence, first_position).first;
    int32_t last_visible = ak_position_mask(p, sequence, first_position + block.q.length - 1).last;
    return first_visible < block.kv.start + block.kv.length && last_visible >= block.kv.start;
}

// Visits the blocks of one span of queries, which `block` already has.
static ak_status for_each_key_span(const ak_ring *ring, const ak_sequence *sequence, const ak_span_set *keys,
                                   ak_block block, ak_block_visitor *visit, void *user) {
    block.kv_row = 0;
    for (int n = 0; n < AK_MAX_SPANS; n++) {
        block.kv = ak_clip_span(keys->spans[n], sequence->kv.length);
        if (may_be_visible(&ring->problem, sequence, block)) AK_TRY(visit(user, block));
        block.kv_row += keys->spans[n].length;
    }
    return AK_OK;
}

ak_status ak_for_each_block(const ak_ring *ring, int32_t q_rank, int32_t kv_rank, ak_block_visitor *visit, void *user) {
    const ak_span_set *queries = &ring->shards[q_rank].q;
    const ak_span_set *keys = &ring->shards[kv_rank].kv;
    int32_t sequences = has_lengths(&ring->problem) ? ring->problem.batch : 1;
    for (int32_t b = 0; b < sequences; b++) {
        ak_sequence sequence = whole_sequence(ring, b);
        ak_block block = {.b = b};
        for (int n = 0; n < AK_MAX_SPANS; n++) {
            block.q = ak_clip_span(queries->spans[n], sequence.q.length);
            if (block.q.length > 0) AK_TRY(for_each_key_span(ring, &sequence, keys, block, visit, user));
            block.q_row += queries->spans[n].length;
        }
    }
    return AK_OK;
}

// Any status but AK_OK ends the search at its first block.
static ak_status stop_search(void *user, ak_block block) { return AK_INVALID; }

static bool has_blocks(const ak_ring *ring, int32_t q_rank, int32_t kv_rank) {
    return ak_for_each_block(ring, q_rank, kv_rank, stop_search, NULL) != AK_OK;
}

int32_t ak_hops_of(const ak_ring *ring, int32_t owner) {
    for (int32_t hops = ring->transport.size - 1; hops > 0; hops--) {
        if (has_blocks(ring, ak_rank_after(ring, owner, hops), owner)) return hops;
    }
    return 0;
}

// table[b:, token:]
static ak_table slice_table(ak_table table, int32_t b, int32_t token) {
    if (table.data) table.data = ak_entry(&table, b, token);
    return table;
}

static ak_token_tables slice_token_tables(const ak_token_tables *tables, int32_t b, int32_t token) {
    return (ak_token_tables){
        .positions = slice_table(tables->positions, b, token),
        .segments = slice_table(tables->segments, b, token),
        .valid = slice_table(tables->valid, b, token),
    };
}

// These hold this rank's queries, but the whole sequence's keys.
ak_score_table ak_block_scores(ak_score_table scores, ak_block block) {
    if (scores.data) scores.data = ak_score_row(&scores, block.b, 0, block.q_row) + block.kv.start * scores.key_stride;
    return scores;
}

ak_attention ak_block_problem(const ak_ring *ring, const ak_kv_shard *keys, ak_block block) {
    const ak_attention *whole = &ring->problem;
    ak_attention p = *whole;
    if (has_lengths(whole)) p.batch = 1;
    p.queries = (ak_varlen){.max_length = block.q.length, .tokens = block.q.length};
    p.keys = (ak_varlen){.max_length = block.kv.length, .tokens = block.kv.length};

    // Masks and dropout see the block where it lies in the whole sequence.
    ak_sequence sequence = whole_sequence(ring, block.b);
    p.q_offset = ak_default_position(whole, &sequence, block.q.start);
    p.align_end = false;
    p.first_key = block.kv.start;
    p.key_origin = whole->kv_tables.positions.data ? 0 : block.kv.start;
    p.dropout.first_sequence = block.b;
    p.dropout.first_query = block.q.start;

    p.q = ak_block_rows(whole->q, block);
    p.k = ak_slice_rows(keys->k, block.b, block.kv_row);
    p.v = ak_slice_rows(keys->v, block.b, block.kv_row);
    p.q_tables = slice_token_tables(&whole->q_tables, block.b, block.q_row);
    p.kv_tables = slice_token_tables(&keys->tables, block.b, block.kv_row);
    p.key_limits = slice_table(whole->key_limits, block.b, block.q_row);
    p.k_scale = slice_table(whole->k_scale, block.b, 0);
    p.v_scale = slice_table(whole->v_scale, block.b, 0);
    p.bias = ak_block_scores(whole->bias, block);
    p.mask = ak_block_scores(whole->mask, block);
    return p;
}
