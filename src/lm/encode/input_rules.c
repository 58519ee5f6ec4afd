/* Tokenizing for an encoder, as sentence-transformers does. */
#include "lm/encode/input_rules.h"

#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/text/tokenizer/pairs.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <inttypes.h>

void encoder_row_free(encoder_row *row) {
    pli_tokens_free(&row->ids);
    pli_tokens_free(&row->types);
}

/* ---- Texts ---- */

static json_t *message_of(const input_rules *rules, const char *role, span text) {
    if (rules->chat != CHAT_STRUCTURED)
        return json_pack("{s:s,s:s%}", "role", role, "content", text.bytes, text.length);
    return json_pack("{s:s,s:[{s:s,s:s%}]}", "role", role, "content", "type", "text", "text",
                     text.bytes, text.length);
}

/* The prompt is the system's message. The texts of a pair have roles of their own. */
static pli_status render_chat(const input_rules *rules, span prompt, span first, const span *second,
                              text_buffer *out) {
    json_t *messages = json_array();
    bool failed =
        prompt.length && json_array_append_new(messages, message_of(rules, "system", prompt));
    failed |= json_array_append_new(messages, message_of(rules, second ? "query" : "user", first));
    failed |= second && json_array_append_new(messages, message_of(rules, "document", *second));
    json_t *chat = failed ? NULL : json_pack("{s:O}", "messages", messages);
    json_decref(messages);
    text_buffer json = {0};
    json_text_print(&json, chat, 0);
    json_decref(chat);
    size_t length = 0;
    char *rendered =
        buffer_status(&json) == PLI_OK
            ? pli_tokenizer_render_chat(rules->model->tokenizer, json.bytes, false, &length)
            : NULL;
    text_free(&json);
    if (!rendered) return pli_last_status();
    text_append(out, rendered, length);
    pli_text_free(rendered);
    return PLI_OK;
}

/* Encodes all that comes before a second text. In a chat, that is everything. */
static pli_status tokenize_first(const input_rules *rules, span prompt, span first,
                                 const span *second, pli_tokens *ids) {
    text_buffer joined = {0};
    pli_status status = PLI_OK;
    if (rules->chat != CHAT_NEVER)
        status = render_chat(rules, prompt, first, second, &joined);
    else if (prompt.length)
        span_append(&joined, prompt), span_append(&joined, first);
    if (rules->chat != CHAT_NEVER || prompt.length) first = buffer_span(&joined);
    if (status == PLI_OK) status = buffer_status(&joined);
    if (status == PLI_OK)
        status = tokenizer_encode_first(rules->model->tokenizer, first,
                                        rules->model->sentence.lowercase, ids);
    text_free(&joined);
    return status;
}

static pli_status complete_row(const input_rules *rules, const pli_tokens *first,
                               const span *second, encoder_row *row, size_t *full_length) {
    pli_pair_options options = {.max_length = rules->truncate ? rules->max_length : 0,
                                .lowercase = rules->model->sentence.lowercase,
                                .no_post_process = rules->chat != CHAT_NEVER};
    row->ids.count = row->types.count = 0;
    return tokenizer_complete_pair(rules->model->tokenizer, first,
                                   rules->chat == CHAT_NEVER ? second : NULL, &options, &row->ids,
                                   &row->types, full_length);
}

static pli_status tokenize(const input_rules *rules, span prompt, span first, const span *second,
                           encoder_row *row, size_t *full_length) {
    pli_tokens ids = {0};
    pli_status status = tokenize_first(rules, prompt, first, second, &ids);
    if (status == PLI_OK) status = complete_row(rules, &ids, second, row, full_length);
    pli_tokens_free(&ids);
    return status;
}

/* A family with no table of types takes no notice of them. */
static pli_status check_types(const model_config *config, const pli_tokens *types) {
    for (size_t i = 0; config->token_types && i < types->count; i++)
        if (types->ids[i] < 0 || types->ids[i] >= config->token_types)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "the token type %d (at position %zu) is out of range for a "
                        "type_vocab_size of %d",
                        types->ids[i], i, config->token_types);
    return PLI_OK;
}

