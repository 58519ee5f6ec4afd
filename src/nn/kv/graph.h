/* A KV cache as a graph sees it. Inside, the batch axes are one axis of rows, and a value "for each
 * token" is [rows, tokens], or for ragged rows [tokens]. */
#ifndef PLIANT_NN_KV_GRAPH_H
#define PLIANT_NN_KV_GRAPH_H

#include "pliant_kv.h"

#include "nn/kv/layout.h"

/* The tokens of the latest pli_kv_advance. */
typedef struct {
    int depth; /* of its block */
    int rank;
    pli_value *shape[PLI_MAX_RANK]; /* batch..., tokens */
    pli_value *offsets;             /* if ragged */
    pli_value *rows;                /* a size */
    bool counted;                   /* the caller pads rows */

    pli_value *row, *position; /* for each token; padding follows its row's real tokens */
    pli_value *real;           /* for each token, or NULL if all are */

    /* For each row: its length before and after, and the end of its padding. That is 0 if it has
     * nothing but padding, so that a row which has finished costs no attention. */
    pli_value *starts, *lengths, *ends;
} kv_tokens;

typedef struct kv_layer {
    struct kv_layer *next;
    int advances;                   /* that it has taken part in */
    pli_variable *stored[KV_KINDS]; /* if call-scoped */
    char name[];
} kv_layer;

struct pli_kv {
    pli_graph *graph;
    pli_kv_lifetime lifetime;
    pli_value *capacity;
    pli_dtype dtype;
    pli_variable *anchor; /* marks where it was made, for the variables that layers add */
    pli_value
        *outer_finished;   /* the flags of the loop that it was made in, which are not its rows' */
    pli_variable *lengths; /* [rows] */
    int advances;
    kv_tokens tokens;
    kv_layer *layers;
};

/* Where the rows' keys are, for the layers with one window. */
typedef struct {
    int64_t window;     /* of their pages, if the caller owns them */
    pli_value *table;   /* [rows, width], likewise */
    pli_value *origins; /* [rows]: the position at a row's first place, or NULL for 0 */
    pli_value *count;   /* a size: the places of a row */
} kv_places;

kv_places kv_places_for(const pli_kv *kv, pli_value *window);

/* x [rows] as a value for each token, or one that broadcasts to that. */
pli_value *kv_for_each_token(const kv_tokens *tokens, pli_value *x);

/* A value for each token, with any more axes, in the caller's shape; and back. */
pli_value *kv_with_batch_axes(const kv_tokens *tokens, pli_value *x);
pli_value *kv_with_rows(const kv_tokens *tokens, pli_value *x);

/* A value for each token, with any more axes, made zero for padding. */
pli_value *kv_without_padding(const kv_tokens *tokens, pli_value *x);

/* Appends x, the new keys or values without padding, to the layer's. Gives them all, as
 * [rows, places, heads, size], or with a table [pages, slots, heads, size]. */
pli_value *kv_append(const pli_kv *kv, kv_layer *layer, kv_kind kind, const kv_places *places,
                     pli_value *x);

#endif
