// Iterates over the tiles of scores that a CTA of the backward pass needs, skipping the empty ones.
#pragma once

#include "gpu/attention/backward/params.cuh"
#include "gpu/attention/kv_iterator.cuh"

namespace ak {

// A tile of one query head's scores. It lies within one mask tile.
struct ScoreTile {
    int head;
    int query, key; // its first of each
    int flags;      // AK_TILE_VISIBLE and AK_TILE_MASKED, and above them those of any further tiles of its step
};

// For up to `count` queries from i on. Where tables give the positions, the tile map knows the edges instead.
DEVICE KeyRanges key_ranges(const ak_attention &p, const ak_sequence &sequence, int i, int count) {
    if (ak_has_positions(&p)) return {{0, sequence.kv.length}, {0, sequence.kv.length}};
    return KeyRanges::of(p, sequence, i, ak_min(count, sequence.q.length - i));
}

// Whether a tile is empty, full or partial, by the position rules, the tile map and sparsity together. `ranges` are
// those of its queries.
template <typename Config>
DEVICE int classify_score_tile(const BackwardParams &params, const ak_sequence &sequence, ScoreTile tile,
                               KeyRanges ranges) {
    constexpr int kEmpty = 0;
    const ak_attention &p = params.problem.forward;
    const TileMap &map = params.map;
    if (tile.query >= sequence.q.length) return kEmpty;
    if (tile.key >= ranges.visible.end || ranges.visible.begin - Config::kKeys >= tile.key) return kEmpty;

    int word_index = tile.key / AK_KEYS_PER_WORD;
    uint32_t word = AK_ALL_TILES_FULL;
    if (map.words) {
        int64_t query_tile = map.query_tiles.first(sequence.index, sequence.q.start) + tile.query / kMaskTile;
        word = map.word_at(query_tile, map.heads > 1 ? tile.head : 0, word_index);
    }
    if (ak_is_sparse(&p)) {
        int last_query = tile.query + ak_min(Config::kQueries, sequence.q.length - tile.query) - 1;
        ak_query_tile queries = {sequence.index, tile.head, tile.head, tile.query, last_query};
        word = ak_intersect_flags(word, ak_sparse_flags(&p, queries, word_index));
    }
    int shift = tile.key / kMaskTile % kTilesPerWord * 2;
    int flags = (word >> shift) & AK_TILE_PARTIAL;
    bool at_edge = tile.key < ranges.unmasked.begin || ranges.unmasked.end - tile.key < Config::kKeys;
    return flags | (at_edge ? AK_TILE_MASKED : 0);
}

// The dQ kernel goes along the keys. The dK/dV kernel goes along the queries, once for each head of its GQA group.
// A warp classifies kWarpSize tiles at once, one in each lane, and then visits those that are not empty.
template <typename Config> class ScoreTileIterator {
  public:
    ScoreTile tile; // the current one

    // `head` and `token` are the CTA's: a query head and its first query, or the number of a run of `heads` query heads
    // and its first key.
    DEVICE ScoreTileIterator(const BackwardParams &params, const ak_sequence &sequence, int head, int heads,
                             int token) {
        const ak_attention &p = params.problem.forward;
        tile = {head * heads, token, token};
        heads_left = heads;
        int length = kTransposed ? sequence.kv.length : sequence.q.length;
        if (token >= length || heads_left == 0) {
            steps = {};
        } else if (kTransposed && sequence.q.length <= kWarpSize * kColumns) {
            // The lanes classify them all at once, so a search would save nothing.
            steps = {0, (sequence.q.length + kColumns - 1) / kColumns};
        } else if (kTransposed) {
            steps.begin = first_step_where(p, sequence, [=](ak_range keys) { return keys.end > token; });
            steps.end = first_step_where(p, sequence, [=](ak_range keys) { return keys.begin - kKeys >= token; });
        } else {
            ak_range keys = key_ranges(p, sequence, token, Config::kQueries).visible;
            steps = {keys.begin / kColumns, static_cast<int>(ak_ceil_div(keys.end, kColumns))};
        }
        first_step = steps.begin - kWarpSize;
    }

    // Moves to the next tile that is not empty, which is the first on the first call. False when there is none.
    DEVICE bool advance(const BackwardParams &params, const ak_sequence &sequence) {
        int lane;
        while (true) {
            lane = first_lane(lane_flags & AK_ALL_TILES_FULL);
            if (lane >= 0) break;
            if (!classify_more(params, sequence)) return false;
        }
        tile = tile_of_lane(lane);
        tile.flags = shfl(lane_flags, lane);
        if (lane_id() == lane) lane_flags = 0;
        return true;
    }

    // In place of advance: each lane moves to one of the next kWarpSize tiles, whose flags are 0 if it is empty.
    DEVICE bool advance_lanes(const BackwardParams &params, const ak_sequence &sequence) {
        if (!classify_more(params, sequence)) return false;
        tile = tile_of_lane(lane_id());
        tile.flags = lane_flags & AK_ALL_TILES_FULL ? lane_flags : 0;
        return true;
    }

  private:
    static constexpr bool kTransposed = Config::kTransposed;
    static constexpr int kColumns = Config::kColumns;
    static constexpr int kKeys = Config::kKeyTiles * Config::kKeys;

    ak_range steps; // of kColumns tokens each, that the position rules leave
    int heads_left;
    int first_step;     // lane n holds step first_step + n
    int lane_flags = 0; // of that tile, until it has been visited

    DEVICE ScoreTile tile_of_lane(int lane) const {
        int token = (first_step + lane) * kColumns;
        return {tile.head, kTransposed ? token : tile.query, kTransposed ? tile.key : token};
    }

    DEVICE void skip_empty_stretches(const BackwardParams &params, const ak_sequence &sequence) {
        constexpr int kStretchSteps = Reach::kStretchTokens / kColumns;
        const Reach &reach = kTransposed ? params.key_reach : params.query_reach;
        if (!reach.words) return;
        int token = opaque(kTransposed ? tile.key : tile.query); // or the row's address would be kept in registers
        const uint32_t *row =
            reach.row(opaque(sequence.index), kTransposed ? sequence.kv : sequence.q, tile.head, token);
        first_step = ak_max(first_step, reach.next_stretch(row, first_step / kStretchSteps) * kStretchSteps);
    }

    // Takes the next kWarpSize tiles of this head, or the first of the next head. False when none is left.
    DEVICE bool classify_more(const BackwardParams &params, const ak_sequence &sequence) {
        first_step += kWarpSize;
        if (first_step >= steps.end) {
            heads_left--;
            if (heads_left <= 0 || steps.begin >= steps.end) return false;
            tile.head++;
            first_step = steps.begin;
        }
        skip_empty_stretches(params, sequence);
        lane_flags = 0;
        if (first_step + lane_id() >= steps.end) return true;
        ScoreTile own = tile_of_lane(lane_id());
        KeyRanges ranges = key_ranges(params.problem.forward, sequence, own.query, Config::kQueries);
        rolled_for (int n = 0; n < Config::kKeyTiles; n++) {
            lane_flags |= classify_score_tile<Config>(params, sequence, own, ranges) << 2 * n;
            own.key += Config::kKeys;
        }
        return true;
    }

    // The first tile of queries whose visible keys pass the test. Those keys only move forward from query to query. So
    // each lane tests the last tile of its part of a range, and the search goes on in the first part that passes.
    template <typename Test>
    static DEVICE int first_step_where(const ak_attention &p, const ak_sequence &sequence, Test test) {
        int low = 0;
        int high = static_cast<int>(ak_ceil_div(sequence.q.length, kColumns));
        while (low < high) {
            int part = (high - low - 1) / kWarpSize + 1;
            int step = ak_min(low + (lane_id() + 1) * part, high) - 1;
            int lane = first_lane(test(key_ranges(p, sequence, step * kColumns, kColumns).visible));
            if (lane < 0) break;
            low += lane * part;
            high = ak_min(low + part, high) - 1;
        }
        return high;
    }
};

} // namespace ak
