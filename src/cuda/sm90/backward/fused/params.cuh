// What the fused backward kernel is given, and the sums that its CTAs share.
#pragma once

#include "cuda/sm90/backward/kernel.cuh"
#include "cuda/tma_descriptor.cuh"

namespace ak::sm90::fused {

// A gradient that several CTAs add to, in f32. It is [tile of 64 tokens][fragment][half][thread of a warpgroup] of four
// floats. That is the order of the registers, so a warp adds to 512 consecutive bytes at a time.
struct Sums {
    Float4 *values;
    int32_t width; // in channels

    static constexpr int64_t tile_bytes(int width) { return kWgmmaRows * width * sizeof(float); }

    // These take the slice of a tile's channels that has this number. kWidth is `width`.

    // Where this thread's part of it begins.
    template <int kWidth, int kFragments> DEVICE Float4 *of_slice(int64_t tile, int slice) const {
        return of_thread(tile, kWidth, slice * kFragments);
    }

    template <int kWidth, int kFragments>
    DEVICE void add(int64_t tile, int slice, const AccFragment (&x)[kFragments]) const {
        add_fragments(of_slice<kWidth, kFragments>(tile, slice), x, 0, kFragments);
    }

    template <int kFragments> DEVICE void load(int64_t tile, int slice, AccFragment (&x)[kFragments]) const {
        const Float4 *from = of_thread(tile, width, slice * kFragments);
        unrolled_for (int n = 0; n < 2 * kFragments; n++) {
            Float4 four = from[n * kWarpgroupThreads];
            memcpy(x[n / 2].values + n % 2 * 4, &four, sizeof four);
        }
    }

    // Adds the fragments from `begin` to `end`, unless `to`, from of_slice, is null. A long run of atomics stalls the
    // warp, so main loops add a part after each GEMM. The branch keeps ptxas from putting the parts together again.
    template <int kFragments>
    static DEVICE void add_part(Float4 *to, const AccFragment (&x)[kFragments], int begin, int end) {
        if (warp_any(to != nullptr)) add_fragments(to, x, begin, end);
    }

  private:
    static DEVICE void add_fragments(Float4 *to, const AccFragment *x, int begin, int end) {
        unrolled_for (int n = 2 * begin; n < 2 * end; n++)
            reduce_add_4(to + n * kWarpgroupThreads, x[n / 2].values + n % 2 * 4);
    }

    DEVICE Float4 *of_thread(int64_t tile, int tile_width, int fragment) const {
        return values + tile * (kWgmmaRows * tile_width / 4) + threadIdx.x % kWarpgroupThreads +
               2 * fragment * kWarpgroupThreads;
    }
};

// In `scheduled`, a head is a run of query heads that one CTA takes. That is a GQA group, or where those are too few to
// fill the GPU, a part of one.
struct Params : BackwardParams {
    int32_t cta_heads;
    ak_divisor group_parts;
    Sums dq;                   // its tiles are numbered as those of lse_delta
    Sums dk, dv;               // only where a group has several parts; see key_sums_tile
    int32_t prefetch_distance; // in CTAs
    bool has_band_mask;
    bool has_band_mask_and_bias;
    bool needs_general_softmax; // for softcap, ALiBi or an irregular dropout
    CUtensorMap q, k, v, dout;

    // False for a CTA that has no work. Under a causal mask the first keys have the most, and the scheduler begins with
    // the last.
    DEVICE bool locate(uint32_t cta, WorkTile &work) const {
        if (!scheduler.locate(scheduled, gridDim.x - 1 - cta, work)) return false;
        work.sequence = ak_sequence_at(&problem.forward, work.sequence.index);
        work.kv_head = ak_divide(work.head, group_parts);
        return true;
    }

    // The sums of dK and dV are [the scheduler's token tile][KV head][64 keys of that tile].
    DEVICE int64_t key_sums_tile(const WorkTile &work, int key_tile) const {
        const TokenTiles &tiles = scheduler.token_tiles;
        int64_t tile = tiles.first(work.sequence.index, work.sequence.kv.start) + ak_divide(work.token, tiles.tokens);
        return (tile * problem.forward.kv_heads + work.kv_head) * (tiles.tokens.value / kWgmmaRows) + key_tile;
    }
};

} // namespace ak::sm90::fused
