// The backward pass in float64, one pair of query and key at a time:
//   P = exp(S - lse),  delta = dO . O - dlse,  dS = P * (dO . V - delta)
//   dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO
// Each value comes with a magnitude: what it would be if its terms never cancelled, which rounding errors scale with.
#include "gradients.h"

#include "score.h"

#include <math.h>
#include <stdlib.h>

typedef struct vector {
    double values[AK_MAX_BACKWARD_SIZE];
    double squares[AK_MAX_BACKWARD_SIZE]; // of the values
    double squared_norm;
    int size;
} vector;

typedef struct query {
    query_index at;
    vector q, dout;
    double lse;
    double delta, delta_magnitude;
} query;

typedef struct key {
    int j;
    vector k, v;
} key;

typedef struct pair {
    double weight; // P, with dropout and v_scale, as it multiplies the stored value
    double ds, ds_magnitude;
    double dqk, dqk_magnitude; // the gradient of q . k
} pair;

// The expected row of dq, dk or dv.
typedef struct row_sum {
    double values[AK_MAX_BACKWARD_SIZE];
    double noise;           // the sum of its terms' squared magnitudes
    double operand_squares; // the sum of the squared norms of the rows that it adds up
} row_sum;

typedef struct scalar_sum {
    double value, noise;
} scalar_sum;

// The expected dsinks or dbias, which sums along each axis of extent 1.
typedef struct parameter_sums {
    const ak_tensor *given;
    int64_t shape[AK_MAX_RANK];
    int64_t count;
    scalar_sum *sums;
} parameter_sums;

// ---- One pair ----

static void read_vector(vector *to, const ak_tensor *t, const char *row) {
    to->size = row_size(t);
    read_row(t, row, to->values);
    for (int d = 0; d < to->size; d++) to->squares[d] = to->values[d] * to->values[d];
    to->squared_norm = dot(to->values, to->values, to->size);
}

static double product(const vector *x, const vector *y) { return dot(x->values, y->values, x->size); }

static double product_magnitude(const vector *x, const vector *y) { return sqrt(dot(x->squares, y->squares, x->size)); }

static void read_query(query *to, const ak_attention_args *a, sequence s, query_index at) {
    const ak_gradient_args *g = a->gradients;
    vector out;
    to->at = at;
    read_vector(&to->q, &a->q, query_row(a, &a->q, s, at.i, at.head));
    read_vector(&out, &a->out, query_row(a, &a->out, s, at.i, at.head));
    read_vector(&to->dout, &g->dout, query_row(a, &g->dout, s, at.i, at.head));
    to->lse = *(const float *)query_row(a, &a->lse, s, at.i, at.head);
    to->delta = product(&out, &to->dout);
    if (g->dlse.data) to->delta -= *(const float *)query_row(a, &g->dlse, s, at.i, at.head);
    to->delta_magnitude = product_magnitude(&out, &to->dout) + fabs(to->delta);
}

static void read_key(key *to, const ak_attention_args *a, sequence s, int j, int kv_head) {
    to->j = j;
    read_vector(&to->k, &a->k, key_row(a, &a->k, s, j, kv_head));
    read_vector(&to->v, &a->v, key_row(a, &a->v, s, j, kv_head));
}

// The key must be visible to the query.
static pair pair_of(const ak_attention_args *a, sequence s, int kv_head, const query *q, const key *k) {
    double scale = qk_scale(a, s.b, kv_head);
    score x = score_of(a, &s, q->at.head, q->at.i, k->j, product(&q->q, &k->k) * scale);
    if (x.value == -INFINITY) return (pair){0};
    double p = exp(x.value - q->lse);
    double dp = product(&q->dout, &k->v);
    double dp_magnitude = product_magnitude(&q->dout, &k->v) + fabs(dp);

    pair result;
    result.weight = p * kv_scale_at(&a->v_scale, s.b, kv_head) * dropout_factor(a, s.b, q->at.head, q->at.i, k->j);
    result.ds = result.weight * dp - p * q->delta;
    result.ds_magnitude = fabs(result.weight) * dp_magnitude + p * q->delta_magnitude;
    result.dqk = result.ds * x.slope * scale;
    result.dqk_magnitude = result.ds_magnitude * fabs(scale); // at the softcap's steepest
    return result;
}

