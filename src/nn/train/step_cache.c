/* Finding, compiling and evicting programs, and saying why each was needed. */
#include "nn/train/step_cache.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"

#include <inttypes.h>
#include <stdio.h>

enum { DEFAULT_CAPACITY = 64 };

static pli_status check_cache(const pli_step_cache *cache) {
    return cache ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "the step cache is NULL");
}

static pli_status set_up(pli_step_cache *cache, const pli_step_cache_options *options) {
    pli_step_cache_options chosen;
    TRY(options_read(&chosen, sizeof chosen, options, "pli_step_cache_options"));
    TRY(options_read(&cache->compile, sizeof cache->compile, chosen.compile,
                     "pli_compile_options"));
    cache->compile.size = sizeof cache->compile;
    if ((unsigned)chosen.mode > PLI_CACHE_PER_SHAPE)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a mode of a step cache", (int)chosen.mode);
    if (chosen.capacity < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "a step cache cannot hold %d programs", chosen.capacity);
    cache->mode = chosen.mode;
    cache->capacity = chosen.capacity ? (size_t)chosen.capacity : DEFAULT_CAPACITY;
    pli_runner_options runner = {.size = sizeof runner, .threads = chosen.threads};
    cache->runner = pli_runner_new(&runner);
    return cache->runner ? PLI_OK : pli_last_status();
}

pli_step_cache *pli_step_cache_new(const pli_step_cache_options *options) {
    pli_step_cache *cache = mem_zeroed(1, sizeof *cache);
    if (cache && set_up(cache, options) == PLI_OK) return cache;
    mem_free(cache);
    return NULL;
}

void step_cache_remove(pli_step_cache *cache, cache_entry *entry) {
    step_key_free(&entry->key);
    compiled_step_free(&entry->step);
    *entry = cache->entries[--cache->entry_count];
}

void step_cache_keep_statistics(pli_step_cache *cache, int count, pli_field *statistics) {
    for (int i = 0; i < cache->statistic_count; i++) pli_tensor_free(&cache->statistics[i].tensor);
    mem_free(cache->statistics);
    cache->statistics = statistics;
    cache->statistic_count = count;
}

void pli_step_cache_free(pli_step_cache *cache) {
    if (!cache) return;
    while (cache->entry_count) step_cache_remove(cache, &cache->entries[cache->entry_count - 1]);
    step_cache_keep_statistics(cache, 0, NULL);
    mem_free(cache->entries);
    pli_runner_free(cache->runner);
    mem_free(cache);
}

/* ---- Misses ---- */

static bool was_evicted(const pli_step_cache *cache, const step_key *key) {
    uint64_t hash = step_key_hash(key);
    for (int64_t i = 0; i < cache->counts.evictions && i < REMEMBERED_EVICTIONS; i++)
        if (cache->evicted[i] == hash) return true;
    return false;
}

static void count_miss(pli_step_cache *cache, const step_key *key, key_match nearest) {
    static const char *const kinds[] = {[PLI_PROGRAM_TRAIN] = "training",
                                        [PLI_PROGRAM_APPLY] = "applying gradients",
                                        [PLI_PROGRAM_EVALUATE] = "evaluation"};
    pli_step_cache_info *counts = &cache->counts;
    const struct {
        int64_t *count;
        const char *words;
    } evicted = {&counts->misses_evicted, "its program was evicted"},
      causes[] =
          {
              [DIFFERS_IN_STATE] = {&counts->misses_state, "new parameters or optimizer"},
              [DIFFERS_IN_OBJECTIVE] = {&counts->misses_objective, "new objective or kind of step"},
              [DIFFERS_IN_FIELDS] = {&counts->misses_fields, "new fields, dtypes or ranks"},
              [DIFFERS_IN_SHAPE] = {&counts->misses_shape, "new shapes or key"},
          },
      *cause = was_evicted(cache, key) ? &evicted : &causes[nearest];
    counts->misses++;
    ++*cause->count;
    const char *batch = text_string(key->shapes.length ? &key->shapes : &key->fields);
    snprintf(cache->last_miss, sizeof cache->last_miss, "%s%s%s: %s", kinds[key->kind],
             *batch ? " on " : "", batch, cause->words);
}

static void evict_oldest(pli_step_cache *cache) {
    cache_entry *oldest = cache->entries;
    for (size_t i = 1; i < cache->entry_count; i++)
        if (cache->entries[i].last_used < oldest->last_used) oldest = &cache->entries[i];
    cache->evicted[cache->counts.evictions++ % REMEMBERED_EVICTIONS] = step_key_hash(&oldest->key);
    step_cache_remove(cache, oldest);
}

