/* libcurl, opened when it is first needed, so that a program that never downloads runs without it.
 */
#ifndef PLIANT_LM_HUB_LIBCURL_H
#define PLIANT_LM_HUB_LIBCURL_H

#include "pliant.h"

#define CURL_DISABLE_TYPECHECK /* which would make macros of some of these names */
#include <curl/curl.h>

// clang-format off
#define LIBCURL_FUNCTIONS(X) \
    X(global_init) X(url) X(url_set) X(url_get) X(url_cleanup) X(free) X(easy_init) X(easy_reset) \
    X(easy_setopt) X(easy_perform) X(easy_getinfo) X(easy_strerror) X(easy_cleanup)
// clang-format on

#define LIBCURL_POINTER(name) __typeof__(curl_##name) *name;

/* libcurl.easy_init is curl_easy_init, and so on, once libcurl_open has succeeded. */
extern struct libcurl_functions { LIBCURL_FUNCTIONS(LIBCURL_POINTER) } libcurl;

pli_status libcurl_open(void);

#endif
