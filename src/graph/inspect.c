/* Hooks for tracers, which run one example call while they build a graph for all sizes. */
#include "graph/graph.h"

#include "base/memory.h"
#include "base/options.h"
#include "fronts/tracing.h"

#include <string.h>

const char *pli_size_text(const pli_value *x) {
    return x && x->op == OP_size ? graph_show(x->graph, x->attrs[0]) : NULL;
}

static bool is_unbound(void *bound, const sym *atom) {
    return atom->kind == SYM_SYMBOL && !((const bool *)bound)[atom->index];
}

bool pli_evaluate_size(const pli_value *size, int count, const int64_t *symbols, int64_t *value) {
    if (!size || size->op != OP_size || !value) return false;
    const sym_pool *syms = syms_of(size);
    int64_t *values = mem_zeroed((size_t)syms->symbols.count + 1, sizeof(int64_t) + sizeof(bool));
    if (!values) return false;
    bool *bound = (bool *)(values + syms->symbols.count);
    for (int i = 0, used = 0; symbols && i < syms->symbols.count && used < count; i++) {
        bound[i] = syms->symbols.items[i]->declared; /* a loop's index is not */
        if (bound[i]) values[i] = symbols[used++];
    }
    bool failed = sym_any_atom(size->attrs[0], is_unbound, bound);
    if (!failed) *value = sym_evaluate(size->attrs[0], values, NULL, &failed);
    mem_free(values);
    return !failed;
}

int pli_requirement_count(const pli_graph *graph) {
    return graph ? graph->rules.requirements.count : 0;
}

pli_status pli_requirement_get(pli_graph *graph, int index, pli_requirement *requirement) {
    if (index < 0 || index >= pli_requirement_count(graph) || !requirement)
        return FAIL(PLI_ERROR_ARGUMENT, "the graph has no requirement %d", index);
    graph_requirement rule = graph->rules.requirements.items[index];
    pli_requirement found = {.what = rule.what,
                             .left = size_value(graph, rule.left),
                             .relation = relation_name(rule.kind),
                             .right = size_value(graph, rule.right),
                             .count = size_value(graph, rule.count)};
    TRY(pli_graph_status(graph));
    return options_write(requirement, &found, sizeof found, "pli_requirement");
}

pli_value *pli_input_to_state(pli_value *input) {
    OPERATION(g, "input_to_state", input);
    int index = 0;
    while (index < g->inputs.count && g->inputs.items[index]->value != input) index++;
    if (index == g->inputs.count) return pli_graph_fail(g, "expected a value from pli_input");
    int states = g->states.count;
    port_make(g, OP_state, input->name, input->dtype, input->rank, input->shape);
    if (g->states.count == states)
        return pli_graph_fail(g, "a state named %s already exists", input->name);
    g->states.items[states]->value = input;
    input->op = OP_state;
    memmove(&g->inputs.items[index], &g->inputs.items[index + 1],
            (size_t)(--g->inputs.count - index) * sizeof(graph_port *));
    return input;
}
