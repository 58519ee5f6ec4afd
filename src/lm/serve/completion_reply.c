/* Writing what was generated. A whole reply is written as one piece of news for each choice, by the
 * code that writes the chunks of a stream, so the two cannot differ. */
#include "lm/common/json_text.h"
#include "lm/serve/completion.h"
#include "pliant_kv.h"

#include <inttypes.h>

static void write_text(text_buffer *out, const char *key, span text) {
    text_printf(out, "\"%s\":", key);
    json_text_quote(out, text.bytes, text.length);
}

/* Leaves the list of choices open. */
static void write_head(const api_call *call, text_buffer *out) {
    const completion *self = call->state;
    const char *object = !self->is_chat      ? "text_completion"
                         : call->job.streams ? "chat.completion.chunk"
                                             : "chat.completion";
    text_printf(out, "%s{\"id\":\"%scmpl-%s\",\"object\":\"%s\",\"created\":%" PRId64 ",",
                call->job.streams ? "data: " : "", self->is_chat ? "chat" : "", call->id, object,
                self->created);
    api_write_model(call, out);
    text_add(out, ",\"choices\":[");
}

/* Each prompt counts once, however many choices it has. */
static void write_usage(const api_call *call, text_buffer *out) {
    const completion *self = call->state;
    int64_t given = 0;
    for (size_t i = 0; i < call->job.input_count; i++)
        given += (int64_t)call->job.inputs[i].ids.count;
    text_printf(out,
                "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                ",\"total_tokens\":%" PRId64
                ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}}",
                given, self->new_tokens, given + self->new_tokens, self->cached_tokens);
}

static void write_calls(const api_call *call, size_t choice, const reply_parser *parser,
                        text_buffer *out) {
    size_t count = json_array_size(parser->calls);
    for (size_t i = 0; i < count; i++) {
        size_t index = parser->call_count - count + i;
        text_add(out, i ? ",{" : ",\"tool_calls\":[{");
        if (call->job.streams) text_printf(out, "\"index\":%zu,", index);
        text_printf(out,
                    "\"id\":\"call_%.16s_%zu_%zu\",\"type\":\"function\",\"function\":", call->id,
                    choice, index);
        json_text_print(out, json_array_get(parser->calls, i), JSON_COMPACT);
        text_add(out, i + 1 < count ? "}" : "}]");
    }
}

/* Returns whether there was anything to say. */
static bool write_message(const api_call *call, size_t choice, const choice_news *news,
                          text_buffer *out) {
    const completion *self = call->state;
    choice_writer *writer = &self->choices[choice];
    reply_parser *parser = &writer->parser;
    parser->format = self->format;
    if (reply_parser_push(parser, buffer_span(&news->text)) != PLI_OK ||
        (news->has_ended && reply_parser_finish(parser) != PLI_OK))
        out->failed = true;
    bool has_calls = json_array_size(parser->calls) > 0;
    bool has_more =
        !writer->has_begun || parser->content.length || parser->reasoning.length || has_calls;
    text_add(out, call->job.streams ? "\"delta\":{" : "\"message\":{\"refusal\":null,");
    if (!writer->has_begun) text_add(out, "\"role\":\"assistant\",");
    if (parser->content.length || (!writer->has_begun && !has_calls))
        write_text(out, "content", buffer_span(&parser->content));
    else if (has_more)
        text_add(out, "\"content\":null");
    if (parser->reasoning.length) {
        text_add(out, ",");
        write_text(out, "reasoning_content", buffer_span(&parser->reasoning));
    }
    write_calls(call, choice, parser, out);
    text_truncate(&parser->content, 0);
    text_truncate(&parser->reasoning, 0);
    json_array_clear(parser->calls);

    text_add(out, "},\"logprobs\":");
    if (call->job.request.logprobs)
        logprobs_write_chat(call->model->tokenizer, &news->logprobs, call->job.request.top_logprobs,
                            out);
    else
        text_add(out, "null");
    return has_more;
}

static pli_status append_prompt(const pli_tokenizer *tokenizer, const job_input *prompt,
                                text_buffer *out) {
    span_append(out, prompt->text);
    if (prompt->text.bytes || !tokenizer) return PLI_OK;
    pli_detokenizer *detokenizer = pli_detokenizer_new(tokenizer);
    pli_detokenizer_keep_special(detokenizer);
    pli_status status = PLI_OK;
    /* A character that the prompt leaves unfinished comes with the new text. */
    for (size_t i = 0; i < prompt->ids.count && status == PLI_OK; i++) {
        span part = {0};
        status = pli_detokenizer_push(detokenizer, prompt->ids.ids[i], &part.bytes, &part.length);
        span_append(out, part);
    }
    pli_detokenizer_free(detokenizer);
    return status;
}

