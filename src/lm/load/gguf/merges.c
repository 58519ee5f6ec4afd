/* Byte-pair merges. SentencePiece lists none: it joins the two neighbours that make the piece with
 * the highest score, so each way to cut a piece into two others is a merge. */
#include "lm/load/gguf/merges.h"

#include "base/error.h"
#include "lm/common/unicode.h"

#include <math.h>
#include <stdlib.h>

/* A piece can have a merge for each of its bytes, so these keep the cost linear. */
enum { LONGEST_PIECE = 512, MERGES_LIMIT_MIB = 16 };

pli_status gguf_merges_listed(const gguf_vocabulary *vocabulary, merge_visitor *visit,
                              void *context) {
    settings_file *metadata = &vocabulary->file->metadata;
    gguf_array merges = gguf_file_array(vocabulary->file, TOKENIZER_KEY("merges"), true);
    if (!merges.items)
        settings_fail(metadata, PLI_ERROR_FORMAT, TOKENIZER_KEY("merges") " is missing");
    for (size_t i = 0; merges.count > 0 && metadata->status == PLI_OK; i++) {
        span both = gguf_array_take(&merges);
        const char *space = both.length ? memchr(both.bytes + 1, ' ', both.length - 1) : NULL;
        size_t left = space ? (size_t)(space - both.bytes) : 0;
        if (space && utf8_valid_length(both) == both.length)
            visit(context, (span){both.bytes, left}, span_from(both, left + 1));
        else
            settings_fail(metadata, PLI_ERROR_FORMAT,
                          "merge %zu is not two tokens with a space between them", i + 1);
    }
    return metadata->status;
}

typedef struct {
    double score;
    int id;
    int left_bytes, left_characters, right_characters;
} cut;

typedef struct {
    const gguf_vocabulary *vocabulary;
    arena memory;
    map pieces;
    cut *cuts;
    size_t count, capacity, text_bytes;
} cutter;

/* Among equal scores, as runs of spaces have, the longer left half goes first. A run then grows
 * from its left end, as it does in SentencePiece. */
static int compare_cuts(const void *first, const void *second) {
    const cut *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (a->left_characters != b->left_characters) return b->left_characters - a->left_characters;
    if (a->right_characters != b->right_characters)
        return b->right_characters - a->right_characters;
    return a->id - b->id;
}

static pli_status cut_piece(cutter *work, int id, double score) {
    settings_file *metadata = &work->vocabulary->file->metadata;
    span text = work->vocabulary->tokens[id].text;
    if (text.length > LONGEST_PIECE)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                      "token %d has %zu bytes, and the limit is %d", id, text.length,
                      LONGEST_PIECE);
    if (isnan(score)) settings_fail(metadata, PLI_ERROR_FORMAT, "the score of token %d is NaN", id);
    TRY(metadata->status);
    int characters = 0, before = 0;
    for (size_t at = 0; at < text.length; at += utf8_width(text.bytes[at])) characters++;
    for (size_t at = 0; at < text.length; at += utf8_width(text.bytes[at]), before++) {
        if (at == 0 || !map_get(&work->pieces, text.bytes, at) ||
            !map_get(&work->pieces, text.bytes + at, text.length - at))
            continue;
        if (!mem_reserve(&work->cuts, &work->capacity, work->count + 1, sizeof(cut)))
            return PLI_ERROR_MEMORY;
        work->cuts[work->count++] = (cut){score, id, (int)at, before, characters - before};
        work->text_bytes += text.length;
    }
    if (work->text_bytes > (size_t)MERGES_LIMIT_MIB << 20)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                      "the tokens imply more than the limit of %d MiB of merges", MERGES_LIMIT_MIB);
    return metadata->status;
}

/* A file converted from a tokenizer.json has the same score for every piece. The order of the
 * pieces then gives their rank. */
static bool scores_differ(const gguf_vocabulary *vocabulary, gguf_array scores) {
    for (size_t id = 0, last = SIZE_MAX; id < scores.count; id++) {
        if (vocabulary->tokens[id].type != TOKEN_NORMAL) continue;
        if (last != SIZE_MAX && gguf_array_number(scores, id) != gguf_array_number(scores, last))
            return true;
        last = id;
    }
    return false;
}

static pli_status cut_pieces(cutter *work) {
    const gguf_vocabulary *vocabulary = work->vocabulary;
    gguf_array scores = gguf_file_array(vocabulary->file, TOKENIZER_KEY("scores"), false);
    if (scores.items && scores.count != (size_t)vocabulary->count)
        settings_fail(&vocabulary->file->metadata, PLI_ERROR_FORMAT,
                      TOKENIZER_KEY("scores") " has %zu entries for %d tokens", scores.count,
                      vocabulary->count);
    TRY(vocabulary->file->metadata.status);
    for (int id = 0; id < vocabulary->count; id++) {
        gguf_token *token = &vocabulary->tokens[id];
        if (token->type == TOKEN_NORMAL &&
            !map_put(&work->pieces, &work->memory, token->text.bytes, token->text.length, token))
            return PLI_ERROR_MEMORY;
    }
    bool is_scored = scores_differ(vocabulary, scores);
    for (int id = 0; id < vocabulary->count; id++)
        if (vocabulary->tokens[id].type == TOKEN_NORMAL)
            TRY(cut_piece(work, id, is_scored ? gguf_array_number(scores, (size_t)id) : -id));
    if (work->count) qsort(work->cuts, work->count, sizeof(cut), compare_cuts);
    return PLI_OK;
}

pli_status gguf_merges_from_scores(const gguf_vocabulary *vocabulary, merge_visitor *visit,
                                   void *context) {
    cutter work = {.vocabulary = vocabulary};
    pli_status status = cut_pieces(&work);
    for (size_t i = 0; status == PLI_OK && i < work.count; i++) {
        span text = vocabulary->tokens[work.cuts[i].id].text;
        size_t left = (size_t)work.cuts[i].left_bytes;
        visit(context, (span){text.bytes, left}, span_from(text, left));
    }
    mem_free(work.cuts);
    arena_free(&work.memory);
    return status;
}
