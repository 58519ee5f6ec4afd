/* Shuffling, epochs, and transformers' schedules of the learning rate. */
#include "lm/train/schedule.h"

#include "base/memory.h"
#include "base/scalar.h"

#include <math.h>

static int64_t records_per_step(const pli_train_options *options) {
    return (int64_t)options->batch_size * options->accumulate;
}

pli_status train_schedule_init(train_schedule *schedule, const pli_train_options *options,
                               int64_t records) {
    int64_t per_epoch = ceil_div(records, records_per_step(options));
    *schedule = (train_schedule){
        .options = options,
        .records = records,
        .steps = options->steps.set ? options->steps.value : options->epochs * per_epoch,
        .steps_per_epoch = per_epoch,
        .order = mem_resize(NULL, (size_t)records, sizeof *schedule->order),
        .ordered_epoch = -1,
    };
    return schedule->order ? PLI_OK : PLI_ERROR_MEMORY;
}

void train_schedule_free(train_schedule *schedule) {
    mem_free(schedule->order);
    schedule->order = NULL;
}

/* Fisher and Yates's shuffle, building the order as it goes. */
static void order_records(train_schedule *schedule, int64_t epoch) {
    int64_t key =
        random_bits((int64_t)schedule->options->seed, ~epoch); /* apart from steps' keys */
    for (int64_t i = 0; i < schedule->records; i++) {
        int64_t place = schedule->options->keep_order ? i : int_mod(random_bits(key, i), i + 1);
        if (place != i) schedule->order[i] = schedule->order[place];
        schedule->order[place] = i;
    }
    schedule->ordered_epoch = epoch;
}

record_list train_schedule_epoch(train_schedule *schedule, int64_t epoch) {
    if (epoch != schedule->ordered_epoch) order_records(schedule, epoch);
    return (record_list){schedule->order, schedule->records};
}

record_list record_list_take(record_list *list, int64_t most) {
    record_list front = {list->indices, int_min(list->count, most)};
    *list = (record_list){list->indices + front.count, list->count - front.count};
    return front;
}

record_list train_schedule_step(train_schedule *schedule, int64_t step) {
    int64_t size = records_per_step(schedule->options);
    record_list rest = train_schedule_epoch(schedule, step / schedule->steps_per_epoch);
    record_list_take(&rest, step % schedule->steps_per_epoch * size);
    return record_list_take(&rest, size);
}

double train_schedule_rate(const train_schedule *schedule, int64_t step) {
    const pli_train_options *options = schedule->options;
    double peak = options->learning_rate.value;
    if (step < options->warmup) return peak * ((double)step / (double)options->warmup);
    double progress =
        (double)(step - options->warmup) / (double)(schedule->steps - options->warmup);
    switch (options->schedule) {
    case PLI_SCHEDULE_LINEAR: return peak * (1 - progress);
    case PLI_SCHEDULE_COSINE: return peak * (1 + cos(M_PI * progress)) / 2;
    default: return peak;
    }
}
