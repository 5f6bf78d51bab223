// The SSD step, which takes each sequence through one token, or a few speculative ones. With a state S [P][N]:
//
//   S = exp(dt A) S + dt x B^T      out = (S C + D x) silu(z)
//
// It is bound by reading and writing S. A warp holds a few of its rows in registers through all the tokens, with the
// lanes side by side along N. The grid is [sequence][head] by [tile of rows].
#include AK_VENDOR_HEADER
#include AK_VENDOR_KERNELS

#include "core/recurrent/ssd.h"
#include "gpu/common/module.cuh"
#include "gpu/common/registry.cuh"
#include "gpu/common/rows.cuh"
#include "gpu/ssd/decay.cuh"

namespace ak {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kVectorsPerLane = 8;             // Float4s of the state, whose loads are all in flight at once
constexpr int kColumnsPerLoad = 4 * kWarpSize; // by a whole warp

// Whether the rows of the state, B and C can be read 4 values at a time.
enum class Alignment { kAligned, kAny };

struct StepParams {
    ak_ssd problem;
    ak_divisor heads, group;
};

constexpr int rows_per_warp(int max_state_size) { return kVectorsPerLane * kColumnsPerLoad / max_state_size; }

// Left alone, the compiler takes more. These keep 4 or 5 CTAs, and their loads, in an SM's 65,536 registers.
constexpr int max_registers(Alignment alignment) { return alignment == Alignment::kAligned ? 128 : 96; }

template <int kMaxStateSize, Alignment kAlignment>
__global__ void MAX_REGISTERS(max_registers(kAlignment), kThreads) ssd_step(GRID_CONSTANT StepParams params) {
    constexpr bool kAligned = kAlignment == Alignment::kAligned;
    constexpr int kVectorsPerRow = kMaxStateSize / kColumnsPerLoad;
    constexpr int kRows = kVectorsPerLane / kVectorsPerRow;
    static_assert(kMaxStateSize % kColumnsPerLoad == 0 && kVectorsPerLane % kVectorsPerRow == 0,
                  "a warp holds whole rows");

    const ak_ssd &p = params.problem;
    int b = ak_divide(blockIdx.x, params.heads);
    int head = ak_remainder(blockIdx.x, params.heads);
    int group = ak_divide(head, params.group);
    int first_row = (blockIdx.y * kWarps + warp_id()) * kRows;
    // Lane r reads x, z and D for the warp's row r, and writes its output.
    int channel = first_row + lane_id();
    bool has_channel = lane_id() < kRows && channel < p.head_size;

    // Where the lane's vector n lies. A row that does not exist has size 0, so it reads as zeros and is not written.
    auto column = [](int n) { return 4 * (n % kVectorsPerRow * kWarpSize + lane_id()); };
    auto row_offset = [&](const ak_state_pool &pool, int n) {
        return (first_row + n / kVectorsPerRow) * pool.row_stride;
    };
    auto row_size = [&](const char *state, int n) {
        return state && first_row + n / kVectorsPerRow < p.head_size ? p.state_size : 0;
    };

    const char *initial = ak_state_at(&p.initial, 0, b, head);
    Float4 S[kVectorsPerLane];
    unrolled_for (int n = 0; n < kVectorsPerLane; n++)
        S[n] =
            read_float4(p.initial.type, initial + row_offset(p.initial, n), column(n), row_size(initial, n), kAligned);
    float A = ak_scalar_at(&p.A, 0, 0, head);
    float dt_bias = ak_scalar_at(&p.dt_bias, 0, 0, head);
    float D = has_channel ? ak_scalar_at(&p.D, 0, channel, head) : 0;

    rolled_for (int t = 0; t < p.varlen.tokens; t++) {
        Float4 B[kVectorsPerRow];
        Float4 C[kVectorsPerRow];
        unrolled_for (int n = 0; n < kVectorsPerRow; n++) {
            B[n] = read_float4(p.B.type, ak_row(&p.B, b, t, group), column(n), p.state_size, kAligned);
            C[n] = read_float4(p.C.type, ak_row(&p.C, b, t, group), column(n), p.state_size, kAligned);
        }
        float x = has_channel ? ak_read(p.x.type, ak_row(&p.x, b, t, head), channel) : 0;
        float y = D * x;
        float z = has_channel && p.z.data ? ak_read(p.z.type, ak_row(&p.z, b, t, head), channel) : 0;
        float dt = ak_ssd_dt(&p, ak_scalar_at(&p.dt, b, t, head) + dt_bias);
        Decay decay = Decay::of(expf(dt * A), dt * A);
        char *updated = initial ? ak_ssd_state_after(&p, b, t, head) : nullptr;

        // S = decay S + dt x B^T, and y += S C
        unrolled_for (int row = 0; row < kRows; row++) {
            float scaled_x = shfl(dt * x, row);
            float dot = 0;
            unrolled_for (int v = 0; v < kVectorsPerRow; v++) {
                int n = row * kVectorsPerRow + v;
                unrolled_for (int i = 0; i < 4; i++) {
                    S[n].values[i] = decay.apply(S[n].values[i], scaled_x * B[v].values[i]);
                    dot = fmaf(S[n].values[i], C[v].values[i], dot);
                }
                write_float4(p.final.type, updated + row_offset(p.final, n), column(n), row_size(updated, n), S[n],
                             kAligned);
            }
            dot = warp_sum(dot);
            y += lane_id() == row ? dot : 0;
        }

        // out = y silu(z), or 0 for a sequence without a slot
        if (has_channel) {
            float out = 0;
            if (initial) out = p.z.data ? silu_gate(y, z) : y;
            write_value(p.out.type, ak_row(&p.out, b, t, head), channel, out);
        }
    }
}

struct StepKernel : HostKernel<ak_ssd> {
    void (*function)(StepParams) = nullptr;
    int max_state_size = 0;
    Alignment alignment = Alignment::kAny;

