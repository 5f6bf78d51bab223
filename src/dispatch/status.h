// How dispatch refuses a call.
#pragma once

#include "core/error.h"

#include <inttypes.h>

ak_error *ak_thread_error(void);

#define AK_REFUSE(status, ...) AK_FAIL(ak_thread_error(), status, __VA_ARGS__)

#define AK_REQUIRE(condition, ...)                                                                                     \
    do {                                                                                                               \
        if (!(condition)) return AK_REFUSE(AK_INVALID, __VA_ARGS__);                                                   \
    } while (0)
