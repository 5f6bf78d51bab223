// What the host chooses for a decode call: the types in smem, a CTA's heads, warps and stages, and the number of CTAs.
#pragma once

#include "gpu/attention/decode/split_kv.cuh"

namespace ak::decode {

// The type of the GEMMs' operands.
int32_t choose_mma_type(const ak_device &device, const ak_attention &p);

Formats choose_formats(const ak_attention &p, const Variant &variant);

// The smem of the smallest CTA: for this call, and for any that the instance takes.
int min_smem_bytes(const ak_attention &p, const Variant &variant);
int min_smem_bytes(const Variant &variant);

// The KV tiles of the longest sequence, and of a batch of such sequences with their overhead.
int max_sequence_tiles(const ak_attention &p);
int64_t max_batch_tiles(const ak_attention &p);

// Where the splits of a sequence are combined.
enum Combining { kNoSplits, kInSplitKvKernel, kInCombineKernel };

struct Plan {
    int heads;       // the query heads of a head block, which divide the GQA group
    int head_blocks; // q_heads / heads
    WarpLayout warps;
    SmemLayout smem;
    SplitKv split_kv; // of the first launch
    Combining combining;

    int64_t grid_head_blocks() const { return int64_t{split_kv.partitions} * head_blocks; }
};

// For sequences of up to `tokens` queries. The smallest CTA must fit the device.
Plan choose_plan(const ak_device &device, const ak_attention &p, const Variant &variant, int tokens);

// No plan for `tokens` or fewer has more rows of partial results, or more entries over all its head blocks.
int64_t max_partial_rows(const ak_device &device, const ak_attention &p, int tokens);
int64_t max_combine_entries(const ak_device &device, const ak_attention &p, int tokens);

} // namespace ak::decode
