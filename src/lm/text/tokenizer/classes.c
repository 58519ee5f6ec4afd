/* Choosing a tokenizer's class, and rewriting its stages.
 *
 * A class's stages replace those of the file only if the file's are of the same kind, or if the
 * settings ask for a prefix that the file does not give. If a file has other stages, its model was
 * trained with them, so they stay. transformers 5 drops them, except for a list of models. */
#include "lm/text/tokenizer/classes.h"

#include "lm/common/json_text.h"
#include "lm/text/tokenizer/pretokenizer.h"
#include "lm/text/tokenizer/spec.h"

#include <stdlib.h>

#define MARKER "\"\xE2\x96\x81\""

#define BYTE_LEVEL(normalizer, before)                                         \
    "{\"normalizer\": " normalizer ", \"decoder\": {\"type\": \"ByteLevel\"}," \
    "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [" before  \
    "\"type\": \"ByteLevel\"}]}}"

#define NFC "{\"type\": \"NFC\"}"

#define QWEN_WORDS                                                                     \
    "{\"type\": \"Split\", \"behavior\": \"Isolated\", \"pattern\": {\"Regex\": "      \
    "\"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?\\\\p{L}+|\\\\p{N}|" \
    " ?[^\\\\s\\\\p{L}\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+\"}},"

#define SENTENCEPIECE                                                                         \
    "{\"normalizer\": null, \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [" \
    "{\"type\": \"Metaspace\", \"replacement\": " MARKER ", \"split\": false}]},"             \
    "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["                                   \
    "{\"type\": \"Replace\", \"pattern\": {\"String\": " MARKER "}, \"content\": \" \"},"     \
    "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"},"                                     \
    "{\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}]}}"

#define END_OF_TEXT(role) "\"" role "_token\": \"<|endoftext|>\""
#define GPT_TOKENS END_OF_TEXT("bos") "," END_OF_TEXT("eos") "," END_OF_TEXT("unk")
#define LLAMA_TOKENS "\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": \"<unk>\""

enum { GENERIC, OTHER, GPT2, QWEN2, LLAMA };

static const tokenizer_class classes[] = {
    [GENERIC] = {"TokenizersBackend", NULL, "{}"},
    [OTHER] = {"", NULL, "{}"},
    [GPT2] = {"GPT2Tokenizer", BYTE_LEVEL("null", "{"), "{" GPT_TOKENS "}", .byte_level = true},
    [QWEN2] = {"Qwen2Tokenizer", BYTE_LEVEL(NFC, QWEN_WORDS "{\"use_regex\": false,"),
               "{" END_OF_TEXT("eos") "," END_OF_TEXT("unk") "," END_OF_TEXT("pad") "}",
               .byte_level = true, .resets_special = true},
    [LLAMA] = {"LlamaTokenizer", SENTENCEPIECE, "{" LLAMA_TOKENS "}", .reads_legacy = true},
    {"GPTNeoXTokenizer", BYTE_LEVEL(NFC, "{"), "{" GPT_TOKENS ", \"pad_token\": \"<|padding|>\"}",
     .byte_level = true, .postprocessing = POSTPROCESS_NONE},
    {"CodeLlamaTokenizer", SENTENCEPIECE,
     "{" LLAMA_TOKENS ", \"prefix_token\": \"\\u2581<PRE>\", \"middle_token\": \"\\u2581<MID>\","
     "\"suffix_token\": \"\\u2581<SUF>\", \"eot_token\": \"\\u2581<EOT>\","
     "\"fill_token\": \"<FILL_ME>\"}",
     .keeps_unk = true, .postprocessing = POSTPROCESS_BOS},
};

