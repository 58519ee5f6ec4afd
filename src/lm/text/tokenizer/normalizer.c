/* Loading and running normalizers. */
#include "lm/text/tokenizer/normalizer.h"

#include "lm/common/unicode.h"

enum { NFC, NFD, NFKC, NFKD, LOWERCASE, PREPEND, REPLACE, STRIP, TYPE_COUNT };

static const char *const type_names[TYPE_COUNT + 1] = {
    [NFC] = "NFC",
    [NFD] = "NFD",
    [NFKC] = "NFKC",
    [NFKD] = "NFKD",
    [LOWERCASE] = "Lowercase",
    [PREPEND] = "Prepend",
    [REPLACE] = "Replace",
    [STRIP] = "Strip",
};

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    normalizer *stages = target;
    normalizer_stage *stage = &stages->stages[stages->count++];
    stage->type = type;
    switch (type) {
    case PREPEND: return spec_text(spec, "prepend", memory, &stage->text);
    case REPLACE:
        TRY(spec_text(spec, "content", memory, &stage->text));
        return pattern_load(&stage->pattern, spec, memory);
    case STRIP:
        TRY(spec_flag(spec, "strip_left", true, &stage->strip_left));
        return spec_flag(spec, "strip_right", true, &stage->strip_right);
    default: return PLI_OK;
    }
}

pli_status normalizer_load(normalizer *result, const json_t *root, arena *memory) {
    static const spec_section section = {"normalizer", "normalizers", type_names, read_stage};
    return spec_read_stages(root, &section, result, memory);
}

void normalizer_free(normalizer *stages) {
    for (int i = 0; i < stages->count; i++) pattern_free(&stages->stages[i].pattern);
}

/* Runs a stage that maps a prefix of its input to a prefix of its output, so that running it on the
 * head alone gives the new head's length. */
static void rewrite(const normalizer_stage *stage, span text, text_buffer *out) {
    int type = stage->type;
    text_truncate(out, 0);
    if (!text.length) return;
    if (type == PREPEND) {
        span_append(out, stage->text);
        span_append(out, text);
    } else if (type == LOWERCASE) {
        unicode_lowercase(text, out);
    } else {
        unicode_form form = {.compose = type == NFC || type == NFKC,
                             .compatibility = type == NFKC || type == NFKD};
        unicode_normalize(text, form, out);
    }
}

static piece strip(const normalizer_stage *stage, piece input) {
    size_t start = stage->strip_left ? unicode_skip_space(input.text, 0) : 0,
           end = input.text.length;
    if (stage->strip_right) end = unicode_skip_space_back(input.text, end, start);
    return piece_slice(input, start, end);
}

/* Rounds the head's length up to the end of a character. */
static size_t whole_head(span text, size_t head) {
    while (head < text.length && (text.bytes[head] & 0xC0) == 0x80) head++;
    return head < text.length ? head : text.length;
}

pli_status normalizer_run(const normalizer *stages, piece *text, text_buffer buffers[2],
                          pattern_scratch *scratch) {
    for (int i = 0, turn = 0; i < stages->count; i++) {
        const normalizer_stage *stage = &stages->stages[i];
        if (stage->type == STRIP) {
            *text = strip(stage, *text);
            continue;
        }
        text_buffer *out = &buffers[turn++ % 2];
        size_t head;
        if (stage->type == REPLACE) {
            text_truncate(out, 0);
            TRY(pattern_replace(&stage->pattern, *text, stage->text, scratch, out, &head));
        } else {
            rewrite(stage, (span){text->text.bytes, text->head}, out);
            head = out->length;
            rewrite(stage, text->text, out);
            TRY(buffer_status(out));
        }
        *text = (piece){buffer_span(out), whole_head(buffer_span(out), head)};
    }
    return PLI_OK;
}
