/* The ops that multiply a convolution's patches without storing them: patch_matmul by the weights,
 * and patch_outer by a cotangent, which gives the weights' gradient. */
#include "graph/patches.h"

_Static_assert((int)PATCH_SPATIAL_AXES == PLI_MAX_SPATIAL_AXES, "each axis needs its attributes");

/* ---- Attributes ---- */

static pli_value *patch_op(op_id op, const convolution *c, pli_value *x, pli_value *factor) {
    if (!x || !factor) return NULL;
    sym_pool *syms = syms_of(x);
    const sym *attrs[PATCH_ATTRS] = {sym_constant(syms, c->order == SPACE_INNERMOST),
                                     sym_constant(syms, c->groups)};
    for (int i = PATCH_FIRST_AXIS; i < PATCH_ATTRS; i++) attrs[i] = sym_constant(syms, 0);
    const sym **of = attrs + PATCH_FIRST_AXIS;
    for (const window_axis *w = c->axes; w < c->axes + c->spatial; w++, of += PATCH_AXIS_ATTRS) {
        of[PATCH_SIZE] = w->size;
        of[PATCH_STRIDE] = sym_constant(syms, w->stride);
        of[PATCH_DILATION] = sym_constant(syms, w->dilation);
        of[PATCH_BEFORE] = w->before;
        of[PATCH_COUNT] = w->count;
    }
    return result_of(node_of(op, PLI_VALUES(x, factor), PATCH_ATTRS, attrs), 0);
}

static convolution convolution_of(const pli_value *tuple) {
    convolution c = {tuple->args[PATCH_INPUT]->rank - 2,
                     .groups = tuple->attrs[PATCH_GROUPS]->constant,
                     .order = tuple->attrs[PATCH_CHANNELS_FIRST]->constant ? SPACE_INNERMOST
                                                                           : CHANNELS_INNERMOST};
    const sym *const *of = tuple->attrs + PATCH_FIRST_AXIS;
    for (int i = 0; i < c.spatial; i++, of += PATCH_AXIS_ATTRS)
        c.axes[i] = (window_axis){of[PATCH_COUNT],
                                  of[PATCH_SIZE],
                                  of[PATCH_STRIDE]->constant,
                                  of[PATCH_DILATION]->constant,
                                  1,
                                  of[PATCH_BEFORE],
                                  true};
    return c;
}

static bool is_constant_within(const sym *x, int64_t low, int64_t high) {
    return sym_is_constant(x) && x->constant >= low && x->constant <= high;
}

static const sym *channels_of_group(const pli_value *tuple) {
    const pli_value *x = tuple->args[PATCH_INPUT];
    return sym_floor_div(syms_of(x), x->shape[x->rank - 1], tuple->attrs[PATCH_GROUPS]);
}

static const sym *depth_of(const pli_value *tuple) {
    const convolution c = convolution_of(tuple);
    const sym *depth = channels_of_group(tuple);
    for (int i = 0; i < c.spatial; i++) depth = sym_mul(syms_of(tuple), depth, c.axes[i].size);
    return depth;
}

static bool check_axis(pli_graph *g, const sym *const *of) {
    if (!is_constant_within(of[PATCH_STRIDE], 1, INT32_MAX) ||
        !is_constant_within(of[PATCH_DILATION], 1, INT32_MAX))
        return graph_reject(g, "strides and dilations must be constants from 1 to %d", INT32_MAX);
    return require_sizes(g, 1, &of[PATCH_SIZE]) && require_sizes(g, 1, &of[PATCH_COUNT]);
}

