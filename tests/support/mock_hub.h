/* A hub and its CDN on two loopback ports, serving one model and misbehaving on request. */
#ifndef PLIANT_TESTS_MOCK_HUB_H
#define PLIANT_TESTS_MOCK_HUB_H

#include "base/text.h"

#include <pthread.h>

#define MOCK_REPO "owner/model"

enum { MOCK_MOST_FILES = 12 };

typedef struct {
    const char *name, *bytes;
    size_t size;
    char etag[80];
} mock_file;

typedef enum {
    FAULT_STATUS,      /* answers with `status`, and any `headers` */
    FAULT_SILENCE,     /* never answers */
    FAULT_CUT,         /* hangs up after `bytes` of the body */
    FAULT_STALL,       /* falls silent after `bytes` of the body */
    FAULT_FLIP,        /* changes one byte of the body */
    FAULT_EXTRA,       /* sends one byte too many */
    FAULT_WRONG_RANGE, /* starts one byte after where it was asked to */
} mock_fault_kind;

/* Strikes the next `times` requests whose line in the log contains `on`. */
typedef struct {
    const char *on;
    int times;
    mock_fault_kind kind;
    int status;
    const char *headers;
    size_t bytes;
} mock_fault;

/* Change the fields only between calls into the library. */
typedef struct {
    const char *commit;
    mock_file files[MOCK_MOST_FILES]; /* weights come from the CDN */
    int file_count;
    mock_fault faults[2];
    bool is_mirror;     /* has no CDN, and its 404s have no headers */
    bool ignores_range; /* always sends the whole file */

    char endpoint[32], cdn[32];
    text_buffer log; /* a line for each request: "GET /path offset=N token=T" */
    int listeners[2];
    pthread_t thread;
} mock_hub;

/* Also clears the user's settings for the hub from the environment. */
void mock_hub_start(mock_hub *hub);

/* After this, connections are refused. Stopping twice is harmless. */
void mock_hub_stop(mock_hub *hub);

/* Adds or replaces a file. The bytes must outlive the hub. */
mock_file *mock_hub_put(mock_hub *hub, const char *name, const void *bytes, size_t size);

/* How often `text` occurs in the log. */
int mock_hub_count(const mock_hub *hub, const char *text);

#endif
