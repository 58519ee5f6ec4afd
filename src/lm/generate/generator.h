/* Requests to generate, as jobs of a scheduler. */
#ifndef PLIANT_LM_GENERATE_GENERATOR_H
#define PLIANT_LM_GENERATE_GENERATOR_H

#include "lm/generate/speculation.h"

struct pli_generator {
    scheduler batch; /* first, so that a job's callbacks can cast it to the generator */
    arena memory;
    token_sampler sampler;
    speculator speculator;
    VEC(pli_adapter *) adapters;
    int64_t submitted;
    bool warned_of_no_text, stepping;
    void *requests;   /* a search tree of each request's last job, by its index */
    job_list updated; /* the jobs that may have an update */

    /* The caller's latest update, and the job that it ended, if any. */
    pli_request_update update;
    pli_generation result;
    batch_job *delivered;
};

/* `limits` are those of the options, once they have been through batch_limits_resolve. */
pli_generator *generator_new(pli_model *model, batch_limits limits,
                             const pli_generator_options *options);

/* Adds a request as one job for each sampled sequence, with seeds from `seed` up, or as one job for
 * a beam search. On success the request owns `memory`, which its rules point into. If `memory` is
 * NULL, what the rules point to must outlive the request. */
pli_status generator_add(pli_generator *generator, int64_t index, const int32_t *ids, size_t count,
                         const generation_rules *rules, arena *memory, uint64_t seed);

/* The request to give up when steps keep failing: the running one with the most tokens, or else the
 * next to run. -1 if none is unfinished. */
int64_t generator_costliest_request(const pli_generator *generator);

#endif
