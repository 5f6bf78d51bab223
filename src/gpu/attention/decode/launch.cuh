// An instance of the split-KV kernel as the registry sees it.
#pragma once

#include "gpu/attention/decode/heuristics.cuh"
#include "gpu/attention/decode/params.cuh"
#include "gpu/attention/routing.cuh"

namespace ak::decode {

struct Instance final : DecodeKernel {
    Variant variant;
    void (*function)(Params);

    Instance(const char *name, const Variant &variant, void (*function)(Params));

    const char *why_not_decode(const ak_device &device, const ak_attention &p, int tokens) const override;
    int64_t decode_workspace(const ak_device &device, const ak_attention &p, int tokens) const override;
    ak_status launch_decode(const ak_call &call, const AttentionParams &attention) const override;
};

} // namespace ak::decode
