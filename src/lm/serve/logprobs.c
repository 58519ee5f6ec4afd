/* A token may be part of a character, so its name can differ from its bytes. */
#include "lm/serve/logprobs.h"

#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <math.h>

/* JSON has no infinity, and this is what OpenAI gives for a token that is all but impossible. */
#define LEAST_LOGPROB (-9999.0F)

static bool is_special(const pli_tokenizer *tokenizer, int32_t id) {
    const added_token *added = tokenizer ? tokenizer_added_token(tokenizer, id) : NULL;
    return added && added->special;
}

/* Appends a token's name as a JSON string, and leaves its bytes in `bytes`. */
static void write_name(const pli_tokenizer *tokenizer, int32_t id, text_buffer *bytes,
                       text_buffer *out) {
    text_truncate(bytes, 0);
    if (tokenizer && tokenizer_token_bytes(tokenizer, id, bytes) != PLI_OK) out->failed = true;
    if (!bytes->length) {
        text_printf(out, "\"token_id:%d\"", id);
    } else if (utf8_valid_length(buffer_span(bytes)) == bytes->length) {
        json_text_quote(out, bytes->bytes, bytes->length);
    } else {
        text_add(out, "\"bytes:");
        for (size_t i = 0; i < bytes->length; i++)
            text_printf(out, "\\\\x%02x", (uint8_t)bytes->bytes[i]);
        text_add(out, "\"");
    }
}

static void write_value(float logprob, text_buffer *out) {
    text_printf(out, "%.9g", (double)fmaxf(logprob, LEAST_LOGPROB));
}

/* Leaves the object open. A special token adds no bytes to the text. */
static void write_entry(const pli_tokenizer *tokenizer, pli_top_logprob entry, text_buffer *bytes,
                        text_buffer *out) {
    text_add(out, "{\"token\":");
    write_name(tokenizer, entry.id, bytes, out);
    text_add(out, ",\"logprob\":");
    write_value(entry.logprob, out);
    text_add(out, ",\"bytes\":[");
    size_t count = is_special(tokenizer, entry.id) ? 0 : bytes->length;
    for (size_t i = 0; i < count; i++)
        text_printf(out, "%s%d", i ? "," : "", (uint8_t)bytes->bytes[i]);
    text_add(out, "]");
}

void logprobs_write_chat(const pli_tokenizer *tokenizer, const logprob_rows *rows, int top,
                         text_buffer *out) {
    text_buffer bytes = {0};
    text_add(out, "{\"content\":[");
    for (size_t at = 0; at < rows->count; at += 1 + (size_t)top) {
        text_add(out, at ? "," : "");
        write_entry(tokenizer, rows->items[at], &bytes, out);
        text_add(out, ",\"top_logprobs\":[");
        for (int i = 1; i <= top; i++) {
            write_entry(tokenizer, rows->items[at + (size_t)i], &bytes, out);
            text_add(out, i < top ? "}," : "}");
        }
        text_add(out, "]}");
    }
    text_add(out, "],\"refusal\":null}");
    text_free(&bytes);
}

/* ---- The form of a plain completion: four lists, with an item for each token ---- */

enum { TOKENS, VALUES, TOPS, OFFSETS, LISTS };

typedef struct {
    const pli_tokenizer *tokenizer;
    int top;
    text_offsets *offsets;
    text_buffer lists[LISTS], bytes, names;
} plain_writer;

static size_t count_characters(span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) count += (text.bytes[i] & 0xC0) != 0x80;
    return count;
}

static void pass_token(plain_writer *self, int32_t id) {
    span text = {0};
    if (self->tokenizer &&
        pli_detokenizer_push(self->offsets->detokenizer, id, &text.bytes, &text.length) != PLI_OK)
        self->lists[OFFSETS].failed = true;
    self->offsets->characters += count_characters(text);
}

/* The token itself follows the likeliest. Of two tokens with one name, the first is kept. */
static void write_alternatives(plain_writer *self, const pli_top_logprob *row, text_buffer *out) {
    text_buffer *names = &self->names; /* each between two line breaks */
    text_truncate(names, 0);
    for (int i = 1; i <= self->top + 1; i++) {
        pli_top_logprob entry = row[i % (self->top + 1)];
        size_t start = names->length;
        text_add(names, "\n");
        write_name(self->tokenizer, entry.id, &self->bytes, names);
        text_add(names, "\n");
        out->failed |= names->failed;
        span name = span_from(buffer_span(names), start);
        if (out->failed || memmem(names->bytes, start, name.bytes, name.length)) continue;
        text_printf(out, "%s%.*s:", i == 1 ? "{" : ",", (int)name.length - 2, name.bytes + 1);
        write_value(entry.logprob, out);
    }
    text_add(out, "}");
}

/* `row` is NULL for the first token of a prompt, which has no probability. */
static void add_token(plain_writer *self, int32_t id, const pli_top_logprob *row) {
    for (int i = 0; i < LISTS; i++) text_add(&self->lists[i], self->lists[i].length ? "," : "");
    write_name(self->tokenizer, id, &self->bytes, &self->lists[TOKENS]);
    text_printf(&self->lists[OFFSETS], "%zu", self->offsets->characters);
    if (row) {
        write_value(row->logprob, &self->lists[VALUES]);
        write_alternatives(self, row, &self->lists[TOPS]);
    } else {
        text_add(&self->lists[VALUES], "null");
        text_add(&self->lists[TOPS], "null");
    }
}

/* What the tokenizer puts before a text, such as BOS, is not in the echo. */
static void add_prompt(plain_writer *self, const job_input *prompt, span echo,
                       const logprob_rows *rows) {
    if (self->tokenizer) self->offsets->detokenizer = pli_detokenizer_new(self->tokenizer);
    pli_detokenizer_keep_special(self->offsets->detokenizer);
    size_t unseen = prompt->text.bytes ? tokenizer_frame(self->tokenizer)->before.count : 0;
    for (size_t i = 0; i < prompt->ids.count; i++) {
        if (echo.bytes)
            add_token(self, prompt->ids.ids[i],
                      i ? &rows->items[(i - 1) * (1 + (size_t)self->top)] : NULL);
        if (i >= unseen) pass_token(self, prompt->ids.ids[i]);
    }
    self->offsets->characters = echo.bytes ? count_characters(echo) : 0;
}

void logprobs_write_plain(const pli_tokenizer *tokenizer, const job_input *prompt, span echo,
                          const choice_news *news, int top, text_offsets *offsets,
                          text_buffer *out) {
    static const char *const names[LISTS] = {"tokens", "token_logprobs", "top_logprobs",
                                             "text_offset"};
    plain_writer self = {.tokenizer = tokenizer, .top = top, .offsets = offsets};
    if (prompt) add_prompt(&self, prompt, echo, &news->prompt_logprobs);
    for (size_t at = 0; at < news->logprobs.count; at += 1 + (size_t)top) {
        const pli_top_logprob *row = &news->logprobs.items[at];
        add_token(&self, row->id, row);
        if (!is_special(tokenizer, row->id)) pass_token(&self, row->id);
    }
    for (int i = 0; i < LISTS; i++) {
        text_printf(out, "%s\"%s\":[%s]", i ? "," : "{", names[i], text_string(&self.lists[i]));
        out->failed |= self.lists[i].failed;
        text_free(&self.lists[i]);
    }
    text_add(out, "}");
    text_free(&self.bytes);
    text_free(&self.names);
}
