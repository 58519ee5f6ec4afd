/* Graphs and their nodes. Nodes are interned: building the same node twice gives the same
 * pointer. */
#ifndef PLIANT_GRAPH_GRAPH_H
#define PLIANT_GRAPH_GRAPH_H

#include "base/error.h"
#include "graph/op.h"
#include "sym/relation.h"

enum { MAX_NAMED_OPERANDS = 4, MAX_SCOPES = 64, GRAPH_TEXT_VERSION = 2 };

typedef struct graph_block graph_block; /* see loop.h */

struct pli_value {
    pli_graph *graph;
    int id; /* dense, in order of creation */
    op_id op;
    pli_dtype dtype;
    int rank;
    const sym *shape[PLI_MAX_RANK];

    int arg_count, attr_count;
    pli_value *const *args;
    const sym *const *attrs; /* axes, sizes and flags alike */
    double literal;
    pli_graph *body; /* of a loop */

    graph_block *block;     /* the block that it can be used in, or NULL for anywhere */
    pli_value *replacement; /* the node that replaces it when that block ends, or NULL */

    /* Weakly typed, as in JAX: made only of sizes and literals, so it takes any tensor's dtype. */
    bool weak;
    const char *name;
};

/* A port is an input, a state or an output of a graph. Each group has its own namespace. */
typedef enum { PORT_INPUT, PORT_STATE, PORT_OUTPUT, PORT_GROUPS } port_group;

typedef struct {
    const char *name;
    pli_value *value;
    const sym *symbol;      /* for an input that is a size */
    pli_value *next;        /* the new value of a state that is assigned */
    pli_variable *variable; /* the variable that assigns the state, or NULL */
    bool early_writes;
} graph_port;

/* A condition on sizes that could not be proved, and is checked when a call begins. */
typedef struct {
    relation kind;
    const sym *left, *right;
    const sym *count; /* the requirement is skipped when this is 0 */
    const char *what;
} graph_requirement;

/* A bounds check on data: each element of `value` must be in [min, limit). Checks run in order,
 * each before any node that was made after it, so an indexing op needs no edge to its check. */
typedef struct {
    pli_value *value;
    const sym *min, *limit;
    const char *what;
} graph_check;

typedef struct {
    VEC(graph_requirement) requirements;
    VEC(graph_check) checks;
    map known;
} graph_rules;

struct pli_graph {
    arena memory;
    sym_pool syms;
    map interned, ports[PORT_GROUPS];
    int node_count;
    VEC(graph_port *) inputs, states, outputs;
    graph_rules rules;
    graph_block *block; /* the innermost open block */
    VEC(pli_graph *) bodies;

    /* For messages: the scopes, and the public constructor that is running. */
    const char *scopes[MAX_SCOPES];
    int scope_count, operation_depth;
    const char *operation;
    const pli_value *operands[MAX_NAMED_OPERANDS];

    pli_status status;
    char error[ERROR_MESSAGE_BYTES];
};

static inline const op_def *def_of(const pli_value *node) { return op_table[node->op]; }
static inline sym_pool *syms_of(const pli_value *node) { return &node->graph->syms; }
static inline const sym *count_of(const pli_value *node) {
    return sym_product(syms_of(node), node->rank, node->shape);
}

static inline pli_value *resolved(const pli_value *node) {
    while (node && node->replacement) node = node->replacement;
    return (pli_value *)node;
}
static inline bool passes_gradients(const pli_value *node) {
    return dtype_is_real(node->dtype) && node->op != OP_stop_gradient;
}

/* ---- Constructors and their errors (graph.c) ---- */

/* Opens a public constructor: declares `g`, or returns NULL if an operand is NULL or the graph has
 * failed. Until the function returns, errors carry this name and show these operands. */
#define OPERATION(g, name, ...)                            \
    pli_graph *g __attribute__((cleanup(operation_end))) = \
        operation_begin(name, PLI_VALUES(__VA_ARGS__));    \
    if (!(g)) return NULL

pli_graph *operation_begin(const char *name, int count, pli_value *const *operands);
void operation_end(pli_graph *const *graph);

/* Whether the graph has an error, including one in its pool of syms. */
bool graph_failed(pli_graph *graph);

