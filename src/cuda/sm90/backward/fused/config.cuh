// The fused backward kernel's tiles and its smem, by head size.
#pragma once

#include "cuda/sm90/backward/fused/params.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace ak::sm90::fused {

constexpr int kWarpgroups = 2;
constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kTileQueries = kMaskTile;
constexpr int kShortTile = 1 << 2 * kWarpgroups; // a query tile's flag: the sequence ends within it

// One head's 64 queries against the CTA's keys.
struct alignas(16) QueryTile {
    int32_t flags;  // two bits for each 64 keys, and kShortTile. It is 0 for a step's first tile after the last step
    int32_t number; // in lse_delta, or kNoTile for one that only fills its step
    int32_t head, query;
};

constexpr int kNoTile = -1;

// What the loader needs for every step. Reading smem is slow beside wgmma, so it takes this at once.
struct alignas(16) QueryOrigin {
    int32_t start, length; // of the sequence's queries
    int32_t outer;         // TMA's coordinate of the sequence
    int32_t first_tile;    // the number in lse_delta of the first head's first tile
};

// Rows of kSize channels in kSlices slices. wgmma needs each slice to begin a block of columns, so one of 96 is padded.
template <int kSize, int kSlices> struct SlicedChannels {
    static constexpr int kSliceSize = kSize / kSlices;
    static constexpr int kSliceWidth = ak_round_up(kSliceSize, kSwizzleColumns);

    template <typename T, int kRows> struct Tile : sm90::Tile<T, kRows, kSlices * kSliceWidth> {
        static constexpr int kChannels = kSize;

        static DEVICE int column_of(int channel) { return channel / kSliceSize * kSliceWidth + channel % kSliceSize; }
        static DEVICE int channel_of(int column) { return column / kSliceWidth * kSliceSize + column % kSliceWidth; }
    };
};

// A warpgroup's tile of scores is that of the dK/dV kernel, or half of it.
template <typename Type, int kHead, int kValue>
struct Config : BackwardConfig<WgmmaGemms<Type>, kHead, Gradient::kDKDV> {
    static constexpr int kHeadSize = kHead;
    static constexpr int kValueSize = kValue;

    // The warpgroups each take half of the CTA's keys, or where dK and dV would not fit their registers, half of the
    // channels.
    static constexpr int kSlices = kHeadSize > kWideHead ? kWarpgroups : 1;
    static constexpr int kKeyTiles = kWarpgroups / kSlices;
    static constexpr int kCtaKeys = kKeyTiles * kWgmmaRows;

    // A step's fixed costs would outweigh one tile of a narrow head.
    static constexpr int kStepTiles = kHeadSize == kNarrowHead ? 2 : 1;
    static constexpr int kStepQueries = kStepTiles * kTileQueries;
    static constexpr int kStages = kValueSize > kWideHead ? 2 : 3;

    // Tiles of P^T and dS^T in smem. With half of the keys each, they are the dS^T of two steps and one more.
    static constexpr int kScoreTiles = kSlices > 1 ? 2 : 2 * kStepTiles + 1;

    using Scores = AccFragment[kTileQueries / kSlices / 16];

    static DEVICE int thread() { return threadIdx.x % kWarpgroupThreads; }
    static DEVICE int warp() { return warp_id() % kBackwardWarps; }
    static DEVICE int warpgroup() { return threadIdx.x / kWarpgroupThreads; }
    static DEVICE int first_column() { return kSlices > 1 ? warpgroup() * kTileQueries / kSlices : 0; }

    // The barriers before these are PingPong's.
    static DEVICE void sync() { named_barrier_sync(1 + kWarpgroups + warpgroup(), kWarpgroupThreads); }

    template <int kRows, int kSize> using Rows = typename SlicedChannels<kSize, kSlices>::template Tile<Type, kRows>;

    struct Smem {
        Rows<kCtaKeys, kHeadSize> K;
        Rows<kCtaKeys, kValueSize> V;
        Rows<kStepQueries, kHeadSize> Q[kStages];
        Rows<kStepQueries, kValueSize> dO[kStages];
        sm90::Tile<Type, kCtaKeys, kTileQueries> scores[kScoreTiles];
        LseDelta<kTileQueries> lse_delta[kStages][kStepTiles];
        QueryTile tiles[kStages][kStepTiles];
        QueryOrigin origin;
        TileMasks masks[kWarpgroups][kStepTiles];
        WorkTile work; // the CTA's keys, with its scheduled head and its KV head
        Mbarrier kv_full;
        Mbarrier full[kStages];
    };
    static_assert(sizeof(Smem) <= kMaxSmemBytes, "the stages do not fit smem");

    static DEVICE Smem &smem() { return *reinterpret_cast<Smem *>(dynamic_smem()); }
};

} // namespace ak::sm90::fused
