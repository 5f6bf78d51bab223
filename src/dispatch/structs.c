#include "dispatch/structs.h"

#include "dispatch/status.h"

// No argument struct will come near this, so a larger size is an uninitialised field.
enum { LARGEST_STRUCT = 1 << 16 };

ak_status ak_read_args(void *copy, size_t size, const void *args) {
    AK_REQUIRE(args, "args is NULL");
    uint64_t given;
    memcpy(&given, args, sizeof given);
    AK_REQUIRE(given >= sizeof given && given <= LARGEST_STRUCT && given % sizeof given == 0,
               "struct_size is %" PRIu64 "; expected the size of the struct, %zu in this version", given, size);
    for (size_t i = size; i < given; i++)
        if (((const char *)args)[i])
            return AK_REFUSE(AK_UNSUPPORTED,
                             "struct_size is %" PRIu64 " and byte %zu is set; attnkit %s knows only %zu", given, i,
                             AK_VERSION, size);
    size_t known = given < size ? given : size;
    memcpy(copy, args, known);
    memset((char *)copy + known, 0, size - known);
    return AK_OK;
}

ak_status ak_check_reserved(int32_t reserved) {
    if (!reserved) return AK_OK;
    return AK_REFUSE(AK_UNSUPPORTED, "reserved is %d; attnkit %s knows only 0", reserved, AK_VERSION);
}
