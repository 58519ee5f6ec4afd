/* Building the byte-pair model's tables from the file. */
#include "lm/text/tokenizer/bpe.h"

static pli_status check_model(const json_t *spec) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const json_t *dropout = spec_get(spec, "dropout"), *merges;
    if (dropout && (!json_is_number(dropout) || json_number_value(dropout) != 0))
        return FAIL(PLI_ERROR_UNSUPPORTED, "\"dropout\" is not supported");
    for (int i = 0; i < COUNT_OF(affixes); i++) {
        const json_t *affix = spec_get(spec, affixes[i]);
        if (affix && (!json_is_string(affix) || json_string_length(affix)))
            return FAIL(PLI_ERROR_UNSUPPORTED, "\"%s\" is not supported", affixes[i]);
    }
    return spec_list(spec, "merges", &merges);
}

static pli_status require_token(const bpe_model *model, span text, int32_t *id) {
    *id = text.length ? vocab_find(model->vocab, text) : NO_TOKEN;
    if (*id != NO_TOKEN) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"%.*s\" is not in the vocabulary", SPAN_SHOWN(text));
}

static pli_status add_merge(bpe_model *model, merge_entry entry, uint32_t rank,
                            text_buffer *joined) {
    text_truncate(joined, 0);
    span_append(joined, entry.left);
    span_append(joined, entry.right);
    TRY(buffer_status(joined));
    bpe_merge merge = {.rank = rank};
    TRY(require_token(model, entry.left, &merge.left));
    TRY(require_token(model, entry.right, &merge.right));
    TRY(require_token(model, buffer_span(joined), &merge.merged));
    *bpe_merge_slot(model, merge.left, merge.right) = merge;
    uint8_t last = (uint8_t)entry.left.bytes[entry.left.length - 1];
    uint8_t first = (uint8_t)entry.right.bytes[0];
    model->joinable[last][first / 8] |= (uint8_t)(1 << first % 8);
    return PLI_OK;
}

static pli_status load_merges(bpe_model *model, const tokenizer_document *document, arena *memory) {
    model->rank_count = (uint32_t)document->merge_count;
    model->merge_bits = 1;
    while ((size_t)1 << model->merge_bits < 2 * document->merge_count) model->merge_bits++;
    model->merges = ARENA_NEW(memory, bpe_merge, (size_t)1 << model->merge_bits);
    if (!model->merges) return PLI_ERROR_MEMORY;
    text_buffer joined = {0};
    pli_status status = PLI_OK;
    uint32_t rank = 0;
    for (; rank < document->merge_count && status == PLI_OK; rank++)
        status = add_merge(model, document->merges[rank], rank + 1, &joined);
    text_free(&joined);
    return status == PLI_OK ? PLI_OK : FAIL(status, "merge %u: %s", rank, pli_last_error());
}

static void index_letters(bpe_model *model) {
    for (int code = 0; code < BYTE_ALPHABET_END; code++) model->letter_ids[code] = NO_TOKEN;
    for (int32_t id = 0; id < model->vocab->id_count; id++) {
        span text = model->vocab->texts[id];
        size_t end = 0;
        int32_t code = text.length ? utf8_next(text, &end) : BYTE_ALPHABET_END;
        if (end == text.length && code < BYTE_ALPHABET_END)
            model->letter_ids[code] = vocab_find(model->vocab, text);
    }
}

static pli_status load_fallbacks(bpe_model *model, const json_t *spec, arena *memory) {
    TRY(byte_tokens_load(&model->bytes, model->vocab, spec));
    TRY(spec_flag(spec, "fuse_unk", false, &model->fuse_unknown));
    model->unknown_id = NO_TOKEN;
    if (!spec_get(spec, "unk_token")) return PLI_OK;
    TRY(spec_text(spec, "unk_token", memory, &model->unknown_text));
    if (model->unknown_text.length)
        model->unknown_id = vocab_find(model->vocab, model->unknown_text);
    return PLI_OK;
}

pli_status bpe_load(bpe_model *model, const token_vocab *vocab, const tokenizer_document *document,
                    arena *memory) {
    const json_t *spec = spec_get(document->root, "model");
    model->vocab = vocab;
    TRY(check_model(spec));
    TRY(spec_flag(spec, "ignore_merges", false, &model->ignore_merges));
    TRY(load_merges(model, document, memory));
    index_letters(model);
    return load_fallbacks(model, spec, memory);
}
