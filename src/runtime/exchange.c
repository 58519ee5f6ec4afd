/* The steps of an exchange, which call the runner's handler. */
#include "runtime/cpu.h"

pli_status cpu_exchange(const pli_exchange_handler *host, const frame *own, const plan_step *step) {
    if (step->event == EXCHANGE_BEGIN) return host->begin ? host->begin(host->context) : PLI_OK;
    if (step->event == EXCHANGE_FINISH) return host->finish ? host->finish(host->context) : PLI_OK;
    const plan_view *view = step->views;
    pli_tensor value = {own->addresses[view->buffer], view->dtype, 1, &own->slots[view->shape[0]],
                        NULL};
    return host->offer ? host->offer(host->context, step->event, &value) : PLI_OK;
}
