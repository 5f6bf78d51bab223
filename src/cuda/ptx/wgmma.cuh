// Hopper's asynchronous warpgroup MMA. The four warps of a warpgroup compute D[64][n] = A[64][16] B[16][n] + D
// together, and each holds 16 rows of D as n / 16 AccFragments. The order of calls is:
//
//   wgmma_fence();  Wgmma::issue(...), any number of times;  wgmma_commit();  other work;  wgmma_wait<0>(acc);
#pragma once

#include "cuda/mma.cuh"

namespace ak::sm90 {

enum class e4m3 : uint8_t {};

// wgmma.mma_async for n = 16 kFragments. It has two functions, which issue acc = A B, or acc += A B if `accumulate`:
//
//   issue<kTransposeB>(AccFragment *acc, uint64_t a, uint64_t b, int accumulate)           A and B by descriptors
//   issue<kTransposeB>(AccFragment *acc, OperandFragment a, uint64_t b, int accumulate)    A in registers
//
// B is stored [n][k], as K is, or with kTransposeB [k][n], as V is. An A in smem is stored [m][k], or with a
// second template argument of true, [k][m].
template <typename T, int kFragments> struct Wgmma;

// Inline PTX names every register, so macros spell out the accumulators: their constraints, and their operand numbers.
#define AK_ACC(n)                                                                                                      \
    "+f"(acc[n].values[0]), "+f"(acc[n].values[1]), "+f"(acc[n].values[2]), "+f"(acc[n].values[3]),                    \
        "+f"(acc[n].values[4]), "+f"(acc[n].values[5]), "+f"(acc[n].values[6]), "+f"(acc[n].values[7])
#define AK_ACC_CONSTRAINTS_32 AK_ACC(0), AK_ACC(1)
#define AK_ACC_CONSTRAINTS_48 AK_ACC_CONSTRAINTS_32, AK_ACC(2)
#define AK_ACC_CONSTRAINTS_64 AK_ACC_CONSTRAINTS_48, AK_ACC(3)
#define AK_ACC_CONSTRAINTS_80 AK_ACC_CONSTRAINTS_64, AK_ACC(4)
#define AK_ACC_CONSTRAINTS_96 AK_ACC_CONSTRAINTS_80, AK_ACC(5)
#define AK_ACC_CONSTRAINTS_112 AK_ACC_CONSTRAINTS_96, AK_ACC(6)
#define AK_ACC_CONSTRAINTS_128 AK_ACC_CONSTRAINTS_112, AK_ACC(7)
#define AK_ACC_CONSTRAINTS_160 AK_ACC_CONSTRAINTS_128, AK_ACC(8), AK_ACC(9)
#define AK_ACC_CONSTRAINTS_192 AK_ACC_CONSTRAINTS_160, AK_ACC(10), AK_ACC(11)
#define AK_ACC_CONSTRAINTS_208 AK_ACC_CONSTRAINTS_192, AK_ACC(12)
#define AK_ACC_OPERANDS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define AK_ACC_OPERANDS_48 AK_ACC_OPERANDS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define AK_ACC_OPERANDS_64 AK_ACC_OPERANDS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define AK_ACC_OPERANDS_80 AK_ACC_OPERANDS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define AK_ACC_OPERANDS_96 AK_ACC_OPERANDS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define AK_ACC_OPERANDS_112 AK_ACC_OPERANDS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define AK_ACC_OPERANDS_128 AK_ACC_OPERANDS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define AK_ACC_OPERANDS_160                                                                                            \
    AK_ACC_OPERANDS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define AK_ACC_OPERANDS_192                                                                                            \
    AK_ACC_OPERANDS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define AK_ACC_OPERANDS_208 AK_ACC_OPERANDS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"

// After D, the operands are: A, B, whether to accumulate, the signs of A and B, whether to transpose A (only if it is
// in smem), and whether to transpose B.
#define AK_WGMMA_PTX(type, n, accumulate, operands)                                                                    \
    "{ .reg .pred p; setp.ne.b32 p, " accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type          \
    "." #type " {" AK_ACC_OPERANDS_##n "}, " operands "; }"

// i0 to i6 are the operand numbers of the inputs, which follow those of the accumulators.
#define AK_DEFINE_WGMMA(type, n, i0, i1, i2, i3, i4, i5, i6)                                                           \
    template <> struct Wgmma<type, n / 16> {                                                                           \
        template <bool kTransposeB, bool kTransposeA = false>                                                          \
        static DEVICE void issue(AccFragment *acc, uint64_t a, uint64_t b, int accumulate) {                           \
            asm volatile(AK_WGMMA_PTX(type, n, i0, i1 ", " i2 ", p, 1, 1, " i4 ", " i3)                                \
                         : AK_ACC_CONSTRAINTS_##n                                                                      \
                         : "r"(accumulate), "l"(a), "l"(b), "n"(int{kTransposeB}), "n"(int{kTransposeA}));             \
        }                                                                                                              \
        template <bool kTransposeB>                                                                                    \
        static DEVICE void issue(AccFragment *acc, const OperandFragment &a, uint64_t b, int accumulate) {             \
            asm volatile(AK_WGMMA_PTX(type, n, i0, "{" i1 ", " i2 ", " i3 ", " i4 "}, " i5 ", p, 1, 1, " i6)           \
                         : AK_ACC_CONSTRAINTS_##n                                                                      \
                         : "r"(accumulate), "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]),        \
                           "l"(b), "n"(int{kTransposeB}));                                                             \
        }                                                                                                              \
    };

// With e4m3, k is 32, which is as many bytes, and B cannot be transposed.
#define AK_E4M3_WGMMA_PTX(n, accumulate, operands)                                                                     \
    "{ .reg .pred p; setp.ne.b32 p, " accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" #n                           \
    "k32.f32.e4m3.e4m3 {" AK_ACC_OPERANDS_##n "}, " operands ", p, 1, 1; }"
#define AK_DEFINE_E4M3_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                                            \
    template <> struct Wgmma<e4m3, n / 16> {                                                                           \
        template <bool kTransposeB>                                                                                    \
        static DEVICE void issue(AccFragment *acc, uint64_t a, uint64_t b, int accumulate) {                           \
            asm volatile(AK_E4M3_WGMMA_PTX(n, i0, i1 ", " i2)                                                          \
                         : AK_ACC_CONSTRAINTS_##n                                                                      \
                         : "r"(accumulate), "l"(a), "l"(b));                                                           \
        }                                                                                                              \
        template <bool kTransposeB>                                                                                    \
        static DEVICE void issue(AccFragment *acc, const OperandFragment &a, uint64_t b, int accumulate) {             \
            asm volatile(AK_E4M3_WGMMA_PTX(n, i0, "{" i1 ", " i2 ", " i3 ", " i4 "}, " i5)                             \
                         : AK_ACC_CONSTRAINTS_##n                                                                      \
                         : "r"(accumulate), "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]),        \
                           "l"(b));                                                                                    \
        }                                                                                                              \
    };
#define AK_DEFINE_WGMMA_WIDTH(...)                                                                                     \
    AK_DEFINE_WGMMA(f16, __VA_ARGS__) AK_DEFINE_WGMMA(bf16, __VA_ARGS__) AK_DEFINE_E4M3_WGMMA(__VA_ARGS__)

AK_DEFINE_WGMMA_WIDTH(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
AK_DEFINE_WGMMA_WIDTH(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
AK_DEFINE_WGMMA_WIDTH(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
AK_DEFINE_WGMMA_WIDTH(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
AK_DEFINE_WGMMA_WIDTH(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
AK_DEFINE_WGMMA_WIDTH(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
AK_DEFINE_WGMMA_WIDTH(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
AK_DEFINE_WGMMA_WIDTH(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
AK_DEFINE_WGMMA_WIDTH(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
AK_DEFINE_WGMMA_WIDTH(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")

// dynamic_smem(), at an address that the compiler knows. It would otherwise read the CTA's rank in its cluster, and
// build each descriptor from that between the wgmmas. A kernel that uses it must call check_constant_smem() first.
DEVICE char *constant_smem() {
    constexpr uint32_t kReservedBytes = 1024; // by CUDA, at the start of each CTA's smem
    return static_cast<char *>(__cvta_shared_to_generic(kReservedBytes));
}

// Static smem, a cluster or another toolkit could move the address.
DEVICE void check_constant_smem() {
    if (static_cast<uint32_t>(opaque(static_cast<int>(smem_address(dynamic_smem())))) != smem_address(constant_smem()))
        __trap();
}

// Orders earlier accesses to the accumulators, and to an A in registers, before the wgmmas that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the wgmmas since the last commit. Groups complete in order.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler does not know that a wgmma goes on writing its accumulators. This keeps it from moving their uses across
// the point of the call.
template <int kFragments> DEVICE void fence_accumulators(AccFragment (&acc)[kFragments]) {
    unrolled_for (AccFragment &fragment : acc) {
        unrolled_for (float &x : fragment.values) asm volatile("" : "+f"(x)::"memory");
    }
}

// Keeps the writes to an A in registers ahead of the wgmma_fence, which must follow them all.
DEVICE void fence_operand(OperandFragment &a) {
    unrolled_for (uint32_t &pair : a.pairs) asm volatile("" : "+r"(pair));
}

// Waits until at most the kPending newest groups are in flight. An older one wrote `acc`, which may then be read.
template <int kPending, int kFragments> DEVICE void wgmma_wait(AccFragment (&acc)[kFragments]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
    fence_accumulators(acc);
}

} // namespace ak::sm90
