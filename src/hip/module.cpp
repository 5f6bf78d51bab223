// The HIP module. The width of a wave shapes launches too, so gpu/ is compiled once for each, in a namespace of its
// own. AK_FAMILIES lists those of this build.
#include "core/backend.h"

namespace ak_wave64 {
const ak_backend_table *backend_table();
}
namespace ak_wave32 {
const ak_backend_table *backend_table();
}

extern "C" AK_API const ak_backend_table *ak_hip_tables(int family) {
    decltype(&ak_wave64::backend_table) families[] = {AK_FAMILIES, nullptr};
    return families[family] ? families[family]() : nullptr;
}
