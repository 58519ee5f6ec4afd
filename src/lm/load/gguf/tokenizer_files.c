/* Writing the tokenizer.json that a GGUF file's metadata stands for. It is written as text, since a
 * tree with a node for each token and merge would take several times the memory. */
#include "lm/load/gguf/tokenizer_files.h"

#include "base/error.h"
#include "lm/common/unicode.h"
#include "lm/common/words.h"
#include "lm/load/gguf/merges.h"
#include "lm/load/gguf/parts.h"
#include "lm/load/gguf/pretokenizers.h"

#define SPACE_MARK "\"\u2581\""
#define NFC "{\"type\": \"NFC\"}"
#define PREPEND "{\"type\": \"Prepend\", \"prepend\": " SPACE_MARK "}"
#define BYTE_LEVEL                                                                     \
    "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, " \
    "\"use_regex\": false}"

typedef struct {
    const gguf_vocabulary *vocabulary;
    settings_file *metadata;
    const gguf_pretokenizer *pretokenizer; /* NULL for SentencePiece */
    text_buffer *out;
} writer;

/* ---- JSON ---- */

static void quote(text_buffer *out, span text) {
    text_add(out, "\"");
    size_t plain = 0;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t byte = (uint8_t)text.bytes[i];
        if (byte >= ' ' && byte != '"' && byte != '\\') continue;
        text_append(out, text.bytes + plain, i - plain);
        text_printf(out, byte < ' ' ? "\\u%04x" : "\\%c", byte);
        plain = i + 1;
    }
    span_append(out, span_from(text, plain));
    text_add(out, "\"");
}

/* Adds a comma, unless a list or an object has just begun. */
static void next_item(text_buffer *out) {
    if (out->length && !strchr("[{", out->bytes[out->length - 1])) text_add(out, ",");
}

static const char *boolean(bool value) { return value ? "true" : "false"; }

static bool flag(const writer *work, const char *key, bool absent) {
    return settings_flag(work->metadata, work->metadata->root, key, absent);
}

static void refuse_if_set(const writer *work, const char *key) {
    if (flag(work, key, false))
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s is not implemented", key);
}

/* ---- What the metadata does not record, and the architecture implies ---- */

static bool is_architecture(const writer *work, const char *name) {
    const char *found =
        json_string_value(json_object_get(work->metadata->root, "general.architecture"));
    return found && strcmp(found, name) == 0;
}

/* Phi-3 puts a space before the text and after every added token. */
static bool is_phi3(const writer *work) {
    return !work->pretokenizer && is_architecture(work, "phi3");
}

/* Its added tokens, all but three, take the white space that follows them. */
static bool strips_right(const writer *work, span token) {
    return is_phi3(work) && !span_among(token, "<unk> <s> <|endoftext|>");
}

/* SmolLM3 has Llama 3's tokenizer, under the name of a pre-tokenizer that uses every merge. */
static bool ignores_merges(const writer *work) {
    return work->pretokenizer &&
           (work->pretokenizer->ignore_merges || is_architecture(work, "smollm3"));
}

/* ---- The stages around the model ---- */

static void write_added_tokens(const writer *work) {
    text_add(work->out, "\"added_tokens\": [");
    for (int id = 0; id < work->vocabulary->count; id++) {
        const gguf_token *token = &work->vocabulary->tokens[id];
        bool special = token->type == TOKEN_CONTROL || token->type == TOKEN_UNKNOWN;
        if (!token->text.length || (!special && token->type != TOKEN_USER_DEFINED)) continue;
        next_item(work->out);
        text_printf(work->out, "\n{\"id\": %d, \"content\": ", id);
        quote(work->out, token->text);
        text_printf(work->out,
                    ", \"single_word\": false, \"lstrip\": false, \"rstrip\": %s, "
                    "\"normalized\": false, \"special\": %s}",
                    boolean(strips_right(work, token->text)), boolean(special));
    }
    text_add(work->out, "],\n");
}

