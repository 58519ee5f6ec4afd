/* Maps byte offsets to token counts. The tokens before an offset are those that the text up to it
 * shares with the whole text. Encoding each prefix would take quadratic time, but a tokenizer that
 * starts in mid-text resynchronizes after a token or two, so a short window is enough. */
#include "lm/text/chat/token_offsets.h"

#include "base/error.h"

enum { LONGEST_WINDOW = 256, LEFT_CONTEXT = 96, LEAST_AGREEING = 3 };

static pli_status encode(token_offsets *self, size_t start, size_t end, pli_tokens *tokens) {
    tokens->count = 0;
    self->encoded_bytes += end - start;
    return pli_tokenizer_encode(self->tokenizer, self->text.bytes + start, end - start, false,
                                tokens);
}

/* Encodes the window up to `offset`. *matched counts the whole text's tokens that agree with it,
 * and *left the window's tokens after those. */
static pli_status compare(token_offsets *self, size_t offset, size_t *matched, size_t *left) {
    TRY(encode(self, self->start, offset, &self->window));
    size_t local = self->local, global = self->global;
    while (local < self->window.count && global < self->all->count &&
           self->window.ids[local] == self->all->ids[global])
        local++, global++;
    *matched = global;
    *left = local < self->window.count ? self->window.count - local : 0;
    return PLI_OK;
}

/* Moves the window's start close to its end, if the shorter window ends with the same tokens. */
static pli_status shorten(token_offsets *self, size_t left) {
    size_t start = self->offset - LEFT_CONTEXT;
    while ((self->text.bytes[start] & 0xC0) == 0x80) start--;
    const pli_tokens *old = &self->window, *shorter = &self->next_window;
    TRY(encode(self, start, self->offset, &self->next_window));
    size_t shared = left + LEAST_AGREEING;
    if (shorter->count < shared || old->count < self->local + shared ||
        memcmp(old->ids + old->count - shared, shorter->ids + shorter->count - shared,
               shared * sizeof *old->ids) != 0)
        return PLI_OK;
    self->start = start;
    self->local = shorter->count - shared;
    self->global = self->matched - LEAST_AGREEING;
    return PLI_OK;
}

pli_status tokens_before(token_offsets *self, size_t offset, bool inclusive, size_t *count) {
    size_t matched = 0, left = 0;
    bool ahead = offset >= self->offset;
    if (ahead) TRY(compare(self, offset, &matched, &left));
    if (!ahead ||
        (self->start > 0 && matched < self->matched)) { /* The window lost its alignment. */
        self->start = self->local = self->global = 0;
        TRY(compare(self, offset, &matched, &left));
    }
    self->offset = offset;
    self->matched = matched;
    *count = matched + (inclusive && left > 0 && matched < self->all->count);
    return offset - self->start > LONGEST_WINDOW ? shorten(self, left) : PLI_OK;
}

void token_offsets_free(token_offsets *self) {
    pli_tokens_free(&self->window);
    pli_tokens_free(&self->next_window);
}
