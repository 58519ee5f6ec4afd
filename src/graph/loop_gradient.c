/* The gradient of a loop is a loop over the same iterations in reverse. Each iteration recomputes
 * the body from the values that were carried into it, and backpropagates through that.
 *
 * For this the forward loop stacks its carried values. If it only scatters into a state, such as a
 * cache, it stacks just the entries that were overwritten, and the backward loop undoes the
 * updates. */
#include "graph/copy.h"

typedef struct {
    const graph_port *port;
    bool has_gradient;       /* gradients pass through it */
    bool is_undone;          /* its history is kept as an undo log, and not as a stack */
    pli_value *stack;        /* its value at the start of each iteration */
    pli_variable *cotangent; /* a carried value's cotangent, or an outer value's running sum */
    pli_variable *restored;  /* its value after the iteration, if it is undone */
    pli_value *placeholder;
} port_plan;

typedef struct {
    pli_value *loop, *const *cotangents, **terms;
    const bool *wanted;
    pli_graph *graph, *body;
    arena *memory;
    graph_order order;
    port_plan *ports;
    pli_value **replaced; /* by a scatter's id: the stack of the entries that it overwrote */
    pli_value *iteration;
} backward_loop;

/* ---- Which ports need gradients ---- */

static void mark_dependents(const node_list *nodes, bool for_gradients, bool *marked) {
    for (int i = 0; i < nodes->count; i++) {
        const pli_value *node = nodes->items[i];
        for (int j = 0; j < node->arg_count && (!for_gradients || passes_gradients(node)); j++)
            marked[node->id] |= node->args[j] && marked[node->args[j]->id];
    }
}

static void find_ports_with_gradients(backward_loop *r) {
    const pli_graph *body = r->body;
    bool *useful = ARENA_NEW(r->memory, bool, body->node_count),
         *active = ARENA_NEW(r->memory, bool, body->node_count);
    for (int i = 1; i < r->loop->arg_count; i++) {
        int id = r->ports[i].port->value->id;
        active[id] = r->wanted[i];
        useful[id] = r->ports[i].port->next && r->cotangents[final_result(body, i)];
    }
    for (int i = 0; i < body->outputs.count; i++)
        useful[body->outputs.items[i]->value->id] |= r->cotangents[stack_result(body, i)] != NULL;
    mark_sources(body, &r->order.nodes, true, useful);
    for (bool grew = true; grew;) {
        grew = false;
        mark_dependents(&r->order.nodes, true, active);
        for (int i = 0; i < body->states.count; i++) {
            const graph_port *state = body->states.items[i];
            if (state->next && active[state->next->id] && !active[state->value->id])
                grew = active[state->value->id] = true;
        }
    }
    for (int i = 1; i < r->loop->arg_count; i++) {
        const pli_value *x = r->ports[i].port->value;
        r->ports[i].has_gradient = dtype_is_real(x->dtype) && useful[x->id] && active[x->id];
    }
}

/* ---- What the forward loop keeps ---- */

static bool is_scatter(const pli_value *x) {
    return x->op == OP_scatter || x->op == OP_scatter_add;
}

/* Whether the body only scatters into the state, so that its updates can be undone. `changing`, if
 * given, marks values that are known only after undoing, which the scatters' indices must not
 * be. */
static bool can_undo(const pli_graph *body, const graph_port *state, const bool *changing) {
    const pli_value *link = state->next;
    bool scatters = false;
    for (; link && (is_scatter(link) || link->op == OP_reshape); link = link->args[0]) {
        if (!is_scatter(link)) continue;
        const pli_value *updates = link->args[1];
        if (updates->rank == PLI_MAX_RANK || shape_uses(updates, body->inputs.items[0]->symbol))
            return false;
        for (int i = 2; changing && i < link->arg_count; i++)
            if (changing[link->args[i]->id]) return false;
        scatters = true;
    }
    return scatters && link == state->value;
}

static void keep_history(backward_loop *r) {
    bool *changing = ARENA_NEW(r->memory, bool, r->body->node_count);
    r->replaced = ARENA_NEW(r->memory, pli_value *, r->body->node_count);
    for (int i = 1; i < r->loop->arg_count; i++)
        changing[r->ports[i].port->value->id] = can_undo(r->body, r->ports[i].port, NULL);
    mark_dependents(&r->order.nodes, false, changing);
    for (int i = 1; i < r->loop->arg_count; i++) {
        port_plan *p = &r->ports[i];
        p->is_undone = can_undo(r->body, p->port, changing);
        if (!p->port->next) continue;
        if (!p->is_undone) p->stack = loop_stack(r->loop, p->port->value);
        for (pli_value *link = p->port->next; p->is_undone && link != p->port->value;
             link = link->args[0])
            if (is_scatter(link))
                r->replaced[link->id] =
                    loop_stack(r->loop, pli_gather_nd(link->args[0], link->rank, link->args + 2));
    }
}

/* ---- The backward loop ---- */

static void make_variables(backward_loop *r) {
    for (int i = 1; i < r->loop->arg_count; i++) {
        port_plan *p = &r->ports[i];
        pli_value *last = p->port->next ? result_of(r->loop, final_result(r->body, i)) : NULL;
        if (p->is_undone) p->restored = variable_make(r->graph, last);
        if (!p->has_gradient) continue;
        pli_value *given = last ? r->cotangents[final_result(r->body, i)] : NULL,
                  *like = last ? last : widened(r->loop->args[i]);
        if (like) p->cotangent = variable_make(r->graph, given ? given : zeros_like(like));
    }
}

