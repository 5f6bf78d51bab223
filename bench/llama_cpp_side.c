// Usage: llama-cpp-side MODEL THREADS on|off|auto DEPTH STATE_FILE
//
// One side of llama_cpp.py: a llama.cpp context with DEPTH random tokens in its cache, which STATE_FILE keeps for later
// runs. For each line "KEPT CALLS TOKENS" on stdin, it cuts the cache back to KEPT tokens and makes CALLS calls of
// TOKENS new ones. It answers with a line of each call's seconds, and then some logits of the last token.
#include <llama.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TOKENS = 512, SHOWN_LOGITS = 1024 };

static void require(bool succeeded, const char *what) {
    if (succeeded) return;
    fprintf(stderr, "llama.cpp could not %s\n", what);
    exit(EXIT_FAILURE);
}

static void log_errors(enum ggml_log_level level, const char *text, void *user) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

// Every side draws the same tokens.
static void decode_random_tokens(struct llama_context *context, int count) {
    int32_t vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    llama_token tokens[MAX_TOKENS];
    for (int first = 0; first < count; first += MAX_TOKENS) {
        int length = count - first < MAX_TOKENS ? count - first : MAX_TOKENS;
        for (int i = 0; i < length; i++) tokens[i] = rand() % vocabulary_size;
        require(llama_decode(context, llama_batch_get_one(tokens, length)) == 0, "decode");
    }
    llama_synchronize(context);
}

static void fill_cache(struct llama_context *context, int depth, const char *state_file) {
    llama_token *tokens = calloc(depth, sizeof *tokens);
    size_t count;
    require(tokens, "allocate");
    if (!llama_state_seq_load_file(context, state_file, 0, tokens, depth, &count)) {
        decode_random_tokens(context, depth);
        require(llama_state_seq_save_file(context, state_file, 0, tokens, depth), "save the cache");
    }
    free(tokens);
}

int main(int argc, char **argv) {
    require(argc == 6, "start without five arguments");
    int depth = atoi(argv[4]);
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "load the model");

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = depth + MAX_TOKENS;
    params.n_threads = params.n_threads_batch = atoi(argv[2]);
    if (strcmp(argv[3], "on") == 0) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    if (strcmp(argv[3], "off") == 0) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "make a context");
    if (depth > 0) fill_cache(context, depth, argv[5]);

    srand(0);
    for (int kept, calls, tokens; scanf("%d %d %d", &kept, &calls, &tokens) == 3;) {
        require(llama_memory_seq_rm(llama_get_memory(context), 0, kept, -1), "cut the cache");
        for (int call = 0; call < calls; call++) {
            int64_t start = llama_time_us();
            decode_random_tokens(context, tokens);
            printf("%f ", (double)(llama_time_us() - start) / 1e6);
        }
        const float *logits = llama_get_logits_ith(context, -1);
        for (int i = 0; i < SHOWN_LOGITS; i++) printf("%g ", logits[i]);
        putchar('\n');
        fflush(stdout);
    }
    return EXIT_SUCCESS;
}
