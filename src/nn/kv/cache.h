/* The internals of a caller-owned cache: a paged KV cache with reference-counted pages. */
#ifndef PLIANT_NN_KV_CACHE_H
#define PLIANT_NN_KV_CACHE_H

#include "pliant_kv.h"

#include "base/map.h"
#include "nn/kv/layout.h"

/* The window that stands for the recurrent layers, whose pages are states. */
enum { KV_RECURRENT = -1 };

/* The pages of all layers with the same window. A page has the same number in each of them. */
typedef struct {
    int64_t window;
    const char *table_name, *origins_name;
    size_t page_count;   /* includes the null page; every tensor has at least this many */
    bool uneven;         /* some tensor has more, since a resize failed part-way */
    int32_t *ref_counts; /* how many rows hold each page */
    int32_t *unused;     /* the free list, with room for every page so that freeing cannot fail */
    size_t unused_count;
    int idle_calls; /* consecutive calls that left most pages unused */
} kv_pool;

/* The keys, the values or the states of one layer. */
typedef struct {
    const char *name; /* the name of its state tensor */
    kv_kind kind;
    int64_t window;
    pli_dtype dtype;
    int rank;
    int64_t
        shape[PLI_MAX_RANK - 1]; /* of one token, which is heads and their size, or of one state */
    int pool;
} kv_tensor;

/* pages[i] holds the tokens from (first + i) * KV_PAGE_TOKENS. A list of states has the row's own,
 * the one that a call is writing, and then those of its snapshots. The null page stands for none.
 */
enum { KV_FIRST_SNAPSHOT = KV_NEW_STATE + 1 };

typedef struct {
    int64_t first;
    int32_t *pages;
    size_t count, capacity;
} kv_page_list;

typedef struct {
    int64_t length;
    kv_page_list *lists; /* one for each pool; an empty row may have none */
    int64_t *snapshots;  /* their lengths, which ascend */
    size_t snapshot_count, snapshot_capacity;
    bool marked; /* for the operation in progress; false between them */
} kv_row;

/* Starts as {0}, which is no layers. */
typedef struct {
    arena memory;
    pli_store *store;
    VEC(kv_tensor *) tensors;
    map by_name;
    VEC(kv_pool) pools;
    int counts[KV_KINDS]; /* of its tensors */
    int state_pool;       /* if it has any of KV_STATES */
} kv_layers;

struct pli_kv_cache {
    int64_t capacity, rewind_margin, budget;
    kv_layers layers;
    kv_row *rows;
    int row_count;
    size_t row_capacity;
    int64_t *arguments; /* the lengths and tables of a call, which the store borrows */
    size_t argument_capacity;
};

static inline bool kv_has_states(const kv_layers *layers) { return layers->counts[KV_STATES] > 0; }

pli_status kv_cache_check(const pli_kv_cache *cache);
pli_status kv_cache_check_row(const pli_kv_cache *cache, int row);

/* ---- Layers: layers.c ---- */

/* Fills in the name, kind and window, if `name` is that of a layer's state. */
bool kv_tensor_from_name(const char *name, kv_tensor *tensor);

/* Fills in the rest from the type of that state, such as "bf16[pages,3,64,32]". */
void kv_tensor_read_type(const char *type, kv_tensor *tensor);

/* `source` is "program" or "file". */
pli_status kv_tensor_check(const kv_tensor *tensor, const char *source);
pli_status kv_layers_add(kv_layers *layers, kv_tensor tensor, const char *source);
pli_status kv_layers_expect(const kv_layers *layers, const kv_tensor *tensor, const char *source);
pli_status kv_layers_expect_counts(const kv_layers *layers, const int counts[KV_KINDS],
                                   const char *source);
void kv_layers_free(kv_layers *layers);

/* How many layers have these counts of tensors. */
int kv_layer_count(const int counts[KV_KINDS]);

/* The bytes of one token or one state, and of a page. */
int64_t kv_entry_bytes(const kv_tensor *tensor);
int64_t kv_page_bytes(const kv_tensor *tensor);

static inline int64_t kv_clamp_bytes(double bytes) {
    return (int64_t)(bytes < 0x1p62 ? bytes : 0x1p62);
}

/* ---- Pages: pages.c ---- */

/* Makes sure that `count` pages are unused, and that the pool's tensors are of one size. */
pli_status kv_pool_reserve(kv_layers *layers, int pool_index, size_t count);

/* The same within the cache's budget, if it has one. It may compact the other pools. */
pli_status kv_pool_reserve_in_budget(pli_kv_cache *cache, int pool_index, size_t count);

/* The bytes of one page, in all the pool's layers. */
int64_t kv_pool_page_bytes(const kv_layers *layers, int pool_index);

/* Moves the pages in use together, and frees all but `spare` of the others. */
pli_status kv_pool_compact(pli_kv_cache *cache, int pool_index, size_t spare);

static inline size_t kv_pool_live(const kv_pool *pool) {
    return pool->page_count - pool->unused_count - 1;
}

/* Taking needs a page that kv_pool_reserve set aside. The other two ignore the null page. */
int32_t kv_page_take(kv_pool *pool);
int32_t kv_page_share(kv_pool *pool, int32_t page);
void kv_page_give_back(kv_pool *pool, int32_t page);

/* To grow to `length`, a row needs pages for its new positions, and a private copy of its last page
 * if that is shared; or one page for its new state. The first function counts them, and the second
 * takes them. */
size_t kv_row_pages_needed(const kv_layers *layers, const kv_row *row, int pool, int64_t length);
pli_status kv_row_extend(kv_layers *layers, kv_row *row, int pool_index, int64_t length);

/* Gives the row its lists of pages, if it has none. */
pli_status kv_row_open(const kv_layers *layers, kv_row *row);

/* Sets the row's length, and gives back the pages beyond it. With states, it must be one that the
 * row has reached in a call, or can rewind to. */
void kv_row_truncate(kv_layers *layers, kv_row *row, int64_t length);

/* Gives back the pages that no query from `position` on can see. */
void kv_row_slide(kv_layers *layers, kv_row *row, int64_t position);

pli_status kv_row_copy(kv_layers *layers, const kv_row *row, kv_row *copy);
void kv_row_free(kv_layers *layers, kv_row *row);

/* The least length from which every window still has its keys. */
int64_t kv_row_window_limit(const kv_layers *layers, const kv_row *row);

/* ---- States and snapshots: states.c ---- */

/* The parts of kv_row_extend and kv_row_truncate for the pool of states. */
pli_status kv_states_extend(kv_layers *layers, kv_row *row);
void kv_states_truncate(kv_layers *layers, kv_row *row, int64_t length);

/* Keeps the row's state as a snapshot at its length, which is above 0. */
pli_status kv_snapshot_add(kv_layers *layers, kv_row *row);
void kv_snapshot_drop(kv_layers *layers, kv_row *row, size_t index);

/* How many snapshots are at `length` or before it. */
size_t kv_snapshots_up_to(const kv_row *row, int64_t length);

#endif
