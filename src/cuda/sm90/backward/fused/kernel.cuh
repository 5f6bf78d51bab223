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
    check_constant_smem();
    auto &smem = Config::smem();
    const ak_attention &p = params.problem.forward;
    int warp = shfl(warp_id(), 0); // tells the compiler that all lanes agree
    WorkTile work;
    if (!params.locate(blockIdx.x, work)) return;

    const ak_sequence &sequence = work.sequence;
    int first_tile = params.query_tiles.first(sequence.index, sequence.q.start) * p.q_heads;
    if (warp == 0) {
        if (lane_id() == 0) {
            int outer = p.queries.cu_seqlens.data ? 0 : sequence.index;
            smem.work = work;
            smem.origin = QueryOrigin{sequence.q.start, sequence.q.length, outer, first_tile};
        }
        sync_warp();
        StepFinder<Config>{params}.start();
    } else if (warp == 1 && elect_one()) {
        smem.kv_full.init(1);
        unrolled_for (Mbarrier &full : smem.full) full.init(kBackwardWarps);
        fence_mbarrier_init(); // for TMA
        load_keys<Config>(params, work);
        prefetch_tma_descriptor(params.q);
        prefetch_tma_descriptor(params.dout);
    }
    __syncthreads();
    using ByKeys = std::conditional_t<Config::kIsWide, WideKeyHalf<Config>, KeyHalf<Config>>;
    using MainLoop = std::conditional_t<Config::kSlices == 1, ByKeys, ChannelHalf<Config>>;
    MainLoop(params, warp).run();
}

} // namespace ak::sm90::fused
