/* Loading and running the WordPiece model. */
#include "lm/text/tokenizer/wordpiece.h"

#include "lm/common/unicode.h"

pli_status wordpiece_load(wordpiece_model *model, const token_vocab *vocab, const json_t *spec,
                          arena *memory) {
    const char *limit_name = "max_input_chars_per_word";
    const json_t *limit = spec_get(spec, limit_name);
    if (!json_is_integer(limit) || json_integer_value(limit) < 0)
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a whole number", limit_name);
    model->max_characters = (size_t)json_integer_value(limit);
    TRY(spec_text(spec, "unk_token", memory, &model->unknown_text));
    model->unknown_id = vocab_find(vocab, model->unknown_text);
    span prefix;
    TRY(spec_text(spec, "continuing_subword_prefix", memory, &prefix));
    TRY(trie_build(&model->trie, vocab, memory));
    model->continuation = TRIE_ROOT;
    for (size_t i = 0; i < prefix.length && model->continuation != NO_NODE; i++)
        model->continuation = trie_step(&model->trie, model->continuation, prefix.bytes[i]);
    return PLI_OK;
}

static bool is_too_long(const wordpiece_model *model, span word) {
    if (word.length <= model->max_characters) return false;
    size_t characters = 0;
    for (size_t i = 0; i < word.length; i += utf8_width(word.bytes[i])) characters++;
    return characters > model->max_characters;
}

/* The longest token below `node` that the word has at *offset, or NO_TOKEN. Moves past it. */
static int32_t take_longest(const token_trie *trie, int32_t node, span word, size_t *offset) {
    int32_t longest = NO_TOKEN;
    for (size_t next = *offset; node != NO_NODE && next < word.length;) {
        node = trie_step(trie, node, word.bytes[next++]);
        if (node == NO_NODE || trie->nodes[node].id == NO_TOKEN) continue;
        longest = trie->nodes[node].id;
        *offset = next;
    }
    return longest;
}

static pli_status append_unknown(const wordpiece_model *model, span word, pli_tokens *tokens) {
    if (model->unknown_id != NO_TOKEN) return pli_tokens_append(tokens, &model->unknown_id, 1);
    return FAIL(PLI_ERROR_FORMAT,
                "the tokenizer's vocabulary has neither \"%.*s\" nor its unk_token \"%.*s\"",
                SPAN_SHOWN(word), SPAN_SHOWN(model->unknown_text));
}

pli_status wordpiece_encode(const wordpiece_model *model, span word, pli_tokens *tokens) {
    if (is_too_long(model, word)) return append_unknown(model, word, tokens);
    size_t count = tokens->count;
    if (!mem_reserve(&tokens->ids, &tokens->capacity, count + word.length, sizeof *tokens->ids))
        return PLI_ERROR_MEMORY;
    for (size_t offset = 0; offset < word.length;) {
        int32_t start = offset ? model->continuation : TRIE_ROOT;
        int32_t id = take_longest(&model->trie, start, word, &offset);
        if (id == NO_TOKEN) return append_unknown(model, word, tokens);
        tokens->ids[count++] = id;
    }
    tokens->count = count;
    return PLI_OK;
}
