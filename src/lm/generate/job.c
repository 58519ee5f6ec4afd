/* Doubly linked lists of jobs. */
#include "lm/generate/job.h"

void job_list_add(job_list *list, batch_job *job) {
    job_list_kind kind = list->kind;
    if (job->links[kind].list == list) return;
    job_unlink(job, kind);
    batch_job *previous = list->last, *next = NULL;
    for (; previous && previous->arrival > job->arrival; previous = next->links[kind].previous)
        next = previous;
    job->links[kind].list = list;
    job->links[kind].previous = previous;
    job->links[kind].next = next;
    *(previous ? &previous->links[kind].next : &list->first) = job;
    *(next ? &next->links[kind].previous : &list->last) = job;
    list->count++;
}

int job_compare_arrivals(const void *left, const void *right) {
    const batch_job *a = *(batch_job *const *)left, *b = *(batch_job *const *)right;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

void job_unlink(batch_job *job, job_list_kind kind) {
    job_list *list = job->links[kind].list;
    if (!list) return;
    batch_job *previous = job->links[kind].previous, *next = job->links[kind].next;
    *(previous ? &previous->links[kind].next : &list->first) = next;
    *(next ? &next->links[kind].previous : &list->last) = previous;
    job->links[kind].list = NULL;
    list->count--;
}
