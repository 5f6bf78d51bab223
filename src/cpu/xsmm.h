// The f32 products from libxsmm, where the build has found it.
#pragma once

#include "cpu/kernels.h"

// NULL for our own products, and in a build without libxsmm.
ak_gemm *ak_choose_gemm(ak_products products);
