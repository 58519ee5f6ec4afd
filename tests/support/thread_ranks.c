/* A transfer happens only in a call of `progress`, and as late as it may, so a buffer that is
 * touched too soon gives a wrong answer. */
#include "support/thread_ranks.h"

#include "pliant_deploy.h"
#include "support/testing.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { QUEUE_LENGTH = 256, SENDS = 0, RECEIVES = 1 };

typedef struct {
    struct {
        void *bytes;
        size_t length;
    } items[QUEUE_LENGTH];
    size_t begun, done;
} queue;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    queue queues[MOST_THREAD_RANKS][MOST_THREAD_RANKS][2]; /* from, to, and which end */
    bool broken;
    int count;
    rank_function *function;
    void *context;
} network;

typedef struct {
    network *net;
    int rank, sends_left;
    int64_t bytes_sent, allocations_left;
    pthread_t thread;
} member;

static _Thread_local member *current;

void thread_ranks_break_after(int sends) { current->sends_left = sends + 1; }

int64_t thread_ranks_bytes_sent(void) { return current->bytes_sent; }

int64_t thread_ranks_fail_after(int64_t count) {
    int64_t left = current->allocations_left;
    current->allocations_left = count;
    return left;
}

static void *reallocate(void *context, void *block, size_t bytes) {
    (void)context;
    if (!bytes) {
        free(block);
        return NULL;
    }
    bool fails = current && current->allocations_left >= 0 && current->allocations_left-- == 0;
    return fails ? NULL : realloc(block, bytes);
}

void thread_ranks_take_allocator(void) {
    assert_ok(
        pli_host_set(&(pli_host_options){sizeof(pli_host_options), .reallocate = reallocate}));
}

static pli_status post(network *net, queue *q, const void *bytes, size_t length) {
    pthread_mutex_lock(&net->lock);
    assert_true(length > 0 && q->begun - q->done < QUEUE_LENGTH);
    q->items[q->begun % QUEUE_LENGTH].bytes = (void *)bytes;
    q->items[q->begun++ % QUEUE_LENGTH].length = length;
    pthread_mutex_unlock(&net->lock);
    return PLI_OK;
}

static pli_status begin_send(void *context, int to, const void *bytes, size_t length) {
    member *self = context;
    self->bytes_sent += (int64_t)length;
    pthread_mutex_lock(&self->net->lock);
    self->net->broken |= self->sends_left && --self->sends_left == 0;
    pthread_mutex_unlock(&self->net->lock);
    return post(self->net, &self->net->queues[self->rank][to][SENDS], bytes, length);
}

static pli_status begin_receive(void *context, int from, void *bytes, size_t length) {
    member *self = context;
    return post(self->net, &self->net->queues[from][self->rank][RECEIVES], bytes, length);
}

/* Whether nothing of this end is left. */
static bool deliver(network *net, queue ends[2], int end) {
    queue *sends = &ends[SENDS], *receives = &ends[RECEIVES];
    while (!net->broken && sends->done < sends->begun && receives->done < receives->begun) {
        size_t at = sends->done++ % QUEUE_LENGTH;
        assert_int_equal(sends->items[at].length, receives->items[at].length);
        memcpy(receives->items[at].bytes, sends->items[at].bytes, sends->items[at].length);
        receives->done++;
        pthread_cond_broadcast(&net->changed);
    }
    return ends[end].done == ends[end].begun;
}

static pli_status progress(void *context, bool wait, bool *done) {
    const member *self = context;
    network *net = self->net;
    pthread_mutex_lock(&net->lock);
    for (;;) {
        *done = true;
        for (int other = 0; other < net->count; other++) {
            *done &= deliver(net, net->queues[self->rank][other], SENDS);
            *done &= deliver(net, net->queues[other][self->rank], RECEIVES);
        }
        if (*done || !wait || net->broken) break;
        pthread_cond_wait(&net->changed, &net->lock);
    }
    bool failed = net->broken && !*done;
    if (failed) pthread_cond_broadcast(&net->changed);
    pthread_mutex_unlock(&net->lock);
    return failed ? pli_fail(PLI_ERROR_IO, "the cable is cut") : PLI_OK;
}

pli_communicator *thread_ranks_connect(void) {
    pli_transport transport = {sizeof transport,
                               current->rank,
                               current->net->count,
                               begin_send,
                               begin_receive,
                               progress,
                               NULL,
                               current};
    return pli_communicator_new(&transport);
}

static void *run_rank(void *context) {
    current = context;
    pli_communicator *ranks = thread_ranks_connect();
    assert_made(ranks);
    current->net->function(ranks, current->net->context);
    pli_communicator_free(ranks);
    return NULL;
}

void thread_ranks_run(int count, rank_function *function, void *context) {
    network *net = calloc(1, sizeof *net);
    assert_non_null(net);
    *net = (network){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .count = count,
                     .function = function, .context = context};
    member members[MOST_THREAD_RANKS];
    setenv("CMOCKA_TEST_ABORT", "1", true);
    for (int rank = 0; rank < count; rank++) {
        members[rank] = (member){.net = net, .rank = rank, .allocations_left = -1};
        assert_int_equal(pthread_create(&members[rank].thread, NULL, run_rank, &members[rank]), 0);
    }
    for (int rank = 0; rank < count; rank++) pthread_join(members[rank].thread, NULL);
    unsetenv("CMOCKA_TEST_ABORT");
    free(net);
}
