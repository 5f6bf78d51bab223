// NVIDIA's matrix tile: 16 x 16 products by mma.sync. docs/architecture.md has the contract that gpu/ relies on.
#pragma once

#include "cuda/platform.cuh"

namespace ak {

// A lane's share of 16 x 16 f32 sums. wgmma lays its sums out the same way.
struct Block {
    static constexpr int kRows = 2, kColumns = 4;
    float values[8];

    DEVICE float &operator()(int r, int c) { return values[c / 2 * 4 + r * 2 + c % 2]; }
    DEVICE float operator()(int r, int c) const { return values[c / 2 * 4 + r * 2 + c % 2]; }

    static DEVICE int row(int r) { return lane_id() / 4 + 8 * r; }
    // A column is the lane's first one plus a constant step.
    static DEVICE int first_column() { return lane_id() % 4 * 2; }
    static DEVICE constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

    // Combines a value over the lanes that share a row.
    template <typename Combine> static DEVICE float across_row(float x, Combine combine) {
        x = combine(x, from_partner(x, 1));
        return combine(x, from_partner(x, 2));
    }

    // Element (row(r), column) of the whole block, for a constant column.
    DEVICE float fetch(int r, int column) const {
        return from_lane((*this)(r, column / 8 * 2 + column % 2), (lane_id() & ~3) + column % 8 / 2);
    }

    // Stores row(r) at an address aligned to 16 bytes, up to `count` values, a multiple of 8. All lanes call it.
    DEVICE void store_row(int32_t type, char *to, int r, int count) const {
        const Block &x = *this;
        if (type == AK_F32) {
            float2 *pairs = reinterpret_cast<float2 *>(to) + lane_id() % 4;
            if (count > 0) pairs[0] = {x(r, 0), x(r, 1)};
            if (count > 8) pairs[4] = {x(r, 2), x(r, 3)};
            return;
        }
        // Neighbours trade halves, so that one store fills whole 32-byte sectors.
        uint32_t low = pack(type, x(r, 0), x(r, 1)), high = pack(type, x(r, 2), x(r, 3));
        bool odd = lane_id() % 2;
        uint32_t traded = from_partner(odd ? low : high, 1);
        if (count > 8 * odd)
            reinterpret_cast<uint2 *>(to)[2 * odd + lane_id() % 4 / 2] = odd ? uint2{traded, high} : uint2{low, traded};
    }
};

// 16 x 16 values of a 16-bit type.
struct Fragment {
    uint32_t pairs[4];
};

DEVICE Fragment load_matrices(uint32_t address) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(address)
                 : "memory");
    return f;
}

DEVICE Fragment load_matrices_transposed(uint32_t address) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(address)
                 : "memory");
    return f;
}

// Operands come from shared memory, as the corner of a row-major matrix and its row stride in values.
template <typename T> struct Tile {
    static constexpr bool kCompiled = kType<T> == AK_F16 || !AK_BEFORE_SM80;
    static constexpr int kUnroll = 16;

    static DEVICE Fragment load_left(const T *corner, int stride) {
        return load_matrices(shared_address(corner + lane_id() % 16 * stride + lane_id() / 16 * 8));
    }

    static DEVICE Fragment as_left(const Block &x) {
        Fragment f;
        unrolled_for (int i = 0; i < 4; i++) f.pairs[i] = pack(kType<T>, x.values[2 * i], x.values[2 * i + 1]);
        return f;
    }

    // Stored as [column][depth], as K is.
    static DEVICE Fragment load_keys(const T *corner, int stride) {
        int lane = lane_id();
        return load_matrices(shared_address(corner + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8));
    }

    // Stored as [depth][column], as V is.
    static DEVICE Fragment load_values(const T *corner, int stride) {
        return load_matrices_transposed(shared_address(corner + lane_id() % 16 * stride + lane_id() / 16 * 8));
    }

    static DEVICE void multiply_add(Block &sums, const Fragment &left, const Fragment &right) {
        multiply_half(sums.values, left.pairs, right.pairs);
        multiply_half(sums.values + 4, left.pairs, right.pairs + 2);
    }

  private:
    static DEVICE void multiply_half(float *d, const uint32_t *a, const uint32_t *b) {
#if AK_BEFORE_SM80
        unrolled_for (int half = 0; half < 2; half++)
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#else
#define AK_MMA(type)                                                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                              \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
        if constexpr (kType<T> == AK_F16)
            AK_MMA("f16");
        else
            AK_MMA("bf16");
#undef AK_MMA
#endif
    }
};

} // namespace ak
