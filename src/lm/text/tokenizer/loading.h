/* Ways to load a tokenizer besides those of pliant_lm.h. Each comes with its chat templates. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_LOADING_H
#define PLIANT_LM_TEXT_TOKENIZER_LOADING_H

#include "lm/common/model_files.h"

#define VOCAB_LINES_FILE "vocab.txt"

/* "tokenizer.json", unless there is none and there is a vocab.txt. */
const char *tokenizer_file_name(const model_files *files);

/* Loads that file, as changed by the settings files beside it. */
pli_tokenizer *tokenizer_load_configured(const model_files *files);

/* Loads tokenizer.json alone. A run with a note of version 1 was trained on these ids, so it
 * resumes with this tokenizer: see model_text_first_tokenizer. */
pli_tokenizer *tokenizer_load_unconfigured(const model_files *files);

/* Does either of the above for a file of any name. A vocab.txt is always configured. */
pli_tokenizer *tokenizer_load_file(const model_files *files, const char *name, bool configured);

/* Loads the text of a tokenizer.json, and frees it. Only chat templates are read from the files. */
pli_tokenizer *tokenizer_load_text(text_buffer *file, const model_files *templates);

#endif
