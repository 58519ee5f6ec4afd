/* Pliant: compile a tensor program once, and run it at every size.
 *
 *   1. Build a graph.      pli_graph_new, pli_input, pli_state, operations, pli_output
 *   2. Compile it.         pli_compile
 *   3. Keep state.         pli_store_new, pli_store_set, in pliant_store.h
 *   4. Run it.             pli_runner_new, pli_runner_attach, pli_run
 *
 * A call that fails returns NULL or a status other than PLI_OK, leaves a message in
 * pli_last_error(), and changes nothing. The library never aborts, exits or prints.
 *
 * Option structs start with their own size: write `{.size = sizeof options, ...}`. A zero field,
 * or NULL for the whole struct, asks for the default. A struct that Pliant fills needs its size
 * too. Unless a comment says otherwise, a call keeps no pointer that it is given, but for a
 * callback and its context. Every *_free accepts NULL.
 *
 * Later releases may add values to enums, and fields to the ends of structs that start with their
 * size or that Pliant owns. docs/reference/formats.md says what stays. */
#ifndef PLIANT_H
#define PLIANT_H

#include "pliant_base.h"
#include "pliant_store.h"
#include "pliant_tensor_file.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PLI_VERSION "0.1.0"
#define PLI_VERSION_NUMBER 1000 /* major * 1000000 + minor * 1000 + patch */

/* PLI_VERSION_NUMBER of the library, which may be newer than this header. */
PLI_API int pli_version_number(void);

/* ---- Graphs ----------------------------------------------------------------------------------
 *
 * Values belong to their graph. A constructor that fails records the graph's first error and
 * returns NULL, which every constructor passes on: write the maths, and check once, at
 * pli_compile. One thread at a time may build a graph. */

typedef struct pli_graph pli_graph;
typedef struct pli_value pli_value;

PLI_API pli_graph *pli_graph_new(void);
PLI_API void pli_graph_free(pli_graph *graph);

/* PLI_OK, or the first error, with its message put back in pli_last_error(). */
PLI_API pli_status pli_graph_status(const pli_graph *graph);

/* Records an error from a layer of your own. Returns NULL. */
PLI_API pli_value *pli_graph_fail(pli_graph *graph, const char *format, ...) PLI_PRINTF(2, 3);

/* Zeroed memory that lives as long as the graph, for layers built on this header. */
PLI_API void *pli_graph_allocate(pli_graph *graph, size_t bytes);

/* Scopes and names appear in error messages: "block3/mlp: matmul: ...". */
PLI_API void pli_scope_push(pli_graph *graph, const char *format, ...) PLI_PRINTF(2, 3);
PLI_API void pli_scope_pop(pli_graph *graph);
PLI_API pli_value *pli_name(pli_value *x, const char *name);

/* The text form, described in docs/reference/formats.md. Free the text with pli_text_free. */
PLI_API char *pli_graph_print(const pli_graph *graph);
PLI_API pli_graph *pli_graph_parse(const char *text, size_t length);
PLI_API void pli_text_free(char *text);

/* A copy in which each of these sizes is a constant, so that its program takes no other value. A
 * size that is an expression, and not a single symbol, is ignored. */
PLI_API pli_graph *pli_graph_specialize(const pli_graph *graph, int count, pli_value *const *sizes,
                                        const int64_t *values);

/* The two arguments `count, items` of the functions that take a list. */
#define PLI_LIST_OF(type, ...) \
    (int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type)), ((type[]){__VA_ARGS__})
#define PLI_VALUES(...) PLI_LIST_OF(pli_value *, __VA_ARGS__)
#define PLI_AXES(...) PLI_LIST_OF(int, __VA_ARGS__)

/* -- Arguments, state and results --
 *
 * A type is written "f32[n, 2*n + 1, 64]", or "f32" for a scalar. A new name in it declares a
 * symbol of 0 or more, which each call binds from the axis where it stands alone. */

/* The next argument of the program. */
PLI_API pli_value *pli_input(pli_graph *graph, const char *name, const char *type);

/* The next argument: an i64 scalar that is also a symbol, so it can serve as a size. */
PLI_API pli_value *pli_size(pli_graph *graph, const char *name, int64_t min, int64_t max);

/* Declares a symbol for later types to use, with a range and a divisor (1 for none). */
PLI_API pli_value *pli_symbol(pli_graph *graph, const char *name, int64_t min, int64_t max,
                              int64_t divisor);

