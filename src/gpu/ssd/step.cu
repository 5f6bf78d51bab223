// The SSD step, which takes each sequence through one token, or a few speculative ones. With a state S [P][N]:
//
//   S = exp(dt A) S + dt x B^T      out = (S C + D x) silu(z)
//
// It is bound by reading and writing S. A thread holds 4 rows by 8 columns of it in registers through all the tokens,
// and a few neighbouring lanes share each row. A CTA takes some rows of one group of heads. While they come to
// L2, it prepares all else that the tokens need in smem, so that the loop over them waits for nothing.
#include AK_VENDOR_HEADER
#include AK_VENDOR_KERNELS

#include "core/recurrent/ssd.h"
#include "gpu/common/float_bits.cuh"
#include "gpu/common/module.cuh"
#include "gpu/common/registry.cuh"
#include "gpu/common/rows.cuh"
#include "gpu/ssd/decay.cuh"

namespace ak {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;    // of a thread: a block of rows, which lies in one head
constexpr int kColumns = 8; // of a thread, as two Float4s

// What one token brings to a block of rows.
struct BlockInputs {
    Float4 scaled_x; // dt x
    Float4 y;        // D x at first
    Float4 gate;     // silu(z), or 1
    Decay decay;
    char *updated; // where the block goes after this token, or NULL
};

// The CTAs are [sequence][group][tile of blocks].
struct StepParams {
    ak_ssd problem;
    int32_t lane_bits;  // 2^lane_bits lanes share a row
    int32_t block_bits; // and a CTA has 2^block_bits blocks
    ak_divisor groups, group_tiles, head_blocks;
};

// Aligned rows of f32. The lanes of a row take adjacent Float4s, twice.
struct F32Rows {
    static constexpr int32_t kStateType = AK_F32;
    static constexpr bool kAligned = true;
    static constexpr int kBlocks = 1; // of a thread
    static constexpr int kMaxRegisters = 72;
    struct Bits {
        Float4 halves[2];
    };

    static DEVICE int column(int lane, int lanes, int half) { return 4 * (half * lanes + lane); }

    template <bool kWhole = kAligned>
    static DEVICE Bits load(int32_t type, const char *row, int lane, int lanes, int size) {
        return {{read_float4(type, row, column(lane, lanes, 0), size, kWhole),
                 read_float4(type, row, column(lane, lanes, 1), size, kWhole)}};
    }

    static DEVICE Float4 unpack_half(const Bits &bits, int half) { return bits.halves[half]; }

    template <bool kWhole = kAligned>
    static DEVICE void store(int32_t type, char *row, int lane, int lanes, int size, const Float4 (&x)[2]) {
        unrolled_for (int half = 0; half < 2; half++)
            write_float4(type, row, column(lane, lanes, half), size, x[half], kWhole);
    }
};

// Aligned rows of f16 or bf16. A lane's columns are adjacent, and are converted only once they are needed.
template <typename T> struct NarrowRows {
    static constexpr int32_t kStateType = kType<T>;
    static constexpr int kBlocks = 2; // so that as many bytes are in flight
    static constexpr int kMaxRegisters = 96;
    using Bits = uint4;

    static DEVICE int column(int lane, int, int half) { return kColumns * lane + 4 * half; }

    static DEVICE Bits load(int32_t, const char *row, int lane, int, int size) {
        return kColumns * lane < size ? reinterpret_cast<const uint4 *>(row)[lane] : uint4{};
    }

    static DEVICE Float4 unpack_half(const Bits &bits, int half) {
        uint32_t low = half ? bits.z : bits.x;
        uint32_t high = half ? bits.w : bits.y;
        return {{unpack(kStateType, low), unpack(kStateType, low >> 16), unpack(kStateType, high),
                 unpack(kStateType, high >> 16)}};
    }

    static DEVICE void store(int32_t, char *row, int lane, int, int size, const Float4 (&x)[2]) {
        auto pair = [&](int n) { return pack(kStateType, x[n / 2].values[n % 2 * 2], x[n / 2].values[n % 2 * 2 + 1]); };
        if (kColumns * lane < size) reinterpret_cast<uint4 *>(row)[lane] = {pair(0), pair(1), pair(2), pair(3)};
    }
};

// Rows of any types and alignment.
struct AnyRows : F32Rows {
    static constexpr int32_t kStateType = AK_NONE;
    static constexpr int kMaxRegisters = 128;

