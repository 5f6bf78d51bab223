// AVX-512, with AMX's tiles beside it.
#pragma once

#include "cpu/amx/instructions.h"

#define AK_HAS_TILES
