// An attention call whose tensors lie in an arena: finding its rows, and making it on the arena's device.
#pragma once

#include "arena.h"

// One sequence of the batch. The starts are offsets into a packed (varlen) batch, and otherwise 0.
typedef struct sequence {
    int b;
    int q_start, kv_start;
    int q_rows, kv_rows;     // with padding
    int q_length, kv_length; // without it
} sequence;

int sequence_count(const ak_attention_args *args);
sequence sequence_at(const ak_attention_args *args, int b);
// The KV head that a query head reads under GQA.
int kv_head_of(const ak_attention_args *args, int head);

// Where row i of q, out or lse lies, and row j of k or v.
char *query_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int i, int head);
char *key_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int j, int kv_head);
bool is_in_hidden_page(const ak_attention_args *args, int b, int j);

// These structs are allocated in pairs, so that on_device has a place for the version that points at the device.
ak_gradient_args *arena_gradients(arena *a);
ak_layout_args *arena_layout(arena *a, int q_block, int kv_block);

// The same arguments, pointing at the device's copies.
ak_attention_args on_device(const arena *a, ak_attention_args args);

typedef ak_status attention_entry(const ak_context *context, const ak_attention_args *args);
// Each of these uploads, calls and downloads.
ak_status arena_call(const arena *a, attention_entry *entry, const ak_context *context, const ak_attention_args *args);
// The backward pass if the arguments have gradients, and otherwise the forward one.
ak_status arena_attention(const arena *a, const ak_attention_args *args);
// The forward pass, and then the backward one.
ak_status arena_both_passes(const arena *a, const ak_attention_args *args);
