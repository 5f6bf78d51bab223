// How a decode CTA arranges its warps and its smem. The host chooses both for each call (heuristics.cu).
#pragma once

#include "core/attention/softmax.h"
#include "gpu/attention/decode/vendor_extras.cuh"

namespace ak::decode {

// A CTA takes one or more neighbouring head blocks, which share nothing but its barriers. A head block has
// warps_kv x warps_q x warps_d warps, of which warp (kv, q, d) owns
//
//   kv   subtile kv, of 16 or 32 keys, in every pipeline stage
//   q    query rows 16 q to 16 q + 15
//   d    channels 128 d to 128 d + 127 of V and O, and every warps_d-th channel block of Q K^T
//
// The warps that share a subtile are neighbours, and load it together. For example:
//
//   GQA, 4 rows, D128 (4 x 1 x 1)                 MLA, 32 rows, D576 with 512 value channels (1 x 2 x 4)
//
//   keys of a step  0-15  16-31  32-47  48-63     channels of O  0-127  128-255  256-383  384-511
//   rows 0-15        w0     w1     w2     w3      rows 0-15        w0      w1       w2       w3
//                                                 rows 16-31       w4      w5       w6       w7
struct WarpLayout {
    ak_divisor warps_per_subtile; // warps_q * warps_d
    ak_divisor warps_kv;
    int32_t head_blocks;
    int32_t keys_per_step;

    HOST_DEVICE int per_head_block() const { return warps_per_subtile.value * warps_kv.value; }
    HOST_DEVICE int count() const { return per_head_block() * head_blocks; }
};

// This warp's place in the layout.
template <typename Config> struct WarpIndex {
    int subtile;    // head_block * warps_kv + kv
    int in_subtile; // q * warps_d + d
    int head_block;
    int kv;

    // The shuffle tells the compiler that all lanes have the same value.
    DEVICE explicit WarpIndex(const WarpLayout &warps) {
        int warp = shfl(warp_id(), 0);
        subtile = ak_divide(warp, warps.warps_per_subtile);
        in_subtile = ak_remainder(warp, warps.warps_per_subtile);
        head_block = ak_divide(subtile, warps.warps_kv);
        kv = ak_remainder(subtile, warps.warps_kv);
    }

    DEVICE int d() const { return in_subtile % Config::kWarpsD; }
    DEVICE int first_row() const { return in_subtile / Config::kWarpsD * kWarpRows; }

    // This warp and this thread, among those of the head block.
    DEVICE int warp(const WarpLayout &warps) const { return kv * warps.warps_per_subtile.value + in_subtile; }
    DEVICE int thread(const WarpLayout &warps) const { return warp(warps) * kWarpSize + lane_id(); }
};

// ---- Rows in smem ----

// An odd number of 16-byte chunks from one row to the next avoids bank conflicts.
HOST_DEVICE constexpr int padded_stride(int bytes) { return ((bytes + kCopyBytes - 1) / kCopyBytes | 1) * kCopyBytes; }

HOST_DEVICE constexpr int q_stride(int32_t mma_type, int width) { return padded_stride(ak_row_bytes(mma_type, width)); }

// Of K and V in the MMA's type. A swizzle avoids bank conflicts as padding does, and also lets each cache line land
// whole, which is 3% faster.
HOST_DEVICE constexpr int row_stride(int32_t mma_type, int width) {
    return has_vendor_readers(mma_type) ? ak_row_bytes(mma_type, width) : q_stride(mma_type, width);
}

// How the rows of K, or of V, are held in a stage: [head block][key][channel], or in a quantised instance
// [key][head block][channel], where a key's head blocks count as one row.
struct KvFormat {
    int32_t type;      // the cache's if they are copied, or else the MMA's
    bool is_copied;    // byte for byte and asynchronously; or else converted through registers
    bool is_aligned;   // every row starts and ends at a multiple of 16 bytes
    int32_t row_bytes; // in the cache
    int32_t lines;     // the 128-byte pieces of a row in smem

    int32_t offset; // within a stage
    int32_t stride, subtile_stride, head_block_stride;

    DEVICE int subtile_offset(int head_block, int warp_kv) const {
        return offset + head_block * head_block_stride + warp_kv * subtile_stride;
    }
};

struct Formats {
    KvFormat k, v;
    bool v_is_k;   // V is a view of K's first channels, as in MLA, and so a stage holds K alone
    int32_t terms; // of Q and P: 1, or kF32Terms where 16-bit MMAs are to give f32's accuracy
};

// ---- The whole of smem ----

// What the threads of a CTA tell each other.
struct alignas(kLineBytes) Scratch {
    uint64_t mbarriers[kMaxStages];       // of a call that uses TMA
    int32_t hidden_page_keys[kMaxStages]; // the first key of the last step in each stage that had a hidden page
    int32_t warp_sums[kMaxWarps];
    int32_t first_sequence, sequences, tiles_before; // where a search goes on
    bool is_last_split[kMaxWarps];                   // of each head block
};

//   scratch
//   Q               [terms][head_blocks][block_rows][width], loaded once for each split
//   Q's factors     [head_blocks][block_rows] f32, which undo the scaling of a converted Q
//   score exchange  [kMaxWarps] fragments of S, only where warps_d > 1
//   pipeline        [stages] of a step's rows of K, and then of V
//
// A head block's warps read whole fragments of Q. The rows past its own are the next head block's or zeros, and their
// results are dropped. The epilogue reuses the pipeline's memory for the warps' partial results.
struct SmemLayout : Formats {
    static constexpr int kQOffset = sizeof(Scratch);

    int32_t block_rows; // the most query rows that a head block has
    int32_t q_rows;     // of all head blocks, with the zeros after the last
    int32_t stages;
    int32_t q_term_bytes, stage_bytes, slack_bytes;
    int32_t q_factors_offset, exchange_offset, pipeline_offset;
    int32_t bytes;

    static DEVICE Scratch &scratch() { return *reinterpret_cast<Scratch *>(dynamic_smem()); }

    DEVICE float *q_factors(char *smem) const { return reinterpret_cast<float *>(smem + q_factors_offset); }

    DEVICE char *stage(char *smem, int n) const { return smem + pipeline_offset + n * stage_bytes; }
};

} // namespace ak::decode
