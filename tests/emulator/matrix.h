// Matrix instructions, from where each lane's registers lie in the operands. No index here comes from the kernels.
#pragma once

#include "machine.h"

#include <string.h>

namespace emulator {

struct At {
    int row, column;
};

// D = A B + D. The three functions place register n of a lane.
// v_mfma_f32_16x16x16 of CDNA 2 and 3, after AMD's Matrix Instruction Calculator.
struct Mfma {
    static constexpr int kLanes = 64, kA = 4, kB = 4, kD = 4;
    static constexpr At a(int lane, int n) { return {lane & 15, (lane >> 4 << 2) + n}; }
    static constexpr At b(int lane, int n) { return {(lane >> 4 << 2) + n, lane & 15}; }
    static constexpr At d(int lane, int n) { return b(lane, n); }
};

// v_wmma_f32_16x16x16 of RDNA 3 in wave32, likewise. Both halves of the wave must hold the same A and B.
struct Wmma {
    static constexpr int kLanes = 32, kA = 16, kB = 16, kD = 8;
    static constexpr At a(int lane, int n) { return {lane & 15, n}; }
    static constexpr At b(int lane, int n) { return {n, lane & 15}; }
    static constexpr At d(int lane, int n) { return {(n << 1) + (lane >> 4), lane & 15}; }
};

// mma.m16n8k16, after the PTX manual.
struct Mma {
    static constexpr int kLanes = 32, kA = 8, kB = 4, kD = 4;
    static constexpr At a(int lane, int n) {
        return {(lane >> 2) + (n & 2) * 4, (lane & 3) * 2 + (n & 1) + (n & 4) * 2};
    }
    static constexpr At b(int lane, int n) { return {(lane & 3) * 2 + (n & 1) + (n & 2) * 4, lane >> 2}; }
    static constexpr At d(int lane, int n) { return a(lane, n); }
};

struct Product {
    const void *a, *b;
    float *d;
};

// The instruction, for `meet`, over one Product for each lane.
template <typename Layout, bool kBrainFloat> void multiply(void *const *lanes);

} // namespace emulator
