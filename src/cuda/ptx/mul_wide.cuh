// The product of two words, as two words.
#pragma once

#include "cuda/ptx/instructions.cuh"

namespace ak {

struct Product {
    uint32_t low, high;
};

// mul.wide.u32
DEVICE Product mul_wide(uint32_t a, uint32_t b) {
    Product product;
    asm("{ .reg .b64 both; mul.wide.u32 both, %2, %3; mov.b64 {%0, %1}, both; }"
        : "=r"(product.low), "=r"(product.high)
        : "r"(a), "r"(b));
    return product;
}

} // namespace ak
