/* The graph side of a KV cache. Internally the batch axes are flattened into one axis of rows. A
 * per-token value has the shape [rows, tokens], or [tokens] for ragged rows. */
#ifndef PLIANT_NN_KV_GRAPH_H
#define PLIANT_NN_KV_GRAPH_H

#include "pliant_kv.h"

#include "base/tensor.h"
#include "nn/kv/layout.h"

/* The tokens of the latest pli_kv_advance. */
typedef struct {
    int depth; /* the nesting depth of the block that it was called in */
    int rank;
    pli_value *shape[PLI_MAX_RANK]; /* batch..., tokens */
    pli_value *offsets;             /* if ragged */
    pli_value *rows;                /* a size */
    bool counted;                   /* the caller pads rows */

    pli_value *row, *position; /* for each token; padding follows its row's real tokens */
    pli_value *real;           /* for each token, or NULL if all are */

    /* For each row: its length before and after the new tokens, and where its padding ends. The end
     * is 0 if all its new tokens are padding, so that a finished row costs no attention. */
    pli_value *starts, *lengths, *ends;
} kv_tokens;

typedef struct kv_layer {
    struct kv_layer *next;
    int advances;                   /* how many calls of pli_kv_advance it has run after */
    pli_variable *stored[KV_KINDS]; /* if call-scoped */
    pli_value *old_state;           /* [rows, ...], from pli_kv_state until pli_kv_set_state */
    bool recurrent;
    char name[];
} kv_layer;

struct pli_kv {
    pli_graph *graph;
    pli_kv_lifetime lifetime;
    pli_value *capacity;
    pli_dtype dtype;
    pli_variable *anchor; /* marks the block where the cache was made, for the layers' variables */
    /* The flags of the loop that the cache was made in. They do not describe its rows. */
    pli_value *outer_finished;
    pli_variable *lengths; /* [rows] */
    int advances;
    kv_tokens tokens;
    kv_layer *layers;
};

/* Opens a scope for the function's messages. False if the cache cannot be used. */
bool kv_enter(const pli_kv *kv, const char *function, const char *layer);

/* NULL, with no error, if the cache has no such layer. */
kv_layer *kv_find_layer(const pli_kv *kv, const char *name);

/* Checks that a layer runs once after each pli_kv_advance. If it missed some tokens, or appended
 * them twice, it would read slots that nothing wrote. */
kv_layer *kv_claim_layer(pli_kv *kv, const char *name, bool recurrent);

/* Rows grow only once every layer has taken the new tokens, so a cache never has gaps. */
void kv_commit_if_complete(const pli_kv *kv);

/* Checks that x is floats with the tokens' axes and `trailing` more, and returns it as a per-token
 * value with zeros for padding. */
pli_value *kv_read_tokens(const pli_kv *kv, const char *name, pli_value *x, int trailing);

/* The slots that hold the rows' keys, for all layers with the same window. */
typedef struct {
    int64_t window;     /* caller-owned only */
    pli_value *table;   /* caller-owned only: the page table, [rows, width] */
    pli_value *origins; /* [rows]: the position in each row's first slot, or NULL for 0 */
    pli_value *count;   /* a size: the number of slots in a row */
} kv_slots;

kv_slots kv_slots_for(const pli_kv *kv, pli_value *window);

/* Turns x [rows] into a per-token value, or one that broadcasts to that shape. */
pli_value *kv_for_each_token(const kv_tokens *tokens, pli_value *x);

/* These convert a per-token value, which may have trailing axes, to the caller's batch axes and
 * back. */
pli_value *kv_with_batch_axes(const kv_tokens *tokens, pli_value *x);
pli_value *kv_with_rows(const kv_tokens *tokens, pli_value *x);

/* Zeroes the padding of a per-token value, which may have trailing axes. */
pli_value *kv_without_padding(const kv_tokens *tokens, pli_value *x);

/* Appends x, the new keys or values with their padding zeroed, to the layer. Sets held[kind] to all
 * that the layer holds: [rows, slots, heads, size], or with a page table [pages, slots, heads,
 * size]. If those are i8, it sets their scales in `held` too, as heads of size 1. */
void kv_append(const pli_kv *kv, kv_layer *layer, kv_kind kind, const kv_slots *slots, pli_value *x,
               pli_value *held[KV_ATTENTION_KINDS]);

static inline bool kv_can_hold(pli_dtype dtype) { return dtype == PLI_I8 || dtype_is_real(dtype); }

/* Rounds x to i8, and sets the scales: [..., heads, 1]. */
pli_value *kv_quantize(pli_value *x, pli_value **scales);

/* Without scales, this is x. */
pli_value *kv_dequantize(pli_value *x, pli_value *scales);

#endif