/* The tensor of this name in the runner's stores, as it is when the call begins. Declaring it
 * again with the same type gives the same value. */
PLI_API pli_value *pli_state(pli_graph *graph, const char *name, const char *type);

/* Makes `next` the value of `state` after the call. Returns `next`. */
PLI_API pli_value *pli_assign(pli_value *state, pli_value *next);

/* Lets a call write `state` before all its checks have passed, which saves a copy where a check or
 * a loop needs the update. Use it only for writes that do no harm if the call is then refused, like
 * those beyond a cache's length. */
PLI_API void pli_allow_early_writes(pli_value *state);

/* The next result of the program. */
PLI_API void pli_output(pli_graph *graph, const char *name, pli_value *x);

/* -- Scalars and sizes --
 *
 * A size is an i64 scalar made from literals, symbols and pli_dim with add, sub, mul, neg,
 * floor_div, mod, min, max, comparisons and where. Sizes and literals take the dtype of the tensor
 * that they meet. */

PLI_API pli_value *pli_int(pli_graph *graph, int64_t value);
PLI_API pli_value *pli_float(pli_graph *graph, double value);

PLI_API pli_graph *pli_graph_of(const pli_value *x);
PLI_API pli_dtype pli_dtype_of(const pli_value *x);
PLI_API int pli_rank(const pli_value *x);
PLI_API pli_value *pli_dim(pli_value *x, int axis); /* here and below, axis -1 is the last */

/* Whether `size` is the same at every call, and if so its value. */
PLI_API bool pli_constant_size(const pli_value *size, int64_t *value);

/* A size as it is written in a type, valid as long as its graph. NULL for any other value. */
PLI_API const char *pli_size_text(const pli_value *x);

/* A size's value, given those of the first `count` symbols, in the order of their declaration.
 * False if it needs another symbol, overflows, or is not a size. */
PLI_API bool pli_evaluate_size(const pli_value *size, int count, const int64_t *symbols,
                               int64_t *value);

typedef enum { PLI_NO, PLI_YES, PLI_UNKNOWN } pli_proof;

/* Whether a comparison of sizes holds at every call, at none, or neither is known. */
PLI_API pli_proof pli_prove(const pli_value *condition);

/* Refuses each call in which a comparison of sizes is false. `what` begins the message. */
PLI_API void pli_require(pli_value *condition, const char *what);

/* Refuses each call in which an entry of the integer tensor x is outside [min, limit), two sizes.
 * The message is `what`, followed by the entry's value. */
PLI_API void pli_check(pli_value *x, pli_value *min, pli_value *limit, const char *what);

/* -- Elementwise --
 *
 * Shapes broadcast from the right, and only a literal 1 stretches. Mixed dtypes promote as in
 * PyTorch, and unsigned with signed ones as in NumPy, but arithmetic on bool gives i64. Integers
 * wrap, and a zero divisor gives 0. f16 and bf16 results are computed in f32 and rounded after each
 * operation. */

PLI_API pli_value *pli_neg(pli_value *a);
PLI_API pli_value *pli_abs(pli_value *a);
PLI_API pli_value *pli_sign(pli_value *a);
PLI_API pli_value *pli_floor(pli_value *a);
PLI_API pli_value *pli_ceil(pli_value *a);
PLI_API pli_value *pli_round(pli_value *a); /* halves go to the even neighbour */
PLI_API pli_value *pli_sqrt(pli_value *a);
PLI_API pli_value *pli_rsqrt(pli_value *a);
PLI_API pli_value *pli_exp(pli_value *a);
PLI_API pli_value *pli_log(pli_value *a);
PLI_API pli_value *pli_sin(pli_value *a);
PLI_API pli_value *pli_cos(pli_value *a);
PLI_API pli_value *pli_tanh(pli_value *a);
PLI_API pli_value *pli_erf(pli_value *a);
PLI_API pli_value *pli_sigmoid(pli_value *a);

PLI_API pli_value *pli_add(pli_value *a, pli_value *b);
PLI_API pli_value *pli_sub(pli_value *a, pli_value *b);
PLI_API pli_value *pli_mul(pli_value *a, pli_value *b);
PLI_API pli_value *pli_div(pli_value *a, pli_value *b);       /* integers give f32 */
PLI_API pli_value *pli_floor_div(pli_value *a, pli_value *b); /* rounds down, as in Python */
PLI_API pli_value *pli_mod(pli_value *a, pli_value *b);       /* has the sign of b */
PLI_API pli_value *pli_pow(pli_value *a, pli_value *b);       /* integers give f32 */
PLI_API pli_value *pli_min(pli_value *a, pli_value *b);       /* NaN wins */
PLI_API pli_value *pli_max(pli_value *a, pli_value *b);

