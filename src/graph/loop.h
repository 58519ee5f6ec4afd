/* Control flow. There is one op, the loop; an if is a loop of at most one iteration.
 *
 * While a loop is being built it is a block, whose nodes are in the same graph as all others. When
 * the block ends they move to a graph of their own, the loop's body:
 *
 *   its first input      is the iteration's index, and also its first symbol (`step` in graph text)
 *   its other inputs     are sizes and tensors from outside
 *   its assigned states  are carried from one iteration to the next
 *   its other states     are stored weights
 *   its outputs          are stacked over the iterations, as in a scan
 *
 *   loop(count, an operand for each port but the index; bound, reversed, flags)
 *
 * The loop runs min(count, bound) iterations, or `bound` if it has no count. It stops early once
 * the state with the number `flags` is all true. Its results are the number of iterations, the
 * final value of each assigned state, and the stacks, with zeros for iterations that never ran. */
#ifndef PLIANT_GRAPH_LOOP_H
#define PLIANT_GRAPH_LOOP_H

#include "graph/graph.h"

/* ---- The op (loop.c) ---- */

enum { LOOP_BOUND, LOOP_REVERSED, LOOP_FLAGS, LOOP_ATTRS };
enum { LOOP_COUNT = 0, LOOP_ITERATIONS = 0, NO_FLAGS = -1 };

/* Operand 0 is the count and port 0 is the index. For i > 0, operand i feeds port i. */
static inline int body_port_count(const pli_graph *body) {
    return body->inputs.count + body->states.count;
}
static inline const graph_port *body_port(const pli_graph *body, int i) {
    return i < body->inputs.count ? body->inputs.items[i]
                                  : body->states.items[i - body->inputs.count];
}

/* These give the number of the result that holds a state's final value, or an output's stack. */
static inline int final_result(const pli_graph *body, int port) {
    return 1 + port - body->inputs.count;
}
static inline int stack_result(const pli_graph *body, int output) {
    return 1 + body->states.count + output;
}

/* The port that ends the loop early, or NO_FLAGS. */
static inline int flags_port(const pli_value *loop) {
    int state = (int)loop->attrs[LOOP_FLAGS]->constant;
    return state == NO_FLAGS ? NO_FLAGS : loop->body->inputs.count + state;
}

/* A new body, which `graph` owns. NULL after rejecting. */
pli_graph *body_new(pli_graph *graph);

/* Records the body's error, if it has one, as the graph's. */
bool body_is_sound(pli_graph *graph, pli_graph *body);

/* Makes the loop also stack the body's value x, and returns that stack. The loop's other results
 * keep their numbers. */
pli_value *loop_stack(pli_value *loop, pli_value *x);

/* ---- Variables (variable.c) ---- */

/* A variable's value in one block. */
typedef struct binding {
    pli_variable *variable;
    graph_block *block;
    struct binding *outer; /* NULL in the block where the variable was made */
    pli_value *entering;   /* its value at the start of an iteration */
    pli_value *value;
} binding;

struct pli_variable {
    pli_graph *graph;
    graph_block *scope;
    binding *innermost; /* NULL while it collects from a loop that has not ended */
    graph_port *state;  /* the state that it assigns, or NULL */
};

/* With no initial value, a later variable_start gives it one. Unlike pli_variable_new, these take a
 * value's type as it is. */
pli_variable *variable_make(pli_graph *graph, pli_value *initial);
bool variable_start(pli_variable *variable, pli_value *initial);

/* The variable's binding in the innermost open block, made if need be. NULL after rejecting. */
binding *variable_bind(pli_variable *variable);

/* ---- Blocks (block.c, extract.c) ---- */

typedef enum { BLOCK_LOOP, BLOCK_IF, BLOCK_ELSE } block_kind;

typedef struct {
    block_kind kind;
    const sym *bound;
    pli_value *count;
    bool reversed;
    pli_variable *flags;
    /* Whether views of outer values are copied into the body. That gives better code, but no
     * gradient reaches the original views. */
    bool absorbs_views;
} block_header;

typedef struct {
    pli_value *value;
    pli_variable *stack;
} collection;

struct graph_block {
    block_header header;
    graph_block *outer;
    int depth;
    const sym *index;
    graph_rules rules;
    VEC(binding *) bindings;
    VEC(collection) collections;
    bool must_run; /* it has a user's requirement or check, so it runs even if no result is used */
};

/* Opens a block, and returns its index. NULL after rejecting. */
const sym *block_begin(pli_graph *graph, block_header header);
pli_variable *block_collect(pli_value *x);

/* Closes the innermost block, and returns the number of iterations that run. */
pli_value *block_end(pli_graph *graph);

/* Builds the loop for a block that has just ended. The body's first states are the block's
 * bindings, in order. */
pli_value *extract_loop(pli_graph *graph, const graph_block *block);

/* A new value of x's type and with no operands, for the innermost block. Before the block ends it
 * must be bound or given a replacement. */
pli_value *placeholder_like(pli_graph *graph, const pli_value *x);

bool shape_uses(const pli_value *x, const sym *symbol);

/* ---- Gradients (loop_gradient.c) ---- */

/* Given a cotangent (or NULL) for each result, sets terms[i] to the gradient (or NULL) of each
 * operand i that is wanted. */
void loop_gradient(pli_value *loop, pli_value *const *cotangents, const bool *wanted,
                   pli_value **terms);

#endif
