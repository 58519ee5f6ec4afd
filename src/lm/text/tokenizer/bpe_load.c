/* Building the byte-pair model's tables from the file. */
#include "lm/text/tokenizer/bpe.h"

#include <stdio.h>

static pli_status check_model(const json_t *spec) {
    static const char *const types[] = {"BPE", NULL};
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    int type;
    TRY(spec_choice(spec, "type", types, 0, &type));
    const json_t *dropout = spec_get(spec, "dropout"), *merges;
    if (dropout && (!json_is_number(dropout) || json_number_value(dropout) != 0))
        return FAIL(PLI_ERROR_UNSUPPORTED, "\"dropout\" is not supported");
    for (int i = 0; i < COUNT_OF(affixes); i++) {
        const json_t *affix = spec_get(spec, affixes[i]);
        if (affix && (!json_is_string(affix) || json_string_length(affix)))
            return FAIL(PLI_ERROR_UNSUPPORTED, "\"%s\" is not supported", affixes[i]);
    }
    if (!spec_get(spec, "type") && !spec_get(spec, "merges"))
        return FAIL(PLI_ERROR_UNSUPPORTED, "only BPE is supported, and there are no \"merges\"");
    return spec_list(spec, "merges", &merges);
}

static pli_status load_vocab(bpe_model *model, const tokenizer_document *document, arena *memory) {
    if (!document->vocab_count)
        return FAIL(PLI_ERROR_FORMAT, "\"vocab\" must be an object of tokens and their ids");
    size_t text_bytes = 0;
    for (size_t i = 0; i < document->vocab_count; i++) {
        text_bytes += document->vocab[i].text.length;
        if (document->vocab[i].id >= model->id_count) model->id_count = document->vocab[i].id + 1;
    }
    model->texts = ARENA_NEW(memory, span, model->id_count);
    char *pool = ARENA_NEW(memory, char, text_bytes);
    if (!model->texts || !pool) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < document->vocab_count; i++) {
        vocab_entry entry = document->vocab[i];
        span *text = &model->texts[entry.id];
        if (text->bytes)
            return FAIL(PLI_ERROR_FORMAT, "vocab: \"%.*s\" and \"%.*s\" both have id %d",
                        SPAN_SHOWN(*text), SPAN_SHOWN(entry.text), entry.id);
        *text = (span){memcpy(pool, entry.text.bytes, entry.text.length), entry.text.length};
        pool += text->length;
        if (!map_put(&model->by_text, memory, text->bytes, text->length, text))
            return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

static pli_status require_token(const bpe_model *model, span text, int32_t *id) {
    *id = text.length ? bpe_find(model, text) : NO_TOKEN;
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
    for (int32_t id = 0; id < model->id_count; id++) {
        span text = model->texts[id];
        size_t end = 0;
        int32_t code = text.length ? utf8_next(text, &end) : BYTE_ALPHABET_END;
        if (end == text.length && code < BYTE_ALPHABET_END)
            model->letter_ids[code] = bpe_find(model, text);
    }
}

static pli_status load_fallbacks(bpe_model *model, const json_t *spec, arena *memory) {
    bool byte_fallback;
    TRY(spec_flag(spec, "byte_fallback", false, &byte_fallback));
    TRY(spec_flag(spec, "fuse_unk", false, &model->fuse_unknown));
    for (int byte = 0; byte < 256; byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        model->byte_ids[byte] = byte_fallback ? bpe_find(model, span_of(name)) : NO_TOKEN;
    }
    model->unknown_id = NO_TOKEN;
    if (!spec_get(spec, "unk_token")) return PLI_OK;
    TRY(spec_text(spec, "unk_token", memory, &model->unknown_text));
    if (model->unknown_text.length) model->unknown_id = bpe_find(model, model->unknown_text);
    return PLI_OK;
}

pli_status bpe_load(bpe_model *model, const tokenizer_document *document, arena *memory) {
    const json_t *spec = spec_get(document->root, "model");
    if (!json_is_object(spec)) return FAIL(PLI_ERROR_FORMAT, "it is missing, or not an object");
    TRY(check_model(spec));
    TRY(spec_flag(spec, "ignore_merges", false, &model->ignore_merges));
    TRY(load_vocab(model, document, memory));
    TRY(load_merges(model, document, memory));
    index_letters(model);
    return load_fallbacks(model, spec, memory);
}
