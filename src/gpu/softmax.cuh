// The running softmax of 16 query rows, and the storing of their results.
#pragma once

#include "gpu/rules.cuh"

namespace ak {

inline bool is_aligned(const ak_rows &rows, int size) {
    uint64_t bits = reinterpret_cast<uintptr_t>(rows.data) | rows.batch | rows.token | rows.head;
    return bits % 16 == 0 && size % 8 == 0;
}

// What the accumulated values of each row are to be multiplied by.
struct Rescale {
    float factor[Block::kRows];
    bool needed;

    template <int kBlocks> DEVICE void apply(Block (&out)[kBlocks]) const {
        if (needed) for_each(out, [&](float &x, int r, int) { x *= factor[r]; });
    }
};

struct Softmax {
    // Weights are exp(score - reference). The reference follows a row's maximum only when that has left it
    // behind by more than ln 2^8, which f16 weights can bear. So most tiles need no rescaling.
    static constexpr float kSlack = 5.5f;

    float reference[Block::kRows];
    float sum[Block::kRows]; // of this lane's columns

    DEVICE Softmax() {
        unrolled_for (int r = 0; r < Block::kRows; r++) reference[r] = -INFINITY, sum[r] = 0;
    }

    // Turns scores into weights.
    template <int kBlocks> DEVICE Rescale absorb(Block (&scores)[kBlocks], Scaling scaling) {
        float max[Block::kRows], offset[Block::kRows];
        unrolled_for (float &x : max) x = -INFINITY;
        for_each(scores, [&](float &s, int r, int) { max[r] = fmaxf(max[r], s); });

        Rescale rescale = {};
        unrolled_for (int r = 0; r < Block::kRows; r++) {
            float top = Block::across_row(max[r], [](float a, float b) { return fmaxf(a, b); }) * scaling.unit;
            bool grown = top > reference[r] + kSlack;
            rescale.factor[r] = grown ? fast_exp2((reference[r] - top) * AK_LOG2E) : 1;
            rescale.needed |= grown && reference[r] != -INFINITY;
            reference[r] = grown ? top : reference[r];
            sum[r] *= rescale.factor[r];
            offset[r] = reference[r] == -INFINITY ? 0 : reference[r];
        }
        rescale.needed = any_lane(rescale.needed);

        if (scaling.biased) { // subtract first: a huge bias times log2(e) would round or overflow
            for_each(scores, [&](float &s, int r, int) { s -= offset[r]; });
            unrolled_for (float &x : offset) x = 0;
        }
        float unit = scaling.unit * AK_LOG2E;
        unrolled_for (float &x : offset) x *= -AK_LOG2E;
        for_each(scores, [&](float &s, int r, int) { sum[r] += s = fast_exp2(fmaf(s, unit, offset[r])); });
        return rescale;
    }

    // Normalises `out`, which holds the channels from `channel` on, and stores it and lse. Rows that are not
    // `aligned` go value by value.
    template <int kBlocks>
    DEVICE void store(Block (&out)[kBlocks], const Job &job, const Work &work, int first_row, int channel,
                      bool aligned) const {
        const ak_attention &p = job.problem;
        int type = p.out.type, bytes = type == AK_F32 ? 4 : 2;
        unrolled_for (int r = 0; r < Block::kRows; r++) {
            Row row = job.tiling.row(work, first_row + Block::row(r));
            float total = Block::across_row(sum[r], [](float a, float b) { return a + b; });
            bool stores_lse = row.stored && channel == 0 && Block::first_column() == 0;
            float factor = ak_finish_row(&p, &work.sequence, row.token, row.head, reference[r], total, stores_lse);
            char *to = ak_query_row(&p.out, &work.sequence, row.token, row.head) + channel * bytes;
            int count = row.stored ? p.value_size - channel : 0;
            for_each(out, [&](float &x, int which, int) {
                if (which == r) x = factor == 0 ? 0 : x * factor;
            });
            if (aligned && type == AK_F32) {
                unrolled_for (int n = 0; n < kBlocks; n++) out[n].store_row(AK_F32, to + 64 * n, r, count - 16 * n);
            } else if (aligned && type == AK_F16) {
                unrolled_for (int n = 0; n < kBlocks; n++) out[n].store_row(AK_F16, to + 32 * n, r, count - 16 * n);
            } else if (aligned) {
                unrolled_for (int n = 0; n < kBlocks; n++) out[n].store_row(AK_BF16, to + 32 * n, r, count - 16 * n);
            } else {
                for_each(out, [&](float &x, int which, int step) {
                    int column = Block::first_column() + step;
                    if (which != r || column >= count) return;
                    if (type == AK_F32)
                        reinterpret_cast<float *>(to)[column] = x;
                    else
                        reinterpret_cast<uint16_t *>(to)[column] = static_cast<uint16_t>(pack(type, x, 0));
                });
            }
        }
    }
};

} // namespace ak
