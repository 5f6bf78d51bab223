// Loads the fused backward kernel's operands by TMA. The second warpgroup does this between its GEMMs, since a producer
// warpgroup would take registers that the others cannot spare. That delays its softmax, so each of its warps starts
// only a quarter of the copies.
#pragma once

#include "cuda/sm90/backward/fused/config.cuh"

namespace ak::sm90::fused {

// TMA's coordinates of the work's first key.
DEVICE int4 key_coordinates(const Params &params, const WorkTile &work) {
    int outer = params.problem.forward.keys.cu_seqlens.data ? 0 : work.sequence.index;
    return {work.sequence.kv.start + work.token, work.kv_head, outer, 0};
}

// One thread calls it.
template <typename Config> DEVICE void load_keys(const Params &params, const WorkTile &work) {
    auto &smem = Config::smem();
    int4 at = key_coordinates(params, work);
    auto copy = [&](auto &to, const CUtensorMap &descriptor) {
        unrolled_for (int block = 0; block < to.kColumnBlocks; block++)
            tma_load(to.bytes[block][0], descriptor, block * kSwizzleColumns, at, &smem.kv_full);
    };
    smem.kv_full.arrive_expect_tx(sizeof smem.K + sizeof smem.V);
    copy(smem.K, params.k);
    copy(smem.V, params.v);
}

// Where the stages hold all of a head's queries, waiting for its operands is much of a CTA's time. So one warp fetches
// those of a later CTA into L2. TMA works in order, so this must follow the CTA's own copies.
template <typename Config> DEVICE void prefetch_later_cta(const Params &params) {
    const ak_varlen &queries = params.problem.forward.queries;
    uint32_t cta = blockIdx.x + params.prefetch_distance;
    if (queries.max_length > Config::kStages * Config::kStepQueries || cta >= gridDim.x) return;
    WorkTile work;
    int query = lane_id() * kTileQueries;
    if (!params.locate(cta, work) || query >= work.sequence.q.length) return;

    int outer = queries.cu_seqlens.data ? 0 : work.sequence.index;
    int4 at = {work.sequence.q.start + query, work.head * params.cta_heads, outer, 0};
    rolled_for (int column = 0; column < Config::kHeadSize; column += kSwizzleColumns) {
        tma_prefetch(params.q, column, at);
        tma_prefetch(params.dout, column, at);
        if (query > 0) continue;
        tma_prefetch(params.k, column, key_coordinates(params, work));
        tma_prefetch(params.v, column, key_coordinates(params, work));
    }
}

// A step's Q and dO are copied in blocks of one tile's 64 columns, which the warps take in turn. The last warps also
// copy lse and delta.
template <typename Config> class Loader {
  public:
    const Params &params;
    int warp; // within the warpgroup

    // Nobody may still be reading the stage of step n.
    DEVICE void load_step(uint32_t n) const {
        auto &smem = Config::smem();
        int stage = n % Config::kStages;
        QueryOrigin origin = smem.origin;
        QueryTile tile = smem.tiles_of(n)[warp % kStepTiles];
        int blocks = (kStepBlocks - warp + kBackwardWarps - 1) / kBackwardWarps;
        bool loads_lse = warp >= kBackwardWarps - kStepTiles;
        auto &lse_delta = smem.lse_delta[stage][warp % kStepTiles];
        int bytes = blocks * kBlockBytes + (loads_lse ? sizeof lse_delta : 0);
        Mbarrier &full = smem.full[stage];
        if (elect_one()) {
            full.arrive_expect_tx(tile.number == kNoTile ? 0 : bytes);
            if (tile.number != kNoTile) {
                int4 at = {origin.start + tile.query, tile.head, origin.outer, 0};
                unrolled_for (int first = 0; first < kStepBlocks; first += kBackwardWarps) {
                    if (first == 0 || first + warp < kStepBlocks) load_block(stage, (first + warp) / kStepTiles, at);
                }
                if (loads_lse) bulk_load(&lse_delta, params.lse_delta + tile.number, sizeof lse_delta, &full);
            }
        }
        sync_warp();
    }

    // Into L2, for step n: a lane takes one query's 64 keys at a time.
    DEVICE void prefetch_bias(uint32_t n) const {
        auto &smem = Config::smem();
        QueryTile tile = smem.tiles_of(n)[warp % kStepTiles];
        if (tile.number == kNoTile) return;
        const ak_sequence &sequence = smem.work.sequence;
        int query = ak_min(tile.query + warp / 2 * kWarpSize + opaque(lane_id()), sequence.q.length - 1);
        const char *row = ak_score_row(&params.problem.forward.bias, sequence.index, tile.head, query);
        unrolled_for (int i = 0; i < Config::kKeyTiles; i++)
            prefetch_l2(row + int64_t{2} * ak_min(smem.work.token + i * kMaskTile, sequence.kv.length - 1));
    }

  private:
    static constexpr int kStepTiles = Config::kStepTiles;
    static constexpr int kBlockBytes = kTileQueries * kSwizzleBytes;
    static constexpr int kQBlocks = Config::kHeadSize / kSwizzleColumns;
    static constexpr int kStepBlocks = kStepTiles * (kQBlocks + Config::kValueSize / kSwizzleColumns);

    // `block` counts Q's and then dO's. `at` is the token, the head and the sequence.
    DEVICE void load_block(int stage, int block, int4 at) const {
        auto &smem = Config::smem();
        bool is_q = block < kQBlocks;
        int own_block = is_q ? block : block - kQBlocks;
        auto *blocks = is_q ? smem.Q[stage].bytes : smem.dO[stage].bytes;
        tma_load(blocks[own_block][warp % kStepTiles * kTileQueries], is_q ? params.q : params.dout,
                 own_block * kSwizzleColumns, at, &smem.full[stage]);
    }
};

// Rows past a sequence's end may hold NaN, which TMA has copied. A warpgroup makes rows `begin` to `end` zeros.
template <typename Tile> DEVICE void zero_rows(Tile &tile, int begin, int end) {
    constexpr int kChunks = kSwizzleBytes / sizeof(uint4);
    rolled_for (int first = begin; first < end; first += kWarpgroupThreads / kChunks) {
        int row = first + threadIdx.x % kWarpgroupThreads / kChunks;
        unrolled_for (auto &block : tile.bytes) {
            if (row < end) reinterpret_cast<uint4 *>(block[row])[threadIdx.x % kChunks] = {};
        }
    }
}

} // namespace ak::sm90::fused
