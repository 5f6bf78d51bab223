// NVIDIA's own kernels. Each operator lists them before the generic kernels of the same kind.
#pragma once

#include "core/registry.h"

namespace ak::sm90 {

const ak_kernel_family *prefill_fp8();
const ak_kernel_family *prefill_f16();
const ak_kernel_family *prefill_bf16();
const ak_kernel_family *mla_kernels();
const ak_kernel_family *fused_backward_f16();
const ak_kernel_family *fused_backward_bf16();
const ak_kernel_family *backward_f16();
const ak_kernel_family *backward_bf16();
const ak_kernel_family *scan_bf16();
const ak_kernel_family *delta_scan_f16();
const ak_kernel_family *delta_scan_bf16();

} // namespace ak::sm90

// Each list is of families, with a comma after every one.
#if AK_HAS_SM90
#define AK_VENDOR_DELTA_SCAN sm90::delta_scan_f16(), sm90::delta_scan_bf16(),
#define AK_VENDOR_PREFILL sm90::prefill_fp8(), sm90::prefill_f16(), sm90::prefill_bf16(), sm90::mla_kernels(),
#define AK_VENDOR_BACKWARD                                                                                             \
    sm90::fused_backward_f16(), sm90::fused_backward_bf16(), sm90::backward_f16(), sm90::backward_bf16(),
#define AK_VENDOR_SSD_SCAN sm90::scan_bf16(),
#else
#define AK_VENDOR_DELTA_SCAN
#define AK_VENDOR_PREFILL
#define AK_VENDOR_BACKWARD
#define AK_VENDOR_SSD_SCAN
#endif
#define AK_VENDOR_DECODE
#define AK_VENDOR_SSD_STEP
