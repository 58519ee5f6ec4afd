/* Why a program is slow or large: what the compiler made of a graph, the memory that a call needs,
 * and traces. See docs/reference/explain.md. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_EXPLAIN_H
#define PLIANT_EXPLAIN_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An explanation outlives its graph. Making one starts no C compiler, and counts as no compile. One
 * call at a time. */
typedef struct pli_explanation pli_explanation;

PLI_API pli_explanation *pli_explain(const pli_graph *graph);
PLI_API void pli_explanation_free(pli_explanation *explanation);

typedef enum {
    PLI_EXPLAIN_TEXT,   /* symbols, entry checks, ports, steps, forced copies and memory */
    PLI_EXPLAIN_JSON,   /* the same, as one object on one line */
    PLI_EXPLAIN_DOT,    /* the steps and what flows between them, for Graphviz */
    PLI_EXPLAIN_SOURCE, /* the generated C */
} pli_explanation_form;

/* Free the text with pli_text_free. */
PLI_API char *pli_explanation_print(const pli_explanation *explanation, pli_explanation_form form);

/* As pli_program_state, but false, with no error, past the last state. */
PLI_API bool pli_explanation_state(const pli_explanation *explanation, int index, const char **name,
                                   const char **type);

/* ---- Memory ---------------------------------------------------------------------------------- */

typedef struct {
    const char *name;
    int64_t value;
} pli_symbol_value;

typedef struct {
    size_t size;
    int count;
    const pli_symbol_value *symbols; /* one left out is as near to 0 as its range allows */
    int threads;                     /* default: as for a runner */
} pli_call_sizes;

/* In bytes, at the peak of one call. */
typedef struct {
    size_t size;
    int64_t total;
    int64_t inputs, states, outputs;
    int64_t scratch;   /* for temporaries: pli_runner_scratch_bytes, on a new runner */
    int64_t workspace; /* the threads' own, for matmul and attention */
} pli_memory_need;

PLI_API pli_status pli_explanation_memory(const pli_explanation *explanation,
                                          const pli_call_sizes *sizes, pli_memory_need *need);

/* The largest value of one symbol, with the others as given, at which a call passes its entry
 * checks and needs at most `budget` bytes in total. It is refused if there is none. */
PLI_API pli_status pli_explanation_largest(const pli_explanation *explanation,
                                           const pli_call_sizes *sizes, const char *symbol,
                                           int64_t budget, int64_t *largest);

/* ---- Traces: kernel launches, in a file that Perfetto opens ---------------------------------- */

typedef struct pli_trace pli_trace;

PLI_API pli_trace *pli_trace_new(const char *path);

/* A pli_profile_callback whose context is the trace. Several threads may call it at once. */
PLI_API void pli_trace_add(void *trace, const pli_kernel_profile *launch);

/* Frees the trace. Only now does its file appear, whole or not at all. */
PLI_API pli_status pli_trace_finish(pli_trace *trace);

#ifdef __cplusplus
}
#endif
#endif
