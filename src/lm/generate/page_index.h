/* The prefix cache's index. Each page of a sequence has a hash of all the tokens before it, so the
 * sequences that share a prefix up to some page are found by that hash. Among them, the one that
 * agrees furthest into the page is a neighbour in the order of the page's own tokens. */
#ifndef PLIANT_LM_GENERATE_PAGE_INDEX_H
#define PLIANT_LM_GENERATE_PAGE_INDEX_H

#include "pliant_kv.h"
#include "pliant_lm.h"

typedef struct batch_job batch_job;

/* The SHA-256 of a request's cache_salt, or zeros if it has none. */
typedef struct {
    uint8_t bytes[32];
} salt_digest;

salt_digest salt_digest_of(const char *salt);

/* Each kind is searched apart, so that many pages of one do not hide a page of another. */
typedef enum {
    PAGE_UNLISTED,
    PAGE_RESUMABLE, /* of a retained row that can rewind into it */
    PAGE_RUNNING,   /* of a running job, which may have yet to compute it */
    PAGE_PASSED,    /* of a retained row whose window or recurrent state has moved past it */
    PAGE_KINDS
} page_kind;

typedef struct {
    uint64_t prefix_hash;
    page_kind kind;
    int64_t serial; /* orders pages that are otherwise equal */
    batch_job *job; /* whose first row has the tokens */
    size_t start, end;
} hashed_page;

/* Starts as {0}, as does an index. */
typedef struct {
    hashed_page *items;
    size_t count;
} hashed_pages;

typedef struct {
    void *tree;
    int64_t serials;
} page_index;

/* Gives a job that has none the pages of its first `length` tokens, unlisted. Their hashes also
 * cover all else that its keys and values depend on. */
pli_status page_index_hash(batch_job *job, size_t length);

/* A page stays unlisted if memory runs out. */
void page_index_add(page_index *index, hashed_page *page, page_kind kind);

/* Removes a job's pages from token `start` on, and frees them if that leaves none. */
void page_index_remove(page_index *index, batch_job *job, size_t start);

/* Visits a logarithmic number of the listed pages that have the same prefix hash as `page`. They
 * include, of each kind, one that has the most tokens in common with it. */
typedef void page_visitor(void *context, const hashed_page *page);
void page_index_search(const page_index *index, const hashed_page *page, page_visitor *visit,
                       void *context);

#endif
