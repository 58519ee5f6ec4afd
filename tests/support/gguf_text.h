/* GGUF files made from a description with one line for each key or tensor:
 *
 *   llama.block_count u32 2
 *   tokenizer.ggml.tokens str[] a|b|a b
 *   token_embd.weight tensor 8 64 10        the type's number, then the sizes in GGUF's order
 *   output.weight                           a name alone removes the key or tensor
 *
 * A line replaces an earlier one of the same name. The elements of an F32 tensor count from 1, and
 * in any other tensor each byte is the index of its row. */
#ifndef PLIANT_TESTS_GGUF_TEXT_H
#define PLIANT_TESTS_GGUF_TEXT_H

#include "base/text.h"

/* Appends the file. False if a tensor would take more than `most_bytes`. */
bool gguf_from_text(const char *description, size_t most_bytes, text_buffer *file);

/* A Llama of 1 layer with a tied head: width 64, 4 heads of 16 of which 2 have keys, an MLP of 32,
 * 128 positions and 12 tokens. It has no tokenizer. */
extern const char gguf_text_llama[];

/* Writes FOLDER/NAME from the lines of `base` and then those of `edits`, and returns that path. */
const char *gguf_text_write(const char *folder, const char *name, const char *base,
                            const char *edits);

#endif
