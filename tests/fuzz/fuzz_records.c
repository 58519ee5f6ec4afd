/* Records in any layout, for any purpose, in any chat template. A first token is never a target. */
#include "fuzz/fuzzing.h"
#include "lm/data/data.h"
#include "lm/text/tokenizer/special_tokens.h"

static void read_record(const pli_tokenizer *tokenizer, span json, data_purpose purpose,
                        int rules) {
    pli_data *data = pli_data_new();
    REQUIRE(pli_data_add_json(data, json.bytes, json.length) == PLI_OK);
    data_set_rules(data, rules);
    for (const pli_record *record;
         accepted(data_next(data, purpose, tokenizer, "", &record)) && record;) {
        REQUIRE(record->prompt_count <= record->count);
        REQUIRE((record->targets != NULL) == (purpose == DATA_TO_LEARN));
        for (size_t i = 0; i < record->count; i++)
            REQUIRE(record->ids[i] >= 0 && !(record->targets && record->targets[i] && i == 0));
    }
    pli_data_free(data);
}

/* A second part is the template. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static pli_tokenizer *tokenizer;
    if (!tokenizer) tokenizer = pli_tokenizer_load(TEST_DATA "/records");
    REQUIRE(tokenizer);
    span json = {(const char *)bytes, length}, source = second_part(&json, (span){0});
    parsed_template *used = &tokenizer_chat_template(tokenizer)->default_source.parsed,
                    usual = *used, own = {0};
    if (source.length && accepted(template_parse(&own, source))) *used = own;
    for (data_purpose purpose = DATA_TO_READ; purpose <= DATA_TO_LEARN; purpose++)
        read_record(tokenizer, json, purpose, DATA_RULES_VERSION);
    read_record(tokenizer, json, DATA_TO_LEARN, 1);
    *used = usual;
    arena_free(&own.memory);
    return 0;
}
