/* The settings beside a tokenizer.json: a tokenizer that loads with them can encode. The parts of
 * an input are the files below, in order; the first is a vocab.txt unless it starts with a brace.
 */
#include "fuzz/fuzzing.h"
#include "lm/text/tokenizer/loading.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static const char *const names[] = {"tokenizer.json", "tokenizer_config.json", "config.json",
                                        "special_tokens_map.json", "added_tokens.json"};
    pli_file held[COUNT_OF(names)];
    int count = 0;
    for (span rest = {(const char *)bytes, length}; rest.bytes && count < COUNT_OF(names);
         count++) {
        span part = rest;
        rest = second_part(&part, (span){0});
        held[count] = (pli_file){names[count], part.bytes, part.length};
    }
    if (length && bytes[0] != '{') held[0].name = VOCAB_LINES_FILE;
    pli_tokenizer *tokenizer = tokenizer_load_configured(&(model_files){"input", held, count});
    if (!made(tokenizer)) return 0;
    span text = span_of("<s> ab  <pad>a<new> 12");
    pli_tokens tokens = {0};
    if (!accepted(pli_tokenizer_encode(tokenizer, text.bytes, text.length, true, &tokens)))
        REQUIRE(tokens.count == 0);
    for (size_t i = 0; i < tokens.count; i++) REQUIRE(tokens.ids[i] >= 0);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
    return 0;
}
