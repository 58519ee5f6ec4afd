/* The RoPE settings of config.json, in the layouts of transformers 4 and 5. */
#include "lm/network/rope.h"

#include "base/memory.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    settings_file *file;
    const json_t *parameters, *top_level; /* either may be NULL */
    model_config *config;
    rope_table *table;
    double theta;
} rope_settings;

/* Exports hold the states' names. */
static rope_table *add_table(model_config *config, settings_file *file, int size) {
    rope_table *table = model_config_allocate(config, file, sizeof *table);
    float *frequencies = model_config_allocate(config, file, (size_t)size / 2 * sizeof(float));
    if (!table || !frequencies) return NULL;
    *table = (rope_table){.count = size / 2, .frequencies = frequencies};
    snprintf(table->name, sizeof table->name,
             config->ropes.count ? "rope.frequencies.%d" : "rope.frequencies", config->ropes.count);
    if (VEC_PUSH(config->memory, &config->ropes, table)) return table;
    file->status = PLI_ERROR_MEMORY;
    return NULL;
}

/* A positive parameter, required if `fallback` is 0. */
static double parameter(const rope_settings *rope, const char *key, double fallback) {
    return settings_real(rope->file, rope->parameters, key, fallback, FLT_MIN);
}

/* The context that the model was first trained on. For this key, the top level of the file wins
 * over the RoPE parameters. */
static double original_positions(const rope_settings *rope) {
    const char *key = "original_max_position_embeddings";
    return settings_real(rope->file, rope->top_level, key,
                         parameter(rope, key, rope->config->positions), 1);
}

/* Divides a share of the frequency, clamped to [0, 1], by `factor`. */
static void slow_down(float *frequency, double share, double factor) {
    share = fmin(fmax(share, 0), 1);
    *frequency = (float)(*frequency * (1 - share + share / factor));
}

static double scale_nothing(const rope_settings *rope) {
    (void)rope;
    return 1;
}

static double scale_linear(const rope_settings *rope) {
    double factor = parameter(rope, "factor", 0);
    for (int i = 0; i < rope->table->count; i++) slow_down(&rope->table->frequencies[i], 1, factor);
    return 1;
}

static double scale_llama3(const rope_settings *rope) {
    double factor = parameter(rope, "factor", 0), positions = original_positions(rope);
    double low = parameter(rope, "low_freq_factor", 0);
    double high = parameter(rope, "high_freq_factor", 0);
    for (int i = 0; i < rope->table->count; i++) {
        float *frequency = &rope->table->frequencies[i];
        double turns = positions * *frequency / (2 * M_PI);
        slow_down(frequency,
                  turns < low     ? 1
                  : turns >= high ? 0
                                  : (high - turns) / (high - low),
                  factor);
    }
    return 1;
}

/* The index of the frequency that makes this many turns over the original context. */
static double index_of_turns(const rope_settings *rope, double turns) {
    return 2 * rope->table->count * log(original_positions(rope) / (2 * M_PI * turns)) /
           (2 * log(rope->theta));
}

static double yarn_gain(const rope_settings *rope, double factor) {
    double growth = factor > 1 ? 0.1 * log(factor) : 0;
    double mscale = settings_real(rope->file, rope->parameters, "mscale", 0, 0);
    double all = settings_real(rope->file, rope->parameters, "mscale_all_dim", 0, 0);
    double usual = mscale > 0 && all > 0 ? (1 + growth * mscale) / (1 + growth * all) : 1 + growth;
    return parameter(rope, "attention_factor", usual);
}

static double scale_yarn(const rope_settings *rope) {
    const model_config *config = rope->config;
    double factor = parameter(rope, "factor", config->positions / original_positions(rope));
    double low = index_of_turns(rope, parameter(rope, "beta_fast", 32));
    double high = index_of_turns(rope, parameter(rope, "beta_slow", 1));
    bool truncate = settings_flag(rope->file, rope->parameters, "truncate", true);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, 2 * rope->table->count - 1);
    double span = high == low ? 0.001 : high - low;
    for (int i = 0; i < rope->table->count; i++)
        slow_down(&rope->table->frequencies[i], (i - low) / span, factor);
    return yarn_gain(rope, factor);
}

static void divide_each(const rope_settings *rope, const char *key, rope_table *table) {
    const json_t *factors = settings_value(rope->parameters, key);
    bool valid = json_array_size(factors) == (size_t)table->count;
    for (int i = 0; valid && i < table->count; i++) {
        double factor = json_number_value(json_array_get(factors, (size_t)i));
        valid = factor >= FLT_MIN;
        if (valid) slow_down(&table->frequencies[i], 1, factor);
    }
    if (!valid)
        settings_fail(rope->file, PLI_ERROR_FORMAT, "%s must list %d positive numbers", key,
                      table->count);
}

static void add_long_table(const rope_settings *rope, double original) {
    int after = (int)fmin(original, INT32_MAX), count = rope->table->count;
    if (rope->config->long_after && rope->config->long_after != after)
        settings_fail(rope->file, PLI_ERROR_UNSUPPORTED,
                      "longrope with two values of original_max_position_embeddings is not "
                      "implemented");
    rope_table *table = add_table(rope->config, rope->file, 2 * count);
    if (!table) return;
    memcpy(table->frequencies, rope->table->frequencies, (size_t)count * sizeof(float));
    divide_each(rope, "long_factor", table);
    rope->table->for_long_records = table;
    rope->config->long_after = after;
}

