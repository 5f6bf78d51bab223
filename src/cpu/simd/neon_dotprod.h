// NEON with its dot products of bytes, which ARMv8.2 added.
#pragma once

#include "cpu/simd/neon.h"
