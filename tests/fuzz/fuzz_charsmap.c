/* SentencePiece's precompiled charsmap: one that loads turns UTF-8 into UTF-8. The input is the
 * charsmap's own bytes, since mutating Base64 would seldom reach the trie. */
#include "fuzz/fuzzing.h"
#include "lm/common/unicode.h"
#include "lm/text/tokenizer/charsmap.h"

#include <nettle/base64.h>

/* A second part is the text. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span file = {(const char *)bytes, length};
    span text =
        second_part(&file, span_of("A\x01 c\u0301\r\nA\u0301\u0301\u0301 \uFB01\U0001F600"));
    text.length = utf8_valid_length(text);
    arena memory = {0};
    size_t encoded_length = BASE64_ENCODE_RAW_LENGTH(file.length);
    char *encoded = ARENA_NEW(&memory, char, encoded_length);
    REQUIRE(encoded);
    base64_encode_raw(encoded, file.length, (const uint8_t *)file.bytes);
    charsmap rules;
    if (accepted(charsmap_load(&rules, (span){encoded, encoded_length}, &memory))) {
        text_buffer out = {0};
        charsmap_apply(&rules, text, &out);
        REQUIRE(utf8_valid_length(buffer_span(&out)) == out.length);
        text_free(&out);
    }
    arena_free(&memory);
    return 0;
}
