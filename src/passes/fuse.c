/* The fusion pass. It makes one decision for each node: compute it inside the loop nests that use
 * it, unless that would repeat real work. See fuser.h. */
#include "passes/fuser.h"

#include "base/scalar.h"

enum {
    CHEAP = 6, /* up to this cost, recomputing beats a store and a load */
    COSTLY = 1000,
    MAX_REPEATS = 4, /* how often one nest may repeat an op, as in a softmax's three passes */
    MAX_REDUCTIONS = 4,
    FULL_NEST = 256, /* a limit on expressions, which keeps the C compiler's time linear */
    FULL_LOOPS = SYM_MAX_LOOPS - MAX_REPEATS * PLI_MAX_RANK,
};

/* Each expression of a full nest may still be filled in, adding up to three more. */
_Static_assert(4 * FULL_NEST + MAX_REPEATS * (PLI_MAX_RANK + 1) <= NEST_MAX_EXPRS,
               "a nest could overflow");

static int cost_from_leaves(const fuser *f, const pli_value *node) {
    op_class kind = def_of(node)->kind;
    if (kind == CLASS_REDUCTION || kind == CLASS_GATHER || kind == CLASS_KERNEL) return COSTLY;
    if (kind == CLASS_VIEW) return f->nodes[node->args[0]->id].cost;
    int64_t cost = def_of(node)->cost;
    for (int i = 0; i < node->arg_count; i++) cost += f->nodes[node->args[i]->id].cost;
    return (int)int_min(cost, COSTLY);
}

/* ---- Light nodes: each is a few ops on one tensor, its source, that others read as well. A nest
 * that computes one loads the source in its place, so it needs no buffer of its own. ---- */

static const pli_value *under_views(const pli_value *x) {
    while (def_of(x)->kind == CLASS_VIEW) x = x->args[0];
    return x;
}

static void count_readers(fuser *f, const pli_value *node) {
    for (int i = 0; i < node->arg_count && def_of(node)->kind != CLASS_VIEW; i++)
        if (node->args[i] && (i == 0 || node->args[i] != node->args[i - 1]))
            f->nodes[under_views(node->args[i])->id].readers++;
}

static void find_light(fuser *f, const pli_value *node) {
    if (def_of(node)->kind != CLASS_MAP || node->rank == 0) return;
    const pli_value *source = NULL;
    int cost = def_of(node)->cost;
    for (int i = 0; i < node->arg_count; i++) {
        const pli_value *x = node->args[i];
        while (x->op == OP_reshape) x = x->args[0];
        if (x->rank == 0 || x->op == OP_expand) continue; /* it is small */
        if (def_of(x)->kind == CLASS_VIEW) return;
        const node_state *operand = &f->nodes[x->id];
        if (operand->is_light) {
            cost += operand->light_cost;
            x = operand->source;
        }
        if (source && x && x != source) return;
        if (x) source = x;
    }
    node_state *state = &f->nodes[node->id];
    state->source = source;
    state->light_cost = cost;
    state->is_light = cost <= CHEAP &&
                      (!source || (f->nodes[source->id].readers > 1 &&
                                   pli_dtype_size(source->dtype) <= pli_dtype_size(node->dtype)));
}

/* ---- Inlining ---- */

/* An expression is hoisted to the innermost loop that it depends on. It is computed repeatedly if
 * it is invariant in some loop that encloses that one. */
static bool is_repeated(const demand *wanted) {
    uint64_t around = 0;
    for (uint64_t rest = wanted->element->loops; rest; rest &= rest - 1)
        around |= wanted->draft->open_loops[__builtin_ctzll(rest)];
    return around & ~wanted->element->loops;
}

/* It is also repeated if its loops run more often than it has elements, as when its index is a
 * loop's variable divided by the size of a head. */
