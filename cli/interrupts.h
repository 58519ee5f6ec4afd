/* The ways in which a user, a scheduler or a vanished terminal asks a long command to stop. */
#ifndef PLIANT_CLI_INTERRUPTS_H
#define PLIANT_CLI_INTERRUPTS_H

#include <stdbool.h>

/* From now on SIGINT, SIGTERM and SIGHUP only set a flag. An ignored SIGHUP, as under nohup, stays
 * so. */
void interrupts_catch(void);

/* Whether such a signal has come. */
bool interrupts_have_come(void);

/* Whether one has, or the pipe or terminal of stdout or stderr has closed. */
bool interrupts_ask_to_stop(void);

#endif
