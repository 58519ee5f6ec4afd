/* Caches of keys and values for any attention, and of each row's state for recurrent layers. They
 * are built on pliant.h, and errors and option structs work as they do there.
 *
 * In a graph:
 *   1. Choose a lifetime.         pli_kv_new
 *   2. Announce the new tokens.   pli_kv_advance, which gives their positions
 *   3. Run each layer.            pli_kv_attention, pli_kv_causal_conv, pli_kv_linear_attention,
 *                                 or pli_kv_state and pli_kv_set_state
 *
 * Between calls, if the caller owns the cache:
 *   pli_kv_cache_new, pli_kv_cache_run, pli_kv_cache_reset, _rewind, _fork, _reorder, _save */
#ifndef PLIANT_KV_H
#define PLIANT_KV_H

#include "pliant.h"
#include "pliant_explain.h"
#include "pliant_recurrent.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- In a graph ------------------------------------------------------------------------------
 *
 * Model code is the same for every lifetime. Shapes and dtype come from the layers. */

/* It belongs to its graph. Like a value, it is NULL after an error, and NULL is passed on. */
typedef struct pli_kv pli_kv;

typedef enum {
    /* Empty whenever the program reaches pli_kv_new, and gone after the call. Make it before a loop
     * to use it in every iteration. Gradients pass through it. */
    PLI_KV_CALL_SCOPED,
    /* The pli_kv_cache that is given to pli_kv_cache_run. A graph has at most one. */
    PLI_KV_CALLER_OWNED,
    /* Nothing is kept: one pli_kv_advance over whole rows, to score or train in one pass. */
    PLI_KV_UNCACHED,
} pli_kv_lifetime;

typedef struct {
    size_t size;
    pli_value *capacity; /* a size: the most tokens of a row, padding included; call-scoped only */
    pli_dtype dtype;     /* of keys and values, as for pli_kv_round; default: their own */
} pli_kv_options;

PLI_API pli_kv *pli_kv_new(pli_graph *graph, pli_kv_lifetime lifetime,
                           const pli_kv_options *options);

/* What a cache of this dtype holds for keys or values x [..., heads, size], as f32. The
 * gradient passes through unchanged. `dtype` is a float, or PLI_I8: a token's head then has an f32
 * scale, its greatest magnitude over 127, and each element is the nearest multiple of that. */
PLI_API pli_value *pli_kv_round(pli_value *x, pli_dtype dtype);

typedef struct {
    size_t size;
    pli_value *offsets; /* [rows + 1], for ragged [tokens, ...]: see pli_attention_options */
    pli_value *counts;  /* [batch...]: how many of a row's tokens are real; the rest are padding */
} pli_kv_advance_options;

/* Appends tokens to every row, and gives their positions: i64[batch..., tokens]. Only the shape of
 * x is used, [batch..., tokens, ...], where `token_axis` is the axis of the tokens. Each layer must
 * then run once, in the same loop or condition; until all have, the rows do not grow.
 *
 * Padding is not kept, its position is 0, and the layers here give zeros for it. In a loop, the
 * tokens of rows that have finished count as padding. */
PLI_API pli_value *pli_kv_advance(pli_kv *kv, pli_value *x, int token_axis,
                                  const pli_kv_advance_options *options);

/* Keeps k and v under the layer's name, and gives causal pli_attention of q over the layer's keys
 * so far. All three are [batch..., tokens, heads, size]. Set no offsets, lengths, page table or
 * scales. A caller-owned cache frees what falls out of a window whose size is constant. */
PLI_API pli_value *pli_kv_attention(pli_kv *kv, const char *layer, pli_value *q, pli_value *k,
                                    pli_value *v, const pli_attention_options *options);

/* For a mask or a bias: the position of each key that a layer with this window (or NULL) holds,
 * for each new token: i64[batch..., tokens, keys]. A key that the token cannot see has -1. */
PLI_API pli_value *pli_kv_key_positions(pli_kv *kv, pli_value *window);

/* In place of pli_kv_attention, for attention written in other ops: keeps k and v, and gives a copy
 * of the layer's keys and values, [batch..., keys, heads, size], in the order of
 * pli_kv_key_positions. Unused slots are zero. Not for ragged rows. */
