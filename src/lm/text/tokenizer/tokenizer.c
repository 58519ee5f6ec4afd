/* The public tokenizer: loads the stages of a tokenizer.json, and runs them in order. */
#include "base/file.h"
#include "lm/text/template/chat_template.h"
#include "lm/text/tokenizer/added.h"
#include "lm/text/tokenizer/configure.h"
#include "lm/text/tokenizer/decoder.h"
#include "lm/text/tokenizer/loading.h"
#include "lm/text/tokenizer/postprocessor.h"
#include "lm/text/tokenizer/special_tokens.h"

enum { MAX_FILE_MIB = 512 };

struct pli_tokenizer {
    arena memory;
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    bpe_model model;
    postprocessor postprocessor;
    decoder decoder;
    chat_template chat;
    tokenizer_extras extras;
};

/* ---- Loading ---- */

/* "truncation" and "padding" are left unread, as transformers turns both off unless asked. */
static pli_status load_stages(pli_tokenizer *tokenizer, const tokenizer_document *document) {
    const json_t *root = document->root;
    arena *memory = &tokenizer->memory;
    TRY(spec_within("model", bpe_load(&tokenizer->model, document, memory)));
    TRY(normalizer_load(&tokenizer->normalizer, root, memory));
    TRY(added_load(&tokenizer->added, root, &tokenizer->model, &tokenizer->normalizer, memory));
    TRY(pretokenizer_load(&tokenizer->pretokenizer, root, memory));
    TRY(postprocessor_load(&tokenizer->postprocessor, root, memory));
    return decoder_load(&tokenizer->decoder, root, memory);
}

static pli_status check_length(const char *path, uint64_t bytes) {
    if (bytes <= (uint64_t)MAX_FILE_MIB << 20) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s: the file is larger than %d MiB", path, MAX_FILE_MIB);
}

static span named_token(const pli_tokenizer *tokenizer, const char *role) {
    const json_t *text = json_object_get(tokenizer->extras.named_tokens, role);
    return (span){json_string_value(text), json_string_length(text)};
}

static pli_status read_document(pli_tokenizer *tokenizer, const char *path, text_buffer *file,
                                tokenizer_document *document, const model_files *settings) {
    TRY(spec_within(path, tokenizer_document_parse(document, file)));
    if (settings) TRY(tokenizer_configure(document, settings, &tokenizer->extras));
    TRY(spec_within(path, load_stages(tokenizer, document)));
    int32_t bos = tokenizer_added_id(tokenizer, named_token(tokenizer, "bos_token"));
    if (!tokenizer->extras.adds_bos || bos == NO_TOKEN) return PLI_OK;
    return pli_tokens_append(&tokenizer->postprocessor.before, &bos, 1);
}

/* Frees the file. `settings` may be NULL. */
static pli_tokenizer *load(const char *path, text_buffer *file, pli_status status,
                           const model_files *settings) {
    tokenizer_document document = {0};
    pli_tokenizer *tokenizer = status == PLI_OK ? mem_zeroed(1, sizeof *tokenizer) : NULL;
    if (tokenizer && read_document(tokenizer, path, file, &document, settings) != PLI_OK) {
        pli_tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    tokenizer_document_free(&document);
    text_free(file);
    return tokenizer;
}

/* Frees the tokenizer if the template fails to load. */
static pli_tokenizer *add_chat_template(pli_tokenizer *tokenizer, const model_files *files) {
    if (!tokenizer) return NULL;
    pli_status status = chat_template_load(&tokenizer->chat, files);
    json_t *named = tokenizer->extras.named_tokens;
    if (status == PLI_OK && named && json_object_update(tokenizer->chat.special_tokens, named) != 0)
        status = mem_fail(sizeof *named);
    if (status == PLI_OK) return tokenizer;
    pli_tokenizer_free(tokenizer);
    return NULL;
}

pli_tokenizer *tokenizer_load_file(const model_files *files, const char *name, bool configured) {
    arena memory = {0};
    text_buffer file = {0};
    const char *path = folder_path(&memory, files->folder, name);
    pli_status status = !path         ? PLI_ERROR_MEMORY
                        : files->held ? model_files_read(files, path, &file)
                                      : file_read_within(path, MAX_FILE_MIB, &file);
    if (status == PLI_OK) status = check_length(path, file.length);
    pli_tokenizer *tokenizer = load(path, &file, status, configured ? files : NULL);
    arena_free(&memory);
    return add_chat_template(tokenizer, files);
}

pli_tokenizer *tokenizer_load_configured(const model_files *files) {
    return tokenizer_load_file(files, "tokenizer.json", true);
}

pli_tokenizer *tokenizer_load_unconfigured(const model_files *files) {
    return tokenizer_load_file(files, "tokenizer.json", false);
}

pli_tokenizer *tokenizer_load_text(text_buffer *file, const model_files *templates) {
    return add_chat_template(load(templates->folder, file, buffer_status(file), NULL), templates);
}

pli_tokenizer *pli_tokenizer_load_bytes(const char *name, const void *bytes, size_t length) {
    if (!name || !bytes) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_load_bytes: an argument is NULL");
        return NULL;
    }
    if (check_length(name, length) != PLI_OK) return NULL;
    text_buffer file = {0};
    text_append(&file, bytes, length);
    return load(name, &file, buffer_status(&file), NULL);
}

