/* Telling the profile callback what each thunk did. */
#ifndef PLIANT_RUNTIME_PROFILE_H
#define PLIANT_RUNTIME_PROFILE_H

#include "runtime/frame.h"

bool profile_is_on(void);

/* Reports that `count` thunks from `index` have just run together. They began at `start`, a time
 * from clock_seconds. */
void profile_thunk(const call_stack *stack, const frame *own, const routine *code, int index,
                   int count, double start);

#endif
