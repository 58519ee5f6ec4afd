/* What BERT's normalizer and pre-tokenizer do to characters. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_BERT_TEXT_H
#define PLIANT_LM_TEXT_TOKENIZER_BERT_TEXT_H

#include "lm/common/span.h"

/* These append to `out`, and report running out of memory there. */

/* Drops control characters and U+FFFD, and turns other white space into spaces. */
void bert_clean(span text, text_buffer *out);

/* Puts a space on each side of every CJK ideograph. */
void bert_space_ideographs(span text, text_buffer *out);

void bert_drop_nonspacing_marks(span text, text_buffer *out);

/* Drops marks of all three categories, as the StripAccents normalizer does. */
void bert_drop_marks(span text, text_buffer *out);

/* Moves *start past any white space, and returns the end of the word there. With
 * `split_punctuation`, a punctuation mark is a word of its own. */
size_t bert_next_word(span text, size_t *start, bool split_punctuation);

#endif
