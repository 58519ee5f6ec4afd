/* The files of sentence-transformers: settings that are accepted make a graph of the width that
 * they promise. The parts of an input are the files below, in order. */
#include "fuzz/fuzzing.h"
#include "lm/load/sentence_files.h"
#include "lm/models/weight_table.h"

static void build(const network *net, const void *context) {
    const sentence_config *sentence = context;
    int64_t width = 0;
    pli_value *result = sentence_embed(net, sentence, NULL);
    REQUIRE(!result || (pli_constant_size(pli_dim(result, 1), &width) && width == sentence->width));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static const char *const names[] = {SENTENCE_MODULES,      "1/config.json",
                                        "2/config.json",       "3/config.json",
                                        SENTENCE_MODEL_CONFIG, SENTENCE_TRUNK_CONFIG};
    static const char bert[] = "{\"model_type\": \"bert\", \"vocab_size\": 4, \"hidden_size\": 2, "
                               "\"num_hidden_layers\": 1, \"num_attention_heads\": 1, "
                               "\"intermediate_size\": 2}";
    pli_file held[COUNT_OF(names)];
    int count = 0;
    for (span rest = {(const char *)bytes, length}; rest.bytes && count < COUNT_OF(names);
         count++) {
        span part = rest;
        rest = second_part(&part, (span){0});
        held[count] = (pli_file){names[count], part.bytes, part.length};
    }
    arena memory = {0};
    settings_file file;
    model_config config;
    sentence_config sentence = {0};
    REQUIRE(settings_parse(&file, "config.json", bert, strlen(bert)) == PLI_OK);
    REQUIRE(model_config_read(&config, &file, &memory) == PLI_OK);
    REQUIRE(sentence_files_read(&sentence, &config, &file, &(model_files){"input", held, count},
                                false) == PLI_OK);
    if (accepted(held_error_raise(&sentence.unusable)) && sentence.pooling.count) {
        weight_table table;
        REQUIRE(weight_table_init(&table, &config, (weight_request){0}) == PLI_OK);
        accepted(weight_table_extend(&table, build, &sentence));
        weight_table_free(&table);
    }
    settings_close(&file);
    arena_free(&memory);
    return 0;
}
