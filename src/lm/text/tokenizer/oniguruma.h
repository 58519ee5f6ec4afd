/* The file's regular expressions are Oniguruma's; PCRE2 reads some of their syntax differently. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_ONIGURUMA_H
#define PLIANT_LM_TEXT_TOKENIZER_ONIGURUMA_H

#include "lm/common/span.h"

/* Appends a PCRE2 pattern with the same meaning, or refuses the construct that it cannot match.
 * A NUL must follow the source. */
pli_status oniguruma_to_pcre2(span source, text_buffer *out);

/* Members of character classes. PCRE2's own \s has U+180E too, and its \w depends on the release.
 */
#define CLASS_SPACE "\\t-\\r\\x{85}\\p{Z}"
#define CLASS_WORD                                         \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24B6}-\\x{24E9}" \
    "\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}"

#endif
