/* Ranges and defaults of the training options. */
#include "lm/train/train_options.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/models/adapter.h"
#include "lm/models/arithmetic.h"
#include "lm/models/weight_formats.h"
#include "lm/network/custom.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

enum { DEFAULT_BATCH_SIZE = 8 };

static void fill_defaults(pli_train_options *options) {
    if (!options->steps.set && !options->epochs) options->epochs = 1;
    if (!options->batch_size) options->batch_size = DEFAULT_BATCH_SIZE;
    if (!options->accumulate) options->accumulate = 1;
    if (!options->learning_rate.set) options->learning_rate = (pli_optional_real)PLI_SET(5e-5);
    if (!options->clip_norm.set) options->clip_norm = (pli_optional_real)PLI_SET(1);
    if (!options->dropout.set) options->dropout.value = 0;
    bool has_momentum = options->optimizer == PLI_SGD_MOMENTUM;
    if (!options->momentum.set) options->momentum.value = has_momentum ? 0.9 : 0;
    options->momentum.set = has_momentum || options->momentum.value != 0;
}

static pli_status check_ranges(const pli_train_options *options) {
    const struct {
        const char *name;
        double value, max;
    } numbers[] = {
        {"steps", options->steps.set ? (double)options->steps.value : 0, INT32_MAX},
        {"epochs", options->epochs, INT32_MAX},
        {"batch_size", options->batch_size, INT32_MAX},
        {"accumulate", options->accumulate, INT32_MAX},
        {"optimizer", options->optimizer, PLI_SGD_MOMENTUM},
        {"learning_rate", options->learning_rate.value, FLT_MAX},
        {"clip_norm", options->clip_norm.value, FLT_MAX},
        {"momentum", options->momentum.value, 1},
        {"weight_decay", options->weight_decay, FLT_MAX},
        {"schedule", options->schedule, PLI_SCHEDULE_COSINE},
        {"warmup", (double)options->warmup, INT32_MAX},
        {"dropout", options->dropout.value, 1},
        {"batching", options->batching, PLI_BATCHING_BUCKETS},
        {"bucket_count", options->bucket_count, INT32_MAX},
        {"max_length", (double)options->max_length, INT32_MAX},
        {"save_seconds", options->save_seconds, FLT_MAX},
        {"save_every", (double)options->save_every, INT32_MAX},
        {"task", options->task, PLI_TRAIN_EMBEDDER},
        {"problem_type", options->problem_type, PLI_PROBLEM_REGRESSION},
        {"scale", options->scale, FLT_MAX},
    };
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (!(numbers[i].value >= 0 && numbers[i].value <= numbers[i].max))
            return FAIL(PLI_ERROR_ARGUMENT, "%s must be from 0 to %.10g, not %.10g",
                        numbers[i].name, numbers[i].max, numbers[i].value);
    return PLI_OK;
}

static bool is_utf8(const char *text) {
    json_t *string = json_string(text);
    bool made = string != NULL;
    json_decref(string);
    return made;
}

static pli_status check_combination(const pli_train_options *options, const pli_model *model) {
    const char *fault = NULL;
    if (options->steps.set && options->epochs) fault = "set steps or epochs, not both";
    if (options->dropout.value == 1) fault = "dropout must be below 1";
    if (options->momentum.set && options->optimizer != PLI_SGD_MOMENTUM)
        fault = "momentum is for SGD with momentum, and this optimizer has none";
    if (options->bucket_count && !options->buckets) fault = "the buckets are NULL";
    if (options->bucket_count && options->batching != PLI_BATCHING_BUCKETS)
        fault = "buckets need PLI_BATCHING_BUCKETS";
    if ((options->resume || options->save_every) && !options->folder)
        fault = "resume and save_every need a folder";
    if (options->recompute && custom_definition(&model->config))
        fault =
            "recompute is not implemented for a defined model; call pli_recompute in its function";
    if (options->note && !is_utf8(options->note)) fault = "the note is not UTF-8";
    if (options->merge && !adapter_is_present(model)) fault = "the model has no adapter to merge";
    return fault ? FAIL(PLI_ERROR_ARGUMENT, "%s", fault) : PLI_OK;
}

