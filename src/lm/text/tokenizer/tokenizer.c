/* The public tokenizer: loads the stages of a tokenizer.json, and runs them in order. */
#include "base/file.h"
#include "base/options.h"
#include "lm/common/paths.h"
#include "lm/text/template/chat_template.h"
#include "lm/text/tokenizer/added.h"
#include "lm/text/tokenizer/configure.h"
#include "lm/text/tokenizer/decoder.h"
#include "lm/text/tokenizer/loading.h"
#include "lm/text/tokenizer/pairs.h"
#include "lm/text/tokenizer/special_tokens.h"
#include "lm/text/tokenizer/token_model.h"

enum { MAX_FILE_MIB = 512 };

struct pli_tokenizer {
    arena memory;
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    token_model model;
    postprocessor postprocessor;
    decoder decoder;
    chat_template chat;
    tokenizer_extras extras;
};

/* ---- Loading ---- */

static span named_token(const pli_tokenizer *tokenizer, const char *role) {
    const json_t *text = json_object_get(tokenizer->extras.named_tokens, role);
    return (span){json_string_value(text), json_string_length(text)};
}

static int32_t named_id(const pli_tokenizer *tokenizer, const char *role) {
    return role ? tokenizer_added_id(tokenizer, named_token(tokenizer, role)) : NO_TOKEN;
}

static pli_status load_stages(pli_tokenizer *tokenizer, const tokenizer_document *document) {
    const json_t *root = document->root;
    const tokenizer_class *class = tokenizer->extras.class;
    token_model *model = &tokenizer->model;
    arena *memory = &tokenizer->memory;
    TRY(spec_within("model", token_model_load(model, document, memory)));
    TRY(normalizer_load(&tokenizer->normalizer, root, memory));
    TRY(added_load(&tokenizer->added, root, &model->vocab, &tokenizer->normalizer, memory));
    TRY(pretokenizer_load(&tokenizer->pretokenizer, root, memory));
    if (class && class->shape)
        TRY(postprocessor_from_shape(&tokenizer->postprocessor, class->shape,
                                     named_id(tokenizer, class->opening),
                                     named_id(tokenizer, class->closing)));
    else
        TRY(postprocessor_load(&tokenizer->postprocessor, root, memory));
    bool cleans_up = tokenizer->extras.cleans_up && model->type != MODEL_BPE;
    return decoder_load(&tokenizer->decoder, root, cleans_up, memory);
}

static pli_status check_length(const char *path, uint64_t bytes) {
    if (bytes <= (uint64_t)MAX_FILE_MIB << 20) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s: the file is larger than %d MiB", path, MAX_FILE_MIB);
}

/* Of the file's "truncation" and "padding", transformers keeps only the side to truncate. */
static pli_status read_document(pli_tokenizer *tokenizer, const char *path, text_buffer *file,
                                bool is_lines, tokenizer_document *document,
                                const model_files *settings) {
    TRY(spec_within(path, is_lines ? tokenizer_document_parse_lines(document, file)
                                   : tokenizer_document_parse(document, file)));
    const char *side =
        json_string_value(spec_get(spec_get(document->root, "truncation"), "direction"));
    tokenizer->extras.truncates_left = side && strcmp(side, "Left") == 0;
    if (settings) TRY(tokenizer_configure(document, settings, &tokenizer->extras));
    return spec_within(path, load_stages(tokenizer, document));
}

