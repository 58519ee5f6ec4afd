/* What a train state holds. */
#ifndef PLIANT_NN_TRAIN_TRAIN_STATE_H
#define PLIANT_NN_TRAIN_TRAIN_STATE_H

#include "pliant_nn.h"

#include "base/arena.h"

#include <xxhash.h>

/* The prefix of Pliant's own names in stores, in a program's ports, and in checkpoints. */
#define RESERVED "pliant/"

enum { HYPERPARAMETER_COUNT = PLI_CLIP_NORM + 1, MAX_MOMENTS = 2 };

typedef struct {
    const char *name;
    const char *type; /* as pli_state takes it */
    pli_parameter_role role;
    int group;
    pli_dtype dtype;
    int64_t elements;
    const char *gradient, *moments[MAX_MOMENTS]; /* if trained: names in the private store */
    const char *moment_type;                     /* a vector, if the optimizer is sharded */
} parameter;

/* Scalars of the private store. The gradients and the last two are sums over the micro-batches of
 * the step in progress, and stay until the next step begins. */
typedef enum {
    COUNTER_SEED,
    COUNTER_STEPS,
    COUNTER_UPDATES,
    COUNTER_MICRO_BATCHES,
    COUNTER_LOSS_SUM,
    COUNTER_TARGETS,
    COUNTER_COUNT
} counter_id;

typedef struct {
    const char *name;
    pli_dtype dtype;
} counter_def;

extern const counter_def counter_defs[COUNTER_COUNT];

typedef union {
    int64_t integer;
    double real;
} counter_value;

typedef struct replica replica;

struct pli_train_state {
    pli_store *store, *private_store;
    bool owns_store;
    pli_optimizer optimizer;
    arena memory;
    VEC(parameter) parameters;
    int group_count;                        /* one more than the highest group in use */
    XXH128_hash_t structure;                /* a hash of all that a program depends on */
    counter_value *counters[COUNTER_COUNT]; /* views of the private store */
    double hyperparameters[PLI_MAX_GROUPS][HYPERPARAMETER_COUNT]; /* the clip norm is group 0's */

    /* These are all zero unless there are several ranks. */
    pli_communicator *communicator;
    replica *replica;
    bool sharded;
};

pli_status state_check(const pli_train_state *state);

/* NULL, with the thread's error set, if there is none of that name. */
const parameter *state_parameter(const pli_train_state *state, const char *name);

/* Concatenates two names in the arena. Returns NULL if memory ran out. */
const char *joined_name(arena *memory, const char *first, const char *second);

/* Returns a type such as "f32[2,3]" in the arena, or NULL if memory ran out. */
const char *type_name(arena *memory, const pli_tensor *tensor);

void hyperparameters_reset(pli_train_state *state);
bool hyperparameter_allows(pli_hyperparameter which, double value);
const char *hyperparameter_name(pli_hyperparameter which);

#endif