/* Like pli_graph_status, but a block that is still open is an error too. */
pli_status graph_check_whole(const pli_graph *graph);

/* NULL if x can be used here. Otherwise a reason, worded to follow x's name in a message. */
const char *why_unusable(const pli_graph *graph, const pli_value *x);

/* These record the graph's first error. They return false. */
bool graph_reject(pli_graph *graph, const char *format, ...) PLI_PRINTF(2, 3);
bool graph_out_of_memory(pli_graph *graph);

/* These return text for messages. It lives as long as the graph, and is never NULL. */
const char *graph_show(pli_graph *graph, const sym *x);
const char *graph_context(pli_graph *graph); /* "block3/mlp: matmul(h)" */
void print_type_with(text_buffer *out, const pli_value *x, sym_printer *print_size);
static inline void print_type(text_buffer *out, const pli_value *x) {
    print_type_with(out, x, sym_print);
}
void print_real(text_buffer *out, double value);

/* ---- Nodes (node.c) ---- */

/* Infers the type of `draft`, and returns the interned node that equals it. NULL on failure. */
pli_value *node_make(pli_value draft);

#define ATTRS(...) PLI_LIST_OF(const sym *, __VA_ARGS__)
pli_value *node_of(op_id op, int arg_count, pli_value *const *args, int attr_count,
                   const sym *const *attrs);

pli_value *node_with_args(const pli_value *node, pli_value *const *args);
void node_copy_type(pli_value *node, const pli_value *source);

/* For shape inference: checks that x is absent, or has this dtype and rank. */
bool expect_operand(pli_graph *graph, const pli_value *x, const char *name, pli_dtype dtype,
                    int rank);

typedef VEC(pli_value *) node_list;

/* Resolves a negative axis. False, after rejecting, if it is not one of `rank`. */
bool resolve_axis(pli_graph *graph, int rank, int *axis);

/* The axis that attribute `index` holds, or -1 after rejecting. */
int axis_attr(pli_value *node, int index, int rank);

/* ---- Walks (walk.c) ---- */

/* A topological order of the nodes that the checks, outputs and assignments need. It depends only
 * on the graph's structure. Check i can run once the first check_ends[i] nodes are done. */
typedef struct {
    node_list nodes;
    int *check_ends;
} graph_order;

bool graph_walk(const pli_graph *graph, arena *memory, graph_order *order);

/* Orders a part of a graph. The walk skips the operands of any node for which `enters` is false. */
typedef struct {
    node_list ports, results;
    const graph_rules *rules;
    bool (*enters)(const void *context, const pli_value *node); /* NULL: every node */
    const void *context;
} graph_part;

bool graph_walk_part(const pli_graph *graph, arena *memory, const graph_part *part,
                     graph_order *order);

/* Orders the nodes that `roots` need, leaving out those made before `first_id`. */
bool graph_walk_from(arena *memory, int count, pli_value *const *roots, int first_id,
                     node_list *nodes);

/* ---- Sizes (leaves.c) and requirements (require.c) ---- */

pli_value *size_value(pli_graph *graph, const sym *size);

/* Whether x is a literal or a constant size, and if so its value. */
bool literal_of(const pli_value *x, double *value);

/* The sym behind a size. NULL, after rejecting, if `value` is anything else. */
const sym *size_of(pli_graph *graph, const pli_value *value, const char *role);
bool sizes_of(pli_graph *graph, int count, pli_value *const *values, const sym **sizes);
bool require_sizes(pli_graph *graph, int count, const sym *const *sizes); /* none is negative */

/* Requires a relation between sizes. It does nothing if that is proved, returns false if it is
 * disproved, and otherwise adds an entry check. The check is skipped in calls where `count`, if
 * given, is 0. On false, the caller reports the error. */
bool graph_require(pli_graph *graph, const sym *left, relation kind, const sym *right,
                   const sym *count);
bool graph_add_requirement(pli_graph *graph, graph_requirement rule);

/* Requires two sizes to be equal, rejecting with "`what` differ". Returns the simpler, or NULL. */
const sym *graph_unify(pli_graph *graph, const sym *a, const sym *b, const char *what);

