#include "sparse.h"

#include <math.h>
#include <string.h>

enum { MOST_PIECES = 15, REMEMBERED = 8 };

// A compiled mask is opaque, so the reference finds its pieces here.
static struct source {
    const ak_splash_mask *mask;
    const ak_mask_piece *const *pieces;
    int heads;
} sources[REMEMBERED];

const ak_splash_mask *arena_splash(arena *a, int q_length, int kv_length, int heads,
                                   const ak_mask_piece *const *pieces) {
    ak_splash_mask **mask = &a->masks[a->mask_count++];
    must(ak_splash_mask_create(a->context,
                               &(ak_splash_args){sizeof(ak_splash_args), q_length, kv_length, heads, pieces}, mask));
    memmove(sources + 1, sources, sizeof sources - sizeof *sources);
    sources[0] = (struct source){*mask, pieces, heads};
    return *mask;
}

ak_layout_args *arena_layout(arena *a, int q_block, int kv_block) {
    ak_layout_args *layout = arena_struct(a, 2 * sizeof *layout);
    *layout = (ak_layout_args){sizeof *layout, q_block, .kv_block = kv_block};
    return layout;
}

static int32_t draw_stripes(void *user, int32_t head, int32_t i, int32_t j, int32_t queries, int32_t keys,
                            uint8_t *visible) {
    for (int n = 0; n < queries * keys; n++) visible[n] = ((i + n / keys) / 90 + (j + n % keys) / 70 + head) % 3 != 0;
    return 0;
}

static const ak_mask_piece *random_tree(ak_mask_piece **room, rng *r, ak_tensor dense, int depth) {
    ak_mask_piece *piece = (*room)++;
    int keys = (int)dense.shape[1];
    *piece = (ak_mask_piece){sizeof *piece, .dense = dense, .callback = draw_stripes};
    piece->kind = depth && random_chance(r, 70) ? random_int(r, AK_MASK_NOT, AK_MASK_OR)
                                                : random_int(r, AK_MASK_CAUSAL, AK_MASK_CALLBACK);
    piece->offset = random_int(r, -70, keys / 2);
    piece->left = random_int(r, -20, keys / 2);
    piece->right = random_int(r, -20, 200);
    piece->size = random_int(r, 1, keys);
    if (piece->kind >= AK_MASK_NOT) piece->first = random_tree(room, r, dense, depth - 1);
    if (piece->kind > AK_MASK_NOT) piece->second = random_tree(room, r, dense, depth - 1);
    return piece;
}

static const ak_splash_mask *make_splash(arena *a, const scenario *s, rng *r) {
    int heads = !s->splash_window && random_chance(r, 40) ? s->q_heads : 1;
    const ak_mask_piece **roots = arena_struct(a, (size_t)heads * sizeof(void *));
    ak_mask_piece *room = arena_struct(a, (size_t)heads * MOST_PIECES * sizeof *room);
    if (s->splash_window) {
        *room = (ak_mask_piece){sizeof *room, AK_MASK_LOCAL, s->kv_length - s->q_length, .left = s->splash_window - 1};
        *roots = room;
    } else {
        ak_tensor dense = arena_tensor(a, AK_BOOL, SHAPE(s->q_length, s->kv_length));
        for (int i = 0; i < s->q_length; i++)
            for (int j = 0; j < s->kv_length; j++)
                *address_of(&dense, i, j, 0, 0) = (char)random_chance(r, (i / 100 + j / 150) % 3 * 50);
        for (int head = 0; head < heads; head++) roots[head] = random_tree(&room, r, dense, 3);
    }
    return arena_splash(a, s->q_length, s->kv_length, heads, roots);
}

bool block_is_shown(const scenario *s, int plane, int row, int column) {
    int diagonal = (row * s->q_block + s->kv_length - s->q_length) / s->kv_block;
    return column == diagonal ||
           random_chance(&(rng){((uint64_t)plane << 42) + ((uint64_t)row << 21) + (uint64_t)column}, s->block_percent);
}

