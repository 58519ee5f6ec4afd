/* The intermediate representation between the graph and the plan: an ordered list of tasks that
 * read and write buffers. Most tasks are loop nests, which say what each element is and leave
 * vectors and threads to the device. */
#ifndef PLIANT_PASSES_TASK_LIST_H
#define PLIANT_PASSES_TASK_LIST_H

#include "graph/graph.h"
#include "kernels/quantized.h"
#include "runtime/plan.h"

enum { NEST_MAX_EXPRS = 2048 };

typedef enum { BUFFER_TEMPORARY, BUFFER_INPUT, BUFFER_STATE, BUFFER_OUTPUT } buffer_kind;

/* A buffer holds row-major elements, unless it is a state that may be packed into panels. */
typedef struct buffer {
    buffer_kind kind;
    pli_dtype dtype;
    const sym *count;
    int number;        /* in the plan's table of addresses */
    bool early_writes; /* a state that may be written before the commit point */

    panel_request panels;
    const sym *layout[LAYOUT_SLOTS], *width;

    struct buffer *alias_of; /* the buffer whose memory this one uses, or NULL */
    /* The live range, as positions of tasks. It covers the uses of any alias of this buffer too. */
    int first_write, last_write, last_use;
} buffer;

/* The buffer's weight_format in each call; NULL if it can never be quantised. */
static inline const sym *format_of(const buffer *b) {
    return b->panels.axis != NO_AXIS && b->dtype == PLI_F32 ? b->layout[LAYOUT_FORMAT] : NULL;
}

/* The stride that quantized_in_rows or quantized_in_panels takes when a gather reads this
 * buffer. */
static inline const sym *quantized_stride(const buffer *b) {
    return b->panels.plain_floats ? b->width : b->layout[LAYOUT_BETWEEN_PANELS];
}

/* The buffer that owns b's memory. */
static inline buffer *resolve_alias(buffer *b) {
    while (b->alias_of) b = b->alias_of;
    return b;
}

typedef enum {
    EXPR_INDEX, /* `index` as a value */
    EXPR_LITERAL,
    EXPR_LOAD,    /* source[index] */
    EXPR_MAP,     /* `op` of args; a cast too */
    EXPR_REDUCE,  /* `op` of args[0] over `loop` */
    EXPR_PRODUCT, /* in an epilogue, the matmul's result at this row and column */
} expr_kind;

typedef struct expr {
    expr_kind kind;
    int id; /* within its nest */
    pli_dtype dtype;
    op_id op;
    struct expr *args[3];
    const sym *index;
    double literal;
    buffer *source;
    int loop;
    uint64_t loops; /* the loops that it depends on, directly or through indices read from data */
} expr;

/* A variable in a nest's indices: a loop counter or, with `value`, an index read from data. */
typedef struct {
    const sym *extent;
    expr *value;
} nest_loop;

typedef enum { STORE_SET, STORE_COMBINE, STORE_RUNNING /* along the column loop */ } store_mode;

/* for (outer loops) for (column) target[address] = value */
typedef struct {
    nest_loop loops[SYM_MAX_LOOPS];
    int loop_count;
    VEC(int) outer;
    int column;
    uint64_t ordered; /* loops whose iterations must not run at once */
    bool is_epilogue; /* it runs on each block of a matmul's result */

    VEC(expr *) exprs;
    store_mode mode;
    op_id op; /* unless the mode is STORE_SET: the scatter, or the running reduction */
    buffer *target;
    const sym *address;
    expr *value;
} loop_nest;

/* A strided view of a buffer, as an operand of a hand-written kernel. */
typedef struct {
    buffer *source; /* NULL if absent */
    pli_dtype dtype;
    int rank;
    const sym *offset, *shape[PLI_MAX_RANK], *strides[PLI_MAX_RANK];
    const sym *panel_stride, *panels_cross_rows, *format; /* as in plan_view; each may be NULL */
} buffer_view;

typedef struct {
    thunk_kind kind;
    loop_nest *nest;
    int view_count;
    buffer_view *views; /* a copy's source is the first */
    /* The buffers that it writes, some of which may be NULL: a loop's results, a kernel's results
     * followed by its scratch, or else one buffer. */
    int target_count;
    buffer **targets;
    const pli_value *node;
    const graph_check *check;
    struct task_list *body; /* of a loop */
    int event;              /* for an exchange; see plan_thunk */
    int joined;             /* for a matmul or a nest; see plan_thunk */
} task;

typedef struct task_list {
    pli_graph *graph;
    arena *memory;         /* its allocations never return NULL */
    VEC(buffer *) buffers; /* starts with the inputs, states and outputs */
    VEC(task *) tasks;
    /* A loop's body updates private copies of its states, which a refusal need not preserve. */
    bool is_body;
    int state_copies;
    const int64_t *typical; /* a value for each symbol, to compare sizes by */
} task_list;

static inline uint64_t loop_bit(int loop) { return (uint64_t)1 << loop; }

uint64_t nest_outer_loops(const loop_nest *nest);

/* Lists what must be computed before an expression or an index: its operands, and the indices that
 * it reads from data. Returns their number. */
int expr_inputs(const loop_nest *nest, const expr *e, expr *inputs[SYM_MAX_LOOPS]);
int index_inputs(const loop_nest *nest, const sym *index, expr *inputs[SYM_MAX_LOOPS]);

/* Sets `loops` in each expression. */
void nest_find_dependencies(loop_nest *nest);

/* Whether the nest has a per-row reduction, which splitting the columns would repeat. */
bool nest_reduces_rows(const loop_nest *nest);

/* The bytes moved for each element: the store, and the loads that vary with every loop. */
int nest_element_bytes(const loop_nest *nest);

/* task_read(t, i), for i below task_read_count(t), gives the buffers that a task reads. Some may be
 * NULL or repeated. */
static inline int task_read_count(const task *t) {
    return t->view_count + (t->nest ? t->nest->exprs.count : 0);
}
static inline buffer *task_read(const task *t, int i) {
    return i < t->view_count ? t->views[i].source : t->nest->exprs.items[i - t->view_count]->source;
}

/* The buffer's size at typical values of the symbols, for heuristics that cannot affect results. */
double typical_bytes(task_list *list, const buffer *b);

bool task_can_refuse(const task *t);

/* The commit point is the position of the last task that can refuse the call, or -1. No state may
 * be overwritten before it. */
int find_commit_point(const task_list *list);

void task_list_print(text_buffer *out, const task_list *list);

#endif