static pli_status check_row(const input_rules *rules, const encoder_row *row, size_t full_length,
                            bool *truncated) {
    *truncated = full_length > row->ids.count;
    if (row->ids.count == 0) return FAIL(PLI_ERROR_ARGUMENT, "the record has no tokens");
    if (row->ids.count > rules->max_length)
        return FAIL(PLI_ERROR_ARGUMENT, "the record has %zu tokens, but the limit is %zu; %s",
                    full_length, rules->max_length,
                    rules->truncate ? "its special tokens alone are more"
                                    : "shorten it, or let it be cut (--truncate)");
    TRY(model_check_ids(rules->model, row->ids.ids, row->ids.count));
    return check_types(&rules->model->config, &row->types);
}

pli_status input_from_texts(const input_rules *rules, span first, const span *second,
                            encoder_row *row, bool *truncated) {
    if (!rules->model->tokenizer)
        return FAIL(PLI_ERROR_ARGUMENT, "text needs a tokenizer, but %s",
                    rules->model->no_tokenizer.message);
    size_t full_length;
    TRY(rules->query_is_encoded ? complete_row(rules, &rules->query_ids, second, row, &full_length)
                                : tokenize(rules, rules->prompt, first, second, row, &full_length));
    row->prompt_length = rules->prompt_length;
    TRY(check_row(rules, row, full_length, truncated));
    const pli_tokens *ending = &rules->chat_ending;
    for (size_t i = 1; *truncated && i <= ending->count && i <= row->ids.count; i++)
        row->ids.ids[row->ids.count - i] = ending->ids[ending->count - i];
    return PLI_OK;
}

static pli_status input_from_ids(const input_rules *rules, const text_record *record,
                                 encoder_row *row, bool *truncated) {
    if (rules->prompt_was_given && rules->prompt.length)
        return FAIL(PLI_ERROR_ARGUMENT, "ids are used as given, and take no prompt");
    size_t count = record->ids.count;
    if (rules->truncate && count > rules->max_length) count = rules->max_length;
    row->ids.count = row->types.count = row->prompt_length = 0;
    TRY(pli_tokens_append(&row->ids, record->ids.ids, count));
    TRY(pli_tokens_append(&row->types, record->types.ids, record->types.count ? count : 0));
    return check_row(rules, row, record->ids.count, truncated);
}

pli_status input_from_record(const input_rules *rules, const text_record *record, encoder_row *row,
                             bool *truncated) {
    const span *query = rules->query;
    if (!record->texts && query)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "ids are used as given, so they must hold the query; give no other");
    if (!record->texts) return input_from_ids(rules, record, row, truncated);
    span first = text_record_text(record, 0), second = text_record_text(record, 1);
    if (query) return input_from_texts(rules, *query, &first, row, truncated);
    return input_from_texts(rules, first, second.bytes ? &second : NULL, row, truncated);
}

/* ---- Starting ---- */

static pli_status find_prompt(const sentence_config *sentence, const char *name,
                              const char **text) {
    text_buffer names = {0};
    for (int i = 0; i < sentence->prompts.count && !*text; i++) {
        const named_prompt *prompt = &sentence->prompts.items[i];
        if (strcmp(prompt->name, name) == 0) *text = prompt->text;
        text_printf(&names, "%s\"%s\"", i ? ", " : "", prompt->name);
    }
    if (!*text)
        pli_fail(PLI_ERROR_ARGUMENT, "the model has no prompt named \"%s\"; it has %.300s", name,
                 names.length ? text_string(&names) : "none");
    text_free(&names);
    return *text ? PLI_OK : PLI_ERROR_ARGUMENT;
}

static pli_status choose_prompt(input_rules *rules, pli_encoder_task task,
                                const pli_encode_options *options) {
    const sentence_config *sentence = &rules->model->sentence;
    const char *text = options->prompt;
    if (text && options->prompt_name)
        return FAIL(PLI_ERROR_ARGUMENT, "give a prompt or a prompt's name, not both");
    if (options->prompt_name) TRY(find_prompt(sentence, options->prompt_name, &text));
    rules->prompt_was_given = text != NULL;
    if (!text && task != PLI_TASK_CLASSIFY) text = sentence->default_prompt;
    rules->prompt = span_of(text ? text : "");
    if (utf8_valid_length(rules->prompt) == rules->prompt.length) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "the prompt is not valid UTF-8");
}

