/* The ops that have a kernel of their own, with their operands, attributes and results: the
 * contract between the graph, the plan and each device. Results are f32 unless it says otherwise.
 */
#ifndef PLIANT_KERNELS_KERNEL_OPS_H
#define PLIANT_KERNELS_KERNEL_OPS_H

#include <stdint.h>

/* A row needs op_NAME in src/graph and NAME_on_cpu in this folder. Exports store an op's place in
 * the list, so a new one goes last. */
// clang-format off
#define KERNEL_OPS(X) \
    /* name               operands                     attributes       results */ \
    X(attention,          ATTENTION_OPERANDS,          ATTENTION_ATTRS, ATTENTION_RESULTS) \
    X(attention_backward, ATTENTION_BACKWARD_OPERANDS, ATTENTION_ATTRS, ATTENTION_GRADIENTS) \
    X(cross_entropy,      CROSS_ENTROPY_OPERANDS,      0,               CROSS_ENTROPY_RESULTS) \
    X(argsort,            1,                           SORT_ATTRS,      1) \
    X(top_k,              1,                           TOP_K_ATTRS,     1) \
    X(sample,             SAMPLE_OPERANDS,             0,               1) \
    X(log_probs,          LOG_PROBS_OPERANDS,          0,               1) \
    X(group_by,           1,                           GROUP_BY_ATTRS,  GROUP_BY_RESULTS) \
    X(grouped_matmul,     GROUPED_OPERANDS,            GROUPED_ATTRS,   1) \
    X(grouped_outer,      GROUPED_OPERANDS,            0,               1) \
    X(linear_attention,   SCAN_OPERANDS,               0,               SCAN_RESULTS) \
    X(linear_attention_backward, SCAN_BACKWARD_OPERANDS, SCAN_BACKWARD_ATTRS, SCAN_GRADIENTS) \
    X(patch_matmul,       PATCH_OPERANDS,              PATCH_ATTRS,     1) \
    X(patch_outer,        PATCH_OPERANDS,              PATCH_ATTRS,     1)
// clang-format on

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
    ATTENTION_SOFT_CAP,      /* f32 scalar */
    ATTENTION_POSITION_BIAS, /* f32 [rows, heads, 2 * reach + 1] */
    ATTENTION_KEY_SCALES,    /* f32 [batch or pages, keys, kv heads], exactly if the keys are i8 */
    ATTENTION_VALUE_SCALES,  /* likewise */
    ATTENTION_OPERANDS,
};

#define ATTENTION_SCALES_OF(operand) (ATTENTION_KEY_SCALES + (operand)-ATTENTION_KEYS)

/* Graph text and exports may leave out this many operands, from the soft cap on. */
enum { ATTENTION_LATER_OPERANDS = ATTENTION_OPERANDS - ATTENTION_SOFT_CAP };

enum { ATTENTION_CAUSAL, ATTENTION_WINDOW /* 0 for none */, ATTENTION_ATTRS };

enum {
    ATTENTION_RESULT,   /* [batch, tokens, heads, dv] */
    ATTENTION_LOG_SUMS, /* [batch, tokens, heads]: log(sum(exp(scores))) */
    ATTENTION_RESULTS,
};

/* A weight's random counter is its key's position, plus these times its head and query position. */
#define DROPOUT_HEAD_STRIDE ((int64_t)1 << 48)
#define DROPOUT_QUERY_STRIDE ((int64_t)1 << 24)

/* The backward kernel takes the same, but for a page table and scales, and three more. Its results
 * are the gradients of q, k, v and the two biases. */
enum {
    ATTENTION_GIVEN_RESULT = ATTENTION_OPERANDS,
    ATTENTION_GIVEN_LOG_SUMS,
    ATTENTION_GIVEN_COTANGENT,
    ATTENTION_BACKWARD_OPERANDS
};
enum {
    ATTENTION_BIAS_GRADIENT = ATTENTION_VALUES + 1,
    ATTENTION_POSITION_GRADIENT,
    ATTENTION_GRADIENTS
};
#define ATTENTION_OPERAND_OF(gradient)                                     \
    ((gradient) == ATTENTION_BIAS_GRADIENT       ? ATTENTION_BIAS          \
     : (gradient) == ATTENTION_POSITION_GRADIENT ? ATTENTION_POSITION_BIAS \
                                                 : (gradient))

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
    CROSS_ENTROPY_MIN_TOKENS = 96,
    CROSS_ENTROPY_MAX_TOKENS = 768,
    CROSS_ENTROPY_PADDING = 16
};

/* ---- Sorting: the operand is [rows, length] of any dtype, and the result its order in i64 ---- */

enum { SORT_DESCENDING, SORT_ATTRS };
enum { SORT_SCRATCH_WORDS = 3 }; /* of 64 bits, for each entry */

