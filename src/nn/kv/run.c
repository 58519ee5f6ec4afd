/* Running a program on a caller-owned cache: reserve pages, pass the page tables to the program,
 * and commit the new lengths if it succeeds. Until then, its writes are beyond the rows'
 * lengths, or in states that no row has yet. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/scalar.h"
#include "nn/kv/cache.h"

#include <inttypes.h>

/* A pool shrinks once it has been OVERSIZE times too large for PATIENCE calls in a row. */
enum { OVERSIZE = 4, PATIENCE = 16 };

/* ---- The program's layers ---- */

static pli_status match_layers(kv_layers *layers, const pli_program *program) {
    pli_program_info info = {.size = sizeof info};
    TRY(pli_program_get_info(program, &info));
    bool is_first = layers->tensors.count == 0;
    int counts[KV_KINDS] = {0};
    for (int i = 0; i < info.states; i++) {
        const char *name, *type;
        kv_tensor tensor;
        TRY(pli_program_state(program, i, &name, &type));
        if (!kv_tensor_from_name(name, &tensor)) continue;
        kv_tensor_read_type(type, &tensor);
        TRY(is_first ? kv_layers_add(layers, tensor, "program")
                     : kv_layers_expect(layers, &tensor, "program"));
        counts[tensor.kind]++;
    }
    if (kv_layer_count(counts) > 0) return kv_layers_expect_counts(layers, counts, "program");
    return FAIL(PLI_ERROR_ARGUMENT,
                "no layer of the program uses a PLI_KV_CALLER_OWNED cache; call it with pli_run");
}

/* ---- The call's rows ---- */

static int row_number(const pli_kv_call *call, int i) { return call->rows ? call->rows[i] : i; }

static kv_row *row_of(const pli_kv_cache *cache, const pli_kv_call *call, int i) {
    return &cache->rows[row_number(call, i)];
}

static int64_t tokens_of(const pli_kv_call *call, int i) {
    return call->row_tokens ? call->row_tokens[i] : call->tokens;
}

static int64_t limit_of(const pli_kv_cache *cache, const pli_kv_call *call, int i) {
    return row_of(cache, call, i)->length + tokens_of(call, i);
}

static pli_status check_row(const pli_kv_cache *cache, const pli_kv_call *call, int i) {
    int number = row_number(call, i);
    TRY(kv_cache_check_row(cache, number));
    int64_t length = cache->rows[number].length, tokens = tokens_of(call, i);
    if (cache->rows[number].marked)
        return FAIL(PLI_ERROR_ARGUMENT, "row %d of the KV cache is in the call twice", number);
    if (tokens < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "cannot append %" PRId64 " tokens to row %d", tokens,
                    number);
    if (tokens <= cache->capacity - length) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "row %d of the KV cache would have %" PRIu64 " tokens (%" PRId64 " and %" PRId64
                " more), and the capacity is %" PRId64 "; nothing was written",
                number, (uint64_t)length + (uint64_t)tokens, length, tokens, cache->capacity);
}

static pli_status read_call(pli_kv_cache *cache, const pli_kv_call *given, pli_kv_call *call) {
    TRY(options_read(call, sizeof *call, given, "pli_kv_call"));
    if (call->count < 0) return FAIL(PLI_ERROR_ARGUMENT, "a call cannot have %d rows", call->count);
    if (call->count == 0 && !call->rows) call->count = cache->row_count;
    pli_status status = PLI_OK;
    int marked = 0;
    while (marked < call->count && (status = check_row(cache, call, marked)) == PLI_OK)
        row_of(cache, call, marked++)->marked = true;
    while (marked > 0) row_of(cache, call, --marked)->marked = false;
    return status;
}

static pli_status reserve(pli_kv_cache *cache, const pli_kv_call *call, int index) {
    kv_pool *pool = &cache->layers.pools.items[index];
    size_t needed = 0;
    for (int i = 0; i < call->count && needed <= INT32_MAX; i++) {
        kv_row *row = row_of(cache, call, i);
        TRY(kv_row_open(&cache->layers, row));
        needed += kv_row_pages_needed(&cache->layers, row, index, limit_of(cache, call, i));
    }
    size_t wanted = kv_pool_live(pool) + needed + 1;
    pool->idle_calls = pool->page_count > OVERSIZE * wanted ? pool->idle_calls + 1 : 0;
    if (pool->idle_calls >= PATIENCE) TRY(kv_pool_compact(cache, index, needed + wanted / 2));
    TRY(kv_pool_reserve_in_budget(cache, index, needed));
    for (int i = 0; i < call->count; i++)
        TRY(kv_row_extend(&cache->layers, row_of(cache, call, i), index, limit_of(cache, call, i)));
    return PLI_OK;
}

