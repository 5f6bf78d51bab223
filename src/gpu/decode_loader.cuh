// Brings decode's queries, keys and values into shared memory.
#pragma once

#include "gpu/decode_plan.cuh"
#include "gpu/rows.cuh"

namespace ak {

template <int32_t kValue> struct Constant {
    static constexpr int32_t kType = kValue;
};

// Calls visit(Constant<type>) with the type in which rows are held. A kFormat of AK_NONE stands for any.
template <typename T, int32_t kFormat, typename Visit> DEVICE void with_format(const Lodging &rows, Visit visit) {
    if constexpr (kFormat == AK_NONE && kType<T> != AK_F32 && AK_HAS_BYTE_TILE) {
        if (rows.type == AK_FP8_E4M3) return visit(Constant<AK_FP8_E4M3>{});
        if (rows.type == AK_Q8_0) return visit(Constant<AK_Q8_0>{});
        if (rows.type == AK_Q4_0) return visit(Constant<AK_Q4_0>{});
    }
    visit(Constant<(kFormat == AK_NONE ? kType<T> : kFormat)>{});
}

DEVICE const char *address_from_lane(const char *address, int lane) {
    return reinterpret_cast<const char *>(from_lane(reinterpret_cast<unsigned long long>(address), lane));
}

// Each of 32 lanes finds one of a slab's rows of K or V. Then eight lanes copy a row together.
template <typename T, int32_t kFormat, int kWidth> class SlabLoader {
  public:
    DEVICE SlabLoader(const DecodeJob &job, const Work &work, int member) : job(job), work(work) {
        const ak_rows &rows = finds_v() ? job.problem.v : job.problem.k;
        first_row = rows.data + work.kv_head * rows.head, outer_stride = rows.batch, token_stride = rows.token;
#pragma unroll 1
        for (int turn = member; turn < (job.layout.v_in_k ? 1 : 2) * kTurns; turn += job.layout.team.value)
            duties |= 1 << turn;
    }

    // Rows outside the reach become zeros.
    DEVICE void load(char *slab, int key, ak_range reach) const {
        const ak_attention &p = job.problem;
        int row = lane_id() % 16, outer = work.sequence.index,
            token = work.sequence.kv.start + key + ak_min(row, reach.end - 1 - key);
        if (p.page_table.data)
            outer = ak_page_at(&p, outer, ak_divide(token, p.page_size)), token = ak_remainder(token, p.page_size);
        const char *found =
            first_row + static_cast<uint32_t>(outer) * outer_stride + static_cast<uint32_t>(token) * token_stride;
        uint32_t real = (1 << ak_clamp(reach.end - key, 0, 16)) - (1 << ak_clamp(reach.begin - key, 0, 16));
        fill<0>(slab, job.layout.k, found, real);
        fill<1>(slab, job.layout.v, found, real);
    }

  private:
    static constexpr int kRowLanes = 8, kRowsAtOnce = kLanes / kRowLanes, kTurns = 16 / kRowsAtOnce;

    const DecodeJob &job;
    const Work &work;
    const char *first_row;
    uint64_t outer_stride, token_stride;
    uint32_t duties = 0; // a bit for each turn of K, then of V, that this member of the team takes

    static DEVICE bool finds_v() { return lane_id() / 16 % 2; }

    template <int kSide> DEVICE void fill(char *slab, const Lodging &to, const char *found, uint32_t real) const {
        if (kFormat == AK_NONE && !to.copied) {
            const ak_attention &p = job.problem;
            return convert(slab + to.offset, found, real, duties >> kSide * kTurns, kSide, kSide ? p.v.type : p.k.type,
                           kSide ? p.value_size : p.head_size);
        }
        with_format<T, kFormat>(to, [&](auto format) {
            constexpr bool kShifted = format.kType >= AK_Q8_0;
            constexpr int kStride = stride_for(format.kType, kWidth),
                          kWhole = kShifted ? kWidth / 32 * (format.kType == AK_Q8_0 ? AK_Q8_0_BYTES : AK_Q4_0_BYTES) /
                                                  16 * 16
                                            : kWidth * (format.kType == AK_FP8_E4M3 ? 1 : sizeof(T));
            int shift = kShifted ? reinterpret_cast<uintptr_t>(found) % 16 : 0, own = lane_id() / kRowLanes,
                at = lane_id() % kRowLanes * 16;
            int whole = to.bytes / 16 * 16;
            unrolled_for (int turn = 0; turn < kTurns; turn++) {
                const char *from = address_from_lane(found - shift, 16 * kSide + turn * kRowsAtOnce + own) + at;
                char *into = slab + to.offset + own * kStride + at + turn * kRowsAtOnce * kStride;
                if (duties >> (kSide * kTurns + turn) & 1)
                    unrolled_for (int n = 0; n < kWhole; n += 16 * kRowLanes)
                        if (kShifted && kFormat == AK_NONE ? n + at < whole
                                                           : n + 16 * kRowLanes <= kWhole || n + at < kWhole)
                            copy_async(into + n, from + n,
                                       real >> own >> turn * kRowsAtOnce & 1 && (kShifted || n + at < whole));
            }
            int row = lane_id() % 16;
            if constexpr (kShifted)
                if (lane_id() / 16 == kSide && to.bytes + shift > whole &&
                    duties >> (kSide * kTurns + row / kRowsAtOnce) & 1)
                    copy_start_async(slab + to.offset + row * kStride + whole, found - shift + whole,
                                     real >> row & 1 ? to.bytes + shift - whole : 0);
        });
    }

    static OUT_OF_LINE void convert(char *to, const char *found, uint32_t real, uint32_t duties, int side, int32_t type,
                                    int size) {
        for (int at = 0; at < ak_row_bytes(type, size) && lane_id() / 16 == side && real >> lane_id() % 16 & 1;
             at += 64)
            prefetch(found + at);
        for (int row = lane_id() / kRowLanes; row < 16; row += kRowsAtOnce) {
            const char *from = address_from_lane(found, 16 * side + row);
            for (int at = lane_id() % kRowLanes * 16; at < kWidth * sizeof(T) && duties >> row / kRowsAtOnce & 1;
                 at += kRowLanes * 16)
                *reinterpret_cast<uint4 *>(to + row * stride_for(kType<T>, kWidth) + at) =
                    convert_chunk<T>(type, from, at / sizeof(T), real >> row & 1 ? size : 0);
        }
    }
};

// Keys that are bytes or f16 meet f16 queries, so a power of two brings each row into that type's range. The factor
// that undoes it goes to `unscale`.
template <typename T, int kWidth>
OUT_OF_LINE void convert_query(char *to, float *unscale, int32_t from_type, const char *from, int size,
                               bool for_bytes) {
    constexpr int kQuads = (kWidth + 4 * kLanes - 1) / (4 * kLanes);
    int32_t type = for_bytes ? AK_F16 : kType<T>;
    Quad quads[kQuads];
    float largest = 0;
    unrolled_for (int n = 0; n < kQuads; n++) {
        quads[n] = read_quad(from_type, from, 4 * (n * kLanes + lane_id()), size);
        unrolled_for (float x : quads[n].values) largest = fmaxf(largest, fabsf(x));
    }
    int shift = type == AK_F16 ? ak_clamp(141 - max_of_lanes(ak_bits_of_float(largest) >> 23), -120, 120) : 0;
    if (lane_id() == 0) *unscale = ak_float_of_bits((127 - shift) << 23);
    unrolled_for (int n = 0; n < 4 * kQuads; n++) {
        int channel = 4 * (n / 4 * kLanes + lane_id()) + n % 4;
        if constexpr (AK_HAS_BYTE_TILE)
            channel = for_bytes ? ByteTile<AK_Q8_0, kWidth>::query_column(channel) : channel;
        if (channel < kWidth)
            write_value(type, to, channel, quads[n / 4].values[n % 4] * ak_float_of_bits((127 + shift) << 23));
    }
}

template <typename T, int kWidth> DEVICE void load_queries(const DecodeJob &job, const Work &work, char *shared) {
    constexpr int kStride = stride_for(kType<T>, kWidth), kChunks = kWidth * sizeof(T) / 16;
    const ak_attention &p = job.problem;
    const DecodeLayout &layout = job.layout;
    int rows = layout.team.value / slices_for(kWidth) * 16, real_rows = work.real_tokens() * job.tiling.heads.value;
    auto source = [&](int r) {
        Row row = job.tiling.row(work, r);
        return ak_query_row(&p.q, &work.sequence, row.token, row.head);
    };
    if (layout.direct_q) {
#pragma unroll 1
        for (int n = threadIdx.x; n < rows * kChunks; n += blockDim.x) {
            int r = n / kChunks, at = n % kChunks * 16;
            copy_async(shared + r * kStride + at, source(r) + at, r < real_rows && at < p.head_size * sizeof(T));
        }
    } else {
#pragma unroll 1
        for (int r = warp_id(); r < rows; r += layout.warps())
            convert_query<T, kWidth>(shared + r * kStride,
                                     reinterpret_cast<float *>(shared + layout.unscale_offset) + r, p.q.type, source(r),
                                     r < real_rows ? p.head_size : 0, layout.k.type >= AK_FP8_E4M3);
    }
}

} // namespace ak