static bool check_patch_op(pli_value *node, int factor_rank, int output_axis) {
    pli_graph *g = node->graph;
    const pli_value *x = node->args[PATCH_INPUT], *factor = node->args[PATCH_FACTOR];
    const sym *groups = node->attrs[PATCH_GROUPS];
    node->dtype = x->dtype == PLI_F64 && factor->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    if (x->rank < 3 || x->rank > PATCH_SPATIAL_AXES + 2 || factor->rank != factor_rank ||
        !(node->dtype == PLI_F64 || (kernels_read(x->dtype) && kernels_read(factor->dtype))))
        return graph_reject(g, "expected floats of rank 3 to 5 and of rank %d, both f64 or neither",
                            factor_rank);
    if (!is_constant_within(node->attrs[PATCH_CHANNELS_FIRST], 0, 1) ||
        !is_constant_within(groups, 1, INT32_MAX))
        return graph_reject(g, "the layout must be 0 or 1, and the groups a positive constant");
    for (int i = 0; i < x->rank - 2; i++)
        if (!check_axis(g, node->attrs + PATCH_FIRST_AXIS + i * PATCH_AXIS_ATTRS)) return false;
    return (graph_require(g, x->shape[x->rank - 1], RELATION_MULTIPLE, groups, NULL) &&
            graph_require(g, factor->shape[output_axis], RELATION_MULTIPLE, groups, NULL)) ||
           graph_reject(g, "the channels and the outputs must divide into the groups");
}

/* ---- Between a kernel [taps..., channels of a group, outputs] and weights [outputs, depth] ----
 */

static pli_value *weights_of(const convolution *c, pli_value *kernel) {
    if (c->order == CHANNELS_INNERMOST) return pli_transpose(pli_flatten(kernel, 0, -2), 0, 1);
    return pli_flatten(move_axis(move_axis(kernel, -2, 0), -1, 0), 1, -1);
}

static pli_value *kernel_of(const pli_value *tuple) {
    const convolution c = convolution_of(tuple);
    const bool channels_first = c.order == SPACE_INNERMOST;
    const sym *shape[PLI_MAX_RANK] = {tuple->args[PATCH_FACTOR]->shape[0]};
    shape[channels_first ? 1 : c.spatial + 1] = channels_of_group(tuple);
    for (int i = 0; i < c.spatial; i++) shape[1 + channels_first + i] = c.axes[i].size;
    pli_value *kernel = reshape_to(tuple->args[PATCH_FACTOR], c.spatial + 2, shape);
    return move_axis(channels_first ? move_axis(kernel, 1, -1) : kernel, 0, -1);
}

/* Views a tensor that is stored as patch_matmul's result with its channels last. */
static pli_value *channels_last(const convolution *c, pli_value *x) {
    return c->order == SPACE_INNERMOST ? move_axis(x, 1, -1) : x;
}

/* ---- patch_matmul(x, weights) ---- */

static bool infer_patch_matmul(pli_value *node) {
    return check_patch_op(node, 2, 0) &&
           graph_unify(node->graph, node->args[PATCH_FACTOR]->shape[1], depth_of(node),
                       "the depths of the weights and the patches");
}

static bool patch_matmul_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    const convolution c = convolution_of(tuple);
    const bool channels_first = c.order == SPACE_INNERMOST;
    node_copy_type(result, tuple->args[PATCH_INPUT]);
    result->dtype = tuple->dtype;
    result->shape[channels_first ? 1 : c.spatial + 1] = tuple->args[PATCH_FACTOR]->shape[0];
    for (int i = 0; i < c.spatial; i++) result->shape[1 + channels_first + i] = c.axes[i].count;
    return true;
}

static pli_value *define_patch_matmul(pli_value *tuple, int which) {
    (void)which;
    const convolution c = convolution_of(tuple);
    pli_value *sums = convolve_in_plain_ops(&c, tuple->args[PATCH_INPUT], kernel_of(tuple));
    return c.order == SPACE_INNERMOST ? move_axis(sums, -1, 1) : sums;
}

/* With strides of 1, the input's gradient is a convolution of the cotangent. */
static pli_value *input_gradient(gradient_request *request, pli_value *cotangent) {
    convolution back = convolution_of(request->node);
    sym_pool *syms = syms_of(request->node);
    for (int i = 0; i < back.spatial; i++) {
        window_axis *w = &back.axes[i];
        if (w->stride > 1) return gradient_of_definition(request);
        w->count = request->node->args[PATCH_INPUT]->shape[1 + i];
        w->before =
            sym_sub(syms, sym_times(syms, sym_plus(syms, w->size, -1), w->dilation), w->before);
    }
    return convolve(&back, cotangent, reversed_kernel(&back, kernel_of(request->node)));
}

