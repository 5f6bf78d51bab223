// Finds the fused backward kernel's steps, and lists their query tiles in smem. The CTA's first warp does this between
// its GEMMs. It lists a tile in each lane at once, so most steps find theirs there already.
#pragma once

#include "cuda/sm90/backward/fused/config.cuh"

namespace ak::sm90::fused {

template <typename Config> class StepFinder {
  public:
    const Params &params;

    // Lists the steps that the stages hold, and the one after them.
    DEVICE void start() const {
        const WorkTile &work = Config::smem().work;
        list(Config::kStages, {params, work.sequence, work.head, params.cta_heads, work.token}, 0);
    }

    DEVICE void find(uint32_t n) const {
        auto &smem = Config::smem();
        if (warp_any(!includes(smem.listed_tiles, n))) list(n, smem.iterator, smem.listed_tiles);
    }

  private:
    static DEVICE bool includes(uint32_t tiles, uint32_t step) { return tiles >= (step + 1) * Config::kStepTiles; }

    // Goes on at least to step n.
    DEVICE void list(uint32_t n, ScoreTileIterator<Config> tiles, uint32_t listed) const {
        auto &smem = Config::smem();
        do {
            bool has_more = tiles.advance_lanes(params, smem.work.sequence);
            bool lists = !has_more || tiles.tile.flags;
            uint32_t lanes = ballot(lists);
            uint32_t i = listed + __popc(lanes & ((1u << lane_id()) - 1));
            if (lists) smem.tiles[i % kListedTiles] = has_more ? describe(tiles.tile) : past_the_end(i);
            listed += __popc(lanes);
        } while (warp_any(!includes(listed, n)));

        sync_warp();
        if (lane_id() == 0) {
            smem.iterator = tiles;
            smem.listed_tiles = listed;
        }
    }

    DEVICE QueryTile describe(ScoreTile tile) const {
        const ak_attention &p = params.problem.forward;
        QueryOrigin origin = Config::smem().origin;
        int number = origin.first_tile + tile.query / kTileQueries * p.q_heads + tile.head;
        // TMA itself gives zeros past the end of the tensor.
        bool is_short = origin.length - tile.query < kTileQueries && origin.start + origin.length < p.queries.tokens;
        return {tile.flags | (is_short ? kShortTile : 0), number, tile.head, tile.query};
    }

    // As a short tile of no queries, a step's second gets rows of zeros.
    static DEVICE QueryTile past_the_end(uint32_t i) {
        return {i % Config::kStepTiles ? kShortTile : 0, kNoTile, 0, Config::smem().origin.length};
    }
};

} // namespace ak::sm90::fused
