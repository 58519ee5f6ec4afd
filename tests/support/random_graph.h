/* Seeded random graphs over all the ops, for comparing backends. */
#ifndef PLIANT_TESTS_RANDOM_GRAPH_H
#define PLIANT_TESTS_RANDOM_GRAPH_H

#include "pliant.h"

enum {
    RANDOM_MAX_N = 70,
    RANDOM_MAX_M = 33,
    RANDOM_INPUTS = 6,
    RANDOM_STATES = 3,
    RANDOM_OUTPUTS = 5
};

typedef struct {
    pli_graph *graph;
    bool exact_outputs[RANDOM_OUTPUTS]; /* every backend must give the same values */
} random_graph;

random_graph random_graph_new(uint64_t seed, int operations);

/* Arguments for sizes n and m. Free each with pli_tensor_free. */
void random_graph_inputs(uint64_t seed, int64_t n, int64_t m, pli_tensor inputs[RANDOM_INPUTS]);

extern const char *const random_state_names[RANDOM_STATES];
pli_store *random_graph_store(uint64_t seed);

#endif