/* Frees the file. `settings` may be NULL, unless the file `is_lines` of a vocab.txt. */
static pli_tokenizer *load(const char *path, text_buffer *file, bool is_lines, pli_status status,
                           const model_files *settings) {
    tokenizer_document document = {0};
    pli_tokenizer *tokenizer = status == PLI_OK ? mem_zeroed(1, sizeof *tokenizer) : NULL;
    if (tokenizer &&
        read_document(tokenizer, path, file, is_lines, &document, settings) != PLI_OK) {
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
    bool is_lines = strcmp(name, VOCAB_LINES_FILE) == 0;
    pli_tokenizer *tokenizer =
        load(path, &file, is_lines, status, configured || is_lines ? files : NULL);
    arena_free(&memory);
    return add_chat_template(tokenizer, files);
}

static bool has_file(const model_files *files, const char *name) {
    char path[PATH_MAX];
    return path_print(path, "%s/%s", files->folder, name) == PLI_OK &&
           model_files_have(files, path);
}

const char *tokenizer_file_name(const model_files *files) {
    bool only_lines = !has_file(files, "tokenizer.json") && has_file(files, VOCAB_LINES_FILE);
    return only_lines ? VOCAB_LINES_FILE : "tokenizer.json";
}

pli_tokenizer *tokenizer_load_configured(const model_files *files) {
    return tokenizer_load_file(files, tokenizer_file_name(files), true);
}

pli_tokenizer *tokenizer_load_unconfigured(const model_files *files) {
    return tokenizer_load_file(files, "tokenizer.json", false);
}

pli_tokenizer *tokenizer_load_text(text_buffer *file, const model_files *templates) {
    return add_chat_template(load(templates->folder, file, false, buffer_status(file), NULL),
                             templates);
}

pli_tokenizer *pli_tokenizer_load_bytes(const char *name, const void *bytes, size_t length) {
    if (!name || !bytes) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_load_bytes: an argument is NULL");
        return NULL;
    }
    if (check_length(name, length) != PLI_OK) return NULL;
    text_buffer file = {0};
    text_append(&file, bytes, length);
    return load(name, &file, false, buffer_status(&file), NULL);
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

const added_tokens *tokenizer_added_tokens(const pli_tokenizer *tokenizer) {
    return &tokenizer->added;
}

const postprocessor *tokenizer_frame(const pli_tokenizer *tokenizer) {
    return &tokenizer->postprocessor;
}

size_t pli_tokenizer_max_length(const pli_tokenizer *tokenizer) {
    return tokenizer ? tokenizer->extras.max_length : 0;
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
    token_model_scratch scratch;
    bool lowercase;
    span mark; /* see tokenizer_encode_marked */
    text_buffer unmarked;
} encoding;

static pli_status encode_word(void *context, span word) {
    encoding *call = context;
    return token_model_encode(&call->tokenizer->model, word, &call->scratch, call->tokens);
}

/* A model may have special tokens among its own pieces. A word that it spells with one is encoded
 * again, a character at a time. */
static pli_status encode_ordinary_word(void *context, span word) {
    encoding *call = context;
    size_t first = call->tokens->count;
    TRY(encode_word(call, word));
    bool has_special = false;
    for (size_t i = first; i < call->tokens->count && !has_special; i++) {
        const added_token *added = added_with_id(&call->tokenizer->added, call->tokens->ids[i]);
        has_special = added && added->special &&
                      memmem(word.bytes, word.length, added->text.bytes, added->text.length);
    }
    if (!has_special) return PLI_OK;
    call->tokens->count = first;
    for (size_t width; word.length; word = span_from(word, width)) {
        width = utf8_width(*word.bytes);
        TRY(encode_word(call, (span){word.bytes, width}));
    }
    return PLI_OK;
}

static pli_status remove_marks(encoding *call, piece *text) {
    if (!call->mark.length) return PLI_OK;
    text_truncate(&call->unmarked, 0);
    span_append_without(&call->unmarked, text->text, call->mark);
    text->text = buffer_span(&call->unmarked);
    return buffer_status(&call->unmarked);
}

static pli_status encode_around(encoding *call, const added_set *set, piece text,
                                pli_status (*encode_gap)(encoding *, piece)) {
    added_match match = {.skips_special = call->tokenizer->extras.split_special,
                         .mark = call->mark};
    for (;;) {
        added_next(set, text.text, &match);
        TRY(encode_gap(call, piece_slice(text, match.gap_start, match.gap_end)));
        if (!match.token) return PLI_OK;
        TRY(pli_tokens_append(call->tokens, &match.token->id, 1));
    }
}

static pli_status encode_normalized(encoding *call, piece text) {
    if (call->tokenizer->added.has_normalized_special) TRY(remove_marks(call, &text));
    return word_splitter_run(&call->splitter, text);
}

static pli_status encode_raw(encoding *call, piece text) {
    const added_tokens *added = &call->tokenizer->added;
    if (!added->has_normalized_special) TRY(remove_marks(call, &text));
    TRY(normalizer_run(&call->tokenizer->normalizer, call->lowercase, &text, call->normalized,
                       &call->patterns));
    return encode_around(call, call->lowercase ? &added->lowered : &added->normalized, text,
                         encode_normalized);
}

static pli_status check_text(const pli_tokenizer *tokenizer, span text) {
    size_t valid = utf8_valid_length(text);
    if (valid < text.length)
        return FAIL(PLI_ERROR_FORMAT, "the text has invalid UTF-8 at byte %zu (0x%02X)", valid,
                    (uint8_t)text.bytes[valid]);
    const tokenizer_class *class = tokenizer->extras.class;
    span fill = class && class->infills ? named_token(tokenizer, "fill_token") : (span){0};
    if (fill.length && memmem(text.bytes, text.length, fill.bytes, fill.length))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "the text has the fill_token %.*s, and infilling is not implemented",
                    SPAN_SHOWN(fill));
    return PLI_OK;
}

/* Appends the ids of a text, with no post-processing. A failure may leave some of them. */
static pli_status encode_text(const pli_tokenizer *tokenizer, span text, bool lowercase, span mark,
                              pli_tokens *tokens) {
    if (!text.length) return PLI_OK;
    TRY(check_text(tokenizer, text));
    encoding call = {.tokenizer = tokenizer,
                     .tokens = tokens,
                     .splitter = {.stages = &tokenizer->pretokenizer,
                                  .patterns = &call.patterns,
                                  .take_word = mark.length ? encode_ordinary_word : encode_word,
                                  .context = &call},
                     .lowercase = lowercase,
                     .mark = mark};
    piece whole = {text, utf8_width(text.bytes[0])};
    pli_status status = encode_around(&call, &tokenizer->added.raw, whole, encode_raw);
    text_free(&call.normalized[0]);
    text_free(&call.normalized[1]);
    text_free(&call.unmarked);
    pattern_scratch_free(&call.patterns);
    word_splitter_free(&call.splitter);
    token_model_scratch_free(&call.scratch);
    return status;
}