static pli_value *at_iteration(const backward_loop *r, pli_value *stack) {
    return pli_squeeze(pli_narrow(stack, 0, r->iteration, pli_int(r->graph, 1)), 0);
}

/* Placeholders keep the paths through each port apart until the gradients are built. */
static void bind_ports(backward_loop *r, copier *c) {
    for (int i = 1; i < r->loop->arg_count; i++) {
        port_plan *p = &r->ports[i];
        pli_value **copy = &c->copies[p->port->value->id];
        if (p->stack) *copy = at_iteration(r, p->stack);
        if (p->has_gradient || p->is_undone)
            *copy = p->placeholder = placeholder_like(r->graph, *copy);
    }
}

static void backpropagate(backward_loop *r, const copier *c, int stacks) {
    node_list outputs = {0}, seeds = {0}, targets = {0};
    for (int i = 0; i < stacks; i++) {
        pli_value *cotangent = r->cotangents[stack_result(r->body, i)];
        if (!cotangent) continue;
        VEC_PUSH(r->memory, &outputs, copy_of(c, r->body->outputs.items[i]->value));
        VEC_PUSH(r->memory, &seeds, at_iteration(r, cotangent));
    }
    for (port_plan *p = r->ports + 1; p < r->ports + r->loop->arg_count; p++) {
        if (!p->has_gradient) continue;
        VEC_PUSH(r->memory, &targets, p->placeholder);
        /* Seeding with the earlier iterations' sum lets a gather's gradient be added in place. */
        if (!p->port->next && dtype_is_half(p->port->value->dtype)) continue;
        VEC_PUSH(r->memory, &outputs, p->port->next ? copy_of(c, p->port->next) : p->placeholder);
        VEC_PUSH(r->memory, &seeds, pli_read(p->cotangent));
    }
    pli_value **found = ARENA_NEW(r->memory, pli_value *, targets.count);
    if (pli_vjp(outputs.count, outputs.items, seeds.items, targets.count, targets.items, found))
        return;
    for (port_plan *p = r->ports + 1; p < r->ports + r->loop->arg_count; p++) {
        if (!p->has_gradient) continue;
        pli_value *sum = pli_read(p->cotangent), *term = *found++;
        pli_write(p->cotangent,
                  pli_dtype_of(sum) == term->dtype ? term : pli_add(sum, widened(term)));
    }
}

/* The updates are not recomputed. The result of each is what remains once the later ones are
 * undone. */
static pli_value *undo_updates(const backward_loop *r, const copier *c, const port_plan *p) {
    pli_value *x = pli_read(p->restored), *indices[PLI_MAX_RANK];
    for (const pli_value *link = p->port->next; x && link != p->port->value; link = link->args[0]) {
        pli_value *copy = copy_of(c, link);
        copy->replacement = x;
        for (int i = 2; i < link->arg_count; i++) indices[i - 2] = copy->args[i];
        x = is_scatter(link)
                ? pli_scatter_nd(x, link->rank, indices, at_iteration(r, r->replaced[link->id]))
                : reshape_to(x, copy->args[0]->rank, copy->args[0]->shape);
    }
    pli_write(p->restored, x);
    return x;
}

static void build_backward_loop(void *context, arena *memory) {
    backward_loop *r = context;
    pli_value *loop = r->loop;
    int stacks = r->body->outputs.count;
    r->memory = memory;
    r->ports = ARENA_NEW(memory, port_plan, loop->arg_count);
    for (int i = 0; i < loop->arg_count; i++) r->ports[i].port = body_port(r->body, i);
    graph_walk(r->body, memory, &r->order);
    find_ports_with_gradients(r);
    bool any_gradient = false;
    for (int i = 1; i < loop->arg_count; i++) any_gradient |= r->ports[i].has_gradient;
    if (!any_gradient) return;
    keep_history(r);
    make_variables(r);

    const sym *index =
        block_begin(r->graph, (block_header){BLOCK_LOOP, loop->attrs[LOOP_BOUND],
                                             result_of(loop, LOOP_ITERATIONS),
                                             .reversed = sym_is(loop->attrs[LOOP_REVERSED], 0)});
    if (!index) return;
    r->iteration = size_value(r->graph, index);
    copier c = body_copier(r->body, loop->args, index, r->graph, memory);
    bind_ports(r, &c);
    copy_nodes(&c, &r->order, NULL);
    backpropagate(r, &c, stacks);
    for (int i = 1; i < loop->arg_count && !graph_failed(r->graph); i++) {
        const port_plan *p = &r->ports[i];
        if (!p->placeholder) continue;
        p->placeholder->replacement = p->is_undone ? undo_updates(r, &c, p)
                                      : p->stack   ? at_iteration(r, p->stack)
                                                   : loop->args[i];
    }
    if (!block_end(r->graph)) return;
    for (int i = 1; i < loop->arg_count; i++)
        if (r->ports[i].has_gradient && r->wanted[i]) r->terms[i] = pli_read(r->ports[i].cotangent);
}

void loop_gradient(pli_value *loop, pli_value *const *cotangents, const bool *wanted,
                   pli_value **terms) {
    backward_loop r = {loop, cotangents, terms, wanted, loop->graph, .body = loop->body};
    if (!sym_is(loop->attrs[LOOP_BOUND], 0)) {
        with_scratch_arena(loop->graph, build_backward_loop, &r);
        return;
    }
    for (int i = r.body->inputs.count; i < loop->arg_count; i++)
        terms[i] = wanted[i] ? cotangents[final_result(r.body, i)] : NULL;
}
