/* Reverse-mode differentiation. It adds nodes to the graph, by each op's rule, so gradients have
 * symbolic sizes, fuse like anything else, and can be differentiated again. */
#include "graph/graph.h"

#include "base/memory.h"

typedef struct {
    pli_value *cotangent;
    bool is_target;  /* its gradient was asked for */
    bool is_active;  /* it depends on a target */
    pli_value *twin; /* while a block is being cloned */
} node_note;

typedef struct {
    pli_graph *graph;
    arena memory; /* has an escape */
    int first_id; /* no earlier node depends on a target */
    VEC(node_note) notes;
} differentiator;

/* Valid until the next call: nodes made meanwhile make the list grow. */
static node_note *note_of(differentiator *d, const pli_value *node) {
    int index = node && node->id >= d->first_id ? node->id - d->first_id + 1 : 0;
    while (d->notes.count <= index) VEC_PUSH(&d->memory, &d->notes, (node_note){0});
    if (index == 0) d->notes.items[0] = (node_note){0};
    return &d->notes.items[index];
}

static void note_activity(differentiator *d, const pli_value *node) {
    for (int i = 0;
         i < node->arg_count && dtype_is_real(node->dtype) && node->op != OP_stop_gradient; i++)
        if (note_of(d, node->args[i])->is_active) note_of(d, node)->is_active = true;
}

pli_value *zeros_like(pli_value *x) {
    return broadcast_to(pli_cast(pli_int(x->graph, 0), x->dtype), x->rank, x->shape);
}

static void add_cotangent(differentiator *d, pli_value *x, pli_value *term, pli_value *sum) {
    if (x->rank == 0 && pli_rank(term) > 0) term = pli_sum(term, PLI_ALL_AXES);
    term = pli_cast(term, x->dtype);
    if (term) note_of(d, x)->cotangent = sum ? pli_cast(pli_add(sum, term), x->dtype) : term;
}

static void propagate(differentiator *d, pli_value *node);

static void propagate_all(differentiator *d, const node_list *nodes) {
    for (int i = nodes->count - 1; i >= 0 && !graph_failed(d->graph); i--)
        propagate(d, nodes->items[i]);
}

/* ---- Recomputation: the gradient goes through a clone of the block ---- */

static pli_value *clone_of(differentiator *d, const pli_value *node) {
    pli_value **args = ARENA_NEW(&d->memory, pli_value *, node->arg_count);
    bool changed = false;
    for (int i = 0; i < node->arg_count; i++) {
        pli_value *twin = note_of(d, node->args[i])->twin;
        args[i] = twin ? twin : node->args[i];
        changed |= twin != NULL;
    }
    return changed ? node_with_args(node, args) : NULL;
}

/* False if the block cannot be cloned: a gradient inside it was asked for. */
static bool propagate_through_clone(differentiator *d, const pli_value *marker,
                                    pli_value *cotangent) {
    int first_id = marker->id;
    for (int i = 1; i < marker->arg_count; i++)
        first_id = marker->args[i]->id < first_id ? marker->args[i]->id : first_id;
    node_list block, clones = {0};
    graph_walk_from(&d->memory, 1, marker->args, first_id, &block);
    bool hides_target = false;
    for (int i = 0; i < block.count; i++) {
        pli_value *node = block.items[i];
        bool is_input = false;
        for (int j = 1; j < marker->arg_count; j++)
            is_input |= node == marker->args[j] && dtype_is_real(node->dtype);
        pli_value *twin = is_input ? barrier_of(node, cotangent) : clone_of(d, node);
        if (!twin) continue;
        hides_target |= !is_input && note_of(d, node)->is_target;
        note_of(d, node)->twin = twin;
        note_activity(d, twin);
        VEC_PUSH(&d->memory, &clones, twin);
    }
    pli_value *result = hides_target ? NULL : note_of(d, marker->args[0])->twin;
    for (int i = 0; i < block.count; i++) note_of(d, block.items[i])->twin = NULL;
    if (!result) return false;
    note_of(d, result)->cotangent = cotangent;
    propagate_all(d, &clones);
    return true;
}

/* ---- The sweep ---- */

