// The Hopper prefill kernel's parameters, and the TMA descriptors among them.
#pragma once

#include "cuda/sm90/prefill/config.cuh"
#include "cuda/sm90/prefill/fp8_values.cuh"
#include "cuda/tma_descriptor.cuh"
#include "gpu/attention/kv_iterator.cuh"

namespace ak::sm90 {

// Keys past a sequence's end may hold NaN, and must arrive as zeros. TMA gives zeros only past the end of an axis, and
// a varlen sequence ends in the middle of the token axis. So K and V are described with two axes of the same stride,
//
//   [sequence or page][head][token][row of a box][channel]      key = token + row
//
// and a box runs along the short `row` axis. To load n keys from key j and then zeros, a copy starts at
// row = extent - n and token = j - row. With boxes of 128 rows, keys 256 to 275 start at row 108 and token 148.
//
// A negative token would make the whole box zeros, and moving the descriptor's base back to avoid that could fault. So
// such a box is loaded one row at a time.
struct KvDescriptors {
    CUtensorMap boxes;
    CUtensorMap single_rows; // the same with boxes of one row
};

// A bias is described as [batch][query][head][key], and its box is a work tile's tokens by its packed heads. An axis
// that broadcasts has one entry in both.
struct BiasDescriptor {
    CUtensorMap boxes;
    int32_t box_tokens, box_heads;

    // Where row r of a work tile finds its bias.
    DEVICE int smem_row(const TileScheduler &scheduler, int r) const {
        int token = ak_min(ak_divide(r, scheduler.heads), box_tokens - 1);
        return token * box_heads + ak_min(ak_remainder(r, scheduler.heads), box_heads - 1);
    }
};

struct PrefillParams : AttentionParams {
    uint32_t *tile_counter; // zeroed, or NULL for a static schedule; see next_work_tile
    int32_t box_rows;       // of K and V: a whole KV tile, or the most that never cross a page
    bool modifies_all_scores;
    bool has_only_segments;
    bool gathers_k, gathers_v; // by GatherLoader, and not by TMA
    bool v_is_k;
    CUtensorMap q;
    KvDescriptors k, v;
    BiasDescriptor bias;
    TransposedValues transposed_v; // in place of `v`, for the fp8 kernels
    Modification only_modification;
    float inverse_softcap;
    float scale_log2; // made by the host, it stays in a uniform register, which an FMA reads at less cost
    bool aligned_out;
    bool has_plain_output;
};

// Whether a step of a -scoremod kernel has an item in the bias pipeline. The tile map leaves out a bias of zeros.
DEVICE bool has_bias_tile(const PrefillParams &params, uint32_t flags) {
    return flags & kTensorMask && params.problem.bias.data;
}

// The extent of the token axis of K and V.
HOST_DEVICE int kv_token_extent(const ak_attention &p) { return p.page_table.data ? p.page_size.value : p.keys.tokens; }

// The extent of their row axis.
HOST_DEVICE int kv_row_extent(const ak_attention &p, int box_rows) { return ak_min(box_rows, kv_token_extent(p)); }

} // namespace ak::sm90
