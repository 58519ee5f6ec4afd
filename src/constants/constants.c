/* Rewrites a graph so that the matrices among its constant inputs become states, which a store can
 * then pack or quantise as weights. */
#include "pliant_constants.h"

#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "graph/graph.h"
#include "runtime/device.h"

#include <string.h>

enum { ANY_AXIS = -1 };

typedef struct {
    const char *name, *state_name;
    pli_dtype declared;
    int rank, output_axis;
    int row_axes; /* how many of its axes make up the rows of the stored matrix */
    pli_constant_info info;
} constant;

struct pli_constants {
    arena memory;
    map by_name;
    pli_constant_options options;
    /* The graph rounds activations to bf16; rounding to int8 is up to the store. */
    bool rounds_activations;
    pli_graph *graph;
};

static constant *find(const pli_constants *constants, const char *name) {
    return map_get(&constants->by_name, name, strlen(name));
}

static bool has_format(const pli_constants *constants) {
    return constants->options.dtype || constants->options.quantization;
}

/* ---- Rewriting the ops that read a constant ---- */

/* An operand that is a whole constant matrix, perhaps transposed, cast or broadcast over batch
 * axes. An input of a higher rank is a matrix once its first `row_axes`, and the others, are
 * merged, as is a projection to attention heads. */
typedef struct {
    constant *source; /* NULL if the operand is anything else */
    const pli_value *input;
    bool transposed;
    pli_dtype dtype; /* the narrowest dtype that its values pass through */
    int row_axes;
} matrix_use;

/* Whether x[index] is element (row, column) of x as a matrix with this many rows and columns. */
static bool is_element(const pli_value *x, const sym *const *index, int row_axes,
                       const sym *const place[2], const sym *const shape[2]) {
    sym_pool *syms = syms_of(x);
    for (int side = 0; side < 2; side++) {
        const int first = side ? row_axes : 0, end = side ? x->rank : row_axes;
        const sym *flat = index[first];
        for (int axis = first + 1; axis < end; axis++)
            flat = sym_add(syms, sym_mul(syms, flat, x->shape[axis]), index[axis]);
        if (sym_recombine(syms, flat) != place[side] ||
            sym_product(syms, end - first, x->shape + first) != shape[side])
            return false;
    }
    return true;
}

static bool holds_exactly(pli_dtype wide, pli_dtype narrow) {
    return wide == narrow || (wide >= PLI_F32 && wide > narrow);
}

static matrix_use use_of(const pli_constants *constants, const pli_value *operand) {
    if (operand->rank < 2 || !dtype_is_real(operand->dtype)) return (matrix_use){0};
    const sym *loops[PLI_MAX_RANK] = {NULL}, *index[PLI_MAX_RANK] = {NULL};
    for (int axis = 0; axis < operand->rank; axis++)
        index[axis] = loops[axis] = sym_loop(syms_of(operand), axis, operand->shape[axis]);
    pli_dtype dtype = operand->dtype;
    bool rounded = false;
    const pli_value *x = through_views(operand, index);
    for (; x->op == OP_cast; x = through_views(x->args[0], index)) {
        pli_dtype from = x->args[0]->dtype;
        bool widens = holds_exactly(x->dtype, from);
        /* The store would round only once, which can differ from the graph's rounding twice. */
        if (!dtype_is_real(from) || (rounded && !widens)) return (matrix_use){0};
        rounded |= !widens;
        if (!rounded) dtype = from;
    }
    constant *source = x->op == OP_input ? find(constants, x->name) : NULL;
    const sym *const *shape = operand->shape + operand->rank - 2;
    const sym *const *own = loops + operand->rank - 2;
    for (int row_axes = 1; source && row_axes < x->rank; row_axes++)
        for (int first = 0; first < 2; first++)
            if (is_element(x, index, row_axes, (const sym *[]){own[first], own[1 - first]},
                           (const sym *[]){shape[first], shape[1 - first]}))
                return (matrix_use){source, x, first == 1, dtype, row_axes};
    return (matrix_use){0};
}

/* Returns the state that replaces the operand, transposed as the op needs it, or NULL if the op
 * must keep reading the input. The first op to read a constant chooses its format. `output_axis` is
 * an axis of the operand as the op sees it. */