PLI_API pli_value *pli_eq(pli_value *a, pli_value *b);
PLI_API pli_value *pli_ne(pli_value *a, pli_value *b);
PLI_API pli_value *pli_lt(pli_value *a, pli_value *b);
PLI_API pli_value *pli_le(pli_value *a, pli_value *b);
PLI_API pli_value *pli_gt(pli_value *a, pli_value *b);
PLI_API pli_value *pli_ge(pli_value *a, pli_value *b);

/* Logical on bool, bitwise on integers. */
PLI_API pli_value *pli_not(pli_value *a);
PLI_API pli_value *pli_and(pli_value *a, pli_value *b);
PLI_API pli_value *pli_or(pli_value *a, pli_value *b);
PLI_API pli_value *pli_xor(pli_value *a, pli_value *b);

/* These see an integer's bits, whether its dtype is signed or not. A count that is negative, or at
 * least the width, shifts every bit out. An arithmetic shift fills with copies of the top bit. */
PLI_API pli_value *pli_shift_left(pli_value *a, pli_value *b);
PLI_API pli_value *pli_shift_right_arithmetic(pli_value *a, pli_value *b);
PLI_API pli_value *pli_shift_right_logical(pli_value *a, pli_value *b);
PLI_API pli_value *pli_popcount(pli_value *a); /* how many bits are set */
PLI_API pli_value *pli_clz(pli_value *a);      /* how many leading bits are zero */

PLI_API pli_value *pli_where(pli_value *condition, pli_value *a, pli_value *b);

/* A float becomes an integer by truncation, saturating; NaN becomes 0. */
PLI_API pli_value *pli_cast(pli_value *x, pli_dtype dtype);

/* The same bits, as another dtype of that size. Neither is bool. A NaN may lose its payload. */
PLI_API pli_value *pli_bitcast(pli_value *x, pli_dtype dtype);

/* -- Reductions: each drops `axis`, or with PLI_ALL_AXES gives a scalar -- */

#define PLI_ALL_AXES INT32_MAX

PLI_API pli_value *pli_sum(pli_value *x, int axis); /* bool and integers but u64 give i64 */
PLI_API pli_value *pli_prod(pli_value *x, int axis);
PLI_API pli_value *pli_mean(pli_value *x, int axis);
/* Of an empty axis: the dtype's lowest value. */
PLI_API pli_value *pli_amax(pli_value *x, int axis);
PLI_API pli_value *pli_amin(pli_value *x, int axis);
PLI_API pli_value *pli_argmax(pli_value *x, int axis); /* the first on a tie; NaN wins */
PLI_API pli_value *pli_argmin(pli_value *x, int axis);

PLI_API pli_value *pli_cumsum(pli_value *x, int axis); /* keeps the axis */

/* The i64 indices that sort x along an axis. Ties keep their order, and NaN is the greatest. */
PLI_API pli_value *pli_argsort(pli_value *x, int axis, bool descending);

/* The first k of those indices, with no sort of the rest. `k` is a size, at most that of the axis.
 */
PLI_API pli_value *pli_top_k(pli_value *x, int axis, pli_value *k, bool greatest);

/* -- Shapes -- */

/* One size may be the literal -1, for "what is left". */
PLI_API pli_value *pli_reshape(pli_value *x, int rank, pli_value *const *sizes);
PLI_API pli_value *pli_expand(pli_value *x, int rank, pli_value *const *sizes);
PLI_API pli_value *pli_permute(pli_value *x, int rank, const int *axes);
PLI_API pli_value *pli_transpose(pli_value *x, int axis, int other_axis);
PLI_API pli_value *pli_unsqueeze(pli_value *x, int axis);
PLI_API pli_value *pli_squeeze(pli_value *x, int axis);

/* Merges the axes from `first` to `last`; splits one axis into several (one may be -1). */
PLI_API pli_value *pli_flatten(pli_value *x, int first, int last);
PLI_API pli_value *pli_unflatten(pli_value *x, int axis, int count, pli_value *const *sizes);