/* Counts the distinct pages of the call's rows. The first pass marks each by negating its count of
 * references, and the second restores it. */
static int64_t pages_held(pli_kv_cache *cache, const pli_kv_call *call, int index) {
    int32_t *ref_counts = cache->layers.pools.items[index].ref_counts;
    int64_t held = 0;
    for (int sign = 1; sign >= -1; sign -= 2)
        for (int i = 0; i < call->count; i++) {
            const kv_page_list *lists = row_of(cache, call, i)->lists;
            for (size_t at = 0; lists && at < lists[index].count; at++) {
                int32_t page = lists[index].pages[at];
                if (page == KV_NULL_PAGE || ref_counts[page] * sign < 0) continue;
                ref_counts[page] = -ref_counts[page];
                held += sign > 0;
            }
        }
    return held;
}

pli_status pli_kv_cache_measure(pli_kv_cache *cache, const pli_kv_call *call, int64_t *held,
                                int64_t *added) {
    pli_kv_call ours;
    TRY(kv_cache_check(cache));
    TRY(read_call(cache, call, &ours));
    double held_bytes = 0, added_bytes = 0;
    for (int pool = 0; pool < cache->layers.pools.count; pool++) {
        double page_bytes = (double)kv_pool_page_bytes(&cache->layers, pool);
        if (held) held_bytes += page_bytes * (double)pages_held(cache, &ours, pool);
        for (int i = 0; i < ours.count; i++)
            added_bytes +=
                page_bytes * (double)kv_row_pages_needed(&cache->layers, row_of(cache, &ours, i),
                                                         pool, limit_of(cache, &ours, i));
    }
    if (held) *held = kv_clamp_bytes(held_bytes);
    if (added) *added = kv_clamp_bytes(added_bytes);
    return PLI_OK;
}

/* ---- The call's lengths and page tables ---- */

/* The columns of a row's table before its first page. */
static size_t gap_of(const kv_page_list *list) {
    return (size_t)(list->first % (KV_ORIGIN_ALIGNMENT / KV_PAGE_TOKENS));
}

static size_t table_width(const pli_kv_cache *cache, const pli_kv_call *call, int pool) {
    if (cache->layers.pools.items[pool].window == KV_RECURRENT) return KV_STATE_COLUMNS;
    size_t width = 1;
    for (int i = 0; i < call->count; i++) {
        const kv_page_list *list = &row_of(cache, call, i)->lists[pool];
        if (gap_of(list) + list->count > width) width = gap_of(list) + list->count;
    }
    return width;
}

/* Lets the store borrow a vector of `rows` entries, or a matrix if `width` is not 0. */
static pli_status lend(pli_kv_cache *cache, const char *name, int64_t *data, int rows,
                       size_t width) {
    int64_t shape[] = {rows, (int64_t)width};
    return pli_store_borrow(cache->layers.store, name,
                            &(pli_tensor){data, PLI_I64, width ? 2 : 1, shape, NULL});
}

static pli_status lend_state_table(pli_kv_cache *cache, const pli_kv_call *call, int64_t **next) {
    int64_t *table = *next;
    for (int i = 0; i < call->count; i++, *next += KV_STATE_COLUMNS) {
        const kv_row *row = row_of(cache, call, i);
        const int32_t *pages = row->lists[cache->layers.state_pool].pages;
        (*next)[KV_OLD_STATE] = pages[KV_OLD_STATE];
        (*next)[KV_NEW_STATE] = pages[KV_NEW_STATE];
        (*next)[KV_OLD_LENGTH] = row->length;
    }
    return lend(cache, KV_STATE_TABLE, table, call->count, KV_STATE_COLUMNS);
}

