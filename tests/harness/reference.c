#include "sparse.h"

#include <math.h>
#include <stdlib.h>

typedef struct expected_row {
    double out[AK_MAX_HEAD_SIZE], lse;
    double noise; // the norm that out would have if its terms never cancelled, which rounding errors scale with
} expected_row;

static int entry(const ak_tensor *t, int i, int absent) { return t->data ? (int)value_at(t, i, 0, 0, 0) : absent; }
double per_head(const ak_tensor *t, int head, double absent) { return t->data ? value_at(t, head, 0, 0, 0) : absent; }
static int last_extent(const ak_tensor *t) { return (int)t->shape[t->rank - 1]; }

static double per_token(const ak_tensor *t, int b, int start, int i, double absent) {
    if (!t->data) return absent;
    return t->rank == 1 ? value_at(t, start + i, 0, 0, 0) : value_at(t, b, i, 0, 0);
}

int sequence_count(const ak_attention_args *a) {
    return (int)(a->cu_seqlens_q.data ? a->cu_seqlens_q.shape[0] - 1 : a->q.shape[0]);
}

int q_head_count(const ak_attention_args *a) { return (int)a->q.shape[a->q.rank - 2]; }

sequence sequence_at(const ak_attention_args *a, int b) {
    sequence s = {.b = b, .q_start = entry(&a->cu_seqlens_q, b, 0), .kv_start = entry(&a->cu_seqlens_k, b, 0)};
    s.q_rows = entry(&a->cu_seqlens_q, b + 1, (int)a->q.shape[1]) - s.q_start;
    s.q_length = entry(&a->q_lengths, b, s.q_rows);
    s.kv_rows = entry(&a->cu_seqlens_k, b + 1, (int)a->k.shape[1]) - s.kv_start;
    s.kv_length = entry(&a->kv_lengths, b, s.kv_rows);
    return s;
}

char *query_row(const ak_attention_args *a, const ak_tensor *t, sequence s, int i, int head) {
    return a->cu_seqlens_q.data ? address_of(t, s.q_start + i, head, 0, 0) : address_of(t, s.b, i, head, 0);
}

char *key_row(const ak_attention_args *a, const ak_tensor *t, sequence s, int j, int head) {
    if (a->page_table.data)
        return address_of(t, (int64_t)value_at(&a->page_table, s.b, j / t->shape[1], 0, 0), j % t->shape[1], head, 0);
    return a->cu_seqlens_k.data ? address_of(t, s.kv_start + j, head, 0, 0) : address_of(t, s.b, j, head, 0);
}

static bool bounds(int side, int has_side) { return side > 0 || (side == 0 && has_side); }

static bool positions_allow(const ak_attention_args *a, double pq, double pk) {
    if (a->causal && pk > pq) return false;
    if (a->causal_block && floor(pk / a->causal_block) > floor(pq / a->causal_block)) return false;
    if (bounds(a->window_left, a->has_window_left) && pk < pq - a->window_left) return false;
    if (bounds(a->window_right, a->has_window_right) && pk > pq + a->window_right) return false;
    return !a->chunk || floor(pk / a->chunk) == floor(pq / a->chunk);
}

static bool tensors_allow(const ak_attention_args *a, sequence s, int head, int i, int j) {
    double q_segment = per_token(&a->q_segment_ids, s.b, s.q_start, i, 0);
    if (q_segment < 0 || q_segment != per_token(&a->kv_segment_ids, s.b, s.kv_start, j, 0)) return false;
    if (per_token(&a->q_valid, s.b, s.q_start, i, 1) == 0 || per_token(&a->kv_valid, s.b, s.kv_start, j, 1) == 0)
        return false;
    if (j >= per_token(&a->key_limits, s.b, s.q_start, i, INFINITY)) return false;
    if (!sparsity_allows(a, s.b, head, i, j)) return false;
    return !a->mask.data || value_at(&a->mask, s.b, head, i, j) != 0;
}

int kv_head_of(const ak_attention_args *a, int head) {
    return head / (q_head_count(a) / (int)a->k.shape[a->k.rank - 2]);
}

double product_scale(const ak_attention_args *a, int kv_head) {
    return per_head(&a->k_scale, kv_head, 1) *
           (a->has_scale || a->scale != 0 ? a->scale : 1 / sqrt(last_extent(&a->q)));
}

static bool is_kept(const ak_attention_args *a, int b, int head, int i, int j) {
    uint64_t key = a->seed;
    for (int half = 0; half < 2; half++) key += (uint64_t)(uint32_t)entry(&a->seed_offset, half, 0) << 32 * half;
    uint32_t x[] = {(uint32_t)j / 8, (uint32_t)i, (uint32_t)head, (uint32_t)b};
    for (uint32_t round = 0; round < 10; round++) {
        uint64_t products[] = {x[2] * UINT64_C(3449720151), x[0] * UINT64_C(3528531795)};
        uint32_t keys[] = {(uint32_t)key + round * 2654435769u, (uint32_t)(key >> 32) + round * 3144134277u};
        for (int n = 0; n < 2; n++)
            x[2 * n] = (uint32_t)(products[n] >> 32) ^ keys[n] ^ x[2 * n + 1], x[2 * n + 1] = (uint32_t)products[n];
    }
    return (uint16_t)(x[j % 8 / 2] >> j % 2 * 16) / 65536.0 >= a->dropout;
}

