/* Loads a library from a private copy of the bytes that were checked. Its file may then be replaced
 * or removed, and may be on a `noexec` mount. */
#include "runtime/library.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/shared_object.h"

#include <dlfcn.h>

static void unload(void *library) { dlclose(library); }

static pli_status load_code(const char *origin, pli_program *plan, const char *bytes,
                            size_t length) {
    if (shared_object_load(bytes, length, &plan->code) != PLI_OK)
        return pli_fail(pli_last_status(), "the system cannot load %s: %s", origin,
                        pli_last_error());
    plan->release_code = unload;
    const pli_exported *exported = dlsym(plan->code, plan->name);
    if (!exported) return FAIL(PLI_ERROR_FORMAT, "%s is damaged: it has no kernels", origin);
    image_link(plan, exported->kernels);
    return PLI_OK;
}

pli_program *library_load(const char *origin, const char *bytes, size_t length) {
    pli_program *plan = library_inspect(origin, bytes, length);
    if (!plan || load_code(origin, plan, bytes, length) == PLI_OK) return plan;
    pli_program_free(plan);
    return NULL;
}

pli_program *pli_program_load_bytes(const void *bytes, size_t length) {
    double start = clock_seconds();
    if (bytes) return plan_count(library_load("the file", bytes, length), start);
    pli_fail(PLI_ERROR_ARGUMENT, "pli_program_load_bytes: the bytes are NULL");
    return NULL;
}

pli_program *pli_program_load(const char *path) {
    double start = clock_seconds();
    text_buffer file = {0};
    pli_status status = path ? file_read(path, &file)
                             : FAIL(PLI_ERROR_ARGUMENT, "pli_program_load: the path is NULL");
    pli_program *plan = status == PLI_OK ? library_load(path, file.bytes, file.length) : NULL;
    text_free(&file);
    return plan_count(plan, start);
}