static bool is_revisited(fuser *f, const pli_value *node, const demand *wanted) {
    bool divides = false;
    for (int axis = 0; axis < node->rank; axis++) {
        const sym *index = wanted->index[axis];
        divides |= index->loops && (index->kind == SYM_FLOOR_DIV || index->kind == SYM_MOD);
    }
    if (!divides) return false;
    const sym *visits = sym_constant(f->syms, 1);
    for (uint64_t rest = wanted->element->loops; rest; rest &= rest - 1)
        visits = sym_mul(f->syms, visits, wanted->draft->nest->loops[__builtin_ctzll(rest)].extent);
    return sym_prove_le(f->syms, sym_times(f->syms, count_of(node), MAX_REPEATS), visits) ==
           PLI_YES;
}

/* Whether to inline a reduction. If it depends on no loop, every thread would repeat it; if its
 * nest has only one element, only one thread would run it. */
static bool can_inline_reduction(const pli_value *node, const demand *wanted) {
    bool feeds_one_number =
        !wanted->draft->nest->outer.count &&
        sym_is(wanted->draft->nest->loops[wanted->draft->nest->column].extent, 1);
    return wanted->element->loops && !feeds_one_number && !reads_data_index(node, wanted) &&
           wanted->draft->reductions < MAX_REDUCTIONS;
}

static bool can_inline(fuser *f, const node_state *state, const pli_value *node) {
    op_class kind = def_of(node)->kind;
    if (kind == CLASS_SCALAR) return true;
    if (kind == CLASS_KERNEL) return false;
    for (int i = 0; i < state->demands.count; i++) {
        const demand *wanted = state->demands.items[i];
        if (wanted->draft->nest->exprs.count > FULL_NEST) return false;
        if (state->cost <= CHEAP) continue;
        if (i >= (kind == CLASS_REDUCTION ? 1 : MAX_REPEATS) ||
            (wanted->draft != state->demands.items[0]->draft && !state->is_light))
            return false;
        if (is_repeated(wanted) || wanted->draft->nest->loop_count > FULL_LOOPS) return false;
        if (is_revisited(f, node, wanted)) return false;
        if (kind == CLASS_REDUCTION && !can_inline_reduction(node, wanted)) return false;
    }
    return true;
}

/* The nest must visit the product's rows and columns exactly as the matmul numbers them. */
static bool can_be_epilogue(fuser *f, const node_state *state, const pli_value *matmul) {
    if (state->demands.count != 1) return false;
    const demand *wanted = state->demands.items[0];
    const loop_nest *nest = wanted->draft->nest;
    int last = matmul->rank - 1;
    const sym *columns = nest->loops[nest->column].extent, *rows = sym_constant(f->syms, 1),
              *row = sym_constant(f->syms, 0);
    for (int i = 0; i < nest->outer.count; i++) {
        const sym *extent = nest->loops[nest->outer.items[i]].extent;
        rows = sym_mul(f->syms, rows, extent);
        row = sym_add(f->syms, sym_mul(f->syms, row, extent),
                      sym_loop(f->syms, nest->outer.items[i], extent));
    }
    return !nest->is_epilogue && !nest->ordered && columns == matmul->shape[last] &&
           rows == sym_product(f->syms, last, matmul->shape) &&
           wanted->index[last] == sym_loop(f->syms, nest->column, columns) &&
           row == row_major_address(f->syms, last, matmul->shape, wanted->index);
}

/* ---- The sweep ---- */

static void visit(fuser *f, const pli_value *node) {
    node_state *state = &f->nodes[node->id];
    for (int i = 0; i < state->early_tasks.count; i++)
        VEC_PUSH(f->memory, &f->task_list->tasks, state->early_tasks.items[i]);
    if (state->results)
        (node->body ? lower_loop : node->op == OP_exchange ? lower_exchange : lower_tuple)(f, node);
    if (!state->memory && state->demands.count == 0) return;
    if (!state->memory && node->op == OP_matmul && can_be_epilogue(f, state, node)) {
        lower_epilogue(f, node, state->demands.items[0]->draft, state->demands.items[0]->element);
        return;
    }
    if (def_of(node)->kind == CLASS_SCALAR || (!state->memory && can_inline(f, state, node))) {
        for (int i = 0; i < state->demands.count; i++)
            lower_inline(f, node, state->demands.items[i]);
        if (state->memory) lower_to_buffer(f, node);
        return;
    }
    if (node->op == OP_state) allow_panels(f, node);
    for (int i = 0; i < state->demands.count; i++) {
        expr *load = state->demands.items[i]->element;
        load->kind = EXPR_LOAD;
        load->source = buffer_of(f, node);
        load->index = address_in(f, node, state->demands.items[i]->index);
    }
    if (def_of(node)->kind != CLASS_STORED) lower_to_buffer(f, node);
}

