/* Choosing a tokenizer's class, and rewriting its stages.
 *
 * A BPE class's stages replace those of the file only if the file's are of the same kind, or if the
 * settings ask for a prefix that the file does not give. If a file has other stages, its model was
 * trained with them, so they stay. transformers 5 drops them, except for a list of models. A
 * WordPiece or Unigram class replaces the stages of any file that has its type of model. */
#include "lm/text/tokenizer/classes.h"

#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/text/tokenizer/pretokenizer.h"
#include "lm/text/tokenizer/spec.h"

#include <stdlib.h>

#define MARKER "\"\xE2\x96\x81\""

#define BYTE_LEVEL(normalizer, before)                                         \
    "{\"normalizer\": " normalizer ", \"decoder\": {\"type\": \"ByteLevel\"}," \
    "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [" before  \
    "\"type\": \"ByteLevel\"}]}}"

#define NFC "{\"type\": \"NFC\"}"

#define QWEN(letter, letters)                                                                     \
    BYTE_LEVEL(NFC, "{\"type\": \"Split\", \"behavior\": \"Isolated\", \"pattern\": {\"Regex\": " \
                    "\"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?" letter        \
                    "+|\\\\p{N}|"                                                                 \
                    " ?[^\\\\s" letters                                                           \
                    "\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+\"}},"     \
                    "{\"use_regex\": false,")

#define LETTER "\\\\p{L}"
#define LETTER_OR_MARK LETTER "\\\\p{M}"

#define UNMARK                                                                            \
    "{\"type\": \"Replace\", \"pattern\": {\"String\": " MARKER "}, \"content\": \" \"}," \
    "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}"

#define SENTENCEPIECE                                                                         \
    "{\"normalizer\": null, \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [" \
    "{\"type\": \"Metaspace\", \"replacement\": " MARKER ", \"split\": false}]},"             \
    "\"decoder\": {\"type\": \"Sequence\", \"decoders\": [" UNMARK                            \
    ", {\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}]}}"

#define GEMMA_STAGES                                                              \
    "{\"normalizer\": {\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, " \
    "\"content\": " MARKER "},"                                                   \
    "\"pre_tokenizer\": null, \"decoder\": {\"type\": \"Sequence\", \"decoders\": [" UNMARK "]}}"

#define WORDPIECE                                                                        \
    "{\"normalizer\": {\"type\": \"BertNormalizer\"}, \"pre_tokenizer\": {\"type\": "    \
    "\"BertPreTokenizer\"},"                                                             \
    "\"decoder\": {\"type\": \"WordPiece\", \"prefix\": \"##\"}, \"model\": {\"type\": " \
    "\"WordPiece\","                                                                     \
    "\"continuing_subword_prefix\": \"##\", \"max_input_chars_per_word\": 100}}"

#define METASPACE "{\"type\": \"Metaspace\", \"replacement\": " MARKER "}"
#define UNIGRAM                                                                    \
    "{\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [{\"type\": " \
    "\"WhitespaceSplit\"}," METASPACE "]}, \"decoder\": " METASPACE                \
    ", \"model\": {\"type\": \"Unigram\"}}"

#define END_OF_TEXT(role) "\"" role "_token\": \"<|endoftext|>\""
#define GPT_TOKENS END_OF_TEXT("bos") "," END_OF_TEXT("eos") "," END_OF_TEXT("unk")
#define LLAMA_TOKENS "\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": \"<unk>\""
#define QWEN_TOKENS END_OF_TEXT("eos") "," END_OF_TEXT("unk") "," END_OF_TEXT("pad")
#define BERT_TOKENS                                                                 \
    "\"unk_token\": \"[UNK]\", \"sep_token\": \"[SEP]\", \"pad_token\": \"[PAD]\"," \
    "\"cls_token\": \"[CLS]\", \"mask_token\": \"[MASK]\""
