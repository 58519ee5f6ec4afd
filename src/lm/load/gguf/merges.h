/* The merges of a GGUF file's tokenizer, in the order of their rank. */
#ifndef PLIANT_LM_LOAD_GGUF_MERGES_H
#define PLIANT_LM_LOAD_GGUF_MERGES_H

#include "lm/load/gguf/vocabulary.h"

typedef void merge_visitor(void *context, span left, span right);

/* Visits the merges that the file lists. */
pli_status gguf_merges_listed(const gguf_vocabulary *vocabulary, merge_visitor *visit,
                              void *context);

/* Visits the merges that the scores of a SentencePiece vocabulary imply. */
pli_status gguf_merges_from_scores(const gguf_vocabulary *vocabulary, merge_visitor *visit,
                                   void *context);

#endif
