/* A job of the scheduler, and the lists that it is in. */
#ifndef PLIANT_LM_GENERATE_JOB_H
#define PLIANT_LM_GENERATE_JOB_H

#include "lm/common/held_error.h"
#include "lm/generate/page_index.h"

/* A job is in at most one list of each kind. */
typedef enum {
    LIST_ALL,
    LIST_STAGE,   /* waiting, prefilling, decoding, or retained by the prefix cache */
    LIST_WAITERS, /* waiting for a prefix that another job is computing */
    LIST_UPDATED, /* may have an update to report */
    LIST_KINDS
} job_list_kind;

/* A list of jobs in their order of arrival. A new list has only its kind set, and must not move. */
typedef struct {
    job_list_kind kind;
    batch_job *first, *last;
    int count;
} job_list;

/* Each job_kind has its own struct, which begins with this one and comes from mem_zeroed. */
struct batch_job {
    int64_t index;    /* of its record or request */
    bool more_follow; /* the next job to arrive has the same index */
    int64_t arrival;
    const char *file; /* with `line`, where its record is */
    int64_t line;
    struct {
        job_list *list;
        batch_job *previous, *next;
    } links[LIST_KINDS];

    const pli_adapter *adapter; /* NULL for the model alone */
    salt_digest salt;
    pli_tokens *rows; /* the tokens of each row; only a beam search has several */
    int width;        /* how many rows it has */
    int active;       /* how many rows run: one until a search branches */
    int *cache_rows;  /* of the active rows while it runs, with room for twice the width */
    size_t given;     /* the length of its prompt, or of the text to score */
    size_t cached;    /* tokens of each row that have been run */
    size_t unscored;  /* tokens at the prompt's end whose log-probabilities it still wants */
    size_t reused;    /* tokens of its prompt that came from the prefix cache */
    bool is_long;     /* its tokens are run as part of a long record: see model_config.long_after */
    bool requeued;    /* it has run before, and lost its cache rows */
    bool finished;
    held_error failure; /* the error that finished it, if any */

    /* Its part in the next step: known tokens, and then draft tokens. A draft follows exactly one
     * known token, which is copied to draft[0]. */
    size_t step_tokens, draft_count;
    int32_t draft[1 + PLI_MAX_DRAFT_TOKENS];

    batch_job *source;    /* an older job that has yet to compute this one's prefix */
    size_t hit_tokens;    /* the length of that prefix */
    size_t branch_point;  /* where its prompt parts from the most similar other one */
    size_t last_snapshot; /* the length of its latest snapshot or hit */
    job_list waiters;     /* the jobs whose source is this one */
    hashed_pages pages;   /* of its first row */
};

/* The position of the first token whose logits a job still needs. */
static inline size_t job_first_wanted(const batch_job *job) {
    return job->rows->count - 1 - job->unscored;
}

/* Moves a job into the list, from any other of that kind. The search for its place starts at the
 * end, where a new job belongs. */
void job_list_add(job_list *list, batch_job *job);

/* For qsort, of pointers to jobs. */
int job_compare_arrivals(const void *left, const void *right);

/* Takes a job out of its list of this kind, if it is in one. */
void job_unlink(batch_job *job, job_list_kind kind);

#endif
