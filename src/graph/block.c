/* Begins and ends blocks, which are loops and ifs under construction. See loop.h. */
#include "graph/loop.h"

bool block_is_open(const pli_graph *graph, const graph_block *block) {
    const graph_block *open = graph->block;
    while (open && open != block) open = open->outer;
    return open == block;
}

graph_rules *open_rules(pli_graph *graph) {
    return graph->block ? &graph->block->rules : &graph->rules;
}

void keep_open_blocks(pli_graph *graph) {
    for (graph_block *block = graph->block; block; block = block->outer) block->must_run = true;
}

pli_value *placeholder_like(pli_graph *graph, const pli_value *x) {
    pli_value *node = x ? pli_graph_allocate(graph, sizeof *node) : NULL;
    if (!node) return NULL;
    *node = (pli_value){.graph = graph,
                        .id = graph->node_count++,
                        .op = OP_input,
                        .block = graph->block,
                        .name = x->name ? x->name : "variable"};
    node_copy_type(node, x);
    return node;
}

static bool is_atom(void *wanted, const sym *atom) { return atom == wanted; }

bool shape_uses(const pli_value *x, const sym *symbol) {
    for (int axis = 0; axis < x->rank; axis++)
        if (sym_any_atom(x->shape[axis], is_atom, (void *)symbol)) return true;
    return false;
}

/* ---- Any block ---- */

const sym *block_begin(pli_graph *graph, block_header header) {
    int depth = graph->block ? graph->block->depth + 1 : 1;
    if (depth > PLI_MAX_NESTING)
        graph_reject(graph, "blocks are nested deeper than the limit of %d", PLI_MAX_NESTING);
    graph_block *block = graph_failed(graph) || !require_sizes(graph, 1, &header.bound)
                             ? NULL
                             : pli_graph_allocate(graph, sizeof *block);
    if (!block) return NULL;
    int64_t most = header.bound->max;
    *block = (graph_block){
        header, graph->block, depth,
        .index = most <= 1 ? sym_constant(&graph->syms, 0)
                           : sym_local(&graph->syms, "step", 0, most - (most < INT64_MAX))};
    graph->block = block;
    return !header.flags || variable_bind(header.flags) ? block->index : NULL;
}

pli_variable *block_collect(pli_value *x) {
    pli_variable *stack = x ? variable_make(x->graph, NULL) : NULL;
    if (!stack) return NULL;
    pli_graph *g = x->graph;
    stack->scope = g->block->outer;
    return VEC_PUSH(&g->memory, &g->block->collections, (collection){x, stack}) ||
                   graph_out_of_memory(g)
               ? stack
               : NULL;
}

/* A variable that the block only read is an outer value like any other. */
static void release_bindings(graph_block *block) {
    int kept = 0;
    for (int i = 0; i < block->bindings.count; i++) {
        binding *bound = block->bindings.items[i];
        bound->variable->innermost = bound->outer;
        if (bound->value == bound->entering && bound->variable != block->header.flags)
            bound->entering->replacement = bound->outer->value;
        else
            block->bindings.items[kept++] = bound;
    }
    block->bindings.count = kept;
}

pli_value *block_end(pli_graph *graph) {
    if (graph_failed(graph)) return NULL;
    graph_block *block = graph->block;
    graph->block = block->outer;
    release_bindings(block);
    pli_value *loop = extract_loop(graph, block), *iterations = result_of(loop, LOOP_ITERATIONS);
    if (!iterations) return NULL;
    for (int i = 0; i < block->bindings.count; i++)
        pli_write(block->bindings.items[i]->variable,
                  result_of(loop, final_result(loop->body, loop->body->inputs.count + i)));
    for (int i = 0; i < block->collections.count; i++)
        variable_start(block->collections.items[i].stack,
                       result_of(loop, stack_result(loop->body, i)));
    if (block->must_run) /* this check always passes, but keeps the loop from being dead code */
        graph_add_check(graph, (graph_check){iterations, sym_constant(&graph->syms, 0),
                                             sym_constant(&graph->syms, INT64_MAX), "steps"});
    return graph_failed(graph) ? NULL : iterations;
}

static bool innermost_is(pli_graph *graph, const char *caller, bool loop) {
    if (!graph || graph_failed(graph)) return false;
    if (graph->block && (graph->block->header.kind == BLOCK_LOOP) == loop) return true;
    return graph_reject(graph, "%s: %s is open here%s", caller, loop ? "no loop" : "no if",
                        graph->block ? "; end the inner block first" : "");
}

