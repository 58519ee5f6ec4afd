/* The passes, in the order in which they run. Those on a task list report a lack of memory through
 * their arena's escape. */
#ifndef PLIANT_PASSES_PASSES_H
#define PLIANT_PASSES_PASSES_H

#include "passes/task_list.h"

/* A rewrite for graph_rebuild, which needs no context. */
pli_value *simplify_node(void *context, pli_value *node);

/* Fills an empty task list from its graph. */
void fuse(task_list *list);

/* Splits and merges loops, so that addresses need no division and inner loops are long. */
void reshape_loops(task_list *list);

/* Moves tasks so that temporaries die early, and states are read before they are replaced. */
void order_tasks(task_list *list);

/* Lets values be computed where they are wanted, in a state or an output, and drops their copies.
 */
void place_in_place(task_list *list);

/* Makes one thunk of matmuls that have the same left operand. */
void join_matmuls(task_list *list);

/* Numbers the temporaries, and gives each an offset in the scratch arena. */
void plan_memory(task_list *list, formula_builder *formulas, routine *code);

/* Sets first_write, last_write and last_use in each buffer's home. */
void find_live_ranges(task_list *list);

#endif
