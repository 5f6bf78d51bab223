// Finds the fused backward kernel's steps, and lists their query tiles in smem for the loader. One warp of the first
// warpgroup does this between its GEMMs.
#pragma once

#include "cuda/sm90/backward/fused/config.cuh"

namespace ak::sm90::fused {

template <typename Config> class StepFinder {
  public:
    DEVICE explicit StepFinder(const Params &params)
        : params(params), tiles(params, work().sequence, work().head, params.cta_heads, work().token) {}

    // Lists step n, which is the next, or says that there is none.
    DEVICE void find(uint32_t n) {
        auto &smem = Config::smem();
        QueryOrigin origin = smem.origin;
        rolled_for (int i = 0; i < Config::kStepTiles; i++) {
            // As a short tile of no queries, a step's second gets rows of zeros.
            QueryTile found = {i > 0 ? kShortTile : 0, kNoTile, 0, origin.length};
            tiles.tile = {tiles.tile.head, 0, tiles.tile.key}; // or the last tile would be kept in registers
            if (tiles.advance(params, work().sequence)) found = describe(tiles.tile, origin);
            if (lane_id() == 0) smem.tiles_of(n)[i] = found;
        }
    }

  private:
    const Params &params;
    ScoreTileIterator<Config> tiles;

    static DEVICE const WorkTile &work() { return Config::smem().work; }

    DEVICE QueryTile describe(ScoreTile tile, QueryOrigin origin) const {
        const ak_attention &p = params.problem.forward;
        int number = origin.first_tile + tile.query / kTileQueries * p.q_heads + tile.head;
        // TMA itself gives zeros past the end of the tensor.
        bool is_short = origin.length - tile.query < kTileQueries && origin.start + origin.length < p.queries.tokens;
        return {tile.flags | (is_short ? kShortTile : 0), number, tile.head, tile.query};
    }
};

} // namespace ak::sm90::fused
