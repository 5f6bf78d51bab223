// The GEMM on vector registers:
//
//   C[m][NR] = beta * C + A[m][k] B[k][NR]
//
// B and C are panels. A has any strides, since its values are broadcast one at a time, so it is never transposed.
// The values are f32. With AVX512-BF16, those of A and B may instead be pairs of bf16, and k then counts pairs.
#pragma once

#include "cpu/gemm/panel.h"
#include "cpu/gemm/prefetch.h"
#include "cpu/gemm/xsmm.h"

typedef struct gemm_args {
    panel_row *c;
    const vec *beta; // [NR], one for each column; NULL stands for 0, and C is then not read
    const float *a;
    ptrdiff_t a_row_stride, a_column_stride; // in floats; one of them is 1
    panel_row *b;
    int m, k;
    bool has_bf16_pairs;      // should be a constant
    ak_sgemm *sgemm;          // libxsmm's, or NULL
    prefetch_queue *prefetch; // optional
} gemm_args;

AK_INLINE vec multiply_add(const gemm_args *args, vec a, vec b, vec c) {
#ifdef AK_HAS_AVX512_BF16
    if (args->has_bf16_pairs) return vec_dot_bf16(a, b, c);
#endif
    return vec_fma(a, b, c);
}

// acc = `rows` rows of A B. `rows` and `vectors` should be constants.
AK_INLINE void gemm_in_registers(panel_row *acc, const gemm_args *args, int first_row, int rows, int vectors) {
    if (args->prefetch) issue_prefetches(args->prefetch);
    unrolled_for (int i = 0; i < rows; i++) {
        unrolled_for (int v = 0; v < vectors; v++) acc[i][v] = vec_splat(0);
    }
    const float *a_column = args->a + first_row * args->a_row_stride;
#pragma GCC unroll 2
    for (int k = 0; k < args->k; k++) {
        unrolled_for (int i = 0; i < rows; i++) {
            vec a = vec_splat(a_column[i * args->a_row_stride]);
            unrolled_for (int v = 0; v < vectors; v++) acc[i][v] = multiply_add(args, a, args->b[k][v], acc[i][v]);
        }
        a_column += args->a_column_stride;
    }
}

// Computes `rows` rows of C. Summing from zero, and not from C, keeps the rounding error from growing with the
// sequence.
AK_INLINE void gemm_microkernel(const gemm_args *args, int first_row, int rows, int vectors) {
    panel_row acc[MR];
    gemm_in_registers(acc, args, first_row, rows, vectors);

    // C = beta * C + acc
    unrolled_for (int i = 0; i < rows; i++) {
        vec *c = args->c[first_row + i];
        unrolled_for (int v = 0; v < vectors; v++)
            c[v] = args->beta ? vec_fma(c[v], args->beta[v], acc[i][v]) : acc[i][v];
    }
}

// Returns how many of the rows libxsmm computed. It stops at a shape that it has no kernel for.
static __attribute__((noinline, unused)) int gemm_by_libxsmm(gemm_args args, int vectors) {
    enum { MAX_ROWS = 128 }; // of one call, which bounds the buffer on the stack
    panel_row acc[MAX_ROWS];
    for (int first_row = 0; first_row < args.m; first_row += MAX_ROWS) {
        panel_row *c = args.c + first_row;
        ak_sgemm_args call = {
            .m = ak_min(MAX_ROWS, args.m - first_row),
            .n = vectors * VEC_LANES,
            .k = args.k,
            .a = args.a + first_row * args.a_row_stride,
            .b = (const float *)args.b,
            .c = (float *)(args.beta ? acc : c),
            .a_row_stride = (int)args.a_row_stride,
            .a_column_stride = (int)args.a_column_stride,
            .row_stride = NR,
        };
        if (!args.sgemm(&call)) return first_row;
        if (!args.beta) continue;
        for (int v = 0; v < vectors; v++) {
            for (int i = 0; i < call.m; i++) c[i][v] = vec_fma(c[i][v], args.beta[v], acc[i][v]);
        }
    }
    return args.m;
}

// Computes the first `vectors` of each row of C, which should be a constant.
AK_INLINE void gemm(gemm_args args, int vectors) {
    enum { EDGE_ROWS = 4 };
    int row = args.sgemm ? gemm_by_libxsmm(args, vectors) : 0;
    for (; row + MR <= args.m; row += MR) {
        // Eight rows go as 4 + 4. In 6 + 2, the two would have too few accumulators to hide the latency of an FMA.
        if (args.m - row == 2 * EDGE_ROWS) break;
        gemm_microkernel(&args, row, MR, vectors);
    }
    for (; row + EDGE_ROWS <= args.m; row += EDGE_ROWS) gemm_microkernel(&args, row, EDGE_ROWS, vectors);
    for (; row < args.m; row++) gemm_microkernel(&args, row, 1, vectors);
}
