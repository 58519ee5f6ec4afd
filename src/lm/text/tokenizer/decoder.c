/* Loading and running decoders. Stages are defined on lists of tokens, and some join tokens, so
 * text moves between them in parts, each marked with whether it begins a token. */
#include "lm/text/tokenizer/decoder.h"

#include "lm/common/unicode.h"

#include <stdlib.h>

enum { BYTE_LEVEL, BYTE_FALLBACK, FUSE, METASPACE, REPLACE, STRIP, WORDPIECE, TYPE_COUNT };
enum { JOIN_WITH_SPACES = TYPE_COUNT };   /* what a file with no decoder means */
enum { CLEAN_UP = JOIN_WITH_SPACES + 1 }; /* applies one cleanup rule across tokens */

static const char *const type_names[TYPE_COUNT + 1] = {
    [BYTE_LEVEL] = "ByteLevel",
    [BYTE_FALLBACK] = "ByteFallback",
    [FUSE] = "Fuse",
    [METASPACE] = "Metaspace",
    [REPLACE] = "Replace",
    [STRIP] = "Strip",
    [WORDPIECE] = "WordPiece",
};

/* ---- Loading ---- */

static pli_status read_settings(decoder_stage *stage, arena *memory, const json_t *spec) {
    switch (stage->type) {
    case METASPACE:
        TRY(metaspace_load(spec, memory, &stage->text, &stage->scheme));
        return pattern_from_literal(&stage->pattern, stage->text);
    case REPLACE:
        TRY(spec_text(spec, "content", memory, &stage->text));
        return pattern_load(&stage->pattern, spec, memory);
    case STRIP:
        TRY(spec_character(spec, "content", memory, &stage->text));
        TRY(spec_number(spec_get(spec, "start"), "start", &stage->strip_start));
        return spec_number(spec_get(spec, "stop"), "stop", &stage->strip_stop);
    case WORDPIECE:
        TRY(spec_flag(spec, "cleanup", true, &stage->cleans_up));
        return spec_text(spec, "prefix", memory, &stage->text);
    default: return PLI_OK;
    }
}

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    decoder *stages = target;
    decoder_stage *stage = &stages->stages[stages->count++];
    stage->type = type;
    TRY(read_settings(stage, memory, spec));
    bool reads_bytes = type == BYTE_LEVEL || type == BYTE_FALLBACK;
    bool needs_whole_tokens =
        reads_bytes || type == WORDPIECE || (type == REPLACE && !stage->pattern.is_one_character);
    if (needs_whole_tokens && stages->joins_tokens)
        return FAIL(PLI_ERROR_UNSUPPORTED, "it is not supported after a stage that joins tokens");
    stages->joins_tokens |= reads_bytes || type == FUSE;
    return PLI_OK;
}

pli_status decoder_load(decoder *result, const json_t *root, bool cleans_up, arena *memory) {
    static const spec_section section = {"decoder", "decoders", type_names, read_stage};
    if (!spec_get(root, section.name)) result->stages[result->count++].type = JOIN_WITH_SPACES;
    TRY(spec_read_stages(root, &section, result, memory));
    for (int i = 0; cleans_up && i < CLEANUP_RULES; i++)
        if (!cleanup_rules[i].only_in_wordpiece)
            result->stages[result->count++] = (decoder_stage){CLEAN_UP, .rule = &cleanup_rules[i]};
    return PLI_OK;
}

void decoder_free(decoder *stages) {
    for (int i = 0; i < stages->count; i++) pattern_free(&stages->stages[i].pattern);
}

/* ---- Bytes to characters ---- */

/* ByteLevel writes one U+FFFD for a broken character, and ByteFallback one for each byte of it. */
static void drop_held(const decoder_stage *stage, decoder_state *state, text_buffer *out) {
    for (size_t i = 0; i < state->held_length && (i == 0 || stage->type == BYTE_FALLBACK); i++)
        utf8_append(out, 0xFFFD);
    state->held_length = 0;
}

