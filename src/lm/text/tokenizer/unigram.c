/* Loading the Unigram model, and running it with the Viterbi algorithm. */
#include "lm/text/tokenizer/unigram.h"

#include "lm/common/unicode.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Loading ---- */

/* An unknown character scores this much less than the rarest token. */
enum { UNKNOWN_PENALTY = 10 };

/* The last bit of a score decides between "aa a" and "a aa". The JSON parser of `tokenizers` rounds
 * twice, and Python's, which transformers' classes use, rounds once. */
static double score_value(decimal_number score, bool rounds_once) {
    double magnitude;
    if (rounds_once) {
        char text[sizeof "18446744073709551615e-2147483648"];
        snprintf(text, sizeof text, "%" PRIu64 "e%" PRId32, score.digits, score.exponent);
        magnitude = strtod(text, NULL);
    } else {
        double scale = pow(10, abs(score.exponent));
        magnitude =
            score.exponent < 0 ? (double)score.digits / scale : (double)score.digits * scale;
    }
    return score.negative ? -magnitude : magnitude;
}

pli_status unigram_load(unigram_model *model, const token_vocab *vocab,
                        const tokenizer_document *document, arena *memory) {
    const json_t *spec = spec_get(document->root, "model"), *unknown = spec_get(spec, "unk_id");
    model->vocab = vocab;
    model->unknown_id = NO_TOKEN;
    if (unknown) TRY(spec_number(unknown, "unk_id", &model->unknown_id));
    if (model->unknown_id >= vocab->id_count)
        return FAIL(PLI_ERROR_FORMAT, "\"unk_id\" is %d, but there are only %d tokens",
                    model->unknown_id, vocab->id_count);
    model->scores = ARENA_NEW(memory, double, vocab->id_count);
    if (!model->scores) return PLI_ERROR_MEMORY;
    double lowest = INFINITY;
    for (int32_t id = 0; id < vocab->id_count; id++) {
        model->scores[id] = score_value(document->vocab[id].score, document->read_by_class);
        if (!isfinite(model->scores[id]))
            return FAIL(PLI_ERROR_FORMAT, "vocab: the score of token %d is out of range", id);
        lowest = fmin(lowest, model->scores[id]);
    }
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    TRY(byte_tokens_load(&model->bytes, vocab, spec));
    return trie_build(&model->trie, vocab, memory);
}

/* ---- Encoding ---- */

/* The best way found to cut the word up to some offset: its score, and its last token. */
typedef struct unigram_path {
    double score;
    int32_t id;
    uint32_t length; /* of that token; 0 until a way is found */
} path;

void unigram_scratch_free(unigram_scratch *scratch) { mem_free(scratch->paths); }

/* On a tie the path found first stays, which is the one with the longer last token. */
static void extend(path *from, size_t length, int32_t id, double score) {
    path *to = from + length;
    score += from->score;
    if (!to->length || score > to->score) *to = (path){score, id, (uint32_t)length};
}

static pli_status find_paths(const unigram_model *model, span word, path *paths) {
    memset(paths, 0, (word.length + 1) * sizeof *paths);
    for (size_t start = 0, width; start < word.length; start += width) {
        width = utf8_width(word.bytes[start]);
        bool is_known = false;
        int32_t node = TRIE_ROOT;
        for (size_t end = start; end < word.length;) {
            node = trie_step(&model->trie, node, word.bytes[end++]);
            if (node == NO_NODE) break;
            int32_t id = model->trie.nodes[node].id;
            if (id == NO_TOKEN) continue;
            extend(&paths[start], end - start, id, model->scores[id]);
            is_known |= end - start == width;
        }
        if (is_known) continue;
        extend(&paths[start], width, model->unknown_id, model->unknown_score);
        if (paths[start + width].id == NO_TOKEN)
            return FAIL(PLI_ERROR_FORMAT,
                        "the tokenizer's vocabulary has neither U+%04X nor an unk_id",
                        (unsigned)utf8_next(word, &start));
    }
    return PLI_OK;
}

/* Writes the ids for a run of unknown tokens so that they end at `end`, and returns their start. */
static int32_t *prepend_unknown(const unigram_model *model, span run, int32_t *end) {
    int32_t id = vocab_find(model->vocab, run);
    if (id != NO_TOKEN || !byte_tokens_spell(&model->bytes, run)) {
        *--end = id != NO_TOKEN ? id : model->unknown_id;
        return end;
    }
    for (size_t i = run.length; i--;) *--end = model->bytes.ids[(uint8_t)run.bytes[i]];
    return end;
}

pli_status unigram_encode(const unigram_model *model, span word, unigram_scratch *scratch,
                          pli_tokens *tokens) {
    if (!mem_reserve(&scratch->paths, &scratch->capacity, word.length + 1, sizeof(path)) ||
        !mem_reserve(&tokens->ids, &tokens->capacity, tokens->count + word.length, sizeof(int32_t)))
        return PLI_ERROR_MEMORY;
    const path *paths = scratch->paths;
    TRY(find_paths(model, word, scratch->paths));
    /* The best path is read backwards, into room for one id for each byte. */
    int32_t *room = tokens->ids + tokens->count, *first = room + word.length;
    for (size_t end = word.length, start; end; end = start) {
        start = end - paths[end].length;
        if (paths[end].id != model->unknown_id) {
            *--first = paths[end].id;
            continue;
        }
        while (start && paths[start].id == model->unknown_id) start -= paths[start].length;
        first = prepend_unknown(model, (span){word.bytes + start, end - start}, first);
    }
    size_t count = (size_t)(room + word.length - first);
    memmove(room, first, count * sizeof *first);
    tokens->count += count;
    return PLI_OK;
}