/* Takes ownership of the key on success. Nothing is evicted for a program that fails to compile. */
static pli_status add_entry(pli_step_cache *cache, const step_request *request, step_key *key,
                            key_match nearest, cache_entry **entry) {
    if (!mem_reserve(&cache->entries, &cache->entry_capacity, cache->entry_count + 1,
                     sizeof *cache->entries))
        return PLI_ERROR_MEMORY;
    cache_entry added = {.key = *key};
    double start = clock_seconds();
    TRY(step_compile(&added.step, request, key->shapes.length > 0, &cache->compile));
    cache->counts.compile_seconds += clock_seconds() - start;
    count_miss(cache, key, nearest);
    if (cache->entry_count == cache->capacity) evict_oldest(cache);
    *entry = &cache->entries[cache->entry_count++];
    **entry = added;
    *key = (step_key){0};
    return PLI_OK;
}

/* ---- Finding ---- */

static pli_status find_key(pli_step_cache *cache, const step_request *request, step_key *key,
                           cache_entry **entry) {
    key_match nearest = DIFFERS_IN_STATE;
    for (size_t i = 0; i < cache->entry_count && nearest != SAME_KEY; i++) {
        *entry = &cache->entries[i];
        key_match match = step_key_compare(key, &(*entry)->key);
        if (match > nearest) nearest = match;
    }
    if (nearest != SAME_KEY)
        TRY(add_entry(cache, request, key, nearest, entry));
    else if (step_key_same_fields(key, &(*entry)->key))
        cache->counts.hits++;
    else
        return FAIL(PLI_ERROR_ARGUMENT, "%s is for batches of (%s), but this one is of (%s)",
                    text_string(&key->shapes), text_string(&(*entry)->key.fields),
                    text_string(&key->fields));
    (*entry)->last_used = cache->counts.hits + cache->counts.misses;
    return PLI_OK;
}

pli_status step_cache_find(pli_step_cache *cache, const step_request *request,
                           cache_entry **entry) {
    step_key key = {0};
    pli_status status = step_key_fill(&key, request, cache->mode);
    if (status == PLI_OK) status = find_key(cache, request, &key, entry);
    step_key_free(&key);
    return status;
}

pli_status step_request_fill(step_request *request, const pli_train_state *state,
                             const pli_objective *objective, const pli_batch *batch,
                             pli_step_program kind) {
    TRY(state_check(state));
    if ((unsigned)kind > PLI_PROGRAM_EVALUATE)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a pli_step_program", (int)kind);
    *request = (step_request){.kind = kind, .state = state};
    if (kind == PLI_PROGRAM_APPLY) return PLI_OK;
    if (!objective) return FAIL(PLI_ERROR_ARGUMENT, "the objective is NULL");
    request->objective = objective;
    pli_batch *ours = &request->batch;
    TRY(options_read(ours, sizeof *ours, batch, "pli_batch"));
    if (ours->padding < 0 || ours->padding > ours->positions)
        return FAIL(PLI_ERROR_ARGUMENT, "%" PRId64 " of %" PRId64 " positions cannot be padding",
                    ours->padding, ours->positions);
    return PLI_OK;
}

pli_status step_request_read(step_request *request, const pli_step_cache *cache,
                             const pli_train_state *state, const pli_objective *objective,
                             const pli_batch *batch, pli_step_program kind) {
    TRY(check_cache(cache));
    TRY(step_request_fill(request, state, objective, batch, kind));
    if (state->communicator && cache->compile.backend == PLI_BACKEND_REFERENCE)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the reference backend cannot train on several ranks");
    return PLI_OK;
}

pli_status pli_step_cache_warm_up(pli_step_cache *cache, const pli_train_state *state,
                                  const pli_objective *objective, const pli_batch *batch,
                                  pli_step_program program) {
    step_request request;
    cache_entry *entry;
    TRY(step_request_read(&request, cache, state, objective, batch, program));
    return step_cache_find(cache, &request, &entry);
}

pli_status pli_step_cache_get_info(const pli_step_cache *cache, pli_step_cache_info *info) {
    TRY(check_cache(cache));
    pli_step_cache_info ours = cache->counts;
    ours.programs = (int64_t)cache->entry_count;
    ours.last_miss = cache->last_miss;
    ours.padding_share = cache->positions > 0 ? cache->padding / cache->positions : 0;
    ours.scratch_bytes = pli_runner_scratch_bytes(cache->runner);
    for (size_t i = 0; i < cache->entry_count; i++)
        ours.state_copies += cache->entries[i].step.state_copies;
    return options_write(info, &ours, sizeof ours, "pli_step_cache_info");
}