static void take_byte(const decoder_stage *stage, decoder_state *state, char byte,
                      text_buffer *out) {
    bool whole;
    state->held[state->held_length++] = byte;
    size_t good = utf8_prefix((span){state->held, state->held_length}, &whole);
    if (whole) {
        text_append(out, state->held, good);
        state->held_length = 0;
    } else if (good == 0) {
        drop_held(stage, state, out);
    } else if (good < state->held_length) {
        state->held_length = good;
        drop_held(stage, state, out);
        take_byte(stage, state, byte, out);
    }
}

/* The byte of a token such as <0xE2>, or -1. */
static int byte_of_token(span token) {
    if (token.length != 6 || !span_starts_with(token, span_of("<0x")) || token.bytes[5] != '>')
        return -1;
    char digits[] = {token.bytes[3], token.bytes[4], '\0'};
    return strspn(digits, "0123456789abcdefABCDEF") == 2 ? (int)strtol(digits, NULL, 16) : -1;
}

/* ---- Running ---- */

static pli_status run_stage(decoder_stream *stream, int index, span part, bool begins);

/* Sends what a stage wrote to the next one. */
static pli_status pass_on(decoder_stream *stream, int index, bool begins) {
    text_buffer *out = &stream->buffers[index];
    TRY(buffer_status(out));
    TRY(run_stage(stream, index + 1, buffer_span(out), begins));
    text_truncate(out, 0);
    return PLI_OK;
}

/* A run of byte tokens becomes one token. */
static pli_status run_byte_fallback(decoder_stream *stream, int index, span token) {
    const decoder_stage *stage = &stream->stages->stages[index];
    decoder_state *state = &stream->states[index];
    int byte = byte_of_token(token);
    bool was_in_run = state->in_byte_run;
    state->in_byte_run = byte >= 0;
    if (byte >= 0) {
        take_byte(stage, state, (char)byte, &stream->buffers[index]);
        return pass_on(stream, index, !was_in_run);
    }
    drop_held(stage, state, &stream->buffers[index]);
    if (was_in_run) TRY(pass_on(stream, index, false));
    return run_stage(stream, index + 1, token, true);
}

/* Holds back the characters that may turn out to end the token. */
static void strip(const decoder_stage *stage, decoder_state *state, span part, text_buffer *out) {
    for (size_t width; part.length; part = span_from(part, width)) {
        width = utf8_width(part.bytes[0]);
        if (!span_starts_with(part, stage->text)) {
            for (; state->held_characters; state->held_characters--) span_append(out, stage->text);
            state->left_to_strip = 0;
            text_append(out, part.bytes, width);
        } else if (state->left_to_strip) {
            state->left_to_strip--;
        } else if (state->held_characters < stage->strip_stop) {
            state->held_characters++;
        } else {
            span_append(out, stage->text);
        }
    }
}

/* A token with the prefix continues a word, and any other starts one. */
static void join_wordpiece(const decoder_stage *stage, span token, bool is_first,
                           text_buffer *out) {
    bool continues = !is_first && span_starts_with(token, stage->text);
    if (!is_first && !continues) text_add(out, " ");
    span_append(out, continues ? span_from(token, stage->text.length) : token);
    for (int i = 0; stage->cleans_up && i < CLEANUP_RULES; i++)
        cleanup_apply(&cleanup_rules[i], out);
}

static void clean_up(const decoder_stage *stage, decoder_state *state, span part,
                     text_buffer *out) {
    text_append(out, state->held, state->held_length);
    span_append(out, part);
    state->held_length = cleanup_apply(stage->rule, out);
    memcpy(state->held, text_string(out) + out->length - state->held_length, state->held_length);
    text_truncate(out, out->length - state->held_length);
}

