/* Makes nodes: checks their operands, infers their types, and interns them. */
#include "graph/graph.h"

#include "base/scalar.h"

#include <string.h>

enum { MAX_NODES = 4000000 };

const op_def *const op_table[OP_COUNT] = {
#define MAP(name, ...) &op_##name,
#define REDUCTION(name, ...) &op_##name,
#define OP(name) &op_##name,
#include "graph/ops.def"
};

static bool check_counts(const pli_value *draft) {
    const op_def *def = def_of(draft);
    pli_graph *graph = draft->graph;
    if (def->arity == ANY_COUNT ? draft->arg_count < 1 : draft->arg_count != def->arity)
        return graph_reject(graph, "%s cannot take %d operands", def->name, draft->arg_count);
    if (def->attr_count == ANY_COUNT ? draft->attr_count > PLI_MAX_RANK
                                     : draft->attr_count != def->attr_count)
        return graph_reject(graph, "%s cannot take %d attributes", def->name, draft->attr_count);
    for (int i = 0; i < draft->arg_count; i++) {
        bool optional = i < 64 && (def->optional_args >> i & 1);
        if ((draft->args[i] || !optional) && why_unusable(graph, draft->args[i]))
            return graph_reject(graph, "operand %d of %s %s", i + 1, def->name,
                                draft->args[i] ? why_unusable(graph, draft->args[i])
                                               : "is missing");
        if (draft->args[i] && def_of(draft->args[i])->result_count && draft->op != OP_result)
            return graph_reject(graph, "operand %d of %s is a tuple; take a result of it", i + 1,
                                def->name);
    }
    return true;
}

/* The dtype is in the key because a cast or a size chooses its own. */
static void write_key(text_buffer *key, const pli_value *draft) {
    bool chooses_dtype = draft->op == OP_cast || draft->op == OP_bitcast || draft->op == OP_size;
    int64_t head[] = {draft->op, chooses_dtype ? draft->dtype : 0, draft->arg_count,
                      (int64_t)f64_bits(draft->literal), (intptr_t)draft->body};
    text_append(key, head, sizeof head);
    text_append(key, draft->args, (size_t)draft->arg_count * sizeof(pli_value *));
    text_append(key, draft->attrs, (size_t)draft->attr_count * sizeof(sym *));
}

static bool needs_block(void *context, const sym *atom) {
    (void)context;
    return atom->kind == SYM_SYMBOL ? !atom->declared : atom->divides;
}

/* The block that a new node is confined to. Literals can be used after their block ends, and so can
 * sizes that neither use its index nor rely on its check that a divisor is not zero. */
static graph_block *block_for(const pli_value *node) {
    graph_block *block = node->graph->block;
    if (!block || node->op == OP_literal) return NULL;
    return node->op != OP_size || sym_any_atom(node->attrs[0], needs_block, NULL) ? block : NULL;
}

static pli_value *create(pli_value draft, const text_buffer *key) {
    pli_graph *graph = draft.graph;
    if (graph->node_count >= MAX_NODES) {
        graph_reject(graph, "the graph is over the limit of %d values; use a loop", MAX_NODES);
        return NULL;
    }
    if (!def_of(&draft)->infer(&draft) || graph_failed(graph)) return NULL;
    draft.id = graph->node_count++;
    draft.block = block_for(&draft);
    draft.args =
        arena_copy(&graph->memory, draft.args, (size_t)draft.arg_count * sizeof(pli_value *));
    draft.attrs = arena_copy(&graph->memory, draft.attrs, (size_t)draft.attr_count * sizeof(sym *));
    pli_value *node = arena_copy(&graph->memory, &draft, sizeof draft);
    if (node && draft.args && draft.attrs &&
        map_put(&graph->interned, &graph->memory, key->bytes, key->length, node))
        return node;
    graph_out_of_memory(graph);
    return NULL;
}

pli_value *node_make(pli_value draft) {
    pli_graph *graph = draft.graph;
    if (!graph || graph_failed(graph) || !check_counts(&draft)) return NULL;
    text_buffer key = {0};
    write_key(&key, &draft);
    pli_value *node = key.failed ? NULL : map_get(&graph->interned, key.bytes, key.length);
    if (key.failed)
        graph_out_of_memory(graph);
    else if (!node || !block_is_open(graph, node->block))
        node = create(draft, &key);
    text_free(&key);
    return node;
}

pli_value *node_of(op_id op, int arg_count, pli_value *const *args, int attr_count,
                   const sym *const *attrs) {
    return node_make((pli_value){.graph = pli_graph_of(args[0]),
                                 .op = op,
                                 .arg_count = arg_count,
                                 .args = args,
                                 .attr_count = attr_count,
                                 .attrs = attrs});
}

pli_value *node_with_args(const pli_value *node, pli_value *const *args) {
    return node_make((pli_value){.graph = node->graph,
                                 .op = node->op,
                                 .dtype = node->dtype,
                                 .literal = node->literal,
                                 .body = node->body,
                                 .arg_count = node->arg_count,
                                 .args = args,
                                 .attr_count = node->attr_count,
                                 .attrs = node->attrs});
}

bool expect_operand(pli_graph *graph, const pli_value *x, const char *name, pli_dtype dtype,
                    int rank) {
    if (!x || (x->rank == rank && x->dtype == dtype)) return true;
    return graph_reject(graph, "%s must be %s of rank %d, not %s of rank %d", name,
                        pli_dtype_name(dtype), rank, pli_dtype_name(x->dtype), x->rank);
}

void node_copy_type(pli_value *node, const pli_value *source) {
    node->dtype = source->dtype;
    node->rank = source->rank;
    memcpy(node->shape, source->shape, sizeof node->shape);
}

bool resolve_axis(pli_graph *graph, int rank, int *axis) {
    if (*axis < -rank || *axis >= rank) {
        graph_reject(graph, "axis %d is out of range for rank %d", *axis, rank);
        return false;
    }
    if (*axis < 0) *axis += rank;
    return true;
}

int axis_attr(pli_value *node, int index, int rank) {
    const sym *axis = node->attrs[index];
    if (sym_is_constant(axis) && axis->constant >= 0 && axis->constant < rank)
        return (int)axis->constant;
    graph_reject(node->graph, "axis %s is out of range for rank %d", graph_show(node->graph, axis),
                 rank);
    return -1;
}
