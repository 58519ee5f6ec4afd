/* A template may trim, split and join what it is given, so a special token can form from pieces
 * that each look harmless. The chat is therefore rendered a second time, with a mark after every
 * character that could be part of one, and the tokenizer passes over tokens with a mark.
 *
 * Marks can change what a template does, as when it looks for "</think>". Then only whole special
 * tokens are marked, and the fully marked rendering shows how many the template writes itself. */
#include "lm/text/chat/guarded_prompt.h"

#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/text/tokenizer/special_tokens.h"

/* Unicode reserves these for a program's own use. json_text.c has the one before them. */
enum { FIRST_MARK = 0xFDD1, LAST_MARK = 0xFDEF };

typedef struct {
    const pli_tokenizer *tokenizer;
    const chat_source *source;
    json_t *given;
    int64_t date; /* the same for every rendering */
    text_buffer mark;
    bool only_whole_tokens;
} marking;

static void mark_text(const marking *self, span text, text_buffer *out) {
    const added_tokens *added = tokenizer_added_tokens(self->tokenizer);
    size_t copied = 0;
    for (size_t at = 0, width; at < text.length; at += width) {
        width = utf8_width(text.bytes[at]);
        if (self->only_whole_tokens ? !added_starts_special(added, span_from(text, at))
                                    : !added_is_telltale(added, (span){text.bytes + at, width}))
            continue;
        text_append(out, text.bytes + copied, at + width - copied);
        span_append(out, buffer_span(&self->mark));
        copied = at + width;
    }
    span_append(out, span_from(text, copied));
}

/* A copy with marks in its strings and keys, or NULL if memory ran out. */
static json_t *marked_copy(const marking *self, json_t *value) {
    text_buffer text = {0};
    json_t *copy, *item;
    const char *key;
    bool failed = false;
    if (json_is_string(value)) {
        mark_text(self, span_of_json(value), &text);
        copy = json_stringn_nocheck(text_string(&text), text.length);
    } else if (json_is_array(value)) {
        copy = json_array();
        for (size_t i = 0; i < json_array_size(value) && !failed; i++)
            failed = json_array_append_new(copy, marked_copy(self, json_array_get(value, i))) != 0;
    } else if (json_text_is_object(value)) {
        copy = json_object();
        json_object_foreach(value, key, item) {
            text_truncate(&text, 0);
            mark_text(self, span_of(key), &text);
            failed |=
                json_object_set_new_nocheck(copy, text_string(&text), marked_copy(self, item)) != 0;
        }
    } else {
        copy = json_incref(value);
    }
    failed |= text.failed;
    text_free(&text);
    if (!failed) return copy;
    json_decref(copy);
    return NULL;
}

static pli_status choose_mark(marking *self, span plain) {
    for (int32_t code = FIRST_MARK; code <= LAST_MARK; code++) {
        text_truncate(&self->mark, 0);
        utf8_append(&self->mark, code);
        TRY(buffer_status(&self->mark));
        if (!plain.length ||
            !memmem(plain.bytes, plain.length, self->mark.bytes, self->mark.length))
            return PLI_OK;
    }
    return FAIL(PLI_ERROR_UNSUPPORTED, "the chat has every noncharacter from U+%X to U+%X",
                FIRST_MARK, LAST_MARK);
}

/* `is_faithful` says whether the marks are all that the text has gained. */
static pli_status encode_marked(const marking *self, span plain, pli_tokens *tokens,
                                bool *is_faithful) {
    json_t *variables = marked_copy(self, self->given);
    rendering marked = {.date = self->date};
    span mark = buffer_span(&self->mark);
    text_buffer unmarked = {0};
    pli_status status =
        variables ? chat_render(self->source, variables, true, &marked) : mem_fail(1);
    span_append_without(&unmarked, marked.text, mark);
    if (status == PLI_OK) status = buffer_status(&unmarked);
    if (status == PLI_OK)
        status = tokenizer_encode_marked(self->tokenizer, marked.text, mark, tokens);
    *is_faithful = unmarked.length == plain.length &&
                   (!plain.length || span_starts_with(buffer_span(&unmarked), plain));
    text_free(&unmarked);
    arena_free(&marked.memory);
    json_decref(variables);
    return status;
}

static size_t count_special(const pli_tokenizer *tokenizer, const pli_tokens *tokens,
                            size_t first) {
    size_t count = 0;
    for (size_t i = first; i < tokens->count; i++) {
        const added_token *added = tokenizer_added_token(tokenizer, tokens->ids[i]);
        count += added && added->special;
    }
    return count;
}

static pli_status encode(marking *self, span plain, pli_tokens *tokens) {
    size_t first = tokens->count;
    bool is_faithful;
    TRY(choose_mark(self, plain));
    TRY(encode_marked(self, plain, tokens, &is_faithful));
    if (is_faithful) return PLI_OK;
    size_t own = count_special(self->tokenizer, tokens, first);
    tokens->count = first;
    self->only_whole_tokens = true;
    TRY(encode_marked(self, plain, tokens, &is_faithful));
    if (count_special(self->tokenizer, tokens, first) <= own) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "the chat template would join pieces of the chat's text into a special token");
}

pli_status guarded_prompt_encode(const pli_tokenizer *tokenizer, json_t *given, pli_tokens *tokens,
                                 text_buffer *text) {
    marking self = {.tokenizer = tokenizer, .given = given, .date = template_date(time(NULL))};
    rendering plain = {.date = self.date};
    pli_status status = chat_render_given(tokenizer, given, true, &self.source, &plain);
    if (status == PLI_OK) status = encode(&self, plain.text, tokens);
    span_append(text, plain.text);
    arena_free(&plain.memory);
    text_free(&self.mark);
    return status == PLI_OK ? buffer_status(text) : status;
}