static pli_value *state_for(const pli_constants *constants, matrix_use use, int output_axis) {
    if (!use.source) return NULL;
    const pli_constant_options *options = &constants->options;
    pli_constant_info *info = &use.source->info;
    pli_dtype dtype = options->quantization ? PLI_F32 : options->dtype ? options->dtype : use.dtype;
    if (info->state && (info->dtype != dtype || use.source->row_axes != use.row_axes)) return NULL;
    if (!info->state && options->quantization) {
        info->quantization = options->quantization;
        info->compute = options->compute;
        info->output_axis = use.source->output_axis == ANY_AXIS ? output_axis ^ use.transposed
                                                                : use.source->output_axis;
    }
    info->state = use.source->state_name;
    info->dtype = dtype;
    use.source->row_axes = use.row_axes;
    sym_pool *syms = syms_of(use.input);
    const sym *shape[] = {
        sym_product(syms, use.row_axes, use.input->shape),
        sym_product(syms, use.input->rank - use.row_axes, use.input->shape + use.row_axes)};
    pli_value *state = port_make(use.input->graph, OP_state, info->state, dtype, 2, shape);
    return use.transposed ? pli_transpose(state, 0, 1) : state;
}

static pli_value *transpose_matrix(pli_value *x) { return pli_transpose(x, -1, -2); }

static pli_value *product(const pli_constants *constants, pli_value *x, pli_value *weight) {
    bool are_bf16 = pli_dtype_of(x) == PLI_BF16 && pli_dtype_of(weight) == PLI_BF16;
    return are_bf16 || constants->rounds_activations ? pli_matmul_bf16(x, weight)
                                                     : pli_matmul(widened(x), widened(weight));
}

/* Only a right operand can be packed, so a constant on the left is moved: AB = (B'A')'. */
static pli_value *rewrite_matmul(const pli_constants *constants, pli_value *node) {
    pli_value *const *args = node->args;
    pli_value *right = state_for(constants, use_of(constants, args[1]), 1),
              *left = right ? NULL : state_for(constants, use_of(constants, args[0]), 0);
    if (!left && !right) return node;
    return broadcast_to(right ? product(constants, args[0], right)
                              : transpose_matrix(product(constants, transpose_matrix(args[1]),
                                                         transpose_matrix(left))),
                        node->rank, node->shape);
}

/* For a kernel that multiplies its first operand by the weight that is operand `weight`. */
static pli_value *rewrite_kernel(const pli_constants *constants, pli_value *node, int weight) {
    pli_value *args[KERNEL_MAX_OPERANDS];
    memcpy(args, node->args, (size_t)node->arg_count * sizeof(pli_value *));
    if (node->dtype == PLI_F64) return node;
    args[weight] = state_for(constants, use_of(constants, node->args[weight]), 0);
    if (!args[weight]) return node;
    if (constants->rounds_activations) {
        args[0] = pli_cast(args[0], PLI_BF16);
        args[weight] = pli_cast(args[weight], PLI_BF16);
    }
    return node_with_args(node, args);
}

/* A gather gains only if the table gets a smaller format, and can read only whole rows of a packed
 * one. */
static pli_value *rewrite_gather(const pli_constants *constants, pli_value *node) {
    if (!has_format(constants) || node->args[0]->rank != 2) return node;
    const sym *index[PLI_MAX_RANK] = {NULL};
    for (int axis = 0; axis < node->rank; axis++)
        index[axis] = sym_loop(syms_of(node), axis, node->shape[axis]);
    bool picks_rows = !affine_value(node->args[1], index),
         picks_columns = !affine_value(node->args[2], index);
    matrix_use use = use_of(constants, node->args[0]);
    if (picks_rows == picks_columns || picks_columns != use.transposed) return node;
    pli_value *args[] = {state_for(constants, use, picks_columns), node->args[1], node->args[2]};
    return args[0] ? pli_cast(node_with_args(node, args), node->dtype) : node;
}