#define ROBERTA_TOKENS(unknown)                                                                 \
    "\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"sep_token\": \"</s>\", \"cls_token\": " \
    "\"<s>\","                                                                                  \
    "\"unk_token\": \"" unknown "\", \"pad_token\": \"<pad>\", \"mask_token\": \"<mask>\""
#define CLS_AND_SEP .opening = "cls_token", .closing = "sep_token"

static const template_shape bos_shape = {"<A", "<A|<B"}, eos_shape = {"A>", "A>B>"};

enum { GENERIC, OTHER, GPT2, QWEN2, QWEN3_5, LLAMA, GEMMA, BERT, MPNET, ROBERTA, XLM_ROBERTA, T5 };

static const tokenizer_class classes[] = {
    [GENERIC] = {"TokenizersBackend", NULL, "{}"},
    [OTHER] = {"", NULL, "{}", .gives_types = true},
    [GPT2] = {"GPT2Tokenizer", BYTE_LEVEL("null", "{"), "{" GPT_TOKENS "}", .byte_level = true},
    [QWEN2] = {"Qwen2Tokenizer", QWEN(LETTER, LETTER), "{" QWEN_TOKENS "}", .byte_level = true,
               .resets_special = true},
    [QWEN3_5] = {"Qwen3_5Tokenizer", QWEN("[" LETTER_OR_MARK "]", LETTER_OR_MARK),
                 "{" QWEN_TOKENS "}", .byte_level = true},
    [LLAMA] = {"LlamaTokenizer", SENTENCEPIECE, "{" LLAMA_TOKENS "}", .reads_legacy = true},
    [GEMMA] = {"GemmaTokenizer", GEMMA_STAGES,
               "{\"bos_token\": \"<bos>\", \"eos_token\": \"<eos>\", \"unk_token\": \"<unk>\","
               "\"pad_token\": \"<pad>\", \"mask_token\": \"<mask>\"}",
               .keeps_unk = true},
    [BERT] = {"BertTokenizer", WORDPIECE, "{" BERT_TOKENS "}", MODEL_WORDPIECE, .gives_types = true,
              .shape = &bert_shape, CLS_AND_SEP},
    [MPNET] = {"MPNetTokenizer", WORDPIECE, "{" ROBERTA_TOKENS("[UNK]") "}", MODEL_WORDPIECE,
               .shape = &roberta_shape, CLS_AND_SEP},
    [ROBERTA] = {"RobertaTokenizer", BYTE_LEVEL("null", "{"), "{" ROBERTA_TOKENS("<unk>") "}",
                 .byte_level = true, .shape = &roberta_shape, CLS_AND_SEP},
    [XLM_ROBERTA] = {"XLMRobertaTokenizer", UNIGRAM, "{" ROBERTA_TOKENS("<unk>") "}", MODEL_UNIGRAM,
                     .unknown_id = 3, .shape = &roberta_shape, .opening = "bos_token",
                     .closing = "eos_token"},
    [T5] = {"T5Tokenizer", UNIGRAM,
            "{\"eos_token\": \"</s>\", \"unk_token\": \"<unk>\", \"pad_token\": \"<pad>\"}",
            MODEL_UNIGRAM, .unknown_id = 2, .extra_ids = 100, .shape = &eos_shape,
            .closing = "eos_token"},
    {"DistilBertTokenizer", WORDPIECE, "{" BERT_TOKENS "}", MODEL_WORDPIECE, .shape = &bert_shape,
     CLS_AND_SEP},
    {"GPTNeoXTokenizer", BYTE_LEVEL(NFC, "{"), "{" GPT_TOKENS ", \"pad_token\": \"<|padding|>\"}",
     .byte_level = true, .shape = &plain_shape},
    {"CodeLlamaTokenizer", SENTENCEPIECE,
     "{" LLAMA_TOKENS ", \"prefix_token\": \"\\u2581<PRE>\", \"middle_token\": \"\\u2581<MID>\","
     "\"suffix_token\": \"\\u2581<SUF>\", \"eot_token\": \"\\u2581<EOT>\","
     "\"fill_token\": \"<FILL_ME>\"}",
     .keeps_unk = true, .infills = true, .shape = &bos_shape, .opening = "bos_token"},
};

