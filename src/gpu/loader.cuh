// Brings rows of any type and alignment into shared memory, in the compute type.
#pragma once

#include "core/formats.h"

namespace ak {

// A row-major matrix in shared memory. Rows are padded by 16 bytes, so that a column meets every bank.
template <typename T, int kRows, int kWidth> struct SharedRows {
    static constexpr int kChunk = 16 / sizeof(T), kStride = kWidth + kChunk;
    alignas(16) T values[kRows * kStride];

    DEVICE T *at(int row, int column) { return values + row * kStride + column; }
};

// 16 bytes of T from the values of a row at `channel`, with zeros past `size`.
template <typename T>
__device__ __noinline__ uint4 convert_chunk(int32_t type, const char *row, int channel, int size) {
    constexpr int kCount = 16 / sizeof(T);
    float x[kCount];
    auto read_as = [&](int32_t known) {
        unrolled_for (int i = 0; i < kCount; i++) x[i] = channel + i < size ? ak_read(known, row, channel + i) : 0;
    };
    __builtin_assume(channel % kCount == 0);
    switch (type) {
    case AK_F32: read_as(AK_F32); break;
    case AK_F16: read_as(AK_F16); break;
    case AK_BF16: read_as(AK_BF16); break;
    case AK_FP8_E4M3: read_as(AK_FP8_E4M3); break;
    case AK_Q8_0: read_as(AK_Q8_0); break;
    default: read_as(AK_Q4_0); break;
    }
    uint32_t words[4];
    unrolled_for (int i = 0; i < 4; i++)
        words[i] = kCount == 4 ? ak_bits_of_float(x[i]) : pack(kType<T>, x[2 * i % kCount], x[(2 * i + 1) % kCount]);
    return {words[0], words[1], words[2], words[3]};
}

// Which values of the rows to load, and how.
struct Channels {
    int32_t type;
    int first, size;
    bool direct; // the rows are aligned and have the compute type
};

// Starts filling `to`, with all kThreads threads. source(r) is where row r starts, for the rows that are real(r);
// the others become zeros.
template <int kThreads, typename T, int kRows, int kWidth, typename Real, typename Source>
DEVICE void load_rows(SharedRows<T, kRows, kWidth> &to, Channels channels, Real real, Source source) {
    constexpr int kChunk = 16 / sizeof(T), kChunks = kWidth / kChunk, kStep = kThreads / kChunks;
    int first = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kChunk, channel = channels.first + column;
    bool inside = channel < channels.size;
    if (channels.direct) {
        unrolled_for (int n = 0; n < kRows / kStep; n++) {
            int r = first + n * kStep;
            copy_async(to.at(r, column), source(r) + channel * sizeof(T), inside && real(r));
        }
    } else {
        for (int r = first; r < kRows; r += kStep)
            *reinterpret_cast<uint4 *>(to.at(r, column)) =
                inside && real(r) ? convert_chunk<T>(channels.type, source(r), channel, channels.size) : uint4{};
    }
}

} // namespace ak
