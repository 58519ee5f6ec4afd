/* A compiled program: all that the runtime knows of it. Sizes are slots in a table that each call
 * fills from its arguments; buffers are entries in a table of addresses.
 *
 * Generated code carries its plan as bytes, so each field here needs its line in image.c. */
#ifndef PLIANT_RUNTIME_PLAN_H
#define PLIANT_RUNTIME_PLAN_H

#include "kernels/isa.h"
#include "kernels/kernel_ops.h"
#include "pliant_deploy.h"
#include "runtime/kernel_call.h"
#include "sym/formula.h"
#include "sym/relation.h"

enum { NO_SLOT = -1, NO_BUFFER = -1, NO_AXIS = -1, NO_KERNEL = 0 };

typedef struct {
    const char *name;
    int64_t min, max, divisor;
} plan_symbol;

/* How a matrix lies: three strides in elements, its weight_format, and whether its panels cross the
 * other axis than the program asked for. Only a program that allows that has the last slot. */
enum {
    LAYOUT_BETWEEN_PANELS,
    LAYOUT_WITHIN_PANEL,
    LAYOUT_ALONG_PANEL,
    LAYOUT_FORMAT,
    LAYOUT_SWAPPED,
    LAYOUT_SLOTS
};

/* The layouts, besides row-major, in which a program can read a matrix. A linear layer's weight
 * [N, K] has `axis` 0, and lies as [N / 32, K, 32]. The forward product reads it as [K, N], with
 * panels across the columns; the backward one reads it as [N, K], with panels across the rows. */
typedef struct {
    int axis;          /* that panels should cross, or NO_AXIS */
    bool either_axis;  /* quantised panels may cross the other too */
    bool plain_floats; /* floats must stay row-major, and gathers index it as if it were */
    bool only_int8;    /* of all quantised formats, as in exports of version 1 */
} panel_request;

#define NO_PANELS ((panel_request){.axis = NO_AXIS})

static inline int layout_slot_count(panel_request request) {
    return request.axis == NO_AXIS ? 0 : LAYOUT_SLOTS - !request.either_axis;
}

/* An input, a state or an output. */
typedef struct {
    const char *name, *type;
    pli_dtype dtype;
    int rank;
    slot shape[PLI_MAX_RANK];
    uint32_t binding_axes; /* bit i: axis i gives the symbol in shape[i] its value */
    slot symbol;           /* the one that this scalar gives its value, or NO_SLOT */

    panel_request panels;
    slot layout; /* the first of those that say how it lies in this call */

    bool assigned;
} plan_port;

typedef struct {
    relation kind;
    slot left, right;
    slot count; /* the requirement is void when this is 0 */
    const char *what, *left_text, *right_text;
    VEC(slot) symbols;
} plan_requirement;

typedef struct {
    int buffer;
    pli_dtype dtype;
    int rank;
    slot offset, shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
    slot panel_stride, panels_cross_rows, format; /* as in `strided`; each may be NO_SLOT */
} plan_view;

/* What a GPU's threads share out: see emit/cuda_loops.c. */
typedef enum {
    BY_ELEMENTS,
    BY_VECTORS,
    BY_ROWS,
    BY_RUNNING_SUMS,
    BY_DESTINATIONS,
    BY_DESTINATION_ROWS
} nest_division;

typedef struct {
    nest_division division;
    int reductions; /* that an item's threads do together */
    bool any_reduction;
    bool down_columns; /* in those, memory runs from one item to the next */
    slot reduced;      /* the longest of them */
} nest_grid;

typedef struct {
    kernel_function *function;
    const void *context;
    int kernel; /* which generated function, from 1; or NO_KERNEL */
    const int32_t *buffers, *sizes;
    int buffer_count, size_count;
    slot rows, columns;
    slot work;         /* roughly, in scalar operations */
    slot row_group;    /* this many consecutive rows must run in order on one thread */
    int element_bytes; /* read and written for each row and column */
    bool splits_columns;
    nest_grid grid; /* on a GPU only */
} plan_nest;

