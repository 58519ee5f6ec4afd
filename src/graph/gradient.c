/* Reverse-mode differentiation. It adds nodes to the graph, by each op's rule, so gradients have
 * symbolic sizes, fuse like anything else, and can be differentiated again. */
#include "graph/loop.h"

#include "base/memory.h"

typedef struct {
    pli_value *cotangent;
    pli_value **of_results; /* for a loop, its results' cotangents, which it needs all at once */
    bool is_target;         /* its gradient was asked for */
    bool is_active;         /* it depends on a target */
} node_info;

typedef struct {
    pli_graph *graph;
    arena memory, block_memory; /* neither returns NULL; the second is reset for each block */
    int first_id;               /* no earlier node depends on a target */
    VEC(node_info) infos;
} differentiator;

/* The pointer is valid only until the next call, since new nodes make the list grow. */
static node_info *info_of(differentiator *d, const pli_value *node) {
    int index = node && node->id >= d->first_id ? node->id - d->first_id + 1 : 0;
    while (d->infos.count <= index) VEC_PUSH(&d->memory, &d->infos, (node_info){0});
    if (index == 0) d->infos.items[0] = (node_info){0};
    return &d->infos.items[index];
}

static void mark_activity(differentiator *d, const pli_value *node) {
    for (int i = 0; i < node->arg_count && passes_gradients(node); i++)
        if (info_of(d, node->args[i])->is_active) info_of(d, node)->is_active = true;
}

pli_value *zeros_like(pli_value *x) {
    return broadcast_to(pli_cast(pli_int(x->graph, 0), x->dtype), x->rank, x->shape);
}

/* Whether x is f32 that was rounded to bf16 for a matmul. Its gradient is accumulated in f32, since
 * a long sum in bf16 would lose its small terms. */
static bool is_rounded_f32(differentiator *d, const pli_value *x) {
    while (!info_of(d, x)->is_target &&
           (x->op == OP_permute || x->op == OP_reshape || x->op == OP_expand))
        x = x->args[0];
    return !info_of(d, x)->is_target && x->op == OP_cast && x->dtype == PLI_BF16 &&
           x->args[0]->dtype == PLI_F32;
}

static void add_cotangent(differentiator *d, pli_value *x, pli_value *term, pli_value *sum) {
    const pli_dtype dtype = x->dtype == PLI_BF16 && is_rounded_f32(d, x) ? PLI_F32 : x->dtype;
    if (x->rank == 0 && pli_rank(term) > 0) term = pli_sum(term, PLI_ALL_AXES);
    term = pli_cast(term, dtype);
    if (term) info_of(d, x)->cotangent = sum ? pli_cast(pli_add(sum, term), dtype) : term;
}

static void propagate(differentiator *d, pli_value *node);

static void propagate_all(differentiator *d, const node_list *nodes) {
    for (int i = nodes->count - 1; i >= 0 && !graph_failed(d->graph); i--)
        propagate(d, nodes->items[i]);
}

/* ---- Recomputation (gradient checkpointing): the gradient goes through a clone of the block
 * ---- */

typedef struct {
    bool is_input;
    bool is_inside; /* the block's result depends on it, other than through an input */
    bool is_cloned; /* it is inside, and is a float input or depends on one */
    pli_value *clone;
} block_info;

typedef struct {
    int first_id;
    node_list nodes;
    block_info *infos;
} block;

/* Nodes older than the block, and absent operands, all share the first entry. */
static block_info *block_info_of(const block *b, const pli_value *node) {
    return &b->infos[node && node->id >= b->first_id ? node->id - b->first_id + 1 : 0];
}

static block find_block(arena *memory, const pli_value *marker) {
    block b = {.first_id = marker->id};
    for (int i = 0; i < marker->arg_count; i++)
        b.first_id = marker->args[i]->id < b.first_id ? marker->args[i]->id : b.first_id;
    graph_walk_from(memory, 1, marker->args, b.first_id, &b.nodes);
    b.infos = ARENA_NEW(memory, block_info, marker->id - b.first_id + 1);
    for (int i = 1; i < marker->arg_count; i++) block_info_of(&b, marker->args[i])->is_input = true;
    block_info_of(&b, marker->args[0])->is_inside = true;
    for (int i = b.nodes.count - 1; i >= 0; i--) {
        const pli_value *node = b.nodes.items[i];
        const block_info *info = block_info_of(&b, node);
        for (int j = 0; info->is_inside && !info->is_input && j < node->arg_count; j++)
            block_info_of(&b, node->args[j])->is_inside = true;
    }
    for (int i = 0; i < b.nodes.count; i++) {
        const pli_value *node = b.nodes.items[i];
        block_info *info = block_info_of(&b, node);
        info->is_cloned = info->is_inside && info->is_input && dtype_is_real(node->dtype);
        for (int j = 0; info->is_inside && !info->is_input && j < node->arg_count; j++)
            info->is_cloned |= block_info_of(&b, node->args[j])->is_cloned;
    }
    return b;
}

