/* Keeping log-probabilities, and finding the likeliest tokens. */
#include "lm/generate/logprobs.h"

#include "base/memory.h"

/* An insertion sort, since few tokens beat the least that is kept. Ties go to the lower id. */
static void find_likeliest(const float *logprobs, int vocabulary, pli_top_logprob *top, int count) {
    for (int32_t id = 0; id < vocabulary; id++) {
        if (id >= count && logprobs[id] <= top[count - 1].logprob) continue;
        int place = id < count ? id : count - 1;
        for (; place > 0 && top[place - 1].logprob < logprobs[id]; place--)
            top[place] = top[place - 1];
        top[place] = (pli_top_logprob){id, logprobs[id]};
    }
}

pli_status logprob_list_add(logprob_list *list, const float *logprobs, int vocabulary, int32_t id) {
    size_t width = (size_t)list->top_count, needed = list->count + 1;
    if (!mem_reserve(&list->values, &list->capacity, needed, sizeof *list->values) ||
        !mem_reserve(&list->top, &list->top_capacity, needed * width, sizeof *list->top))
        return PLI_ERROR_MEMORY;
    if (width)
        find_likeliest(logprobs, vocabulary, list->top + list->count * width, list->top_count);
    list->values[list->count++] = logprobs[id];
    return PLI_OK;
}

pli_logprobs logprob_list_view(const logprob_list *list, size_t start, size_t end) {
    if (end > list->count) end = list->count;
    if (start >= end) return (pli_logprobs){.top_count = list->top_count};
    return (pli_logprobs){end - start, list->values + start, list->top_count,
                          list->top_count ? list->top + start * (size_t)list->top_count : NULL};
}

void logprob_list_free(logprob_list *list) {
    mem_free(list->values);
    mem_free(list->top);
}
