/* tokenizer.json: one that loads can encode any text, and decodes any ids to UTF-8. */
#include "fuzz/fuzzing.h"
#include "lm/common/unicode.h"
#include "pliant_lm.h"

enum { FIRST_IDS = 32 };

static void decode(const pli_tokenizer *tokenizer, const pli_tokens *tokens) {
    pli_detokenizer *detokenizer = pli_detokenizer_new(tokenizer);
    for (size_t i = 0; i <= tokens->count; i++) {
        span text;
        REQUIRE(i == tokens->count || tokens->ids[i] >= 0);
        pli_status status =
            i < tokens->count
                ? pli_detokenizer_push(detokenizer, tokens->ids[i], &text.bytes, &text.length)
                : pli_detokenizer_finish(detokenizer, &text.bytes, &text.length);
        if (!accepted(status)) break;
        REQUIRE(utf8_valid_length(text) == text.length && text.bytes[text.length] == '\0');
    }
    pli_detokenizer_free(detokenizer);
}

static void encode_pair(const pli_tokenizer *tokenizer, span text) {
    pli_pair_options options = {sizeof options, .max_length = text.length % 16, .lowercase = true};
    pli_tokens ids = {0}, types = {0};
    size_t full_length;
    if (accepted(pli_tokenizer_encode_pair(tokenizer, text.bytes, text.length, "Ab a", 4, &options,
                                           &ids, &types, &full_length))) {
        bool is_cut = options.max_length && full_length > options.max_length;
        REQUIRE(ids.count == (is_cut ? options.max_length : full_length));
    }
    REQUIRE(types.count == ids.count);
    for (size_t i = 0; i < ids.count; i++) REQUIRE(ids.ids[i] >= 0 && types.ids[i] >= 0);
    pli_tokens_free(&ids);
    pli_tokens_free(&types);
}

/* A second part is the text. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span file = {(const char *)bytes, length};
    span text = second_part(&file, span_of("<s> ab's  aaaaa12\n€e\xCC\x81<a tool>"));
    pli_tokenizer *tokenizer = pli_tokenizer_load_bytes("input", file.bytes, file.length);
    if (!made(tokenizer)) return 0;
    pli_tokens tokens = {0};
    if (!accepted(pli_tokenizer_encode(tokenizer, text.bytes, text.length, true, &tokens)))
        REQUIRE(tokens.count == 0);
    for (int32_t id = 0; id < FIRST_IDS; id++) pli_tokens_append(&tokens, &id, 1);
    decode(tokenizer, &tokens);
    encode_pair(tokenizer, text);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
    return 0;
}