/* Makes sure that each element of x is in [min, limit): by proof, at entry, or from the data. */
bool graph_bound(pli_value *x, const sym *min, const sym *limit, const char *noun);
bool graph_add_check(pli_graph *graph, graph_check check);

/* ---- Indices (affine.c) ---- */

/* Returns the node under any views, and rewrites `index` into an index of that node. */
const pli_value *through_views(const pli_value *node, const sym **index);

/* The node's element at `index` as a sym, or NULL unless it is computed only from iota and
 * sizes. */
const sym *affine_value(const pli_value *node, const sym *const *index);

/* Whether `position` is a one-to-one function of a loop's counter, and depends on no other loop. */
bool follows_one_to_one(sym_pool *syms, const sym *position, const sym *counter);

/* Whether no two updates of a scatter can hit the same element (index.c). */
bool never_collides(const pli_value *scatter);

/* ---- Blocks (block.c) ---- */

bool block_is_open(const pli_graph *graph, const graph_block *block); /* true for NULL */
graph_rules *open_rules(pli_graph *graph); /* the innermost block's, or else the graph's */
void keep_open_blocks(pli_graph *graph);   /* makes them run even if nothing uses their results */

/* ---- Shared by constructors ---- */

graph_port *find_port(pli_graph *graph, port_group group, const char *name); /* or NULL */

pli_value *port_make(pli_graph *graph, op_id op, const char *name, pli_dtype dtype, int rank,
                     const sym *const *shape);
pli_value *size_input_make(pli_graph *graph, const sym *symbol);
pli_value *iota_of(pli_graph *graph, const sym *length);
pli_value *iota_along(pli_graph *graph, int rank, int axis, const sym *length); /* [1, length, 1] */
pli_value *reshape_to(pli_value *x, int rank, const sym *const *shape);
pli_value *broadcast_to(pli_value *x, int rank, const sym *const *shape);

/* The shape that all the values broadcast to. False after rejecting. */
bool broadcast_shape(int count, pli_value *const *values, int *rank, const sym **shape);
bool broadcast_shapes(pli_graph *graph, int *rank, const sym **shape, int other_rank,
                      const sym *const *other);

/* For shape inference: checks that each operand from `first` on is a scalar or has `shape`. Sizes
 * in `shape` may be replaced by simpler equal ones. */
bool unify_operands(pli_value *node, int first, int *rank, const sym **shape);

/* For reductions, running ones included: the constructor, and the part of shape inference that
 * gives the node its operand's type and returns its axis, or -1 after rejecting. */
pli_value *reduce_along(op_id op, pli_value *x, int axis);
int reduced_axis(pli_value *node);

pli_dtype promote_values(int count, pli_value *const *values);
pli_value *widened(pli_value *x);   /* 16-bit floats as f32 */
bool kernels_read(pli_dtype dtype); /* whether matmul and attention read it without a cast */

bool check_dropout_rate(const pli_value *rate); /* checks it only if it is a literal */
pli_value *dropout_by(pli_value *x, pli_value *rate, pli_value *bits);
pli_value *zeros_like(pli_value *x);
pli_value *barrier_of(pli_value *x, pli_value *after); /* always a new node */
pli_value *result_of(pli_value *tuple, int which);
int result_count_of(const pli_value *node);

/* The definition of a tuple's result, in other ops. Any other node is returned as it is. */
pli_value *expand_definition(pli_value *node);

/* The default gradient of a tuple's result. */
pli_value *gradient_of_definition(gradient_request *request);

/* Reads "f32[n,4]" into the dtype, rank and shape of `type`. */
pli_status parse_type(sym_pool *syms, const char **cursor, bool declare, pli_value *type);

/* ---- Rebuilding (rebuild.c) ---- */

/* Copies a graph, without its dead nodes. `rewrite`, if given, sees each copied node and returns
 * its replacement. On failure, returns NULL and sets the thread's error. */
typedef struct {
    pli_value *(*apply)(void *context, pli_value *node);
    void *context;
    bool (*selects)(void *context, const pli_value *original); /* NULL selects every node */
} node_rewrite;

pli_graph *graph_rebuild(const pli_graph *graph, node_rewrite rewrite);

#endif
