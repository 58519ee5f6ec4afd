/* Putting a GGUF tensor's values in the order and the form that its weight has. */
#ifndef PLIANT_LM_LOAD_GGUF_LAYOUT_H
#define PLIANT_LM_LOAD_GGUF_LAYOUT_H

#include "lm/load/gguf/tensors.h"

/* Sets the weight's type and bytes. They are the tensor's, unless its values change or its blocks
 * would be cut apart: the weight is then f32. */
void gguf_layout_choose_type(gguf_match *match);

/* Whether the file's bytes cannot serve as they are. */
bool gguf_layout_needs_copy(const gguf_match *match);

/* Writes the weight's bytes. */
pli_status gguf_layout_copy(const gguf_match *match, char *to);

#endif
