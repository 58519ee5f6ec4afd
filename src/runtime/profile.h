/* Telling the profile callback what each step did. */
#ifndef PLIANT_RUNTIME_PROFILE_H
#define PLIANT_RUNTIME_PROFILE_H

#include "runtime/frame.h"

bool profile_is_on(void);

/* The step began at `start`, by clock_seconds, and has just ended. */
void profile_step(const call_stack *stack, const frame *own, const routine *code, int index,
                  double start);

#endif
