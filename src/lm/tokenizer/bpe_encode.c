/* Turning a word into tokens: spell it in characters, then merge pairs, lowest rank first and
 * leftmost on ties. */
#include "lm/tokenizer/bpe.h"

/* A token in a linked list, and its merge with the next one (rank 0 if there is none). */
typedef struct bpe_symbol {
    int32_t id, previous, next, merged;
    uint32_t rank;
} symbol;

void bpe_scratch_free(bpe_scratch *scratch) {
    mem_free(scratch->symbols);
    mem_free(scratch->queue);
}

/* ---- Spelling ---- */

static bool has_byte_tokens(const bpe_model *model, span letter) {
    for (size_t i = 0; i < letter.length; i++)
        if (model->byte_ids[(uint8_t)letter.bytes[i]] == NO_TOKEN) return false;
    return true;
}

/* Writes at most one id for each byte of the word. As in `tokenizers`, an unknown token waits for
 * the next character of the vocabulary, and so follows any byte tokens in between. */
static pli_status spell(const bpe_model *model, span word, int32_t *ids, size_t *count) {
    bool unknown_waits = false;
    size_t used = 0;
    for (size_t start = 0, end = 0; start < word.length; start = end) {
        int32_t code = utf8_next(word, &end);
        span letter = {word.bytes + start, end - start};
        int32_t id = code < BYTE_ALPHABET_END ? model->letter_ids[code] : bpe_find(model, letter);
        if (id != NO_TOKEN) {
            if (unknown_waits) ids[used++] = model->unknown_id;
            unknown_waits = false;
            ids[used++] = id;
        } else if (has_byte_tokens(model, letter)) {
            for (size_t i = start; i < end; i++)
                ids[used++] = model->byte_ids[(uint8_t)word.bytes[i]];
        } else if (model->unknown_id != NO_TOKEN) {
            if (unknown_waits && !model->fuse_unknown) ids[used++] = model->unknown_id;
            unknown_waits = true;
        } else if (model->unknown_text.bytes) {
            return FAIL(PLI_ERROR_FORMAT,
                        "the tokenizer's vocabulary has neither U+%04X nor its unk_token \"%.*s\"",
                        (unsigned)code, SPAN_SHOWN(model->unknown_text));
        }
    }
    if (unknown_waits) ids[used++] = model->unknown_id;
    *count = used;
    return PLI_OK;
}

/* ---- A binary heap of (rank, position) ---- */

static void sift_up(uint64_t *queue, size_t hole, uint64_t key) {
    for (; hole > 0 && queue[(hole - 1) / 2] > key; hole = (hole - 1) / 2)
        queue[hole] = queue[(hole - 1) / 2];
    queue[hole] = key;
}

/* Sinks the hole all the way first, which needs no branch on the keys. */
static uint64_t pop(bpe_scratch *scratch) {
    uint64_t *queue = scratch->queue, least = queue[0];
    size_t count = --scratch->queue_count, hole = 0;
    for (size_t child = 1; child < count; hole = child, child = 2 * hole + 1) {
        child += queue[child + 1] < queue[child];
        queue[hole] = queue[child];
    }
    sift_up(queue, hole, queue[count]);
    return least;
}

/* ---- Merging ---- */

static void offer_pair(const bpe_model *model, bpe_scratch *scratch, int32_t position) {
    symbol *left = &scratch->symbols[position];
    left->rank = 0;
    if (left->next < 0) return;
    const bpe_merge *merge = bpe_merge_slot(model, left->id, scratch->symbols[left->next].id);
    if (!merge->rank) return;
    left->rank = merge->rank;
    left->merged = merge->merged;
    sift_up(scratch->queue, scratch->queue_count++,
            (uint64_t)left->rank << 32 | (uint32_t)position);
}

static void merge_symbols(const bpe_model *model, bpe_scratch *scratch, int32_t count) {
    symbol *symbols = scratch->symbols;
    for (int32_t i = 0; i < count; i++) offer_pair(model, scratch, i);
    while (scratch->queue_count) {
        uint64_t key = pop(scratch);
        int32_t position = (int32_t)(key & INT32_MAX);
        symbol *left = &symbols[position];
        if (left->rank != key >> 32) continue; /* the pair changed after it was offered */
        symbol *right = &symbols[left->next];
        right->rank = 0;
        left->id = left->merged;
        left->next = right->next;
        if (left->next >= 0) symbols[left->next].previous = position;
        if (left->previous >= 0) offer_pair(model, scratch, left->previous);
        offer_pair(model, scratch, position);
    }
}

/* Appends the merged form of `ids`, which lie in the list's spare room at or after its end. */
static pli_status merge_run(const bpe_model *model, const int32_t *ids, size_t count,
                            bpe_scratch *scratch, pli_tokens *tokens) {
    if (count > INT32_MAX)
        return FAIL(PLI_ERROR_UNSUPPORTED, "a word has more than %d characters", INT32_MAX);
    /* A merge takes one pair from the queue and adds at most two. */
    if (!mem_reserve(&scratch->symbols, &scratch->symbol_capacity, count, sizeof(symbol)) ||
        !mem_reserve(&scratch->queue, &scratch->queue_capacity, 2 * count, sizeof(uint64_t)))
        return PLI_ERROR_MEMORY;
    for (int32_t i = 0; i < (int32_t)count; i++)
        scratch->symbols[i] = (symbol){.id = ids[i], .previous = i - 1, .next = i + 1};
    scratch->symbols[count - 1].next = -1;
    merge_symbols(model, scratch, (int32_t)count);
    for (int32_t i = 0; i >= 0; i = scratch->symbols[i].next)
        tokens->ids[tokens->count++] = scratch->symbols[i].id;
    return PLI_OK;
}

static bool may_join(const bpe_model *model, int32_t left, int32_t right) {
    span before = model->texts[left];
    uint8_t last = (uint8_t)before.bytes[before.length - 1];
    uint8_t first = (uint8_t)model->texts[right].bytes[0];
    return model->joinable[last][first / 8] >> first % 8 & 1;
}

pli_status bpe_encode(const bpe_model *model, span word, bpe_scratch *scratch, pli_tokens *tokens) {
    int32_t whole = model->ignore_merges ? bpe_find(model, word) : NO_TOKEN;
    if (whole != NO_TOKEN) return pli_tokens_append(tokens, &whole, 1);
    if (!mem_reserve(&tokens->ids, &tokens->capacity, tokens->count + word.length, sizeof whole))
        return PLI_ERROR_MEMORY;
    int32_t *ids = tokens->ids + tokens->count;
    size_t count;
    TRY(spell(model, word, ids, &count));
    /* Cutting where no merge can cross keeps the heap small, even if a document is one word. */
    for (size_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && may_join(model, ids[end - 1], ids[end]);) end++;
        TRY(merge_run(model, ids + start, end - start, scratch, tokens));
    }
    return PLI_OK;
}
