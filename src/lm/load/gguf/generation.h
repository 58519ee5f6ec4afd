/* A GGUF model's settings for generating, as generation_config.json would give them. */
#ifndef PLIANT_LM_LOAD_GGUF_GENERATION_H
#define PLIANT_LM_LOAD_GGUF_GENERATION_H

#include "lm/load/gguf/vocabulary.h"

/* Appends that file's text, and puts the ids of BOS and EOS in the model's `config`. */
pli_status gguf_generation_write(const gguf_vocabulary *vocabulary, json_t *config,
                                 text_buffer *out);

#endif
