/* Turning a word into tokens: spell it in characters, then merge pairs, lowest rank first and
 * leftmost on ties. */
#include "lm/text/tokenizer/bpe.h"

/* A token in a linked list, and its merge with the next one (rank 0 if there is none). */
typedef struct bpe_symbol {
    int32_t id, previous, next, merged;
    uint32_t rank;
} symbol;

void bpe_scratch_free(bpe_scratch *scratch) {
    mem_free(scratch->symbols);
    merge_queue_free(&scratch->queue);
}

/* ---- Spelling ---- */

/* Writes at most one id for each byte of the word. As in `tokenizers`, an unknown token is deferred
 * until the next character that is in the vocabulary, and so follows any byte tokens in between. */
static pli_status spell(const bpe_model *model, span word, int32_t *ids, size_t *count) {
    bool unknown_waits = false;
    size_t used = 0;
    for (size_t start = 0, end = 0; start < word.length; start = end) {
        int32_t code = utf8_next(word, &end);
        span letter = {word.bytes + start, end - start};
        int32_t id =
            code < BYTE_ALPHABET_END ? model->letter_ids[code] : vocab_find(model->vocab, letter);
        if (id != NO_TOKEN) {
            if (unknown_waits) ids[used++] = model->unknown_id;
            unknown_waits = false;
            ids[used++] = id;
        } else if (byte_tokens_spell(&model->bytes, letter)) {
            for (size_t i = start; i < end; i++)
                ids[used++] = model->bytes.ids[(uint8_t)word.bytes[i]];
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

/* ---- Merging ---- */

static pli_status enqueue_pair(const bpe_model *model, bpe_scratch *scratch, int32_t position) {
    symbol *left = &scratch->symbols[position];
    left->rank = 0;
    if (left->next < 0) return PLI_OK;
    const bpe_merge *merge = bpe_merge_slot(model, left->id, scratch->symbols[left->next].id);
    if (!merge->rank) return PLI_OK;
    left->rank = merge->rank;
    left->merged = merge->merged;
    return merge_queue_push(&scratch->queue, merge->rank, position);
}

static pli_status merge_symbols(const bpe_model *model, bpe_scratch *scratch, int32_t count) {
    symbol *symbols = scratch->symbols;
    TRY(merge_queue_start(&scratch->queue, (size_t)count, model->rank_count));
    for (int32_t i = 0; i < count; i++) TRY(enqueue_pair(model, scratch, i));
    uint32_t rank;
    for (int32_t position; merge_queue_pop(&scratch->queue, &rank, &position);) {
        symbol *left = &symbols[position];
        if (left->rank != rank) continue; /* the pair changed after it was queued */
        symbol *right = &symbols[left->next];
        right->rank = 0;
        left->id = left->merged;
        left->next = right->next;
        if (left->next >= 0) symbols[left->next].previous = position;
        if (left->previous >= 0) TRY(enqueue_pair(model, scratch, left->previous));
        TRY(enqueue_pair(model, scratch, position));
    }
    return PLI_OK;
}

/* Appends the merged form of `ids`, which lie in the list's spare room at or after its end. */
static pli_status merge_run(const bpe_model *model, const int32_t *ids, size_t count,
                            bpe_scratch *scratch, pli_tokens *tokens) {
    if (count > INT32_MAX)
        return FAIL(PLI_ERROR_UNSUPPORTED, "a word has more than %d characters", INT32_MAX);
    if (!mem_reserve(&scratch->symbols, &scratch->symbol_capacity, count, sizeof(symbol)))
        return PLI_ERROR_MEMORY;
    for (int32_t i = 0; i < (int32_t)count; i++)
        scratch->symbols[i] = (symbol){.id = ids[i], .previous = i - 1, .next = i + 1};
    scratch->symbols[count - 1].next = -1;
    TRY(merge_symbols(model, scratch, (int32_t)count));
    for (int32_t i = 0; i >= 0; i = scratch->symbols[i].next)
        tokens->ids[tokens->count++] = scratch->symbols[i].id;
    return PLI_OK;
}

static bool may_join(const bpe_model *model, int32_t left, int32_t right) {
    span before = model->vocab->texts[left];
    uint8_t last = (uint8_t)before.bytes[before.length - 1];
    uint8_t first = (uint8_t)model->vocab->texts[right].bytes[0];
    return model->joinable[last][first / 8] >> first % 8 & 1;
}

pli_status bpe_encode(const bpe_model *model, span word, bpe_scratch *scratch, pli_tokens *tokens) {
    int32_t whole = model->ignore_merges ? vocab_find(model->vocab, word) : NO_TOKEN;
    if (whole != NO_TOKEN) return pli_tokens_append(tokens, &whole, 1);
    if (!mem_reserve(&tokens->ids, &tokens->capacity, tokens->count + word.length, sizeof whole))
        return PLI_ERROR_MEMORY;
    int32_t *ids = tokens->ids + tokens->count;
    size_t count;
    TRY(spell(model, word, ids, &count));
    /* Cutting where no merge can cross keeps runs short, even if a document is one word. */
    for (size_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && may_join(model, ids[end - 1], ids[end]);) end++;
        TRY(merge_run(model, ids + start, end - start, scratch, tokens));
    }
    return PLI_OK;
}