/* top_k gives only the first entries of that order, as [rows, count]. Its scratch is as large. */
enum { TOP_K_COUNT = SORT_ATTRS, TOP_K_ATTRS };

/* ---- Rows of logits ---- */

/* The result is i64 [rows]. */
enum {
    SAMPLE_LOGITS,      /* f32 [rows, classes] */
    SAMPLE_DRAWS,       /* f32 [rows], in [0, 1) */
    SAMPLE_TEMPERATURE, /* f32 [rows]; this and the rest are optional */
    SAMPLE_TOP_K,       /* i64 [rows] */
    SAMPLE_TOP_P,       /* f32 [rows], as are the next two */
    SAMPLE_MIN_P,
    SAMPLE_TYPICAL_P,
    SAMPLE_OPERANDS,
};

/* The result is [rows], and 0 where there is no target. */
enum {
    LOG_PROBS_LOGITS,  /* f32 [rows, classes] */
    LOG_PROBS_TARGETS, /* i64 [rows]; -1 for none */
    LOG_PROBS_OPERANDS,
};

/* Each task's scratch holds a few arrays as long as a row, and then some padding. */
enum { LOGITS_MAX_TASKS = 32, LOGITS_SCRATCH_ROWS = 3, LOGITS_PADDING = CROSS_ENTROPY_PADDING };
enum { MAX_CLASSES = INT32_MAX / 2 };

/* ---- Groups ---- */

/* The operand is i64 [entries]. The results are i64, and the scratch is as long as the offsets. */
enum { GROUP_BY_GROUPS, GROUP_BY_ATTRS };
enum {
    GROUP_BY_ORDER,   /* [entries] */
    GROUP_BY_OFFSETS, /* [groups + 1] */
    GROUP_BY_INVERSE, /* [entries] */
    GROUP_BY_RESULTS,
};

/*                             left         right               result
 *   grouped_matmul            [rows, in]   [groups * out, in]  [rows, out]
 *   grouped_matmul, backward  [rows, out]  [groups * out, in]  [rows, in]
 *   grouped_outer             [rows, out]  [rows, in]          [groups * out, in] */
enum { GROUPED_LEFT, GROUPED_RIGHT, GROUPED_OFFSETS /* i64 [groups + 1] */, GROUPED_OPERANDS };
enum { GROUPED_BACKWARD, GROUPED_ATTRS };

/* ---- Linear attention, whose kernels are scans over each row's tokens ---- */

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

/* ---- Convolution. The input is [batch, spatial..., channels]. The depth is its taps and then one
 * group's channels, or with PATCH_CHANNELS_FIRST the other way round. ---- */

/*                  factor                      result
 *   patch_matmul   [outputs, depth]            [batch, windows..., outputs], or with channels first
 *                                              [batch, outputs, windows...]
 *   patch_outer    [batch, windows, outputs]   [outputs, depth] */
enum { PATCH_INPUT, PATCH_FACTOR, PATCH_OPERANDS };

/* Tap j of window i reads entry i * stride + j * dilation - before, or 0 if there is none. Each
 * spatial axis has these attributes, and those of an axis that the input lacks mean nothing. */
enum { PATCH_SIZE, PATCH_STRIDE, PATCH_DILATION, PATCH_BEFORE, PATCH_COUNT, PATCH_AXIS_ATTRS };
enum { PATCH_CHANNELS_FIRST, PATCH_GROUPS, PATCH_FIRST_AXIS };
enum { PATCH_SPATIAL_AXES = 3 };
enum { PATCH_ATTRS = PATCH_FIRST_AXIS + PATCH_SPATIAL_AXES * PATCH_AXIS_ATTRS };

/* patch_outer's scratch holds a partial result for each slice of the windows but the first. */
enum { PATCH_MAX_SLICES = 32, PATCH_PARTIAL_FLOATS = 1 << 20 };

/* ---- What follows from the list ---- */

#define KERNEL_ID(name, ...) KERNEL_##name,
typedef enum { KERNEL_OPS(KERNEL_ID) KERNEL_COUNT } kernel_id;

/* A union is as large as its largest member, which gives the most that any op has. */
#define OPERAND_ROOM(name, operands, attrs, results) char name[(operands) + 1];
#define ATTR_ROOM(name, operands, attrs, results) char name[(attrs) + 1];
#define RESULT_ROOM(name, operands, attrs, results) char name[(results) + 1];
union kernel_operand_room {
    KERNEL_OPS(OPERAND_ROOM)
};
union kernel_attr_room {
    KERNEL_OPS(ATTR_ROOM)
};
union kernel_result_room {
    KERNEL_OPS(RESULT_ROOM)
};

enum {
    KERNEL_MAX_OPERANDS = sizeof(union kernel_operand_room) - 1,
    KERNEL_MAX_ATTRS = sizeof(union kernel_attr_room) - 1,
    KERNEL_MAX_RESULTS = sizeof(union kernel_result_room) - 1,
};

#endif