static void write_normalizer(const writer *work) {
    refuse_if_set(work, TOKENIZER_KEY("remove_extra_whitespaces"));
    refuse_if_set(work, TOKENIZER_KEY("normalizer.lowercase"));
    refuse_if_set(work, TOKENIZER_KEY("normalizer.strip_accents"));
    bool nfc =
        flag(work, TOKENIZER_KEY("normalizer.nfc"), work->pretokenizer && work->pretokenizer->nfc);
    bool prepends = is_phi3(work) && flag(work, TOKENIZER_KEY("add_space_prefix"), true);
    text_add(work->out, "\"normalizer\": ");
    if (nfc && prepends)
        text_add(work->out, "{\"type\": \"Sequence\", \"normalizers\": [" NFC ", " PREPEND "]}");
    else
        text_add(work->out, nfc ? NFC : prepends ? PREPEND : "null");
    text_add(work->out, ",\n");
}

static void write_byte_level_stages(const writer *work) {
    refuse_if_set(work, TOKENIZER_KEY("add_space_prefix"));
    text_add(work->out, "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [");
    for (int i = 0; i < MAX_SPLIT_PATTERNS && work->pretokenizer->patterns[i]; i++) {
        text_add(work->out, "{\"type\": \"Split\", \"pattern\": {\"Regex\": ");
        quote(work->out, span_of(work->pretokenizer->patterns[i]));
        text_add(work->out, "}, \"behavior\": \"Isolated\", \"invert\": false}, ");
    }
    text_add(work->out, BYTE_LEVEL "]},\n\"decoder\": " BYTE_LEVEL ",\n");
}

/* As in transformers' LlamaTokenizer, a space goes before the text but not after an added token. */
static void write_sentencepiece_stages(const writer *work) {
    const char *scheme = settings_string(work->metadata, work->metadata->root,
                                         TOKENIZER_KEY("metaspace.prepend_scheme"), "first");
    if (!flag(work, TOKENIZER_KEY("add_space_prefix"), true)) scheme = "never";
    if (strcmp(scheme, "first") != 0 && strcmp(scheme, "never") != 0 &&
        strcmp(scheme, "always") != 0)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      TOKENIZER_KEY("metaspace.prepend_scheme") " \"%.100s\" is not implemented",
                      scheme);
    text_printf(work->out,
                "\"pre_tokenizer\": {\"type\": \"Metaspace\", \"replacement\": " SPACE_MARK
                ", \"prepend_scheme\": \"%s\", \"split\": false},\n"
                "\"decoder\": {\"type\": \"Sequence\", \"decoders\": [{\"type\": \"Replace\", "
                "\"pattern\": {\"String\": " SPACE_MARK "}, \"content\": \" \"}, "
                "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}, {\"type\": \"Strip\", "
                "\"content\": \" \", \"start\": %d, \"stop\": 0}]},\n",
                scheme, strcmp(scheme, "never") != 0);
}

/* The id to add, or -1. */
static int id_to_add(const writer *work, const char *key, bool usually, int id) {
    if (id < 0 && flag(work, key, false))
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s is true, but no id is given for it",
                      key);
    return flag(work, key, usually) ? id : -1;
}

static void write_template_items(text_buffer *out, const char *text, const int ids[2]) {
    const char *const format = "{\"%s\": {\"id\": \"%s\", \"type_id\": 0}}";
    for (int i = 0; i < 3; i++) {
        if (i != 1 && ids[i / 2] < 0) continue;
        next_item(out);
        text_printf(out, format, i == 1 ? "Sequence" : "SpecialToken",
                    (const char *[]){"bos", text, "eos"}[i]);
    }
}