// ---- Sums and their errors ----

static void add_term(row_sum *sum, double factor, double magnitude, const vector *row) {
    add_scaled(sum->values, factor, row->values, row->size);
    sum->noise += magnitude * magnitude * row->squared_norm;
    sum->operand_squares += row->squared_norm;
}

static double sum_error(const ak_attention_args *a, const row_sum *expected, const ak_tensor *t, const char *row) {
    int size = row_size(t);
    double squared_norm = dot(expected->values, expected->values, size);
    double allowed = tolerance(a, (ak_type)t->type) * sqrt(fmax(squared_norm, expected->noise));
    // Tiny weights and results are f16's subnormals, whose error is absolute.
    if (expected->operand_squares > 0) allowed += 1e-7 * (sqrt(expected->operand_squares) + size);
    return error_ratio(row_distance((ak_type)t->type, row, expected->values, size), allowed);
}

static parameter_sums sums_for(const ak_tensor *t) {
    parameter_sums result = {.given = t, .count = t->data ? 1 : 0};
    for (int axis = 0; axis < AK_MAX_RANK; axis++) {
        result.shape[axis] = axis < t->rank ? t->shape[axis] : 1;
        result.count *= result.shape[axis];
    }
    result.sums = calloc((size_t)result.count + 1, sizeof *result.sums);
    return result;
}

static void add_to_parameter(const parameter_sums *to, const int *index, double value, double magnitude) {
    if (!to || !to->count) return;
    int64_t n = 0;
    for (int axis = 0; axis < AK_MAX_RANK; axis++) n = n * to->shape[axis] + index[axis] % to->shape[axis];
#pragma omp atomic
    to->sums[n].value += value;
#pragma omp atomic
    to->sums[n].noise += magnitude * magnitude + 1e-20;
}

// A single entry's error has no row to even it out, so it is allowed three times as much.
static double parameter_error(const ak_attention_args *a, const parameter_sums *expected) {
    const int64_t *shape = expected->shape;
    double worst = 0;
    for (int64_t n = 0; n < expected->count; n++) {
        int64_t row = n / shape[3];
        int64_t plane = row / shape[2];
        double got = value_at(expected->given, plane / shape[1], plane % shape[1], row % shape[2], n % shape[3]);
        scalar_sum sum = expected->sums[n];
        double allowed = 3 * tolerance(a, AK_F32) * fmax(fabs(sum.value), sqrt(sum.noise));
        worst = fmax(worst, error_ratio(fabs(got - sum.value), allowed));
    }
    return worst;
}

// ---- Rows of dq, and of dk and dv ----

// The worst error of some rows of dq that share a KV head. Their terms go into dsinks and dbias, unless those are NULL.
static double dq_error(const ak_attention_args *a, sequence s, const query_index *rows, int count,
                       const parameter_sums *dsinks, const parameter_sums *dbias) {
    int kv_head = kv_head_of(a, rows[0].head);
    query queries[REFERENCE_ROWS];
    row_sum dq[REFERENCE_ROWS] = {0};
    int unpadded = 0; // padding rows come last
    for (int n = 0; n < count; n++) {
        if (rows[n].i >= s.q_length) break;
        unpadded++;
        read_query(&queries[n], a, s, rows[n]);
        double p_sink = exp(entry_or(&a->sinks, rows[n].head, 0) - queries[n].lse);
        add_to_parameter(dsinks, (int[AK_MAX_RANK]){rows[n].head}, -p_sink * queries[n].delta,
                         p_sink * queries[n].delta_magnitude);
    }
    for (int j = 0; j < s.kv_length; j++) {
        key k;
        bool has_key = false;
        for (int n = 0; n < unpadded; n++) {
            if (!is_visible(a, &s, rows[n].head, rows[n].i, j)) continue;
            if (!has_key) read_key(&k, a, s, j, kv_head);
            has_key = true;
            pair p = pair_of(a, s, kv_head, &queries[n], &k);
            add_term(&dq[n], p.dqk, p.dqk_magnitude, &k.k);
            double bias_scale = entry_or(&a->bias_scale, rows[n].head, 1);
            add_to_parameter(dbias, (int[]){s.b, rows[n].head, rows[n].i, j}, bias_scale * p.ds,
                             bias_scale * p.ds_magnitude);
        }
    }
    const ak_tensor *given = &a->gradients->dq;
    double worst = 0;
    for (int n = 0; n < count; n++) {
        worst = fmax(worst, sum_error(a, &dq[n], given, query_row(a, given, s, rows[n].i, rows[n].head)));
    }
    return worst;
}

