// The Hopper prefill kernel's host code, as the registry sees it.
#pragma once

#include "cuda/sm90/prefill/kernel.cuh"
#include "gpu/attention/routing.cuh"

namespace ak::sm90 {

struct HopperPrefill : PrefillKernel {
    void (*function)(PrefillParams) = nullptr;
    bool all_options = false;
    bool score_mods = false;
    Modification only = kNoModification;
    void (*transpose)(TransposeParams) = nullptr; // for an fp8 V
    bool serves = false;
    bool takes_one_step = false;
    bool has_gather_loader = false;
    int head_size = 0;
    int value_size = 0;
    int tile_keys = 0;
    int ctas_per_sm = 1;
    int threads = 0;

    const char *why_not_prefill(const ak_device &device, const ak_attention &p) const override;
    bool converts_in_loader(const ak_attention &p) const override;
    int64_t prefill_workspace(const ak_device &device, const ak_attention &p) const override;
    int64_t prefill_workspace_bound(const ak_device &device, const ak_attention &p) const override;
    ak_status launch_prefill(const ak_call &call, const AttentionParams &params) const override;
    const char *why_not_options(const ak_attention &p) const;
    int32_t input_type() const { return multiplies_fp8 ? int32_t{AK_FP8_E4M3} : type; }
    double transposed_v_bytes(const ak_attention &p) const;
    virtual bool gathers(const ak_attention &p, const ak_rows &cache) const;
};

template <typename Config> HopperPrefill hopper_prefill(const char *name) {
    HopperPrefill kernel;
    kernel.name = name;
    kernel.features = kWgmma | kTma;
    kernel.smem_bytes = sizeof(typename Config::Smem);
    kernel.type = kType<typename Config::T>;
    kernel.needs_direct_rows = true; // TMA can neither convert nor align, so an earlier kernel must
    kernel.has_converting_loader = Config::kAllOptions && Config::kServes;
    kernel.can_decode = true;
    kernel.function = prefill_kernel<Config>;
    kernel.all_options = Config::kAllOptions;
    kernel.score_mods = Config::kScoreMods;
    kernel.only = Config::kOnly;
    kernel.multiplies_fp8 = Config::kFp8;
    if constexpr (Config::kFp8) kernel.transpose = transpose_values<Config::kValueSize>;
    kernel.serves = Config::kServes;
    // These have no -serving twin, and leave split-KV to a wider or more general kernel.
    if (Config::kFp8 || Config::kOnly || Config::kHeadSize == Head96::kHeadSize) kernel.split_slowdown = 1.3;
    kernel.takes_one_step = Config::kTakesOneStep;
    kernel.has_gather_loader = Config::kHasGatherLoader;
    kernel.head_size = Config::kHeadSize;
    kernel.value_size = Config::kValueSize;
    kernel.tile_rows = Config::kTileM;
    kernel.tile_keys = Config::kTileN;
    kernel.ctas_per_sm = Config::kCtasPerSm;
    kernel.threads = Config::kThreads;
    return kernel;
}

#define AK_HOPPER_PREFILL(T, Tile, name) hopper_prefill<PrefillConfig<T, Tile>>("cuda-hopper-" #T "-" name)

// The narrowest first, and then the simplest. The widest plain kernels lose nothing by serving.
// clang-format off
#define AK_HOPPER_PREFILLS(T) \
    AK_HOPPER_PREFILL(T, Head64Text, "d64-80-keys"), \
    AK_HOPPER_PREFILL(T, Head64Short, "d64-208-keys"), \
    AK_HOPPER_PREFILL(T, Head64, "d64"), \
    AK_HOPPER_PREFILL(T, Serving<Head64>, "d64-serving"), \
    AK_HOPPER_PREFILL(T, Head64ScoreMods, "d64-scoremod"), \
    AK_HOPPER_PREFILL(T, Head64Options, "d64-options"), \
    AK_HOPPER_PREFILL(T, Serving<Head64Options>, "d64-options-serving"), \
    AK_HOPPER_PREFILL(T, Head96, "d96"), \
    AK_HOPPER_PREFILL(T, Head128, "d128"), \
    AK_HOPPER_PREFILL(T, Serving<Head128>, "d128-serving"), \
    AK_HOPPER_PREFILL(T, Head128Gather, "d128-gather"), \
    AK_HOPPER_PREFILL(T, Head128With<kSoftcap>, "d128-softcap"), \
    AK_HOPPER_PREFILL(T, Head128With<kAlibi>, "d128-alibi"), \
    AK_HOPPER_PREFILL(T, Head128ScoreMods, "d128-scoremod"), \
    AK_HOPPER_PREFILL(T, Head128SmallBlocks, "d128-small-blocks"), \
    AK_HOPPER_PREFILL(T, Head128Options, "d128-options"), \
    AK_HOPPER_PREFILL(T, Serving<Head128Options>, "d128-options-serving"), \
    AK_HOPPER_PREFILL(T, Serving<Head160>, "d160"), \
    AK_HOPPER_PREFILL(T, Serving<Head192>, "d192"), \
    AK_HOPPER_PREFILL(T, Serving<Head192Options>, "d192-options"), \
    AK_HOPPER_PREFILL(T, Serving<Head256>, "d256"), \
    AK_HOPPER_PREFILL(T, Head256ScoreMods, "d256-scoremod"), \
    AK_HOPPER_PREFILL(T, Head256Options, "d256-options"), \
    AK_HOPPER_PREFILL(T, Serving<Head256Options>, "d256-options-serving")
// clang-format on

} // namespace ak::sm90
