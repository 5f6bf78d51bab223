// The fused backward kernel's tiles and its smem, by head size.
#pragma once

#include "cuda/sm90/backward/fused/params.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace ak::sm90::fused {

constexpr int kWarpgroups = 2;
constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kTileQueries = kMaskTile;
constexpr int kShortTile = 1 << 2 * kWarpgroups; // a query tile's flag: it has rows past the sequence's end to zero

// One head's 64 queries against the CTA's keys.
struct alignas(16) QueryTile {
    int32_t flags;  // two bits for each 64 keys, and kShortTile. It is 0 for a step's first tile after the last step
    int32_t number; // in lse_delta, or kNoTile for one that only fills its step
    int32_t head, query;
};

constexpr int kNoTile = -1;
constexpr int kListedTiles = 2 * kWarpSize;

// What every step needs. Reading smem is slow beside wgmma, so one load takes it all.
struct alignas(16) QueryOrigin {
    int32_t start, length; // of the sequence's queries
    int32_t outer;         // TMA's coordinate of the sequence
    int32_t first_tile;    // the number in lse_delta of the first head's first tile
};

// A warpgroup's tile of scores is that of the dK/dV kernel, or half of it.
template <typename Type, int kHead, int kValue>
struct Config : BackwardConfig<WgmmaGemms<Type>, kHead, Gradient::kDKDV> {
    static constexpr int kHeadSize = kHead;
    static constexpr int kValueSize = kValue;

    // The warpgroups each take half of the CTA's keys, or where dK and dV would not fit their registers, half of the
    // channels.
    static constexpr int kSlices = kValueSize > kWideHead ? kWarpgroups : 1;
    static constexpr int kKeyTiles = kWarpgroups / kSlices;
    static constexpr int kCtaKeys = kKeyTiles * kWgmmaRows;

    // A step's fixed costs would outweigh one tile of a narrow head.
    static constexpr int kStepTiles = kHeadSize == kNarrowHead ? 2 : 1;
    static constexpr int kStepQueries = kStepTiles * kTileQueries;

    // With wide heads, a warpgroup has the scores of half of a tile's queries at a time.
    static constexpr bool kIsWide = kHeadSize > kWideHead;
    static constexpr int kScoreQueries = kIsWide ? kTileQueries / 2 : kTileQueries;
    using Scores = AccFragment[kScoreQueries / 16];

    static constexpr int kStages = kIsWide ? 2 : 3;

    // Tiles in smem: P^T and dS^T, or the dS^T of two steps. Warpgroups that take turns need one more.
    static constexpr int kScoreTiles = kIsWide ? 2 : 2 * kStepTiles + 1;

    static DEVICE int thread() { return threadIdx.x % kWarpgroupThreads; }
    static DEVICE int warp() { return warp_id() % kBackwardWarps; }
    static DEVICE int warpgroup() { return threadIdx.x / kWarpgroupThreads; }

    // The barriers before these are PingPong's.
    static DEVICE void sync() { named_barrier_sync(1 + kWarpgroups + warpgroup(), kWarpgroupThreads); }

    template <int kRows, int kSize> using Rows = sm90::Tile<Type, kRows, kSize>;

    struct Smem {
        Rows<kCtaKeys, kHeadSize> K;
        Rows<kCtaKeys, kValueSize> V;
        Rows<kStepQueries, kHeadSize> Q[kStages];
        Rows<kStepQueries, kValueSize> dO[kStages];
        Rows<kCtaKeys, kTileQueries> scores[kScoreTiles];
        LseDelta<kTileQueries> lse_delta[kStages][kStepTiles];
        QueryTile tiles[kListedTiles];
        uint32_t listed_tiles; // so far
        ScoreTileIterator<Config> iterator;
        QueryOrigin origin;
        TileMasks masks[kWarpgroups][kStepTiles];
        WorkTile work; // the CTA's keys, with its scheduled head and its KV head
        Mbarrier kv_full;
        Mbarrier full[kStages];

        DEVICE QueryTile *tiles_of(uint32_t step) { return tiles + step * kStepTiles % kListedTiles; }
    };
    // In use are the step before, those in the stages, and the two after them.
    static_assert((kStages + 3) * kStepTiles + kWarpSize <= kListedTiles, "a tile would be listed over one in use");
    static_assert(sizeof(Smem) <= kMaxSmemBytes, "the stages do not fit smem");

    static DEVICE Smem &smem() { return *reinterpret_cast<Smem *>(constant_smem()); }
};

} // namespace ak::sm90::fused
