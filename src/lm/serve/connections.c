/* Each connection has a thread, which ends once its socket is shut down. */
#include "lm/serve/connections.h"

#include "base/clock.h"
#include "base/memory.h"

#include <sys/socket.h>

struct connection {
    connection *next;
    int socket;
    bool is_answering, is_shut;
    double idle_since;
};

static void shut_longest_idle(connection_list *list) {
    connection *chosen = list->first; /* the newest, which is not being answered yet */
    for (connection *each = chosen; each; each = each->next)
        if (!each->is_answering && !each->is_shut && each->idle_since <= chosen->idle_since)
            chosen = each;
    shutdown(chosen->socket, SHUT_RDWR);
    chosen->is_shut = true;
    list->count--;
}

connection *connections_add(connection_list *list, int socket) {
    connection *added = mem_alloc(sizeof *added);
    if (!added) {
        shutdown(socket, SHUT_RDWR);
        return NULL;
    }
    pthread_mutex_lock(&list->lock);
    *added = (connection){.next = list->first, .socket = socket, .idle_since = clock_seconds()};
    list->first = added;
    if (++list->count > list->limit) shut_longest_idle(list);
    pthread_mutex_unlock(&list->lock);
    return added;
}

void connections_remove(connection_list *list, connection *removed) {
    if (!removed) return;
    pthread_mutex_lock(&list->lock);
    connection **link = &list->first;
    while (*link != removed) link = &(*link)->next;
    *link = removed->next;
    list->count -= !removed->is_shut;
    pthread_mutex_unlock(&list->lock);
    mem_free(removed);
}

void connections_set_answering(connection_list *list, connection *changed, bool answering) {
    if (!changed) return;
    pthread_mutex_lock(&list->lock);
    changed->is_answering = answering;
    changed->idle_since = clock_seconds();
    pthread_mutex_unlock(&list->lock);
}