/* Python's x[start:stop:step] along an axis. NULL is an omitted bound. */
PLI_API pli_value *pli_slice(pli_value *x, int axis, pli_value *start, pli_value *stop,
                             int64_t step);

/* Exactly `length` entries from `start`. A range outside the axis is refused. */
PLI_API pli_value *pli_narrow(pli_value *x, int axis, pli_value *start, pli_value *length);

PLI_API pli_value *pli_concat(int axis, int count, pli_value *const *parts);
PLI_API pli_value *pli_pad(pli_value *x, int axis, pli_value *before, pli_value *after,
                           pli_value *fill);

/* -- Making tensors -- */

PLI_API pli_value *pli_arange(pli_value *start, pli_value *stop); /* i64 */
PLI_API pli_value *pli_full(pli_value *fill, pli_dtype dtype, int rank, pli_value *const *sizes);

/* 64 random bits for each pair of i64 key and counter: the way to derive one key from another. */
PLI_API pli_value *pli_random_bits(pli_value *a, pli_value *b);

/* The same by Threefry-2x32 with 20 rounds, which is JAX's generator. The key a, the counter b and
 * the result are u64, each with the first of its two words in its high half. */
PLI_API pli_value *pli_threefry(pli_value *a, pli_value *b);

/* f32 numbers in [0, 1), or standard normal. Element i depends on `key` and `counter + i` alone.
 * Both are integers, scalars or tensors that broadcast to the shape. */
PLI_API pli_value *pli_random_uniform(pli_value *key, pli_value *counter, int rank,
                                      pli_value *const *sizes);
PLI_API pli_value *pli_random_normal(pli_value *key, pli_value *counter, int rank,
                                     pli_value *const *sizes);

/* Zeroes each element with probability `rate` (a scalar), and scales the others by 1 / (1 - rate).
 * `key` is a scalar, or has the leading axes of x: each key then covers its own slice, whose
 * result does not depend on where in a batch it stands. */
PLI_API pli_value *pli_dropout(pli_value *x, pli_value *rate, pli_value *key);

/* -- Indexing --
 *
 * An index outside [0, size) refuses the call. Where indices repeat, the last update wins, or
 * additions happen in order. */

/* Whole slices: the axes of `indices` replace `axis`, as in numpy.take. */
PLI_API pli_value *pli_gather(pli_value *x, int axis, pli_value *indices);
PLI_API pli_value *pli_index_copy(pli_value *x, int axis, pli_value *indices, pli_value *updates);
PLI_API pli_value *pli_index_add(pli_value *x, int axis, pli_value *indices, pli_value *updates);

/* Single elements: `indices` has the rank of x, as in torch.gather and torch.scatter. */
PLI_API pli_value *pli_gather_along(pli_value *x, int axis, pli_value *indices);
PLI_API pli_value *pli_scatter(pli_value *x, int axis, pli_value *indices, pli_value *updates);
PLI_API pli_value *pli_scatter_add(pli_value *x, int axis, pli_value *indices, pli_value *updates);

/* NumPy's x[i, j, ...], with one index tensor for each axis of x. They broadcast together. */
PLI_API pli_value *pli_gather_nd(pli_value *x, int count, pli_value *const *indices);
PLI_API pli_value *pli_scatter_nd(pli_value *x, int count, pli_value *const *indices,
                                  pli_value *updates);
PLI_API pli_value *pli_scatter_add_nd(pli_value *x, int count, pli_value *const *indices,
                                      pli_value *updates);

/* -- Matrices, norms and attention -- */

/* As numpy.matmul. f16 and bf16 operands are read as they are stored, and summed in f32. */
PLI_API pli_value *pli_matmul(pli_value *a, pli_value *b);

/* Mixed precision: rounds both operands to bf16, and gives their product in f32. Its gradients are
 * such products too. Any product of two bf16 operands runs on the CPU's matrix unit, if it has one.
 */
PLI_API pli_value *pli_matmul_bf16(pli_value *a, pli_value *b);

/* Multiplies each group of rows by its own matrix, as a mixture of experts does. x is [rows, in],
 * and group g has rows offsets[g] to offsets[g + 1]. `weights` is [groups * out, in]: the groups'
 * matrices one after another, each [out, in] like a linear layer's. The result is f32[rows, out],
 * or f64 if an operand is. Offsets start at 0 and never fall, and rows past the last give zeros.
 * Only the weights of groups that have rows are read, and a row has the bits that pli_matmul gives
 * it, or pli_matmul_bf16 if both operands are bf16. */
