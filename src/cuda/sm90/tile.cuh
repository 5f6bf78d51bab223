// The tiles of smem that TMA writes and wgmma reads.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace ak::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWgmmaRows = 64;

// The 128-byte swizzle, in 16-bit values and in bytes.
constexpr int kSwizzleColumns = 64;
constexpr int kSwizzleBytes = 128;

// A matrix of 16-bit values in smem, as TMA writes it and wgmma reads it. It is stored in blocks of 64 columns, and the
// 16-byte chunk c of a block's row r lies at chunk c ^ (r % 8). That pattern repeats every 1024 bytes.
template <int kRows, int kWidth> struct alignas(1024) SwizzledTile {
    static_assert(kRows % 8 == 0 && kWidth % kSwizzleColumns == 0, "a tile is made of whole 8 x 64 swizzle patterns");
    static constexpr int kColumnBlocks = kWidth / kSwizzleColumns;

    char bytes[kColumnBlocks][kRows][kSwizzleBytes];

    // The 16 bytes that are chunk c of a row, in one block of columns.
    DEVICE const char *chunk(uint32_t row, int block, uint32_t c) const {
        return bytes[block][row] + (c ^ row % 8) * 16;
    }

    // The matrix descriptor of the operand that starts at a multiple of 8 rows and of 16 columns. In units of 16 bytes:
    //   bits 0-13: start address      16-29: leading offset      32-45: stride offset      62-63: swizzle mode
    // An address fits its bits, since no kernel runs in a cluster.
    DEVICE uint64_t descriptor(int row, int column) const {
        constexpr uint32_t kLeadingOffset = sizeof bytes[0] / 16;  // to the next block of columns
        constexpr uint32_t kStrideOffset = 8 * kSwizzleBytes / 16; // to the next 8 rows
        constexpr uint32_t kSwizzle128 = 1;
        uint32_t offset =
            column / kSwizzleColumns * kLeadingOffset + (row * kSwizzleBytes + column % kSwizzleColumns * 2) / 16;
        uint32_t low = smem_address(bytes) / 16 + offset + (kLeadingOffset << 16);
        uint32_t high = kStrideOffset | kSwizzle128 << 30;
        return uint64_t{high} << 32 | low;
    }
};

// A SwizzledTile whose 16-byte chunks threads read and write themselves.
template <typename T, int kRows, int kWidth> struct Tile : SwizzledTile<kRows, kWidth> {
    static_assert(sizeof(T) == 2, "the swizzle is for 16-bit values");

    // The 16 bytes that begin at `column`.
    DEVICE T *at(unsigned row, unsigned column) {
        unsigned chunk = (column % kSwizzleColumns / 8) ^ (row % 8);
        return reinterpret_cast<T *>(&this->bytes[column / kSwizzleColumns][row][16 * chunk]);
    }

    // The lane's row for a transposing ldmatrix or stmatrix, between 16 x 16 values stored as [k][m] and an A operand.
    DEVICE T *transposed_fragment(int row, int column) {
        return at(row + lane_id() % 8 + lane_id() / 16 * 8, column + lane_id() / 8 % 2 * 8);
    }
};

} // namespace ak::sm90
