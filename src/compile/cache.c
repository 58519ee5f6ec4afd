/* Computes a compile's cache key, looks it up in the program cache, and stores the result. */
#include "compile/cache.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "compile/compilation.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <xxhash.h>

/* A hash of this library's source, from cmake/identity.cmake. */
static const char source_identity[] =
#include "source_identity.inc"
    ;

_Static_assert(sizeof(pli_compile_options) ==
                   offsetof(pli_compile_options, device) + sizeof(void *),
               "a new option that changes the program must be part of its key");

static _Atomic int64_t hit_count, miss_count;

void cache_count_lookups(int64_t *hits, int64_t *misses) {
    *hits = hit_count;
    *misses = miss_count;
}

/* The thread count is not part of the key, since no program depends on it. */
static pli_status make_key(cache_location *entry, const compilation *c) {
    char *graph_text = pli_graph_print(c->source);
    if (!graph_text) return pli_last_status();
    text_buffer key = {0};
    text_printf(&key, "%s %s %s", PLI_VERSION, source_identity, c->plan->isa->name);
    c->target->print_identity(&key, c->plan->isa);
    text_add(&key, graph_text);
    pli_text_free(graph_text);
    pli_status status = key.failed ? mem_fail(key.length) : PLI_OK;
    XXH128_hash_t hash = XXH3_128bits(text_string(&key), key.length);
    text_free(&key);
    snprintf(entry->name, sizeof entry->name, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
    return status;
}

/* An unusable cache only slows compiles down, so it gets one warning and is not an error. */
static pli_status downgrade_to_warning(pli_status status) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (status == PLI_OK || status == PLI_ERROR_MEMORY) return status;
    if (!atomic_flag_test_and_set(&warned))
        pli_report(PLI_LOG_WARNING, "compiled programs are not cached: %s", pli_last_error());
    return PLI_OK;
}

static pli_status load_entry(const cache_location *entry, const compile_target *target,
                             pli_program **found) {
    text_buffer library = {0};
    pli_status status = PLI_OK;
    if (cache_folder_read(&entry->folder, entry->name, &library)) {
        *found = target->load(entry->name, library.bytes, library.length);
        if (!*found && pli_last_status() == PLI_ERROR_MEMORY) status = PLI_ERROR_MEMORY;
    }
    if (library.failed) status = mem_fail(library.length);
    text_free(&library);
    if (*found && !host_settings().no_disk_writes)
        utimensat(entry->folder.descriptor, entry->name, NULL, 0);
    return status;
}

static pli_status look_up(cache_location *entry, const compilation *c, pli_program **found) {
    TRY(cache_folder_find(&entry->folder));
    if (entry->folder.limit == 0) return PLI_OK;
    TRY(cache_folder_open(&entry->folder, false));
    TRY(make_key(entry, c));
    if (entry->folder.descriptor >= 0) TRY(load_entry(entry, c->target, found));
    (*(*found ? &hit_count : &miss_count))++;
    return PLI_OK;
}

pli_status cache_look_up(cache_location *entry, const compilation *c, pli_program **found) {
    *found = NULL;
    entry->name[0] = '\0';
    pli_status status = look_up(entry, c, found);
    cache_folder_close(&entry->folder);
    return downgrade_to_warning(status);
}

pli_status cache_store(cache_location *entry, const text_buffer *library) {
    if (!entry->name[0]) return PLI_OK;
    pli_status status = cache_folder_open(&entry->folder, true);
    if (status == PLI_OK) status = cache_folder_write(&entry->folder, entry->name, library);
    if (status == PLI_OK) status = cache_folder_trim(&entry->folder);
    cache_folder_close(&entry->folder);
    return downgrade_to_warning(status);
}
