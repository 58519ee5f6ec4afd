/* An interval tree: a treap ordered by where gaps start, whose nodes know where the last gap below
 * them ends. */
#include "passes/gap_tree.h"

#include "base/scalar.h"

#include <xxhash.h>

typedef struct gap_node {
    gap *own;
    struct gap_node *children[2];
    uint32_t priority;
    int last; /* the greatest in this subtree */
} gap_node;

static gap_node *summarize(gap_node *node) {
    node->last = node->own->last;
    for (int side = 0; side < 2; side++)
        if (node->children[side]) node->last = (int)int_max(node->last, node->children[side]->last);
    return node;
}

/* Returns the subtree's new root. */
static gap_node *put(gap_node *node, arena *memory, gap *added) {
    if (!node) {
        node = ARENA_NEW(memory, gap_node, 1);
        *node = (gap_node){added, .priority = (uint32_t)XXH3_64bits(added, sizeof *added)};
    }
    const gap *own = node->own;
    if (own == added) return summarize(node);
    const int side = added->first == own->first ? added->bin < own->bin : added->first > own->first;
    gap_node *child = node->children[side] = put(node->children[side], memory, added);
    if (child->priority <= node->priority) return summarize(node);
    node->children[side] = child->children[!side];
    child->children[!side] = summarize(node);
    return summarize(child);
}

void gap_tree_put(gap_tree *tree, arena *memory, gap *added) {
    tree->root = put(tree->root, memory, added);
}

static gap *find(const gap_node *node, int first, int last) {
    for (; node && node->last >= last; node = node->children[0]) {
        if (node->own->first > first) continue;
        gap *later = find(node->children[1], first, last);
        if (later) return later;
        if (node->own->last >= last) return node->own;
    }
    return NULL;
}

gap *gap_tree_find(const gap_tree *tree, int first, int last) {
    return find(tree->root, first, last);
}
