// A prefill kernel's epilogue: out = O / row_sum and lse = row_max + ln(row_sum), from registers to global memory.
#pragma once

#include "core/attention/softmax.h"
#include "gpu/attention/softmax.cuh"
#include "gpu/common/aligned_row.cuh"
#include "gpu/common/rows.cuh"

namespace ak {

// Where a row of O goes, as what type, and times what.
struct FinishedRow {
    char *to;
    int32_t type;
    float factor;
    bool stored;
};

// Ends the softmax of a lane's row r, of the work tile's 16 from `first_row`, and stores its lse if asked to. One of
// several splits gives a partial result instead, from the plan's `partial_row` on.
DEVICE FinishedRow finish_row(const OnlineSoftmax &softmax, const AttentionParams &params, const WorkTile &work,
                              int first_row, int r, bool stores_lse, const int &partial_row) {
    const ak_attention &p = params.problem;
    bool is_partial = partial_row != kNoPartialRow;
    QueryRow row = params.scheduler.row(work, first_row + AccFragment::row(r));
    FinishedRow finished = {nullptr, is_partial ? AK_F32 : p.out.type, 1, row.stored};
    stores_lse = row.stored && stores_lse && AccFragment::first_column() == 0;
    ak_softmax_state state = {softmax.row_max[r], softmax.total_sum(r)};
    if (is_partial) {
        float *partial = params.plan.partials.row(partial_row + first_row + AccFragment::row(r));
        if (stores_lse) *ak_partial_state(partial, p.value_size) = state;
        finished.to = reinterpret_cast<char *>(partial);
    } else {
        finished.factor =
            ak_finish_row(&p, &work.sequence, row.token, row.head, work.kv_head, state.max, state.sum, stores_lse);
        finished.to = ak_query_row(&p.out, &work.sequence, row.token, row.head);
    }
    return finished;
}

template <int kFragments> DEVICE void normalise_row(AccFragment (&out)[kFragments], int r, float factor) {
    for_each_element(out, [&](float &x, int row_of_x, int) { x *= row_of_x == r ? factor : 1; });
    // A row that saw no key is zeros, even if it gathered NaN from hidden values.
    if (warp_any(factor == 0))
        for_each_element(out, [&](float &x, int row_of_x, int) { x = row_of_x == r && factor == 0 ? 0 : x; });
}

// `out` is the warp's O: the work tile's 16 rows from `first_row`, and the channels from `channel` on. Rows that are
// not `aligned` are stored value by value.
template <int kFragments>
DEVICE void store_output(AccFragment (&out)[kFragments], const OnlineSoftmax &softmax, const AttentionParams &params,
                         const WorkTile &work, int first_row, int channel, bool aligned, const int &partial_row) {
    unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
        FinishedRow row = finish_row(softmax, params, work, first_row, r, channel == 0, partial_row);
        int type = row.type;
        int bytes = ak_float_bytes(type);
        char *to = row.to + channel * bytes;
        int count = row.stored ? params.problem.value_size - channel : 0;
        normalise_row(out, r, row.factor);

        if (aligned) {
            store_aligned_row(type, out, to, r, count);
        } else {
            to += AccFragment::first_column() * bytes;
            count -= AccFragment::first_column();
            for_each_element(out, [&](float &x, int row_of_x, int step) {
                if (row_of_x == r && step < count) write_value(type, to, step, x);
            });
        }
    }
}

} // namespace ak
