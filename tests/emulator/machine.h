// A GPU on one host thread, with a fiber for each lane. Blocks run one after another, and so do the warps of a block
// from barrier to barrier, in either order. That is the schedule under which a missing barrier hurts most.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr size_t kMostSharedBytes = 256 << 10;

// The GPU that EMULATED_GPU names.
struct Gpu {
    const char *name;
    int lanes, shared_bytes;
};
const Gpu &gpu();

[[noreturn]] void fault(const char *reason);

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*kernel)(const void *), const void *argument);

// Waits for the whole warp, and runs the instruction once over all lanes' operands.
void meet(void (*instruction)(void *const *operands), void *own);
void barrier();

// A copy spoils its target at once, and lands only when its thread waits for it.
void start_copy(void *to, const void *from, int count);
void close_batch();
void await_batches(int later);

void *allocate(size_t bytes);
void release(void *memory);
bool is_device_memory(const void *address);

} // namespace emulator
