// Times calls on a CUDA GPU, and measures its peak FLOP/s and read bandwidth.
#include "machine.h"

#include "cuda/sm90/tile.cuh"
#include "cuda_check.cuh"

#include <chrono>

namespace {

constexpr size_t kReadBytes = size_t{2} << 30;
constexpr size_t kEvictBytes = 256 << 20; // several times any L2
constexpr int kThreads = 256;             // in a CTA
constexpr int kCtasPerSm = 8;
constexpr int kLoadsPerThread = 8;
constexpr int kChains = 8; // independent accumulators, which hide an instruction's latency
constexpr int kFmaRounds = 1 << 14;
constexpr int kMmaRounds = kFmaRounds / 8;
constexpr int kMmaSize = 16; // each chain's MMA is m16n16k16 for a warp
constexpr int kPeakRuns = 10;

int sm_count;
cudaStream_t stream;
cudaEvent_t started, finished;
uint4 *scratch; // kReadBytes

template <typename Enqueue> double time_on_stream(Enqueue enqueue) {
    check(cudaEventRecord(started, stream));
    enqueue();
    check(cudaGetLastError());
    check(cudaEventRecord(finished, stream));
    check(cudaEventSynchronize(finished));
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, started, finished));
    return milliseconds * 1e-3;
}

template <typename Enqueue> double best_time(Enqueue enqueue) {
    double best = INFINITY;
    for (int run = 0; run < kPeakRuns; run++) best = fmin(best, time_on_stream(enqueue));
    return best;
}

// Every kernel here ends in a store that never happens, so that its work is not optimised away.
__global__ void read_all(uint4 *memory) {
    uint32_t folded = 0;
    unrolled_for (int i = 0; i < kLoadsPerThread; i++) {
        // A streaming load would replace only its own lines, and leave a call's tensors in L2.
        uint4 x = memory[(blockIdx.x * size_t{kLoadsPerThread} + i) * kThreads + threadIdx.x];
        folded |= x.x ^ x.y ^ x.z ^ x.w;
    }
    if (folded == 1) memory->x = folded;
}

void enqueue_read(size_t bytes) {
    size_t ctas = bytes / (kLoadsPerThread * kThreads * sizeof(uint4));
    read_all<<<ctas, kThreads, 0, stream>>>(scratch);
}

__global__ void multiply_f32(uint4 *memory) {
    float sums[kChains];
    unrolled_for (int i = 0; i < kChains; i++) sums[i] = threadIdx.x + i;
#pragma unroll 32
    for (int round = 0; round < kFmaRounds; round++) {
        unrolled_for (float &sum : sums) sum = fmaf(sum, 0.5f, 1);
    }
    float total = 0;
    unrolled_for (float sum : sums) total += sum;
    if (total < 0) memory->x = 1;
}

// Two f16 values of either sign near 1. Power, and so the clock, depends on the operands' bits.
__device__ uint32_t random_pair(uint32_t n) {
    constexpr uint32_t kSignsAndLowBits = 0x87ff87ff;
    constexpr uint32_t kHalves = 0x38003800; // 0.5 and 0.5
    uint32_t hash = ((n * 2654435761u) ^ (n >> 3)) * 2246822519u;
    return (hash & kSignsAndLowBits) | kHalves;
}

// With the best instruction that this build has for the GPU: wgmma on Hopper, and otherwise mma.
__global__ void multiply_tiles(uint4 *memory) {
    ak::AccFragment sums[kChains] = {};
    ak::OperandFragment operands[kChains + 1];
    unrolled_for (int i = 0; i < 4 * (kChains + 1); i++) {
        operands[i / 4].pairs[i % 4] = random_pair(threadIdx.x * 64 + i);
    }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using namespace ak::sm90;
    __shared__ SwizzledTile<kMmaSize * kChains, kSwizzleColumns> right;
    for (int i = threadIdx.x; i < sizeof right / 4; i += kThreads) {
        reinterpret_cast<uint32_t *>(&right)[i] = random_pair(i);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    for (int round = 0; round < kMmaRounds; round += kChains) {
        wgmma_fence();
        unrolled_for (int i = 0; i < kChains; i++) {
            Wgmma<ak::f16, kChains>::issue<false>(sums, operands[i], right.descriptor(0, i % 4 * 16), 1);
        }
        wgmma_commit();
        wgmma_wait<0>(sums);
    }
#else
    for (int round = 0; round < kMmaRounds; round++) {
        unrolled_for (int i = 0; i < kChains; i++) ak::Mma<ak::f16>::mma(sums[i], operands[kChains], operands[i]);
    }
#endif
    float total = 0;
    unrolled_for (const ak::AccFragment &sum : sums) {
        unrolled_for (float x : sum.values) total += x;
    }
    if (total == 0.1f) memory->x = 1;
}

double peak_flops(const ak_context *context, ak_type compute_type) {
    int ctas = kCtasPerSm * sm_count;
    double chains = double{kChains} * ctas * kThreads;
    if (compute_type == AK_F32) {
        double fmas = chains * kFmaRounds;
        return 2 * fmas / best_time([&] { multiply_f32<<<ctas, kThreads, 0, stream>>>(scratch); });
    }
    constexpr int kFmasPerLane = kMmaSize * kMmaSize * kMmaSize / ak::kWarpSize;
    double fmas = chains * kMmaRounds * kFmasPerLane;
    return 2 * fmas / best_time([&] { multiply_tiles<<<ctas, kThreads, 0, stream>>>(scratch); });
}

double peak_read_bytes(const ak_context *) {
    return kReadBytes / best_time([] { enqueue_read(kReadBytes); });
}

// The best of a few bursts, which are too short to fill the stream's queue.
double time_enqueueing(const ak_context *context, const timed_call *call) {
    constexpr int kBursts = 4;
    constexpr int kCalls = 8;
    std::chrono::duration<double> best{INFINITY};
    for (int burst = 0; burst < kBursts; burst++) {
        auto start = std::chrono::steady_clock::now();
        for (int n = 0; n < kCalls; n++) call->run(context, call->args, stream);
        best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
        check(cudaStreamSynchronize(stream));
    }
    return best.count() / kCalls;
}

// Replays the call from a graph, with L2 evicted before each time.
void time_calls(const ak_context *context, const timed_call *call, timings *times) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    call->run(context, call->args, stream);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    while (wants_another_run(times)) {
        enqueue_read(kEvictBytes);
        record_run(times, time_on_stream([&] { check(cudaGraphLaunch(replay, stream)); }));
    }
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
}

} // namespace

machine cuda_machine(int device) {
    check(cudaSetDevice(device));
    check(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
    check(cudaStreamCreate(&stream));
    check(cudaEventCreate(&started));
    check(cudaEventCreate(&finished));
    check(cudaMalloc(&scratch, kReadBytes));
    check(cudaMemset(scratch, 0x3c, kReadBytes));
    machine gpu{};
    gpu.time = time_calls;
    gpu.time_enqueueing = time_enqueueing;
    gpu.peak_flops = peak_flops;
    gpu.peak_read_bytes = peak_read_bytes;
    return gpu;
}