/* As for matmul, the gradients of a product of two bf16 operands are such products too. */
static pli_value *patch_matmul_gradient(gradient_request *request) {
    const convolution c = convolution_of(request->node);
    pli_value *x = request->node->args[PATCH_INPUT], *cotangent = request->cotangent;
    if (x->dtype == PLI_BF16 && request->node->args[PATCH_FACTOR]->dtype == PLI_BF16)
        cotangent = pli_cast(cotangent, PLI_BF16);
    if (request->operand == PATCH_INPUT)
        return input_gradient(request, channels_last(&c, cotangent));
    const int first = c.order == SPACE_INNERMOST ? 2 : 1;
    return patch_op(OP_patch_outer, &c, x,
                    channels_last(&c, pli_flatten(cotangent, first, first + c.spatial - 1)));
}

const op_def op_patch_matmul = {
    KERNEL_OP_DEF(patch_matmul), .infer = infer_patch_matmul, .gradient = patch_matmul_gradient,
    .result_type = patch_matmul_result_type, .define = define_patch_matmul};

/* ---- patch_outer(x, cotangent) ---- */

static bool infer_patch_outer(pli_value *node) {
    if (!check_patch_op(node, 3, 2)) return false;
    const convolution c = convolution_of(node);
    const pli_value *cotangent = node->args[PATCH_FACTOR];
    const sym *windows = sym_constant(syms_of(node), 1);
    for (int i = 0; i < c.spatial; i++) windows = sym_mul(syms_of(node), windows, c.axes[i].count);
    return graph_unify(node->graph, cotangent->shape[0], node->args[PATCH_INPUT]->shape[0],
                       "batch sizes") &&
           graph_unify(node->graph, cotangent->shape[1], windows, "the numbers of windows");
}

static bool patch_outer_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    result->dtype = tuple->dtype;
    result->rank = 2;
    result->shape[0] = tuple->args[PATCH_FACTOR]->shape[2];
    result->shape[1] = depth_of(tuple);
    return true;
}

static pli_value *define_patch_outer(pli_value *tuple, int which) {
    (void)which;
    const convolution c = convolution_of(tuple);
    return patch_outer_in_plain_ops(&c, tuple->args[PATCH_INPUT], tuple->args[PATCH_FACTOR]);
}

static const sym *patch_outer_scratch(const pli_value *tuple) {
    sym_pool *syms = syms_of(tuple);
    const sym *count = sym_mul(syms, tuple->args[PATCH_FACTOR]->shape[2], depth_of(tuple));
    return sym_min(syms, sym_times(syms, count, PATCH_MAX_SLICES - 1),
                   sym_constant(syms, PATCH_PARTIAL_FLOATS));
}

const op_def op_patch_outer = {KERNEL_OP_DEF(patch_outer), .infer = infer_patch_outer,
                               .result_type = patch_outer_result_type, .define = define_patch_outer,
                               .scratch = patch_outer_scratch};

/* ---- Choosing ---- */

/* JAX writes a weight's gradient as a convolution whose channels are the batch, and so outermost.
 * That has few windows and very many taps, which would make the kernel's runs too short. */
static bool suits_kernel(const convolution *c, const pli_value *x, const pli_value *kernel) {
    for (int i = 0; i < c->spatial; i++)
        if (c->axes[i].input_dilation > 1) return false;
    return dtype_is_real(x->dtype) && !c->groups_batch && !is_depthwise(c, kernel) &&
           stored_axis(x, x->rank - 1) != 0 && c->order != BATCH_INNERMOST;
}

pli_value *convolve(const convolution *c, pli_value *x, pli_value *kernel) {
    if (!x || !kernel) return NULL;
    return suits_kernel(c, x, kernel)
               ? channels_last(c, patch_op(OP_patch_matmul, c, x, weights_of(c, kernel)))
               : convolve_in_plain_ops(c, x, kernel);
}
