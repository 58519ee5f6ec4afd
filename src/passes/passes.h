/* The passes, in the order in which they run. Those on a schedule report a lack of memory through
 * their arena's escape. */
#ifndef PLIANT_PASSES_PASSES_H
#define PLIANT_PASSES_PASSES_H

#include "passes/schedule.h"

/* A rewrite for graph_rebuild, which needs no context. */
pli_value *simplify_node(void *context, pli_value *node);

/* Fills an empty schedule from its graph. */
void fuse(schedule *s);

/* Splits and merges loops, so that addresses need no division and inner loops are long. */
void reshape_loops(schedule *s);

/* Moves tasks so that temporaries die early, and states are read before they are replaced. */
void order_tasks(schedule *s);

/* Lets values be computed where they are wanted, in a state or an output, and drops their copies.
 */
void place_in_place(schedule *s);

/* Makes one thunk of matmuls that have the same left operand. */
void join_matmuls(schedule *s);

/* Numbers the temporaries, and gives each an offset in the scratch arena. */
void plan_memory(schedule *s, formula_builder *formulas, routine *code);

/* Sets first_write, last_write and last_use in each buffer's home. */
void find_lifetimes(schedule *s);

#endif
