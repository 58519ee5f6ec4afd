/* Outlines a finished block into a graph of its own, the loop's body. Whatever the block uses from
 * outside becomes a port of the body. */
#include "graph/copy.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    pli_graph *graph;
    const graph_block *block;
    copier copier;
    node_list inputs, states; /* the loop's operands */
    pli_value *loop;
} extraction;

/* Whether a node is copied into the body instead of being passed to it. Scalars are copied since
 * they take no memory, and views since they would hide a weight's layout from the body. */
static bool goes_inside(const void *context, const pli_value *node) {
    const graph_block *block = context;
    if (def_of(node)->kind == CLASS_STORED) return false;
    if (node->block == block || def_of(node)->kind == CLASS_SCALAR) return true;
    return block->header.absorbs_views &&
           ((def_of(node)->kind == CLASS_VIEW && node->arg_count == 1) ||
            (node->op == OP_cast && def_of(node->args[0])->kind == CLASS_SCALAR));
}

/* A loop's index has no declared name, so it is given one that neither graph uses. */
static const sym *add_size_input(extraction *e, const char *name, bool is_index, int64_t min,
                                 int64_t max, int64_t divisor) {
    pli_graph *body = e->copier.target;
    char own[32];
    for (int number = 2; is_index && (sym_find(&e->graph->syms, name, strlen(name)) ||
                                      sym_find(&body->syms, name, strlen(name)));
         number++) {
        snprintf(own, sizeof own, "step%d", number);
        name = own;
    }
    const sym *symbol = sym_symbol(&body->syms, name, min, max, divisor);
    if (!graph_failed(body)) size_input_make(body, symbol);
    return symbol;
}

static bool take_symbol(void *context, const sym *atom) {
    extraction *e = context;
    if (atom->kind != SYM_SYMBOL || e->copier.symbols[atom->index]) return false;
    e->copier.symbols[atom->index] =
        add_size_input(e, atom->name, !atom->declared, atom->min, atom->max, atom->divisor);
    VEC_PUSH(e->copier.memory, &e->inputs, size_value(e->graph, atom));
    return false;
}

static void take_symbols(extraction *e, int count, const sym *const *sizes) {
    for (int i = 0; i < count; i++) sym_any_atom(sizes[i], take_symbol, e);
}

static void declare_sizes(extraction *e, const node_list *nodes) {
    const sym *index = e->block->index, *own = add_size_input(e, "step", true, 0, index->max, 1);
    if (index->kind == SYM_SYMBOL) e->copier.symbols[index->index] = own;
    VEC_PUSH(e->copier.memory, &e->inputs, e->block->header.count);
    for (int i = 0; i < nodes->count; i++) {
        take_symbols(e, nodes->items[i]->rank, nodes->items[i]->shape);
        if (goes_inside(e->block, nodes->items[i]))
            take_symbols(e, nodes->items[i]->attr_count, nodes->items[i]->attrs);
    }
    const graph_rules *rules = &e->block->rules;
    for (int i = 0; i < rules->requirements.count; i++) {
        const graph_requirement *rule = &rules->requirements.items[i];
        take_symbols(e, ATTRS(rule->left, rule->right, rule->count));
    }
    for (int i = 0; i < rules->checks.count; i++)
        take_symbols(e, ATTRS(rules->checks.items[i].min, rules->checks.items[i].limit));
}

static void declare_tensor(extraction *e, op_id op, const pli_value *inside, pli_value *operand) {
    char name[16];
    snprintf(name, sizeof name, "%d", e->inputs.count + e->states.count);
    copy_as_port(&e->copier, op, name, inside);
    VEC_PUSH(e->copier.memory, op == OP_state ? &e->states : &e->inputs, operand);
}

static void declare_tensors(extraction *e, const node_list *nodes) {
    for (int i = 0; i < e->block->bindings.count; i++) {
        const binding *bound = e->block->bindings.items[i];
        declare_tensor(e, OP_state, bound->entering, bound->outer->value);
    }
    for (int i = 0; i < nodes->count; i++) {
        pli_value *node = nodes->items[i];
        if (!e->copier.copies[node->id] && !goes_inside(e->block, node))
            declare_tensor(e, node->op == OP_state ? OP_state : OP_input, node, node);
    }
}

static void walk_block(const extraction *e, arena *memory, graph_order *order) {
    const graph_block *block = e->block;
    node_list ports = {0}, results = {0};
    for (int i = 0; i < block->collections.count; i++)
        VEC_PUSH(memory, &results, block->collections.items[i].value);
    for (int i = 0; i < block->bindings.count; i++) {
        VEC_PUSH(memory, &ports, block->bindings.items[i]->entering);
        VEC_PUSH(memory, &results, block->bindings.items[i]->value);
    }
    graph_walk_part(e->graph, memory,
                    &(graph_part){ports, results, &block->rules, goes_inside, block}, order);
}

static void extract(void *context, arena *memory) {
    extraction *e = context;
    const graph_block *block = e->block;
    pli_graph *body = body_new(e->graph);
    if (!body) return;
    graph_order order;
    walk_block(e, memory, &order);
    copier *c = &e->copier;
    *c = copier_new(e->graph, body, memory);
    declare_sizes(e, &order.nodes);
    copy_requirements(c, &block->rules);
    declare_tensors(e, &order.nodes);
    copy_nodes(c, &order, &block->rules);
    for (int i = 0; i < block->bindings.count; i++)
        pli_assign(copy_of(c, block->bindings.items[i]->entering),
                   copy_of(c, block->bindings.items[i]->value));
    for (int i = 0; i < block->collections.count; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        pli_output(body, name, copy_of(c, block->collections.items[i].value));
    }
    if (!body_is_sound(e->graph, body)) return;

    for (int i = 0; i < e->states.count; i++) VEC_PUSH(memory, &e->inputs, e->states.items[i]);
    sym_pool *syms = &e->graph->syms;
    const sym *attrs[LOOP_ATTRS] = {block->header.bound, sym_constant(syms, block->header.reversed),
                                    sym_constant(syms, block->header.flags ? 0 : NO_FLAGS)};
    e->loop = node_make((pli_value){.graph = e->graph,
                                    .op = OP_loop,
                                    .body = body,
                                    .arg_count = e->inputs.count,
                                    .args = e->inputs.items,
                                    .attr_count = LOOP_ATTRS,
                                    .attrs = attrs});
}

pli_value *extract_loop(pli_graph *graph, const graph_block *block) {
    extraction e = {.graph = graph, .block = block};
    with_scratch_arena(graph, extract, &e);
    return e.loop;
}
