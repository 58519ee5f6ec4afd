/* Finding libmicrohttpd's functions. */
#include "lm/serve/libmicrohttpd.h"

#include "base/error.h"

#include <dlfcn.h>
#include <pthread.h>

#define LIBRARY "libmicrohttpd.so.12"

struct libmicrohttpd_functions mhd;
static bool has_all;

static void find_functions(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    has_all = library != NULL;
#define FIND(name) has_all = has_all && (mhd.name = dlsym(library, "MHD_" #name));
    LIBMICROHTTPD_FUNCTIONS(FIND)
}

pli_status libmicrohttpd_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_functions);
    return has_all ? PLI_OK : FAIL(PLI_ERROR_IO, "serving needs " LIBRARY "; install it");
}
