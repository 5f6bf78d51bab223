#pragma once

#include "core/backend.h"

// Loads libattnkit_<name>.so from the folder that holds this library, for good.
ak_status ak_open_module(const char *name, ak_device *device, const ak_backend_table **table);
