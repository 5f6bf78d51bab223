// The host side of the Hopper kernels.
#pragma once

#include "cuda/platform.cuh"

namespace ak::sm90 {

ak_status load_kernels(ak_error *error);
bool serves(const ak_attention &problem);
ak_plan plan_attention(const ak_device &device, const ak_attention &problem);
ak_status run_attention(const ak_call &call, const ak_attention &problem);

} // namespace ak::sm90