    static DEVICE Bits load(int32_t type, const char *row, int lane, int lanes, int size) {
        return F32Rows::load<false>(type, row, lane, lanes, size);
    }
    static DEVICE void store(int32_t type, char *row, int lane, int lanes, int size, const Float4 (&x)[2]) {
        F32Rows::store<false>(type, row, lane, lanes, size, x);
    }
};

// What a CTA takes, and its smem.
struct StepTile {
    const StepParams &params;
    const ak_ssd &p = params.problem;
    int lanes = 1 << params.lane_bits;
    int blocks = 1 << params.block_bits;
    int b = ak_divide(ak_divide(blockIdx.x, params.group_tiles), params.groups);
    int group = ak_remainder(ak_divide(blockIdx.x, params.group_tiles), params.groups);
    int first_block = ak_remainder(blockIdx.x, params.group_tiles) * blocks;

    BlockInputs *inputs = reinterpret_cast<BlockInputs *>(dynamic_smem());               // [token][block]
    Float4 *projections = reinterpret_cast<Float4 *>(inputs + p.varlen.tokens * blocks); // [token][B, C][2 lanes]

    struct Block {
        int head, first_channel;
        int channels; // that exist: none past the group's last head
    };

    DEVICE Block block_at(int n) const {
        int head_in_group = ak_divide(first_block + n, params.head_blocks);
        int first_channel = kRows * ak_remainder(first_block + n, params.head_blocks);
        if (head_in_group >= p.group) return {};
        return {group * p.group + head_in_group, first_channel, p.head_size - first_channel};
    }

    // Calls visit(inputs, block, r, t) for row r of each block and token, a thread for each.
    template <typename Visit> DEVICE void for_each_row(Visit visit) const {
        rolled_for (int item = threadIdx.x; item < p.varlen.tokens * blocks * kRows; item += kThreads) {
            int n = static_cast<unsigned>(item) / kRows;
            visit(inputs[n], block_at(n & (blocks - 1)), static_cast<unsigned>(item) % kRows, n >> params.block_bits);
        }
    }

    DEVICE void prepare_inputs(bool has_slot) const {
        for_each_row([&](BlockInputs &to, Block block, int r, int t) {
            int channel = block.first_channel + r;
            auto load = [&](const ak_rows &rows, int token, int index) {
                const char *at = ak_row(&rows, b, token, block.head) + index * ak_float_bytes(rows.type);
                return load_float_bits(rows.type, at, rows.data && r < block.channels);
            };
            uint32_t x_bits = load(p.x, t, channel);
            uint32_t z_bits = load(p.z, t, channel);
            uint32_t dt_bits = load(p.dt, t, 0);
            uint32_t bias_bits = load(p.dt_bias, 0, 0);
            uint32_t A_bits = load(p.A, 0, 0);
            uint32_t D_bits = load(p.D, channel, 0);
            char *updated = has_slot ? ak_ssd_state_after(&p, b, t, block.head) : nullptr;

            float x = float_of(p.x.type, x_bits);
            float dt = ak_ssd_dt(&p, float_of(p.dt.type, dt_bits) + float_of(p.dt_bias.type, bias_bits));
            float exponent = dt * float_of(p.A.type, A_bits);
            to.scaled_x.values[r] = dt * x;
            to.y.values[r] = float_of(p.D.type, D_bits) * x;
            to.gate.values[r] = p.z.data ? silu_gate(1, float_of(p.z.type, z_bits)) : 1;
            if (r != 0) return;
            to.decay = Decay::of(expf(exponent), exponent);
            to.updated = updated ? updated + block.first_channel * p.final.row_stride : nullptr;
        });
    }

    // out = y silu(z), or 0 for a sequence without a slot
    DEVICE void store_outputs(bool has_slot) const {
        for_each_row([&](const BlockInputs &from, Block block, int r, int t) {
            float out = has_slot ? from.y.values[r] * from.gate.values[r] : 0;
            if (r < block.channels)
                write_value(p.out.type, ak_row(&p.out, b, t, block.head), block.first_channel + r, out);
        });
    }

