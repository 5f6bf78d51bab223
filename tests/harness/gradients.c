#include "gradients.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef double vector[AK_MAX_BACKWARD_SIZE];

typedef struct query {
    vector q, dout;
    double lse, delta, delta_size;
} query;

// A size is what a value would be if its terms never cancelled, which rounding errors scale with.
typedef struct pair {
    double weight; // as it multiplies the stored value
    double ds, size;
    double slope; // of the score against q . k
} pair;

typedef struct sums {
    vector values;
    double noise, operands; // sums of squares
} sums;

ak_gradient_args *arena_gradients(arena *a) {
    ak_gradient_args *g = arena_struct(a, 2 * sizeof *g);
    g->struct_size = sizeof *g;
    return g;
}

ak_status arena_both_passes(const arena *a, const ak_attention_args *args) {
    ak_attention_args forward = *args;
    forward.gradients = NULL;
    ak_status status = arena_attention(a, &forward);
    return status ? status : arena_attention(a, args);
}

static int width(const ak_tensor *t) { return (int)t->shape[t->rank - 1]; }
static void decode(const ak_tensor *t, const char *row, double *to) { decode_row((ak_type)t->type, row, width(t), to); }

static double sized_dot(const double *a, const double *b, int count, double *size) {
    vector terms;
    for (int d = 0; d < count; d++) terms[d] = a[d] * b[d];
    *size = sqrt(dot(terms, terms, count));
    return dot(a, b, count);
}

static void read_query(query *to, const ak_attention_args *a, sequence s, int i, int head) {
    const ak_gradient_args *g = a->gradients;
    vector out;
    decode(&a->q, query_row(a, &a->q, s, i, head), to->q);
    decode(&a->out, query_row(a, &a->out, s, i, head), out);
    decode(&g->dout, query_row(a, &g->dout, s, i, head), to->dout);
    to->lse = *(const float *)query_row(a, &a->lse, s, i, head);
    to->delta = sized_dot(out, to->dout, width(&a->out), &to->delta_size);
    if (g->dlse.data) to->delta -= *(const float *)query_row(a, &g->dlse, s, i, head);
    to->delta_size += fabs(to->delta);
}

static pair pair_at(const ak_attention_args *a, sequence s, int head, int i, int j, const query *q) {
    pair p = {0};
    double x = score(a, s, head, i, j, q->q, &p.slope), size;
    if (x == -INFINITY) return (pair){0};
    vector v;
    decode(&a->v, key_row(a, &a->v, s, j, kv_head_of(a, head)), v);
    double weight = exp(x - q->lse), dweight = sized_dot(q->dout, v, width(&a->v), &size);
    p.weight = weight * value_gain(a, s.b, head, i, j);
    p.ds = p.weight * dweight - weight * q->delta;
    p.size = fabs(p.weight) * (size + fabs(dweight)) + weight * q->delta_size + 1e-300;
    return p;
}

static void add(sums *to, double factor, double size, const double *row, int count) {
    double squares = dot(row, row, count);
    for (int d = 0; d < count; d++) to->values[d] += factor * row[d];
    to->noise += size * size * squares, to->operands += squares;
}

static double error_of(const ak_attention_args *a, const sums *expected, ak_type type, const char *row, int count) {
    vector got;
    double difference = 0, norm = 0;
    decode_row(type, row, count, got);
    for (int d = 0; d < count; d++)
        difference += pow(got[d] - expected->values[d], 2), norm += pow(expected->values[d], 2);
    // Tiny weights and results are f16's subnormals, whose error is absolute.
    double allowed = tolerance(a, type) * sqrt(fmax(norm, expected->noise)) +
                     (expected->operands > 0 ? 1e-7 * (sqrt(expected->operands) + count) : 0);
    return difference == 0 ? 0 : isnan(difference) ? INFINITY : sqrt(difference) / allowed;
}

static double steepest_slope(const ak_attention_args *a, int head) {
    return fabs(product_scale(a, kv_head_of(a, head)));
}

double query_gradient_error(const ak_attention_args *a, sequence s, int i, int head) {
    const ak_tensor *dq = &a->gradients->dq;
    sums expected = {0};
    query q;
    vector k;
    if (i < s.q_length) read_query(&q, a, s, i, head);
    for (int j = 0; j < s.kv_length && i < s.q_length; j++) {
        pair p = pair_at(a, s, head, i, j, &q);
        if (p.size == 0) continue;
        decode(&a->k, key_row(a, &a->k, s, j, kv_head_of(a, head)), k);
        add(&expected, p.ds * p.slope, p.size * steepest_slope(a, head), k, width(dq));
    }
    return error_of(a, &expected, (ak_type)dq->type, query_row(a, dq, s, i, head), width(dq));
}

