// The segment ids of one step, for packed documents and padding. The scheduler warp runs ahead, and copies them to
// smem, so that the consumers need not wait for global memory.
#pragma once

#include "gpu/attention/score_mod.cuh"

namespace ak::sm90 {

// Whether segment ids and the tables of valid tokens are all that a call needs a kernel with all options for.
inline bool has_only_segments(const ak_attention &p) {
    bool has_intervals = ak_has_positions(&p) || p.key_limits.data;
    return has_tile_flags(p) && !has_intervals && !ak_has_bias_or_mask(&p) && !ak_is_sparse(&p) &&
           !modifies_all_scores(p);
}

template <int kTileM, int kTileN> struct alignas(8) StepSegments {
    static_assert(kTileM % kWarpSize == 0 && kTileN % kWarpSize == 0, "all lanes read as many ids");

    int of_keys[kTileN];
    int of_rows[kTileM];

    // A whole warp calls it, for a work tile that sees some key.
    DEVICE void read(const AttentionParams &params, const WorkTile &work, int key) {
        int lane = opaque(lane_id());
        int keys[kTileN / kWarpSize];
        int rows[kTileM / kWarpSize];
        read_key_segments(keys, params.problem, work.sequence, key);
        read_query_segments(rows, params.problem, work.sequence, [&](int n) {
            return ak_min(params.scheduler.row(work, n * kWarpSize + lane).token, work.sequence.q.length - 1);
        });
        unrolled_for (int n = 0; n < kTileN / kWarpSize; n++) of_keys[n * kWarpSize + lane] = keys[n];
        unrolled_for (int n = 0; n < kTileM / kWarpSize; n++) of_rows[n * kWarpSize + lane] = rows[n];
    }

    // A visitor for for_each_element, on a warp's scores. It hides the keys of other segments.
    DEVICE auto mask(int first_row) const {
        const int *keys = of_keys + AccFragment::first_column();
        int rows[AccFragment::kRows];
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) rows[r] = of_rows[first_row + AccFragment::row(r)];
        return [=](float &s, int r, int step) { s = keys[step] == rows[r] ? s : -INFINITY; };
    }
};

} // namespace ak::sm90
