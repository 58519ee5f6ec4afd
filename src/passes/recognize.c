/* Finds the patterns of recognize.h in a graph and in its loops. */
#include "passes/recognize.h"

#include "base/memory.h"
#include "passes/passes.h"

static const pattern *pattern_for(const pli_value *node) {
    static const pattern *const patterns[] = {&spelled_out_attention, &transposed_product};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (patterns[i]->last == node->op) return patterns[i];
    return NULL;
}

static int *count_uses(const pli_graph *graph, const node_list *nodes, arena *memory) {
    int *uses = ARENA_NEW(memory, int, graph->node_count);
    for (int i = 0; i < nodes->count; i++)
        for (int j = 0; j < nodes->items[i]->arg_count; j++)
            if (nodes->items[i]->args[j]) uses[nodes->items[i]->args[j]->id]++;
    for (int i = 0; i < graph->outputs.count; i++) uses[graph->outputs.items[i]->value->id]++;
    for (int i = 0; i < graph->states.count; i++)
        if (graph->states.items[i]->next) uses[graph->states.items[i]->next->id]++;
    return uses;
}

static bool find_ends(const pli_graph *graph, arena *memory, map *ends) {
    graph_order order;
    graph_walk(graph, memory, &order);
    const int *uses = count_uses(graph, &order.nodes, memory);
    bool found = false;
    for (int i = 0; i < order.nodes.count; i++) {
        pli_value *node = order.nodes.items[i];
        if (node->body) found |= find_ends(node->body, memory, ends);
        if (pattern_for(node) && pattern_for(node)->ends_at(node, uses))
            found |= map_put(ends, memory, &node, sizeof(pli_value *), node);
    }
    return found;
}

static bool is_end(void *ends, const pli_value *original) {
    return map_get(ends, &original, sizeof(pli_value *)) != NULL;
}

static pli_value *replace(void *ends, pli_value *node) {
    (void)ends;
    return pattern_for(node)->replace(node);
}

node_rewrite find_patterns(const pli_graph *graph, arena *memory) {
    map *ends = ARENA_NEW(memory, map, 1);
    return find_ends(graph, memory, ends) ? (node_rewrite){replace, ends, is_end}
                                          : (node_rewrite){0};
}
