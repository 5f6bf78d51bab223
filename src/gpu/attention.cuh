// The host side of the shared kernels.
#pragma once

namespace ak {

ak_status load_shared_kernels(const ak_device &device, ak_error *error);
ak_plan plan_shared_attention(const ak_device &device, const ak_attention &problem);
ak_status run_shared_attention(const ak_call &call, const ak_attention &problem);

} // namespace ak