    // B and C as floats, padded with zeros. The last threads begin, since the first ones have the rows.
    DEVICE void prepare_projections() const {
        rolled_for (int item = kThreads - 1 - threadIdx.x; item < p.varlen.tokens * 4 * lanes; item += kThreads) {
            int row = item >> (params.lane_bits + 1);
            const char *from = row % 2 ? ak_row(&p.C, b, row / 2, group) : ak_row(&p.B, b, row / 2, group);
            projections[item] = read_float4(p.B.type, from, 4 * (item & (2 * lanes - 1)), p.state_size);
        }
    }
};

// to += the sum of x over the lanes that share its rows, of which there are at least two. They halve the rows between
// them while they can, which takes fewer shuffles than summing each row.
DEVICE void add_lanes(Float4 &to, Float4 x, int lane, int lanes) {
    auto keep_one = [](bool second, int distance, float a, float b) {
        return (second ? b : a) + shfl_xor(second ? a : b, distance);
    };
    float low = keep_one(lane & 1, 1, x.values[0], x.values[1]);
    float high = keep_one(lane & 1, 1, x.values[2], x.values[3]);
    if (lanes == 2) {
        to.values[lane] += low;
        to.values[lane + 2] += high;
        return;
    }
    float sum = keep_one(lane & 2, 2, low, high);
    unrolled_for (int distance = kRows; distance < AK_MAX_SSD_SIZE / kColumns; distance *= 2) {
        if (distance < lanes) sum += shfl_xor(sum, distance);
    }
    if (lane < kRows) to.values[lane] += sum;
}

// Into L2. Each four lanes take the same columns of the block's four rows, and two lanes take two rows each.
DEVICE void prefetch_block(const ak_ssd &p, const char *first_row, int rows, int32_t type, int lane, int lanes) {
    int column = lane / kRows * kRows * kColumns;
    if (column >= p.state_size) return;
    const char *from = first_row + column * ak_float_bytes(type);
    int r = lane % kRows;
    if (r < rows) prefetch_l2(from + r * p.initial.row_stride);
    if (lanes == 2 && r + 2 < rows) prefetch_l2(from + (r + 2) * p.initial.row_stride);
}

// Takes block n of the tile through the tokens. It has `rows` rows.
template <typename Rows>
DEVICE void advance_block(const StepTile &tile, int n, int rows, const typename Rows::Bits (&bits)[kRows]) {
    const ak_ssd &p = tile.p;
    int lanes = tile.lanes;
    int lane = threadIdx.x & (lanes - 1);
    Float4 S[kRows][2];
    unrolled_for (int r = 0; r < kRows; r++) {
        unrolled_for (int half = 0; half < 2; half++) S[r][half] = Rows::unpack_half(bits[r], half);
    }

    rolled_for (int t = 0; t < p.varlen.tokens; t++) {
        // S = decay S + dt x B^T, and y += S C
        BlockInputs &inputs = tile.inputs[t * tile.blocks + n];
        Float4 scaled_x = inputs.scaled_x;
        Decay decay = inputs.decay;
        Float4 y = {};
        unrolled_for (int half = 0; half < 2; half++) {
            const Float4 *projections = tile.projections + t * 4 * lanes + Rows::column(lane, lanes, half) / 4;
            Float4 B = projections[0];
            Float4 C = projections[2 * lanes];
            unrolled_for (int r = 0; r < kRows; r++) {
                unrolled_for (int i = 0; i < 4; i++) {
                    float &value = S[r][half].values[i];
                    value = decay.apply(value, scaled_x.values[r] * B.values[i]);
                    y.values[r] = fmaf(value, C.values[i], y.values[r]);
                }
            }
        }
        if (char *updated = inputs.updated) {
            int32_t type = Rows::kStateType == AK_NONE ? p.final.type : Rows::kStateType;
            unrolled_for (int r = 0; r < kRows; r++)
                Rows::store(type, updated + r * p.final.row_stride, lane, lanes, r < rows ? p.state_size : 0, S[r]);
        }
        add_lanes(inputs.y, y, lane, lanes);
    }
}

template <typename Rows>
__global__ void MAX_REGISTERS(Rows::kMaxRegisters, kThreads) ssd_step(GRID_CONSTANT StepParams params) {
    const ak_ssd &p = params.problem;
    StepTile tile = {params};
    auto own_block = [&](int i) { return static_cast<int>(i * kThreads + threadIdx.x) >> params.lane_bits; };
    const char *initial = ak_state_at(&p.initial, 0, tile.b, 0);

    int32_t type = Rows::kStateType == AK_NONE ? p.initial.type : Rows::kStateType;
    int lane = threadIdx.x & (tile.lanes - 1);
    const char *first_rows[Rows::kBlocks];
    int rows[Rows::kBlocks];
    unrolled_for (int i = 0; i < Rows::kBlocks; i++) {
        StepTile::Block block = tile.block_at(own_block(i));
        rows[i] = initial ? block.channels : 0;
        first_rows[i] = initial + block.head * p.initial.head_stride + block.first_channel * p.initial.row_stride;
        prefetch_block(p, first_rows[i], rows[i], type, lane, tile.lanes);
    }

    // Their loads would wait for those of the states, which therefore come later.
    tile.prepare_projections();
    tile.prepare_inputs(initial);

    // A row that does not exist has size 0, so it reads as zeros.
    typename Rows::Bits bits[Rows::kBlocks][kRows];
    unrolled_for (int i = 0; i < Rows::kBlocks; i++) {
        unrolled_for (int r = 0; r < kRows; r++) {
            const char *row = first_rows[i] + r * p.initial.row_stride;
            bits[i][r] = Rows::load(type, row, lane, tile.lanes, r < rows[i] ? p.state_size : 0);
        }
    }
    __syncthreads();
    unrolled_for (int i = 0; i < Rows::kBlocks; i++) advance_block<Rows>(tile, own_block(i), rows[i], bits[i]);
    __syncthreads();
    tile.store_outputs(initial);
}

struct StepKernel : HostKernel<ak_ssd> {
    void (*function)(StepParams) = nullptr;
    int32_t state_type = AK_NONE;
    int thread_blocks = 0;