PLI_API pli_status pli_kv_history(pli_kv *kv, const char *layer, pli_value *k, pli_value *v,
                                  pli_value *window, pli_value **keys, pli_value **values);

/* -- Recurrent layers --
 *
 * Such a layer keeps one state of a fixed size for each row. States are never rounded. */

/* Begins a layer of your own, and gives each row's state before the new tokens: [batch...,
 * shape...], or [rows, shape...] if ragged. An empty row has zeros. The shape is constant. A layer
 * with several states gives each a name. */
PLI_API pli_value *pli_kv_state(pli_kv *kv, const char *layer, pli_dtype dtype, int rank,
                                pli_value *const *shape);

/* Ends that layer, with each row's state after its real tokens. A row that has none keeps its
 * state, whatever `next` holds for it. */
PLI_API pli_status pli_kv_set_state(pli_kv *kv, const char *layer, pli_value *next);

/* pli_causal_conv of x [batch..., tokens, channels], with the history in the cache. */
PLI_API pli_value *pli_kv_causal_conv(pli_kv *kv, const char *layer, pli_value *x, pli_value *taps);

/* pli_linear_attention of q, k and v [batch..., tokens, heads, size], with the states in the cache.
 * Set only log_decay and beta, which broadcast to [batch..., tokens, value heads]. */
PLI_API pli_value *pli_kv_linear_attention(pli_kv *kv, const char *layer, pli_value *q,
                                           pli_value *k, pli_value *v,
                                           const pli_linear_attention_options *options);

/* ---- Caller-owned caches ---------------------------------------------------------------------
 *
 * A list of rows, each with its own length, in pages and states that rows may share. It takes its
 * layers from the first program or file that it meets, and refuses any with other layers. Nothing
 * here compiles. One call at a time. */

typedef struct pli_kv_cache pli_kv_cache;

#define PLI_KV_PAGE_TOKENS 32

typedef struct {
    size_t size;
    int rows;         /* at first, all empty; default 0 */
    int64_t capacity; /* the most tokens of a row; default: no limit. It takes no memory */
    /* A layer with a window keeps enough to undo a row's latest call, or to rewind this many
     * tokens, whichever is more. */
    int64_t rewind_margin;
} pli_kv_cache_options;

PLI_API pli_kv_cache *pli_kv_cache_new(const pli_kv_cache_options *options);
PLI_API void pli_kv_cache_free(pli_kv_cache *cache);

/* The rows of one call, in the row-major order of the program's batch axes. */
typedef struct {
    size_t size;
    int count;       /* of rows; default: all of the cache's, if `rows` is NULL */
    const int *rows; /* each at most once; default: 0, 1, 2 and so on */
    /* The most tokens that the call appends to a row: a number for each, or else one for all. A row
     * grows by what the program actually appends, which is less if a loop ends early. */
    const int64_t *row_tokens;
    int64_t tokens;
} pli_kv_call;

/* pli_run, for a program with a PLI_KV_CALLER_OWNED cache. */
PLI_API pli_status pli_kv_cache_run(pli_kv_cache *cache, const pli_kv_call *call,
                                    pli_runner *runner, const pli_program *program, int input_count,
                                    const pli_tensor *inputs, int output_count,
                                    pli_tensor *outputs);

/* pli_prepare, likewise. */
PLI_API pli_status pli_kv_cache_prepare(pli_kv_cache *cache, pli_runner *runner,
                                        const pli_program *program);

PLI_API int pli_kv_cache_rows(const pli_kv_cache *cache);

/* A row's count of tokens, which is its next position. -1, with an error, for no such row. */
PLI_API int64_t pli_kv_cache_length(const pli_kv_cache *cache, int row);

/* -- None of these reads or writes a key, a value or a state -- */

#define PLI_ALL_ROWS (-1)

/* Empties one row, or PLI_ALL_ROWS. */
PLI_API pli_status pli_kv_cache_reset(pli_kv_cache *cache, int row);

/* Keeps a row's first `length` tokens. That must be 0, or between the row's rewind limit and its
 * length. The limit is 0 until a sliding window has dropped tokens. For a row that does not exist
 * it is -1, with an error.
 *
 * With recurrent layers a row can go back only to a snapshot, and loses the later ones. Its limit
 * is its first snapshot, or with none its length. */
