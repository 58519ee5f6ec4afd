/* The settings are written here, and Pliant draws the weights. */
#include "support/tiny_encoder.h"

#include "base/text.h"
#include "lm/common/paths.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>

const char *tiny_encoder_put(const char *folder, const char *name, const char *json) {
    char path[PATH_MAX];
    assert_ok(path_print(path, "%s/%s", folder, name));
    assert_ok(path_make_parents(path));
    text_buffer text = {0};
    for (; *json; json++) text_append(&text, *json == '\'' ? "\"" : json, 1);
    const char *written = testing_write(folder, name, text_string(&text), text.length);
    text_free(&text);
    return written;
}

static void put_text(const char *folder, const char *name, text_buffer *text) {
    tiny_encoder_put(folder, name, text_string(text));
    text_free(text);
}

static void put_tokenizer(const char *folder) {
    static const char *const special[] = {"[UNK]", "[PAD]", "[CLS]", "[SEP]"};
    text_buffer text = {0};
    text_add(&text, "{'added_tokens': [");
    for (int id = 0; id < TINY_A; id++)
        text_printf(&text,
                    "%s{'id': %d, 'content': '%s', 'special': true, 'normalized': false, "
                    "'lstrip': false, 'rstrip': false, 'single_word': false}",
                    id ? ", " : "", id, special[id]);
    text_add(&text,
             "], 'pre_tokenizer': {'type': 'BertPreTokenizer'}, 'post_processor': {'type': "
             "'BertProcessing', 'cls': ['[CLS]', 2], 'sep': ['[SEP]', 3]}, 'model': {'type': "
             "'WordPiece', 'unk_token': '[UNK]', 'continuing_subword_prefix': '##', "
             "'max_input_chars_per_word': 100, 'vocab': {");
    for (int id = 0; id < TINY_A; id++) text_printf(&text, "'%s': %d, ", special[id], id);
    for (int i = 0; i < 26; i++)
        text_printf(&text, "%s'%c': %d", i ? ", " : "", 'a' + i, TINY_A + i);
    text_add(&text, "}}}");
    put_text(folder, "tokenizer.json", &text);
    tiny_encoder_put(folder, "tokenizer_config.json",
                     "{'tokenizer_class': 'PreTrainedTokenizerFast', 'model_input_names': "
                     "['input_ids', 'token_type_ids']}");
}

static void put_modules(const char *folder, const char *types) {
    static const char entry[] = "{'path': '%s', 'type': 'sentence_transformers.models.%.*s'}";
    text_buffer text = {0};
    text_add(&text, "[");
    text_printf(&text, entry, "", 11, "Transformer");
    for (int index = 1, length; (length = (int)strcspn(types, " ")); index++) {
        char path[64];
        snprintf(path, sizeof path, "%d_%.*s", index, length, types);
        text_add(&text, ", ");
        text_printf(&text, entry, path, length, types);
        types += length + (types[length] == ' ');
    }
    text_add(&text, "]");
    put_text(folder, "modules.json", &text);
}

const char *tiny_encoder_settings(tiny_encoder spec) {
    const char *folder = testing_folder();
    text_buffer text = {0};
    text_printf(&text,
                "{'model_type': '%s', 'vocab_size': 30, 'hidden_size': %d, 'num_hidden_layers': 2, "
                "'num_attention_heads': 2, 'intermediate_size': 64, 'hidden_dim': 64, "
                "'max_position_embeddings': 40, 'pad_token_id': 1, 'local_attention': 4, "
                "'initializer_range': 0.2",
                spec.family ? spec.family : "bert", TINY_ENCODER_WIDTH);
    if (spec.classifier)
        text_add(&text, ", 'architectures': ['TinyForSequenceClassification'], "
                        "'id2label': {'0': 'no', '1': 'maybe', '2': 'yes'}");
    text_printf(&text, "%s%s}", spec.config ? ", " : "", spec.config ? spec.config : "");
    put_text(folder, "config.json", &text);
    put_tokenizer(folder);
    if (spec.modules) put_modules(folder, spec.modules);
    if (spec.modules && strstr(spec.modules, "Pooling"))
        tiny_encoder_put(folder, "1_Pooling/config.json", "{}");
    for (size_t i = 0; i < sizeof spec.files / sizeof *spec.files && spec.files[i][0]; i++)
        tiny_encoder_put(folder, spec.files[i][0], spec.files[i][1]);
    return folder;
}

const char *tiny_encoder_write(tiny_encoder spec) {
    const char *folder = testing_folder();
    pli_model_options options = {.size = sizeof options, .from_scratch = true};
    assert_ok(pli_convert(tiny_encoder_settings(spec), folder, &options));
    return folder;
}