static void propagate(differentiator *d, pli_value *node) {
    gradient_request request = {.node = node, .cotangent = note_of(d, node)->cotangent};
    if (!request.cotangent ||
        (node->op == OP_recompute && propagate_through_clone(d, node, request.cotangent)))
        return;
    if (node->op == OP_result) {
        request.node = node->args[0];
        request.result = (int)node->attrs[0]->constant;
    }
    for (; def_of(request.node)->gradient && request.operand < request.node->arg_count;
         request.operand++) {
        pli_value *operand = request.node->args[request.operand];
        if (!note_of(d, operand)->is_active) continue;
        request.sum = note_of(d, operand)->cotangent;
        pli_value *term = def_of(request.node)->gradient(&request);
        add_cotangent(d, operand, term, request.sum);
    }
}

typedef struct {
    int output_count, count;
    pli_value *const *outputs, *const *cotangents, *const *values;
    pli_value **gradients;
} product_request;

static void differentiate(differentiator *d, const product_request *r) {
    for (int i = 0; i < r->count; i++)
        d->first_id = r->values[i]->id < d->first_id ? r->values[i]->id : d->first_id;
    for (int i = 0; i < r->count; i++)
        *note_of(d, r->values[i]) = (node_note){.is_target = true, .is_active = true};
    node_list nodes;
    graph_walk_from(&d->memory, r->output_count, r->outputs, d->first_id, &nodes);
    for (int i = 0; i < nodes.count; i++) note_activity(d, nodes.items[i]);
    for (int i = 0; i < r->output_count; i++) {
        pli_value *output = r->outputs[i],
                  *seed = broadcast_to(r->cotangents[i], output->rank, output->shape);
        /* A literal would yield to the dtype of whatever it met; behind a marker it keeps its own.
         */
        if (seed && seed->weak) seed = node_of(OP_stop_gradient, PLI_VALUES(seed), 0, NULL);
        if (note_of(d, output)->is_active)
            add_cotangent(d, output, seed, note_of(d, output)->cotangent);
    }
    propagate_all(d, &nodes);
    for (int i = 0; i < r->count; i++) {
        pli_value *value = r->values[i], *found = note_of(d, value)->cotangent;
        r->gradients[i] = found ? reshape_to(found, value->rank, value->shape) : zeros_like(value);
    }
}

static void differentiate_with_escape(differentiator *d, const product_request *r) {
    jmp_buf escape;
    d->memory.escape = &escape;
    if (setjmp(escape) == 0)
        differentiate(d, r);
    else
        graph_out_of_memory(d->graph);
    arena_free(&d->memory);
}

static bool all_real(pli_graph *g, int count, pli_value *const *values, const char *role) {
    if (count < 0 || (count && !values)) return graph_reject(g, "the list of %ss is missing", role);
    for (int i = 0; i < count; i++)
        if (pli_graph_of(values[i]) != g || !dtype_is_real(values[i]->dtype))
            return graph_reject(g, "%s %d must be a float of this graph, not %s", role, i + 1,
                                pli_dtype_name(pli_dtype_of(values[i])));
    return true;
}

pli_status pli_vjp(int output_count, pli_value *const *outputs, pli_value *const *cotangents,
                   int count, pli_value *const *values, pli_value **gradients) {
    pli_graph *known = output_count > 0 && outputs ? pli_graph_of(outputs[0]) : NULL;
    if (!known && count > 0 && values) known = pli_graph_of(values[0]);
    pli_graph *g = operation_begin("gradients", output_count, outputs);
    if (known && (!g || (count > 0 && !gradients)))
        graph_reject(known, "the outputs or the place for the gradients are missing");
    if (g && !graph_failed(g) && all_real(g, output_count, outputs, "output") &&
        all_real(g, output_count, cotangents, "cotangent") && all_real(g, count, values, "value"))
        differentiate_with_escape(
            &(differentiator){.graph = g, .first_id = g->node_count},
            &(product_request){output_count, count, outputs, cotangents, values, gradients});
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

pli_value *gradient_of_definition(const gradient_request *request) {
    const pli_value *tuple = request->node;
    pli_value *args[KERNEL_MAX_OPERANDS], *gradient;
    for (int i = 0; i < tuple->arg_count; i++) args[i] = tuple->args[i];
    /* Another operand may be, or be made from, this one: the barrier tells them apart. */
    pli_value *operand = args[request->operand] =
        barrier_of(args[request->operand], request->cotangent);
    pli_value *result = result_of(node_with_args(tuple, args), request->result);
    pli_value *defined = result ? expand_definition(result) : NULL;
    return defined && pli_vjp(1, &defined, &request->cotangent, 1, &operand, &gradient) == PLI_OK
               ? gradient
               : NULL;
}
