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

static void read_texts(span json, text_shape shape) {
    pli_data *data = pli_data_new();
    REQUIRE(pli_data_add_json(data, json.bytes, json.length) == PLI_OK);
    text_record record;
    if (accepted(data_next_texts(data, shape, &record, &(bool){0}))) {
        size_t count = text_record_count(&record);
        REQUIRE(shape == TEXTS_TO_MATCH ? count >= 2 : count <= 1 + (shape != TEXTS_ONE));
        REQUIRE(!record.types.count || record.types.count == record.ids.count);
        text_record_label_number(&record, &(double){0});
        text_record_free(&record);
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
    for (text_shape shape = TEXTS_ONE; shape <= TEXTS_TO_MATCH; shape++) read_texts(json, shape);
    *used = usual;
    arena_free(&own.memory);
    return 0;
}
