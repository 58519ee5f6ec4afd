/* Copying nodes from one graph into another: to rebuild it, to move a block into its body, and to
 * build a body again as a block. */
#ifndef PLIANT_GRAPH_COPY_H
#define PLIANT_GRAPH_COPY_H

#include "graph/loop.h"

typedef struct {
    pli_graph *target;
    arena *memory;       /* has an escape */
    const sym **symbols; /* by the source's indices */
    const sym **names;   /* likewise */
    pli_value **copies;  /* by the source's ids; the caller fills in those of the ports */
    const bool *needed;  /* likewise; NULL for all */

    /* Loops share their bodies with their copies, unless they are replayed: built again, without
     * what nothing reads. */
    bool replays_loops;
    node_rewrite rewrite; /* optional: gives what should stand for each copy */
} copier;

copier copier_new(const pli_graph *source, pli_graph *target, arena *memory);

/* Calls `work` with an arena that has an escape. A lack of memory becomes the graph's error. */
void with_scratch_arena(pli_graph *graph, void (*work)(void *context, arena *memory),
                        void *context);

const sym *copy_sym(const copier *c, const sym *x);

static inline pli_value *copy_of(const copier *c, const pli_value *node) {
    return node ? c->copies[resolved(node)->id] : NULL;
}

/* Declares a port with the type of `like`, which it is then the copy of. */
pli_value *copy_as_port(copier *c, op_id op, const char *name, const pli_value *like);

/* Before any node, so that they keep their wording. */
void copy_requirements(copier *c, const graph_rules *rules);

/* Those that have no copy yet, and the checks among them. */
void copy_nodes(copier *c, const graph_order *order, const graph_rules *rules);

/* ---- Bodies (replay.c) ---- */

/* A copier from a loop's body into the open block, where each port is the operand for it. */
copier body_copier(const pli_graph *body, pli_value *const *operands, const sym *index,
                   pli_graph *target, arena *memory);

/* Marks, by id, all that the marked nodes need in this iteration or from earlier ones. With
 * `for_gradients`, only along the paths that a gradient takes. */
void mark_sources(const pli_graph *body, const node_list *nodes, bool for_gradients, bool *marked);

/* Builds a loop again, on other operands. `results` has the old loop's results that are
 * read, and gets the new one's in their place. */
void replay_loop(copier *outer, const pli_value *loop, pli_value *const *operands,
                 pli_value **results);

#endif
