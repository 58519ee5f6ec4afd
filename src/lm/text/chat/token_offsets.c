/* The tokens before a place are those that the text up to it has in common with the whole text.
 * Encoding from the very start for each place would take quadratic time. But a tokenizer that
 * starts in mid-text falls into step after a token or two, so a short window before the place is
 * enough. */
#include "lm/text/chat/token_offsets.h"

#include "base/error.h"

enum { LONGEST_WINDOW = 256, LEAD_IN = 96, LEAST_IN_STEP = 3 };

static pli_status encode(token_offsets *self, size_t start, size_t end, pli_tokens *tokens) {
    tokens->count = 0;
    self->encoded_bytes += end - start;
    return pli_tokenizer_encode(self->tokenizer, self->text.bytes + start, end - start, false,
                                tokens);
}

/* Gives the number of the window's tokens that are left over after those of the whole text. */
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
    size_t start = self->offset - LEAD_IN;
    while ((self->text.bytes[start] & 0xC0) == 0x80) start--;
    const pli_tokens *old = &self->window, *shorter = &self->next_window;
    TRY(encode(self, start, self->offset, &self->next_window));
    size_t shared = left + LEAST_IN_STEP;
    if (shorter->count < shared || old->count < self->local + shared ||
        memcmp(old->ids + old->count - shared, shorter->ids + shorter->count - shared,
               shared * sizeof *old->ids) != 0)
        return PLI_OK;
    self->start = start;
    self->local = shorter->count - shared;
    self->global = self->matched - LEAST_IN_STEP;
    return PLI_OK;
}

pli_status tokens_before(token_offsets *self, size_t offset, bool inclusive, size_t *count) {
    size_t matched = 0, left = 0;
    bool ahead = offset >= self->offset;
    if (ahead) TRY(compare(self, offset, &matched, &left));
    if (!ahead || (self->start > 0 && matched < self->matched)) { /* The window is out of step. */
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
