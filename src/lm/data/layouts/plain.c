/* A text, or a prompt and its completion, with no chat template. */
#include "base/error.h"
#include "lm/data/layouts/layout.h"
#include "lm/text/tokenizer/special_tokens.h"

static pli_status encode(const record_encoder *encoder, span text, bool post_process,
                         pli_tokens *tokens) {
    return pli_tokenizer_encode(encoder->tokenizer, text.bytes, text.length, post_process, tokens);
}

static bool same_ids(const int32_t *a, const int32_t *b, size_t count) {
    return count == 0 || memcmp(a, b, count * sizeof *a) == 0;
}

/* Encodes the text after the tokenizer's BOS. In training, a text with its own BOS gets no second
 * one. */
static pli_status encode_start(const record_encoder *encoder, span text, pli_tokens *tokens) {
    const pli_tokens *bos = &tokenizer_frame(encoder->tokenizer)->before;
    TRY(pli_tokens_append(tokens, bos->ids, bos->count));
    TRY(encode(encoder, text, false, tokens));
    if (encoder->purpose != DATA_TO_LEARN || !bos->count || tokens->count < 2 * bos->count ||
        !same_ids(tokens->ids + bos->count, bos->ids, bos->count))
        return PLI_OK;
    tokens->count -= bos->count;
    memmove(tokens->ids, tokens->ids + bos->count, tokens->count * sizeof *tokens->ids);
    return PLI_OK;
}

/* Appends an ending, unless the tokens after the first `fixed` have it already. */
static pli_status end_with(pli_tokens *tokens, size_t fixed, const int32_t *ids, size_t count) {
    if (count == 0 || (tokens->count >= fixed + count &&
                       same_ids(tokens->ids + tokens->count - count, ids, count)))
        return PLI_OK;
    return pli_tokens_append(tokens, ids, count);
}

/* As in TRL, the completion starts where the joined text's tokens first differ from the prompt's.
 * So a token that spans the boundary belongs to the completion. */
static pli_status encode_joined(const record_encoder *encoder, span prompt, span completion,
                                encoded_entry *out) {
    text_buffer joined = {0};
    pli_tokens alone = {0};
    span_append(&joined, prompt);
    span_append(&joined, completion);
    pli_status status = buffer_status(&joined);
    if (status == PLI_OK) status = encode_start(encoder, buffer_span(&joined), &out->tokens);
    if (status == PLI_OK) status = encode_start(encoder, prompt, &alone);
    size_t same = 0;
    while (same < alone.count && same < out->tokens.count &&
           alone.ids[same] == out->tokens.ids[same])
        same++;
    out->prompt_count = same;
    pli_tokens_free(&alone);
    text_free(&joined);
    return status;
}

static pli_status encode_tokens(const record_encoder *encoder, span first, const json_t *completion,
                                encoded_entry *out) {
    bool learning = encoder->purpose == DATA_TO_LEARN;
    pli_tokens *tokens = &out->tokens;
    if (encoder->columns->version1_rules || (!learning && !completion)) {
        TRY(encode(encoder, first, true, tokens));
        out->prompt_count = tokens->count;
        if (completion) TRY(encode(encoder, span_of_json(completion), false, tokens));
        return learning ? pli_tokens_append(tokens, &encoder->eos, 1) : PLI_OK;
    }
    const postprocessor *frame = tokenizer_frame(encoder->tokenizer);
    TRY(completion ? encode_joined(encoder, first, span_of_json(completion), out)
                   : encode_start(encoder, first, tokens));
    size_t fixed = completion ? out->prompt_count : frame->before.count;
    if (!learning) return pli_tokens_append(tokens, frame->after.ids, frame->after.count);
    TRY(end_with(tokens, fixed, frame->after.ids, frame->after.count));
    return end_with(tokens, fixed, &encoder->eos, 1);
}

pli_status plain_encode(const record_encoder *encoder, entry_fields *entry, encoded_entry *out) {
    const json_t *text = entry->parts[PART_TEXT], *completion = entry->parts[PART_COMPLETION];
    bool learning = encoder->purpose == DATA_TO_LEARN;
    out->kind = text ? PLI_RECORD_TEXT : completion ? PLI_RECORD_COMPLETION : PLI_RECORD_PROMPT;
    if (learning && out->kind == PLI_RECORD_PROMPT)
        return FAIL(PLI_ERROR_FORMAT,
                    "the record has a \"%s\" but no \"%s\" to learn; name the columns to read "
                    "(--columns)",
                    entry_field_name(entry, PART_PROMPT), entry_field_name(entry, PART_COMPLETION));
    if (learning && encoder->eos < 0)
        return FAIL(PLI_ERROR_FORMAT,
                    "a text needs an EOS to end it, but the tokenizer has no eos_token, and "
                    "config.json has no eos_token_id within its vocabulary");
    if (encoder->purpose == DATA_TO_CONTINUE) completion = NULL;
    TRY(encode_tokens(encoder, span_of_json(text ? text : entry->parts[PART_PROMPT]), completion,
                      out));
    if (!completion) out->prompt_count = out->tokens.count;
    if (!learning) return PLI_OK;
    out->end_token = encoder->eos;
    TRY(token_flags_fill(&out->targets, out->tokens.count, true));
    if (completion) memset(out->targets.at, false, out->prompt_count);
    return PLI_OK;
}