/* A family has no dropout where it has no key for one. */
static double rate_of(dropout_setting setting, pli_optional_real option, const pli_model *model) {
    if (!setting.key) return 0;
    if (option.set) return option.value;
    const json_t *value = json_object_get(model->config_file.root, setting.key);
    if (!value) return setting.absent;
    return json_is_number(value) || json_is_null(value) ? json_number_value(value) : NAN;
}

dropout_rates train_options_dropout(const pli_train_options *options, const pli_model *model,
                                    bool ignores_file_settings) {
    pli_optional_real option = options->dropout;
    option.set |= ignores_file_settings;
    bool spares_lora = ignores_file_settings || (option.set && option.value == 0);
    dropout_rates rates = {.at[DROP_LORA] = spares_lora ? 0 : model->weights.peft.dropout};
    for (int place = 0; place < DROP_LORA; place++)
        rates.at[place] = rate_of(model->config.dropout[place], option, model);
    return rates;
}

static pli_status check_rate(const char *file, const char *key, double rate) {
    if (rate >= 0 && rate < 1) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "%s: %s must be a number from 0 to below 1, not %g", file, key,
                rate);
}

static pli_status check_dropout(const pli_train_options *options, const pli_model *model) {
    dropout_rates rates = train_options_dropout(options, model, false);
    for (int place = 0; place < DROP_LORA; place++)
        TRY(check_rate(model->config_file.path, model->config.dropout[place].key, rates.at[place]));
    return check_rate("adapter_config.json", "lora_dropout", rates.at[DROP_LORA]);
}

static pli_status find_limit(length_limit *limit, const pli_train_options *options,
                             const model_config *config) {
    *limit = (length_limit){config->positions, "the model's context", options->truncate};
    if (options->max_length > config->positions && model_config_limits_positions(config))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "a maximum length of %" PRId64 " is more than the model's %d positions (%s)",
                    options->max_length, config->positions, config->family->keys->positions);
    if (options->max_length)
        *limit = (length_limit){options->max_length, "the maximum length", options->truncate};
    int64_t largest = 0;
    for (int i = 0; i < options->bucket_count; i++) {
        if (options->buckets[i] < 1 || options->buckets[i] > INT32_MAX)
            return FAIL(PLI_ERROR_ARGUMENT, "a bucket must be from 1 to %d, not %" PRId64,
                        INT32_MAX, options->buckets[i]);
        largest = int_max(largest, options->buckets[i]);
    }
    if (largest && largest < limit->max_length)
        *limit = (length_limit){largest, "the largest bucket", options->truncate};
    return PLI_OK;
}

pli_status train_options_complete(pli_train_options *options, length_limit *limit,
                                  const pli_model *model) {
    if (model->config.untrainable)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: training with %s is not implemented; turn it off",
                    model->config_file.path, model->config.untrainable);
    fill_defaults(options);
    TRY(check_ranges(options));
    TRY(arithmetic_check(options->compute));
    TRY(check_combination(options, model));
    TRY(check_dropout(options, model));
    return find_limit(limit, options, &model->config);
}

void train_options_settle_compute(pli_train_options *options, const pli_model *model,
                                  pli_compute own) {
    pli_compute compute = options->compute ? options->compute : model->weights.request.compute;
    if (!compute) compute = own;
    /* Trained weights become f32, for which nothing is rounded unless that is asked for. */
    if (!compute && !adapter_is_present(model)) compute = PLI_COMPUTE_F32;
    options->compute = arithmetic_for(model, compute);
}

void train_options_warn_of_decoding(const pli_model *model) {
    const weight_table *table = &model->weights;
    if (!adapter_is_present(model) && (table->came_quantized || weight_formats_commonest(table)))
        pli_report(PLI_LOG_WARNING, "training all weights decodes the quantised ones to f32, and "
                                    "gives an f32 model; with LoRA they stay packed");
}
