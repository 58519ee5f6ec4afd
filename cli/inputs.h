/* What the arguments name: the records, and the model or its tokenizer. Each function gives NULL on
 * failure. */
#ifndef PLIANT_CLI_INPUTS_H
#define PLIANT_CLI_INPUTS_H

#include "arguments.h"

pli_data *inputs_open_files(const arguments *given, const file_list *files);
pli_data *inputs_open_data(const arguments *given);

/* Adds to a JSON object the line of a record from a file, and the file if there may be several. */
void inputs_print_place(const arguments *given, const char *file, int64_t line);

pli_tokenizer *inputs_load_tokenizer(const arguments *given);

/* The model's folder or GGUF file, for pli_text_free, and the options to load it with. */
char *inputs_find_model(const arguments *given);
pli_model_options inputs_model_options(const arguments *given);

/* The folder of --adapter, for pli_text_free. */
char *inputs_find_adapter(const arguments *given, bool skip_weights);

pli_model *inputs_load_model(const arguments *given);

#endif
