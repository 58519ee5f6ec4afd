/* Loading added tokens, and finding them in text. */
#include "lm/text/tokenizer/added.h"

#include "lm/common/unicode.h"

typedef struct added_node {
    struct added_node *child, *sibling;
    const added_token *token;
    char byte;
} added_node;

/* ---- Loading ---- */

typedef struct {
    const token_vocab *vocab;
    const normalizer *normalization;
    arena *memory;
    map by_content;
    int32_t next_id;
    text_buffer buffers[2];
    pattern_scratch patterns;
} added_loader;

static pli_status insert(added_set *set, const added_token *token, arena *memory) {
    if (token->text.length > MAX_SEARCHED_BYTES)
        return FAIL(PLI_ERROR_UNSUPPORTED, "token %d is longer than %d bytes", token->id,
                    MAX_SEARCHED_BYTES);
    if (!token->text.length) return PLI_OK;
    added_node **link = &set->roots[(uint8_t)token->text.bytes[0]];
    for (size_t i = 0; i < token->text.length; i++, link = &(*link)->child) {
        while (*link && (*link)->byte != token->text.bytes[i]) link = &(*link)->sibling;
        if (!*link) *link = ARENA_NEW(memory, added_node, 1);
        if (!*link) return PLI_ERROR_MEMORY;
        (*link)->byte = token->text.bytes[i];
        if (i + 1 == token->text.length && !(*link)->token) (*link)->token = token;
    }
    set->has_tokens = true;
    return PLI_OK;
}

static pli_status read_flags(const json_t *spec, added_token *token) {
    TRY(spec_flag(spec, "special", false, &token->special));
    TRY(spec_flag(spec, "normalized", !token->special, &token->normalized));
    TRY(spec_flag(spec, "single_word", false, &token->single_word));
    TRY(spec_flag(spec, "lstrip", false, &token->lstrip));
    return spec_flag(spec, "rstrip", false, &token->rstrip);
}

/* As in `tokenizers`, a token's id is the model's or else the next free one, whatever the file
 * says. A repeated token replaces the earlier one. */
static pli_status read_token(added_loader *loader, const json_t *spec, added_token *token) {
    int32_t stated_id;
    TRY(spec_text(spec, "content", loader->memory, &token->text));
    TRY(spec_number(spec_get(spec, "id"), "id", &stated_id));
    TRY(read_flags(spec, token));
    span text = token->text;
    if (!text.length) return PLI_OK;
    added_token *earlier = map_get(&loader->by_content, text.bytes, text.length);
    token->id = earlier ? earlier->id : vocab_find(loader->vocab, text);
    if (token->id == NO_TOKEN) token->id = loader->next_id++;
    if (earlier) earlier->text.length = 0;
    if (token->id != stated_id && !json_is_true(spec_get(spec, ANY_ID)))
        pli_report(PLI_LOG_WARNING, "added token \"%.*s\" gets id %d, though the file says %d",
                   SPAN_SHOWN(text), token->id, stated_id);
    bool stored = map_put(&loader->by_content, loader->memory, text.bytes, text.length, token);
    return stored ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status normalize(added_loader *loader, bool lowercase, added_token *token) {
    piece normal = {.text = token->text};
    TRY(normalizer_run(loader->normalization, lowercase, &normal, loader->buffers,
                       &loader->patterns));
    token->text = normal.text;
    token->text.bytes = arena_copy(loader->memory, normal.text.bytes, normal.text.length);
    return token->text.bytes ? PLI_OK : PLI_ERROR_MEMORY;
}

static void note_special(const added_token *token, added_tokens *result) {
    result->has_normalized_special |= token->normalized;
    for (size_t end = 0; end < token->text.length;) {
        bool is_first = end == 0;
        int32_t code = utf8_next(token->text, &end);
        if (is_first || !(unicode_is_word(code) || unicode_is_space(code)))
            result->telltale[(uint8_t)token->text.bytes[end - 1]] = true;
    }
}

static pli_status index_token(added_loader *loader, added_token *token, added_tokens *result) {
    if (!token->text.length) return PLI_OK;
    if (token->special) note_special(token, result);
    if (!map_put(&result->by_id, loader->memory, &token->id, sizeof token->id, token))
        return PLI_ERROR_MEMORY;
    if (!token->normalized) return insert(&result->raw, token, loader->memory);
    added_token *lowered = arena_copy(loader->memory, token, sizeof *token);
    if (!lowered) return PLI_ERROR_MEMORY;
    TRY(normalize(loader, false, token));
    TRY(insert(&result->normalized, token, loader->memory));
    TRY(normalize(loader, true, lowered));
    return insert(&result->lowered, lowered, loader->memory);
}

static pli_status read_tokens(added_loader *loader, const json_t *list, added_tokens *result) {
    size_t count = json_array_size(list);
    added_token *tokens = ARENA_NEW(loader->memory, added_token, count);
    if (!tokens) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) {
        pli_status status = read_token(loader, json_array_get(list, i), &tokens[i]);
        if (status != PLI_OK) return FAIL(status, "entry %zu: %s", i + 1, pli_last_error());
    }
    for (size_t i = 0; i < count; i++) TRY(index_token(loader, &tokens[i], result));
    return PLI_OK;
}

