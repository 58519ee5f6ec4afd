/* Telling the profile callback what each thunk did. */
#ifndef PLIANT_RUNTIME_PROFILE_H
#define PLIANT_RUNTIME_PROFILE_H

#include "runtime/frame.h"

bool profile_is_on(void);

/* `count` thunks ran as one from `start`, by clock_seconds, and have just ended. */
void profile_thunk(const call_stack *stack, const frame *own, const routine *code, int index,
                   int count, double start);

#endif
