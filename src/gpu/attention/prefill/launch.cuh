// The generic prefill kernel's configurations, and its host code.
#pragma once

#include "gpu/attention/prefill/kernel.cuh"
#include "gpu/attention/routing.cuh"

namespace ak {

constexpr int kNarrowestPrefill = 64;

struct GenericPrefill final : PrefillKernel {
    void (*function)(PrefillParams) = nullptr;
    bool all_options = false;
    int width = 0;
    int threads = 0;

    const char *why_not_prefill(const ak_device &device, const ak_attention &p) const override;
    ak_status launch_prefill(const ak_call &call, const AttentionParams &params) const override;
};

template <typename Config> GenericPrefill generic_prefill(const char *name) {
    GenericPrefill kernel;
    if constexpr (Config::kFits) {
        kernel.name = name;
        kernel.type = kType<typename Config::T>;
        kernel.features = mma_features(kernel.type);
        kernel.smem_bytes = sizeof(typename Config::Smem);
        kernel.function = prefill_kernel<Config>;
        kernel.all_options = Config::kAllOptions;
        kernel.width = Config::kWidth;
        kernel.tile_rows = Config::kTileM;
        kernel.threads = Config::kThreads;
    }
    return kernel;
}

// A warp takes two fragments of rows where it has the registers. With all options it never has, and takes one.
constexpr int plain_row_fragments(int width) {
    if (width == 64) return kRowFragmentsAt64;
    return width == 128 ? kRowFragmentsAt128 : 1;
}

template <typename T, int kWidth> using PlainPrefill = PrefillConfig<T, kWidth, plain_row_fragments(kWidth), false>;
template <typename T, int kWidth> using OptionsPrefill = PrefillConfig<T, kWidth, 1, true>;

#define AK_PLAIN_PREFILL(T, width) generic_prefill<PlainPrefill<T, width>>(AK_VENDOR "-generic-" #T "-d" #width)
#define AK_OPTIONS_PREFILL(T, width)                                                                                   \
    generic_prefill<OptionsPrefill<T, width>>(AK_VENDOR "-generic-" #T "-d" #width "-options")

// The widest first: a head that is too wide for all that a device can run then goes to the widest with the options.
#define AK_16_BIT_PREFILLS(T)                                                                                          \
    AK_PLAIN_PREFILL(T, 256), AK_OPTIONS_PREFILL(T, 256), AK_PLAIN_PREFILL(T, 128), AK_OPTIONS_PREFILL(T, 128),        \
        AK_PLAIN_PREFILL(T, 64), AK_OPTIONS_PREFILL(T, 64)

} // namespace ak
