/* Compiling and running patterns, with limits that grow with the text. */
#include "lm/text/tokenizer/pattern.h"

#include "lm/common/unicode.h"
#include "lm/text/tokenizer/oniguruma.h"

enum {
    FIRST_STACK_BYTES = 1 << 20,
    BASE_MATCH_STEPS = 10 << 20,
    MATCH_STEPS_PER_BYTE = 64,
    PCRE2_MESSAGE_BYTES = 256,
};

static pli_status fail_with_code(int code, const char *action) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return FAIL(PLI_ERROR_MEMORY, "out of memory: cannot %s", action);
    PCRE2_UCHAR message[PCRE2_MESSAGE_BYTES];
    pcre2_get_error_message(code, message, sizeof message);
    return FAIL(PLI_ERROR_UNSUPPORTED, "cannot %s: %s", action, (const char *)message);
}

static pli_status compile(pattern *result, span source, uint32_t options) {
    int code;
    PCRE2_SIZE offset;
    result->code = pcre2_compile((PCRE2_SPTR)source.bytes, source.length, options | PCRE2_UTF,
                                 &code, &offset, NULL);
    if (!result->code) return fail_with_code(code, "compile it");
    result->has_jit = pcre2_jit_compile(result->code, PCRE2_JIT_COMPLETE) == 0;
    return PLI_OK;
}

pli_status pattern_from_literal(pattern *result, span literal) {
    result->is_one_character = literal.length && literal.length == utf8_width(literal.bytes[0]);
    return compile(result, literal, PCRE2_LITERAL);
}

pli_status pattern_from_pcre2(pattern *result, const char *source) {
    return compile(result, span_of(source), PCRE2_UCP);
}

pli_status pattern_load(pattern *result, const json_t *stage, arena *memory) {
    const json_t *spec = spec_get(stage, "pattern");
    span source;
    if (spec_get(spec, "String")) {
        TRY(spec_text(spec, "String", memory, &source));
        return spec_within("pattern", pattern_from_literal(result, source));
    }
    if (!spec_get(spec, "Regex"))
        return FAIL(PLI_ERROR_FORMAT, "\"pattern\" must hold a \"String\" or a \"Regex\"");
    TRY(spec_text(spec, "Regex", memory, &source));
    text_buffer rewritten = {0};
    pli_status status = oniguruma_to_pcre2(source, &rewritten);
    if (status == PLI_OK) status = compile(result, buffer_span(&rewritten), PCRE2_UCP);
    text_free(&rewritten);
    if (status == PLI_OK) return PLI_OK;
    return FAIL(status, "pattern \"%.*s\": %s", SPAN_SHOWN(source), pli_last_error());
}

void pattern_free(pattern *compiled) { pcre2_code_free(compiled->code); }

void pattern_scratch_free(pattern_scratch *scratch) {
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    pcre2_jit_stack_free(scratch->stack);
}

/* A repeated group takes stack in proportion to the text that it matches. */
static pli_status grow_stack(pattern_scratch *scratch) {
    size_t bytes = scratch->stack ? 4 * scratch->stack_bytes : FIRST_STACK_BYTES;
    pcre2_jit_stack *stack = mem_admit(bytes) ? pcre2_jit_stack_create(bytes, bytes, NULL) : NULL;
    if (!stack) return mem_fail(bytes);
    pcre2_jit_stack_assign(scratch->context, NULL, stack);
    pcre2_jit_stack_free(scratch->stack);
    scratch->stack = stack;
    scratch->stack_bytes = bytes;
    return PLI_OK;
}

static pli_status search(const pattern *compiled, span text, size_t from, pattern_scratch *scratch,
                         pattern_match *match) {
    if (!scratch->match) scratch->match = pcre2_match_data_create(1, NULL);
    if (!scratch->context) scratch->context = pcre2_match_context_create(NULL);
    if (!scratch->match || !scratch->context)
        return fail_with_code(PCRE2_ERROR_NOMEMORY, "match the tokenizer's pattern");
    /* This limit is enough for any sane pattern on any text, but stops exponential backtracking. */
    uint64_t steps = BASE_MATCH_STEPS + MATCH_STEPS_PER_BYTE * (uint64_t)text.length;
    uint32_t limit = steps < UINT32_MAX ? (uint32_t)steps : UINT32_MAX;
    pcre2_set_match_limit(scratch->context, limit);
    pcre2_set_depth_limit(scratch->context, limit);
    int code;
    while ((code = (compiled->has_jit ? pcre2_jit_match : pcre2_match)(
                compiled->code, (PCRE2_SPTR)text.bytes, text.length, from, PCRE2_NO_UTF_CHECK,
                scratch->match, scratch->context)) == PCRE2_ERROR_JIT_STACKLIMIT)
        TRY(grow_stack(scratch));
    if (code < PCRE2_ERROR_NOMATCH) return fail_with_code(code, "match the tokenizer's pattern");
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(scratch->match);
    match->found = code >= 0;
    match->start = match->found ? bounds[0] : text.length;
    match->end = match->found ? bounds[1] : text.length;
    return PLI_OK;
}

pli_status pattern_next(const pattern *compiled, span text, pattern_scratch *scratch,
                        pattern_match *match) {
    pattern_match last = *match;
    *match = (pattern_match){text.length, text.length, false};
    if (last.end == text.length) return PLI_OK;
    TRY(search(compiled, text, last.end, scratch, match));
    /* An empty match that touches the last one does not count. */
    if (last.found && match->found && match->end == last.end)
        return search(compiled, text, last.end + utf8_width(text.bytes[last.end]), scratch, match);
    return PLI_OK;
}

pli_status pattern_replace(const pattern *compiled, piece input, span replacement,
                           pattern_scratch *scratch, text_buffer *out, size_t *head) {
    pattern_match match = {0};
    *head = 0;
    do {
        size_t done = match.end;
        TRY(pattern_next(compiled, input.text, scratch, &match));
        piece gap = piece_slice(input, done, match.start);
        if (gap.head) *head = out->length + gap.head;
        span_append(out, gap.text);
        if (match.found) span_append(out, replacement);
        /* A replacement is in the head only if its whole match is. */
        if (match.found && input.head && match.end <= input.head) *head = out->length;
    } while (match.found);
    return buffer_status(out);
}
