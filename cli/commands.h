/* The commands. Each prints its results, and leaves any failure's message in pli_last_error(). */
#ifndef PLIANT_CLI_COMMANDS_H
#define PLIANT_CLI_COMMANDS_H

#include "arguments.h"

pli_status command_generate(const arguments *given);
pli_status command_converse(const arguments *given, const pli_generate_options *options);
pli_status command_score(const arguments *given);
pli_status command_eval(const arguments *given);
pli_status command_embed(const arguments *given);
pli_status command_rerank(const arguments *given);
pli_status command_classify(const arguments *given);
pli_status command_serve(const arguments *given);
pli_status command_tokenize(const arguments *given);
pli_status command_train(const arguments *given);
pli_status command_convert(const arguments *given);
pli_status command_merge(const arguments *given);
pli_status command_demo(const arguments *given);
pli_status command_explain(const arguments *given);
pli_status command_export(const arguments *given);
pli_status command_run(const arguments *given);
pli_status command_cache(const arguments *given);
pli_status command_fields(const arguments *given);

#endif
