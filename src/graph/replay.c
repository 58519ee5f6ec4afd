/* Replays a loop: builds its body again, as a block of the enclosing graph. There a rewrite sees
 * the real operands, constants propagate into the body, and ending the block drops dead code. */
#include "graph/copy.h"

copier body_copier(const pli_graph *body, pli_value *const *operands, const sym *index,
                   pli_graph *target, arena *memory) {
    copier c = copier_new(body, target, memory);
    for (int i = 0; i < body_port_count(body); i++) {
        const graph_port *port = body_port(body, i);
        if (port->symbol) c.symbols[port->symbol->index] = i ? operands[i]->attrs[0] : index;
        c.copies[port->value->id] = i ? operands[i] : size_value(target, index);
    }
    return c;
}

void mark_sources(const pli_graph *body, const node_list *nodes, bool for_gradients, bool *marked) {
    for (bool grew = true; grew;) {
        grew = false;
        for (int i = nodes->count - 1; i >= 0; i--) {
            const pli_value *node = nodes->items[i];
            if (!marked[node->id] || (for_gradients && !passes_gradients(node))) continue;
            for (int j = 0; j < node->arg_count; j++)
                if (node->args[j]) marked[node->args[j]->id] = true;
        }
        for (int i = 0; i < body->states.count; i++) {
            const graph_port *state = body->states.items[i];
            if (state->next && marked[state->value->id] && !marked[state->next->id])
                grew = marked[state->next->id] = true;
        }
    }
}

static bool *find_needed(const pli_value *loop, const node_list *nodes, pli_value *const *results,
                         arena *memory) {
    const pli_graph *body = loop->body;
    bool *needed = ARENA_NEW(memory, bool, body->node_count);
    for (int i = body->inputs.count; i < body_port_count(body); i++)
        needed[body_port(body, i)->value->id] =
            results[final_result(body, i)] || i == flags_port(loop);
    for (int i = 0; i < body->outputs.count; i++)
        if (results[stack_result(body, i)]) needed[body->outputs.items[i]->value->id] = true;
    for (int i = 0; i < body->rules.checks.count; i++)
        needed[body->rules.checks.items[i].value->id] = true;
    mark_sources(body, nodes, false, needed);
    return needed;
}

/* Gives the results of a loop that never runs, without building its body, which might reject the
 * sizes that made the loop empty. */
static void skip_loop(const copier *outer, const pli_value *loop, pli_value *const *operands,
                      pli_value **results) {
    pli_value *zero = pli_int(outer->target, 0);
    for (int i = 0; i < result_count_of(loop); i++) {
        const pli_value *old = results[i];
        if (!old) continue;
        const sym *shape[PLI_MAX_RANK];
        for (int axis = 0; axis < old->rank; axis++)
            shape[axis] = copy_sym(outer, old->shape[axis]);
        results[i] = i == LOOP_ITERATIONS || i >= stack_result(loop->body, 0)
                         ? broadcast_to(pli_cast(zero, old->dtype), old->rank, shape)
                         : operands[loop->body->inputs.count + i - 1];
    }
}

void replay_loop(copier *outer, const pli_value *loop, pli_value *const *operands,
                 pli_value **results) {
    const pli_graph *body = loop->body;
    pli_graph *g = outer->target;
    const sym *bound = copy_sym(outer, loop->attrs[LOOP_BOUND]);
    int64_t count;
    if (sym_is(bound, 0) || (pli_constant_size(operands[LOOP_COUNT], &count) && count <= 0)) {
        skip_loop(outer, loop, operands, results);
        return;
    }
    graph_order order;
    graph_walk(body, outer->memory, &order);
    const bool *needed = find_needed(loop, &order.nodes, results, outer->memory);

    pli_variable **variables = ARENA_NEW(outer->memory, pli_variable *, result_count_of(loop));
    for (int i = body->inputs.count; i < body_port_count(body); i++)
        if (body_port(body, i)->next && needed[body_port(body, i)->value->id])
            variables[final_result(body, i)] = variable_make(g, operands[i]);
    int flags = flags_port(loop);
    const sym *index = block_begin(
        g, (block_header){BLOCK_LOOP, bound, operands[LOOP_COUNT],
                          sym_is(loop->attrs[LOOP_REVERSED], 1),
                          flags == NO_FLAGS ? NULL : variables[final_result(body, flags)],
                          .absorbs_views = outer->rewrite.apply != NULL});
    if (!index) return;

    copier c = body_copier(body, operands, index, g, outer->memory);
    c.needed = needed;
    c.replays_loops = true;
    c.rewrite = outer->rewrite;
    for (int i = body->inputs.count; i < body_port_count(body); i++)
        if (variables[final_result(body, i)])
            c.copies[body_port(body, i)->value->id] = pli_read(variables[final_result(body, i)]);
    copy_requirements(&c, &body->rules);
    copy_nodes(&c, &order, &body->rules);
    for (int i = body->inputs.count; i < body_port_count(body); i++)
        if (variables[final_result(body, i)])
            pli_write(variables[final_result(body, i)], copy_of(&c, body_port(body, i)->next));
    for (int i = 0; i < body->outputs.count; i++)
        if (results[stack_result(body, i)])
            variables[stack_result(body, i)] =
                block_collect(copy_of(&c, body->outputs.items[i]->value));

    results[LOOP_ITERATIONS] = block_end(g);
    for (int i = LOOP_ITERATIONS + 1; i < result_count_of(loop); i++)
        if (results[i]) results[i] = pli_read(variables[i]);
}
