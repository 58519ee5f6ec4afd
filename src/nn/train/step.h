/* The three forms of a step: the request, the graph while it is built, and the compiled program. */
#ifndef PLIANT_NN_TRAIN_STEP_H
#define PLIANT_NN_TRAIN_STEP_H

#include "nn/train/train_state.h"

struct pli_objective {
    uint64_t identity; /* from 1, and never used again */
    pli_loss_function *loss;
    void *context;
};

typedef struct {
    pli_step_program kind;
    const pli_train_state *state;
    const pli_objective *objective; /* NULL for PLI_PROGRAM_APPLY, whose batch is empty */
    pli_batch batch;
    bool exported; /* if so, its only inputs are fields, and hyperparameters are state */
} step_request;

/* Checks a call's arguments, and gathers them. */
pli_status step_request_fill(step_request *request, const pli_train_state *state,
                             const pli_objective *objective, const pli_batch *batch,
                             pli_step_program kind);

#define ENDS_STEP RESERVED "ends_step"

/* Returns a name such as "pliant/learning_rate/0" in the arena, or NULL if memory ran out. */
const char *hyperparameter_port(arena *memory, int group, pli_hyperparameter which);

/* Where a program's input comes from at each call. */
typedef struct {
    enum { FROM_FIELD, FROM_HYPERPARAMETER, FROM_BEGINS_STEP, FROM_ENDS_STEP } source;
    const char *field;
    int group;
    pli_hyperparameter which;
} step_input;

/* The f64 scalars that follow the statistics among a program's outputs. */
enum {
    RESULT_OUTCOME,
    RESULT_LOSS,
    RESULT_TARGETS,
    RESULT_BATCH_LOSS,
    RESULT_BATCH_TARGETS,
    RESULT_GRADIENT_NORM,
    RESULT_COUNT
};

typedef struct {
    arena memory;
    pli_program *program;
    VEC(step_input) inputs;
    VEC(const char *) statistics;
    int state_copies;
} compiled_step;

typedef struct {
    const pli_field *field;
    const char *type; /* NULL for a size */
    pli_value *value;
} declared_field;

typedef struct {
    pli_value *state, *next;
} model_update;

struct pli_step {
    const step_request *request;
    compiled_step *compiled;
    pli_graph *graph;
    arena memory;
    bool out_of_memory;
    VEC(declared_field) fields;
    VEC(model_update) updates;
    pli_value *targets;
};

/* Notes a failed allocation, and stops the graph. Returns `succeeded`. */
bool step_allocated(pli_step *step, bool succeeded);

/* Records the source of an input that has just been declared, and returns it. */
pli_value *step_feed(pli_step *step, pli_value *input, step_input source);

pli_value *step_counter(pli_step *step, counter_id which);

/* Calls the objective, and returns its loss. */
pli_value *step_build_loss(pli_step *step);

/* Builds the whole graph, and its results. */
pli_status step_build(pli_step *step);

/* `specialize` fixes the sizes of the fields to those of the request's batch. */
pli_status step_compile(compiled_step *compiled, const step_request *request, bool specialize,
                        const pli_compile_options *options);
void compiled_step_free(compiled_step *compiled);

const pli_field *batch_field(const pli_batch *batch, const char *name);

#endif