pli_status tokenizer_encode_marked(const pli_tokenizer *tokenizer, span text, span mark,
                                   pli_tokens *tokens) {
    return encode_text(tokenizer, text, false, mark, tokens);
}

static pli_status encode_framed(const pli_tokenizer *tokenizer, span text, bool post_process,
                                pli_tokens *tokens) {
    const postprocessor *frame = &tokenizer->postprocessor;
    if (post_process) TRY(pli_tokens_append(tokens, frame->before.ids, frame->before.count));
    TRY(encode_text(tokenizer, text, false, (span){0}, tokens));
    if (post_process) TRY(pli_tokens_append(tokens, frame->after.ids, frame->after.count));
    return PLI_OK;
}

pli_status pli_tokenizer_encode(const pli_tokenizer *tokenizer, const char *text, size_t length,
                                bool post_process, pli_tokens *tokens) {
    if (!tokenizer || !tokens || (length && !text))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tokenizer_encode: an argument is NULL");
    pli_tokens before = *tokens;
    pli_status status = encode_framed(tokenizer, (span){text, length}, post_process, tokens);
    if (status == PLI_OK) return PLI_OK;
    tokens->count = before.count;
    if (!before.ids) pli_tokens_free(tokens); /* so that a refusal leaves nothing to free */
    return status;
}

pli_status tokenizer_encode_first(const pli_tokenizer *tokenizer, span text, bool lowercase,
                                  pli_tokens *first) {
    return encode_text(tokenizer, text, lowercase, (span){0}, first);
}

pli_status tokenizer_complete_pair(const pli_tokenizer *tokenizer, const pli_tokens *first,
                                   const span *second, const pli_pair_options *options,
                                   pli_tokens *ids, pli_tokens *types, size_t *full_length) {
    pair_layout layout = {.items = second ? &tokenizer->postprocessor.pair
                                          : &tokenizer->postprocessor.single,
                          .max_length = options->max_length,
                          .omits_special = options->no_post_process,
                          .truncates_left = tokenizer->extras.truncates_left,
                          .hides_types = tokenizer->extras.hides_types};
    pli_tokens texts[2] = {*first};
    pli_status status = PLI_OK;
    if (second)
        status = spec_within("the second text", encode_text(tokenizer, *second, options->lowercase,
                                                            (span){0}, &texts[1]));
    if (status == PLI_OK) status = pair_append(&layout, texts, ids, types, full_length);
    pli_tokens_free(&texts[1]);
    return status;
}

pli_status pli_tokenizer_encode_pair(const pli_tokenizer *tokenizer, const char *first,
                                     size_t first_length, const char *second, size_t second_length,
                                     const pli_pair_options *options, pli_tokens *ids,
                                     pli_tokens *types, size_t *full_length) {
    if (!tokenizer || !ids || (first_length && !first) || (second_length && !second))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tokenizer_encode_pair: an argument is NULL");
    if (ids == types)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tokenizer_encode_pair: ids and types are one list");
    pli_pair_options asked;
    TRY(options_read(&asked, sizeof asked, options, "pli_pair_options"));
    pli_tokens encoded = {0};
    pli_status status =
        tokenizer_encode_first(tokenizer, (span){first, first_length}, asked.lowercase, &encoded);
    if (status == PLI_OK)
        status = tokenizer_complete_pair(tokenizer, &encoded,
                                         second ? &(span){second, second_length} : NULL, &asked,
                                         ids, types, full_length);
    pli_tokens_free(&encoded);
    return status;
}

/* ---- Decoding ---- */

struct pli_detokenizer {
    const pli_tokenizer *tokenizer;
    decoder_stream stream;
    bool keep_special;
    const int32_t *kept;
    size_t kept_count;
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

void pli_detokenizer_keep_tokens(pli_detokenizer *detokenizer, const int32_t *ids, size_t count) {
    if (!detokenizer) return;
    detokenizer->kept = ids;
    detokenizer->kept_count = ids ? count : 0;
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
    const token_vocab *vocab = &tokenizer->model.vocab;
    return id < vocab->id_count && vocab->texts[id].bytes ? &vocab->texts[id] : NULL;
}

pli_status tokenizer_token_bytes(const pli_tokenizer *tokenizer, int32_t id, text_buffer *out) {
    const span *token = text_of_id(tokenizer, id, true);
    return token ? decoder_token_bytes(&tokenizer->decoder, *token, out) : PLI_OK;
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
    bool is_kept = detokenizer->keep_special;
    for (size_t i = 0; i < detokenizer->kept_count; i++) is_kept |= detokenizer->kept[i] == id;
    const span *token = text_of_id(detokenizer->tokenizer, id, is_kept);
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
