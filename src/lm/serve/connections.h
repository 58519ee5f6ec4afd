/* The open connections. When there are too many, the one that has gone longest without a whole
 * request is closed, so that idle and slow clients cannot lock the others out. */
#ifndef PLIANT_LM_SERVE_CONNECTIONS_H
#define PLIANT_LM_SERVE_CONNECTIONS_H

#include <pthread.h>
#include <stdbool.h>

typedef struct connection connection;

typedef struct {
    pthread_mutex_t lock;
    connection *first;
    int count, limit;
} connection_list;

/* NULL if memory ran out, and then the socket is shut down. */
connection *connections_add(connection_list *list, int socket);

/* Call it before the socket is closed. */
void connections_remove(connection_list *list, connection *removed);

/* A connection is never closed for another while it is being answered. */
void connections_set_answering(connection_list *list, connection *changed, bool answering);

#endif
