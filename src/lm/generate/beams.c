/* Beam search. Each step ranks every one-token extension of the live beams by its sum of
 * log-probabilities. An extension that ends and is among the best `width` becomes a result, ranked
 * by that sum divided by a power of its length. The best `width` that do not end are the next
 * beams. */
#include "lm/generate/beams.h"

#include "base/memory.h"
#include "lm/generate/continuation.h"
#include "lm/load/served_adapter.h"

#include <math.h>

typedef struct {
    double score;
    int beam; /* the beam that it extends; for a result, its index in `finished` */
    int32_t id;
} extension;

/* The best extensions so far, by descending score. Ties keep their order. */
typedef struct {
    extension *items;
    int count, capacity;
} ranking;

struct beam_search {
    arena memory;
    const generation_rules *rules;
    float *scores; /* of the live beams */
    int *parents;
    pli_tokens *next_rows, *finished; /* each with its prompt */
    ranking extensions, results;
};

beam_search *beam_search_new(const generation_rules *rules) {
    beam_search *search = mem_zeroed(1, sizeof *search);
    if (!search) return NULL;
    /* Rank enough extensions that `width` remain, even if every beam ranks every end token. */
    size_t width = (size_t)rules->beams, each = rules->eos.count > 1 ? rules->eos.count + 1 : 2;
    size_t ranked = each < INT32_MAX / width ? each * width : INT32_MAX;
    arena *memory = &search->memory;
    search->rules = rules;
    search->scores = ARENA_NEW(memory, float, width);
    search->parents = ARENA_NEW(memory, int, width);
    search->next_rows = ARENA_NEW(memory, pli_tokens, 2 * width);
    search->finished = search->next_rows ? search->next_rows + width : NULL;
    search->extensions = (ranking){ARENA_NEW(memory, extension, ranked), 0, (int)ranked};
    search->results = (ranking){ARENA_NEW(memory, extension, width), 0, (int)width};
    if (search->scores && search->parents && search->next_rows && search->extensions.items &&
        search->results.items)
        return search;
    beam_search_free(search);
    return NULL;
}

void beam_search_free(beam_search *search) {
    if (!search) return;
    for (int i = 0; search->next_rows && i < 2 * search->rules->beams; i++)
        pli_tokens_free(&search->next_rows[i]);
    arena_free(&search->memory);
    mem_free(search);
}

/* What a score must exceed to be ranked. */
static double threshold(const ranking *list) {
    return list->count < list->capacity ? -INFINITY : list->items[list->count - 1].score;
}

static void rank(ranking *list, extension item) {
    if (list->count < list->capacity) list->count++;
    int place = list->count - 1;
    for (; place > 0 && list->items[place - 1].score < item.score; place--)
        list->items[place] = list->items[place - 1];
    list->items[place] = item;
}

static pli_status rank_extensions(beam_search *search, const batch_job *job, token_sampler *sampler,
                                  float *logits) {
    search->extensions.count = 0;
    for (int beam = 0; beam < job->active; beam++, logits += sampler->vocabulary) {
        const pli_tokens *row = &job->rows[beam];
        TRY(token_sampler_normalize(sampler, logits, row->count));
        token_sampler_penalize(sampler, logits, &search->rules->penalties, row, job->given);
        token_bans_apply(&search->rules->bans, logits, sampler->vocabulary, row, job->given);
        float least = (float)threshold(&search->extensions);
        for (int32_t id = 0; id < sampler->vocabulary; id++) {
            float score = search->scores[beam] + logits[id];
            if (score <= least) continue;
            rank(&search->extensions, (extension){score, beam, id});
            least = (float)threshold(&search->extensions);
        }
    }
    return PLI_OK;
}

static pli_status copy_extended_row(const batch_job *job, extension item, pli_tokens *row) {
    row->count = 0;
    TRY(pli_tokens_append(row, job->rows[item.beam].ids, job->rows[item.beam].count));
    return pli_tokens_append(row, &item.id, 1);
}

static pli_status has_ended(const beam_search *search, const pli_model *model, size_t given,
                            const pli_tokens *row, bool *ended) {
    const pli_tokenizer *tokenizer = search->rules->stops.count ? model->tokenizer : NULL;
    continuation trial;
    pli_status status = continuation_start(&trial, search->rules, tokenizer, row->ids, given);
    if (status == PLI_OK)
        status = continuation_extend(&trial, row->ids + given, row->count - given);
    *ended = trial.ended;
    continuation_free(&trial);
    return status;
}

static void exchange(pli_tokens *a, pli_tokens *b) {
    pli_tokens held = *a;
    *a = *b;
    *b = held;
}

static double final_score(const beam_search *search, double sum, int64_t length) {
    return sum / pow((double)length, search->rules->length_penalty);
}

/* Swaps the row into the results, if it is among the best so far. */
static void offer_result(beam_search *search, double score, pli_tokens *row) {
    ranking *results = &search->results;
    if (score <= threshold(results)) return;
    int place = results->count < results->capacity ? results->count
                                                   : results->items[results->count - 1].beam;
    rank(results, (extension){.score = score, .beam = place});
    exchange(&search->finished[place], row);
}

/* Whether the search can stop, because the best live beam, which has `length` new tokens, is not
 * expected to beat the results. */
static bool is_over(const beam_search *search, size_t given, int64_t length) {
    const generation_rules *rules = search->rules;
    if (search->results.count < rules->beams) return false;
    if (rules->early_stopping == PLI_EARLY_STOPPING_TRUE) return true;
    if (rules->early_stopping == PLI_EARLY_STOPPING_NEVER && rules->length_penalty > 0)
        length = generation_rules_longest(rules, given) - (int64_t)given;
    return final_score(search, search->scores[0], length) <= threshold(&search->results);
}

static pli_status finish(beam_search *search, batch_job *job) {
    int found = search->results.count, wanted = search->rules->sequences;
    if (found == 0) return token_bans_fail(job->rows->count);
    if (found < wanted)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "num_return_sequences is %d, and the search found only %d continuations",
                    wanted, found);
    for (int i = 0; i < wanted; i++)
        exchange(&job->rows[i], &search->finished[search->results.items[i].beam]);
    job->finished = true;
    return PLI_OK;
}

pli_status beam_search_step(beam_search *search, scheduler *batch, batch_job *job,
                            token_sampler *sampler, float *logits) {
    TRY(rank_extensions(search, job, sampler, logits));
    int64_t length = (int64_t)(job->rows->count + 1 - job->given);
    int live = 0;
    for (int i = 0; i < search->extensions.count && live < job->width; i++) {
        extension item = search->extensions.items[i];
        pli_tokens *row = &search->next_rows[live];
        bool ended;
        TRY(copy_extended_row(job, item, row));
        TRY(has_ended(search, served_model(batch->model, job->adapter), job->given, row, &ended));
        if (!ended) {
            search->scores[live] = (float)item.score;
            search->parents[live++] = item.beam;
        } else if (i < job->width) {
            offer_result(search, final_score(search, item.score, length), row);
        }
    }
    if (live == 0 || is_over(search, job->given, length)) return finish(search, job);
    TRY(scheduler_branch(batch, job, live, search->parents));
    for (int i = 0; i < live; i++) exchange(&job->rows[i], &search->next_rows[i]);
    return PLI_OK;
}
