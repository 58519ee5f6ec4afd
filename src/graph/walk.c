/* Sorts nodes topologically. There is no recursion, since a graph may be very deep. */
#include "graph/graph.h"

typedef struct {
    pli_value *node;
    int next_arg;
} visit;

typedef struct {
    node_list *nodes;
    visit *stack;
    bool *seen;
    int first_id;
    const graph_part *part;
    map gathers; /* the part's results that are gathers, listed by what they read */
} walker;

static bool walker_init(walker *w, arena *memory, const pli_graph *graph, node_list *nodes) {
    int most = graph->node_count - w->first_id;
    *nodes = (node_list){.items = ARENA_NEW(memory, pli_value *, most)};
    w->nodes = nodes;
    w->stack = ARENA_NEW(memory, visit, most);
    w->seen = ARENA_NEW(memory, bool, most);
    return nodes->items && w->stack && w->seen;
}

static bool is_new(walker *w, const pli_value *node) {
    if (!node || node->id < w->first_id || w->seen[node->id - w->first_id]) return false;
    w->seen[node->id - w->first_id] = true;
    return true;
}

static node_list *gathers_from(const walker *w, const pli_value *source) {
    return map_get(&w->gathers, &source->id, sizeof source->id);
}

static bool list_gather(walker *w, arena *memory, pli_value *result) {
    if (!result || result->op != OP_gather) return true;
    const pli_value *source = resolved(result->args[0]);
    node_list *list = gathers_from(w, source);
    if (!list) list = ARENA_NEW(memory, node_list, 1);
    return list && VEC_PUSH(memory, list, result) &&
           map_put(&w->gathers, memory, &source->id, sizeof source->id, list);
}

static bool reads_what_it_replaces(const pli_value *gather, const pli_value *scatter) {
    if (gather->arg_count != scatter->arg_count - 1) return false;
    for (int i = 0; i < gather->arg_count; i++)
        if (resolved(gather->args[i]) != resolved(scatter->args[i + (i > 0)])) return false;
    return true;
}

/* If a result gathers the entries that a scatter overwrites, it is put before the scatter, which
 * can then work in place. */
static void add_node(walker *w, pli_value *node) {
    bool scatters = node->op == OP_scatter || node->op == OP_scatter_add;
    const node_list *gathers = scatters ? gathers_from(w, resolved(node->args[0])) : NULL;
    for (int i = 0; gathers && i < gathers->count; i++) {
        pli_value *result = gathers->items[i];
        if (reads_what_it_replaces(result, node) && is_new(w, result))
            w->nodes->items[w->nodes->count++] = result;
    }
    w->nodes->items[w->nodes->count++] = node;
}

static bool enters(const walker *w, const pli_value *node) {
    return !w->part || !w->part->enters || w->part->enters(w->part->context, node);
}

static void walk_from(walker *w, pli_value *root) {
    root = resolved(root);
    if (!is_new(w, root)) return;
    w->stack[0] = (visit){root, 0};
    for (int top = 0; top >= 0;) {
        visit *current = &w->stack[top];
        if (current->next_arg == 0 && !enters(w, current->node)) {
            w->nodes->items[w->nodes->count++] = w->stack[top--].node;
        } else if (current->next_arg == current->node->arg_count) {
            add_node(w, w->stack[top--].node);
        } else {
            pli_value *arg = resolved(current->node->args[current->next_arg++]);
            if (is_new(w, arg)) w->stack[++top] = (visit){arg, 0};
        }
    }
}

bool graph_walk_from(arena *memory, int count, pli_value *const *roots, int first_id,
                     node_list *nodes) {
    walker w = {.first_id = first_id};
    if (!walker_init(&w, memory, roots[0]->graph, nodes)) return false;
    for (int i = 0; i < count; i++) walk_from(&w, roots[i]);
    return true;
}

bool graph_walk_part(const pli_graph *graph, arena *memory, const graph_part *part,
                     graph_order *order) {
    walker w = {.part = part};
    order->check_ends = ARENA_NEW(memory, int, part->rules->checks.count);
    if (!order->check_ends || !walker_init(&w, memory, graph, &order->nodes)) return false;
    for (int i = 0; i < part->results.count; i++)
        if (!list_gather(&w, memory, resolved(part->results.items[i]))) return false;
    for (int i = 0; i < part->ports.count; i++) walk_from(&w, part->ports.items[i]);
    for (int i = 0; i < part->rules->checks.count; i++) {
        walk_from(&w, part->rules->checks.items[i].value);
        order->check_ends[i] = order->nodes.count;
    }
    for (int i = 0; i < part->results.count; i++) walk_from(&w, part->results.items[i]);
    return true;
}

bool graph_walk(const pli_graph *graph, arena *memory, graph_order *order) {
    graph_part whole = {.rules = &graph->rules};
    bool listed = true;
    for (int i = 0; i < graph->inputs.count; i++)
        listed &= VEC_PUSH(memory, &whole.ports, graph->inputs.items[i]->value);
    for (int i = 0; i < graph->outputs.count; i++)
        listed &= VEC_PUSH(memory, &whole.results, graph->outputs.items[i]->value);
    for (int i = 0; i < graph->states.count; i++) {
        const graph_port *state = graph->states.items[i];
        listed &= VEC_PUSH(memory, &whole.ports, state->value) &&
                  (!state->next || VEC_PUSH(memory, &whole.results, state->next));
    }
    return listed && graph_walk_part(graph, memory, &whole, order);
}