PLI_API pli_status pli_kv_cache_rewind(pli_kv_cache *cache, int row, int64_t length);
PLI_API int64_t pli_kv_cache_rewind_limit(const pli_kv_cache *cache, int row);

/* The greatest length, up to `most`, that a row can rewind to. -1, with an error, as above. */
PLI_API int64_t pli_kv_cache_rewind_point(const pli_kv_cache *cache, int row, int64_t most);

/* Keeps a row's present states, so that it can rewind to this length. Its forks can too. A snapshot
 * lasts until it is dropped, or a sliding window has passed it. Neither call does anything without
 * recurrent layers, and dropping a snapshot that is not there does nothing. */
PLI_API pli_status pli_kv_cache_snapshot(pli_kv_cache *cache, int row);
PLI_API pli_status pli_kv_cache_drop_snapshot(pli_kv_cache *cache, int row, int64_t length);

/* Adds empty rows at the end; removes a row, so that later ones move down by one. */
PLI_API pli_status pli_kv_cache_add_rows(pli_kv_cache *cache, int count);
PLI_API pli_status pli_kv_cache_drop_row(pli_kv_cache *cache, int row);

/* Makes row `into` a copy of `row`. With `into` equal to the number of rows, it is a new one. */
PLI_API pli_status pli_kv_cache_fork(pli_kv_cache *cache, int row, int into);

/* The cache then has `count` rows, and row i is what row sources[i] was. */
PLI_API pli_status pli_kv_cache_reorder(pli_kv_cache *cache, int count, const int *sources);

/* -- Memory and files -- */

/* Gives unused pages back to the system now. Otherwise a call does that once most pages have long
 * been unused. */
PLI_API pli_status pli_kv_cache_trim(pli_kv_cache *cache);

/* Says that the rows will come to hold about this many bytes, and no more; 0 for unknown. Storage
 * then grows in fewer, larger steps, and passes the budget only if the rows do, or by up to a
 * quarter if the layers are of several kinds. */
PLI_API pli_status pli_kv_cache_set_budget(pli_kv_cache *cache, int64_t bytes);

/* Runs nothing. `held` is the bytes that the call's rows hold now, where a shared page counts once,
 * and `added` the most that the call would take besides. Either may be NULL. */
PLI_API pli_status pli_kv_cache_measure(pli_kv_cache *cache, const pli_kv_call *call, int64_t *held,
                                        int64_t *added);

typedef struct {
    size_t size;
    int layers;
    int64_t tokens;       /* the sum of the rows' lengths */
    int64_t live_bytes;   /* of the pages and states that rows hold; a shared one counts once */
    int64_t bytes;        /* of all pages and states */
    int64_t state_bytes;  /* of one row's states, or one snapshot */
    int recurrent_layers; /* how many of `layers` keep a state */
    int64_t window;       /* the narrowest sliding window, or 0 */
} pli_kv_cache_info;

PLI_API pli_status pli_kv_cache_get_info(const pli_kv_cache *cache, pli_kv_cache_info *info);

typedef struct {
    size_t size;
    int64_t rows, length; /* the tokens of each row */
    int64_t chunk;        /* the most tokens that a call appends to a row; default: `length` */
    int snapshots;        /* of each row */
} pli_kv_sizes;

/* The most bytes that a cache holds during a call of the explained program, if no rows share any
 * and it has no rewind_margin. */
PLI_API pli_status pli_kv_cache_bytes(const pli_explanation *explanation, const pli_kv_sizes *sizes,
                                      int64_t *bytes);

/* The same for the layers that a cache has, as `live_bytes` counts it. */
PLI_API pli_status pli_kv_cache_estimate(const pli_kv_cache *cache, const pli_kv_sizes *sizes,
                                         int64_t *bytes);

/* Saves all rows as one file, written whole or not at all: see docs/reference/caches.md. A hash of
 * `weights` identifies the model, and loading refuses another. If both calls get NULL, only the
 * layers' names, types and windows tell models apart. Loading replaces all rows. */
PLI_API pli_status pli_kv_cache_save(const pli_kv_cache *cache, const char *path,
                                     pli_store *weights);
PLI_API pli_status pli_kv_cache_load(pli_kv_cache *cache, const char *path, pli_store *weights);

#ifdef __cplusplus
}
#endif
#endif
