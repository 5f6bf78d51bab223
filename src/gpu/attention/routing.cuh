// The two kinds of forward attention kernel, and how a call is shared between them. Sequences of a few queries go to a
// decode kernel and the others to a prefill kernel. So a server's mixed batch launches one of each, unless the prefill
// kernel can take it all.
//
// A kernel derives from one of these structs and implements its virtual functions. The others are what the registry
// calls: they add the steps that all kernels of the kind need.
#pragma once

#include "gpu/attention/params.cuh"
#include "gpu/common/registry.cuh"

namespace ak {

constexpr int kMaxDecodeTokens = 16;

// Of the prefill kernel for short sequences.
constexpr int kMaxShortKeys = 64;
constexpr int kShortTileRows = 256;

// Whether the shapes suit that kernel, which has a CTA for each such tile of a sequence and KV head.
inline bool fills_gpu_with_short_sequences(const ak_device &device, const ak_attention &p) {
    int64_t row_tiles = ak_ceil_div(int64_t{p.queries.max_length} * p.group, kShortTileRows);
    return p.keys.max_length <= kMaxShortKeys && 1.0 * p.batch * p.kv_heads * row_tiles >= 2 * device.processors;
}

// `tokens` is 1 to kMaxDecodeTokens. The kernel takes the sequences with no more queries, and passes over the others.
// One that reads key lists takes all sequences of a call that has them, and `tokens` is then the longest's.
struct DecodeKernel : HostKernel<ak_attention> {
    bool reads_key_lists = false;

    virtual const char *why_not_decode(const ak_device &device, const ak_attention &p, int tokens) const = 0;
    virtual int64_t decode_workspace(const ak_device &device, const ak_attention &p, int tokens) const = 0;
    // The tile flags are filled, params.decode_tokens is `tokens`, and params.scheduler is unset.
    virtual ak_status launch_decode(const ak_call &call, const AttentionParams &params) const = 0;

    const char *why_not(const ak_device &device, const ak_attention &p) const;
    int64_t workspace_bytes(const ak_device &device, const ak_attention &p) const;
    ak_status launch(const ak_call &call, const ak_attention &p) const;
};

// The kernel is given the problem after its inputs' conversion (prefill/conversion.cuh).
struct PrefillKernel : HostKernel<ak_attention> {
    int32_t type = AK_NONE; // of its GEMMs' operands
    int tile_rows = 0;
    double split_slowdown = 1.04; // of each key under a plan, on this kernel or on the one that then takes the call
    bool needs_direct_rows = false;
    bool multiplies_fp8 = false; // it takes Q, K and V in fp8 instead
    bool has_converting_loader = false;
    bool reads_key_lists = false;
    bool holds_all_keys = false; // of a short sequence, and so needs no tile map
    bool can_decode = false;     // with a plan, it serves a mixed batch's short sequences as fast as a decode kernel

    virtual const char *why_not_prefill(const ak_device &device, const ak_attention &p) const = 0;
    // Whether its loader gives the same bits from this K and V as it would from converted copies.
    virtual bool converts_in_loader(const ak_attention &) const { return false; }
    // Whether it should take a call with wide heads whole, however few queries it has, and read K and V as they are.
    virtual bool beats_decode(const ak_device &, const ak_attention &) const { return false; }
    // For a call without a plan.
    virtual int64_t prefill_workspace(const ak_device &, const ak_attention &) const { return 0; }
    // As ak_operator's workspace_bound.
    virtual int64_t prefill_workspace_bound(const ak_device &, const ak_attention &) const { return 0; }
    // The tile flags are filled, and params.scheduler is set. With a plan, it follows the planning kernel at once.
    virtual ak_status launch_prefill(const ak_call &call, const AttentionParams &params) const = 0;

    bool gains_by_splits(const ak_device &device, const ak_attention &p) const {
        return SplitPlan::pays(device, p, tile_rows, split_slowdown);
    }

    const char *why_not(const ak_device &device, const ak_attention &p) const;
    int64_t workspace_bytes(const ak_device &device, const ak_attention &p) const;
    ak_status launch(const ak_call &call, const ak_attention &p) const;
};

// The two parts of the attention operator's list.
ak_kernel_list decode_kernels();
ak_kernel_list prefill_kernels();

// Enough for any decode kernel, with `tokens` or fewer. It follows the rules of ak_operator's workspace_bound.
int64_t decode_workspace_bound(const ak_device &device, const ak_attention &p, int tokens);
int64_t attention_workspace_bound(const ak_device &device, const ak_attention &p);

} // namespace ak