    const char *why_not(const ak_device &, const ak_ssd &p) const {
        if (p.state_size > max_state_size) return "the state size is larger than it was compiled for";
        bool aligned = is_aligned(ak_pool_rows(&p.initial), p.state_size) &&
                       is_aligned(ak_pool_rows(&p.final), p.state_size) && is_aligned(p.B, p.state_size) &&
                       is_aligned(p.C, p.state_size);
        if (alignment == Alignment::kAligned && !aligned)
            return "the rows of the state, B or C are not aligned to 16 bytes, or the state size is no multiple of 8";
        return nullptr;
    }

    ak_status launch(const ak_call &call, const ak_ssd &p) const {
        LaunchConfig config = {};
        config.ctas = int64_t{p.batch} * p.heads;
        config.ctas_y = static_cast<int>(ak_ceil_div(p.head_size, kWarps * rows_per_warp(max_state_size)));
        config.threads = kThreads;
        AK_TRY(check_cta_count(config.ctas, call.error));
        return ak::launch(call, function, config, StepParams{p, ak_divisor_of(p.heads), ak_divisor_of(p.group)});
    }
};

// A warp of 64 lanes loads 256 columns at once, so it has no smaller kernel.
template <int kMaxStateSize, Alignment kAlignment> StepKernel step_kernel([[maybe_unused]] const char *name) {
    StepKernel kernel;
    if constexpr (kMaxStateSize >= kColumnsPerLoad) {
        kernel.name = name;
        kernel.function = ssd_step<kMaxStateSize, kAlignment>;
        kernel.max_state_size = kMaxStateSize;
        kernel.alignment = kAlignment;
    }
    return kernel;
}

} // namespace

const ak_operator *ssd_step_operator() {
    static const KernelFamily family{
        step_kernel<128, Alignment::kAligned>(AK_VENDOR "-step-n128"),
        step_kernel<128, Alignment::kAny>(AK_VENDOR "-step-n128-unaligned"),
        step_kernel<256, Alignment::kAligned>(AK_VENDOR "-step-n256"),
        step_kernel<256, Alignment::kAny>(AK_VENDOR "-step-n256-unaligned"),
    };
    static const ak_kernel_family *const families[] = {AK_VENDOR_SSD_STEP & family, nullptr};
    static const ak_operator op = {families};
    return &op;
}

} // namespace ak