static pli_value *rewrite(void *constants, pli_value *node) {
    switch (node->op) {
    case OP_matmul: return rewrite_matmul(constants, node);
    case OP_cross_entropy: return rewrite_kernel(constants, node, CROSS_ENTROPY_WEIGHT);
    case OP_grouped_matmul: return rewrite_kernel(constants, node, GROUPED_RIGHT);
    case OP_gather: return rewrite_gather(constants, node);
    default: return node;
    }
}

/* ---- Inputs ---- */

static bool *find_read_nodes(const pli_graph *graph, arena *memory) {
    graph_order order;
    bool *read = ARENA_NEW(memory, bool, graph->node_count);
    if (!read || !graph_walk(graph, memory, &order)) return NULL;
    for (int i = 0; i < order.nodes.count; i++)
        for (int j = 0; j < order.nodes.items[i]->arg_count; j++)
            if (order.nodes.items[i]->args[j])
                read[resolved(order.nodes.items[i]->args[j])->id] = true;
    for (int i = 0; i < graph->outputs.count; i++)
        read[resolved(graph->outputs.items[i]->value)->id] = true;
    for (int i = 0; i < graph->states.count; i++)
        if (graph->states.items[i]->next) read[resolved(graph->states.items[i]->next)->id] = true;
    return read;
}

static pli_status drop_unread_inputs(pli_constants *constants, arena *scratch) {
    pli_graph *graph = constants->graph;
    const bool *read = find_read_nodes(graph, scratch);
    if (!read) return PLI_ERROR_MEMORY;
    int kept = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        graph_port *input = graph->inputs.items[i];
        constant *c = find(constants, input->name);
        bool is_read = read[input->value->id];
        if (c && !c->info.state && is_read && has_format(constants) && c->declared == PLI_F64 &&
            input->value->rank == 2)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "%s: is f64, and products in f64 read no packed weights; make it f32",
                        c->name);
        if (c) c->info.is_input = is_read || !c->info.state;
        if (!c || c->info.is_input) graph->inputs.items[kept++] = input;
    }
    graph->inputs.count = kept;
    return PLI_OK;
}

/* ---- Options, and the public functions ---- */

static pli_status read_options(pli_constants *constants, const pli_constant_options *given) {
    pli_constant_options *o = &constants->options;
    TRY(options_read(o, sizeof *o, given, "pli_constant_options"));
    if ((unsigned)o->compute > PLI_COMPUTE_BF16)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a pli_compute", (int)o->compute);
    if ((o->dtype && (o->quantization || !kernels_read(o->dtype))) ||
        (unsigned)o->quantization > PLI_QUANTIZATION_INT4)
        return FAIL(PLI_ERROR_ARGUMENT, "constants can be one of f32, f16, bf16, int8 and int4");
    if (o->compute == PLI_COMPUTE_BF16 && !has_format(constants)) o->dtype = PLI_BF16;
    constants->rounds_activations =
        o->compute == PLI_COMPUTE_BF16
            ? !o->quantization
            : o->compute == PLI_COMPUTE_AUTO && o->dtype == PLI_BF16 && pli_has_matrix_unit();
    return PLI_OK;
}

static const graph_port *port_of(const pli_graph *graph, port_group group, const char *name) {
    return map_get(&graph->ports[group], name, strlen(name));
}

static pli_status declare(pli_constants *constants, const pli_graph *graph, const char *name,
                          int output_axis) {
    static const char prefix[] = "constant/";
    const graph_port *input = name ? port_of(graph, PORT_INPUT, name) : NULL;
    if (!input || input->symbol || input->value->op != OP_input)
        return FAIL(PLI_ERROR_ARGUMENT, "the graph has no input tensor named %s",
                    name ? name : "NULL");
    if (output_axis < ANY_AXIS || output_axis > 1)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: the output axis is %d, not 0, 1 or -1", name,
                    output_axis);
    size_t length = strlen(name), start = sizeof prefix - 1;
    constant *c = ARENA_NEW(&constants->memory, constant, 1);
    char *state = ARENA_NEW(&constants->memory, char, start + length + 1);
    if (!c || !state) return PLI_ERROR_MEMORY;
    memcpy(state, prefix, sizeof prefix);
    memcpy(state + start, name, length + 1);
    if (port_of(graph, PORT_STATE, state))
        return FAIL(PLI_ERROR_ARGUMENT, "a state named %s already exists", state);
    *c = (constant){state + start,      state,       input->value->dtype,
                    input->value->rank, output_axis, .row_axes = 1};
    return map_put(&constants->by_name, &constants->memory, name, length, c) ? PLI_OK
                                                                             : PLI_ERROR_MEMORY;
}

