// The Hopper prefill kernel's tile configurations, and the smem and registers that follow from them.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/prefill/scheduler.cuh"
#include "cuda/sm90/prefill/step_segments.cuh"

#include <type_traits>

namespace ak::sm90 {

enum Modification : int32_t { kNoModification, kSoftcap, kAlibi, kBiasOrSeveral };

// Each configuration overrides some of these. They were chosen by timing on an H100.
struct DefaultTile {
    static constexpr int kTileN = 128;   // keys in a KV tile
    static constexpr int kConsumers = 2; // warpgroups, of 64 query rows each
    static constexpr int kQStages = 2;
    static constexpr int kKvStages = 2; // of K, and as many of V
    // How many fragments (16 keys each) of a step's P are computed while the previous P V is still running. That GEMM
    // is reading the registers that P goes to, so these wait in registers of their own.
    static constexpr int kEarlyFragments = 3;
    // A plain kernel knows a scale, lengths, causality, windows, chunks and pages. This adds softcap, ALiBi, a bias,
    // and masks from tensors: segments, positions, splash masks and layouts.
    static constexpr bool kAllOptions = false;
    // This adds less, at less cost: scales from tensors, softcap, ALiBi, a 16-bit bias, and dropout.
    static constexpr bool kScoreMods = false;
    // This adds the least: softcap or ALiBi, for calls that have it and nothing else.
    static constexpr Modification kOnly = kNoModification;
    // Q, K and V are fp8, and may have scales from tensors.
    static constexpr bool kFp8 = false;
    // Whether it takes pages, and a plan of splits. Even unused, that code costs time where work tiles are short, so
    // most tiles are compiled with it and without.
    static constexpr bool kServes = false;
    // Whether a plain kernel has GatherLoader, as those that serve with the options do. It costs more again.
    static constexpr bool kGathers = false;
    // Whether it is only for sequences that fit one KV tile.
    static constexpr bool kTakesOneStep = false;
};

template <typename Tile> struct Serving : Tile {
    static constexpr bool kServes = true;
};

// With the options, ScoreMod needs more registers, and a KV tile must be whole mask tiles of 64 keys.

struct Head64 : DefaultTile {
    static constexpr int kHeadSize = 64, kValueSize = 64;
    static constexpr int kConsumers = 3;
    static constexpr int kKvStages = 4;
    static constexpr int kEarlyFragments = 0;
};

// One step takes the 77 tokens of CLIP's text, to which diffusion models attend.
struct Head64Text : Head64 {
    static constexpr int kTileN = 80;
    static constexpr bool kTakesOneStep = true;
};

// One step takes all the keys of a vision transformer's 196 patches and its few other tokens.
struct Head64Short : DefaultTile {
    static constexpr int kHeadSize = 64, kValueSize = 64;
    static constexpr int kTileN = 208;
    static constexpr bool kTakesOneStep = true;
    static constexpr int kKvStages = 3;
};

struct Head64Options : DefaultTile {
    static constexpr int kHeadSize = 64, kValueSize = 64;
    static constexpr int kKvStages = 4;
    static constexpr bool kAllOptions = true;
};

struct Head64ScoreMods : Serving<DefaultTile> {
    static constexpr int kHeadSize = 64, kValueSize = 64;
    static constexpr int kKvStages = 4;
    static constexpr bool kScoreMods = true;
};

struct Head96 : DefaultTile {
    static constexpr int kHeadSize = 96, kValueSize = 96;
};

struct Head128 : DefaultTile {
    static constexpr int kHeadSize = 128, kValueSize = 128;
};

template <Modification kModification> struct Head128With : Head128 {
    static constexpr Modification kOnly = kModification;
};

struct Head128Gather : Serving<Head128> {
    static constexpr bool kGathers = true;
};

// For layouts whose blocks do not fill the usual tile. Two CTAs share an SM, and take the place of two consumers.
struct Head128SmallBlocks : DefaultTile {
    static constexpr int kHeadSize = 128, kValueSize = 128;
    static constexpr int kTileN = 64;
    static constexpr int kConsumers = 1;
    static constexpr int kEarlyFragments = 2;
    static constexpr bool kAllOptions = true;
};

struct Head128Options : DefaultTile {
    static constexpr int kHeadSize = 128, kValueSize = 128;
    static constexpr bool kAllOptions = true;
};

// The bias takes the smem of a second Q tile.
struct Head128ScoreMods : Serving<DefaultTile> {
    static constexpr int kHeadSize = 128, kValueSize = 128;
    static constexpr int kQStages = 1;
    static constexpr int kEarlyFragments = 4;
    static constexpr bool kScoreMods = true;
};

// For wider heads, smem has room for one Q tile.
struct Head160 : DefaultTile {
    static constexpr int kHeadSize = 160, kValueSize = 160;
    static constexpr int kTileN = 112;
    static constexpr int kQStages = 1;
};

// MLA's prefill.
struct Head192 : DefaultTile {
    static constexpr int kHeadSize = 192, kValueSize = 128;
    static constexpr int kQStages = 1;
};

struct Head192Options : Head192 {
    static constexpr int kEarlyFragments = 4; // fewer make ptxas spill
    static constexpr bool kAllOptions = true;
};

struct Head256 : DefaultTile {
    static constexpr int kHeadSize = 256, kValueSize = 256;
    static constexpr int kTileN = 80;
    static constexpr int kQStages = 1;
    static constexpr int kEarlyFragments = 0;
};

struct Head256Options : Head256 {
    static constexpr int kTileN = 64;
    static constexpr bool kAllOptions = true;
};

struct Head256ScoreMods : Serving<Head256> {
    static constexpr int kTileN = 64;
    static constexpr bool kScoreMods = true;
};

template <int kSize> struct Fp8Head : DefaultTile {
    static constexpr int kHeadSize = kSize, kValueSize = kSize;
    static constexpr int kKvStages = 4;
    static constexpr bool kFp8 = true;
};

// An item is the bias of one step.
template <int kTileM, int kTileN> struct BiasStages {
    static constexpr int kBiasStages = 2;
    SwizzledTile<kTileM, kTileN> bias[kBiasStages];
    Pipeline<kBiasStages> bias_pipeline;
};

// Each of Fp8Consumer's threads' O, over the runs before the current one.
template <int kThreads, int kValueSize> struct Fp8Totals {
    float4 totals[kValueSize / 8][kThreads];
};

struct NoBiasStages {};
struct NoSegments {};
struct NoTotals {};

constexpr int kWarpsPerWarpgroup = 4;
constexpr int kRegistersPerSm = 65536;

template <typename Type, typename Tile> struct PrefillConfig : Tile {
    using T = Type;
    // A row of Q or K in columns of 16 bits, and the rows in smem in blocks of 64 columns.
    static constexpr int kHeadColumns = Tile::kFp8 ? Tile::kHeadSize / 2 : Tile::kHeadSize;
    static constexpr int kHeadBlocks = (kHeadColumns + kSwizzleColumns - 1) / kSwizzleColumns;
    static constexpr int kValueBlocks = (Tile::kValueSize + kSwizzleColumns - 1) / kSwizzleColumns;
    static constexpr bool kReadsTileFlags = Tile::kAllOptions || Tile::kScoreMods;
    static constexpr bool kHasModifier = Tile::kScoreMods || Tile::kOnly != kNoModification;
    static constexpr bool kHasStepSegments = Tile::kAllOptions && Tile::kValueSize <= 128; // wider ones would spill
    static constexpr int kTileM = Tile::kConsumers * kWgmmaRows;
    static constexpr int kWarpgroups = Tile::kConsumers + 1; // the first is the producer
    static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
    static constexpr int kCtasPerSm = Tile::kConsumers == 1 ? 2 : 1;
    static constexpr bool kHasGatherLoader = Tile::kGathers || (Tile::kServes && Tile::kAllOptions);
    static constexpr int kStepStages = 8; // how far the scheduler warp may run ahead

    // Threads start with equal shares of the registers. The producer then gives the consumers most of its own.
    static constexpr int kLaunchRegisters = kRegistersPerSm / kCtasPerSm / kThreads / 8 * 8;
    // Skipping empty tiles by their flags takes the producer 72 registers instead of 40.
    static constexpr int kTwoConsumerRegisters = kReadsTileFlags ? 216 : 232;
    static constexpr int kRegistersByConsumers[] = {184, kTwoConsumerRegisters, 160};
    static constexpr int kConsumerRegisters = kRegistersByConsumers[Tile::kConsumers - 1];
    static constexpr int kProducerRegisters = kLaunchRegisters * kWarpgroups - Tile::kConsumers * kConsumerRegisters;

    struct Smem
        : std::conditional_t<Tile::kScoreMods, BiasStages<kTileM, Tile::kTileN>, NoBiasStages>,
          std::conditional_t<Tile::kFp8, Fp8Totals<Tile::kConsumers * kWarpgroupThreads, Tile::kValueSize>, NoTotals> {
        SwizzledTile<kTileM, kHeadBlocks * kSwizzleColumns> q[Tile::kQStages];
        SwizzledTile<Tile::kTileN, kHeadBlocks * kSwizzleColumns> k[Tile::kKvStages];
        std::conditional_t<Tile::kFp8, SwizzledTile<Tile::kValueSize, kSwizzleColumns>,
                           SwizzledTile<Tile::kTileN, kValueBlocks * kSwizzleColumns>>
            v[Tile::kKvStages];
        Step steps[kStepStages];
        HiddenKeys<Tile::kTileN> hidden[kStepStages]; // of the steps with kPageMask
        std::conditional_t<kHasStepSegments, StepSegments<kTileM, Tile::kTileN>, NoSegments> segments[kStepStages];
        CurrentSplit current;

        Pipeline<kStepStages> step_pipeline;
        Pipeline<Tile::kQStages> q_pipeline;              // its items are work tiles
        Pipeline<Tile::kKvStages> k_pipeline, v_pipeline; // theirs are steps

        DEVICE Step &step(uint32_t n) { return steps[step_pipeline.stage(n)]; }
        DEVICE auto &hidden_keys(uint32_t n) { return hidden[step_pipeline.stage(n)]; }
        DEVICE auto &segments_of(uint32_t n) { return segments[step_pipeline.stage(n)]; }

        // Returns the step's StepFlags.
        DEVICE uint32_t wait_for_step(uint32_t n) {
            step_pipeline.consumer_wait(n);
            return step(n).flags;
        }
    };

    static_assert(sizeof(Type) == 2, "wgmma is used on f16 and bf16 alone");
    static_assert(kHeadColumns % 16 == 0 && Tile::kValueSize % 16 == 0, "a wgmma takes 16 columns at a time");
    static_assert(Tile::kTileN % 16 == 0 && Tile::kEarlyFragments <= Tile::kTileN / 16, "a fragment is 16 keys");
    static_assert(Tile::kKvStages >= 2, "one step reads V while the next one's loads");
    static_assert(sizeof(Smem) <= kMaxSmemBytes, "the stages do not fit smem");
};

} // namespace ak::sm90
