// Turns fp8, q8_0 and q4_0 codes into pairs of 16-bit floats, in a few instructions for each pair.
//
//   fp8    a byte for each channel                                                     x = code
//   q8_0   blocks of 32 channels: an f16 scale, then 32 signed bytes                   x = scale * code
//   q4_0   blocks of 32 channels: an f16 scale, then 16 bytes, of which byte i holds   x = scale * (code - 8)
//          channel i in its low half and channel i + 16 in its high half
#pragma once

#include "cuda/ptx/instructions.cuh"

namespace ak {

// Selectors of __byte_perm(a, b), with the bytes that they give from the lowest up.
constexpr uint32_t kLowHalves = 0x5410;       // a0 a1 b0 b1
constexpr uint32_t kLowHalfTwice = 0x1010;    // a0 a1 a0 a1
constexpr uint32_t kOnlyB = 0x7654;           // b0 b1 b2 b3
constexpr uint32_t kSpreadLowBytes = 0x4140;  // a0 b0 a1 b0
constexpr uint32_t kFirstBytes = 0x4400;      // a0 a0 b0 b0
constexpr uint32_t kSecondBytes = 0x5511;     // a1 a1 b1 b1
constexpr uint32_t kSwapMiddleBytes = 0x3120; // a0 a2 a1 a3

// Of the two low bytes.
DEVICE uint32_t fp8_pair_to_f16(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(static_cast<uint16_t>(codes)));
    return codes;
#else
    // Exponent and mantissa move into an f16 as they are, which gives 1/256 of the value. Adding 1 carries only from
    // NaN, 0x7f, and that carry becomes the top bit of the f16's exponent.
    constexpr uint32_t kTimes256 = 0x5c005c00;
    uint32_t spread = __byte_perm(codes, 0, kSpreadLowBytes);
    uint32_t magnitudes = spread & 0x007f007f;
    uint32_t nan_bits = (magnitudes + 0x00010001) & 0x00800080;
    uint32_t signs = spread & 0x00800080;
    return hmul2((magnitudes | nan_bits) << 7 | signs << 8, kTimes256);
#endif
}

// A block of q8_0 or q4_0, which is aligned to two bytes alone. A half is 16 of its channels.
template <int32_t kBlockType> struct QuantisedBlock {
    static constexpr int kBytes = ak_row_bytes(kBlockType, AK_QUANT_BLOCK);
    static constexpr bool kHasNibbles = kBlockType == AK_Q4_0;

    const char *bytes;

    DEVICE uint32_t scale() const { return *reinterpret_cast<const uint16_t *>(bytes); }

    // The bytes that hold channels 2 n and 2 n + 1 of a half.
    DEVICE uint32_t two_codes(int half, int n) const {
        return reinterpret_cast<const uint16_t *>(bytes + AK_QUANT_SCALE_BYTES)[(kHasNibbles ? 0 : 8 * half) + n];
    }

    // The codes in bytes 0 and 2, without their zero point, as exact f16s. A code that becomes the mantissa of a power
    // of two needs only one subtraction: the f16 0x6400 + u is 1024 + u, and 0x5400 + 16 u is 64 + u.
    static DEVICE uint32_t to_integers(uint32_t codes, int half) {
        static_assert(kBlockType == AK_Q8_0 || kBlockType == AK_Q4_0, "a new type needs its own conversion");
        if (!kHasNibbles) return hsub2(and_xor(codes, 0x00ff00ff, 0x64806480), 0x64806480); // u = code + 128
        if (half == 0) return hsub2(and_xor(codes, 0x000f000f, 0x64006400), 0x64086408);
        return hsub2(and_xor(codes, 0x00f000f0, 0x54005400), 0x54805480);
    }

    static DEVICE uint32_t dequantise(uint32_t codes, int half, uint32_t scales) {
        return hmul2(to_integers(codes, half), scales);
    }
};

// Sixteen channels of a compressed row in global memory, from a multiple of 16 on. They convert to f16 or bf16 with one
// rounding, and so to the same bits as by way of f32.
template <int32_t kRowType> struct SixteenCodes {
    uint32_t two_codes[8];
    uint32_t scale;

    static DEVICE SixteenCodes load(const char *row, uint32_t channel) {
        using Block = QuantisedBlock<kRowType>;
        Block block = {row + channel / AK_QUANT_BLOCK * Block::kBytes};
        SixteenCodes codes;
        unrolled_for (int n = 0; n < 8; n++) codes.two_codes[n] = block.two_codes(channel / 16 % 2, n);
        codes.scale = block.scale();
        return codes;
    }

    // The first or the second eight. `channel` is the one that they were loaded from.
    template <typename T> DEVICE uint4 eight_values(int which, uint32_t channel) const {
        // The f32 0x47000000 + 256 u is 32768 + u. Its product with an f16 is exact, and so is the whole FMA.
        constexpr bool kHasNibbles = QuantisedBlock<kRowType>::kHasNibbles;
        constexpr uint32_t k32768 = 0x47000000;
        constexpr uint32_t kFirstCode = 0x7404, kSecondCode = 0x7414; // b0 a0 b0 b3, and b0 a1 b0 b3
        float factor = unpack(AK_F16, scale);
        float offset = -(32768 + (kHasNibbles ? 8 : 128)) * factor;
        uint32_t pairs[4];
        unrolled_for (int n = 0; n < 4; n++) {
            uint32_t codes = two_codes[4 * which + n];
            codes = kHasNibbles ? codes >> channel / 16 % 2 * 4 & 0x0f0f : codes ^ 0x8080;
            float first = fmaf(bit_cast<float>(__byte_perm(codes, k32768, kFirstCode)), factor, offset);
            float second = fmaf(bit_cast<float>(__byte_perm(codes, k32768, kSecondCode)), factor, offset);
            pairs[n] = pack(kType<T>, first, second);
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

// These must be aligned to 16 bytes.
template <> struct SixteenCodes<AK_FP8_E4M3> {
    uint32_t four_codes[4];

    static DEVICE SixteenCodes load(const char *row, uint32_t channel) {
        return bit_cast<SixteenCodes>(*reinterpret_cast<const uint4 *>(row + channel));
    }

    template <typename T> DEVICE uint4 eight_values(int which, uint32_t) const {
        uint32_t pairs[4];
        unrolled_for (int n = 0; n < 4; n++) {
            uint32_t pair = fp8_pair_to_f16(four_codes[2 * which + n / 2] >> n % 2 * 16);
            pairs[n] = kType<T> == AK_F16 ? pair : pack(kType<T>, unpack(AK_F16, pair), unpack(AK_F16, pair >> 16));
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

} // namespace ak
