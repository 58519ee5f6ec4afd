/* Which of a repository's GGUF files a tag such as Q4_K_M means. */
#ifndef PLIANT_LM_HUB_GGUF_CHOICE_H
#define PLIANT_LM_HUB_GGUF_CHOICE_H

#include "lm/hub/cache.h"

bool gguf_is_among(const file_list *files);

/* Gives a whole file, or the first part of a split one. With no tag, it is the only model or that
 * of a usual type. `owner` says whose files they are, in messages. */
pli_status gguf_choose(const file_list *files, const char *tag, const char *owner,
                       const char **chosen);

#endif
