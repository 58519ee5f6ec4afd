/* Indexing a model's tokens. */
#include "lm/text/tokenizer/vocab.h"

#include <stdio.h>

pli_status vocab_load(token_vocab *vocab, const tokenizer_document *document, arena *memory) {
    size_t text_bytes = 0;
    for (size_t i = 0; i < document->vocab_count; i++) {
        text_bytes += document->vocab[i].text.length;
        if (document->vocab[i].id >= vocab->id_count) vocab->id_count = document->vocab[i].id + 1;
    }
    vocab->texts = ARENA_NEW(memory, span, vocab->id_count);
    char *pool = ARENA_NEW(memory, char, text_bytes);
    if (!vocab->texts || !pool) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < document->vocab_count; i++) {
        vocab_entry entry = document->vocab[i];
        span *text = &vocab->texts[entry.id];
        if (text->bytes)
            return FAIL(PLI_ERROR_FORMAT, "vocab: \"%.*s\" and \"%.*s\" both have id %d",
                        SPAN_SHOWN(*text), SPAN_SHOWN(entry.text), entry.id);
        *text = (span){memcpy(pool, entry.text.bytes, entry.text.length), entry.text.length};
        pool += text->length;
        if (!map_put(&vocab->by_text, memory, text->bytes, text->length, text))
            return PLI_ERROR_MEMORY;
    }
    vocab->size = document->has_scores ? vocab->id_count : (int32_t)vocab->by_text.count;
    return PLI_OK;
}

pli_status byte_tokens_load(byte_tokens *bytes, const token_vocab *vocab, const json_t *model) {
    bool byte_fallback;
    TRY(spec_flag(model, "byte_fallback", false, &byte_fallback));
    for (int byte = 0; byte < COUNT_OF(bytes->ids); byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bytes->ids[byte] = byte_fallback ? vocab_find(vocab, span_of(name)) : NO_TOKEN;
    }
    return PLI_OK;
}
