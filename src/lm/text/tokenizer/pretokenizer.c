/* Loading and running pre-tokenizers. Each part goes through all later stages as soon as it is cut,
 * so no list of words is ever built. */
#include "lm/text/tokenizer/pretokenizer.h"

#include "lm/common/unicode.h"
#include "lm/text/tokenizer/bert_text.h"
#include "lm/text/tokenizer/oniguruma.h"

enum {
    BYTE_LEVEL,
    METASPACE,
    SPLIT,
    DIGITS,
    PUNCTUATION,
    WHITESPACE,
    WHITESPACE_SPLIT,
    BERT,
    TYPE_COUNT
};

static const char *const type_names[TYPE_COUNT + 1] = {
    [BYTE_LEVEL] = "ByteLevel",
    [METASPACE] = "Metaspace",
    [SPLIT] = "Split",
    [DIGITS] = "Digits",
    [PUNCTUATION] = "Punctuation",
    [WHITESPACE] = "Whitespace",
    [WHITESPACE_SPLIT] = "WhitespaceSplit",
    [BERT] = "BertPreTokenizer",
};

/* What becomes of a delimiter. */
enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS, BEHAVIOR_COUNT };

static const char *const behavior_names[BEHAVIOR_COUNT + 1] = {
    [ISOLATED] = "Isolated",
    [REMOVED] = "Removed",
    [MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
    [MERGED_WITH_NEXT] = "MergedWithNext",
    [CONTIGUOUS] = "Contiguous",
};

/* ---- Loading ---- */

#define CLASS_JOINED_WORD CLASS_WORD "\\x{200C}\\x{200D}"

/* GPT-2's rule, which the ByteLevel type implies. */
static const char byte_level_words[] =
    "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^" CLASS_SPACE "\\p{L}\\p{N}]+"
    "|[" CLASS_SPACE "]+(?![^" CLASS_SPACE "])|[" CLASS_SPACE "]+";

pli_status metaspace_load(const json_t *spec, arena *memory, span *marker, prepend_scheme *scheme) {
    static const char *const names[] = {
        [PREPEND_ALWAYS] = "always", [PREPEND_FIRST] = "first", [PREPEND_NEVER] = "never", NULL};
    bool add_prefix_space; /* the older spelling */
    int index;
    TRY(spec_flag(spec, "add_prefix_space", true, &add_prefix_space));
    TRY(spec_choice(spec, "prepend_scheme", names, PREPEND_ALWAYS, &index));
    *scheme = add_prefix_space ? (prepend_scheme)index : PREPEND_NEVER;
    return spec_character(spec, "replacement", memory, marker);
}

static pli_status read_byte_level(pretokenizer_stage *stage, const json_t *spec) {
    bool add_prefix_space, use_regex;
    TRY(spec_flag(spec, "add_prefix_space", true, &add_prefix_space));
    TRY(spec_flag(spec, "use_regex", true, &use_regex));
    stage->spell_bytes = true;
    if (add_prefix_space) stage->marker = span_of(" ");
    return use_regex ? pattern_from_pcre2(&stage->pattern, byte_level_words) : PLI_OK;
}

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    pretokenizer *stages = target;
    pretokenizer_stage *stage = &stages->stages[stages->count++];
    bool split, individual;
    switch (type) {
    case BYTE_LEVEL: return read_byte_level(stage, spec);
    case METASPACE:
        TRY(metaspace_load(spec, memory, &stage->marker, &stage->scheme));
        TRY(spec_flag(spec, "split", true, &split));
        stage->behavior = MERGED_WITH_NEXT;
        return split ? pattern_from_literal(&stage->pattern, stage->marker) : PLI_OK;
    case SPLIT:
        TRY(spec_choice(spec, "behavior", behavior_names, -1, &stage->behavior));
        TRY(spec_flag(spec, "invert", false, &stage->invert));
        return pattern_load(&stage->pattern, spec, memory);
    case DIGITS:
        TRY(spec_flag(spec, "individual_digits", false, &individual));
        return pattern_from_pcre2(&stage->pattern, individual ? "\\p{N}" : "\\p{N}+");
    case PUNCTUATION:
        TRY(spec_choice(spec, "behavior", behavior_names, ISOLATED, &stage->behavior));
        return pattern_from_pcre2(&stage->pattern, "[\\p{P}$+<=>^`|~]");
    case WHITESPACE:
        stage->behavior = REMOVED;
        stage->invert = true;
        return pattern_from_pcre2(&stage->pattern, "[" CLASS_JOINED_WORD "]+"
                                                   "|[^" CLASS_JOINED_WORD CLASS_SPACE "]+");
    default:
        stage->split_spaces = true;
        stage->split_punctuation = type == BERT;
        return PLI_OK;
    }
}

pli_status pretokenizer_load(pretokenizer *result, const json_t *root, arena *memory) {
    static const spec_section section = {"pre_tokenizer", "pretokenizers", type_names, read_stage};
    return spec_read_stages(root, &section, result, memory);
}

