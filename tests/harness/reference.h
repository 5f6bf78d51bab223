// Attention in float64, one row at a time, straight from the definition. It shares no code with the library.
#pragma once

#include "arena.h"

typedef struct sequence {
    int b;
    int q_start, q_rows, q_length; // q_rows counts the padding rows too
    int kv_start, kv_length;
} sequence;

int sequence_count(const ak_attention_args *args);
sequence sequence_at(const ak_attention_args *args, int b);
int q_head_count(const ak_attention_args *args);

// Where row i of q, out or lse lies, and row j of k or v.
char *query_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int i, int head);
char *key_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int j, int head);

// How far a stored row of out and its lse are from the truth, as a share of what the types allow. Above 1 is wrong.
double row_error(const ak_attention_args *args, sequence s, int i, int head);
