/* Copies nodes into another graph, with their sizes, requirements and checks. See copy.h. */
#include "graph/copy.h"

copier copier_new(const pli_graph *source, pli_graph *target, arena *memory) {
    return (copier){.target = target,
                    .memory = memory,
                    .symbols = ARENA_NEW(memory, const sym *, source->syms.symbols.count),
                    .names = ARENA_NEW(memory, const sym *, source->syms.names.count),
                    .copies = ARENA_NEW(memory, pli_value *, source->node_count)};
}

static bool run_with_escape(arena *memory, void (*work)(void *, arena *), void *context) {
    jmp_buf escape;
    memory->escape = &escape;
    bool finished = setjmp(escape) == 0;
    if (finished) work(context, memory);
    memory->escape = NULL;
    return finished;
}

void with_scratch_arena(pli_graph *graph, void (*work)(void *context, arena *memory),
                        void *context) {
    arena memory = {0};
    if (!run_with_escape(&memory, work, context)) graph_out_of_memory(graph);
    arena_free(&memory);
}

static const sym *copy_symbol(void *context, const sym *symbol) {
    const copier *c = context;
    const sym *copy = symbol->min == symbol->max ? symbol : c->symbols[symbol->index];
    return copy->min == copy->max ? sym_constant(&c->target->syms, copy->min) : copy;
}

const sym *copy_sym(const copier *c, const sym *x) {
    return graph_failed(c->target)
               ? sym_constant(&c->target->syms, 0)
               : sym_rewrite(&c->target->syms, x, c->names, copy_symbol, (void *)c);
}

pli_value *copy_as_port(copier *c, op_id op, const char *name, const pli_value *like) {
    const sym *shape[PLI_MAX_RANK];
    for (int axis = 0; axis < like->rank; axis++) shape[axis] = copy_sym(c, like->shape[axis]);
    return c->copies[like->id] = port_make(c->target, op, name, like->dtype, like->rank, shape);
}

void copy_requirements(copier *c, const graph_rules *rules) {
    for (int i = 0; i < rules->requirements.count; i++) {
        graph_requirement rule = rules->requirements.items[i];
        rule = (graph_requirement){rule.kind, copy_sym(c, rule.left), copy_sym(c, rule.right),
                                   copy_sym(c, rule.count), rule.what};
        if (!graph_add_requirement(c->target, rule))
            graph_reject(c->target, "%s: %s %s %s does not hold", rule.what,
                         graph_show(c->target, rule.left), relation_name(rule.kind),
                         graph_show(c->target, rule.right));
    }
}

static pli_value **copies_of_args(copier *c, const pli_value *node) {
    pli_value **args = ARENA_NEW(c->memory, pli_value *, node->arg_count);
    for (int i = 0; i < node->arg_count; i++) args[i] = copy_of(c, node->args[i]);
    return args;
}

static pli_value *copy_node(copier *c, const pli_value *node) {
    const sym *attrs[NODE_MAX_ATTRS];
    for (int i = 0; i < node->attr_count; i++) attrs[i] = copy_sym(c, node->attrs[i]);
    pli_value *copy = pli_name(node_make((pli_value){.graph = c->target,
                                                     .op = node->op,
                                                     .dtype = node->dtype,
                                                     .literal = node->literal,
                                                     .body = node->body,
                                                     .arg_count = node->arg_count,
                                                     .args = copies_of_args(c, node),
                                                     .attr_count = node->attr_count,
                                                     .attrs = attrs}),
                               node->name);
    const node_rewrite *rewrite = &c->rewrite;
    if (!copy || !rewrite->apply || (rewrite->selects && !rewrite->selects(rewrite->context, node)))
        return copy;
    return rewrite->apply(rewrite->context, copy);
}

static bool is_needed(const copier *c, const pli_value *node) {
    return !c->needed || c->needed[node->id];
}

/* Gives, by a loop's id, those of its results that are needed. */
static map find_loop_results(const copier *c, const node_list *nodes) {
    map found = {0};
    for (int i = 0; i < nodes->count; i++) {
        pli_value *node = nodes->items[i];
        if (node->body)
            map_put(&found, c->memory, &node->id, sizeof node->id,
                    ARENA_NEW(c->memory, node_list, 1));
        if (node->op != OP_result || !is_needed(c, node)) continue;
        node_list *read = map_get(&found, &node->args[0]->id, sizeof node->id);
        if (read) VEC_PUSH(c->memory, read, node);
    }
    return found;
}

/* Replays a loop. The loop's node gets no entry in `copies`, but each of its results does. */
static void replay(copier *c, const pli_value *loop, const node_list *read) {
    pli_value **results = ARENA_NEW(c->memory, pli_value *, result_count_of(loop));
    for (int i = 0; i < read->count; i++)
        results[read->items[i]->attrs[0]->constant] = read->items[i];
    replay_loop(c, loop, copies_of_args(c, loop), results);
    for (int i = 0; i < read->count; i++)
        c->copies[read->items[i]->id] =
            pli_name(results[read->items[i]->attrs[0]->constant], read->items[i]->name);
}

void copy_nodes(copier *c, const graph_order *order, const graph_rules *rules) {
    const map loop_results = c->replays_loops ? find_loop_results(c, &order->nodes) : (map){0};
    for (int i = 0, checked = 0; !graph_failed(c->target); i++) {
        for (; rules && checked < rules->checks.count && order->check_ends[checked] == i;
             checked++) {
            const graph_check *check = &rules->checks.items[checked];
            graph_add_check(c->target,
                            (graph_check){copy_of(c, check->value), copy_sym(c, check->min),
                                          copy_sym(c, check->limit), check->what});
        }
        if (i == order->nodes.count) return;
        const pli_value *node = order->nodes.items[i];
        if (c->copies[node->id] || !is_needed(c, node)) continue;
        if (node->body && c->replays_loops)
            replay(c, node, map_get(&loop_results, &node->id, sizeof node->id));
        else
            c->copies[node->id] = copy_node(c, node);
    }
}