double value_gain(const ak_attention_args *a, int b, int head, int i, int j) {
    if (a->dropout > 0 && !is_kept(a, b, head, i, j)) return 0;
    return per_head(&a->v_scale, kv_head_of(a, head), 1) / (1.0 - a->dropout);
}

double score(const ak_attention_args *a, sequence s, int head, int i, int j, const double *q, double *slope) {
    double default_pq = (double)i + a->q_offset + (a->align == AK_ALIGN_END ? s.kv_length - s.q_length : 0);
    double pq = per_token(&a->q_positions, s.b, s.q_start, i, default_pq);
    double pk = per_token(&a->kv_positions, s.b, s.kv_start, j, j);
    if (!positions_allow(a, pq, pk) || !tensors_allow(a, s, head, i, j)) return -INFINITY;
    double bias = a->bias.data ? value_at(&a->bias, s.b, head, i, j) : 0;
    if (bias == -INFINITY) return -INFINITY;

    int size = last_extent(&a->q), kv_head = kv_head_of(a, head);
    double k[AK_MAX_HEAD_SIZE];
    decode_row((ak_type)a->k.type, key_row(a, &a->k, s, j, kv_head), size, k);
    double x = dot(q, k, size) * (*slope = product_scale(a, kv_head));
    if (a->softcap > 0) *slope /= pow(cosh(x / a->softcap), 2), x = a->softcap * tanh(x / a->softcap);
    return x + per_head(&a->bias_scale, head, 1) * bias - per_head(&a->alibi_slopes, head, 0) * fabs(pq - pk);
}

static expected_row expect_row(const ak_attention_args *a, sequence s, int i, int head) {
    expected_row row = {.lse = -INFINITY};
    if (i >= s.q_length) return row;
    double q[AK_MAX_HEAD_SIZE], v[AK_MAX_HEAD_SIZE], *scores = calloc((size_t)s.kv_length + 1, sizeof *scores);
    decode_row((ak_type)a->q.type, query_row(a, &a->q, s, i, head), last_extent(&a->q), q);
    double max = scores[s.kv_length] = per_head(&a->sinks, head, -INFINITY), total = 0;
    for (int j = 0; j < s.kv_length; j++) max = fmax(max, scores[j] = score(a, s, head, i, j, q, &(double){0}));
    for (int j = 0; j <= s.kv_length && max > -INFINITY; j++) total += exp(scores[j] - max);
    row.lse = max + log(total);

    int size = last_extent(&a->v), kv_head = kv_head_of(a, head);
    for (int j = 0; j < s.kv_length; j++) {
        if (scores[j] == -INFINITY) continue;
        double weight = exp(scores[j] - max) / total * value_gain(a, s.b, head, i, j);
        decode_row((ak_type)a->v.type, key_row(a, &a->v, s, j, kv_head), size, v);
        for (int d = 0; d < size; d++) row.out[d] += weight * v[d];
        row.noise += weight * weight * dot(v, v, size);
    }
    row.noise = sqrt(row.noise);
    free(scores);
    return row;
}

double tolerance(const ak_attention_args *a, ak_type result) {
    static const double of_type[] = {[AK_F32] = 1e-4, [AK_F16] = 2e-3, [AK_BF16] = 1e-2};
    int compute_type = a->compute_type ? a->compute_type : a->q.type;
    bool rounds_operands = a->q.type != compute_type || a->k.type != compute_type || a->v.type != compute_type;
    return fmax(of_type[result], of_type[compute_type] * (rounds_operands && compute_type != AK_F32 ? 3 : 1));
}

double row_error(const ak_attention_args *a, sequence s, int i, int head) {
    const double f16_step = 6e-8; // the spacing of the smallest numbers, where relative error loses its meaning
    expected_row expected = expect_row(a, s, i, head);
    double got[AK_MAX_HEAD_SIZE], difference = 0, norm = 0, lse_error = 0;
    int size = last_extent(&a->v);
    decode_row((ak_type)a->out.type, query_row(a, &a->out, s, i, head), size, got);
    for (int d = 0; d < size; d++) {
        difference += (got[d] - expected.out[d]) * (got[d] - expected.out[d]);
        norm += expected.out[d] * expected.out[d];
    }
    double relative = tolerance(a, (ak_type)a->out.type);
    double allowed = relative * fmax(sqrt(norm), expected.noise) + (expected.noise > 0 ? f16_step * size : 0);
    double out_error = difference == 0 ? 0 : sqrt(difference) / allowed;
    if (a->lse.data) {
        double lse = *(const float *)query_row(a, &a->lse, s, i, head);
        lse_error = lse == expected.lse ? 0 : fabs(lse - expected.lse) / (relative + 1e-6 * fabs(expected.lse));
    }
    return isnan(out_error + lse_error) ? INFINITY : fmax(out_error, lse_error);
}