PLI_API pli_value *pli_grouped_matmul(pli_value *x, pli_value *weights, pli_value *offsets);

/* Sorts the entries of an integer tensor into groups, of which there are `groups`, a size. With the
 * entries numbered in row-major order, `order` [entries] lists those of group 0, then those of
 * group 1 and so on, each group in ascending order. `offsets` [groups + 1] says where in it each
 * group begins, and `inverse`, with the shape of `indices`, where each entry is. All three are i64,
 * and any of the pointers may be NULL. */
PLI_API pli_status pli_group_by(pli_value *indices, pli_value *groups, pli_value **order,
                                pli_value **offsets, pli_value **inverse);

PLI_API pli_value *pli_softmax(pli_value *x, int axis);
PLI_API pli_value *pli_log_softmax(pli_value *x, int axis);

/* Over the last axis. `weight` and `bias` may be NULL. */
PLI_API pli_value *pli_layer_norm(pli_value *x, pli_value *weight, pli_value *bias, double epsilon);
PLI_API pli_value *pli_rms_norm(pli_value *x, pli_value *weight, double epsilon);

/* Rotates elements i and i + d/2 of each head by positions * frequencies[i].
 * x is [..., heads, d], positions [...], frequencies [d/2]. */
PLI_API pli_value *pli_rope(pli_value *x, pli_value *positions, pli_value *frequencies);

typedef struct {
    size_t size;
    bool causal;       /* a row's last query lines up with its last key */
    pli_value *window; /* a size: a query sees only keys less than this many positions from it */
    pli_value *scale;  /* a scalar; default 1/sqrt(d) */
    pli_value *mask;   /* bool, true to attend; broadcasts to [..., heads, queries, keys] */
    pli_value *bias;   /* added to the scaled scores; broadcasts likewise */

    /* Ragged rows: q is [tokens, heads, d], and row r has tokens offsets[r] to offsets[r + 1]. */
    pli_value *query_offsets; /* [rows + 1] */
    pli_value *key_offsets;   /* [rows + 1]; default: query_offsets, unless paged */

    /* Caches: row r has key_lengths[r] live keys, and the others have no effect. With a page table,
     * k and v are [pages, page size, kv heads, d], and key j of row r is in page page_table[r, j /
     * page size]. Unused entries of the table must name some page too. */
    pli_value *key_lengths; /* [rows] */
    pli_value *page_table;  /* [rows, most pages of a row] */

    /* Dropout on the probabilities. With a key for each row, a row's result depends on its key and
     * on positions within it, and not on its place in the batch. */
    pli_value *dropout;     /* a scalar rate */
    pli_value *dropout_key; /* an integer scalar, or [rows] */

    /* A scalar above 0. A scaled score s becomes soft_cap * tanh(s / soft_cap), before any bias. */
    pli_value *soft_cap;

    /* [heads, 2 * reach + 1], added to the scores. Entry reach + i is for a key i positions after
     * the query in its row, and keys beyond the reach take the first or the last entry. */
    pli_value *position_bias;

    /* For k or v of i8, which then stands for its product with these in f32. They have its shape
     * without the last axis, and are read fastest when stored as [pages, kv heads, 32]. */
    pli_value *key_scales, *value_scales;
} pli_attention_options;

/* q is [..., queries, heads, d], k [..., keys, kv heads, d] and v [..., keys, kv heads, dv]. The
 * result is [..., queries, heads, dv], in q's dtype. Head h reads kv head h / (heads / kv heads).
 * Masked keys have no effect, even if they hold NaN, and a query that sees no key gives zeros.
 * Caches are read fastest when stored as [pages, kv heads, d, 32] (k) and [pages, kv heads, 32, d]
 * (v), and passed through pli_permute. */
PLI_API pli_value *pli_attention(pli_value *q, pli_value *k, pli_value *v,
                                 const pli_attention_options *options);

/* The sum over tokens of -log softmax(x * transpose(weight) + bias)[target], each times its token
 * weight. Logits exist for a few hundred tokens at a time, in the gradient too.
 * x is [..., d], weight [classes, d], and targets and token_weights [...]. A token whose target is
 * negative is left out, whatever it holds. `bias` and `token_weights` may be NULL. */
PLI_API pli_value *pli_linear_cross_entropy(pli_value *x, pli_value *weight, pli_value *bias,
                                            pli_value *targets, pli_value *token_weights);

