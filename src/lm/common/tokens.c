/* A growing list of token ids. */
#include "base/error.h"
#include "base/memory.h"
#include "pliant_lm.h"

#include <string.h>

pli_status pli_tokens_append(pli_tokens *tokens, const int32_t *ids, size_t count) {
    if (!tokens || (count && !ids))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tokens_append: %s is NULL", tokens ? "ids" : "tokens");
    if (!count) return PLI_OK;
    if (count > SIZE_MAX / sizeof *ids - tokens->count) return mem_fail(SIZE_MAX);
    /* The ids may point into this list, which moves when it grows. */
    size_t own_index = ((uintptr_t)ids - (uintptr_t)tokens->ids) / sizeof *ids;
    if (!mem_reserve(&tokens->ids, &tokens->capacity, tokens->count + count, sizeof *ids))
        return PLI_ERROR_MEMORY;
    if (own_index < tokens->count) ids = tokens->ids + own_index;
    memcpy(tokens->ids + tokens->count, ids, count * sizeof *ids);
    tokens->count += count;
    return PLI_OK;
}

void pli_tokens_free(pli_tokens *tokens) {
    if (!tokens) return;
    mem_free(tokens->ids);
    *tokens = (pli_tokens){0};
}
