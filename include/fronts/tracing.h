/* What a tracer needs, which follows one example call while it builds a graph for all of them.
 * Only Pliant's own fronts use this header. It is not installed, and may change in any release. */
#ifndef PLIANT_FRONTS_TRACING_H
#define PLIANT_FRONTS_TRACING_H

#include "pliant.h"

/* What each call checks at entry: `left relation right`, unless `count` is 0. All are sizes. */
typedef struct {
    size_t size;
    const char *what;
    pli_value *left;
    const char *relation; /* "==", "!=", "<=" or "multiple_of" */
    pli_value *right, *count;
} pli_requirement;

/* Operations and pli_require append to this list. What it gives is valid as long as the graph. */
PLI_API int pli_requirement_count(const pli_graph *graph);
PLI_API pli_status pli_requirement_get(pli_graph *graph, int index, pli_requirement *requirement);

/* Makes an input the state of the same name, so that it can be assigned. Later inputs move up. */
PLI_API pli_value *pli_input_to_state(pli_value *input);

#endif
