/* Copies size-prefixed public structs to and from the library's own versions of them. */
#include "base/options.h"

#include "base/error.h"

#include <string.h>

enum { LARGEST_STRUCT = 4096 };

static pli_status read_size(const void *given, const char *type_name, size_t *size) {
    memcpy(size, given, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST_STRUCT)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: set .size to sizeof(%s); it is %zu", type_name,
                    type_name, *size);
    return PLI_OK;
}

pli_status options_read(void *ours, size_t our_size, const void *given, const char *type_name) {
    memset(ours, 0, our_size);
    if (!given) return PLI_OK;
    size_t size;
    TRY(read_size(given, type_name, &size));
    for (size_t i = our_size; i < size; i++)
        if (((const char *)given)[i])
            return FAIL(PLI_ERROR_UNSUPPORTED, "%s sets a field that Pliant %s does not have",
                        type_name, PLI_VERSION);
    memcpy(ours, given, size < our_size ? size : our_size);
    return PLI_OK;
}

pli_status options_write(void *given, const void *ours, size_t our_size, const char *type_name) {
    if (!given) return FAIL(PLI_ERROR_ARGUMENT, "%s is NULL", type_name);
    size_t size;
    TRY(read_size(given, type_name, &size));
    size_t shared = size < our_size ? size : our_size;
    memcpy((char *)given + sizeof size, (const char *)ours + sizeof size, shared - sizeof size);
    return PLI_OK;
}