/* Adds a copy of `value` that runs as soon as the value has been computed. */
static void copy_early(fuser *f, const pli_value *value, buffer *target) {
    task *copy = task_new(f, THUNK_COPY, 1, target);
    f->task_list->tasks.count--;
    node_state *source = &f->nodes[request_row_major(f, copy->views, value)->id];
    VEC_PUSH(f->memory, &source->early_tasks, copy);
}

/* States are overwritten at the very end. If the new value is another state that is also assigned,
 * it is first saved in a temporary. */
static void add_assignment(fuser *f, const graph_port *state) {
    task *copy = task_new(f, THUNK_COPY, 1, buffer_of(f, state->value));
    const pli_value *source = request_row_major(f, copy->views, state->next);
    if (source == state->value || !f->nodes[source->id].assigned) return;
    copy->views->source = buffer_new(f, BUFFER_TEMPORARY, source);
    copy_early(f, source, copy->views->source);
}

static void add_ports(fuser *f, const pli_graph *graph) {
    for (int i = 0; i < graph->inputs.count; i++)
        f->nodes[graph->inputs.items[i]->value->id].memory =
            buffer_new(f, BUFFER_INPUT, graph->inputs.items[i]->value);
    for (int i = 0; i < graph->states.count; i++) {
        const graph_port *state = graph->states.items[i];
        f->nodes[state->value->id].memory = buffer_new(f, BUFFER_STATE, state->value);
        f->nodes[state->value->id].assigned = state->next != NULL;
        f->nodes[state->value->id].memory->early_writes = state->early_writes;
    }
    int first_output = f->task_list->buffers.count;
    for (int i = 0; i < graph->outputs.count; i++)
        buffer_new(f, BUFFER_OUTPUT, graph->outputs.items[i]->value);
    for (int i = 0; i < graph->outputs.count; i++)
        copy_early(f, graph->outputs.items[i]->value,
                   f->task_list->buffers.items[first_output + i]);
    for (int i = 0; i < graph->states.count; i++)
        if (graph->states.items[i]->next) add_assignment(f, graph->states.items[i]);
}

void fuse(task_list *list) {
    const pli_graph *graph = list->graph;
    fuser f = {list,
               list->memory,
               &list->graph->syms,
               ARENA_NEW(list->memory, node_state, graph->node_count),
               {0}};
    graph_order order;
    graph_walk(graph, list->memory, &order);
    for (int i = 0; i < order.nodes.count; i++) count_readers(&f, order.nodes.items[i]);
    for (int i = 0; i < order.nodes.count; i++) {
        f.nodes[order.nodes.items[i]->id].cost = cost_from_leaves(&f, order.nodes.items[i]);
        find_light(&f, order.nodes.items[i]);
    }
    add_ports(&f, graph);
    for (int i = order.nodes.count - 1, check = graph->rules.checks.count - 1; i >= 0; i--) {
        for (; check >= 0 && order.check_ends[check] == i + 1; check--) {
            task *t = task_new(&f, THUNK_CHECK, 1, NULL);
            t->check = &graph->rules.checks.items[check];
            request_row_major(&f, t->views, t->check->value);
        }
        visit(&f, order.nodes.items[i]);
    }
    for (int i = 0, j = list->tasks.count - 1; i < j; i++, j--) {
        task *early = list->tasks.items[j];
        list->tasks.items[j] = list->tasks.items[i];
        list->tasks.items[i] = early;
    }
    begin_exchange(&f);
    for (int i = 0; i < list->tasks.count; i++)
        if (list->tasks.items[i]->nest) nest_find_dependencies(list->tasks.items[i]->nest);
}