void pretokenizer_free(pretokenizer *stages) {
    for (int i = 0; i < stages->count; i++) pattern_free(&stages->stages[i].pattern);
}

/* ---- Running ---- */

static pli_status run_stage(word_splitter *splitter, int index, piece input);

static void append_marked(text_buffer *out, span text, span marker) {
    for (const char *space; (space = memchr(text.bytes, ' ', text.length));) {
        size_t before = (size_t)(space - text.bytes);
        text_append(out, text.bytes, before);
        span_append(out, marker);
        text = span_from(text, before + 1);
    }
    span_append(out, text);
}

static piece mark_spaces(const pretokenizer_stage *stage, piece input, text_buffer *out) {
    bool wanted = stage->scheme == PREPEND_ALWAYS || (stage->scheme == PREPEND_FIRST && input.head);
    bool present = input.text.bytes[0] == ' ' || span_starts_with(input.text, stage->marker);
    text_truncate(out, 0);
    if (wanted && !present) span_append(out, stage->marker);
    append_marked(out, (span){input.text.bytes, input.head}, stage->marker);
    size_t head = input.head ? out->length : 0;
    append_marked(out, span_from(input.text, input.head), stage->marker);
    return (piece){buffer_span(out), head};
}

static pli_status pass_on(word_splitter *splitter, int index, piece part) {
    if (!splitter->stages->stages[index].spell_bytes) return run_stage(splitter, index + 1, part);
    text_buffer *out = &splitter->spelled[index];
    text_truncate(out, 0);
    byte_alphabet_spell((span){part.text.bytes, part.head}, out);
    size_t head = out->length;
    byte_alphabet_spell(span_from(part.text, part.head), out);
    TRY(buffer_status(out));
    return run_stage(splitter, index + 1, (piece){buffer_span(out), head});
}

/* The part being built from consecutive matches and gaps, and whether the last was a delimiter. */
typedef struct {
    size_t start, end;
    bool is_delimiter;
} open_part;

static bool continues_part(int behavior, bool after_delimiter, bool is_delimiter) {
    switch (behavior) {
    case MERGED_WITH_PREVIOUS: return is_delimiter && !after_delimiter;
    case MERGED_WITH_NEXT: return after_delimiter && !is_delimiter;
    case CONTIGUOUS: return is_delimiter == after_delimiter;
    default: return false;
    }
}

static pli_status close_part(word_splitter *splitter, int index, piece input, open_part *part) {
    piece closed = piece_slice(input, part->start, part->end);
    part->start = part->end;
    if (part->is_delimiter && splitter->stages->stages[index].behavior == REMOVED) return PLI_OK;
    return pass_on(splitter, index, closed);
}

static pli_status advance(word_splitter *splitter, int index, piece input, open_part *part,
                          size_t end, bool is_delimiter) {
    if (!continues_part(splitter->stages->stages[index].behavior, part->is_delimiter, is_delimiter))
        TRY(close_part(splitter, index, input, part));
    part->end = end;
    part->is_delimiter = is_delimiter;
    return PLI_OK;
}

static pli_status split(word_splitter *splitter, int index, piece input) {
    const pretokenizer_stage *stage = &splitter->stages->stages[index];
    open_part part = {0};
    pattern_match match = {0};
    do {
        TRY(pattern_next(&stage->pattern, input.text, splitter->patterns, &match));
        if (match.start > part.end)
            TRY(advance(splitter, index, input, &part, match.start, stage->invert));
        if (match.found) TRY(advance(splitter, index, input, &part, match.end, !stage->invert));
    } while (match.found);
    return close_part(splitter, index, input, &part);
}

static pli_status split_at_spaces(word_splitter *splitter, int index, piece input) {
    bool split_punctuation = splitter->stages->stages[index].split_punctuation;
    for (size_t start = 0, end; start < input.text.length; start = end) {
        end = bert_next_word(input.text, &start, split_punctuation);
        TRY(run_stage(splitter, index + 1, piece_slice(input, start, end)));
    }
    return PLI_OK;
}

static pli_status run_stage(word_splitter *splitter, int index, piece input) {
    if (!input.text.length) return PLI_OK;
    if (index == splitter->stages->count) return splitter->take_word(splitter->context, input.text);
    const pretokenizer_stage *stage = &splitter->stages->stages[index];
    if (stage->split_spaces) return split_at_spaces(splitter, index, input);
    if (stage->marker.length) {
        input = mark_spaces(stage, input, &splitter->marked[index]);
        TRY(buffer_status(&splitter->marked[index]));
    }
    return stage->pattern.code ? split(splitter, index, input) : pass_on(splitter, index, input);
}

pli_status word_splitter_run(word_splitter *splitter, piece text) {
    return run_stage(splitter, 0, text);
}

void word_splitter_free(word_splitter *splitter) {
    for (int i = 0; i < splitter->stages->count; i++) {
        text_free(&splitter->marked[i]);
        text_free(&splitter->spelled[i]);
    }
}
