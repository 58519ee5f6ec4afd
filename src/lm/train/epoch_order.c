/* Shuffling the records for each epoch, and dividing an epoch into steps. */
#include "lm/train/epoch_order.h"

#include "base/memory.h"
#include "base/scalar.h"

static int64_t records_per_step(const pli_train_options *options) {
    return (int64_t)options->batch_size * options->accumulate;
}

int64_t steps_per_epoch(const pli_train_options *options, int64_t records) {
    return ceil_div(records, records_per_step(options));
}

pli_status epoch_order_init(epoch_order *order, const pli_train_options *options, int64_t records) {
    *order = (epoch_order){.options = options,
                           .records = records,
                           .indices = mem_resize(NULL, (size_t)records, sizeof *order->indices),
                           .epoch = -1};
    return order->indices ? PLI_OK : PLI_ERROR_MEMORY;
}

void epoch_order_free(epoch_order *order) {
    mem_free(order->indices);
    order->indices = NULL;
}

/* The inside-out Fisher-Yates shuffle. The counter is negative, so that no epoch has the key of a
 * step. */
static void shuffle(epoch_order *order, int64_t epoch) {
    int64_t key = random_bits((int64_t)order->options->seed, ~epoch);
    for (int64_t i = 0; i < order->records; i++) {
        int64_t place = order->options->keep_order ? i : int_mod(random_bits(key, i), i + 1);
        if (place != i) order->indices[i] = order->indices[place];
        order->indices[place] = i;
    }
    order->epoch = epoch;
}

record_list epoch_order_of_epoch(epoch_order *order, int64_t epoch) {
    if (epoch != order->epoch) shuffle(order, epoch);
    return (record_list){order->indices, order->records};
}

record_list record_list_take(record_list *list, int64_t most) {
    record_list front = {list->indices, int_min(list->count, most)};
    *list = (record_list){list->indices + front.count, list->count - front.count};
    return front;
}

record_list epoch_order_of_step(epoch_order *order, int64_t step) {
    int64_t size = records_per_step(order->options);
    int64_t per_epoch = steps_per_epoch(order->options, order->records);
    record_list rest = epoch_order_of_epoch(order, step / per_epoch);
    record_list_take(&rest, step % per_epoch * size);
    return record_list_take(&rest, size);
}