chat_template *tokenizer_chat_template(const pli_tokenizer *tokenizer) {
    return (chat_template *)&tokenizer->chat;
}

const added_token *tokenizer_added_token(const pli_tokenizer *tokenizer, int32_t id) {
    return added_with_id(&tokenizer->added, id);
}

int32_t tokenizer_added_id(const pli_tokenizer *tokenizer, span text) {
    const added_token *token =
        text.length ? map_get(&tokenizer->added.by_content, text.bytes, text.length) : NULL;
    return token ? token->id : NO_TOKEN;
}

const postprocessor *tokenizer_frame(const pli_tokenizer *tokenizer) {
    return &tokenizer->postprocessor;
}

void pli_tokenizer_free(pli_tokenizer *tokenizer) {
    if (!tokenizer) return;
    chat_template_free(&tokenizer->chat);
    json_decref(tokenizer->extras.named_tokens);
    normalizer_free(&tokenizer->normalizer);
    pretokenizer_free(&tokenizer->pretokenizer);
    postprocessor_free(&tokenizer->postprocessor);
    decoder_free(&tokenizer->decoder);
    arena_free(&tokenizer->memory);
    mem_free(tokenizer);
}

/* ---- Encoding ---- */

/* Everything that one call writes to is here, so that threads can share the tokenizer. */
typedef struct {
    const pli_tokenizer *tokenizer;
    pli_tokens *tokens;
    text_buffer normalized[2];
    pattern_scratch patterns;
    word_splitter splitter;
    bpe_scratch merging;
} encoding;

static pli_status encode_word(void *context, span word) {
    encoding *call = context;
    return bpe_encode(&call->tokenizer->model, word, &call->merging, call->tokens);
}

static pli_status encode_around(encoding *call, const added_set *set, piece text,
                                pli_status (*encode_gap)(encoding *, piece)) {
    for (added_match match = {.skips_special = call->tokenizer->extras.split_special};;) {
        added_next(set, text.text, &match);
        TRY(encode_gap(call, piece_slice(text, match.gap_start, match.gap_end)));
        if (!match.token) return PLI_OK;
        TRY(pli_tokens_append(call->tokens, &match.token->id, 1));
    }
}

static pli_status encode_normalized(encoding *call, piece text) {
    return word_splitter_run(&call->splitter, text);
}

static pli_status encode_raw(encoding *call, piece text) {
    TRY(normalizer_run(&call->tokenizer->normalizer, &text, call->normalized, &call->patterns));
    return encode_around(call, &call->tokenizer->added.normalized, text, encode_normalized);
}

static pli_status encode_text(encoding *call, span text, bool post_process) {
    const postprocessor *frame = &call->tokenizer->postprocessor;
    piece whole = {text, text.length ? utf8_width(text.bytes[0]) : 0};
    if (post_process) TRY(pli_tokens_append(call->tokens, frame->before.ids, frame->before.count));
    TRY(encode_around(call, &call->tokenizer->added.raw, whole, encode_raw));
    if (post_process) TRY(pli_tokens_append(call->tokens, frame->after.ids, frame->after.count));
    return PLI_OK;
}

