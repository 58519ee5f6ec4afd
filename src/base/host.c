/* Keeps the host application's settings, and calls its allocator. */
#include "base/host.h"

#include "base/error.h"
#include "base/options.h"
#include "base/pool.h"

#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static pli_host_options settings;
static char cache_folder[PATH_MAX];
static atomic_bool has_allocated;

int pli_version_number(void) { return PLI_VERSION_NUMBER; }

static pli_status check(const pli_host_options *wanted) {
    if (has_allocated && (wanted->reallocate != settings.reallocate ||
                          wanted->allocator_context != settings.allocator_context))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_host_options: the allocator cannot change once Pliant "
                                        "has allocated memory; set it first");
    if (wanted->threads < 0 || wanted->threads > POOL_MAX_THREADS)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_host_options: threads is %d, not 1 to %d",
                    wanted->threads, POOL_MAX_THREADS);
    if (wanted->cache_bytes < PLI_NO_CACHE)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_host_options: cache_bytes is %" PRId64,
                    wanted->cache_bytes);
    const char *folder = wanted->cache_folder;
    if (folder && (!*folder || strlen(folder) >= sizeof cache_folder))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_host_options: cache_folder is %s",
                    *folder ? "too long" : "empty");
    return PLI_OK;
}

pli_status pli_host_set(const pli_host_options *options) {
    pli_host_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, "pli_host_options"));
    TRY(check(&wanted));
    if (wanted.cache_folder) /* it may point to our own copy, hence memmove */
        wanted.cache_folder =
            memmove(cache_folder, wanted.cache_folder, strlen(wanted.cache_folder) + 1);
    settings = wanted;
    return PLI_OK;
}

pli_status pli_host_get(pli_host_options *options) {
    return options_write(options, &settings, sizeof settings, "pli_host_options");
}

void *pli_reallocate(void *block, size_t bytes) {
    if (!block && !bytes) return NULL;
    if (!has_allocated) has_allocated = true;
    if (settings.reallocate) return settings.reallocate(settings.allocator_context, block, bytes);
    if (bytes) return realloc(block, bytes);
    free(block);
    return NULL;
}
