/* libmicrohttpd, opened when it is first needed, so that a program that never serves runs without
 * it and without the TLS libraries that it links. */
#ifndef PLIANT_LM_SERVE_LIBMICROHTTPD_H
#define PLIANT_LM_SERVE_LIBMICROHTTPD_H

#include "pliant.h"

#include <microhttpd.h>

// clang-format off
#define LIBMICROHTTPD_FUNCTIONS(X) \
    X(start_daemon) X(stop_daemon) X(get_connection_info) X(set_connection_option) \
    X(lookup_connection_value) X(get_connection_values) X(create_response_from_buffer) \
    X(create_response_from_callback) X(add_response_header) X(queue_response) X(destroy_response)
// clang-format on

#define LIBMICROHTTPD_POINTER(name) __typeof__(MHD_##name) *name;

/* mhd.start_daemon is MHD_start_daemon, and so on, once libmicrohttpd_open has succeeded. */
extern struct libmicrohttpd_functions { LIBMICROHTTPD_FUNCTIONS(LIBMICROHTTPD_POINTER) } mhd;

pli_status libmicrohttpd_open(void);

#endif
