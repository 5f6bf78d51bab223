// Finds the fused backward kernel's steps, and loads their operands by TMA. One warp does this between its GEMMs, since
// a producer warpgroup would take registers that the others cannot spare.
#pragma once

#include "cuda/sm90/backward/fused/config.cuh"

namespace ak::sm90::fused {

template <typename Config> class Loader {
  public:
    DEVICE explicit Loader(const Params &params)
        : params(params), tiles(params, work().sequence, work().head, params.cta_heads, work().token) {}

    // Loads K and V, and the first steps.
    DEVICE void start() {
        if (lane_id() == 0) load_keys();
        rolled_for (int stage = 0; stage < Config::kStages; stage++) {
            sync_warp();
            load_step(stage);
        }
    }

    // Loads the next step, or says that there is none. Nobody may still be reading the stage.
    DEVICE void load_step(int stage) {
        auto &smem = Config::smem();
        QueryOrigin origin = smem.origin;
        rolled_for (int n = 0; n < Config::kStepTiles; n++) {
            bool exists = tiles.advance(params, work().sequence);
            if (lane_id() != 0) continue;
            if (exists) {
                load_tile(stage, n, origin);
            } else {
                // As a short tile of no queries, a step's second gets rows of zeros.
                smem.tiles[stage][n] = {n > 0 ? kShortTile : 0, kNoTile, 0, origin.length};
                smem.full[stage].arrive();
            }
        }
    }

  private:
    const Params &params;
    ScoreTileIterator<Config> tiles;

    static DEVICE const WorkTile &work() { return Config::smem().work; }

    DEVICE void load_keys() const {
        auto &smem = Config::smem();
        smem.kv_full.arrive_expect_tx(sizeof smem.K + sizeof smem.V);
        int outer = params.problem.forward.keys.cu_seqlens.data ? 0 : work().sequence.index;
        int4 at = {work().sequence.kv.start + work().token, work().kv_head, outer, 0};
        copy(smem.K, 0, params.k, at, smem.kv_full);
        copy(smem.V, 0, params.v, at, smem.kv_full);
    }

    // As tile n of the stage.
    DEVICE void load_tile(int stage, int n, QueryOrigin origin) const {
        auto &smem = Config::smem();
        Mbarrier &full = smem.full[stage];
        ScoreTile tile = tiles.tile;
        int number = origin.first_tile + tile.query / kTileQueries * params.problem.forward.q_heads + tile.head;
        int flags = tile.flags | (origin.length - tile.query < kTileQueries ? kShortTile : 0);
        int4 at = {origin.start + tile.query, tile.head, origin.outer, 0};
        smem.tiles[stage][n] = QueryTile{flags, number, tile.head, tile.query};
        full.arrive_expect_tx((sizeof smem.Q[0] + sizeof smem.dO[0] + sizeof smem.lse_delta[0]) / Config::kStepTiles);
        copy(smem.Q[stage], n * kTileQueries, params.q, at, full);
        copy(smem.dO[stage], n * kTileQueries, params.dout, at, full);
        bulk_load(&smem.lse_delta[stage][n], params.lse_delta + number, sizeof smem.lse_delta[0][0], &full);
    }

    // `at` is the token, the head and the sequence.
    template <typename Tile>
    static DEVICE void copy(Tile &to, int row, const CUtensorMap &descriptor, int4 at, Mbarrier &full) {
        unrolled_for (int block = 0; block < Tile::kColumnBlocks; block++)
            tma_load(to.bytes[block][row], descriptor, Tile::channel_of(block * kSwizzleColumns), at, &full);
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
