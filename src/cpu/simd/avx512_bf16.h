// AVX-512 with its dot products: BF16 for pairs of bf16, and VNNI for groups of four bytes.
#pragma once

#include "cpu/simd/avx512.h"

#define AK_HAS_AVX512_BF16
