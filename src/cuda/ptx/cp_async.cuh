// Asynchronous copies of 16 aligned bytes from global memory to smem. A thread commits its copies in groups, and waits
// for its own alone. Before sm_80 a copy passes through registers, and is done when the call returns.
#pragma once

#include "cuda/ptx/target.cuh"

namespace ak {

// Out of bounds it writes zeros, and does not touch `from`.
DEVICE void cp_async(void *to, const void *from, bool in_bounds) {
#if AK_BEFORE_SM80
    *static_cast<uint4 *>(to) = in_bounds ? *static_cast<const uint4 *>(from) : uint4{};
#else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
                 "r"(in_bounds ? 16 : 0)
                 : "memory");
#endif
}

// For data that is read only once, with a hint to prefetch into L2. It copies the first `bytes`, a multiple of 2, and
// writes zeros after them. Without `predicate` it does nothing.
DEVICE void cp_async_streaming(void *to, const void *from, int bytes, bool predicate = true) {
#if AK_BEFORE_SM80
    if (!predicate) return;
    uint4 chunk = bytes == sizeof chunk ? *static_cast<const uint4 *>(from) : uint4{};
    *static_cast<uint4 *>(to) = chunk;
    if (bytes == sizeof chunk) return;
    rolled_for (int i = 0; i < bytes / 2; i++) static_cast<uint16_t *>(to)[i] = static_cast<const uint16_t *>(from)[i];
#else
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" ::"r"(
            smem_address(to)),
        "l"(from), "r"(bytes), "r"(int{predicate})
        : "memory");
#endif
}

// Makes a group of the copies since the last commit.
DEVICE void cp_async_commit() {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the `pending` newest groups, 0 or 1, are in flight. The instruction takes only a constant.
DEVICE void cp_async_wait(int pending) {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (pending < 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

// Waits for every copy, committed or not.
DEVICE void cp_async_wait_all() {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Fetches a line into L1, ahead of a plain load.
DEVICE void prefetch(const void *address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// The same into L2 alone.
DEVICE void prefetch_l2(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

} // namespace ak
