// The fused backward kernel's host code, as the registry sees it.
#pragma once

#include "cuda/sm90/backward/fused/kernel.cuh"

namespace ak::sm90::fused {

struct HeadSizes {
    int head, value;

    bool hold(const ak_attention &p) const { return p.head_size <= head && p.value_size <= value; }
};

struct FusedBackward final : BackwardKernel {
    void (*function)(Params) = nullptr;
    HeadSizes sizes = {};
    HeadSizes narrower = {}; // of the instance before it, whose sums take less memory
    int cta_keys = 0;

    const char *why_not(const ak_device &device, const ak_backward &problem) const;
    int64_t own_workspace(const ak_device &device, const ak_attention &p) const override;
    ak_status launch_gradients(const ak_call &call, BackwardParams &common) const override;

  private:
    bool takes_heads(const ak_attention &p) const { return sizes.hold(p) && !narrower.hold(p); }
    int64_t whole_group_ctas(const ak_attention &p) const;
    int group_parts(const ak_device &device, const ak_attention &p) const;
    bool pays_for_sums(const ak_device &device, const ak_attention &p) const;
};

template <typename T, int kHeadSize, int kValueSize> FusedBackward instance(const char *name, HeadSizes narrower) {
    using Tiles = Config<T, kHeadSize, kValueSize>;
    FusedBackward kernel;
    kernel.name = name;
    kernel.features = kWgmma | kTma;
    kernel.smem_bytes = sizeof(typename Tiles::Smem);
    kernel.function = backward_kernel<Tiles>;
    kernel.dbias = dbias_kernel<T>();
    kernel.type = kType<T>;
    kernel.sizes = {kHeadSize, kValueSize};
    kernel.narrower = narrower;
    kernel.cta_keys = Tiles::kCtaKeys;
    return kernel;
}

// clang-format off
#define AK_FUSED_BACKWARDS(T) \
    fused::instance<T, 64, 64>("cuda-hopper-backward-" #T "-d64-fused", {}), \
    fused::instance<T, 128, 128>("cuda-hopper-backward-" #T "-d128-fused", {64, 64}), \
    fused::instance<T, 192, 128>("cuda-hopper-backward-" #T "-d192-fused", {128, 128}), \
    fused::instance<T, 256, 256>("cuda-hopper-backward-" #T "-d256-fused", {192, 128})
// clang-format on

// In store_sums.cu. Each scales a gradient's sums, and stores them in its type.
ak_status launch_store_dq(const ak_call &call, const Params &params);
ak_status launch_store_dk_dv(const ak_call &call, const Params &params);

} // namespace ak::sm90::fused
