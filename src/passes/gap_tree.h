/* The gaps between live ranges in a memory plan's bins, and a search in logarithmic time for one
 * that can hold another range. */
#ifndef PLIANT_PASSES_GAP_TREE_H
#define PLIANT_PASSES_GAP_TREE_H

#include "base/arena.h"

/* The tasks from `first` to `last` do not use the bin. */
typedef struct {
    int first, last, bin;
} gap;

/* Initialise with {0}. */
typedef struct {
    struct gap_node *root;
} gap_tree;

/* Adds a gap, which must outlive the tree. Call it again whenever the gap's `last` changes. */
void gap_tree_put(gap_tree *tree, arena *memory, gap *added);

/* A gap that covers `first` to `last`, or NULL. */
gap *gap_tree_find(const gap_tree *tree, int first, int last);

#endif
