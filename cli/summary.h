/* What a command says of its own run, once its results are out. */
#ifndef PLIANT_CLI_SUMMARY_H
#define PLIANT_CLI_SUMMARY_H

#include "arguments.h"

/* The last line of --json, for a command that ran no model. */
void summary_print_json(int64_t records, int64_t tokens, double seconds);

/* The last line of --json, or else a line on standard error. */
pli_status summary_print_scoring(const pli_model *model, const pli_throughput *work, bool json);

pli_status summary_print_evaluation(const pli_model *model, const pli_throughput *work,
                                    const pli_evaluation *total, bool json);

pli_status summary_print_encoding(const pli_model *model, const pli_throughput *work, bool json);

/* What has been printed of generated results. */
typedef struct {
    const arguments *given;
    bool sampled;
    uint64_t seed; /* of the first result, if they were sampled */
} generation_output;

/* The same for generating, with the rates of prefill and decode. */
pli_status summary_print_generation(const pli_model *model, const pli_throughput *work,
                                    const generation_output *output);

/* The same for training. */
void summary_print_training(const pli_train_summary *run, bool evaluated, bool json);

#endif
