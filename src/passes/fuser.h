/* Fusion and lowering, which are one sweep from the results back to the inputs.
 *
 * A nest that needs an element of a node makes a demand: an empty expression with a symbolic index.
 * When the sweep reaches the node, all its demands are known. fuse.c then decides: compute it
 * inside each demanding nest, or give it a buffer and turn the demands into loads. lower.c writes
 * the expressions and tasks for each op, which makes demands on its operands. Views never get that
 * far: they only change a demand's index. */
#ifndef PLIANT_PASSES_FUSER_H
#define PLIANT_PASSES_FUSER_H

#include "passes/passes.h"

/* A nest while it is being built. */
typedef struct {
    loop_nest *nest;
    task *owner;
    uint64_t open_loops[SYM_MAX_LOOPS]; /* by loop: the loops that enclose its body */
    int reductions;
    uint64_t from_data; /* the variables that are indices read from data */
} nest_draft;

/* A nest's need for one element of a node. `element` is the expression that will give it. */
typedef struct {
    nest_draft *draft;
    expr *element;
    const sym *index[PLI_MAX_RANK];
} demand;

static inline bool reads_data_index(const pli_value *node, const demand *wanted) {
    for (int axis = 0; axis < node->rank; axis++)
        if (wanted->index[axis]->loops & wanted->draft->from_data) return true;
    return false;
}

typedef struct {
    buffer_view *view;
    panel_request panels; /* has NO_AXIS unless the view is the whole matrix, used as a weight */
    int column_axis;      /* the matrix's axis that the view's columns then run along */
} view_request;

/* Which axis of a view holds a weight's output features. Panels are cut across that axis. Quantised
 * panels that cross the other axis are accepted too, unless the reader slices the outputs. */
typedef enum {
    NOT_A_WEIGHT,
    OUTPUTS_IN_ROWS,
    OUTPUTS_IN_COLUMNS,
    SLICED_OUTPUTS_IN_ROWS
} weight_role;

typedef struct {
    VEC(demand *) demands;
    VEC(view_request) requests;
    VEC(task *) early_tasks;
    buffer *memory; /* NULL unless the node is materialised */
    int cost;       /* of computing it from inputs and states alone, up to COSTLY */
    bool assigned;
    int readers;   /* ops, through any views */
    bool is_light; /* see fuse.c */
    int light_cost;
    const pli_value *source;
    buffer **results; /* for a tuple, the buffers of the results that are read; NULL if none is */
} node_state;

typedef struct {
    task_list *task_list;
    arena *memory;
    sym_pool *syms;
    node_state *nodes; /* by id */
    map demands;
} fuser;

/* ---- demand.c ---- */

buffer *buffer_new(fuser *f, buffer_kind kind, const pli_value *like);
buffer *buffer_of(fuser *f, const pli_value *node);

const sym *row_major_address(sym_pool *syms, int rank, const sym *const *shape,
                             const sym *const *index);

/* Tasks are added in reverse order, since the sweep runs backwards. */
task *task_new(fuser *f, thunk_kind kind, int view_count, buffer *target);

/* Adds a task with a loop for each axis of `shape`, `column_axis` innermost. Fills `index` with the
 * loop variables. */
nest_draft *nest_new(fuser *f, buffer *target, int rank, const sym *const *shape, int column_axis,
                     const sym **index);

/* Adds a variable to the nest: a reduction's counter or, given `value`, an index read from data. */
const sym *nest_add_variable(fuser *f, nest_draft *draft, const sym *extent, expr *value,
                             uint64_t around);

expr *demand_element(fuser *f, nest_draft *draft, const pli_value *node, const sym *const *index);

/* Asks for a node as strided memory, or as row-major memory. Either may cause a copy. */
void request_view(fuser *f, buffer_view *view, const pli_value *node, weight_role role);
const pli_value *request_row_major(fuser *f, buffer_view *view, const pli_value *node);

/* ---- panels.c ---- */

/* Lets a stored matrix be packed into panels, if all its readers can read that layout. */
void allow_panels(fuser *f, const pli_value *node);

/* The offset of one of the node's elements in its buffer. */
const sym *address_in(fuser *f, const pli_value *node, const sym *const *index);

/* ---- lower.c ---- */

/* Fills a demand with the node's own computation. */
void lower_inline(fuser *f, const pli_value *node, const demand *wanted);

/* Makes the demanding nest the matmul's epilogue. */
void lower_epilogue(fuser *f, const pli_value *matmul, nest_draft *draft, expr *element);

/* Adds the tasks that fill the node's buffer. */
void lower_to_buffer(fuser *f, const pli_value *node);

/* Adds the task that fills the buffers of those results that are read. */
void lower_tuple(fuser *f, const pli_value *tuple);

/* Adds the tasks that initialise `target` to x, for later tasks to update in place. */
void lower_initial_value(fuser *f, const pli_value *x, buffer *target);

/* ---- lower_loop.c ---- */

void lower_loop(fuser *f, const pli_value *loop);

/* ---- lower_exchange.c ---- */

void lower_exchange(fuser *f, const pli_value *exchange);

/* Runs once the tasks are in order. It puts the exchange's first task at the commit point, and
 * moves any earlier offers after it. */
void begin_exchange(fuser *f);

#endif
