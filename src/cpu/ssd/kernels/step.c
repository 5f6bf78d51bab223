// The SSD step: the recurrence itself, for up to 16 tokens. For each channel i of a head:
//
//   S[i] = exp(dt A) S[i] + dt x[i] B      y[i] = S[i] . C + D x[i]
//
// It is bound by reading and writing the states, so each row S[i] lies along the vector lanes, and goes through all the
// tokens before the next is read.
#include "core/recurrent/ssd.h"
#include "cpu/gemm/prefetch.h"
#include "cpu/runtime/define_kernel.h"
#include "cpu/runtime/tasks.h"
#include "cpu/simd/math.h"
#include "cpu/simd/rows.h"
#include "cpu/ssd/decay.h"

enum { PREFETCH_FLOATS = 512 }; // how far ahead in the state

// One token of one head. The arrays are padded with zeros.
typedef struct head_token {
    float B[AK_MAX_SSD_SIZE];
    float C[AK_MAX_SSD_SIZE];
    float x[AK_MAX_SSD_SIZE];
    float y[AK_MAX_SSD_SIZE];
    float dt;
    bool is_slow;      // decay.h
    float decay;       // exp(dt A), less 1 if it is slow
    char *state_after; // where the state is stored after this token, or NULL
} head_token;

static void load_token(head_token *token, const ak_ssd *p, ak_row_index at) {
    ak_row_index at_group = {.batch = at.batch, .token = at.token, .head = at.head / p->group};
    memset(token, 0, sizeof *token);
    read_row(p->B.type, token->B, ak_row_at(&p->B, at_group), p->state_size);
    read_row(p->C.type, token->C, ak_row_at(&p->C, at_group), p->state_size);
    read_row(p->x.type, token->x, ak_row_at(&p->x, at), p->head_size);
    float dt_bias = ak_scalar_at(&p->dt_bias, 0, 0, at.head);
    token->dt = ak_ssd_dt(p, ak_scalar_at(&p->dt, at.batch, at.token, at.head) + dt_bias);
    float log_decay = token->dt * ak_scalar_at(&p->A, 0, 0, at.head);
    token->is_slow = is_slow_decay(log_decay);
    token->decay = token->is_slow ? expm1f(log_decay) : expf(log_decay);
    token->state_after = ak_ssd_state_after(p, at.batch, at.token, at.head);
}

// to = decay * from + dt x[i] B, for row i of the state. Returns to . C.
AK_INLINE float update_row(float *to, const float *from, const head_token *token, int i, int size) {
    bool is_slow = token->is_slow;
    float decay = token->decay;
    float input = token->dt * token->x[i];
    vec dot = vec_splat(0);
    for (int n = 0; n < size; n += VEC_LANES) {
        __builtin_prefetch(from + n + PREFETCH_FLOATS, PREFETCH_FOR_WRITE, PREFETCH_TO_L1);
        vec before = vec_load(from + n);
        vec state = vec_fma(before, vec_splat(decay), input * vec_load(token->B + n));
        if (is_slow) state += before;
        vec_store(to + n, state);
        dot = vec_fma(state, vec_load(token->C + n), dot);
    }
    return vec_sum(dot);
}

// The common case: one token, and f32 rows of whole vectors, which go straight from the pool to the pool.
static void update_state_directly(head_token *token, const ak_ssd *p, const char *state) {
    float unwanted[AK_MAX_SSD_SIZE];
    for (int i = 0; i < p->head_size; i++) {
        float *to = token->state_after ? (float *)(token->state_after + i * p->final.row_stride) : unwanted;
        token->y[i] = update_row(to, (const float *)(state + i * p->initial.row_stride), token, i, p->state_size);
    }
}

// Any other case. A row stays in f32 from token to token, whatever type it is stored in.
static void update_state(head_token *tokens, const ak_ssd *p, const char *state) {
    int size = p->state_size;
    float row[AK_MAX_SSD_SIZE];
    for (int i = 0; i < p->head_size; i++) {
        memset(row + size, 0, (size_t)(round_up_to_lanes(size) - size) * sizeof *row);
        read_row(p->initial.type, row, state + i * p->initial.row_stride, size);
        for (int t = 0; t < p->varlen.tokens; t++) {
            tokens[t].y[i] = update_row(row, row, &tokens[t], i, size);
            char *after = tokens[t].state_after;
            if (after) write_row(p->final.type, after + i * p->final.row_stride, row, size, 1);
        }
    }
}

// out = (y + D x) * silu(z), or zeros for a sequence that has no state.
static void store_output(head_token *token, const ak_ssd *p, ak_row_index at, bool has_state) {
    if (p->D.data) {
        for (int i = 0; i < p->head_size; i++) token->y[i] += ak_scalar_at(&p->D, 0, i, at.head) * token->x[i];
    }
    if (p->z.data) {
        float *z = token->x; // x is no longer needed
        read_row(p->z.type, z, ak_row_at(&p->z, at), p->head_size);
        for (int i = 0; i < p->head_size; i += VEC_LANES)
            vec_store(token->y + i, vec_silu_gate(vec_load(token->y + i), vec_load(z + i)));
    }
    write_row(p->out.type, ak_row_at(&p->out, at), token->y, p->head_size, has_state ? 1 : 0);
}

// The items are [sequence][head].
static void step_heads(const void *problem, int64_t first, int64_t end) {
    const ak_ssd *p = problem;
    int token_count = p->varlen.tokens;
    assert(token_count <= AK_MAX_STEP_TOKENS);
    assert(p->head_size <= AK_MAX_SSD_SIZE && p->state_size <= AK_MAX_SSD_SIZE);
    bool has_f32_states = p->initial.type == AK_F32 && p->final.type == AK_F32;
    bool is_direct = has_f32_states && p->state_size % VEC_LANES == 0 && token_count == 1;
    head_token tokens[AK_MAX_STEP_TOKENS];
    for (int64_t n = first; n < end; n++) {
        ak_row_index at = ak_unflatten_row(n, 1, p->heads);
        const char *state = ak_state_at(&p->initial, 0, at.batch, at.head);
        for (at.token = 0; at.token < token_count; at.token++) load_token(&tokens[at.token], p, at);
        if (state && is_direct)
            update_state_directly(&tokens[0], p, state);
        else if (state)
            update_state(tokens, p, state);
        for (at.token = 0; at.token < token_count; at.token++) store_output(&tokens[at.token], p, at, state != NULL);
    }
}

static ak_status launch(const ak_kernel *kernel, const ak_call *call, const void *problem) {
    const ak_ssd *p = problem;
    int64_t state_bytes = (int64_t)p->head_size * ak_row_bytes(AK_F32, p->state_size);
    ak_run_ranges(call, (int64_t)p->batch * p->heads, ak_grain_size(state_bytes), step_heads, p);
    return AK_OK;
}

AK_DEFINE_KERNEL(ak_step, "step", .launch = launch);