static const ak_layout_args *make_layout(arena *a, const scenario *s, rng *r) {
    int head_counts[] = {s->q_heads, s->kv_heads, 1}, heads = head_counts[s->layout_heads];
    int batch = s->layout_heads == SHARED_BY_ALL ? 1 : s->batch;
    int rows = (s->q_length - 1) / s->q_block + 1, columns = (s->kv_length - 1) / s->kv_block + 1;
    ak_layout_args *layout = arena_layout(a, s->q_block, s->kv_block);
    bool listed = s->features & LISTED;
    ak_tensor *given = listed ? &layout->indices : &layout->blocks;
    *given = arena_tensor(a, listed ? AK_I32 : AK_BOOL, SHAPE(batch, heads, rows, columns));
    int32_t *counts = listed ? (layout->counts = arena_tensor(a, AK_I32, SHAPE(batch, heads, rows))).data : NULL;
    for (int n = 0; n < batch * heads * rows; n++) {
        char *row = address_of(given, n / rows / heads, n / rows % heads, n % rows, 0);
        int32_t *list = (int32_t *)row, count = 0;
        for (int column = 0; column < columns; column++) {
            bool shown = block_is_shown(s, n / rows, n % rows, column);
            if (!listed) row[column] = (char)shown;
            if (!listed || !shown) continue;
            int other = random_int(r, 0, count);
            list[count++] = list[other];
            list[other] = column;
        }
        if (counts) counts[n] = count;
    }
    return layout;
}

void make_sparsity(arena *a, const scenario *s, rng *random, ak_attention_args *args) {
    if (s->features & SPLASH || s->splash_window) args->splash_mask = make_splash(a, s, random);
    if (s->q_block) args->layout = make_layout(a, s, random);
}

bool piece_shows(const ak_mask_piece *m, int head, int i, int j) {
    double p = (double)i + m->offset;
    uint8_t visible = 0;
    switch (m->kind) {
    case AK_MASK_CAUSAL: return j <= p;
    case AK_MASK_LOCAL: return (m->left < 0 || j >= p - m->left) && (m->right < 0 || j <= p + m->right);
    case AK_MASK_CHUNKED: return floor(p / m->size) == floor((double)j / m->size);
    case AK_MASK_PREFIX_LM: return j < m->size || j <= p;
    case AK_MASK_KEYS: return j < m->size;
    case AK_MASK_QUERIES: return p < m->size;
    case AK_MASK_DENSE: return *address_of(&m->dense, i, j, 0, 0);
    case AK_MASK_CALLBACK: return m->callback(m->user, head, i, j, 1, 1, &visible), visible;
    case AK_MASK_NOT: return !piece_shows(m->first, head, i, j);
    case AK_MASK_AND: return piece_shows(m->first, head, i, j) && piece_shows(m->second, head, i, j);
    default: return piece_shows(m->first, head, i, j) || piece_shows(m->second, head, i, j);
    }
}

static bool layout_shows(const ak_layout_args *l, int b, int head, int q_heads, int i, int j) {
    int64_t own = head * (l->blocks.data ? l->blocks : l->counts).shape[1] / q_heads;
    if (l->blocks.data) return *address_of(&l->blocks, b, own, i / l->q_block, j / l->kv_block);
    for (int n = 0; n < *(const int32_t *)address_of(&l->counts, b, own, i / l->q_block, 0); n++)
        if (*(const int32_t *)address_of(&l->indices, b, own, i / l->q_block, n) == j / l->kv_block) return true;
    return false;
}

bool sparsity_allows(const ak_attention_args *a, int b, int head, int i, int j) {
    if (a->layout && !layout_shows(a->layout, b, head, q_head_count(a), i, j)) return false;
    if (!a->splash_mask) return true;
    const struct source *source = sources;
    while (source->mask != a->splash_mask) source++;
    return piece_shows(source->pieces[head % source->heads], head % source->heads, i, j);
}