    const char *why_not(const ak_device &, const ak_ssd &p) const {
        if (state_type == AK_NONE) return nullptr;
        if (is_direct(ak_pool_rows(&p.initial), p.state_size, state_type) &&
            is_direct(ak_pool_rows(&p.final), p.state_size, state_type))
            return nullptr;
        return "the states have another type, are not aligned to 16 bytes, or have a size that is no multiple of 8";
    }

    ak_status launch(const ak_call &call, const ak_ssd &p) const {
        constexpr int kMaxTokenBlocks = 512; // whose inputs keep a CTA within the smem that needs no opting in
        StepParams params = {};
        params.problem = p;
        params.lane_bits = 1;
        int blocks = thread_blocks * kThreads / 2;
        for (; kColumns << params.lane_bits < p.state_size || p.varlen.tokens * blocks > kMaxTokenBlocks; blocks /= 2)
            params.lane_bits++;
        params.block_bits = __builtin_ctz(blocks);
        int64_t head_blocks = ak_ceil_div(p.head_size, kRows);
        int64_t group_tiles = ak_ceil_div(p.group * head_blocks, blocks);
        int groups = p.heads / p.group;
        AK_TRY(check_cta_count(groups * group_tiles * blocks, call.error));
        params.groups = ak_divisor_of(groups);
        params.group_tiles = ak_divisor_of(static_cast<int32_t>(group_tiles));
        params.head_blocks = ak_divisor_of(static_cast<int32_t>(head_blocks));

        LaunchConfig config = {p.batch * (groups * group_tiles), kThreads};
        config.smem_bytes = p.varlen.tokens * (blocks * sizeof(BlockInputs) + (4 * sizeof(Float4) << params.lane_bits));
        AK_TRY(check_cta_count(config.ctas, call.error));
        return ak::launch(call, function, config, params);
    }
};

template <typename Rows> StepKernel step_kernel(const char *name) {
    StepKernel kernel;
    kernel.name = name;
    kernel.function = ssd_step<Rows>;
    kernel.state_type = Rows::kStateType;
    kernel.thread_blocks = Rows::kBlocks;
    return kernel;
}

} // namespace

const ak_operator *ssd_step_operator() {
    static const KernelFamily family{
        step_kernel<F32Rows>(AK_VENDOR "-step-f32"),
        step_kernel<NarrowRows<bf16>>(AK_VENDOR "-step-bf16"),
        step_kernel<NarrowRows<f16>>(AK_VENDOR "-step-f16"),
        step_kernel<AnyRows>(AK_VENDOR "-step-any"),
    };
    static const ak_kernel_family *const families[] = {AK_VENDOR_SSD_STEP & family, nullptr};
    static const ak_operator op = {families};
    return &op;
}

} // namespace ak
