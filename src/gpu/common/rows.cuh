// Reads and writes rows of any type and alignment in global memory, a few values at a time. A row has `size` channels.
#pragma once

#include "core/views.h"

namespace ak {

// The address and all strides, "or"ed. Every row is aligned to whichever power of two divides this.
HOST_DEVICE uint64_t address_bits(const ak_rows &rows) {
    return reinterpret_cast<uintptr_t>(rows.data) | rows.batch_stride | rows.token_stride | rows.head_stride;
}

HOST_DEVICE uint64_t address_bits(const ak_score_table &table) {
    return reinterpret_cast<uintptr_t>(table.data) | table.batch_stride | table.head_stride | table.query_stride;
}

// Whether rows of floats can be accessed 16 bytes at a time.
HOST_DEVICE bool is_aligned(const ak_rows &rows, int size) { return address_bits(rows) % 16 == 0 && size % 8 == 0; }

// Whether the rows can be copied as they are into MMA operands of this type.
inline bool is_direct(const ak_rows &rows, int size, int32_t type) {
    return rows.type == type && is_aligned(rows, size);
}

// x = kValues values from `channel` on, with zeros past `size`. The type is a constant, so the loop has no branch on
// it.
template <ak_type kFrom, int kValues>
DEVICE void read_values(float (&x)[kValues], const char *row, int channel, int size) {
    unrolled_for (int i = 0; i < kValues; i++) x[i] = channel + i < size ? ak_read(kFrom, row, channel + i) : 0;
}

template <int kValues> DEVICE void read_f32_values(float (&x)[kValues], const char *row, int channel, int size) {
    bool aligned_and_whole = reinterpret_cast<uintptr_t>(row) % 16 == 0 && channel + kValues <= size;
    if (aligned_and_whole) {
        unrolled_for (int i = 0; i < kValues; i += 4) {
            float4 four = *reinterpret_cast<const float4 *>(row + 4 * (channel + i));
            memcpy(x + i, &four, sizeof four);
        }
    } else {
        read_values<AK_F32>(x, row, channel, size);
    }
}

// The same for any float or cache type. The rarer block types share one loop, which keeps the code small. It follows
// the switch, so that no instructions go to testing for the types that rows never have.
template <int kValues>
DEVICE void read_values(float (&x)[kValues], int32_t type, const char *row, int channel, int size) {
    switch (static_cast<ak_type>(type)) {
    case AK_F32: return read_f32_values(x, row, channel, size);
    case AK_F16: return read_values<AK_F16>(x, row, channel, size);
    case AK_BF16: return read_values<AK_BF16>(x, row, channel, size);
    case AK_FP8_E4M3: return read_values<AK_FP8_E4M3>(x, row, channel, size);
    case AK_Q8_0: return read_values<AK_Q8_0>(x, row, channel, size);
    case AK_Q4_0: return read_values<AK_Q4_0>(x, row, channel, size);
    case AK_Q4_1:
    case AK_Q5_0:
    case AK_Q5_1:
    case AK_IQ4_NL:
    case AK_NONE:
    case AK_I32:
    case AK_BOOL:
    case AK_INT8: break;
    }
    unrolled_for (int i = 0; i < kValues; i++) x[i] = 0;
    if (channel >= size) return; // a row has whole blocks
    unrolled_for (int i = 0; i < kValues; i++) x[i] = ak_read_nibbles(type, row, channel + i);
}

// A chunk, 16 bytes, of T from a row of any float or cache type. It starts at `channel`, a multiple of its number of
// values, and has zeros past `size`. This is the slow path of every loader, and too long to inline in each.
template <typename T> OUT_OF_LINE uint4 convert_chunk(int32_t type, const char *row, int channel, int size) {
    constexpr int kValues = sizeof(uint4) / sizeof(T);
    __builtin_assume(channel % kValues == 0);
    float x[kValues];
    read_values(x, type, row, channel, size);

    uint32_t words[4];
    unrolled_for (int i = 0; i < 4; i++) {
        if constexpr (kType<T> == AK_F32)
            words[i] = ak_bits_of_float(x[i]);
        else
            words[i] = pack(kType<T>, x[2 * i], x[2 * i + 1]);
    }
    return {words[0], words[1], words[2], words[3]};
}

// The functions below take f32, f16 and bf16 alone.

DEVICE float read_bias(int32_t type, const char *entry) {
    if (type == AK_F32) return *reinterpret_cast<const float *>(entry);
    return unpack(type, *reinterpret_cast<const uint16_t *>(entry));
}

DEVICE void write_value(int32_t type, char *row, int channel, float x) {
    if (type == AK_F32)
        reinterpret_cast<float *>(row)[channel] = x;
    else
        reinterpret_cast<uint16_t *>(row)[channel] = static_cast<uint16_t>(pack(type, x, 0));
}

// Four consecutive channels. Those past the row's size are read as zeros, and are not written.
struct alignas(16) Float4 {
    float values[4];
};

// All loads come before any conversion, so that they are in flight together.
DEVICE Float4 read_float4(int32_t type, const char *row, int channel, int size) {
    Float4 x = {};
    uint16_t bits[4] = {};
    unrolled_for (int i = 0; i < 4; i++) {
        bool in_bounds = channel + i < size;
        if (in_bounds && type == AK_F32) x.values[i] = reinterpret_cast<const float *>(row)[channel + i];
        if (in_bounds && type != AK_F32) bits[i] = reinterpret_cast<const uint16_t *>(row)[channel + i];
    }
    unrolled_for (int i = 0; i < 4; i++) x.values[i] = type == AK_F32 ? x.values[i] : unpack(type, bits[i]);
    return x;
}

// Writes factor * x. A factor of 0 gives zeros even from NaN.
DEVICE void write_scaled_float4(int32_t type, char *row, int channel, int size, const Float4 &x, float factor) {
    unrolled_for (int i = 0; i < 4; i++) {
        if (channel + i < size) write_value(type, row, channel + i, factor == 0 ? 0 : factor * x.values[i]);
    }
}

// These two make a single access if `aligned`: the row starts at a multiple of 16 bytes, and 4 divides its size.

DEVICE Float4 read_float4(int32_t type, const char *row, int channel, int size, bool aligned) {
    if (!aligned) return read_float4(type, row, channel, size);
    if (channel >= size) return {};
    if (type == AK_F32) return *reinterpret_cast<const Float4 *>(row + 4 * channel);
    uint2 pairs = *reinterpret_cast<const uint2 *>(row + 2 * channel);
    return {{unpack(type, pairs.x), unpack(type, pairs.x >> 16), unpack(type, pairs.y), unpack(type, pairs.y >> 16)}};
}

DEVICE void write_float4(int32_t type, char *row, int channel, int size, const Float4 &x, bool aligned) {
    if (!aligned) return write_scaled_float4(type, row, channel, size, x, 1);
    bool in_bounds = channel < size;
    if (in_bounds && type == AK_F32) *reinterpret_cast<Float4 *>(row + 4 * channel) = x;
    if (in_bounds && type != AK_F32) {
        uint2 pairs = {pack(type, x.values[0], x.values[1]), pack(type, x.values[2], x.values[3])};
        *reinterpret_cast<uint2 *>(row + 2 * channel) = pairs;
    }
}

// y * z * sigmoid(z)
DEVICE float silu_gate(float y, float z) { return y * z * fast_inverse(1 + fast_exp2(z * -AK_LOG2E)); }

} // namespace ak
