/* Loading and running normalizers. */
#include "lm/text/tokenizer/normalizer.h"

#include "lm/common/unicode.h"
#include "lm/text/tokenizer/bert_text.h"

enum {
    NFC,
    NFD,
    NFKC,
    NFKD,
    LOWERCASE,
    PREPEND,
    REPLACE,
    STRIP,
    STRIP_ACCENTS,
    PRECOMPILED,
    BERT,
    TYPE_COUNT
};
enum { BERT_CLEAN = TYPE_COUNT, BERT_IDEOGRAPHS, BERT_ACCENTS }; /* parts of a BertNormalizer */

static const char *const type_names[TYPE_COUNT + 1] = {
    [NFC] = "NFC",
    [NFD] = "NFD",
    [NFKC] = "NFKC",
    [NFKD] = "NFKD",
    [LOWERCASE] = "Lowercase",
    [PREPEND] = "Prepend",
    [REPLACE] = "Replace",
    [STRIP] = "Strip",
    [STRIP_ACCENTS] = "StripAccents",
    [PRECOMPILED] = "Precompiled",
    [BERT] = "BertNormalizer",
};

static pli_status read_bert(normalizer *stages, const json_t *spec) {
    static const int types[BERT_STAGES] = {BERT_CLEAN, BERT_IDEOGRAPHS, NFD, BERT_ACCENTS,
                                           LOWERCASE};
    bool clean, ideographs, lowercase, accents;
    TRY(spec_flag(spec, "clean_text", true, &clean));
    TRY(spec_flag(spec, "handle_chinese_chars", true, &ideographs));
    TRY(spec_flag(spec, "lowercase", true, &lowercase));
    TRY(spec_flag(spec, "strip_accents", lowercase, &accents));
    const bool wanted[BERT_STAGES] = {clean, ideographs, accents, accents, lowercase};
    for (int i = 0; i < BERT_STAGES; i++)
        if (wanted[i]) stages->stages[stages->count++].type = types[i];
    return PLI_OK;
}

static pli_status read_precompiled(normalizer_stage *stage, arena *memory, const json_t *spec) {
    const char *name = "precompiled_charsmap";
    const json_t *text = spec_get(spec, name);
    if (!json_is_string(text)) return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a string", name);
    charsmap *rules = ARENA_NEW(memory, charsmap, 1);
    if (!rules) return PLI_ERROR_MEMORY;
    stage->rules = rules;
    span base64 = {json_string_value(text), json_string_length(text)};
    return spec_within(name, charsmap_load(rules, base64, memory));
}

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    normalizer *stages = target;
    if (type == BERT) return read_bert(stages, spec);
    stages->has_lowercase |= type == LOWERCASE;
    normalizer_stage *stage = &stages->stages[stages->count++];
    stage->type = type;
    switch (type) {
    case PRECOMPILED: return read_precompiled(stage, memory, spec);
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
    switch (type) {
    case PREPEND:
        span_append(out, stage->text);
        span_append(out, text);
        break;
    case LOWERCASE: unicode_lowercase(text, out); break;
    case STRIP_ACCENTS: bert_drop_marks(text, out); break;
    case PRECOMPILED: charsmap_apply(stage->rules, text, out); break;
    case BERT_CLEAN: bert_clean(text, out); break;
    case BERT_IDEOGRAPHS: bert_space_ideographs(text, out); break;
    case BERT_ACCENTS: bert_drop_nonspacing_marks(text, out); break;
    default:
        unicode_normalize(text,
                          (unicode_form){.compose = type == NFC || type == NFKC,
                                         .compatibility = type == NFKC || type == NFKD},
                          out);
    }
}

static bool keeps_ascii(int type) {
    return type <= NFKD || type == STRIP_ACCENTS || type == BERT_IDEOGRAPHS || type == BERT_ACCENTS;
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

pli_status normalizer_run(const normalizer *stages, bool lowercase, piece *text,
                          text_buffer buffers[2], pattern_scratch *scratch) {
    static const normalizer_stage lowering = {.type = LOWERCASE};
    for (int i = lowercase && !stages->has_lowercase ? -1 : 0, turn = 0; i < stages->count; i++) {
        const normalizer_stage *stage = i < 0 ? &lowering : &stages->stages[i];
        if (keeps_ascii(stage->type) && utf8_ascii_length(text->text) == text->text.length)
            continue;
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
