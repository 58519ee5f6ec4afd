/* Turning tokens into text, and knowing when to stop. */
#include "lm/generate/continuation.h"

#include "base/memory.h"

const char *pli_stop_reason_name(pli_stop_reason reason) {
    static const char *const names[] = {[PLI_STOP_EOS] = "eos",
                                        [PLI_STOP_TEXT] = "text",
                                        [PLI_STOP_LENGTH] = "length",
                                        [PLI_STOP_CONTEXT] = "context"};
    return (unsigned)reason < (unsigned)COUNT_OF(names) ? names[reason] : "unknown";
}

static void stop(continuation *self, pli_stop_reason reason) {
    self->ended = true;
    self->stop = reason;
}

static void stop_if_full(continuation *self) {
    size_t total = self->given + self->count;
    if ((int64_t)(self->rules->max_includes_prompt ? total : self->count) >=
        self->rules->max_tokens)
        stop(self, PLI_STOP_LENGTH);
    else if ((int64_t)total >= self->rules->context)
        stop(self, PLI_STOP_CONTEXT);
}

pli_status continuation_start(continuation *self, const generation_rules *rules,
                              const pli_tokenizer *tokenizer, const int32_t *prompt, size_t given) {
    *self = (continuation){.rules = rules, .given = given};
    stop_if_full(self);
    if (!tokenizer) return PLI_OK;
    self->detokenizer = pli_detokenizer_new(tokenizer);
    if (!self->detokenizer) return pli_last_status();
    /* Some decoders drop the space that starts a text, which a continuation must keep. */
    const char *discarded;
    size_t length;
    for (size_t i = 0; i < given; i++)
        TRY(pli_detokenizer_push(self->detokenizer, prompt[i], &discarded, &length));
    pli_detokenizer_keep_tokens(self->detokenizer, rules->shown_tokens.ids,
                                rules->shown_tokens.count);
    return PLI_OK;
}

static pli_status add_text(continuation *self, int32_t id) {
    const char *piece;
    size_t length;
    TRY(pli_detokenizer_push(self->detokenizer, id, &piece, &length));
    text_append(&self->text, piece, length);
    if (self->ended) {
        TRY(pli_detokenizer_finish(self->detokenizer, &piece, &length));
        text_append(&self->text, piece, length);
    }
    if (self->text.failed) return mem_fail(self->text.length + length);
    if (stop_strings_scan(&self->rules->stops, &self->text, &self->clear))
        stop(self, PLI_STOP_TEXT);
    if (self->ended) self->clear = self->text.length;
    return PLI_OK;
}

pli_status continuation_extend(continuation *self, const int32_t *ids, size_t count) {
    for (const int32_t *id = ids; id < ids + count; id++) {
        self->count++;
        stop_if_full(self);
        for (size_t i = 0; i < self->rules->eos.count; i++)
            if (self->rules->eos.ids[i] == *id) stop(self, PLI_STOP_EOS);
        if (self->detokenizer) TRY(add_text(self, *id));
    }
    return PLI_OK;
}

void continuation_free(continuation *self) {
    pli_detokenizer_free(self->detokenizer);
    text_free(&self->text);
}
