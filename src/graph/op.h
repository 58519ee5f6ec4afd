/* The table of ops: each op's shape inference, reference implementation and gradient rule. */
#ifndef PLIANT_GRAPH_OP_H
#define PLIANT_GRAPH_OP_H

#include "base/tensor.h"
#include "kernels/kernel_ops.h"
#include "sym/sym.h"

typedef enum {
#define MAP(name, ...) OP_##name,
#define REDUCTION(name, ...) OP_##name,
#define OP(name) OP_##name,
#include "graph/ops.def"
    OP_COUNT
} op_id;

/* How an op is lowered. */
typedef enum {
    CLASS_STORED, /* inputs and states */
    CLASS_SCALAR, /* sizes, literals and iota: no operands and no memory */
    CLASS_MAP,
    CLASS_VIEW,
    CLASS_REDUCTION,
    CLASS_GATHER,
    CLASS_KERNEL, /* is never inlined into a consumer's loop nest */
} op_class;

/* The dtypes that an elementwise op computes in. Other operands are promoted first. */
typedef enum {
    TYPES_ANY,
    TYPES_NUMBER,
    TYPES_REAL,
    TYPES_BITS, /* bool and integers */
    TYPES_INTEGER,
    TYPES_U64,
    TYPES_COMPARE,
    TYPES_SELECT
} map_types;

enum { ANY_COUNT = -1 };

enum { SLICE_AXIS, SLICE_START, SLICE_STEP, SLICE_LENGTH, SLICE_ATTRS };

enum { NODE_MAX_ATTRS = KERNEL_MAX_ATTRS > PLI_MAX_RANK ? KERNEL_MAX_ATTRS : PLI_MAX_RANK };

/* One op on concrete row-major tensors, for the reference evaluator. */
typedef struct {
    const pli_value *node;
    const pli_tensor *args;
    const int64_t *attrs;
    const pli_tensor *result;
} op_call;

/* Asks an op's rule for one operand's gradient, given the cotangent of one result. */
typedef struct {
    pli_value *node, *cotangent;
    int operand;
    int result; /* which result, if the node is a tuple */
    /* The operand's gradient so far, or NULL. A rule that adds it into its answer sets this to
     * NULL. */
    pli_value *sum;
    /* Operands are asked for in order, so a concat keeps the length of those that it has passed. */
    int parts_passed;
    const sym *length_passed;
} gradient_request;

typedef struct {
    const char *name;
    op_class kind;
    int arity, attr_count;
    uint64_t optional_args; /* bit i: operand i may be NULL */

    /* Optional operands that the text form leaves out if all are absent, as it did before the op
     * gained them. */
    int first_omitted, omitted_count;

    /* Checks the operands and attributes, adds the requirements that they bring, and fills in the
     * type. False after graph_reject. Untrusted text reaches this, so it assumes nothing. */
    bool (*infer)(pli_value *node);

    /* The reference implementation, unless the op is a tuple. An op has one of these: `element`
     * gives one element, and `evaluate` the whole result. */
    scalar (*element)(const op_call *call, const int64_t *index);
    void (*evaluate)(const op_call *call);

    /* The gradient rule, which returns NULL for zero. An op with no rule is differentiated through
     * its definition, or else has a zero gradient. */
    pli_value *(*gradient)(gradient_request *request);

    /* For tuples, the ops with several results. `define` gives each result in other ops, which is
     * its reference and its f64 implementation; in f32 a kernel computes them. A loop has its body
     * instead. */
    int result_count; /* see result_count_of */
    bool (*result_type)(const pli_value *tuple, int which, pli_value *result);
    pli_value *(*define)(pli_value *tuple, int which);

    /* For the ops in kernels/kernel_ops.h. All but the first are optional. */
    kernel_id kernel;
    const sym *(*scratch)(const pli_value *tuple);   /* in elements of the tuple's dtype */
    const sym *(*head_size)(const pli_value *tuple); /* determines each thread's workspace */
    uint64_t weight_args; /* bit i: operand i is a weight [outputs, depth] that may lie in panels */
    bool slices_weights;  /* it takes some of their outputs, so panels must not cross the depth */
    /* Bit i, for one i at most: the last result starts as operand i, and the kernel updates it in
     * place. The kernel gets that operand in row-major order. */
    uint64_t updated_args;

    /* For views: maps `index` to the index of the same element in the operand. */
    void (*source_index)(const pli_value *node, const sym *const *index, const sym **source);

    /* For MAP rows. */
    map_types types;
    int cost;
    const char *on_reals, *on_integers;

    /* For reductions, running ones included, and scatters that combine with what is there. */
    op_id combine;
    double identity;
} op_def;

#define MAP(name, ...) extern const op_def op_##name;
#define REDUCTION(name, ...) extern const op_def op_##name;
#define OP(name) extern const op_def op_##name;
#include "graph/ops.def"

/* Starts an op's op_def with the fields that its row in kernels/kernel_ops.h gives. */
#define KERNEL_OP_DEF(op)                                                                          \
    .name = #op, .kind = CLASS_KERNEL, .arity = op##_operand_count, .attr_count = op##_attr_count, \
    .result_count = op##_result_count, .kernel = KERNEL_##op

#define KERNEL_COUNTS(op, operands, attrs, results) \
    op##_operand_count = (operands), op##_attr_count = (attrs), op##_result_count = (results),
enum { KERNEL_OPS(KERNEL_COUNTS) };

extern const op_def *const op_table[OP_COUNT];

bool computes_in(map_types types, pli_dtype dtype);

/* An elementwise op on operands of `dtype`, in 64 bits, before rounding to the result's dtype.
 * The condition of `where` is an integer. */
scalar map_apply(op_id op, pli_dtype dtype, const scalar *operands);

/* The same for any op of CLASS_MAP, casts included, as a value of the dtype `to`. */
scalar map_result(op_id op, pli_dtype dtype, pli_dtype to, const scalar *operands);

/* The value that a reduction of `dtype` starts from. */
scalar reduction_identity(op_id op, pli_dtype dtype);

/* ---- Helpers for references ---- */

/* A tensor of rank 0 stands for its value at every index. */
int64_t flat_index(const pli_tensor *tensor, const int64_t *index);
scalar element_of(const pli_tensor *tensor, const int64_t *index);

/* Advances to the next index in row-major order. */
void next_index(const pli_tensor *tensor, int64_t *index);

#endif