/* The same, and sets *log_probs to pli_linear_log_probs, from the same logits. */
PLI_API pli_value *pli_linear_cross_entropy_with_log_probs(pli_value *x, pli_value *weight,
                                                           pli_value *bias, pli_value *targets,
                                                           pli_value *token_weights,
                                                           pli_value **log_probs);

/* Each token's log softmax(...)[target], as [...], or 0 where its target is negative. The first
 * runs the kernel of pli_linear_cross_entropy, and the second takes logits [..., classes]. On one
 * CPU, all three get the same bits from the same f32 logits. */
PLI_API pli_value *pli_linear_log_probs(pli_value *x, pli_value *weight, pli_value *bias,
                                        pli_value *targets);
PLI_API pli_value *pli_log_probs(pli_value *logits, pli_value *targets);

/* Each is a scalar or has an entry for each row, and NULL is off. They apply in this order. */
typedef struct {
    size_t size;
    pli_value *temperature; /* 0 takes the first of the greatest logits */
    pli_value *top_k;       /* keeps the k greatest, and any tied with them; 0 keeps all */
    pli_value *top_p;       /* keeps the fewest of the greatest that have this probability */
    pli_value *min_p;       /* keeps those with at least this share of the greatest probability */
    pli_value *typical_p;   /* as top_p, from the surprisal nearest the entropy outwards */
} pli_sample_options;

/* Draws a class for each row of logits [..., classes], as i64[...]. `key` is an integer scalar, or
 * has an entry for each row, whose draw then does not depend on its place in the batch. In a loop,
 * pli_random_bits(key, index) gives each step a key. A row that holds NaN, or whose greatest logit
 * is not finite, gives what pli_argmax does. */
PLI_API pli_value *pli_sample(pli_value *logits, pli_value *key, const pli_sample_options *options);

/* -- Variables, loops and conditions --
 *
 * A block is built once, between its beginning and its end, and may use any value made before it.
 * Its own values end with it: what must outlive it goes through a variable, or pli_collect. Its
 * requirements and index checks apply only to the iterations or the branch that run, and gradients
 * pass through those. */

#define PLI_MAX_NESTING 16

/* It belongs to its graph, and keeps its dtype and shape. A float literal starts an f32. */
typedef struct pli_variable pli_variable;

PLI_API pli_variable *pli_variable_new(pli_value *initial);

/* Makes a variable as if it had been made together with `other`, outside any blocks begun since.
 * This is for a layer that first learns its shapes inside a loop. `initial` must not use an index
 * or a variable of those blocks. */
PLI_API pli_variable *pli_variable_beside(pli_variable *other, pli_value *initial);

/* The variable that stands for a state. Its final value is assigned to the state. */
PLI_API pli_variable *pli_state_variable(pli_value *state);

PLI_API pli_value *pli_read(pli_variable *variable);
PLI_API void pli_write(pli_variable *variable, pli_value *x);

/* Begins a loop of at most `bound` iterations, and gives the iteration's index. Both are sizes.
 * `finished` is NULL, or a bool variable of any shape, with a flag for each row. A flag that an
 * iteration leaves set stays set, and the loop ends once all are set. */
PLI_API pli_value *pli_loop_begin(pli_value *bound, pli_variable *finished);

/* Ends the loop, and gives the number of iterations that ran, an i64 scalar. */
PLI_API pli_value *pli_loop_end(pli_graph *graph);

/* The innermost loop's flags as this iteration began. NULL, with no error, if it has none. */
PLI_API pli_value *pli_loop_finished(pli_graph *graph);

/* pli_write for the rows that had not finished. x is a scalar, or begins with the flags' axes. */
PLI_API void pli_write_rows(pli_variable *variable, pli_value *x);

/* After the loop, the variable holds the x of every iteration: [bound, ...], with zeros for
 * iterations that did not run and for rows that had finished. x is a scalar, or begins with the
 * flags' axes. */
PLI_API pli_variable *pli_collect(pli_value *x);

/* Only the branch that a bool scalar chooses runs. pli_else is optional. */
PLI_API void pli_if(pli_value *condition);
PLI_API void pli_else(pli_graph *graph);
PLI_API void pli_if_end(pli_graph *graph);

/* How many loops and conditions have begun and not ended. */
PLI_API int pli_block_depth(const pli_graph *graph);

/* -- Gradients: more values of the same graph -- */

