// Loads the fused backward kernel's operands by TMA. The second warpgroup does this between its GEMMs, since a producer
// warpgroup would take registers that the others cannot spare. That delays its softmax, so each of its warps starts
// only a quarter of the copies.
#pragma once

#include "cuda/sm90/backward/fused/config.cuh"

namespace ak::sm90::fused {

// One thread calls it.
template <typename Config> DEVICE void load_keys(const Params &params, const WorkTile &work) {
    auto &smem = Config::smem();
    int outer = params.problem.forward.keys.cu_seqlens.data ? 0 : work.sequence.index;
    int4 at = {work.sequence.kv.start + work.token, work.kv_head, outer, 0};
    auto copy = [&](auto &to, const CUtensorMap &descriptor) {
        unrolled_for (int block = 0; block < to.kColumnBlocks; block++)
            tma_load(to.bytes[block][0], descriptor, block * kSwizzleColumns, at, &smem.kv_full);
    };
    smem.kv_full.arrive_expect_tx(sizeof smem.K + sizeof smem.V);
    copy(smem.K, params.k);
    copy(smem.V, params.v);
}

// Warps 0 and 1 each load half of a step's Q, and warps 2 and 3 of its dO. A half is one of two tiles, or some of the
// only one's blocks of columns.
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
        if (params.has_band_mask_and_bias && tile.number != kNoTile) prefetch_bias(tile, origin);
        if (lane_id() == 0 && tile.number != kNoTile)
            load_half(stage, tile, origin);
        else if (lane_id() == 0)
            smem.full[stage].arrive();
        sync_warp();
    }

  private:
    static constexpr int kStepTiles = Config::kStepTiles;
    static constexpr int kBlockBytes = kTileQueries * kSwizzleBytes;

    DEVICE void load_half(int stage, QueryTile tile, QueryOrigin origin) const {
        auto &smem = Config::smem();
        Mbarrier &full = smem.full[stage];
        int4 at = {origin.start + tile.query, tile.head, origin.outer, 0};
        if (warp < 2) {
            copy_half(smem.Q[stage], params.q, at, full, 0);
            return;
        }
        auto &lse_delta = smem.lse_delta[stage][warp % kStepTiles];
        int lse_bytes = warp % 2 < kStepTiles ? sizeof lse_delta : 0;
        copy_half(smem.dO[stage], params.dout, at, full, lse_bytes);
        if (lse_bytes) bulk_load(&lse_delta, params.lse_delta + tile.number, lse_bytes, &full);
    }

    // `at` is the token, the head and the sequence. The barrier is also told of `more_bytes`.
    template <typename Tile>
    DEVICE void copy_half(Tile &to, const CUtensorMap &descriptor, int4 at, Mbarrier &full, int more_bytes) const {
        constexpr int kBlocks = kStepTiles > 1 ? Tile::kColumnBlocks : (Tile::kColumnBlocks + 1) / 2;
        int first = warp % 2 / kStepTiles * kBlocks;
        int blocks = ak_min(kBlocks, Tile::kColumnBlocks - first);
        full.arrive_expect_tx(blocks * kBlockBytes + more_bytes);
        unrolled_for (int n = 0; n < kBlocks; n++) {
            if (n > 0 && n >= blocks) break;
            tma_load(to.bytes[first + n][warp % kStepTiles * kTileQueries], descriptor, (first + n) * kSwizzleColumns,
                     at, &full);
        }
    }

    // Into L2: a lane takes one query's 64 keys at a time.
    DEVICE void prefetch_bias(QueryTile tile, QueryOrigin origin) const {
        const ak_score_table &bias = params.problem.forward.bias;
        const WorkTile &work = Config::smem().work;
        const ak_sequence &sequence = work.sequence;
        int query = ak_min(tile.query + warp / 2 * kWarpSize + opaque(lane_id()), origin.length - 1);
        const char *row = ak_score_row(&bias, sequence.index, tile.head, query);
        unrolled_for (int n = 0; n < Config::kKeyTiles; n++)
            prefetch_l2(row + int64_t{2} * ak_min(work.token + n * kMaskTile, sequence.kv.length - 1));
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
