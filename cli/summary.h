/* What a command says of its own run, once its results are out. */
#ifndef PLIANT_CLI_SUMMARY_H
#define PLIANT_CLI_SUMMARY_H

#include "pliant_lm.h"

/* The last line of --json, for a command that ran no model. */
void summary_print_json(int64_t records, int64_t tokens, double seconds);

#endif
