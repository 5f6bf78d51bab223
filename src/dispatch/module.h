#pragma once

#include "core/backend.h"

// Loads libattnkit_<name>.so from the folder that holds this library, for good.
ak_status ak_load_module(const char *name, const ak_backend_table **table);
