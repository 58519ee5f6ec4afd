/* A job of the scheduler, and the lists that it is in. */
#ifndef PLIANT_LM_GENERATE_JOB_H
#define PLIANT_LM_GENERATE_JOB_H

#include "lm/common/held_error.h"
#include "pliant_lm.h"

typedef struct batch_job batch_job;

/* A job is in at most one list of each kind. */
typedef enum {
    LIST_ALL,
    LIST_STAGE,   /* waiting, prefilling or decoding */
    LIST_WAITERS, /* for the prefix that another job is computing */
    LIST_NEWS,
    LIST_KINDS
} job_list_kind;

/* Jobs in the order of their arrival. It starts with only its kind set, and must not move. */
typedef struct {
    job_list_kind kind;
    batch_job *first, *last;
    int count;
} job_list;

/* The start of a kind's own struct, which comes from mem_zeroed. */
struct batch_job {
    int64_t index;    /* of its record or request */
    bool more_follow; /* the next job to arrive has the same index */
    int64_t arrival;
    const char *file; /* and line, of its record */
    int64_t line;
    struct {
        job_list *list;
        batch_job *previous, *next;
    } links[LIST_KINDS];

    pli_tokens *rows; /* the tokens of each of its rows, of which beams have several */
    int width;        /* how many rows it has */
    int active;       /* how many of them run: one until the given tokens have, and none at rest */
    int *cache_rows;  /* of the active rows, with room for twice the width */
    size_t given;     /* tokens that it came with */
    size_t cached;    /* tokens of each row that have been run */
    bool finished;
    held_error failure; /* that finished it */

    batch_job *donor; /* an older job, which has yet to run the start of this one */
    size_t shared;    /* how many tokens that is */
    job_list waiters; /* the jobs whose donor this is */
    bool indexed;     /* whether others can find its prompt */
};

/* Moves a job into the list, from any other of that kind. Its place is sought from the end. */
void job_list_add(job_list *list, batch_job *job);

/* Takes a job out of its list of this kind, if it is in one. */
void job_unlink(batch_job *job, job_list_kind kind);

#endif
