// Attention in float64, one row at a time, straight from the definition. It shares no code with the library.
#pragma once

#include "arena.h"

typedef struct sequence {
    int b;
    int q_start, q_rows, q_length; // q_rows counts the padding rows too
    int kv_start, kv_rows, kv_length;
} sequence;

int sequence_count(const ak_attention_args *args);
sequence sequence_at(const ak_attention_args *args, int b);
int q_head_count(const ak_attention_args *args);

// Where row i of q, out or lse lies, and row j of k or v.
char *query_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int i, int head);
char *key_row(const ak_attention_args *args, const ak_tensor *t, sequence s, int j, int head);

int kv_head_of(const ak_attention_args *args, int head);
double per_head(const ak_tensor *t, int head, double absent);
double product_scale(const ak_attention_args *args, int kv_head);
// -inf for a hidden key. `slope` gets its derivative against q . k.
double score(const ak_attention_args *args, sequence s, int head, int i, int j, const double *q, double *slope);
// What dropout and v_scale multiply a weight by.
double value_gain(const ak_attention_args *args, int b, int head, int i, int j);
// The relative error that is allowed in a result of this type.
double tolerance(const ak_attention_args *args, ak_type result);

// How far a stored row of out and its lse are from the truth, as a share of what the types allow. Above 1 is wrong.
double row_error(const ak_attention_args *args, sequence s, int i, int head);
