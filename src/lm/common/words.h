/* White space as Python defines it, and lists of words and of patterns. */
#ifndef PLIANT_LM_COMMON_WORDS_H
#define PLIANT_LM_COMMON_WORDS_H

#include "lm/common/span.h"

bool is_python_space(int32_t code);

/* Removes white space from the start, the end or both, as Python's strip does. */
enum { TRIM_START = 1, TRIM_END = 2, TRIM_BOTH = 3 };
span span_trim(span text, int sides);

/* Whether `word` is in the space-separated list `words`. */
bool span_among(span word, const char *words);

/* Whether `name` matches one of the shell's `patterns`, such as "*.bias". */
bool matches_any(const char *name, const char *const *patterns, int count);

#endif
