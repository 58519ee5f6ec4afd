/* Choosing the bucket sizes that waste least.
 *
 * Some best choice uses only lengths that occur. With the distinct lengths in order, and `records`
 * counting those up to each, the least padded total of the first j with k buckets is
 *
 *     total[k][j] = min over i < j of total[k-1][i] + (records[j] - records[i]) * length[j]
 *
 * Each i is a line in length[j], and both slopes and queries come in order, so the lower envelope
 * of the lines (the convex hull trick) gives each total[k] in linear time. */
#include "pliant_nn.h"

#include "base/arena.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

/* The distinct lengths in order, with cumulative counts of records. Entry 0 stands for none. */
typedef struct {
    int32_t count;
    int64_t *length, *records;
} histogram;

static int compare_lengths(const void *first, const void *second) {
    int64_t a = *(const int64_t *)first, b = *(const int64_t *)second;
    return (a > b) - (a < b);
}

static pli_status count_lengths(arena *memory, size_t count, const int64_t *lengths, histogram *h) {
    *h = (histogram){0, ARENA_NEW(memory, int64_t, count + 1),
                     ARENA_NEW(memory, int64_t, count + 1)};
    if (!h->length || !h->records) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) {
        if (lengths[i] < 0 || lengths[i] > INT64_MAX / (int64_t)count)
            return FAIL(PLI_ERROR_ARGUMENT, "length %zu is %" PRId64 ", which is %s", i, lengths[i],
                        lengths[i] < 0 ? "negative" : "too large");
        h->length[i + 1] = lengths[i];
    }
    qsort(h->length + 1, count, sizeof *h->length, compare_lengths);
    for (size_t i = 1; i <= count; i++) {
        if (i == 1 || h->length[i] != h->length[h->count]) h->length[++h->count] = h->length[i];
        h->records[h->count] = (int64_t)i;
    }
    return PLI_OK;
}

static int64_t total_after(const histogram *h, const int64_t *previous, int32_t i, int32_t j) {
    return previous[i] + (h->records[j] - h->records[i]) * h->length[j];
}

/* Whether line c overtakes line a no later than line b does, which leaves b never the lowest. */
static bool hides(const histogram *h, const int64_t *previous, int32_t a, int32_t b, int32_t c) {
    return (__int128)(previous[c] - previous[a]) * (h->records[b] - h->records[a]) <=
           (__int128)(previous[b] - previous[a]) * (h->records[c] - h->records[a]);
}

/* Computes the totals with one more bucket. cuts[j] is where the second-to-last bucket ends. */
static void add_bucket(const histogram *h, const int64_t *previous, int64_t *totals, int32_t *cuts,
                       int32_t *lines) {
    int32_t first = 0, end = 0;
    for (int32_t j = 1; j <= h->count; j++) {
        while (end - first >= 2 && hides(h, previous, lines[end - 2], lines[end - 1], j - 1)) end--;
        lines[end++] = j - 1;
        while (end - first >= 2 && total_after(h, previous, lines[first + 1], j) <=
                                       total_after(h, previous, lines[first], j))
            first++;
        cuts[j] = lines[first];
        totals[j] = total_after(h, previous, cuts[j], j);
    }
}

/* Needs fewer buckets than there are distinct lengths, so that every bucket is used. */
static pli_status choose(arena *memory, const histogram *h, int count, int64_t *buckets) {
    size_t stride = (size_t)h->count + 1;
    int64_t *totals = ARENA_NEW(memory, int64_t, 2 * stride);
    int32_t *lines = ARENA_NEW(memory, int32_t, stride);
    int32_t *cuts = ARENA_NEW(memory, int32_t, (size_t)count * stride);
    if (!totals || !lines || !cuts) return PLI_ERROR_MEMORY;
    for (int32_t j = 1; j <= h->count; j++) totals[j] = h->records[j] * h->length[j];
    for (size_t k = 1; k < (size_t)count; k++)
        add_bucket(h, totals + (k - 1) % 2 * stride, totals + k % 2 * stride, cuts + k * stride,
                   lines);
    for (int32_t k = count - 1, j = h->count; k >= 0; j = cuts[(size_t)k-- * stride + (size_t)j])
        buckets[k] = h->length[j];
    return PLI_OK;
}

pli_status pli_choose_buckets(size_t length_count, const int64_t *lengths, int limit,
                              int64_t *buckets, int *bucket_count) {
    if ((length_count && !lengths) || !buckets || !bucket_count)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_choose_buckets: an argument is NULL");
    if (limit < 1) return FAIL(PLI_ERROR_ARGUMENT, "cannot choose %d buckets", limit);
    if (length_count >= INT32_MAX)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%zu lengths are too many to choose buckets for; take a sample", length_count);
    arena memory = {0};
    histogram h;
    pli_status status = count_lengths(&memory, length_count, lengths, &h);
    if (status == PLI_OK && limit < h.count)
        status = choose(&memory, &h, limit, buckets);
    else if (status == PLI_OK)
        for (int i = 0; i < h.count; i++) buckets[i] = h.length[i + 1];
    if (status == PLI_OK) *bucket_count = limit < h.count ? limit : h.count;
    arena_free(&memory);
    return status;
}

int64_t pli_bucket_for(int bucket_count, const int64_t *buckets, int64_t length) {
    int64_t best = -1, largest = 0;
    for (int i = 0; buckets && i < bucket_count; i++) {
        if (buckets[i] >= length && length >= 0 && (best < 0 || buckets[i] < best))
            best = buckets[i];
        if (buckets[i] > largest) largest = buckets[i];
    }
    if (best < 0)
        pli_fail(PLI_ERROR_ARGUMENT,
                 "no bucket holds a length of %" PRId64 "; the largest is %" PRId64, length,
                 largest);
    return best;
}
