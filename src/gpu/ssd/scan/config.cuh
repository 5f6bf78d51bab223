// The SSD scan kernel's parameters, tile configurations and smem layout.
#pragma once

#include "core/recurrent/ssd.h"
#include "gpu/common/smem_tile.cuh"
#include "gpu/ssd/decay.cuh"
#include "gpu/ssd/scan/ending_lists.cuh"

#include <type_traits>

namespace ak {

// A CTA takes kChannelTile of a head's P channels, and each of its state warps takes 16 of those.
constexpr int kChannelTile = 64;
constexpr int kStateWarps = kChannelTile / 16;
constexpr int kStateThreads = kStateWarps * kWarpSize;

// The N that kernels are compiled for. A smaller one is padded with zeros.
constexpr int kSmallState = 128;
constexpr int kLargeState = 256;

// The first launch runs only where sequences are split.
struct ScanParams {
    ak_ssd problem;
    int32_t split_tokens;
    int32_t bundle;        // the sequences of a CTA
    bool states_only;      // the first launch, which stores partial states and no output
    bool direct_x;         // x is aligned and of the operand type, so cp.async can copy it
    bool direct_bc;        // likewise B and C
    bool direct_out;       // out and z are aligned and of the operand type
    float *partial_states; // [boundary][head][channel tile][partial_state_floats]
    EndingLists ending_lists;
};

// A partial state is what the split before a boundary adds to the state, in the order that the threads hold it. Its
// last float is log2 of the decay over that split, and three before it keep the next one aligned to 16 bytes.
constexpr int partial_state_floats(int state_size) { return kChannelTile * state_size + 4; }

// Loads, the intra-chunk step and the state step each work on another chunk at once. It takes the most smem.
struct PipelinedChunks64 {
    static constexpr int kChunkSize = 64;
    static constexpr bool kPipelined = true;
    static constexpr int kIntraChunkWarps = 8;
    static constexpr int kMaxRegisters = 168; // 65,536 for 384 threads, rounded down to a multiple of 8
};

// The same in half the smem, which every GPU from sm_80 on has.
struct PipelinedChunks32 {
    static constexpr int kChunkSize = 32;
    static constexpr bool kPipelined = true;
    static constexpr int kIntraChunkWarps = 4;
    static constexpr int kMaxRegisters = 255;
};

// The three steps take turns on one chunk.
template <int kTokens> struct SerialChunks {
    static constexpr int kChunkSize = kTokens;
    static constexpr bool kPipelined = false;
    static constexpr int kIntraChunkWarps = 4;
    static constexpr int kMaxRegisters = 255;
};

// For 16-bit operands, where neither pipeline fits in smem.
using SerialChunks32 = SerialChunks<32>;
// For f32, likewise. Without tensor cores a longer chunk gains nothing, and its intra-chunk GEMMs cost more.
using SerialChunks16 = SerialChunks<16>;

template <typename OperandType, int kMaxStateSize, typename Chunks> struct ScanConfig : Chunks {
    using T = OperandType;
    static constexpr int kStateSize = kMaxStateSize;
    static constexpr int kChunkSize = Chunks::kChunkSize;
    static constexpr int kIntraChunkThreads = Chunks::kIntraChunkWarps * kWarpSize;
    static constexpr int kThreads = kStateThreads + kIntraChunkThreads;

    // A chunk's inputs are in use for three steps of the pipeline, and its intra-chunk results for two.
    static constexpr int kInputStages = Chunks::kPipelined ? 3 : 1;
    static constexpr int kResultStages = Chunks::kPipelined ? 2 : 1;

    static_assert(kChunkSize % 16 == 0 && kStateSize % 16 == 0, "tiles are made of 16 x 16 fragments");

    struct Inputs {
        SmemTile<T, kChunkSize, kStateSize> B, C;
        SmemTile<T, kChunkSize, kChannelTile> x;
        TokenDecay tokens[kChunkSize];

        DEVICE float chunk_log_decay() const { return tokens[kChunkSize - 1].log_decay; }
    };

    // The state, scaled_x and M can lie far outside f16's range while y is within it. So as f16 operands they are
    // multiplied by an F16Scale: the first two for each channel, and M for each row of a block of columns.
    static constexpr bool kScalesOperands = kType<T> == AK_F16;
    static constexpr int kBlockColumns = 32; // which one warp computes

    struct InverseScales {
        alignas(16) float x_inverse[kChannelTile];
        float M_inverse[ak_ceil_div(kChunkSize, kBlockColumns)][kChunkSize]; // [block][row]
    };
    struct NoScales {};

    // All that the state warps need and that does not depend on the state.
    struct IntraChunkResults : std::conditional_t<kScalesOperands, InverseScales, NoScales> {
        SmemTile<T, kChunkSize, kChunkSize> M;          // only the fragments on and below the diagonal are written
        SmemTile<T, kChunkSize, kChannelTile> scaled_x; // 2^(L[last] - L[t]) dt[t] x[t]
        float decay[kChunkSize];                        // 2^L[t]
    };

    struct Smem {
        Inputs inputs[kInputStages];
        IntraChunkResults results[kResultStages];
    };
};

} // namespace ak