static bool is(const json_t *value, const char *word) {
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

/* ---- What the file has ---- */

typedef struct {
    bool byte_level, sentencepiece, nfc;
    bool others; /* stages of neither kind */
    prepend_scheme prefix;
} file_stages;

static void inspect_stages(const json_t *stage, file_stages *found) {
    const json_t *type = spec_get(stage, "type"), *list = spec_get(stage, "normalizers");
    if (is(type, "Sequence")) {
        if (!list) list = spec_get(stage, "pretokenizers");
        for (size_t i = 0; i < json_array_size(list); i++)
            inspect_stages(json_array_get(list, i), found);
        return;
    }
    bool byte_level = is(type, "ByteLevel"), prepends = is(type, "Prepend");
    bool metaspace = is(type, "Metaspace"), nfc = is(type, "NFC");
    bool marks =
        metaspace || (is(type, "Replace") && is(spec_get(stage, "content"), "\xE2\x96\x81"));
    found->byte_level |= byte_level;
    found->sentencepiece |= marks;
    found->nfc |= nfc;
    found->others |= stage && !byte_level && !marks && !prepends && !nfc;
    const json_t *scheme = spec_get(stage, "prepend_scheme");
    if ((byte_level || metaspace || prepends) &&
        !json_is_false(spec_get(stage, "add_prefix_space")) && !is(scheme, "never"))
        found->prefix = is(scheme, "first") ? PREPEND_FIRST : PREPEND_ALWAYS;
}

/* Whether the file's stages are of the same kind as the class's. */
static bool is_of_class(const file_stages *file, const tokenizer_class *class) {
    return !file->others && file->byte_level == class->byte_level &&
           file->sentencepiece != class->byte_level && (!file->nfc || strstr(class->stages, "NFC"));
}

/* ---- What the settings ask for ---- */

static const tokenizer_class *class_named(const char *name) {
    span given = span_of(name);
    if (given.length > 4 && span_is(span_from(given, given.length - 4), "Fast")) given.length -= 4;
    if (span_is(given, "PreTrainedTokenizer") || span_is(given, "BloomTokenizer"))
        return &classes[GENERIC];
    for (int i = 0; i < COUNT_OF(classes); i++)
        if (span_is(given, classes[i].name)) return &classes[i];
    return &classes[OTHER];
}

/* `named` is the class that the settings name, or NULL. As in transformers, that name is ignored
 * for Mistral and Qwen2 models. */
static const tokenizer_class *choose(const tokenizer_class *named, const json_t *family,
                                     const file_stages *file) {
    if (is(family, "mistral")) return &classes[GENERIC];
    if (is(family, "qwen2") || (!named && is(family, "qwen3"))) return &classes[QWEN2];
    if (!named) return &classes[is(family, "gpt2") ? GPT2 : GENERIC];
    return named == &classes[LLAMA] && file->byte_level ? &classes[GENERIC] : named;
}

static prepend_scheme wanted_prefix(const tokenizer_class *class, settings_file *settings) {
    const char *key = "add_prefix_space";
    bool wanted = settings_value(settings->root, key)
                      ? settings_flag(settings, settings->root, key, false)
                      : !class->byte_level;
    if (!wanted) return PREPEND_NEVER;
    bool always = class->byte_level ||
                  (class->reads_legacy && settings_flag(settings, settings->root, "legacy", false));
    return always ? PREPEND_ALWAYS : PREPEND_FIRST;
}

/* ---- Rewriting the file ---- */

static json_t *last_stage(const json_t *section, const char *list_name) {
    const json_t *list = json_object_get(section, list_name);
    return json_array_get(list, json_array_size(list) - 1);
}

static bool rebuild(json_t *root, const tokenizer_class *class, prepend_scheme prefix) {
    json_t *stages = json_loads(class->stages, 0, NULL), *model = json_object_get(root, "model");
    json_t *prefix_stage = last_stage(json_object_get(stages, "pre_tokenizer"), "pretokenizers");
    json_t *options = json_pack("{sb sb sn sn sn sn}", "byte_fallback", !class->byte_level,
                                "fuse_unk", !class->byte_level, "ignore_merges", "dropout",
                                "continuing_subword_prefix", "end_of_word_suffix");
    int failed =
        json_object_set(prefix_stage, "add_prefix_space", json_boolean(prefix != PREPEND_NEVER));
    if (prefix == PREPEND_FIRST)
        failed |= json_object_set_new(prefix_stage, "prepend_scheme", json_string("first"));
    if (prefix == PREPEND_NEVER && class->reads_legacy)
        failed |= json_object_set_new(last_stage(json_object_get(stages, "decoder"), "decoders"),
                                      "start", json_integer(0));
    if (!class->keeps_unk) json_object_del(model, "unk_token");
    if (json_is_object(model)) failed |= json_object_update(model, options);
    failed |= json_object_update(root, stages);
    json_decref(options);
    json_decref(stages);
    return !failed;
}

/* Mistral's larger tokenizers were published with a wrong pre-tokenizer pattern. This replaces it
 * if the settings ask. */
static void fix_mistral_regex(json_t *root, size_t vocabulary, settings_file *settings,
                              const json_t *config) {
    static const char words[] =
        "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]*[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]+|"
        "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]+[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]*|"
        "\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
    const char *key = "fix_mistral_regex";
    const char *version = json_string_value(json_object_get(config, "transformers_version"));
    if (!settings_flag(settings, settings->root, key, false) || vocabulary <= 100000 ||
        !is(json_object_get(config, "model_type"), "mistral") ||
        (version && strtol(version, NULL, 10) >= 5))
        return;
    json_t *list = json_object_get(json_object_get(root, "pre_tokenizer"), "pretokenizers");
    if (!json_array_size(list))
        settings_fail(settings, PLI_ERROR_UNSUPPORTED, "%s needs a Sequence of pre-tokenizers",
                      key);
    else if (json_array_set_new(list, 0,
                                json_pack("{ss ss s{ss}}", "type", "Split", "behavior", "Isolated",
                                          "pattern", "Regex", words)) != 0)
        settings_fail(settings, PLI_ERROR_MEMORY, "out of memory");
}

const tokenizer_class *tokenizer_class_apply(json_t *root, size_t vocabulary,
                                             settings_file *settings, const json_t *config) {
    file_stages file = {.prefix = PREPEND_NEVER};
    inspect_stages(spec_get(root, "normalizer"), &file);
    inspect_stages(spec_get(root, "pre_tokenizer"), &file);
    const char *key = "tokenizer_class", *in_config = json_string_value(spec_get(config, key));
    const char *name = settings_string(settings, settings->root, key, in_config ? in_config : "");
    const tokenizer_class *named = *name ? class_named(name) : NULL;
    const tokenizer_class *class = choose(named, spec_get(config, "model_type"), &file);
    const json_t *space = settings_value(settings->root, "add_prefix_space");
    if (class == &classes[OTHER] && space && json_is_true(space) != (file.prefix != PREPEND_NEVER))
        settings_fail(settings, PLI_ERROR_UNSUPPORTED,
                      "add_prefix_space is %s, unlike in tokenizer.json, and the tokenizer_class "
                      "%.100s is not implemented",
                      json_text_describe(space).text, name);
    fix_mistral_regex(root, vocabulary, settings, config);
    if (!class->stages) return class;
    prepend_scheme prefix = wanted_prefix(class, settings);
    bool asked = space || (class->reads_legacy && settings_value(settings->root, "legacy"));
    /* The file's stages are kept below, unless the settings ask for another prefix. */
    if (!asked || prefix == file.prefix) {
        if (named == &classes[GENERIC]) return named;
        if (!is_of_class(&file, class)) return class;
    }
    if (!rebuild(root, class, prefix)) settings_fail(settings, PLI_ERROR_MEMORY, "out of memory");
    return class;
}
