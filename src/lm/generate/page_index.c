/* Hashing pages, and a search tree of them. */
#include "base/memory.h"
#include "base/scalar.h"
#include "lm/generate/job.h"
#include "lm/load/served_adapter.h"

#include <nettle/sha2.h>
#include <search.h>
#include <string.h>
#include <xxhash.h>

salt_digest salt_digest_of(const char *salt) {
    salt_digest digest = {0};
    if (!salt) return digest;
    struct sha256_ctx state;
    sha256_init(&state);
    sha256_update(&state, strlen(salt), (const uint8_t *)salt);
    sha256_digest(&state, sizeof digest.bytes, digest.bytes);
    return digest;
}

pli_status page_index_hash(batch_job *job, size_t length) {
    size_t count = (size_t)ceil_div((int64_t)length, PLI_KV_PAGE_TOKENS);
    hashed_page *pages = mem_resize(NULL, count, sizeof *pages);
    if (!pages) return PLI_ERROR_MEMORY;
    uint64_t hash = 2 * (uint64_t)served_adapter_number(job->adapter) + job->is_long;
    hash = XXH3_64bits_withSeed(&job->salt, sizeof job->salt, hash);
    for (size_t i = 0; i < count; i++) {
        size_t start = i * PLI_KV_PAGE_TOKENS;
        size_t end = i + 1 < count ? start + PLI_KV_PAGE_TOKENS : length;
        pages[i] = (hashed_page){.prefix_hash = hash, .job = job, .start = start, .end = end};
        hash = XXH3_64bits_withSeed(job->rows->ids + start, (end - start) * sizeof(int32_t), hash);
    }
    job->pages = (hashed_pages){pages, count};
    return PLI_OK;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_prefixes(const hashed_page *a, const hashed_page *b) {
    if (a->prefix_hash != b->prefix_hash) return ORDER(a->prefix_hash, b->prefix_hash);
    return a->start != b->start ? ORDER(a->start, b->start) : ORDER(a->kind, b->kind);
}

static int compare_pages(const void *left, const void *right) {
    const hashed_page *a = left, *b = right;
    int order = compare_prefixes(a, b);
    for (size_t at = a->start; order == 0 && at < a->end && at < b->end; at++)
        order = ORDER(a->job->rows->ids[at], b->job->rows->ids[at]);
    if (order != 0) return order;
    return a->end != b->end ? ORDER(a->end, b->end) : ORDER(a->serial, b->serial);
}

void page_index_add(page_index *index, hashed_page *page, page_kind kind) {
    page->kind = kind;
    page->serial = index->serials++;
    if (!tsearch(page, &index->tree, compare_pages)) page->kind = PAGE_UNLISTED;
}

void page_index_remove(page_index *index, batch_job *job, size_t start) {
    hashed_pages *pages = &job->pages;
    while (pages->count > 0 && pages->items[pages->count - 1].start >= start) {
        const hashed_page *last = &pages->items[--pages->count];
        if (last->kind != PAGE_UNLISTED) tdelete(last, &index->tree, compare_pages);
    }
    if (pages->count > 0) return;
    mem_free(pages->items);
    pages->items = NULL;
}

typedef struct {
    hashed_page page;
    page_visitor *visit;
    void *context;
} page_search;

static int visit_and_compare(const void *key, const void *listed) {
    const page_search *search = key;
    if (compare_prefixes(&search->page, listed) == 0) search->visit(search->context, listed);
    return compare_pages(&search->page, listed);
}

void page_index_search(const page_index *index, const hashed_page *page, page_visitor *visit,
                       void *context) {
    page_search search = {*page, visit, context};
    search.page.serial = index->serials;
    for (search.page.kind = PAGE_RESUMABLE; search.page.kind < PAGE_KINDS; search.page.kind++)
        (void)tfind(&search, &index->tree, visit_and_compare);
}
