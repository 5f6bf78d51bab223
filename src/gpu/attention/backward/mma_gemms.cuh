// The backward pass's GEMMs on the vendor's Mma<T>, which every GPU has. Each warp multiplies its own 16 rows.
#pragma once

#include "gpu/attention/backward/config.cuh"
#include "gpu/common/f32_mma.cuh"
#include "gpu/common/fragments.cuh"
#include "gpu/common/smem_tile.cuh"

namespace ak {

template <typename OperandType> struct MmaGemms {
    using T = OperandType;
    template <int kRows, int kWidth> using Tile = SmemTile<T, kRows, kWidth>;

    // Of a tile of scores. More would not fit the 64 KB of smem that AMD's GPUs and sm_75 have.
    static constexpr int kColumns = 32;
    // The widest tile that fits the vendor's registers, and the smem of some of its GPUs.
    static constexpr bool kFitsWideHead = kType<T> != AK_F32 || kMaxSmemBytes > 128 << 10;
    static constexpr int kMaxWidth = ak_min(kFitsWideHead ? kWideHead : kNarrowHead, kMaxAllOptionsWidth);
    // Whether the kernel takes rows of any type and alignment.
    static constexpr bool kConverts = true;

    // Makes the tiles that all threads have loaded visible to the GEMMs.
    static DEVICE void sync_smem() { __syncthreads(); }

    // Waits for the GEMMs that write these accumulators. An MMA is synchronous, so there are none.
    template <typename... Accumulators> static DEVICE void wait(Accumulators &...) {}

    // C = A B^T, or with `accumulate`, C += A B^T
    template <int kWidth>
    static DEVICE void gemm_abt(AccFragment (&C)[kColumns / 16], Tile<kMaskTile, kWidth> &A, Tile<kColumns, kWidth> &B,
                                bool accumulate) {
        using Gemm = FastMma<T>;
        if (!accumulate) for_each_element(C, [](float &value, int, int) { value = 0; });
#pragma unroll Gemm::kUnroll
        for (int k = 0; k < kWidth; k += 16) {
            auto a = Gemm::load_a(A.at(16 * warp_id(), k), A.kStride);
            unrolled_for (int n = 0; n < kColumns / 16; n++)
                Gemm::mma(C[n], a, Gemm::load_b(B.at(16 * n, k), B.kStride));
        }
    }

    // C += A B, with A in registers
    template <int kWidth>
    static DEVICE void gemm_ab(AccFragment (&C)[kWidth / 16], AccFragment (&A)[kColumns / 16],
                               Tile<kColumns, kWidth> &B) {
        using Gemm = FastMma<T>;
        unrolled_for (int k = 0; k < kColumns / 16; k++) {
            auto a = Gemm::to_a(A[k]);
            unrolled_for (int n = 0; n < kWidth / 16; n++)
                Gemm::mma(C[n], a, Gemm::load_b_transposed(B.at(16 * k, 16 * n), B.kStride));
        }
    }
};

} // namespace ak