static pli_status run_stage(decoder_stream *stream, int index, span part, bool begins) {
    if (index == stream->stages->count) {
        span_append(&stream->output, part);
        return buffer_status(&stream->output);
    }
    const decoder_stage *stage = &stream->stages->stages[index];
    decoder_state *state = &stream->states[index];
    text_buffer *out = &stream->buffers[index];
    if (begins) {
        state->past_first = state->started;
        state->started = true;
        state->left_to_strip = stage->strip_start;
        state->held_characters = 0;
    }
    bool begins_text = begins && !state->past_first;
    span replacement = stage->text;
    size_t head;
    switch (stage->type) {
    case BYTE_FALLBACK: return run_byte_fallback(stream, index, part);
    case FUSE: return run_stage(stream, index + 1, part, begins_text);
    case BYTE_LEVEL:
        text_truncate(&stream->bytes, 0);
        byte_alphabet_read(part, &stream->bytes);
        TRY(buffer_status(&stream->bytes));
        for (size_t i = 0; i < stream->bytes.length; i++)
            take_byte(stage, state, stream->bytes.bytes[i], out);
        return pass_on(stream, index, begins_text);
    case METASPACE:
        replacement = span_of(state->past_first || stage->scheme == PREPEND_NEVER ? " " : "");
        /* fall through */
    case REPLACE:
        TRY(pattern_replace(&stage->pattern, (piece){.text = part}, replacement, &stream->patterns,
                            out, &head));
        break;
    case STRIP: strip(stage, state, part, out); break;
    case WORDPIECE: join_wordpiece(stage, part, begins_text, out); break;
    case CLEAN_UP: clean_up(stage, state, part, out); break;
    default:
        if (!begins_text) text_add(out, " ");
        span_append(out, part);
    }
    return pass_on(stream, index, begins);
}

static pli_status end_text(decoder_stream *stream) {
    for (int i = 0; i < stream->stages->count; i++) {
        const decoder_stage *stage = &stream->stages->stages[i];
        decoder_state *state = &stream->states[i];
        if (!state->held_length) continue;
        if (stage->type == CLEAN_UP)
            text_append(&stream->buffers[i], state->held, state->held_length);
        else
            drop_held(stage, state, &stream->buffers[i]);
        TRY(pass_on(stream, i, false));
    }
    memset(stream->states, 0, sizeof stream->states);
    return PLI_OK;
}

static void free_buffers(decoder_stream *stream) {
    for (int i = 0; i < stream->stages->count; i++) text_free(&stream->buffers[i]);
    text_free(&stream->bytes);
    text_free(&stream->output);
}

pli_status decoder_stream_push(decoder_stream *stream, const span *token) {
    decoder_state before[MAX_DECODER_STAGES];
    size_t state_bytes = (size_t)stream->stages->count * sizeof *before;
    memcpy(before, stream->states, state_bytes);
    text_truncate(&stream->output, 0);
    pli_status status = token ? run_stage(stream, 0, *token, true) : end_text(stream);
    if (status != PLI_OK) {
        memcpy(stream->states, before, state_bytes);
        free_buffers(stream);
    }
    return status;
}

void decoder_stream_free(decoder_stream *stream) {
    free_buffers(stream);
    pattern_scratch_free(&stream->patterns);
}

pli_status decoder_token_bytes(const decoder *stages, span token, text_buffer *out) {
    int byte = byte_of_token(token);
    for (int i = 0; i < stages->count; i++) {
        if (stages->stages[i].type == BYTE_LEVEL)
            byte_alphabet_read(token, out);
        else if (stages->stages[i].type == BYTE_FALLBACK && byte >= 0)
            text_append(out, &(char){(char)byte}, 1);
        else
            continue;
        return buffer_status(out);
    }
    /* The first token of a text may lose its space, so a letter goes first, and is dropped. */
    span letter = span_of("a");
    const span *tokens[] = {&letter, &token, NULL};
    decoder_stream stream = {.stages = stages};
    text_buffer text = {0};
    pli_status status = PLI_OK;
    for (int i = 0; i < COUNT_OF(tokens) && status == PLI_OK; i++) {
        status = decoder_stream_push(&stream, tokens[i]);
        span_append(&text, buffer_span(&stream.output));
    }
    if (status == PLI_OK) status = buffer_status(&text);
    span_append(out, span_from(buffer_span(&text), span_starts_with(buffer_span(&text), letter)));
    text_free(&text);
    decoder_stream_free(&stream);
    return status == PLI_OK ? buffer_status(out) : status;
}
