/* Requests to generate, as jobs of a scheduler. */
#ifndef PLIANT_LM_GENERATE_GENERATOR_H
#define PLIANT_LM_GENERATE_GENERATOR_H

#include "lm/generate/generation_rules.h"
#include "lm/generate/scheduler.h"

struct pli_generator {
    scheduler batch; /* first, so that a job finds the rest from it */
    arena memory;
    token_sampler sampler;
    int64_t submitted;
    bool warned_of_no_text;
    void *requests; /* a search tree of each request's last job, by its index */
    job_list news;  /* the jobs that may have an update */

    /* What the caller was last given, and the job that this ended, if any. */
    pli_request_update update;
    pli_generation result;
    batch_job *delivered;
};

/* The limits have been resolved. */
pli_generator *generator_new(pli_model *model, batch_limits limits);

/* Adds a request: a job for each sequence that it samples, with seeds from `seed` up, or else one
 * job. Its rules point into `memory`, which it takes over if it succeeds, or with NULL
 * into what outlives it. */
pli_status generator_add(pli_generator *generator, int64_t index, const int32_t *ids, size_t count,
                         const generation_rules *rules, arena *memory, uint64_t seed);

/* What is new of a job, which may be nothing. It is valid until the generator's next call. A search
 * gives one of its results at a time, and the job is spent once it has given them all. */
const pli_request_update *generator_update(pli_generator *generator, batch_job *job);
bool generator_job_is_spent(const batch_job *job);

#endif