static pli_status lend_table(pli_kv_cache *cache, const pli_kv_call *call, int index,
                             int64_t **next) {
    const kv_pool *pool = &cache->layers.pools.items[index];
    if (pool->window == KV_RECURRENT) return lend_state_table(cache, call, next);
    size_t width = table_width(cache, call, index);
    int64_t *origins = *next, *table = origins + call->count, *entry = table;
    for (int i = 0; i < call->count; i++) {
        const kv_page_list *list = &row_of(cache, call, i)->lists[index];
        size_t gap = gap_of(list);
        origins[i] = (list->first - (int64_t)gap) * KV_PAGE_TOKENS;
        for (size_t column = 0; column < width; column++)
            *entry++ = column >= gap && column - gap < list->count ? list->pages[column - gap]
                                                                   : KV_NULL_PAGE;
    }
    *next = entry;
    TRY(lend(cache, pool->origins_name, origins, call->count, 0));
    return lend(cache, pool->table_name, table, call->count, width);
}

/* The lengths come first in cache->arguments. */
static pli_status lend_arguments(pli_kv_cache *cache, const pli_kv_call *call) {
    size_t columns = 2;
    for (int pool = 0; pool < cache->layers.pools.count; pool++)
        columns += 1 + table_width(cache, call, pool);
    if (!mem_reserve(&cache->arguments, &cache->argument_capacity,
                     columns * (size_t)call->count + 1, sizeof *cache->arguments))
        return PLI_ERROR_MEMORY;
    int64_t *lengths = cache->arguments, *limits = lengths + call->count;
    for (int i = 0; i < call->count; i++) {
        lengths[i] = row_of(cache, call, i)->length;
        limits[i] = limit_of(cache, call, i);
    }
    TRY(lend(cache, KV_LENGTHS, lengths, call->count, 0));
    TRY(lend(cache, KV_LIMITS, limits, call->count, 0));
    int64_t *next = limits + call->count;
    for (int pool = 0; pool < cache->layers.pools.count; pool++)
        TRY(lend_table(cache, call, pool, &next));
    return PLI_OK;
}

/* ---- Before and after ---- */

static pli_status begin(pli_kv_cache *cache, const pli_kv_call *call, pli_runner *runner,
                        const pli_program *program) {
    TRY(match_layers(&cache->layers, program));
    for (int pool = 0; pool < cache->layers.pools.count; pool++) TRY(reserve(cache, call, pool));
    TRY(lend_arguments(cache, call));
    return pli_runner_attach(runner, cache->layers.store);
}

static pli_status end(pli_kv_cache *cache, const pli_kv_call *call, pli_runner *runner,
                      bool had_layers, pli_status status) {
    pli_runner_detach(runner, cache->layers.store);
    for (int i = 0; i < call->count; i++) {
        kv_row *row = row_of(cache, call, i);
        int64_t start = row->length;
        kv_row_truncate(&cache->layers, row, status == PLI_OK ? cache->arguments[i] : start);
        if (row->length > start)
            kv_row_slide(&cache->layers, row, int_min(start, row->length - cache->rewind_margin));
    }
    if (status != PLI_OK && !had_layers) {
        pli_kv_cache_reset(cache, PLI_ALL_ROWS);
        kv_layers_free(&cache->layers);
    }
    return status;
}

pli_status pli_kv_cache_run(pli_kv_cache *cache, const pli_kv_call *call, pli_runner *runner,
                            const pli_program *program, int input_count, const pli_tensor *inputs,
                            int output_count, pli_tensor *outputs) {
    pli_kv_call ours = {0};
    pli_status status = kv_cache_check(cache);
    if (status == PLI_OK) status = read_call(cache, call, &ours);
    if (status == PLI_OK) {
        bool had_layers = cache->layers.tensors.count > 0;
        status = begin(cache, &ours, runner, program);
        if (status == PLI_OK)
            return end(cache, &ours, runner, had_layers,
                       pli_run(runner, program, input_count, inputs, output_count, outputs));
        end(cache, &ours, runner, had_layers, status);
    }
    for (int i = 0; outputs && i < output_count; i++) outputs[i] = (pli_tensor){0};
    return status;
}

pli_status pli_kv_cache_prepare(pli_kv_cache *cache, pli_runner *runner,
                                const pli_program *program) {
    TRY(kv_cache_check(cache));
    const pli_kv_call no_rows = {0};
    bool had_layers = cache->layers.tensors.count > 0;
    pli_status status = begin(cache, &no_rows, runner, program);
    if (status == PLI_OK) status = pli_prepare(runner, program);
    return end(cache, &no_rows, runner, had_layers, status);
}