static pli_status choose_max_length(input_rules *rules, int64_t given) {
    const pli_model *model = rules->model;
    size_t positions = (size_t)model->config.positions;
    if (given < 0 || (size_t)given > positions)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the maximum length is %" PRId64 ", but the model takes 1 to %zu tokens", given,
                    positions);
    size_t length = (size_t)(given ? given : model->sentence.max_length);
    if (!length && model->tokenizer) length = pli_tokenizer_max_length(model->tokenizer);
    rules->max_length = length && length < positions ? length : positions;
    return PLI_OK;
}

/* A special token that ends the prompt alone is the one that ends each text. */
static pli_status measure_prompt(input_rules *rules, encoder_row *row) {
    TRY(tokenize(rules, span_of(""), rules->prompt, NULL, row, NULL));
    size_t count = row->ids.count;
    const added_token *last =
        count ? tokenizer_added_token(rules->model->tokenizer, row->ids.ids[count - 1]) : NULL;
    rules->prompt_length = count - (last && last->special);
    return PLI_OK;
}

/* A template for chats alone leaves out the roles that it does not know. */
static pli_status check_template_takes_pairs(const input_rules *rules) {
    span query = span_of("the-query"), document = span_of("the-document");
    text_buffer text = {0};
    pli_status status = render_chat(rules, span_of(""), query, &document, &text);
    if (status == PLI_OK) status = buffer_status(&text);
    if (status == PLI_OK &&
        !(strstr(text_string(&text), query.bytes) && strstr(text_string(&text), document.bytes)))
        status = FAIL(PLI_ERROR_UNSUPPORTED,
                      "the model's chat template does not write messages with the "
                      "roles \"query\" and \"document\", so it cannot rerank");
    text_free(&text);
    return status;
}

/* The ending is what two chats with different texts have in common. */
static pli_status find_chat_ending(input_rules *rules, bool of_pairs, encoder_row rows[static 2]) {
    input_rules whole = *rules;
    whole.truncate = false;
    const span texts[] = {span_of("0"), span_of("1 2 3 4")};
    for (int i = 0; i < COUNT_OF(texts); i++)
        TRY(tokenize(&whole, rules->prompt.length ? texts[i] : rules->prompt, texts[i],
                     of_pairs ? &texts[i] : NULL, &rows[i], NULL));
    const pli_tokens *a = &rows[0].ids, *b = &rows[1].ids;
    size_t same = 0, shorter = a->count < b->count ? a->count : b->count;
    while (same < shorter && a->ids[a->count - 1 - same] == b->ids[b->count - 1 - same]) same++;
    if (same == shorter) return PLI_OK;
    return pli_tokens_append(&rules->chat_ending, a->ids + a->count - same, same);
}

pli_status input_rules_start(input_rules *rules, const pli_model *model, pli_encoder_task task,
                             const pli_encode_options *options) {
    const sentence_config *sentence = &model->sentence;
    *rules = (input_rules){.model = model, .truncate = options->truncate};
    TRY(choose_max_length(rules, options->max_length));
    TRY(choose_prompt(rules, task, options));
    if (!model->tokenizer) return PLI_OK;
    if (task != PLI_TASK_CLASSIFY &&
        (sentence->chat != CHAT_IF_TEMPLATE || tokenizer_chat_template(model->tokenizer)->exists))
        rules->chat = sentence->chat;
    bool of_pairs = task == PLI_TASK_RERANK;
    if (rules->chat != CHAT_NEVER && of_pairs) TRY(check_template_takes_pairs(rules));
    encoder_row rows[2] = {0};
    pli_status status = PLI_OK;
    if (rules->chat != CHAT_NEVER && rules->truncate)
        status = find_chat_ending(rules, of_pairs, rows);
    if (rules->chat == CHAT_NEVER && rules->prompt.length) status = measure_prompt(rules, rows);
    for (int i = 0; i < COUNT_OF(rows); i++) encoder_row_free(&rows[i]);
    return status;
}

/* A chat template writes the query among other text, whose tokens may span its ends. */
pli_status input_rules_set_query(input_rules *rules, const span *query) {
    rules->query = query;
    rules->query_is_encoded = rules->model->tokenizer && rules->chat == CHAT_NEVER;
    if (!rules->query_is_encoded) return PLI_OK;
    return tokenize_first(rules, rules->prompt, *query, NULL, &rules->query_ids);
}

void input_rules_free(input_rules *rules) {
    pli_tokens_free(&rules->chat_ending);
    pli_tokens_free(&rules->query_ids);
}
