// The epilogue of most calls, which finishes a lane's two rows together. store_output branches on every option for each
// row in turn, and the tensor cores wait for that.
#pragma once

#include "gpu/attention/prefill/epilogue.cuh"

namespace ak::sm90 {

// With batch_invariant, alignment must not choose between epilogues that round differently.
inline bool has_plain_output(const ak_attention &p, int32_t type) {
    return p.out.type == type && is_aligned(p.out, p.value_size) && !p.sinks.data && !p.v_scale.data &&
           !p.batch_invariant;
}

// The arguments are store_output's. It returns false, and does nothing, if one of the warp's rows saw no key.
template <typename T, int kFragments>
DEVICE bool try_store_plain_output(AccFragment (&out)[kFragments], const OnlineSoftmax &softmax,
                                   const AttentionParams &params, const WorkTile &work, int first_row) {
    constexpr int kRows = AccFragment::kRows;
    const ak_attention &p = params.problem;
    QueryRow rows[kRows];
    float sums[kRows];
    bool has_empty_row = false;
    unrolled_for (int r = 0; r < kRows; r++) {
        rows[r] = params.scheduler.row(work, first_row + AccFragment::row(r));
        sums[r] = softmax.total_sum(r);
        has_empty_row |= rows[r].stored & (sums[r] == 0 || rows[r].token >= work.sequence.q.length);
    }
    if (warp_any(has_empty_row)) return false;

    if (p.lse.data) {
        // Lanes 0 and 1 of a quad store one row's each.
        int r = lane_id() % 2;
        ak_softmax_state state = {r ? softmax.row_max[1] : softmax.row_max[0], r ? sums[1] : sums[0]};
        QueryRow row = r ? rows[1] : rows[0];
        if (row.stored && lane_id() % 4 < kRows)
            ak_store_lse(ak_query_row(&p.lse, &work.sequence, row.token, row.head), state, p.lse_is_state);
    }
    float factors[kRows] = {fast_inverse(sums[0]), fast_inverse(sums[1])};
    for_each_element(out, [&](float &x, int r, int) { x *= factors[r]; });
    char *to[kRows];
    unrolled_for (int r = 0; r < kRows; r++) to[r] = ak_query_row(&p.out, &work.sequence, rows[r].token, rows[r].head);
    unrolled_for (int r = 0; r < kRows; r++)
        store_aligned_row<kType<T>>(out, to[r], r, rows[r].stored ? p.value_size : 0);
    return true;
}

} // namespace ak::sm90
