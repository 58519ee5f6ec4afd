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

static pli_status read_step(void *target, arena *memory, int type, const json_t *spec) {
    normalizer *steps = target;
    normalizer_step *step = &steps->steps[steps->count++];
    step->type = type;
    switch (type) {
    case PREPEND: return spec_text(spec, "prepend", memory, &step->text);
    case REPLACE:
        TRY(spec_text(spec, "content", memory, &step->text));
        return pattern_load(&step->pattern, spec, memory);
    case STRIP:
        TRY(spec_flag(spec, "strip_left", true, &step->strip_left));
        return spec_flag(spec, "strip_right", true, &step->strip_right);
    default: return PLI_OK;
    }
}

pli_status normalizer_load(normalizer *result, const json_t *root, arena *memory) {
    static const spec_section section = {"normalizer", "normalizers", type_names, read_step};
    return spec_read_steps(root, &section, result, memory);
}

void normalizer_free(normalizer *steps) {
    for (int i = 0; i < steps->count; i++) pattern_free(&steps->steps[i].pattern);
}

/* The steps that turn a prefix of the input into a prefix of the output. */
static void rewrite(const normalizer_step *step, span text, text_buffer *out) {
    int type = step->type;
    text_truncate(out, 0);
    if (!text.length) return;
    if (type == PREPEND) {
        span_append(out, step->text);
        span_append(out, text);
    } else if (type == LOWERCASE) {
        unicode_lowercase(text, out);
    } else {
        unicode_form form = {.compose = type == NFC || type == NFKC,
                             .compatibility = type == NFKC || type == NFKD};
        unicode_normalize(text, form, out);
    }
}

static piece strip(const normalizer_step *step, piece input) {
    size_t start = step->strip_left ? unicode_skip_space(input.text, 0) : 0,
           end = input.text.length;
    if (step->strip_right) end = unicode_skip_space_back(input.text, end, start);
    return piece_slice(input, start, end);
}

/* The head's length after a step, made to end where a character does. */
static size_t whole_head(span text, size_t head) {
    while (head < text.length && (text.bytes[head] & 0xC0) == 0x80) head++;
    return head < text.length ? head : text.length;
}

pli_status normalizer_run(const normalizer *steps, piece *text, text_buffer buffers[2],
                          pattern_scratch *scratch) {
    for (int i = 0, turn = 0; i < steps->count; i++) {
        const normalizer_step *step = &steps->steps[i];
        if (step->type == STRIP) {
            *text = strip(step, *text);
            continue;
        }
        text_buffer *out = &buffers[turn++ % 2];
        size_t head;
        if (step->type == REPLACE) {
            text_truncate(out, 0);
            TRY(pattern_replace(&step->pattern, *text, step->text, scratch, out, &head));
        } else {
            rewrite(step, (span){text->text.bytes, text->head}, out);
            head = out->length;
            rewrite(step, text->text, out);
            TRY(buffer_status(out));
        }
        *text = (piece){buffer_span(out), whole_head(buffer_span(out), head)};
    }
    return PLI_OK;
}