/* ---- Loops ---- */

pli_value *pli_loop_begin(pli_value *bound, pli_variable *finished) {
    OPERATION(g, "loop", bound);
    block_header header = {BLOCK_LOOP, size_of(g, bound, "the bound"), .flags = finished};
    if (finished && (finished->graph != g || pli_dtype_of(pli_read(finished)) != PLI_BOOL))
        return pli_graph_fail(g, "the flags must be a bool variable of this graph");
    const sym *index = header.bound ? block_begin(g, header) : NULL;
    return index ? size_value(g, index) : NULL;
}

int pli_block_depth(const pli_graph *graph) {
    int depth = 0;
    for (const graph_block *block = graph ? graph->block : NULL; block; block = block->outer)
        depth++;
    return depth;
}

/* The flags are the first binding of their block. */
pli_value *pli_loop_finished(pli_graph *graph) {
    const graph_block *block = graph && !graph_failed(graph) ? graph->block : NULL;
    while (block && block->header.kind != BLOCK_LOOP) block = block->outer;
    return block && block->header.flags ? block->bindings.items[0]->entering : NULL;
}

static pli_value *unless_finished(pli_value *x, pli_value *instead) {
    pli_value *flags = pli_loop_finished(pli_graph_of(x));
    if (pli_rank(flags) == 0 || x->rank == 0) return x;
    if (x->rank < flags->rank)
        return pli_graph_fail(x->graph, "the value must begin with the %d axes of the loop's flags",
                              flags->rank);
    for (int axis = 0; axis < flags->rank; axis++)
        if (!graph_unify(x->graph, flags->shape[axis], x->shape[axis],
                         "the sizes of the loop's flags and of the value's first axes"))
            return NULL;
    while (flags && flags->rank < x->rank) flags = pli_unsqueeze(flags, -1);
    return pli_where(flags, instead, x);
}

static pli_value *rows_to_write(pli_value *old, pli_value *x) {
    OPERATION(g, "write_rows", old, x);
    if (x->weak) x = broadcast_to(pli_cast(x, old->dtype), old->rank, old->shape);
    return x && x->dtype == old->dtype && x->rank == old->rank ? unless_finished(x, old) : x;
}

void pli_write_rows(pli_variable *variable, pli_value *x) {
    pli_write(variable, rows_to_write(pli_read(variable), x));
}

pli_variable *pli_collect(pli_value *x) {
    if (!innermost_is(pli_graph_of(x), "collect", true)) return NULL;
    OPERATION(g, "collect", x);
    if (shape_uses(x, g->block->index)) {
        graph_reject(g, "the shape must be the same at every step");
        return NULL;
    }
    if (x->weak && dtype_is_real(x->dtype)) x = pli_cast(x, PLI_F32);
    return block_collect(unless_finished(x, pli_cast(pli_int(g, 0), pli_dtype_of(x))));
}

pli_value *pli_loop_end(pli_graph *graph) {
    if (!innermost_is(graph, "loop_end", true)) return NULL;
    pli_variable *flags = graph->block->header.flags;
    if (flags) pli_write(flags, pli_or(pli_loop_finished(graph), pli_read(flags)));
    return block_end(graph);
}

/* ---- Conditions ---- */

static void begin_branch(pli_graph *graph, block_kind kind, pli_value *count) {
    if (count)
        block_begin(graph, (block_header){kind, sym_constant(&graph->syms, 1), .count = count});
}

static pli_value *count_for(pli_value *condition) {
    OPERATION(g, "if", condition);
    return expect_operand(g, condition, "the condition", PLI_BOOL, 0) ? pli_cast(condition, PLI_I64)
                                                                      : NULL;
}

void pli_if(pli_value *condition) {
    begin_branch(pli_graph_of(condition), BLOCK_IF, count_for(condition));
}

void pli_else(pli_graph *graph) {
    if (!innermost_is(graph, "else", false)) return;
    block_header first = graph->block->header;
    if (first.kind == BLOCK_ELSE) graph_reject(graph, "else: this if already has one");
    if (block_end(graph)) begin_branch(graph, BLOCK_ELSE, pli_sub(pli_int(graph, 1), first.count));
}

void pli_if_end(pli_graph *graph) {
    if (innermost_is(graph, "if_end", false)) block_end(graph);
}