/* Sets gradients[i] to the gradient of the real scalar `loss` with respect to values[i]: any real
 * values, inputs and states among them. A value that the loss does not depend on gets zeros. */
PLI_API pli_status pli_gradients(pli_value *loss, int count, pli_value *const *values,
                                 pli_value **gradients);

/* The same for the sum of outputs[i] * cotangents[i]: a vector-Jacobian product. */
PLI_API pli_status pli_vjp(int output_count, pli_value *const *outputs,
                           pli_value *const *cotangents, int count, pli_value *const *values,
                           pli_value **gradients);

/* x, with no gradient passing through. */
PLI_API pli_value *pli_stop_gradient(pli_value *x);

/* x as a new value. A gradient with respect to it counts only its own uses, not those of x. */
PLI_API pli_value *pli_distinct(pli_value *x);

/* Gradient checkpointing: returns y, marked so that gradients recompute the values between `inputs`
 * and y and do not keep them. It saves memory, and costs a second forward pass there. */
PLI_API pli_value *pli_recompute(pli_value *y, int count, pli_value *const *inputs);

/* -- Exchanges: the host's turn in the middle of a call, say to sum over machines -- */

/* Lends the values to the runner's pli_exchange_handler, and sets results[i] to values[i] as the
 * handler leaves it. No gradient passes. A graph can have one exchange, after all its loops and
 * checks. */
PLI_API pli_status pli_exchange(int count, pli_value *const *values, pli_value **results);

/* ---- Programs -------------------------------------------------------------------------------- */

/* Code, and no tensors. It outlives its graph, and any number of threads may run it at once. */
typedef struct pli_program pli_program;

typedef enum {
    PLI_BACKEND_NATIVE,      /* fused loops, built by the system's C compiler */
    PLI_BACKEND_INTERPRETER, /* the same loops, interpreted: the fallback with no compiler */
    PLI_BACKEND_REFERENCE,   /* the graph as written, one operation at a time: for checking */
} pli_backend;

typedef enum {
    PLI_DEVICE_DEFAULT, /* PLIANT_DEVICE, else the CPU; with another backend than native, the CPU */
    PLI_DEVICE_CPU,
    PLI_DEVICE_CUDA, /* the first GPU that the process sees; see docs/reference/cuda.md */
} pli_device;

typedef struct {
    size_t size;
    pli_backend backend;
    /* Called after each pass with its name, its time and what it produced. */
    void (*dump)(void *context, const char *pass, double seconds, const char *text);
    void *dump_context;
    pli_device device;
} pli_compile_options;

PLI_API pli_program *pli_compile(const pli_graph *graph, const pli_compile_options *options);
PLI_API void pli_program_free(pli_program *program);

typedef struct {
    size_t size;
    int inputs, outputs;
    int steps;        /* kernel launches in one call */
    int kernels;      /* distinct generated functions */
    int state_copies; /* states whose update could not be done in place */
    int states;
} pli_program_info;

PLI_API pli_status pli_program_get_info(const pli_program *program, pli_program_info *info);

/* The name and type of a state that the program declares, valid as long as the program. */
PLI_API pli_status pli_program_state(const pli_program *program, int index, const char **name,
                                     const char **type);

/* How many programs were built, or loaded from the cache or an export, since the process began, and
 * how long that took. */
PLI_API int64_t pli_compile_count(void);
PLI_API double pli_compile_seconds(void);

/* The instruction set in use: the CPU's best, or PLIANT_ISA. NULL if that cannot be used. */
PLI_API const char *pli_isa(void);

/* Whether that set has a matrix unit (AMX or AVX512-BF16), for products of bf16. */
PLI_API bool pli_has_matrix_unit(void);

/* The instructions used for quantised weights, such as "avx512-vnni". NULL as for pli_isa. */
PLI_API const char *pli_integer_isa(void);

/* ---- Running --------------------------------------------------------------------------------- */

/* Threads and scratch memory, shared by all the programs it runs. One call at a time. */
typedef struct pli_runner pli_runner;

typedef struct {
    size_t size;
    int threads; /* default: PLIANT_THREADS, else the CPUs that the process may use */
} pli_runner_options;

PLI_API pli_runner *pli_runner_new(const pli_runner_options *options);
PLI_API void pli_runner_free(pli_runner *runner);
PLI_API int pli_runner_threads(const pli_runner *runner);
PLI_API int64_t pli_runner_scratch_bytes(const pli_runner *runner);

