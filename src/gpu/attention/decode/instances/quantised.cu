// Decode over fp8, q8_0 and q4_0 caches.
#include AK_VENDOR_HEADER

#include "gpu/attention/decode/instances/instances.cuh"

namespace ak::decode {

const ak_kernel_family *quantised_kernels() {
#if AK_HAS_DECODE_READERS
    static const KernelFamily family{
        instance<Quantised<64>>(AK_DECODE_NAME("quantised-d64")),
        instance<Quantised<128>>(AK_DECODE_NAME("quantised-d128")),
        instance<QuantisedWithOptions<128>>(AK_DECODE_NAME("quantised-d128-options")),
        instance<Quantised<256>>(AK_DECODE_NAME("quantised-d256")),
        instance<QuantisedWithOptions<256>>(AK_DECODE_NAME("quantised-d256-options")),
        instance<QuantisedWithOptions<576>>(AK_DECODE_NAME("quantised-d576-options")),
    };
#else
    static const ak_kernel_family family = {};
#endif
    return &family;
}

} // namespace ak::decode