pli_status added_load(added_tokens *result, const json_t *root, const token_vocab *vocab,
                      const normalizer *normalization, arena *memory) {
    if (!spec_get(root, "added_tokens")) return PLI_OK;
    const json_t *list;
    TRY(spec_list(root, "added_tokens", &list));
    added_loader loader = {
        .vocab = vocab, .normalization = normalization, .memory = memory, .next_id = vocab->size};
    pli_status status = read_tokens(&loader, list, result);
    result->by_content = loader.by_content;
    text_free(&loader.buffers[0]);
    text_free(&loader.buffers[1]);
    pattern_scratch_free(&loader.patterns);
    return spec_within("added_tokens", status);
}

/* ---- Finding ---- */

/* Marks do not hinder a match. *end is set only if there is one. */
static const added_token *longest_at(const added_set *set, span text, size_t offset, span mark,
                                     size_t *end) {
    const added_token *longest = NULL;
    const added_node *node = set->roots[(uint8_t)text.bytes[offset]];
    while (node && offset < text.length) {
        if (node->byte == text.bytes[offset]) {
            offset++;
            if (mark.length && span_starts_with(span_from(text, offset), mark))
                offset += mark.length;
            if (node->token) longest = node->token, *end = offset;
            node = node->child;
        } else {
            node = node->sibling;
        }
    }
    return longest;
}

static bool touches_word(span text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(utf8_previous(text, &start))) ||
           (end < text.length && unicode_is_word(utf8_next(text, &end)));
}

void added_next(const added_set *set, span text, added_match *match) {
    match->gap_start = match->taken;
    while (set->has_tokens && match->searched < text.length) {
        size_t start = match->searched, end = start + 1;
        const added_token *token = longest_at(set, text, start, match->mark, &end);
        match->searched = end;
        if (!token ||
            (token->special && (match->skips_special || end - start > token->text.length)) ||
            (token->single_word && touches_word(text, start, end)))
            continue;
        /* The search resumes inside white space that a token stripped. Remembering where that ends
         * avoids scanning it again. */
        if (token->rstrip && end > match->space_end)
            match->space_end = unicode_skip_space(text, end);
        if (token->rstrip) end = match->space_end;
        if (token->lstrip && end <= match->taken) continue;
        if (token->lstrip) start = unicode_skip_space_back(text, start, match->taken);
        match->token = token;
        match->gap_end = start > match->taken ? start : match->taken;
        match->taken = end;
        return;
    }
    match->token = NULL;
    match->gap_end = text.length;
}

bool added_starts_special(const added_tokens *added, span text) {
    size_t end;
    const added_token *token = longest_at(&added->raw, text, 0, (span){0}, &end);
    return token && token->special;
}

bool added_is_telltale(const added_tokens *added, span character) {
    if (added->telltale[(uint8_t)character.bytes[character.length - 1]]) return true;
    if (!added->has_normalized_special || character.length == 1) return false;
    /* A normalizer may turn a character such as the fullwidth "<" into the one that it resembles.
     */
    text_buffer plain = {0};
    unicode_normalize(character, (unicode_form){.compatibility = true}, &plain);
    bool found = plain.failed;
    for (size_t i = 0; i < plain.length; i++) found |= added->telltale[(uint8_t)plain.bytes[i]];
    text_free(&plain);
    return found;
}
