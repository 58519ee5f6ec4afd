/* Copying nodes from one graph into another. It is used to rebuild a graph, to move a block into a
 * loop's body, and to replay a body, which means building it again as a block. */
#ifndef PLIANT_GRAPH_COPY_H
#define PLIANT_GRAPH_COPY_H

#include "graph/loop.h"

typedef struct {
    pli_graph *target;
    arena *memory;       /* its allocations never return NULL */
    const sym **symbols; /* by index in the source */
    const sym **names;   /* likewise */
    pli_value **copies;  /* by node id in the source; the caller fills in the ports' copies */
    const bool *needed;  /* likewise; NULL for all */

    /* If set, each loop is replayed, which drops whatever nothing reads. Otherwise a loop's copy
     * shares its body. */
    bool replays_loops;
    node_rewrite rewrite; /* optional: returns a replacement for each copied node */
} copier;

copier copier_new(const pli_graph *source, pli_graph *target, arena *memory);

/* Calls `work` with a temporary arena whose allocations never return NULL. If memory runs out,
 * `work` is abandoned and the graph gets the error. */
void with_scratch_arena(pli_graph *graph, void (*work)(void *context, arena *memory),
                        void *context);

const sym *copy_sym(const copier *c, const sym *x);

static inline pli_value *copy_of(const copier *c, const pli_value *node) {
    return node ? c->copies[resolved(node)->id] : NULL;
}

/* Declares a port with the type of `like`, and records it as the copy of `like`. */
pli_value *copy_as_port(copier *c, op_id op, const char *name, const pli_value *like);

/* Call this before copying any node, so that the requirements keep their original messages. */
void copy_requirements(copier *c, const graph_rules *rules);

/* Copies the nodes that have no copy yet, and adds each check at its place in the order. */
void copy_nodes(copier *c, const graph_order *order, const graph_rules *rules);

/* ---- Bodies (replay.c) ---- */

/* A copier from a loop's body into the open block, which maps each port to its operand. */
copier body_copier(const pli_graph *body, pli_value *const *operands, const sym *index,
                   pli_graph *target, arena *memory);

/* Also marks, by id, every node that a marked node depends on, in the same iteration or an earlier
 * one. With `for_gradients`, it follows only differentiable paths. */
void mark_sources(const pli_graph *body, const node_list *nodes, bool for_gradients, bool *marked);

/* Builds a loop again on other operands. On entry `results` holds those results of the old loop
 * that are read; each is replaced by the new loop's. */
void replay_loop(copier *outer, const pli_value *loop, pli_value *const *operands,
                 pli_value **results);

#endif
