// The delta step, which takes each sequence through one token, or a few speculative ones. With a state S [Dv][Dk]:
//
//   S = S exp(g)      u = beta (v - S k)      S = S + u k^T      out = S q
//
// It is bound by reading and writing S, which stays in registers through all the tokens. A lane holds patches of 4 x 4
// values, so it moves 16 bytes at a time whichever axis is dense. Sixteen lanes lie side by side along Dk. The grid is
// [sequence][head] by [tile of value channels].
#include AK_VENDOR_HEADER

#include "gpu/common/float_bits.cuh"
#include "gpu/common/module.cuh"
#include "gpu/common/registry.cuh"
#include "gpu/common/rows.cuh"
#include "gpu/delta/gates.cuh"

namespace ak {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeyLanes = 16;
constexpr int kTileChannels = kThreads / kKeyLanes * 4;

// Whether the pools' rows can be accessed 4 values at a time.
enum class Alignment { kAligned, kAny };

struct StepParams {
    ak_delta problem;
    ak_divisor heads;
};

// Each is loaded by a warp of its own, so that their latencies overlap.
enum TokenPart { kQuery, kKey, kDecay, kValue, kTokenParts };

// A token's inputs in smem, with zeros past the last channel.
template <int kKeySize> struct StepToken {
    Float4 q[kKeySize / 4]; // with its norm and the scale
    Float4 k[kKeySize / 4];
    Float4 decay[kKeySize / 4];
    Float4 v[kTileChannels / 4];
    float beta;

    DEVICE void load(const ak_delta &p, int part, ak_row_index at) {
        if (part == kValue) {
            load_value(p, at);
        } else if (part == kDecay) {
            load_decay(p, at);
        } else {
            at.head = ak_key_head_of(&p, at.head);
            load_normalised(part == kQuery ? q : k, p, part == kQuery ? p.q : p.k, at, part == kQuery ? p.scale : 1);
        }
    }

  private:
    static DEVICE void load_normalised(Float4 *to, const ak_delta &p, const ak_rows &rows, ak_row_index at,
                                       float scale) {
        float squares = 0;
        rolled_for (int n = lane_id(); n < kKeySize / 4; n += kWarpSize) {
            to[n] = read_float4(rows.type, ak_row_at(&rows, at), 4 * n, p.key_size);
            unrolled_for (float x : to[n].values) squares = fmaf(x, x, squares);
        }
        float factor = scale * norm_factor(p, warp_sum(squares));
        rolled_for (int n = lane_id(); n < kKeySize / 4; n += kWarpSize) {
            unrolled_for (float &x : to[n].values) x *= factor;
        }
    }

    DEVICE void load_decay(const ak_delta &p, ak_row_index at) {
        const char *row = ak_row_at(&p.g, at);
        rolled_for (int n = lane_id(); n < kKeySize / 4; n += kWarpSize) {
            if (p.has_channel_gate) {
                Float4 g = read_float4(p.g.type, row, 4 * n, p.key_size);
                unrolled_for (int i = 0; i < 4; i++)
                    decay[n].values[i] = expf(Gate(p, at.head, 4 * n + i).log_decay(p, g.values[i]));
            } else {
                float g = float_of(p.g.type, load_float_bits(p.g.type, row));
                float head_decay = expf(Gate(p, at.head, 0).log_decay(p, g));
                unrolled_for (float &x : decay[n].values) x = head_decay;
            }
        }
    }

    DEVICE void load_value(const ak_delta &p, ak_row_index at) {
        if (lane_id() >= kTileChannels / 4) return;
        uint32_t beta_bits = load_float_bits(p.beta.type, ak_row_at(&p.beta, at));
        int channel = blockIdx.y * kTileChannels + 4 * lane_id();
        v[lane_id()] = read_float4(p.v.type, ak_row_at(&p.v, at), channel, p.value_size);
        if (lane_id() == 0) beta = beta_of(p, float_of(p.beta.type, beta_bits));
    }
};

// A lane's values of S.
template <int kKeySize, Alignment kAlignment> struct StatePatches {
    static constexpr int kPatches = kKeySize / (4 * kKeyLanes);
    static constexpr bool kAligned = kAlignment == Alignment::kAligned;

    Float4 patches[kPatches][4]; // [patch][value channel][key channel]

    static DEVICE int first_value_channel() { return blockIdx.y * kTileChannels + threadIdx.x / kKeyLanes * 4; }
    // A patch's key channels, as the index of a Float4.
    static DEVICE int key_vector(int patch) { return patch * kKeyLanes + threadIdx.x % kKeyLanes; }

    // The type is tested once, so that the loads are all in flight before a conversion waits for the first.
    DEVICE void start_load(const ak_delta &p, char *state) {
        auto load_as = [&](int32_t type) {
            for_each_row(p, p.initial, state, [&](Float4 &values, const char *row, int column, int size) {
                values = read_float4(type, row, column, size, kAligned);
            });
        };
        if (p.initial.type == AK_F32)
            load_as(AK_F32);
        else
            load_as(p.initial.type == AK_F16 ? AK_F16 : AK_BF16);
    }

    DEVICE void finish_load(const ak_delta &p) { transpose_for(p.initial); }

    DEVICE void store(const ak_delta &p, char *state) {
        transpose_for(p.final);
        for_each_row(p, p.final, state, [&](Float4 &values, char *row, int column, int size) {
            write_float4(p.final.type, row, column, size, values, kAligned);
        });
        transpose_for(p.final);
    }

    // Takes the state through a token, and returns out.
    DEVICE Float4 update(const StepToken<kKeySize> &token) {
        unrolled_for (int n = 0; n < kPatches; n++) {
            Float4 decay = token.decay[key_vector(n)];
            unrolled_for (Float4 &row : patches[n]) {
                unrolled_for (int c = 0; c < 4; c++) row.values[c] *= decay.values[c];
            }
        }
        Float4 u = multiply(token.k);
        Float4 v = token.v[threadIdx.x / kKeyLanes];
        unrolled_for (int i = 0; i < 4; i++) u.values[i] = token.beta * (v.values[i] - u.values[i]);
        unrolled_for (int n = 0; n < kPatches; n++) {
            Float4 k = token.k[key_vector(n)];
            unrolled_for (int i = 0; i < 4; i++) {
                unrolled_for (int c = 0; c < 4; c++) patches[n][i].values[c] += u.values[i] * k.values[c];
            }
        }
        return multiply(token.q);
    }

  private:
    // S x, for the lane's value channels.
    DEVICE Float4 multiply(const Float4 *x) const {
        Float4 dots = {};
        unrolled_for (int n = 0; n < kPatches; n++) {
            Float4 four = x[key_vector(n)];
            unrolled_for (int i = 0; i < 4; i++) {
                unrolled_for (int c = 0; c < 4; c++) dots.values[i] += patches[n][i].values[c] * four.values[c];
            }
        }
        unrolled_for (int distance = 1; distance < kKeyLanes; distance *= 2) {
            unrolled_for (float &dot : dots.values) dot += shfl_xor(dot, distance);
        }
        return dots;
    }

    DEVICE void transpose_for(const ak_state_pool &pool) {
        if (!pool.is_transposed) return;
        unrolled_for (auto &patch : patches) {
            unrolled_for (int i = 0; i < 4; i++) {
                unrolled_for (int c = 0; c < i; c++) {
                    float below = patch[i].values[c];
                    patch[i].values[c] = patch[c].values[i];
                    patch[c].values[i] = below;
                }
            }
        }
    }

    // Calls visit(values, row, column, size) for each row of each patch, in the pool's layout. A row that does not
    // exist has size 0, so it reads as zeros and is not written.
    template <typename Visit>
    DEVICE void for_each_row(const ak_delta &p, const ak_state_pool &pool, char *state, Visit visit) {
        int rows = pool.is_transposed ? p.key_size : p.value_size;
        int size = pool.is_transposed ? p.value_size : p.key_size;
        unrolled_for (int n = 0; n < kPatches; n++) {
            int first_row = pool.is_transposed ? 4 * key_vector(n) : first_value_channel();
            int column = pool.is_transposed ? first_value_channel() : 4 * key_vector(n);
            unrolled_for (int i = 0; i < 4; i++)
                visit(patches[n][i], state + (first_row + i) * pool.row_stride, column,
                      first_row + i < rows ? size : 0);
        }
    }
};

// These keep 7 or 3 CTAs, and their loads, in an SM's 65,536 registers.
template <int kKeySize> constexpr int kMaxRegisters = kKeySize <= 128 ? 72 : 168;

template <int kKeySize, Alignment kAlignment>
__global__ void MAX_REGISTERS(kMaxRegisters<kKeySize>, kThreads) delta_step(GRID_CONSTANT StepParams params) {
    using State = StatePatches<kKeySize, kAlignment>;
    const ak_delta &p = params.problem;
    auto *tokens = reinterpret_cast<StepToken<kKeySize> *>(dynamic_smem());
    int b = ak_divide(blockIdx.x, params.heads);
    int head = ak_remainder(blockIdx.x, params.heads);
    auto write_out = [&](int token, const Float4 &out, float factor) {
        int size = threadIdx.x % kKeyLanes == 0 ? p.value_size : 0;
        write_scaled_float4(p.out.type, ak_row(&p.out, b, token, head), State::first_value_channel(), size, out,
                            factor);
    };

    char *initial = ak_state_at(&p.initial, 0, b, head);
    if (!initial) {
        rolled_for (int t = 0; t < p.varlen.tokens; t++) write_out(t, {}, 0);
        return;
    }
    State S;
    S.start_load(p, initial);
    rolled_for (int n = warp_id(); n < p.varlen.tokens * kTokenParts; n += kWarps)
        tokens[n / kTokenParts].load(p, n % kTokenParts, {b, n / kTokenParts, head});
    __syncthreads();
    S.finish_load(p);

    rolled_for (int t = 0; t < p.varlen.tokens; t++) {
        Float4 out = S.update(tokens[t]);
        if (char *after = ak_delta_state_after(&p, b, t, head)) S.store(p, after);
        write_out(t, out, 1);
    }
}

bool has_aligned_rows(const ak_delta &p, const ak_state_pool &pool) {
    return is_aligned(ak_pool_rows(&pool), pool.is_transposed ? p.value_size : p.key_size);
}

struct DeltaStepKernel : HostKernel<ak_delta> {
    void (*function)(StepParams) = nullptr;
    int max_key_size = 0;
    int token_bytes = 0; // of smem
    Alignment alignment = Alignment::kAny;