pli_status pli_tokenizer_encode(const pli_tokenizer *tokenizer, const char *text, size_t length,
                                bool post_process, pli_tokens *tokens) {
    if (!tokenizer || !tokens || (length && !text))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tokenizer_encode: an argument is NULL");
    span input = {length ? text : "", length};
    size_t valid = utf8_valid_length(input), count_before = tokens->count;
    if (valid < length)
        return FAIL(PLI_ERROR_FORMAT, "the text has invalid UTF-8 at byte %zu (0x%02X)", valid,
                    (uint8_t)input.bytes[valid]);
    span fill = tokenizer->extras.infills ? named_token(tokenizer, "fill_token") : (span){0};
    if (fill.length && memmem(input.bytes, length, fill.bytes, fill.length))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "the text has the fill_token %.*s, and infilling is not implemented",
                    SPAN_SHOWN(fill));
    encoding call = {.tokenizer = tokenizer,
                     .tokens = tokens,
                     .splitter = {.stages = &tokenizer->pretokenizer,
                                  .patterns = &call.patterns,
                                  .take_word = encode_word,
                                  .context = &call}};
    pli_status status = encode_text(&call, input, post_process);
    if (status != PLI_OK) tokens->count = count_before;
    text_free(&call.normalized[0]);
    text_free(&call.normalized[1]);
    pattern_scratch_free(&call.patterns);
    word_splitter_free(&call.splitter);
    bpe_scratch_free(&call.merging);
    return status;
}

/* ---- Decoding ---- */

struct pli_detokenizer {
    const pli_tokenizer *tokenizer;
    decoder_stream stream;
    bool keep_special;
};

pli_detokenizer *pli_detokenizer_new(const pli_tokenizer *tokenizer) {
    if (!tokenizer) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_detokenizer_new: the tokenizer is NULL");
        return NULL;
    }
    pli_detokenizer *detokenizer = mem_zeroed(1, sizeof *detokenizer);
    if (!detokenizer) return NULL;
    detokenizer->tokenizer = tokenizer;
    detokenizer->stream.stages = &tokenizer->decoder;
    return detokenizer;
}

void pli_detokenizer_keep_special(pli_detokenizer *detokenizer) {
    if (detokenizer) detokenizer->keep_special = true;
}

void pli_detokenizer_free(pli_detokenizer *detokenizer) {
    if (!detokenizer) return;
    decoder_stream_free(&detokenizer->stream);
    mem_free(detokenizer);
}

/* NULL for a token that gives no text. */
static const span *text_of_id(const pli_tokenizer *tokenizer, int32_t id, bool keep_special) {
    const added_token *added = added_with_id(&tokenizer->added, id);
    if (added) return added->special && !keep_special ? NULL : &added->text;
    const bpe_model *model = &tokenizer->model;
    return id < model->id_count && model->texts[id].bytes ? &model->texts[id] : NULL;
}

static pli_status decode(decoder_stream *stream, const span *token, const char **text,
                         size_t *length) {
    TRY(decoder_stream_push(stream, token));
    *text = text_string(&stream->output);
    *length = stream->output.length;
    return PLI_OK;
}

pli_status pli_detokenizer_push(pli_detokenizer *detokenizer, int32_t id, const char **text,
                                size_t *length) {
    if (!detokenizer || !text || !length)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_detokenizer_push: an argument is NULL");
    if (id < 0) return FAIL(PLI_ERROR_ARGUMENT, "token id %d is negative", id);
    const span *token = text_of_id(detokenizer->tokenizer, id, detokenizer->keep_special);
    if (token) return decode(&detokenizer->stream, token, text, length);
    *text = "";
    *length = 0;
    return PLI_OK;
}

pli_status pli_detokenizer_finish(pli_detokenizer *detokenizer, const char **text, size_t *length) {
    if (!detokenizer || !text || !length)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_detokenizer_finish: an argument is NULL");
    return decode(&detokenizer->stream, NULL, text, length);
}