/* A divisor for each frequency, from one list for short records and another for long ones. */
static double scale_each(const rope_settings *rope) {
    double original = original_positions(rope);
    if (!json_equal(settings_value(rope->parameters, "short_factor"),
                    settings_value(rope->parameters, "long_factor")))
        add_long_table(rope, original);
    divide_each(rope, "short_factor", rope->table);
    double stretch = parameter(rope, "factor", rope->config->positions / original);
    return parameter(rope, "attention_factor",
                     stretch > 1 && original > 1 ? sqrt(1 + log(stretch) / log(original)) : 1);
}

static const struct {
    const char *type;
    double (*apply)(const rope_settings *rope);
} scalings[] = {
    {"default", scale_nothing}, {"linear", scale_linear}, {"llama3", scale_llama3},
    {"longrope", scale_each},   {"yarn", scale_yarn},
};

static json_t *read_object(settings_file *file, const json_t *outer, const char *key) {
    json_t *value = settings_value(outer, key);
    if (value && !json_is_object(value))
        settings_fail(file, PLI_ERROR_FORMAT, "%s must be an object", key);
    return json_object_size(value) > 0 ? value : NULL;
}

const json_t *rope_parameters(settings_file *file) {
    const json_t *older = read_object(file, file->root, "rope_scaling");
    return older ? older : read_object(file, file->root, "rope_parameters");
}

const char *rope_type(settings_file *file, const json_t *parameters) {
    const char *older = settings_string(file, parameters, "type", "default");
    return settings_string(file, parameters, "rope_type", older);
}

static int read_rotated_size(const rope_settings *rope, double usual) {
    static const char key[] = "partial_rotary_factor";
    double share = settings_real(rope->file, rope->file->root, key, usual ? usual : 1, 0);
    share = settings_real(rope->file, rope->parameters, key, share, 0);
    if (!usual && share != 1)
        settings_fail(rope->file, PLI_ERROR_UNSUPPORTED,
                      "%s is %g, which is not implemented (this family rotates whole heads)", key,
                      share);
    if (share > 1) settings_fail(rope->file, PLI_ERROR_FORMAT, "%s is %g, above 1", key, share);
    int size = (int)(rope->config->head_size * fmin(share, 1));
    if (size % 2 != 0 || size == 0)
        settings_fail(rope->file, PLI_ERROR_FORMAT, "RoPE needs an even %s, not %d",
                      share == 1 ? "head size" : "part of a head", size);
    return size;
}

static double apply_scaling(const rope_settings *rope) {
    const char *type = rope_type(rope->file, rope->parameters);
    for (int i = 0; i < COUNT_OF(scalings); i++)
        if (strcmp(scalings[i].type, type) == 0) return scalings[i].apply(rope);
    settings_fail(
        rope->file, PLI_ERROR_UNSUPPORTED,
        "the rope_type \"%s\" is not implemented; Pliant has linear, llama3, longrope and yarn",
        type);
    return 1;
}

static const rope_table *read_table(rope_settings rope, double theta, double share) {
    settings_file *file = rope.file;
    rope.theta = parameter(&rope, "rope_theta", theta);
    model_config_check_fields(file, "rope", rope.parameters);
    int size = read_rotated_size(&rope, share);
    rope.table = file->status == PLI_OK ? add_table(rope.config, file, size) : NULL;
    if (!rope.table) return NULL;
    /* In f32, as the models were trained: far positions magnify any other rounding. */
    for (int i = 0; i < rope.table->count; i++)
        rope.table->frequencies[i] = 1 / powf((float)rope.theta, (float)(2 * i) / (float)size);
    rope.table->gain = apply_scaling(&rope);
    return rope.table;
}

const rope_table *rope_read(model_config *config, settings_file *file, const json_t *parameters,
                            double theta, double share) {
    return read_table((rope_settings){file, parameters, file->root, .config = config}, theta,
                      share);
}

/* transformers 5 would ignore a scaling in either of these forms, which transformers 4 applies or
 * which other families have. */
static void refuse_ignored_scaling(settings_file *file, const json_t *by_type,
                                   const json_t *scaling) {
    if (by_type && !json_object_get(by_type, "full_attention") &&
        !json_object_get(by_type, "sliding_attention"))
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "rope_parameters must have an object for each type of layer in this family");
    if (!settings_value(scaling, "rope_type") && strcmp(rope_type(file, scaling), "default") != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "rope_scaling must have rope_type, and not only type, in this family");
}

const rope_table *rope_read_for_type(model_config *config, settings_file *file,
                                     const char *layer_type, bool is_scaled, double theta) {
    const json_t *by_type = read_object(file, file->root, "rope_parameters");
    json_t *own = read_object(file, by_type, layer_type), *merged = json_object();
    json_t *scaling = is_scaled ? read_object(file, file->root, "rope_scaling") : NULL;
    refuse_ignored_scaling(file, by_type, scaling);
    bool had_memory = merged && (!own || json_object_update(merged, own) == 0) &&
                      (!scaling || json_object_update(merged, scaling) == 0);
    if (!had_memory && file->status == PLI_OK) file->status = mem_fail(sizeof(json_t));
    const rope_table *table = read_table((rope_settings){file, merged, .config = config}, theta, 0);
    json_decref(merged);
    return table;
}

void rope_read_for_all(model_config *config, settings_file *file, double share) {
    double usual = config->family->absent.rope_theta ? config->family->absent.rope_theta : 10000;
    double theta = settings_real(file, file->root, "rope_theta", usual, FLT_MIN);
    const rope_table *table = rope_read(config, file, rope_parameters(file), theta, share);
    for (int i = 0; i < config->layer_count; i++) config->layers[i].rope = table;
}