    const char *why_not(const ak_device &, const ak_delta &p) const {
        if (p.key_size > max_key_size) return "the key size is larger than it was compiled for";
        if (alignment == Alignment::kAligned && !(has_aligned_rows(p, p.initial) && has_aligned_rows(p, p.final)))
            return "the rows of the states are not aligned to 16 bytes, or their size is no multiple of 8";
        return nullptr;
    }

    ak_status launch(const ak_call &call, const ak_delta &p) const {
        LaunchConfig config = {};
        config.ctas = int64_t{p.batch} * p.value_heads;
        config.ctas_y = static_cast<int>(ak_ceil_div(p.value_size, kTileChannels));
        config.threads = kThreads;
        config.smem_bytes = p.varlen.tokens * token_bytes;
        AK_TRY(check_cta_count(config.ctas, call.error));
        return ak::launch(call, function, config, StepParams{p, ak_divisor_of(p.value_heads)});
    }
};

template <int kKeySize, Alignment kAlignment> DeltaStepKernel step_kernel(const char *name) {
    DeltaStepKernel kernel;
    kernel.name = name;
    kernel.token_bytes = sizeof(StepToken<kKeySize>);
    kernel.smem_bytes = AK_MAX_STEP_TOKENS * kernel.token_bytes;
    kernel.function = delta_step<kKeySize, kAlignment>;
    kernel.max_key_size = kKeySize;
    kernel.alignment = kAlignment;
    return kernel;
}

} // namespace

const ak_operator *delta_step_operator() {
    static const KernelFamily family{
        step_kernel<128, Alignment::kAligned>(AK_VENDOR "-delta-step-k128"),
        step_kernel<256, Alignment::kAligned>(AK_VENDOR "-delta-step-k256"),
        step_kernel<256, Alignment::kAny>(AK_VENDOR "-delta-step-k256-unaligned"),
    };
    static const ak_kernel_family *const families[] = {&family, nullptr};
    static const ak_operator op = {families, nullptr};
    return &op;
}

} // namespace ak