typedef struct routine routine;
typedef struct device device;

/* Where a port of a loop's body lies in the routine around it. */
typedef struct {
    int buffer;        /* NO_BUFFER for a size */
    slot stride_bytes; /* how far it moves with the index: 0, except for an output */
} port_link;

typedef struct {
    slot inner, outer;
} size_link;

/* Slots and buffers are those of the routine around the loop. The body's slot 0 is the index. */
typedef struct {
    const routine *body;
    const port_link *ports;
    VEC(size_link) sizes;
    slot bound, flag_count;
    int count, flags; /* either may be NO_BUFFER */
    int iterations;
    bool reversed;
} plan_loop;

typedef enum {
    THUNK_NEST,
    THUNK_MATMUL,
    THUNK_KERNEL,
    THUNK_COPY,
    THUNK_CHECK,
    THUNK_LOOP,
    THUNK_CALL,
    THUNK_EXCHANGE
} thunk_kind;

enum { EXCHANGE_BEGIN = -2, EXCHANGE_FINISH = -1 };

typedef struct {
    thunk_kind kind;
    int view_count;
    const plan_view *views;
    plan_nest nest; /* the loops, or a matmul's epilogue */
    union {
        int joined; /* of a matmul: how many after it share its left operand, and may run with it */
        struct {
            kernel_id id;
            slot attrs[KERNEL_MAX_ATTRS];
            int results[KERNEL_MAX_RESULTS], scratch; /* buffers, or NO_BUFFER */
        } kernel;
        struct {
            int from, to;
            slot bytes;
        } copy;
        struct { /* each element of the view is in [min, limit) */
            slot min, limit;
            const char *what;
        } check;
        struct {
            pli_status (*function)(const void *context, void *const *addresses,
                                   const int64_t *slots);
            const void *context;
        } call;
        const plan_loop *loop;
        int event; /* of an exchange: its beginning, its finish, or the index of the view's value */
    };
} plan_thunk;

/* A program's own thunks, or a loop's. Buffers are numbered: inputs, states, outputs, then
 * temporaries. */
struct routine {
    VEC(plan_symbol) symbols; /* the compiler's own have no name */
    formula_code formulas;
    VEC(plan_requirement) requirements;
    VEC(plan_port) inputs, states, outputs;
    VEC(slot) temporary_offsets;
    slot scratch_bytes, widest_head;
    VEC(plan_thunk) thunks;
};

/* No thunk overwrites a state before the last thunk that can fail, unless the state allows early
 * writes, so a refused call has changed nothing. */
struct pli_program {
    arena memory;
    uint64_t identity; /* never reused */
    const device *device;
    const isa *isa;
    const char *name;  /* of the pli_exported in its generated code */
    const char *label; /* or NULL */
    routine main;

    int thunk_count, kernel_count, state_copies;
    bool writes_state;

    /* What the thunks' functions need kept alive: a loaded library, or the compiler's memory. */
    void *code;
    void (*release_code)(void *code);
};

static inline int first_temporary(const routine *code) {
    return code->inputs.count + code->states.count + code->outputs.count;
}

pli_program *plan_new(void);

/* Counts a program that was built or loaded since `start`, unless it is NULL. Returns it. */
pli_program *plan_count(pli_program *plan, double start);

/* Of those that this build holds, whatever the CPU; NULL if none has the name. */
const isa *plan_find_isa(const char *name);

/* "(x: f32[n]) -> (y: f32[n])" */
void plan_print_signature(text_buffer *out, const pli_program *plan);

/* frame.c: the kernels' workspace of each thread, and once more for what they share. */
int64_t frame_workspace_floats(int64_t widest_head);

/* The error for a value that fails a check. */
pli_status plan_refuse_value(const char *what, int64_t value, int64_t position, int64_t min,
                             int64_t limit, bool writes_state);

#endif
