// Atomics by which CTAs hand data to each other.
#pragma once

#include "cuda/ptx/target.cuh"

namespace ak {

// atom.acq_rel.gpu.add. It costs less than atomicAdd between two __threadfence(), which are sequentially consistent.
DEVICE unsigned long long atomic_add_acq_rel(unsigned long long *to, unsigned long long x) {
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %0;" : "+l"(x) : "l"(to) : "memory");
    return x;
}

} // namespace ak