static pli_status build(pli_constants *constants, const pli_graph *graph, int count,
                        const char *const *names, const pli_constant_options *options) {
    TRY(graph_check_whole(graph));
    TRY(read_options(constants, options));
    if (count < 0 || (count && !names))
        return FAIL(PLI_ERROR_ARGUMENT, "the list of constants is NULL, or its count is negative");
    const int *axes = constants->options.output_axes;
    for (int i = 0; i < count; i++)
        TRY(declare(constants, graph, names[i], axes ? axes[i] : ANY_AXIS));
    constants->graph = graph_rebuild(graph, (node_rewrite){rewrite, .context = constants});
    if (!constants->graph) return pli_last_status();
    arena scratch = {0};
    pli_status status = drop_unread_inputs(constants, &scratch);
    arena_free(&scratch);
    return status;
}

pli_constants *pli_constants_new(const pli_graph *graph, int count, const char *const *names,
                                 const pli_constant_options *options) {
    pli_constants *constants = mem_zeroed(1, sizeof *constants);
    if (!constants || build(constants, graph, count, names, options) == PLI_OK) return constants;
    pli_constants_free(constants);
    return NULL;
}

void pli_constants_free(pli_constants *constants) {
    if (!constants) return;
    pli_graph_free(constants->graph);
    arena_free(&constants->memory);
    mem_free(constants);
}

const pli_graph *pli_constants_graph(const pli_constants *constants) {
    return constants ? constants->graph : NULL;
}

static pli_status look_up(const pli_constants *constants, const char *name,
                          const constant **found) {
    if (!constants || !name)
        return FAIL(PLI_ERROR_ARGUMENT, "the %s NULL", constants ? "name is" : "constants are");
    *found = find(constants, name);
    return *found ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "%s was not declared constant", name);
}

pli_status pli_constants_get_info(const pli_constants *constants, const char *name,
                                  pli_constant_info *info) {
    const constant *c;
    TRY(look_up(constants, name, &c));
    return options_write(info, &c->info, sizeof c->info, "pli_constant_info");
}

static pli_status store_matrix(pli_store *store, const pli_constant_info *info,
                               const pli_tensor *value) {
    if (!info->quantization) return pli_store_set(store, info->state, value, info->dtype);
    return pli_store_quantize(store, info->state, value,
                              &(pli_weight_options){.size = sizeof(pli_weight_options),
                                                    .quantization = info->quantization,
                                                    .output_axis = info->output_axis,
                                                    .compute = info->compute});
}

pli_status pli_constants_set(const pli_constants *constants, pli_store *store, const char *name,
                             const pli_tensor *value) {
    const constant *c;
    TRY(look_up(constants, name, &c));
    if (!c->info.state) return PLI_OK;
    if (!value || value->dtype != c->declared || value->rank != c->rank)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: expected a %s of %s", name,
                    c->rank == 2 ? "matrix" : "tensor", pli_dtype_name(c->declared));
    if (c->rank == 2) return store_matrix(store, &c->info, value);
    pli_tensor plain = {0};
    int64_t bytes;
    TRY(tensor_bytes(name, value, &bytes));
    if (!tensor_is_plain(value)) {
        TRY(placement_check_on_host(name, value->data));
        TRY(tensor_allocate(&plain, value->dtype, value->rank, value->shape));
        tensor_copy(plain.data, plain.dtype, value);
    }
    int64_t shape[] = {1, 1};
    for (int axis = 0; axis < c->rank; axis++) shape[axis >= c->row_axes] *= value->shape[axis];
    pli_status status = store_matrix(
        store, &c->info,
        &(pli_tensor){plain.data ? plain.data : value->data, value->dtype, 2, shape, NULL});
    pli_tensor_free(&plain);
    return status;
}
