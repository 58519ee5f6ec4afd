/* The op that sorts a list's entries into groups, as a mixture of experts routes its tokens. */
#include "graph/graph.h"

static bool infer_group_by(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *indices = node->args[0];
    const sym *groups = node->attrs[GROUP_BY_GROUPS];
    node->dtype = PLI_I64;
    return expect_operand(g, indices, "the indices", PLI_I64, 1) && require_sizes(g, 1, &groups) &&
           graph_bound(indices, sym_constant(&g->syms, 0), groups, "index");
}

static const sym *offset_count(const pli_value *tuple) {
    return sym_plus(syms_of(tuple), tuple->attrs[GROUP_BY_GROUPS], 1);
}

static bool group_by_result_type(const pli_value *tuple, int which, pli_value *result) {
    node_copy_type(result, tuple->args[0]);
    if (which == GROUP_BY_OFFSETS) result->shape[0] = offset_count(tuple);
    return true;
}

static pli_value *define_group_by(pli_value *tuple, int which) {
    pli_value *indices = tuple->args[0], *zero = pli_int(tuple->graph, 0),
              *one = pli_int(tuple->graph, 1);
    if (which == GROUP_BY_OFFSETS)
        return pli_cumsum(pli_index_add(broadcast_to(zero, ATTRS(offset_count(tuple))), 0,
                                        pli_add(indices, one), one),
                          0);
    pli_value *order = pli_argsort(indices, 0, false);
    return which == GROUP_BY_ORDER ? order : pli_argsort(order, 0, false);
}

const op_def op_group_by = {KERNEL_OP_DEF(group_by), .infer = infer_group_by,
                            .result_type = group_by_result_type, .define = define_group_by,
                            .scratch = offset_count};

static pli_value *group_by_of(pli_value *indices, pli_value *groups) {
    OPERATION(g, "group_by", indices, groups);
    if (!dtype_is_integer(indices->dtype)) return pli_graph_fail(g, "the indices must be integers");
    const sym *count = size_of(g, groups, "the number of groups");
    pli_value *list = reshape_to(pli_cast(indices, PLI_I64), ATTRS(count_of(indices)));
    return count && list ? node_of(OP_group_by, PLI_VALUES(list), ATTRS(count)) : NULL;
}

pli_status pli_group_by(pli_value *indices, pli_value *groups, pli_value **order,
                        pli_value **offsets, pli_value **inverse) {
    pli_value *tuple = group_by_of(indices, groups);
    if (order) *order = result_of(tuple, GROUP_BY_ORDER);
    if (offsets) *offsets = result_of(tuple, GROUP_BY_OFFSETS);
    if (inverse)
        *inverse =
            tuple ? reshape_to(result_of(tuple, GROUP_BY_INVERSE), indices->rank, indices->shape)
                  : NULL;
    const pli_graph *graph = pli_graph_of(indices ? indices : groups);
    if (graph) TRY(pli_graph_status(graph));
    return tuple ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "group_by: an operand is NULL");
}
