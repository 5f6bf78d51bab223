// The HIP module. The width of a wave shapes launches too, so gpu/ is compiled once for each, in a namespace of its
// own.
#include "core/backend.h"

// A build may lack either.
namespace ak_wave64 {
__attribute__((weak)) const ak_backend_table *backend_table();
}
namespace ak_wave32 {
__attribute__((weak)) const ak_backend_table *backend_table();
}

extern "C" AK_API const ak_backend_table *ak_module_table(int family) {
    decltype(&ak_wave64::backend_table) families[] = {ak_wave64::backend_table, ak_wave32::backend_table};
    for (auto table : families)
        if (table && !family--) return table();
    return nullptr;
}