/* Whether a gradient was requested for a node inside the block. Its clone would receive that
 * gradient instead. */
static bool hides_target(differentiator *d, const block *b) {
    for (int i = 0; i < b->nodes.count; i++) {
        const block_info *info = block_info_of(b, b->nodes.items[i]);
        if (info->is_cloned && !info->is_input && info_of(d, b->nodes.items[i])->is_target)
            return true;
    }
    return false;
}

static pli_value *clone_of(arena *memory, const block *b, const pli_value *node) {
    pli_value **args = ARENA_NEW(memory, pli_value *, node->arg_count);
    for (int i = 0; i < node->arg_count; i++) {
        pli_value *clone = block_info_of(b, node->args[i])->clone;
        args[i] = clone ? clone : node->args[i];
    }
    return node_with_args(node, args);
}

/* Returns false if there is nothing to clone, or the block must not be cloned. */
static bool propagate_through_clone(differentiator *d, const pli_value *marker,
                                    pli_value *cotangent) {
    arena_free(&d->block_memory);
    d->block_memory.escape = d->memory.escape;
    block b = find_block(&d->block_memory, marker);
    if (hides_target(d, &b)) return false;
    node_list clones = {0};
    for (int i = 0; i < b.nodes.count; i++) {
        pli_value *node = b.nodes.items[i];
        block_info *info = block_info_of(&b, node);
        if (!info->is_cloned) continue;
        info->clone =
            info->is_input ? barrier_of(node, cotangent) : clone_of(&d->block_memory, &b, node);
        if (!info->clone) return false;
        mark_activity(d, info->clone);
        VEC_PUSH(&d->memory, &clones, info->clone);
    }
    pli_value *result = block_info_of(&b, marker->args[0])->clone;
    if (!result) return false;
    info_of(d, result)->cotangent = cotangent;
    propagate_all(d, &clones);
    return true;
}

/* ---- The backward sweep ---- */

static void hold_for_loop(differentiator *d, const pli_value *result, pli_value *cotangent) {
    const pli_value *loop = result->args[0];
    if (!info_of(d, loop)->is_active) return;
    if (!info_of(d, loop)->of_results)
        info_of(d, loop)->of_results = ARENA_NEW(&d->memory, pli_value *, result_count_of(loop));

    info_of(d, loop)->of_results[result->attrs[0]->constant] = cotangent;
}

static void propagate_through_loop(differentiator *d, pli_value *loop) {
    bool *wanted = ARENA_NEW(&d->memory, bool, loop->arg_count);
    pli_value **terms = ARENA_NEW(&d->memory, pli_value *, loop->arg_count);
    for (int i = 0; i < loop->arg_count; i++) wanted[i] = info_of(d, loop->args[i])->is_active;
    loop_gradient(loop, info_of(d, loop)->of_results, wanted, terms);
    for (int i = 0; i < loop->arg_count; i++)
        if (terms[i])
            add_cotangent(d, loop->args[i], terms[i], info_of(d, loop->args[i])->cotangent);
}

static void propagate(differentiator *d, pli_value *node) {
    if (info_of(d, node)->of_results) propagate_through_loop(d, node);
    gradient_request request = {.node = node, .cotangent = info_of(d, node)->cotangent};
    if (!request.cotangent ||
        (node->op == OP_recompute && propagate_through_clone(d, node, request.cotangent)))
        return;
    if (node->op == OP_result) {
        request.node = node->args[0];
        request.result = (int)node->attrs[0]->constant;
        if (request.node->body) hold_for_loop(d, node, request.cotangent);
    }
    const op_def *def = def_of(request.node);
    pli_value *(*rule)(gradient_request *) = def->gradient ? def->gradient
                                             : def->define ? gradient_of_definition
                                                           : NULL;
    for (; rule && request.operand < request.node->arg_count; request.operand++) {
        pli_value *operand = request.node->args[request.operand];
        if (!info_of(d, operand)->is_active) continue;
        request.sum = info_of(d, operand)->cotangent;
        pli_value *term = rule(&request);
        add_cotangent(d, operand, term, request.sum);
    }
}

typedef struct {
    int output_count, count;
    pli_value *const *outputs, *const *cotangents, *const *values;
    pli_value **gradients;
} vjp_request;