/* State is looked up in attached stores, in the order of attachment. A store must stay alive while
 * a runner that has it attached runs programs. */
PLI_API pli_status pli_runner_attach(pli_runner *runner, pli_store *store);
PLI_API void pli_runner_detach(pli_runner *runner, pli_store *store);

/* Each function may be NULL. They are called on the thread that runs the program, and none may use
 * the runner or its stores. A failure, from pli_fail, ends the call: after `begin` that may leave
 * states changed, and the handler must be done with all values. */
typedef struct {
    size_t size;
    /* Called once nothing else can refuse the call, and before any state is written. */
    pli_status (*begin)(void *context);
    /* Called with each value, as a vector, once it is complete. Values come in any order, while
     * others are still being computed. The handler may read and write its data until `finish`
     * returns, but `*value` itself lasts only for this call. */
    pli_status (*offer)(void *context, int index, const pli_tensor *value);
    pli_status (*finish)(void *context);
    void *context;
} pli_exchange_handler;

/* An exchange changes no value with no handler, or on PLI_BACKEND_REFERENCE. NULL removes it. */
PLI_API pli_status pli_runner_set_exchange_handler(pli_runner *runner,
                                                   const pli_exchange_handler *handler);

/* Finds the program's state and lays out its weights, which the first pli_run does otherwise. */
PLI_API pli_status pli_prepare(pli_runner *runner, const pli_program *program);

/* Inputs and outputs are in the order of their declaration. Outputs are row-major and the
 * caller's: free each with pli_tensor_free. A refused call returns none and changes no state. */
PLI_API pli_status pli_run(pli_runner *runner, const pli_program *program, int input_count,
                           const pli_tensor *inputs, int output_count, pli_tensor *outputs);

/* ---- One row of logits, on the host ----------------------------------------------------------
 *
 * A decoding loop on the host can run the CPU kernels' own routines, with no program. They refuse
 * logits that hold NaN, or whose greatest is not finite. `scratch` is aligned as a float is, and
 * has pli_row_scratch_bytes. */

PLI_API size_t pli_row_scratch_bytes(int classes);

/* As pli_sample_options, but that 0 turns each filter off. */
typedef struct {
    size_t size;
    float temperature; /* 0 is greedy */
    float min_p;
    int64_t top_k;
    double top_p, typical_p;
} pli_sampling;

/* Chooses the class that pli_sample does when its uniform number, in [0, 1), is `draw`. */
PLI_API pli_status pli_sample_row(const float *logits, int classes, const pli_sampling *sampling,
                                  double draw, void *scratch, int *choice);

/* Replaces each logit with its class's log-probability, with the bits of pli_log_probs. */
PLI_API pli_status pli_log_softmax_row(float *logits, int classes, void *scratch);

/* ---- Profiles -------------------------------------------------------------------------------- */

/* One kernel launch. Its strings are valid during the callback. */
typedef struct {
    size_t size;
    const char *kind; /* "matmul", "attention", "fused", ...; a "loop" spans its body's launches */
    const char *form; /* its sizes and dtype, in words */
    int step, depth;  /* its index in the program or loop body; the number of enclosing loops */
    double start, seconds; /* by CLOCK_MONOTONIC */
    double flops, bytes;   /* the minimum that it needs; 0 if that is not known */
} pli_kernel_profile;

typedef void pli_profile_callback(void *context, const pli_kernel_profile *launch);

/* The callback is called after each launch of any program, on the thread that runs the program.
 * NULL turns it off. Set it while no program runs. */
PLI_API void pli_set_profile_callback(pli_profile_callback *callback, void *context);

/* Measures this machine's peak arithmetic and bandwidth (its roofline), to compare a profile with.
 * It holds 256 MiB, and each measurement takes about a tenth of a second. 0 threads means the
 * default, as for a runner. */
typedef struct pli_ceilings pli_ceilings;

PLI_API pli_ceilings *pli_ceilings_new(int threads);
PLI_API void pli_ceilings_free(pli_ceilings *ceilings);
PLI_API double pli_measure_flops(pli_ceilings *ceilings);     /* of multiply-adds in registers */
PLI_API double pli_measure_bandwidth(pli_ceilings *ceilings); /* bytes read from memory a second */

/* The matrix unit's FLOP/s, on bf16 tiles in its registers. 0 if there is none. */
PLI_API double pli_measure_matrix_flops(pli_ceilings *ceilings);

#ifdef __cplusplus
}
#endif
#endif
