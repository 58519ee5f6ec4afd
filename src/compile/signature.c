/* Writes a routine's signature: its inputs, states and outputs, and the checks that run on
 * entry. */
#include "compile/compilation.h"

static const char *keep(compilation *c, const char *string) {
    return arena_string(&c->plan->memory, string);
}

static const char *keep_scratch(compilation *c) {
    const char *kept = keep(c, text_string(&c->scratch));
    text_truncate(&c->scratch, 0);
    return kept;
}

static const char *keep_sym(compilation *c, const sym *x) {
    sym_print(&c->scratch, x);
    return keep_scratch(c);
}

/* If `bound` is given, the port binds each symbol that is the whole size of one of its axes and
 * that no earlier port binds. */
static plan_port describe_port(compilation *c, unit *u, const graph_port *declared, bool *bound) {
    const pli_value *value = declared->value;
    print_type(&c->scratch, value);
    plan_port port = {keep(c, declared->name),
                      keep_scratch(c),
                      value->dtype,
                      value->rank,
                      .symbol = declared->symbol ? declared->symbol->index : NO_SLOT,
                      .panels = NO_PANELS};
    for (int axis = 0; axis < value->rank; axis++) {
        const sym *size = value->shape[axis];
        port.shape[axis] = formula_of(&u->formulas, size);
        if (!bound || size->kind != SYM_SYMBOL || bound[size->index]) continue;
        bound[size->index] = true;
        port.binding_axes |= 1U << axis;
    }
    return port;
}

static pli_status write_ports(compilation *c, unit *u) {
    const pli_graph *graph = u->task_list->graph;
    pli_program *plan = c->plan;
    bool *bound = ARENA_NEW(&c->memory, bool, graph->syms.symbols.count);
    for (int i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i]->symbol) bound[graph->inputs.items[i]->symbol->index] = true;
    for (int i = 0; i < graph->inputs.count; i++)
        VEC_PUSH(&plan->memory, &u->code->inputs,
                 describe_port(c, u, graph->inputs.items[i], bound));
    for (int i = 0; i < graph->states.count; i++) {
        plan_port port = describe_port(c, u, graph->states.items[i], bound);
        const buffer *stored = u->task_list->buffers.count
                                   ? u->task_list->buffers.items[graph->inputs.count + i]
                                   : NULL;
        if (stored && stored->panels.axis != NO_AXIS) {
            port.panels = stored->panels;
            port.layout = stored->layout[0]->index;
        }
        port.assigned = graph->states.items[i]->next != NULL;
        plan->writes_state |= port.assigned && !u->task_list->is_body;
        VEC_PUSH(&plan->memory, &u->code->states, port);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        VEC_PUSH(&plan->memory, &u->code->outputs,
                 describe_port(c, u, graph->outputs.items[i], NULL));

    for (int i = 0; i < graph->syms.symbols.count; i++) {
        const sym *symbol = graph->syms.symbols.items[i];
        if (symbol->declared && !bound[i] && symbol->min != symbol->max)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "nothing gives the symbol %s its value: let it stand alone on an axis of "
                        "an input or a state, or declare it with pli_size",
                        symbol->name);
        VEC_PUSH(&plan->memory, &u->code->symbols,
                 (plan_symbol){symbol->declared ? keep(c, symbol->name) : NULL, symbol->min,
                               symbol->max, symbol->divisor});
    }
    return PLI_OK;
}

typedef struct {
    arena *memory;
    plan_requirement *rule;
} symbol_collector;

static bool collect_symbol(void *context, const sym *atom) {
    symbol_collector *collector = context;
    bool wanted = atom->kind == SYM_SYMBOL;
    for (int i = 0; i < collector->rule->symbols.count; i++)
        wanted &= collector->rule->symbols.items[i] != atom->index;
    if (wanted) VEC_PUSH(collector->memory, &collector->rule->symbols, atom->index);
    return false;
}

static void write_requirement(compilation *c, unit *u, const graph_requirement *needed) {
    plan_requirement rule = {.kind = needed->kind, .what = keep(c, needed->what)};
    rule.left = formula_of(&u->formulas, needed->left);
    rule.right = formula_of(&u->formulas, needed->right);
    rule.count = formula_of(&u->formulas, needed->count);
    rule.left_text = keep_sym(c, needed->left);
    rule.right_text = keep_sym(c, needed->right);
    symbol_collector collector = {&c->plan->memory, &rule};
    sym_any_atom(needed->left, collect_symbol, &collector);
    sym_any_atom(needed->right, collect_symbol, &collector);
    VEC_PUSH(&c->plan->memory, &u->code->requirements, rule);
}

/* Has the call compute every symbolic attribute on entry, so that an overflow is caught before any
 * thunk runs. */
static void guard_sizes(compilation *c, unit *u) {
    graph_order order;
    graph_walk(u->task_list->graph, &c->memory, &order);
    for (int i = 0; i < order.nodes.count; i++) {
        const pli_value *node = order.nodes.items[i];
        for (int j = 0; j < node->attr_count; j++)
            if (!sym_is_constant(node->attrs[j])) formula_of(&u->formulas, node->attrs[j]);
    }
}

pli_status write_signature(compilation *c, unit *u) {
    const pli_graph *graph = u->task_list->graph;
    u->code->formulas.symbol_count = graph->syms.symbols.count;
    u->code->scratch_bytes = u->code->max_head_size = formula_constant(&u->formulas, 0);
    text_truncate(&c->scratch, 0);
    TRY(write_ports(c, u));
    for (int i = 0; i < graph->rules.requirements.count; i++)
        write_requirement(c, u, &graph->rules.requirements.items[i]);
    guard_sizes(c, u);
    return PLI_OK;
}
