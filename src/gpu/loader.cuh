// Brings rows of any type and alignment into shared memory, in the compute type.
#pragma once

#include "gpu/rows.cuh"

namespace ak {

// A row-major matrix in shared memory. Rows are padded by 16 bytes, so that a column meets every bank.
template <typename T, int kRows, int kWidth> struct SharedRows {
    static constexpr int kChunk = 16 / sizeof(T), kStride = kWidth + kChunk;
    alignas(16) T values[kRows * kStride];

    DEVICE T *at(int row, int column) { return values + row * kStride + column; }
};

// Which values of the rows to load, and how.
struct Channels {
    int32_t type;
    int first, size;
    bool direct; // the rows are aligned and have the compute type
};

// Starts filling `to`, with kThreads neighbouring threads. source(r) is where row r starts, for the rows that are
// real(r); the others become zeros.
template <int kThreads, typename T, int kRows, int kWidth, typename Real, typename Source>
DEVICE void load_rows(SharedRows<T, kRows, kWidth> &to, Channels channels, Real real, Source source) {
    constexpr int kChunk = 16 / sizeof(T), kChunks = kWidth / kChunk, kStep = kThreads / kChunks;
    int first = threadIdx.x % kThreads / kChunks, column = threadIdx.x % kChunks * kChunk,
        channel = channels.first + column;
    bool inside = channel < channels.size;
    if (channels.direct) {
        unrolled_for (int n = 0; n < (kRows + kStep - 1) / kStep; n++) {
            int r = first + n * kStep;
            if (kRows % kStep == 0 || r < kRows)
                copy_async(to.at(r, column), source(r) + channel * sizeof(T), inside && real(r));
        }
    } else {
        for (int r = first; r < kRows; r += kStep)
            *reinterpret_cast<uint4 *>(to.at(r, column)) =
                inside && real(r) ? convert_chunk<T>(channels.type, source(r), channel, channels.size) : uint4{};
    }
}

} // namespace ak