// The worst error of `count` rows of dk and dv, from key `first`.
static double dk_dv_error(const ak_attention_args *a, sequence s, int kv_head, int first, int count) {
    key keys[REFERENCE_ROWS];
    row_sum dk[REFERENCE_ROWS] = {0};
    row_sum dv[REFERENCE_ROWS] = {0};
    int unpadded = (int)fmin(count, s.kv_length - first);
    for (int n = 0; n < unpadded; n++) read_key(&keys[n], a, s, first + n, kv_head);

    int group = head_count(&a->q) / head_count(&a->k);
    for (int row = 0; row < group * s.q_length; row++) {
        query_index at = {.i = row % s.q_length, .head = kv_head * group + row / s.q_length};
        query q;
        bool has_query = false;
        for (int n = 0; n < unpadded; n++) {
            if (!is_visible(a, &s, at.head, at.i, first + n)) continue;
            if (!has_query) read_query(&q, a, s, at);
            has_query = true;
            pair p = pair_of(a, s, kv_head, &q, &keys[n]);
            add_term(&dk[n], p.dqk, p.dqk_magnitude, &q.q);
            add_term(&dv[n], p.weight, p.weight, &q.dout);
        }
    }
    const ak_gradient_args *g = a->gradients;
    double worst = 0;
    for (int n = 0; n < count; n++) {
        worst = fmax(worst, sum_error(a, &dk[n], &g->dk, key_row(a, &g->dk, s, first + n, kv_head)));
        worst = fmax(worst, sum_error(a, &dv[n], &g->dv, key_row(a, &g->dv, s, first + n, kv_head)));
    }
    return worst;
}

double query_gradient_error(const ak_attention_args *args, sequence s, int i, int head) {
    return dq_error(args, s, &(query_index){.i = i, .head = head}, 1, NULL, NULL);
}

double key_gradient_error(const ak_attention_args *args, sequence s, int j, int kv_head) {
    return dk_dv_error(args, s, kv_head, j, 1);
}

double worst_gradient_error(const arena *a, const ak_attention_args *args) {
    const ak_gradient_args *g = args->gradients;
    parameter_sums dsinks = sums_for(&g->dsinks);
    parameter_sums dbias = sums_for(&g->dbias);
    int heads = head_count(&args->q);
    int kv_heads = head_count(&args->k);
    double worst = 0;
    for (int b = 0; b < sequence_count(args); b++) {
        sequence s = sequence_at(args, b);
        int group_rows = heads ? s.q_rows * (heads / kv_heads) : 0;
#pragma omp parallel for collapse(2) schedule(dynamic) reduction(max : worst)
        for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
            for (int first = 0; first < group_rows; first += REFERENCE_ROWS) {
                query_index rows[REFERENCE_ROWS];
                int count = list_queries(args, s, kv_head, first, rows);
                worst = fmax(worst, dq_error(args, s, rows, count, &dsinks, &dbias));
                for (int n = 0; n < count; n++) wipe_row(&g->dq, query_row(args, &g->dq, s, rows[n].i, rows[n].head));
            }
        }
#pragma omp parallel for collapse(2) schedule(dynamic) reduction(max : worst)
        for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
            for (int first = 0; first < s.kv_rows; first += REFERENCE_ROWS) {
                int count = (int)fmin(REFERENCE_ROWS, s.kv_rows - first);
                worst = fmax(worst, dk_dv_error(args, s, kv_head, first, count));
                for (int j = first; j < first + count; j++) {
                    wipe_row(&g->dk, key_row(args, &g->dk, s, j, kv_head));
                    wipe_row(&g->dv, key_row(args, &g->dv, s, j, kv_head));
                }
            }
        }
    }
    worst = fmax(worst, fmax(parameter_error(args, &dsinks), parameter_error(args, &dbias)));
    free(dsinks.sums);
    free(dbias.sums);
    return is_wiped(a, &g->dq) && is_wiped(a, &g->dk) && is_wiped(a, &g->dv) ? worst : INFINITY;
}
