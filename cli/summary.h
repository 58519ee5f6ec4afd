/* What a command says of its own run, once its results are out. */
#ifndef PLIANT_CLI_SUMMARY_H
#define PLIANT_CLI_SUMMARY_H

#include "pliant_lm.h"

/* The last line of --json, for a command that ran no model. */
void summary_print_json(int64_t records, int64_t tokens, double seconds);

/* The last line of --json, or else a line on standard error. `decoding` adds the rates of prefill
 * and decode. */
pli_status summary_print(const pli_model *model, const pli_throughput *work, bool decoding,
                         bool json);

/* The same for training. */
void summary_print_training(const pli_train_summary *run, bool evaluated, bool json);

#endif
