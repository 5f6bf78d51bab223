// Usage: odd_node VARIANT
//
// Computes a node of a kind that test-backend-ops lacks, and fails unless the result is that of ggml's reference
// kernel.
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { QUERIES = 8, HEADS = 2, CACHE_ROWS = 300, KEYS = 128, THREADS = 3 };

static struct ggml_context *context;
static const char *variant;

static bool is(const char *name) { return strcmp(variant, name) == 0; }

static struct ggml_tensor *random_tensor(int64_t ne0, int64_t ne1, int64_t ne2) {
    struct ggml_tensor *tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, ne0, ne1, ne2);
    for (int i = 0; i < ggml_nelements(tensor); i++) ggml_set_f32_1d(tensor, i, 2.0f * rand() / RAND_MAX - 1);
    return tensor;
}

static struct ggml_tensor *attention(void) {
    struct ggml_tensor *rows = ggml_new_tensor_1d(context, GGML_TYPE_I32, KEYS);
    struct ggml_tensor *mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, KEYS, QUERIES);
    for (int j = 0; j < KEYS; j++) {
        bool is_padding = j >= 100 || (is("padding within the rows") && j == 40);
        int row = is("a gap in the rows") && j >= 40 ? j + 150 : j + 50;
        ggml_set_i32_1d(rows, j, is_padding ? -1 : row);
        for (int i = 0; i < QUERIES; i++) {
            bool is_hidden = is_padding || j > 92 + i || (is("a hole in the mask") && i == 5 && j == 3);
            ggml_set_f32_1d(mask, i * KEYS + j, is_hidden ? -INFINITY : 0);
        }
    }
    int size = is("a huge head") ? 640 : 64;
    struct ggml_tensor *q = random_tensor(size, QUERIES, HEADS);
    struct ggml_tensor *k = random_tensor(size, CACHE_ROWS, HEADS);
    struct ggml_tensor *v = random_tensor(size, CACHE_ROWS, HEADS);
    struct ggml_tensor *node = ggml_flash_attn_ext_rows(context, q, k, v, mask, rows, 0.125f, 0, 0);
    if (is("a new parameter")) node->op_params[5] = 1;
    if (is("a new source")) node->src[6] = q;
    return node;
}

static struct ggml_tensor *growing_scan(void) {
    enum { P = 8, N = 16 };
    struct ggml_tensor *states = random_tensor(N, P, HEADS);
    struct ggml_tensor *x = random_tensor(P, HEADS, QUERIES);
    struct ggml_tensor *dt = random_tensor(HEADS, QUERIES, 1);
    struct ggml_tensor *A = ggml_set_f32(random_tensor(1, HEADS, 1), 0.1f);
    struct ggml_tensor *B = random_tensor(N, 1, QUERIES);
    return ggml_ssm_scan(context, states, x, dt, A, B, B, ggml_new_i32(context, 0), 1);
}

static const float *compute(struct ggml_tensor *node, bool use_ref) {
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, node);
    struct ggml_cplan plan = ggml_graph_plan(graph, THREADS, NULL);
    plan.work_data = ggml_new_buffer(context, plan.work_size);
    plan.use_ref = use_ref;
    ggml_set_f32(node, NAN);
    ggml_graph_compute(graph, &plan);
    return memcpy(ggml_new_buffer(context, ggml_nbytes(node)), node->data, ggml_nbytes(node));
}

int main(int argc, char **argv) {
    variant = argv[argc - 1];
    ggml_backend_load_all();
    context = ggml_init((struct ggml_init_params){.mem_size = 64 << 20});
    struct ggml_tensor *node = is("a growing state") ? growing_scan() : attention();
    const float *expected = compute(node, true);
    const float *got = compute(node, false);
    for (int i = 0; i < ggml_nelements(node); i++) {
        if (!(fabsf(got[i] - expected[i]) < 1e-5f)) return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
