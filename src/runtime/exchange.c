/* Runs the thunks of an exchange (see pli_exchange), each of which calls the runner's handler. */
#include "runtime/cpu.h"

pli_status cpu_exchange(const pli_exchange_handler *host, const frame *own,
                        const plan_thunk *thunk) {
    if (thunk->event == EXCHANGE_BEGIN) return host->begin ? host->begin(host->context) : PLI_OK;
    if (thunk->event == EXCHANGE_FINISH) return host->finish ? host->finish(host->context) : PLI_OK;
    const plan_view *view = thunk->views;
    pli_tensor value = {own->addresses[view->buffer], view->dtype, 1, &own->slots[view->shape[0]],
                        NULL};
    return host->offer ? host->offer(host->context, thunk->event, &value) : PLI_OK;
}