/* The class for each model_type: if the settings name none, or if `always`, whatever they name. */
static const struct {
    const char *families;
    int class;
    bool always;
} family_classes[] = {
    {"mistral mixtral granite olmo2 phi3 modernbert", GENERIC, true},
    {"qwen2", QWEN2, true},
    {"qwen3_5", QWEN3_5, true},
    {"qwen3 qwen3_moe", QWEN2, false},
    {"qwen3_5_text", QWEN3_5, false},
    {"gpt2", GPT2, false},
    {"gemma gemma2 gemma3 gemma3_text", GEMMA, false},
    {"bert distilbert", BERT, false},
    {"mpnet", MPNET, false},
    {"roberta", ROBERTA, false},
    {"xlm-roberta", XLM_ROBERTA, false},
    {"t5", T5, false},
};

static bool is(const json_t *value, const char *word) {
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

/* ---- What the file has ---- */

typedef struct {
    bool byte_level, sentencepiece, nfc;
    bool others; /* stages of neither kind */
    prepend_scheme prefix;
    json_t *precompiled; /* the first stage of that type */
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
    if (!found->precompiled && is(type, "Precompiled")) found->precompiled = (json_t *)stage;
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

/* `named` is the class that the settings name, or NULL. */
static const tokenizer_class *choose(const tokenizer_class *named, const char *family,
                                     const file_stages *file) {
    for (int i = 0; family && i < COUNT_OF(family_classes); i++)
        if ((!named || family_classes[i].always) &&
            span_among(span_of(family), family_classes[i].families))
            return &classes[family_classes[i].class];
    return !named || (named == &classes[LLAMA] && file->byte_level) ? &classes[GENERIC] : named;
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

static bool rebuild_bpe(json_t *root, const tokenizer_class *class, prepend_scheme prefix) {
    json_t *stages = json_loads(class->stages, 0, NULL), *model = json_object_get(root, "model");
    json_t *prefix_stage = last_stage(json_object_get(stages, "pre_tokenizer"), "pretokenizers");
    json_t *options = json_pack("{sb sb sn sn sn sn}", "byte_fallback", !class->byte_level,
                                "fuse_unk", !class->byte_level, "ignore_merges", "dropout",
                                "continuing_subword_prefix", "end_of_word_suffix");
    int failed = 0;
    if (prefix_stage)
        failed |= json_object_set(prefix_stage, "add_prefix_space",
                                  json_boolean(prefix != PREPEND_NEVER));
    if (prefix_stage && prefix == PREPEND_FIRST)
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

static bool rebuild_wordpiece(json_t *root, const tokenizer_class *class, settings_file *settings) {
    static const char *const names[][2] = {{"do_lower_case", "lowercase"},
                                           {"strip_accents", "strip_accents"},
                                           {"tokenize_chinese_chars", "handle_chinese_chars"}};
    json_t *stages = json_loads(class->stages, 0, NULL);
    int failed = 0;
    for (int i = 0; i < COUNT_OF(names); i++)
        if (settings_value(settings->root, names[i][0]))
            failed |= json_object_set(
                json_object_get(stages, "normalizer"), names[i][1],
                json_boolean(settings_flag(settings, settings->root, names[i][0], false)));
    failed |= json_object_update(root, stages);
    json_decref(stages);
    return !failed;
}

/* Of the file's stages, only the precompiled normalizer stays. T5 always adds the prefix. */
static bool rebuild_unigram(json_t *root, const tokenizer_class *class, const file_stages *file,
                            settings_file *settings) {
    const char *key = "add_prefix_space";
    json_t *stages = json_loads(class->stages, 0, NULL);
    json_t *prefix =
        json_boolean(class == &classes[T5] || settings_flag(settings, settings->root, key, true));
    int failed = json_object_set(
        last_stage(json_object_get(stages, "pre_tokenizer"), "pretokenizers"), key, prefix);
    failed |= json_object_set(json_object_get(stages, "decoder"), key, prefix);
    failed |=
        json_object_set(stages, "normalizer", file->precompiled ? file->precompiled : json_null());
    failed |= json_object_set_new(json_object_get(stages, "model"), "unk_id",
                                  json_integer(class->unknown_id));
    failed |= json_object_update(root, stages);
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

static void check_memory(settings_file *settings, bool had_memory) {
    if (!had_memory) settings_fail(settings, PLI_ERROR_MEMORY, "out of memory");
}

/* The file's stages are kept if they are of another kind, unless the settings ask for another
 * prefix. Returns the class that is in effect. */
static const tokenizer_class *apply_bpe(json_t *root, const tokenizer_class *class,
                                        const tokenizer_class *named, const file_stages *file,
                                        settings_file *settings) {
    prepend_scheme prefix = wanted_prefix(class, settings);
    bool asked = settings_value(settings->root, "add_prefix_space") ||
                 (class->reads_legacy && settings_value(settings->root, "legacy"));
    if (!asked || prefix == file->prefix) {
        if (named == &classes[GENERIC]) return named;
        if (!is_of_class(file, class)) return class;
    }
    check_memory(settings, rebuild_bpe(root, class, prefix));
    return class;
}

/* A class cannot run a file with another type of model, so the file is used as it is. */
static const tokenizer_class *fit_to_model(const tokenizer_class *class,
                                           const tokenizer_document *document) {
    token_model_type type;
    bool fits = token_model_type_of(document, &type) == PLI_OK && type == class->model;
    return fits || !class->stages ? class : &classes[OTHER];
}

const tokenizer_class *tokenizer_class_apply(tokenizer_document *document, settings_file *settings,
                                             const json_t *config) {
    json_t *root = document->root;
    file_stages file = {.prefix = PREPEND_NEVER};
    inspect_stages(spec_get(root, "normalizer"), &file);
    inspect_stages(spec_get(root, "pre_tokenizer"), &file);
    const char *key = "tokenizer_class", *in_config = json_string_value(spec_get(config, key));
    const char *name = settings_string(settings, settings->root, key, in_config ? in_config : "");
    const char *family = json_string_value(spec_get(config, "model_type"));
    if (document->lacks_stages && !family) family = "bert";
    const tokenizer_class *named = *name ? class_named(name) : NULL;
    const tokenizer_class *class = fit_to_model(choose(named, family, &file), document);
    if (document->lacks_stages && !class->stages)
        settings_fail(settings, PLI_ERROR_UNSUPPORTED,
                      "there is no tokenizer.json, and reading vocab.txt is not implemented for "
                      "the %s %.100s",
                      *name ? key : "model_type", *name ? name : family);
    const json_t *space = settings_value(settings->root, "add_prefix_space");
    if (class == &classes[OTHER] && space && json_is_true(space) != (file.prefix != PREPEND_NEVER))
        settings_fail(settings, PLI_ERROR_UNSUPPORTED,
                      "add_prefix_space is %s, unlike in tokenizer.json, and the tokenizer_class "
                      "%.100s is not implemented",
                      json_text_describe(space).text, name);
    fix_mistral_regex(root, document->vocab_count, settings, config);
    if (!class->stages) return class;
    if (class->model == MODEL_BPE) return apply_bpe(root, class, named, &file, settings);
    document->read_by_class = true;
    check_memory(settings, class->model == MODEL_WORDPIECE
                               ? rebuild_wordpiece(root, class, settings)
                               : rebuild_unigram(root, class, &file, settings));
    return class;
}
