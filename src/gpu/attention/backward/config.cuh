// The tile sizes and the smem layout of the dQ kernel and the dK/dV kernel.
#pragma once

#include "gpu/attention/backward/params.cuh"

#include <type_traits>

namespace ak {

enum class Gradient { kDQ, kDKDV };

// The tile widths that kernels are compiled for. At 128, dK and dV alone take half of a thread's registers.
constexpr int kNarrowHead = 64;
constexpr int kWideHead = 128;

// For the current tile of scores, where it needs them. Bit n of word w is key 32 w + n.
struct TileMasks {
    using Bits = uint32_t[kMaskTile][kMaskTile / 32]; // [query][word]

    Bits visible;
    Bits dropout_keep;
    int32_t q_positions[kMaskTile]; // for ALiBi
    int32_t kv_positions[kMaskTile];
};

// A tile of scores has the CTA's tokens as its rows, and those of one step of the main loop as its columns. So it is S
// in the dQ kernel, and S^T in the dK/dV kernel. Either way P and dS come out as A operands, and stay in registers.
//
// `Gemms` is MmaGemms (mma_gemms.cuh), or a vendor's struct with the same members.
template <typename GemmSet, int kHeadWidth, Gradient kGradient> struct BackwardConfig {
    using Gemms = GemmSet;
    using T = typename Gemms::T;

    static constexpr int kWidth = kHeadWidth; // channels of a tile; a wider head is taken in slices
    static constexpr bool kTransposed = kGradient == Gradient::kDKDV;
    static constexpr int kRows = kMaskTile;
    static constexpr int kColumns = Gemms::kColumns;
    static constexpr int kQueries = kTransposed ? kColumns : kRows;
    static constexpr int kKeys = kTransposed ? kRows : kColumns;
    static constexpr int kKeyTiles = 1; // the tiles of scores in a step, side by side along the keys

    // Among the kBackwardThreads that share a tile of scores.
    static DEVICE int thread() { return threadIdx.x; }
    static DEVICE int warp() { return warp_id(); }
    static DEVICE void sync() { __syncthreads(); }

    static_assert(kMaskTile % kColumns == 0, "a tile of scores lies within one mask tile");
    static_assert(kColumns % 32 == 0, "a row of a tile is whole words of mask bits");
    static_assert(kWidth % 16 == 0, "tiles are made of 16 x 16 fragments");

    // A warp's 16 rows of S, P, dP or dS, and of dQ, dK or dV.
    using Scores = AccFragment[kColumns / 16];
    using Accumulator = AccFragment[kWidth / 16];

    struct QueryOperands {
        typename Gemms::template Tile<kQueries, kWidth> Q, dO;
        LseDelta<kQueries> lse_delta;
    };

    struct KeyOperands {
        typename Gemms::template Tile<kKeys, kWidth> K, V;
    };

    using RowOperands = std::conditional_t<kTransposed, KeyOperands, QueryOperands>;
    using ColumnOperands = std::conditional_t<kTransposed, QueryOperands, KeyOperands>;

    struct Smem {
        ak_sequence sequence; // here, because the accumulators leave no registers for it
        TileMasks masks;
        RowOperands rows;
        ColumnOperands first_stage; // a double-buffered launch has a second after it

        DEVICE ColumnOperands &columns(int stage) { return (&first_stage)[stage]; }

        DEVICE QueryOperands &queries(int stage) {
            if constexpr (kTransposed)
                return columns(stage);
            else
                return rows;
        }

        DEVICE KeyOperands &keys(int stage) {
            if constexpr (kTransposed)
                return rows;
            else
                return columns(stage);
        }
    };

    static constexpr int smem_bytes(int stages) { return sizeof(Smem) + (stages - 1) * sizeof(ColumnOperands); }
};

} // namespace ak