static void differentiate(differentiator *d, const vjp_request *r) {
    for (int i = 0; i < r->count; i++)
        d->first_id = r->values[i]->id < d->first_id ? r->values[i]->id : d->first_id;
    for (int i = 0; i < r->count; i++)
        *info_of(d, r->values[i]) = (node_info){.is_target = true, .is_active = true};
    node_list nodes;
    graph_walk_from(&d->memory, r->output_count, r->outputs, d->first_id, &nodes);
    for (int i = 0; i < nodes.count; i++) mark_activity(d, nodes.items[i]);
    for (int i = 0; i < r->output_count; i++) {
        pli_value *output = r->outputs[i],
                  *seed = broadcast_to(r->cotangents[i], output->rank, output->shape);
        /* A weakly typed seed would take the dtype of whatever it meets; stop_gradient fixes its
         * dtype. */
        if (seed && seed->weak) seed = node_of(OP_stop_gradient, PLI_VALUES(seed), 0, NULL);
        if (info_of(d, output)->is_active)
            add_cotangent(d, output, seed, info_of(d, output)->cotangent);
    }
    propagate_all(d, &nodes);
    for (int i = 0; i < r->count; i++) {
        pli_value *value = r->values[i], *found = info_of(d, value)->cotangent;
        r->gradients[i] = found ? reshape_to(found, value->rank, value->shape) : zeros_like(value);
    }
}

static void differentiate_with_escape(differentiator *d, const vjp_request *r) {
    jmp_buf escape;
    d->memory.escape = &escape;
    if (setjmp(escape) == 0)
        differentiate(d, r);
    else
        graph_out_of_memory(d->graph);
    arena_free(&d->memory);
    arena_free(&d->block_memory);
}

static bool all_real(pli_graph *g, int count, pli_value *const *values, const char *role,
                     bool takes_sizes) {
    if (count < 0 || (count && !values)) return graph_reject(g, "the list of %ss is missing", role);
    for (int i = 0; i < count; i++) {
        const pli_value *x = values[i];
        if (why_unusable(g, x)) return graph_reject(g, "%s %d %s", role, i + 1, why_unusable(g, x));
        if (!dtype_is_real(x->dtype) && !(takes_sizes && x->weak))
            return graph_reject(g, "%s %d must be a float, not %s", role, i + 1,
                                pli_dtype_name(x->dtype));
    }
    return true;
}

pli_status pli_vjp(int output_count, pli_value *const *outputs, pli_value *const *cotangents,
                   int count, pli_value *const *values, pli_value **gradients) {
    pli_graph *known = output_count > 0 && outputs ? pli_graph_of(outputs[0]) : NULL;
    if (!known && count > 0 && values) known = pli_graph_of(values[0]);
    pli_graph *g = operation_begin("gradients", output_count, outputs);
    if (known && (!g || (count > 0 && !gradients)))
        graph_reject(known, "%sthe outputs or the place for the gradients are missing",
                     g ? "" : "gradients: ");
    if (g && !graph_failed(g) && all_real(g, output_count, outputs, "output", false) &&
        all_real(g, output_count, cotangents, "cotangent", true) &&
        all_real(g, count, values, "value", false))
        differentiate_with_escape(
            &(differentiator){.graph = g, .first_id = g->node_count},
            &(vjp_request){output_count, count, outputs, cotangents, values, gradients});
    operation_end(&g);
    pli_status status =
        known ? pli_graph_status(known)
              : FAIL(PLI_ERROR_ARGUMENT, "gradients: there is no output to differentiate");
    for (int i = 0; status != PLI_OK && gradients && i < count; i++) gradients[i] = NULL;
    return status;
}

pli_status pli_gradients(pli_value *loss, int count, pli_value *const *values,
                         pli_value **gradients) {
    if (pli_rank(loss) != 0)
        graph_reject(loss->graph, "gradients: the loss must be a scalar, not of rank %d",
                     loss->rank);
    pli_value *one = pli_float(pli_graph_of(loss), 1);
    return pli_vjp(1, &loss, &one, count, values, gradients);
}

pli_value *gradient_of_definition(gradient_request *request) {
    const pli_value *tuple = request->node;
    pli_value *args[KERNEL_MAX_OPERANDS], *gradient = NULL;
    for (int i = 0; i < tuple->arg_count; i++) args[i] = tuple->args[i];
    /* Another operand may equal this one or depend on it. The barrier makes this one a distinct
     * node, so that the result is a partial derivative. */
    pli_value *operand = args[request->operand] =
        barrier_of(args[request->operand], request->cotangent);
    pli_value *result = result_of(node_with_args(tuple, args), request->result);
    pli_value *defined = result ? expand_definition(result) : NULL;
    return defined && pli_vjp(1, &defined, &request->cotangent, 1, &operand, &gradient) == PLI_OK
               ? gradient
               : NULL;
}
