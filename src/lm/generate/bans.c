/* Suppressed tokens, bad words, repeated n-grams, and an end that comes too early. */
#include "lm/generate/bans.h"

#include <math.h>
#include <string.h>

static void ban_each(const pli_tokens *tokens, float *logits, int vocabulary) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= 0 && tokens->ids[i] < vocabulary) logits[tokens->ids[i]] = -INFINITY;
}

/* Bans the last of `count` tokens, if the row ends with the others. */
static void ban_completion(const int32_t *ids, size_t count, float *logits, const pli_tokens *row) {
    size_t start = count - 1;
    if (start <= row->count && logits[ids[start]] != -INFINITY &&
        memcmp(ids, row->ids + row->count - start, start * sizeof *ids) == 0)
        logits[ids[start]] = -INFINITY;
}

/* Rabin-Karp: a rolling hash finds the earlier places of the row's last n - 1 tokens. */
static void ban_repeats(size_t n, float *logits, const pli_tokens *row) {
    const uint64_t base = 0x9e3779b97f4a7c15U;
    const int32_t *ids = row->ids, *tail = ids + row->count - (n - 1);
    uint64_t wanted = 0, hash = 0, power = 1;
    for (size_t i = 0; i < n - 1; i++) {
        wanted = wanted * base + (uint64_t)tail[i];
        hash = hash * base + (uint64_t)ids[i];
        power *= base;
    }
    for (; ids < tail; ids++) {
        if (hash == wanted) ban_completion(ids, n, logits, row);
        hash = hash * base + (uint64_t)ids[n - 1] - power * (uint64_t)ids[0];
    }
}

void token_bans_apply(const token_bans *bans, float *logits, int vocabulary, const pli_tokens *row,
                      size_t given) {
    ban_each(&bans->always, logits, vocabulary);
    if (row->count == given) ban_each(&bans->at_first, logits, vocabulary);
    if (row->count - (bans->min_includes_prompt ? 0 : given) < bans->min_tokens)
        ban_each(&bans->too_early, logits, vocabulary);
    for (size_t i = 0; i < bans->bad_word_count; i++)
        ban_completion(bans->bad_words[i].ids, bans->bad_words[i].count, logits, row);
    if (bans->ngram > 0 && bans->ngram <= row->count) ban_repeats(bans->ngram, logits, row);
}

pli_status token_bans_fail(size_t tokens) {
    return pli_fail(
        PLI_ERROR_ARGUMENT,
        "no token may follow the first %zu: suppress_tokens, bad_words_ids, "
        "no_repeat_ngram_size, logit_bias, token_mask and the least length ban them all",
        tokens);
}
