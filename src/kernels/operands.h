/* The operands, attributes and results of the ops that have a kernel: the contract between the
 * graph and any device. Results are f32, except a sort's. */
#ifndef PLIANT_KERNELS_OPERANDS_H
#define PLIANT_KERNELS_OPERANDS_H

#include <stdint.h>

typedef enum {
    KERNEL_ATTENTION,
    KERNEL_ATTENTION_BACKWARD,
    KERNEL_CROSS_ENTROPY,
    KERNEL_SORT,
    KERNEL_COUNT
} kernel_id;

enum { KERNEL_MAX_OPERANDS = 15, KERNEL_MAX_ATTRS = 2, KERNEL_MAX_RESULTS = 5 };

/* ---- Attention ---- */

enum {
    ATTENTION_QUERIES,       /* [batch, tokens, heads, d] */
    ATTENTION_KEYS,          /* [batch or pages, keys, kv heads, d] */
    ATTENTION_VALUES,        /* [batch or pages, keys, kv heads, dv] */
    ATTENTION_SCALE,         /* f32 scalar */
    ATTENTION_MASK,          /* bool [batch, heads, tokens, keys]; this and the rest are optional */
    ATTENTION_BIAS,          /* f32, the same shape */
    ATTENTION_QUERY_OFFSETS, /* i64 [rows + 1], with a batch of 1 */
    ATTENTION_KEY_OFFSETS,   /* i64 [rows + 1], likewise */
    ATTENTION_KEY_LENGTHS,   /* i64 [rows] */
    ATTENTION_PAGE_TABLE,    /* i64 [rows, pages of a row] */
    ATTENTION_DROPOUT,       /* f32 scalar */
    ATTENTION_DROPOUT_KEYS,  /* i64 [rows] */
    ATTENTION_OPERANDS,
};

enum { ATTENTION_CAUSAL, ATTENTION_WINDOW /* 0 for none */, ATTENTION_ATTRS };

enum {
    ATTENTION_RESULT,   /* [batch, tokens, heads, dv] */
    ATTENTION_LOG_SUMS, /* [batch, tokens, heads]: log(sum(exp(scores))) */
    ATTENTION_RESULTS,
};

/* A weight's random counter is its key's position, plus these times its head and query position. */
#define DROPOUT_HEAD_STEP ((int64_t)1 << 48)
#define DROPOUT_QUERY_STEP ((int64_t)1 << 24)

/* The backward kernel takes the same, but for a page table, and three more. Its results are the
 * gradients of q, k, v and the bias. */
enum {
    ATTENTION_GIVEN_RESULT = ATTENTION_OPERANDS,
    ATTENTION_GIVEN_LOG_SUMS,
    ATTENTION_GIVEN_COTANGENT,
    ATTENTION_BACKWARD_OPERANDS
};
enum { ATTENTION_BIAS_GRADIENT = ATTENTION_VALUES + 1, ATTENTION_GRADIENTS };

/* ---- Cross-entropy ---- */

enum {
    CROSS_ENTROPY_INPUT,         /* [tokens, d] */
    CROSS_ENTROPY_WEIGHT,        /* [classes, d] */
    CROSS_ENTROPY_TARGETS,       /* i64 [tokens]; -1 for none */
    CROSS_ENTROPY_TOKEN_WEIGHTS, /* f32 [tokens] */
    CROSS_ENTROPY_BIAS,          /* f32 [classes]; optional */
    CROSS_ENTROPY_OPERANDS,
};

enum {
    CROSS_ENTROPY_TOTAL,
    CROSS_ENTROPY_LOSSES, /* [tokens], not weighted */
    CROSS_ENTROPY_INPUT_GRADIENT,
    CROSS_ENTROPY_WEIGHT_GRADIENT,
    CROSS_ENTROPY_BIAS_GRADIENT,
    CROSS_ENTROPY_RESULTS,
};

/* Its scratch holds a chunk's logits, in padded rows: about CROSS_ENTROPY_LOGITS, within limits. */
enum {
    CROSS_ENTROPY_LOGITS = 16 << 20,
    CROSS_ENTROPY_FEWEST_TOKENS = 96,
    CROSS_ENTROPY_MOST_TOKENS = 768,
    CROSS_ENTROPY_PADDING = 16
};

/* ---- Sorting: the operand is [rows, length] of any dtype, and the result its order in i64 ---- */

enum { SORT_DESCENDING, SORT_ATTRS };
enum { SORT_SCRATCH_WORDS = 3 }; /* of 64 bits, for each entry */

#endif
