// Makes the GEMMs' B operands from K or V in smem, 16 keys by 32 channels at a time. A Reader has
//
//   Operand                         the type of its fragments
//   k_fragments(source, channel)    two fragments of K^T, for S = Q K^T
//   v_fragments(source, channel)    two fragments of V, for O += P V
//   o_column(c)                     the channel, of 16, that a lane's column c of O then holds
#pragma once

#include "gpu/attention/decode/params.cuh"

namespace ak::decode {

// Rows of the MMA's type, as RowLoader leaves them.
template <typename Config> struct SmemRows {
    static constexpr int32_t kRowType = kType<typename Config::T>;
    static constexpr int kBytes = ak_row_bytes(kRowType, Config::kWidth);
    static constexpr int kStride = row_stride(kRowType, Config::kWidth);
    static constexpr bool kIsSwizzled = has_vendor_readers(kRowType);

    // Of a 16-byte chunk of row r. The swizzle puts chunk c of each 128 bytes in place c ^ (r % 8).
    static DEVICE uint32_t offset(uint32_t r, uint32_t byte) {
        if (!kIsSwizzled) return r * kStride + byte;
        return r * kStride + byte / kLineBytes * kLineBytes + (byte % kLineBytes ^ r % 8 * kCopyBytes);
    }
};

// The Reader of padded rows of T.
template <typename T> struct PaddedReader {
    using Operand = T;

    static DEVICE auto k_fragments(const SubtileRows &source, int channel) {
        const T *corner = reinterpret_cast<const T *>(source.bytes) + source.k_channel(channel);
        int stride = source.stride / sizeof(T);
        auto first = Mma<T>::load_b(corner, stride);
        return FragmentPair<decltype(first)>{{first, Mma<T>::load_b(corner + kFragment, stride)}};
    }

    static DEVICE auto v_fragments(const SubtileRows &source, int channel) {
        const T *corner = reinterpret_cast<const T *>(source.bytes) + channel;
        int stride = source.stride / sizeof(T);
        auto first = Mma<T>::load_b_transposed(corner, stride);
        return FragmentPair<decltype(first)>{{first, Mma<T>::load_b_transposed(corner + kFragment, stride)}};
    }

    static DEVICE int o_column(int c) { return AccFragment::first_column() + AccFragment::column_step(c); }
};

// Calls visit(Reader) for a format. Only a quantised instance has several, and so has to branch.
template <typename Config, typename Visit> DEVICE void with_reader(const KvFormat &format, Visit visit) {
    using T = typename Config::T;
    if constexpr (Config::kIsQuantised) {
        if (format.type == AK_Q4_0) return visit(QuantisedReader<AK_Q4_0>{});
        if (format.type == AK_Q8_0) return visit(QuantisedReader<AK_Q8_0>{});
        if (format.type == AK_FP8_E4M3) return visit(QuantisedReader<AK_FP8_E4M3>{});
        if (format.type == AK_BF16) return visit(PaddedReader<bf16>{});
        visit(PaddedReader<f16>{});
    } else if constexpr (SmemRows<Config>::kIsSwizzled) {
        visit(SwizzledReader<T, SmemRows<Config>>{});
    } else {
        visit(PaddedReader<T>{});
    }
}

} // namespace ak::decode
