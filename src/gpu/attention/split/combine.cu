// The combine kernel: reduces the partial results of split work tiles to their output, by the formulas of partial.cuh.
//
//   partials [split][row] of (O, m, l)  ->  out [row][value_size], and lse
//
// The CTAs are shared evenly among the tiles. A warp takes a piece of one row. Where a tile has many splits, several
// warps take the same piece in different splits, and then combine their results through smem.
#include AK_VENDOR_HEADER

#include "gpu/attention/split/combine.cuh"

namespace ak {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kCtasPerSm = 2;
constexpr int kSmemRowFloats = 2 * Partial::kChannels; // a Partial, stored as a row of four channels

// A power of two. It decides the order of the sums, so with batch_invariant it is fixed.
DEVICE int warps_along_splits(const ak_attention &p, int splits) {
    constexpr int kSplitsPerWarp = 16;
    int warps = 1;
    while (!p.batch_invariant && warps < kWarps && warps * kSplitsPerWarp < splits) warps *= 2;
    return warps;
}

// The first warp of each piece gets the results of them all.
DEVICE void combine_warps(Partial &result, int along_splits, float *smem) {
    float *own_row = smem + threadIdx.x * kSmemRowFloats;
    int stride = kThreads / along_splits * kSmemRowFloats;
    rolled_for (int warps = along_splits; warps > 1; warps = (warps - 1) / Partial::kFew + 1) {
        int groups = (warps - 1) / Partial::kFew + 1;
        __syncthreads();
        result.store(own_row, 0, Partial::kChannels);
        __syncthreads();
        if (threadIdx.x * kSmemRowFloats < groups * stride)
            result = Partial::combine_few_rows(own_row, groups * stride, warps / groups, 0, Partial::kChannels);
    }
}

// This CTA is number `cta` of the tile's `ctas`.
DEVICE void combine_tile(const CombineParams &params, const SplitTile &tile, int cta, int ctas, float *smem) {
    const ak_attention &p = params.problem;
    int along_splits = warps_along_splits(p, tile.splits);
    int along_rows = kWarps / along_splits;
    int warp = shfl(warp_id(), 0); // tells the compiler that all lanes agree
    int first_split = warp / along_rows;

    int pieces = tile.work.tokens * params.scheduler.heads.value * params.partials.row_warps.value;
    rolled_for (int first = cta * along_rows; first < pieces; first += ctas * along_rows) {
        int n = first + warp % along_rows;
        RowPiece piece = params.partials.piece(n);
        Partial result;
        if (n < pieces) result = params.partials.combine_splits(tile, first_split, along_splits, piece, p.value_size);
        combine_warps(result, along_splits, smem);
        if (n < pieces && first_split == 0)
            result.store_output(p, tile.work, params.scheduler.row(tile.work, piece.row), piece.channel);
    }
}

__global__ void MAX_REGISTERS(128, kThreads) combine_kernel(GRID_CONSTANT CombineParams params) {
    __shared__ Float4 smem[kThreads * kSmemRowFloats / 4];
    wait_for_prior_grid();

    int tile_count = params.tile_count ? *params.tile_count : params.max_tiles;
    int tiles_at_once = ak_clamp(tile_count, 1, gridDim.x);
    int ctas_per_tile = gridDim.x / tiles_at_once;
    int cta = blockIdx.x / tiles_at_once;
    if (cta >= ctas_per_tile) return;
    rolled_for (int n = blockIdx.x % tiles_at_once; n < tile_count; n += tiles_at_once) {
        SplitTile tile = params.tiles[n];
        if (tile.splits > 1) combine_tile(params, tile, cta, ctas_per_tile, smem[0].values);
    }
}

} // namespace

ak_status launch_combine(const ak_call &call, const CombineParams &params) {
    int64_t useful_ctas = int64_t{params.max_tiles} * params.max_tile_rows * params.partials.row_warps.value;
    LaunchConfig config = {ak_min64(useful_ctas, kCtasPerSm * call.device->processors), kThreads};
    config.dependent_launch = true;
    return launch(call, combine_kernel, config, params);
}

} // namespace ak
