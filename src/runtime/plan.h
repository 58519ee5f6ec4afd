/* A plan is all that the runtime knows of a compiled program: lists of thunks, each of which runs a
 * loop nest, a kernel, a copy or the like. A size is a slot in a table that each call fills from
 * its arguments, and a buffer is an index into a table of addresses.
 *
 * Generated code embeds its plan in serialised form, so each field here needs a line in image.c. */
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

/* The slots that give a weight's layout in a call: three strides in elements, its weight_format,
 * and whether its panels cross the opposite axis from the one requested. The last slot exists only
 * if the request has `either_axis`. */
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
    int axis;          /* the axis that panels should cross, or NO_AXIS */
    bool either_axis;  /* quantised panels may cross the other axis instead */
    bool plain_floats; /* floats must stay row-major, and gathers use row-major indices */
    bool only_int8; /* the only quantised format that it reads is int8, as in version 1 exports */
} panel_request;

#define NO_PANELS ((panel_request){.axis = NO_AXIS})

static inline int layout_slot_count(panel_request request) {
    return request.axis == NO_AXIS ? 0 : LAYOUT_SLOTS - !request.either_axis;
}

/* A port is an input, a state or an output of a routine. */
typedef struct {
    const char *name, *type;
    pli_dtype dtype;
    int rank;
    slot shape[PLI_MAX_RANK];
    uint32_t binding_axes; /* bit i: axis i gives the symbol in shape[i] its value */
    slot symbol;           /* the symbol that this scalar input binds, or NO_SLOT */

    panel_request panels;
    slot layout; /* the first of its LAYOUT_* slots */

    bool assigned;
} plan_port;

typedef struct {
    relation kind;
    slot left, right;
    slot count; /* the requirement is skipped when this is 0 */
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

/* How a nest is divided into work items for a GPU's threads: see emit/cuda_loops.c. */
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
    int reductions; /* how many reductions a work item's threads do together */
    bool any_reduction;
    bool down_columns; /* in those reductions, neighbouring items read neighbouring memory */
    slot reduced;      /* the length of the longest of those reductions */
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

/* Connects a port of a loop's body to a buffer of the enclosing routine. */
typedef struct {
    int buffer;        /* NO_BUFFER for a size */
    slot stride_bytes; /* how far the address advances in each iteration; 0 except for an output */
} port_link;

typedef struct {
    slot inner, outer;
} size_link;

/* The slots and buffers here belong to the enclosing routine. The body's slot 0 is the loop's
 * index. */
typedef struct {
    const routine *body;
    const port_link *ports;
    VEC(size_link) sizes;
    slot bound, flag_count;
    int count, flags; /* buffers with the trip count and the stop flags, or NO_BUFFER */
    /* The buffer that receives the number of iterations that ran. */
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
enum { MAX_JOINED_NESTS = 8 };

typedef struct {
    thunk_kind kind;
    int view_count;
    const plan_view *views;
    plan_nest nest; /* the loops, or a matmul's epilogue */
    union {
        /* How many of the thunks after it may run with it: matmuls that share its left operand, or
         * nests of its shape. */
        int joined;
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
        /* For an exchange: EXCHANGE_BEGIN, EXCHANGE_FINISH, or the index of the value that is
         * offered. */
        int event;
    };
} plan_thunk;

/* The code of the main program, or of a loop's body. Its buffers are numbered in this order:
 * inputs, states, outputs, temporaries. */
struct routine {
    VEC(plan_symbol) symbols; /* those that the compiler added have no name */
    formula_code formulas;
    VEC(plan_requirement) requirements;
    VEC(plan_port) inputs, states, outputs;
    VEC(slot) temporary_offsets;
    slot scratch_bytes, max_head_size;
    bool packs_patches; /* it has a convolution, which needs a larger workspace */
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

/* Adds `plan`, unless it is NULL, to the count of compiles, with the time since `start`. Returns
 * `plan`. */
pli_program *plan_count(pli_program *plan, double start);

/* Finds an instruction set of this build by name, even one that this CPU lacks. NULL if there is
 * none. */
const isa *plan_find_isa(const char *name);

/* Appends a signature such as "(x: f32[n]) -> (y: f32[n])". */
void plan_print_signature(text_buffer *out, const pli_program *plan);

/* frame.c: the size of one thread's kernel workspace. A call allocates one for each thread, and one
 * more that the threads share. */
int64_t frame_workspace_floats(int64_t max_head_size, bool packs_patches);

/* The error for a value that fails a check. */
pli_status plan_refuse_value(const char *what, int64_t value, int64_t position, int64_t min,
                             int64_t limit, bool writes_state);

#endif
