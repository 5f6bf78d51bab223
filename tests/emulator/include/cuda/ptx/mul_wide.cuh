// Stands in for src/cuda/ptx/mul_wide.cuh.
#pragma once

#include <cstdint>

namespace ak {

struct Product {
    uint32_t low, high;
};

inline Product mul_wide(uint32_t a, uint32_t b) { return {a * b, static_cast<uint32_t>(uint64_t{a} * b >> 32)}; }

} // namespace ak
