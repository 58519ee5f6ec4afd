/* The passes, in the order in which they run. Passes over a task list return no status: if memory
 * runs out, their arena jumps back to the driver. */
#ifndef PLIANT_PASSES_PASSES_H
#define PLIANT_PASSES_PASSES_H

#include "passes/task_list.h"

/* Simplifies one node. This is a rewrite for graph_rebuild, and ignores `context`. */
pli_value *simplify_node(void *context, pli_value *node);

/* The rewrite that replaces the patterns of recognize.h in a simplified graph. Its `apply` is NULL
 * if there is none. */
node_rewrite find_patterns(const pli_graph *graph, arena *memory);

/* Fills an empty task list from its graph. */
void fuse(task_list *list);

/* Splits and merges loops, so that addresses need no division and inner loops are long. */
void reshape_loops(task_list *list);

/* Reorders tasks so that live ranges are short, and states are read before they are overwritten. */
void order_tasks(task_list *list);

/* Removes copies, by computing a value directly in the state or output that it is copied to. */
void coalesce_copies(task_list *list);

/* Groups matmuls that have the same left operand, so that they run together. */
void join_matmuls(task_list *list);

/* Numbers the temporaries, and gives each an offset in the scratch arena. */
void plan_memory(task_list *list, formula_builder *formulas, routine *code);

/* Groups loop nests of one shape that may run a strip at a time. It needs the memory plan. */
void join_nests(task_list *list);

/* Sets first_write, last_write and last_use in each buffer that is not an alias. */
void find_live_ranges(task_list *list);

#endif