double key_gradient_error(const ak_attention_args *a, sequence s, int j, int kv_head) {
    const ak_tensor *dk = &a->gradients->dk, *dv = &a->gradients->dv;
    sums of_k = {0}, of_v = {0};
    query q;
    for (int head = 0; head < q_head_count(a) && j < s.kv_length; head++)
        for (int i = 0; i < s.q_length && kv_head_of(a, head) == kv_head; i++) {
            read_query(&q, a, s, i, head);
            pair p = pair_at(a, s, head, i, j, &q);
            if (p.size == 0) continue;
            add(&of_k, p.ds * p.slope, p.size * steepest_slope(a, head), q.q, width(dk));
            add(&of_v, p.weight, p.weight, q.dout, width(dv));
        }
    return fmax(error_of(a, &of_k, (ak_type)dk->type, key_row(a, dk, s, j, kv_head), width(dk)),
                error_of(a, &of_v, (ak_type)dv->type, key_row(a, dv, s, j, kv_head), width(dv)));
}

// The expected entries of dsinks or dbias: each is a value and the square of its noise.
typedef struct entries {
    const ak_tensor *given;
    int64_t count, shape[AK_MAX_RANK];
    double (*expected)[2];
} entries;

static entries entries_of(const ak_tensor *t) {
    entries e = {t, .count = t->data != NULL};
    for (int axis = 0; axis < AK_MAX_RANK; axis++) e.count *= e.shape[axis] = axis < t->rank ? t->shape[axis] : 1;
    e.expected = calloc((size_t)e.count + 1, sizeof *e.expected);
    return e;
}

static void add_entry(entries *e, const int *index, double value, double size) {
    int64_t n = 0;
    for (int axis = 0; axis < AK_MAX_RANK; axis++) n = n * e->shape[axis] + index[axis] % e->shape[axis];
    e->expected[n][0] += value, e->expected[n][1] += size * size + 1e-20;
}

// A single entry's error has no row to even it out, so it is allowed three times as much.
static double settle(const ak_attention_args *a, entries e) {
    double worst = 0;
    for (int64_t n = 0; n < e.count; n++) {
        int64_t row = n / e.shape[3], plane = row / e.shape[2];
        double got = value_at(e.given, plane / e.shape[1], plane % e.shape[1], row % e.shape[2], n % e.shape[3]);
        double difference = fabs(got - e.expected[n][0]);
        double allowed = 3 * tolerance(a, AK_F32) * fmax(fabs(e.expected[n][0]), sqrt(e.expected[n][1]));
        worst = fmax(worst, difference == 0 ? 0 : isnan(difference) ? INFINITY : difference / allowed);
    }
    free(e.expected);
    return worst;
}

static double parameter_error(const ak_attention_args *a) {
    entries dsinks = entries_of(&a->gradients->dsinks), dbias = entries_of(&a->gradients->dbias);
    query q;
    for (int n = 0; n < sequence_count(a) * q_head_count(a); n++) {
        sequence s = sequence_at(a, n / q_head_count(a));
        int head = n % q_head_count(a);
        double scale = per_head(&a->bias_scale, head, 1);
        for (int i = 0; i < s.q_length; i++) {
            read_query(&q, a, s, i, head);
            double weight = exp(per_head(&a->sinks, head, 0) - q.lse);
            if (dsinks.count) add_entry(&dsinks, (int[]){head, 0, 0, 0}, -weight * q.delta, weight * q.delta_size);
            for (int j = 0; j < s.kv_length && dbias.count; j++) {
                pair p = pair_at(a, s, head, i, j, &q);
                if (p.size > 0) add_entry(&dbias, (int[]){s.b, head, i, j}, scale * p.ds, scale * p.size);
            }
        }
    }
    return fmax(settle(a, dsinks), settle(a, dbias));
}

static void wipe(const ak_tensor *t, char *row) { memset(row, 0xff, (size_t)bytes_of((ak_type)t->type, width(t))); }

double worst_gradient_error(const arena *a, const ak_attention_args *args) {
    const ak_gradient_args *g = args->gradients;
    double worst = parameter_error(args);
    int heads = q_head_count(args), kv_heads = (int)args->k.shape[args->k.rank - 2];
    for (int b = 0; b < sequence_count(args); b++) {
        sequence s = sequence_at(args, b);
#pragma omp parallel for schedule(dynamic, 8) reduction(max : worst)
        for (int n = 0; n < s.q_rows * heads; n++) {
            worst = fmax(worst, query_gradient_error(args, s, n / heads, n % heads));
            wipe(&g->dq, query_row(args, &g->dq, s, n / heads, n % heads));
        }
#pragma omp parallel for schedule(dynamic, 8) reduction(max : worst)
        for (int n = 0; n < s.kv_rows * kv_heads; n++) {
            worst = fmax(worst, key_gradient_error(args, s, n / kv_heads, n % kv_heads));
            wipe(&g->dk, key_row(args, &g->dk, s, n / kv_heads, n % kv_heads));
            wipe(&g->dv, key_row(args, &g->dv, s, n / kv_heads, n % kv_heads));
        }
    }
    return is_wiped(a, &g->dq) && is_wiped(a, &g->dk) && is_wiped(a, &g->dv) ? worst : INFINITY;
}