static void write_post_processor(const writer *work) {
    const gguf_vocabulary *vocabulary = work->vocabulary;
    text_buffer *out = work->out;
    bool usually_bos = !work->pretokenizer || work->pretokenizer->add_bos;
    int ids[2] = {id_to_add(work, TOKENIZER_KEY("add_bos_token"), usually_bos, vocabulary->bos)};
    ids[1] = id_to_add(work, TOKENIZER_KEY("add_eos_token"), false, vocabulary->eos);
    text_add(out, "\"post_processor\": {\"type\": \"TemplateProcessing\", \"single\": [");
    write_template_items(out, "A", ids);
    text_add(out, "], \"pair\": [");
    write_template_items(out, "A", ids);
    write_template_items(out, "B", ids);
    text_add(out, "], \"special_tokens\": {");
    for (int i = 0; i < 2; i++) {
        if (ids[i] < 0) continue;
        const char *name = i ? "eos" : "bos";
        next_item(out);
        text_printf(out, "\"%s\": {\"id\": \"%s\", \"ids\": [%d], \"tokens\": [", name, name,
                    ids[i]);
        quote(out, vocabulary->tokens[ids[i]].text);
        text_add(out, "]}");
    }
    text_add(out, "}},\n");
}

/* ---- The model ---- */

static void write_merge(void *out, span left, span right) {
    next_item(out);
    text_add(out, "\n[");
    quote(out, left);
    text_add(out, ",");
    quote(out, right);
    text_add(out, "]");
}

/* Unused tokens only pad the list to the embedding's size. They are left out, so they are never
 * encoded and decode to nothing. */
static pli_status write_model(const writer *work) {
    const gguf_vocabulary *vocabulary = work->vocabulary;
    text_buffer *out = work->out;
    text_printf(out,
                "\"model\": {\"type\": \"BPE\", \"byte_fallback\": %s, \"fuse_unk\": %s, "
                "\"ignore_merges\": %s, ",
                boolean(!work->pretokenizer), boolean(!work->pretokenizer),
                boolean(ignores_merges(work)));
    if (!work->pretokenizer && vocabulary->unknown >= 0) {
        text_add(out, "\"unk_token\": ");
        quote(out, vocabulary->tokens[vocabulary->unknown].text);
        text_add(out, ", ");
    }
    text_add(out, "\"vocab\": {");
    for (int id = 0; id < vocabulary->count; id++) {
        const gguf_token *token = &vocabulary->tokens[id];
        if (token->type == TOKEN_UNUSED || !token->text.length) continue;
        next_item(out);
        text_add(out, "\n");
        quote(out, token->text);
        text_printf(out, ":%d", id);
    }
    text_add(out, "},\n\"merges\": [");
    TRY((work->pretokenizer ? gguf_merges_listed : gguf_merges_from_scores)(vocabulary, write_merge,
                                                                            out));
    text_add(out, "]}");
    return PLI_OK;
}

/* ---- tokenizer_config.json ---- */

static bool fits_settings(span text) {
    return utf8_valid_length(text) == text.length && !memchr(text.bytes, '\0', text.length);
}

/* The result's bytes are NULL if the file has no such template. */
static span read_template(const writer *work, const char *key) {
    const json_t *value = json_object_get(work->metadata->root, key);
    if (!value) return (span){0};
    span source = {settings_string(work->metadata, work->metadata->root, key, NULL),
                   json_string_length(value)};
    if (!fits_settings(source))
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s is not UTF-8 text", key);
    return source;
}

