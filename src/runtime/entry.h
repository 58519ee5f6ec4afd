/* The start of a call: bind the symbols, fill the table of sizes, and check what the compiler could
 * not prove. */
#ifndef PLIANT_RUNTIME_ENTRY_H
#define PLIANT_RUNTIME_ENTRY_H

#include "runtime/store.h"

/* Checks a tensor against what a port fixes without symbols: its dtype and rank. */
pli_status entry_check_kind(const plan_port *port, pli_dtype dtype, int rank, const int64_t *shape);

pli_status entry_bind(const pli_program *plan, const pli_tensor *inputs,
                      stored_tensor *const *states, int64_t *slots);

/* The two parts of entry_bind that a loop's body also needs, once its symbols are bound. */
pli_status entry_fill_slots(const routine *code, int64_t *slots);
pli_status entry_check_requirements(const routine *code, const int64_t *slots, bool writes_state);

#endif
