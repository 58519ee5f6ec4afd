/* The names and layouts of the state tensors that a program shares with a caller-owned cache. */
#ifndef PLIANT_NN_KV_LAYOUT_H
#define PLIANT_NN_KV_LAYOUT_H

#include "pliant_kv.h"

#define KV_PREFIX "pliant/kv/"

/* i64[rows]: each row's length, which the program assigns, and the most that it may become. */
#define KV_LENGTHS KV_PREFIX "lengths"
#define KV_LIMITS KV_PREFIX "limits"

/* Layers with the same window (0 for none) share a page table, i64[rows, width]. Its origins,
 * i64[rows], are the positions at which each row's first column begins. The window is appended to
 * both names. */
#define KV_TABLE KV_PREFIX "table/"
#define KV_ORIGINS KV_PREFIX "origins/"

/* The states of all recurrent layers are pools, [pages, ...], in which a page is one row's state. A
 * call reads a row's state from one page and writes it to another, so that a refusal leaves the
 * first intact. This table, i64[rows, 3], has both, and the row's length when the call began. */
#define KV_STATE_TABLE KV_PREFIX "state_table"
enum { KV_OLD_STATE, KV_NEW_STATE, KV_OLD_LENGTH, KV_STATE_COLUMNS };

/* An attention layer's pages are KV_PREFIX "keys/WINDOW/LAYER" and KV_PREFIX "values/WINDOW/LAYER",
 * and a recurrent layer's are KV_PREFIX "states/LAYER". Keys and values of i8 have scales, which
 * are kept as heads of size 1. */
typedef enum { KV_KEYS, KV_VALUES, KV_KEY_SCALES, KV_VALUE_SCALES, KV_STATES, KV_KINDS } kv_kind;
enum { KV_ATTENTION_KINDS = KV_STATES };

static inline kv_kind kv_scales_of(kv_kind kind) {
    return kind == KV_KEYS ? KV_KEY_SCALES : KV_VALUE_SCALES;
}

static inline const char *kv_kind_name(kv_kind kind) {
    static const char *const names[KV_KINDS] = {"keys", "values", "key_scales", "value_scales",
                                                "states"};
    return names[kind];
}

enum {
    KV_PAGE_TOKENS = PLI_KV_PAGE_TOKENS,
    /* Belongs to no row: padding is written to it, and unused table entries name it. Among states
     * it is never written, and holds the zeros that an empty row reads. */
    KV_NULL_PAGE = 0,
    /* Attention sums keys in tiles of this many, so a table whose origin is a multiple of it gives
     * bit-identical results to one that starts at 0. */
    KV_ORIGIN_ALIGNMENT = 256,
};

enum { KV_PAGE, KV_SLOT, KV_HEAD, KV_ELEMENT, KV_AXES };

/* Where each axis is stored. These are the layouts that attention reads fastest. */
static inline const int *kv_stored_axes(kv_kind kind) {
    static const int
        by_element[KV_AXES] = {[KV_PAGE] = 0, [KV_HEAD] = 1, [KV_ELEMENT] = 2, [KV_SLOT] = 3},
        by_slot[KV_AXES] = {[KV_PAGE] = 0, [KV_HEAD] = 1, [KV_SLOT] = 2, [KV_ELEMENT] = 3};
    return kind == KV_VALUES ? by_slot : by_element;
}

#endif
