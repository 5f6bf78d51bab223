// Hopper's fused backward kernel, which makes dQ, dK and dV with five GEMMs. docs/kernels/backward.md has the design.
//
// A CTA of two warpgroups keeps some keys of one KV head. Each step takes 64 or 128 queries of its group:
//
//   S^T = K Q^T      dP^T = V dO^T      P^T = exp(S^T - lse)      dS^T = P^T * (dP^T - delta)
//   dV += P^T dO     dK += dS^T Q       dQ += dS K, by atomics into the workspace
#pragma once

#include "cuda/sm90/backward/fused/channel_half.cuh"
#include "cuda/sm90/backward/fused/key_half.cuh"
#include "cuda/sm90/backward/fused/wide_key_half.cuh"

namespace ak::sm90::fused {

template <typename Config> __global__ void __launch_bounds__(kThreads, 1) backward_kernel(GRID_CONSTANT Params params) {
    // Under a causal mask the first keys have the most work, and the scheduler begins with the last.
    WorkTile work;
    if (!params.scheduler.locate(params.scheduled, gridDim.x - 1 - blockIdx.x, work)) return;

    auto &smem = Config::smem();
    const ak_attention &p = params.problem.forward;
    ak_sequence sequence = ak_sequence_at(&p, work.sequence.index);
    int first_tile = params.query_tiles.first(sequence.index, sequence.q.start) * p.q_heads;
    work.sequence = sequence;
    work.kv_head = params.kv_head(work.head);
    if (threadIdx.x == 0) {
        smem.work = work;
        smem.origin = {sequence.q.start, sequence.q.length, p.queries.cu_seqlens.data ? 0 : sequence.index, first_tile};
        smem.kv_full.init(1);
        unrolled_for (Mbarrier &full : smem.full) full.init(kBackwardWarps);
        fence_mbarrier_init(); // for TMA
        load_keys<Config>(params, work);
    }
    __syncthreads();
    using ByKeys = std::conditional_t<Config::kIsWide, WideKeyHalf<Config>, KeyHalf<Config>>;
    using MainLoop = std::conditional_t<Config::kSlices == 1, ByKeys, ChannelHalf<Config>>;
    MainLoop(params, shfl(warp_id(), 0)).run();
}

} // namespace ak::sm90::fused
