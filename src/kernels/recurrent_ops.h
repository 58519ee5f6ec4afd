/* The rows of KERNEL_OPS for recurrent layers, with their operands, attributes and results. */
#ifndef PLIANT_KERNELS_RECURRENT_OPS_H
#define PLIANT_KERNELS_RECURRENT_OPS_H

// clang-format off
#define RECURRENT_OPS(X) \
    X(linear_attention,          SCAN_OPERANDS,          0,                   SCAN_RESULTS) \
    X(linear_attention_backward, SCAN_BACKWARD_OPERANDS, SCAN_BACKWARD_ATTRS, SCAN_GRADIENTS)
// clang-format on

/* Linear attention, whose kernels are scans over each row's tokens. */
enum {
    SCAN_QUERIES,     /* [tokens, key heads, dk] */
    SCAN_KEYS,        /* the same shape */
    SCAN_VALUES,      /* [tokens, heads, dv] */
    SCAN_DECAY,       /* [tokens, heads]: the factor, not its logarithm */
    SCAN_BETA,        /* the same shape; optional */
    SCAN_STATES,      /* [rows or slots, heads, dk, dv]; optional, and updated in place */
    SCAN_OFFSETS,     /* i64 [rows + 1] */
    SCAN_READ_SLOTS,  /* i64 [rows], with -1 for none; optional, together with the next */
    SCAN_WRITE_SLOTS, /* likewise */
    SCAN_OPERANDS,
};

enum {
    SCAN_OUTPUTS,      /* [tokens, heads, dv] */
    SCAN_FINAL_STATES, /* [rows or slots, heads, dk, dv] */
    SCAN_RESULTS,
};

/* The backward kernel takes no slots, but the cotangent of the result that its attribute names. Its
 * results are the gradients of the operands up to the states. */
enum { SCAN_COTANGENT = SCAN_OFFSETS + 1, SCAN_BACKWARD_OPERANDS };
enum { SCAN_COTANGENT_OF, SCAN_BACKWARD_ATTRS };
enum { SCAN_GRADIENTS = SCAN_STATES + 1 };

/* Scratch memory is counted in blocks of [dk, SCAN_MAX_COLUMNS]. Each worker has one block, or in
 * the backward kernel SCAN_BACKWARD_BLOCKS, of which there is also one for each key head and
 * SCAN_CHUNK tokens. */
enum {
    SCAN_MAX_COLUMNS = 64,
    SCAN_MAX_WORKERS = 64,
    SCAN_CHUNK = 16,
    SCAN_BACKWARD_BLOCKS = SCAN_CHUNK + 2,
};

#endif
