/* The states through which a program and a caller-owned cache meet. */
#ifndef PLIANT_NN_KV_LAYOUT_H
#define PLIANT_NN_KV_LAYOUT_H

#define KV_PREFIX "pliant/kv/"

/* i64[rows]: each row's length, which the program assigns, and the most that it may become. */
#define KV_LENGTHS KV_PREFIX "lengths"
#define KV_LIMITS KV_PREFIX "limits"

/* Layers with the same window (0 for none) share a table of pages, i64[rows, width], whose first
 * column is for the position in i64[rows]. The window ends each name. */
#define KV_TABLE KV_PREFIX "table/"
#define KV_ORIGINS KV_PREFIX "origins/"

/* A layer's pages are KV_PREFIX "keys/WINDOW/LAYER" and KV_PREFIX "values/WINDOW/LAYER". */
typedef enum { KV_KEYS, KV_VALUES, KV_KINDS } kv_kind;

static inline const char *kv_kind_name(kv_kind kind) { return kind == KV_KEYS ? "keys" : "values"; }

enum {
    KV_PAGE_TOKENS = 32,
    KV_SINK_PAGE = 0, /* is no row's: it takes padding, and fills the gaps of a table */
    /* Attention sums keys in tiles of this many, so a table that starts at a multiple of it gives
     * the bits of one that starts at 0. */
    KV_ORIGIN_STEP = 256,
};

enum { KV_PAGE, KV_SLOT, KV_HEAD, KV_ELEMENT, KV_AXES };

/* Where each axis is stored. These are the layouts that attention reads fastest. */
static inline const int *kv_stored_axes(kv_kind kind) {
    static const int axes[KV_KINDS][KV_AXES] = {
        [KV_KEYS] = {[KV_PAGE] = 0, [KV_HEAD] = 1, [KV_ELEMENT] = 2, [KV_SLOT] = 3},
        [KV_VALUES] = {[KV_PAGE] = 0, [KV_HEAD] = 1, [KV_SLOT] = 2, [KV_ELEMENT] = 3},
    };
    return axes[kind];
}

#endif
