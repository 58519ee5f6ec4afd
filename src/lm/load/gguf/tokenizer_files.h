/* A GGUF file's tokenizer and chat template, as the files of a model folder. */
#ifndef PLIANT_LM_LOAD_GGUF_TOKENIZER_FILES_H
#define PLIANT_LM_LOAD_GGUF_TOKENIZER_FILES_H

#include "lm/load/gguf/vocabulary.h"

/* Starts as {0}. */
typedef struct {
    text_buffer tokenizer, settings; /* tokenizer.json and tokenizer_config.json */
} gguf_tokenizer_files;

/* Fails if there is no tokenizer, or one that Pliant cannot run. Free the files even after a
 * failure. */
pli_status gguf_tokenizer_files_write(gguf_tokenizer_files *files,
                                      const gguf_vocabulary *vocabulary);

/* The same from the file at `path`, whatever its architecture and its tensors' types. */
pli_status gguf_tokenizer_files_read(gguf_tokenizer_files *files, const char *path);

void gguf_tokenizer_files_free(gguf_tokenizer_files *files);

#endif
