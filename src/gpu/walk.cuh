// The key tiles that a tile of queries visits, in order. A whole warp walks together.
#pragma once

#include "gpu/tile_map.cuh"

namespace ak {

// The problem, and how this launch goes through it.
struct Job {
    ak_attention problem;
    Tiling tiling;
    TileMap map;
};

// Tiles start at multiples of kKeys. Without kMapped the tile map is compiled out.
template <int kKeys, bool kMapped> class Walk {
  public:
    ak_range reach = {}; // a loader gives zeros for the keys outside it
    int key;             // the current tile's first
    bool altered;        // whether its elements need a look

    DEVICE Walk(const Job &job, const Work &work) {
        const ak_attention &p = job.problem;
        const ak_sequence &s = work.sequence;
        int tokens = work.real_tokens();
        if (tokens && kMapped && job.map.words) {
            reach = {INT32_MAX, 0};
#pragma unroll 1
            for (int i = lane_id(); i < tokens; i += kLanes) {
                ak_query_span span = ak_span_of_query(ak_query_at(&p, &s, work.token + i));
                reach = ak_join_ranges(reach, ak_reach(&p, &span));
            }
            reach = {min_of_lanes(reach.begin), max_of_lanes(reach.end)};
            clear = {0, s.kv.length};
        } else if (tokens) {
            ak_query first = ak_query_from(&p, &s, ak_default_position(&p, &s, work.token));
            ak_query last = ak_query_from(&p, &s, first.position + tokens - 1);
            reach = ak_range_of(first.first, last.last, s.kv.length);
            clear = ak_range_of(last.first, first.last, s.kv.length);
        }
        key = reach.begin < reach.end ? reach.begin / kKeys * kKeys - kKeys : reach.end;
    }

    // Moves to the next tile with something visible; false when there is none.
    DEVICE bool advance(const Job &job, const Work &work) {
        if (reach.end - kKeys <= key) return false;
        key += kKeys;
        altered = false;
        if constexpr (kMapped)
            if (job.map.words && !seek_marked(job, work)) return false;
        altered |= key < clear.begin || clear.end - key < kKeys;
        return true;
    }

  private:
    static constexpr int kCellsPerTile = kKeys / kCell, kCellsPerLoad = kCellsPerWord * kLanes;
    static constexpr uint32_t kVisibleBits = 0x55555555;
    static_assert(!kMapped || (kKeys % kCell == 0 && kCellsPerWord % kCellsPerTile == 0));

    ak_range clear = {}; // every query sees these keys, as far as positions go
    uint32_t word = 0;   // each lane holds one word of marks
    int loaded = -1;

    DEVICE void load_marks(const Job &job, const Work &work, int load) {
        const TileMap &map = job.map;
        int index = load * kLanes + lane_id(), slot = map.slots.first(work.sequence.index, work.sequence.q.start);
        int heads = map.heads > 1 ? job.tiling.heads.value : 1, head = map.heads > 1 ? work.head : 0;
        int last_row = (work.token + work.real_tokens() - 1) / kCell;
        word = 0;
#pragma unroll 1
        for (int row = work.token / kCell; row <= last_row && index < map.row_words; row++)
#pragma unroll 1
            for (int h = head; h < head + heads; h++)
                word |= map.words[(int64_t{slot + row} * map.heads + h) * map.row_words + index];
        loaded = load;
    }

    DEVICE bool seek_marked(const Job &job, const Work &work) {
        int last_cell = (reach.end - 1) / kCell;
        for (int cell = key / kCell; cell <= last_cell; cell = (loaded + 1) * kCellsPerLoad) {
            if (cell / kCellsPerLoad != loaded) load_marks(job, work, cell / kCellsPerLoad);
            int passed = ak_max(cell % kCellsPerLoad - lane_id() * kCellsPerWord, 0);
            uint32_t ahead = passed < kCellsPerWord ? word & kVisibleBits << 2 * passed : 0;
            int lane = first_lane(ahead != 0);
            if (lane < 0) continue;
            int within = (__ffs(from_lane(ahead, lane)) - 1) / 2 / kCellsPerTile * kCellsPerTile;
            altered = from_lane(word, lane) >> 2 * within & ~kVisibleBits & ((1u << 2 * kCellsPerTile) - 1);
            key = (loaded * kCellsPerLoad + lane * kCellsPerWord + within) * kCell;
            return key < reach.end;
        }
        return false;
    }
};

} // namespace ak
