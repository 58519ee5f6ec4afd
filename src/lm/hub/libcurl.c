/* Finding libcurl's functions. */
#include "lm/hub/libcurl.h"

#include "base/error.h"

#include <dlfcn.h>
#include <pthread.h>

struct libcurl_functions libcurl;
static bool is_open;

static void open_once(void) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL);
    bool found = library != NULL;
#define FIND(name) found = found && (libcurl.name = dlsym(library, "curl_" #name));
    LIBCURL_FUNCTIONS(FIND)
    is_open = found && libcurl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

pli_status libcurl_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    if (is_open) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "downloads need libcurl 7.62 or later (libcurl.so.4); install it");
}