/* Returns whether there was anything to say. */
static bool write_plain(const api_call *call, size_t choice, const choice_news *news,
                        text_buffer *out) {
    const completion *self = call->state;
    choice_writer *writer = &self->choices[choice];
    const job_input *prompt =
        writer->has_begun ? NULL : &call->job.inputs[choice / call->job.samples];
    bool echoes = prompt && self->echoes;
    text_buffer text = {0};
    if (echoes && append_prompt(call->model->tokenizer, prompt, &text) != PLI_OK)
        out->failed = true;
    size_t echoed = text.length;
    span_append(&text, buffer_span(&news->text));
    write_text(out, "text", buffer_span(&text));
    text_add(out, ",\"logprobs\":");
    if (call->job.request.logprobs)
        logprobs_write_plain(call->model->tokenizer, prompt,
                             (span){echoes ? text_string(&text) : NULL, echoed}, news,
                             call->job.request.top_logprobs, &writer->offsets, out);
    else
        text_add(out, "null");
    bool has_text = text.length > 0;
    out->failed |= text.failed;
    text_free(&text);
    return has_text;
}

static const char *finish_reason(const choice_writer *writer, const choice_news *news) {
    if (!news->has_ended) return "null";
    if (news->stop == PLI_STOP_LENGTH || news->stop == PLI_STOP_CONTEXT) return "\"length\"";
    return writer->parser.call_count ? "\"tool_calls\"" : "\"stop\"";
}

/* Returns whether the client would learn anything from it. */
static bool write_choice(const api_call *call, const choice_news *news, text_buffer *out) {
    size_t choice = news->choice;
    completion *self = call->state;
    text_printf(out, "{\"index\":%zu,", choice);
    bool has_text = (self->is_chat ? write_message : write_plain)(call, choice, news, out);
    self->choices[choice].has_begun = true;
    if (self->gives_ids) {
        text_add(out, ",\"token_ids\":[");
        for (size_t i = 0; i < news->ids.count; i++)
            text_printf(out, "%s%d", i ? "," : "", news->ids.ids[i]);
        text_add(out, "]");
    }
    text_printf(out, ",\"finish_reason\":%s}", finish_reason(&self->choices[choice], news));
    self->new_tokens += (int64_t)news->ids.count;
    /* Among clients that share prefixes, an exact count would give away a token at a time. */
    if (choice % call->job.samples == 0)
        self->cached_tokens += news->cached_tokens / PLI_KV_PAGE_TOKENS * PLI_KV_PAGE_TOKENS;
    return has_text || news->has_ended || self->gives_ids || call->job.request.logprobs;
}

static void write_events(api_call *call, const news_list *news, bool is_done, text_buffer *out) {
    const completion *self = call->state;
    for (size_t i = 0; i < news->count; i++) {
        size_t start = out->length;
        write_head(call, out);
        bool is_worth_sending = write_choice(call, &news->items[i], out);
        text_add(out, self->includes_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
        if (!is_worth_sending) text_truncate(out, start);
    }
    if (!is_done) return;
    if (self->includes_usage) {
        write_head(call, out);
        write_usage(call, out);
        text_add(out, "\n\n");
    }
    text_add(out, "data: [DONE]\n\n");
}

static void write_whole(api_call *call, const news_list *news, text_buffer *out) {
    write_head(call, out);
    for (size_t i = 0; i < news->count; i++) {
        text_add(out, i ? "," : "");
        write_choice(call, &news->items[i], out);
    }
    write_usage(call, out);
}

void completion_write(api_call *call, bool is_done, text_buffer *out) {
    if (is_done && !api_check(call, NULL, held_error_raise(&call->job.failure))) return;
    news_list news = job_take_news(&call->job);
    if (call->job.streams)
        write_events(call, &news, is_done, out);
    else
        write_whole(call, &news, out);
    news_list_free(&news);
}

void completion_release(api_call *call) {
    completion *self = call->state;
    for (size_t i = 0; self->choices && i < job_choice_count(&call->job); i++) {
        reply_parser_free(&self->choices[i].parser);
        pli_detokenizer_free(self->choices[i].offsets.detokenizer);
    }
}
