// A backward pass in float64, one pair at a time, from the out and lse that the arguments hold.
#pragma once

#include "reference.h"

// The arena keeps a twin of the struct for on_device.
ak_gradient_args *arena_gradients(arena *a);

// Makes the forward call, and then the backward one.
ak_status arena_both_passes(const arena *a, const ak_attention_args *args);

// As row_error, for a row of dq, and for one of dk and dv.
double query_gradient_error(const ak_attention_args *args, sequence s, int i, int head);
double key_gradient_error(const ak_attention_args *args, sequence s, int j, int kv_head);

// Of all gradients; infinite if anything else in their buffers changed. It wipes dq, dk and dv.
double worst_gradient_error(const arena *a, const ak_attention_args *args);
