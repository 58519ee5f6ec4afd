/* The RoPE settings of config.json, in the layouts of transformers 4 and 5. */
#include "lm/models/rope.h"

#include "base/memory.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef struct {
    settings_file *file;
    const json_t *parameters; /* may be NULL */
    const model_config *config;
    double theta;
} rope_settings;

/* A positive parameter, required if `fallback` is 0. */
static double parameter(const rope_settings *rope, const char *key, double fallback) {
    return settings_real(rope->file, rope->parameters, key, fallback, FLT_MIN);
}

/* The context that the model was first trained on. For this key, the top level of the file wins
 * over the RoPE parameters. */
static double original_positions(const rope_settings *rope) {
    const char *key = "original_max_position_embeddings";
    return settings_real(rope->file, rope->file->root, key,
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
    for (int i = 0; i < rope->config->head_size / 2; i++)
        slow_down(&rope->config->frequencies[i], 1, factor);
    return 1;
}

static double scale_llama3(const rope_settings *rope) {
    double factor = parameter(rope, "factor", 0), positions = original_positions(rope);
    double low = parameter(rope, "low_freq_factor", 0);
    double high = parameter(rope, "high_freq_factor", 0);
    for (int i = 0; i < rope->config->head_size / 2; i++) {
        float *frequency = &rope->config->frequencies[i];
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
    return rope->config->head_size * log(original_positions(rope) / (2 * M_PI * turns)) /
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
    high = fmin(truncate ? ceil(high) : high, config->head_size - 1);
    double span = high == low ? 0.001 : high - low;
    for (int i = 0; i < config->head_size / 2; i++)
        slow_down(&config->frequencies[i], (i - low) / span, factor);
    return yarn_gain(rope, factor);
}

/* A divisor for each frequency. Where the two lists differ, transformers picks one by the length of
 * the input, so that a token's logits would depend on the tokens after it. */
static double scale_each(const rope_settings *rope) {
    const json_t *factors = settings_value(rope->parameters, "short_factor");
    int count = rope->config->head_size / 2;
    if (!json_equal(factors, settings_value(rope->parameters, "long_factor")))
        settings_fail(rope->file, PLI_ERROR_UNSUPPORTED,
                      "the rope_type \"longrope\" is implemented only with a long_factor that "
                      "equals short_factor");
    bool valid = json_array_size(factors) == (size_t)count;
    for (int i = 0; valid && i < count; i++) {
        double factor = json_number_value(json_array_get(factors, (size_t)i));
        valid = factor >= FLT_MIN;
        if (valid) slow_down(&rope->config->frequencies[i], 1, factor);
    }
    if (!valid)
        settings_fail(rope->file, PLI_ERROR_FORMAT, "short_factor must list %d positive numbers",
                      count);
    double original = original_positions(rope);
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

static const json_t *find_parameters(settings_file *file) {
    static const char *const keys[] = {"rope_scaling", "rope_parameters"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = settings_value(file->root, keys[i]);
        if (value && !json_is_object(value))
            settings_fail(file, PLI_ERROR_FORMAT, "%s must be an object", keys[i]);
        if (json_object_size(value) > 0) return value;
    }
    return NULL;
}

double rope_settings_read(settings_file *file, model_config *config) {
    rope_settings rope = {.file = file, .parameters = find_parameters(file), .config = config};
    /* rope_theta may also be at the top level of the file, but the RoPE parameters win. */
    rope.theta = parameter(&rope, "rope_theta",
                           settings_real(file, file->root, "rope_theta", 10000, FLT_MIN));
    model_config_check_fields(file, "rope", rope.parameters);
    if (config->head_size % 2 != 0)
        settings_fail(file, PLI_ERROR_FORMAT, "RoPE needs an even head size, not %d",
                      config->head_size);

    /* In f32, as the models were trained: far positions magnify any other rounding. */
    for (int i = 0; i < config->head_size / 2; i++)
        config->frequencies[i] =
            1 / powf((float)rope.theta, (float)(2 * i) / (float)config->head_size);

    const char *type = settings_string(file, rope.parameters, "type", "default");
    type = settings_string(file, rope.parameters, "rope_type", type);
    for (int i = 0; i < COUNT_OF(scalings); i++)
        if (strcmp(scalings[i].type, type) == 0) return scalings[i].apply(&rope);
    settings_fail(
        file, PLI_ERROR_UNSUPPORTED,
        "the rope_type \"%s\" is not implemented; Pliant has linear, llama3, longrope and yarn",
        type);
    return 1;
}