static void write_settings(const writer *work, text_buffer *out) {
    const gguf_vocabulary *vocabulary = work->vocabulary;
    const struct {
        const char *role;
        int id;
    } roles[] = {{"bos", vocabulary->bos},
                 {"eos", vocabulary->eos},
                 {"unk", vocabulary->unknown},
                 {"pad", vocabulary->padding}};
    text_add(out, "{\"tokenizer_class\": \"PreTrainedTokenizerFast\"");
    for (int i = 0; i < COUNT_OF(roles); i++) {
        if (roles[i].id < 0 || !fits_settings(vocabulary->tokens[roles[i].id].text)) continue;
        text_printf(out, ",\n\"%s_token\": ", roles[i].role);
        quote(out, vocabulary->tokens[roles[i].id].text);
    }
    span usual = read_template(work, "tokenizer.chat_template");
    span for_tools = read_template(work, "tokenizer.chat_template.tool_use");
    if (usual.bytes) text_add(out, ",\n\"chat_template\": ");
    if (usual.bytes && for_tools.bytes) {
        text_add(out, "[{\"name\": \"tool_use\", \"template\": ");
        quote(out, for_tools);
        text_add(out, "},\n{\"name\": \"default\", \"template\": ");
        quote(out, usual);
        text_add(out, "}]");
    } else if (usual.bytes) {
        quote(out, usual);
    }
    text_add(out, "}\n");
}

/* ---- Both files ---- */

static pli_status choose_pretokenizer(writer *work) {
    const char *kind = work->vocabulary->kind;
    if (strcmp(kind, "none") == 0)
        return FAIL(PLI_ERROR_IO, "%s has no tokenizer", work->metadata->path);
    if (strcmp(kind, "llama") == 0) return PLI_OK;
    if (strcmp(kind, "gpt2") != 0)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "the tokenizer \"%.100s\" is not implemented; Pliant has gpt2 and llama",
                      kind);
    const char *name =
        settings_string(work->metadata, work->metadata->root, TOKENIZER_KEY("pre"), "default");
    work->pretokenizer = gguf_pretokenizer_find(name);
    if (work->pretokenizer) return work->metadata->status;
    text_buffer known = {0};
    gguf_pretokenizer_list(&known);
    settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                  "the pre-tokenizer \"%.100s\" is not implemented; Pliant has %s", name,
                  text_string(&known));
    text_free(&known);
    return work->metadata->status;
}

static pli_status check_tokens(const writer *work) {
    if (work->vocabulary->count == 0)
        settings_fail(work->metadata, PLI_ERROR_FORMAT, TOKENIZER_KEY("tokens") " is missing");
    for (int id = 0; id < work->vocabulary->count; id++) {
        span text = work->vocabulary->tokens[id].text;
        if (utf8_valid_length(text) < text.length)
            settings_fail(work->metadata, PLI_ERROR_FORMAT, "token %d is not UTF-8 text", id);
    }
    return work->metadata->status;
}

pli_status gguf_tokenizer_files_write(gguf_tokenizer_files *files,
                                      const gguf_vocabulary *vocabulary) {
    writer work = {vocabulary, &vocabulary->file->metadata, .out = &files->tokenizer};
    TRY(choose_pretokenizer(&work));
    TRY(check_tokens(&work));
    text_add(work.out, "{\"version\": \"1.0\",\n");
    write_added_tokens(&work);
    write_normalizer(&work);
    (work.pretokenizer ? write_byte_level_stages : write_sentencepiece_stages)(&work);
    write_post_processor(&work);
    write_settings(&work, &files->settings);
    TRY(work.metadata->status);
    TRY(write_model(&work));
    text_add(work.out, "}\n");
    TRY(buffer_status(&files->tokenizer));
    return buffer_status(&files->settings);
}

pli_status gguf_tokenizer_files_read(gguf_tokenizer_files *files, const char *path) {
    gguf_parts parts;
    gguf_vocabulary vocabulary = {0};
    pli_status status = gguf_parts_open(&parts, &(model_files){.folder = path});
    if (status == PLI_OK) status = gguf_vocabulary_read(&vocabulary, parts.files[0]);
    if (status == PLI_OK) status = gguf_tokenizer_files_write(files, &vocabulary);
    gguf_vocabulary_free(&vocabulary);
    gguf_parts_close(&parts);
    return status;
}

void gguf_tokenizer_files_free(gguf_tokenizer_files *files) {
    text_free(&files->tokenizer);
    text_free(&files->settings);
}
