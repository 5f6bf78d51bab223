#pragma once

#include "dispatch/tensor.h"

// Checks all that can be checked without reading a tensor, and turns the arguments into a problem.
ak_status ak_make_attention(const ak_attention_args *args, ak_operands *operands, ak_attention *problem);
