/* Merging generation options with a model's own, and refusing those that Pliant lacks. */
#include "lm/generation_rules.h"

#include "base/memory.h"
#include "lm/json_text.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

enum { DEFAULT_MAX_TOKENS = 128, DEFAULT_TOP_K = 50 };

typedef enum { ALWAYS, IF_SAMPLING, IF_SEARCHING } relevance;

/* Settings of transformers that change the tokens, and the number that turns each off. */
static const struct {
    const char *key;
    double off;
    relevance when;
} unimplemented[] = {
    {"min_length", 0, ALWAYS},
    {"min_new_tokens", 0, ALWAYS},
    {"no_repeat_ngram_size", 0, ALWAYS},
    {"encoder_no_repeat_ngram_size", 0, ALWAYS},
    {"encoder_repetition_penalty", 1, ALWAYS},
    {"max_time", NAN, ALWAYS},
    {"token_healing", 0, ALWAYS},
    {"watermarking_config", NAN, ALWAYS},
    {"dola_layers", NAN, ALWAYS},
    {"force_words_ids", NAN, ALWAYS},
    {"constraints", NAN, ALWAYS},
    {"penalty_alpha", 0, ALWAYS},
    {"guidance_scale", 1, ALWAYS},
    {"bad_words_ids", NAN, ALWAYS},
    {"suppress_tokens", NAN, ALWAYS},
    {"begin_suppress_tokens", NAN, ALWAYS},
    {"sequence_bias", NAN, ALWAYS},
    {"forced_bos_token_id", NAN, ALWAYS},
    {"forced_eos_token_id", NAN, ALWAYS},
    {"exponential_decay_length_penalty", NAN, ALWAYS},
    {"min_p", 0, IF_SAMPLING},
    {"top_h", NAN, IF_SAMPLING},
    {"typical_p", 1, IF_SAMPLING},
    {"xtc_probability", 0, IF_SAMPLING}, /* this and the next come from GGUF files */
    {"mirostat", 0, IF_SAMPLING},
    {"epsilon_cutoff", 0, IF_SAMPLING},
    {"eta_cutoff", 0, IF_SAMPLING},
    {"length_penalty", 1, IF_SEARCHING},
    {"early_stopping", 0, IF_SEARCHING},
    {"num_beam_groups", 1, IF_SEARCHING},
    {"renormalize_logits", 0, IF_SEARCHING},
};

static void refuse_unimplemented(settings_file *file, const generation_rules *rules) {
    relevance mode = rules->beams > 1                  ? IF_SEARCHING
                     : rules->sampling.temperature > 0 ? IF_SAMPLING
                                                       : ALWAYS;
    for (int i = 0; i < COUNT_OF(unimplemented); i++) {
        const json_t *value = settings_value(file->root, unimplemented[i].key);
        bool off = !value || json_is_false(value) ||
                   (json_is_array(value) && json_array_size(value) == 0) ||
                   (json_is_number(value) && json_number_value(value) == unimplemented[i].off);
        if (!off && (unimplemented[i].when == ALWAYS || unimplemented[i].when == mode))
            settings_fail(file, PLI_ERROR_UNSUPPORTED,
                          "%s is not implemented; remove it to generate without it",
                          unimplemented[i].key);
    }
}

static pli_status check_real(const char *name, pli_optional_real option, double min, double max) {
    if (!option.set || (option.value >= min && option.value <= max)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s must be from %g to %g, not %g", name, min, max,
                option.value);
}

static pli_status check_count(const char *name, pli_optional_int option) {
    if (!option.set || option.value >= 0) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s must be 0 or more, not %" PRId64, name, option.value);
}

static pli_status check_options(const pli_request_options *options) {
    TRY(check_count("max_tokens", options->max_tokens));
    TRY(check_count("top_k", options->top_k));
    TRY(check_real("temperature", options->temperature, 0, FLT_MAX));
    TRY(check_real("top_p", options->top_p, 0, 1));
    return check_real("repetition_penalty", options->repetition_penalty, FLT_MIN, FLT_MAX);
}

static double real_setting(settings_file *file, const char *key, pli_optional_real option,
                           double min) {
    return option.set ? option.value : fmin(settings_real(file, file->root, key, 1, min), FLT_MAX);
}

static sampling_rules read_sampling(settings_file *file, const pli_request_options *options) {
    sampling_rules rules = {.top_p = 1};
    rules.penalty =
        (float)real_setting(file, "repetition_penalty", options->repetition_penalty, FLT_MIN);
    if (options->temperature.set ||
        (options->beams <= 1 && settings_flag(file, file->root, "do_sample", false)))
        rules.temperature = (float)real_setting(file, "temperature", options->temperature, 0);
    if (rules.temperature == 0) {
        if (!options->temperature.set && (options->top_k.set || options->top_p.set))
            pli_report(PLI_LOG_WARNING, "this model is greedy unless a temperature is set, so "
                                        "top-k and top-p have no effect");
        return rules;
    }
    rules.top_k = options->top_k.set ? options->top_k.value
                                     : settings_int(file, file->root, "top_k", DEFAULT_TOP_K, 0);
    rules.top_p = real_setting(file, "top_p", options->top_p, 0);
    return rules;
}

static pli_status check_beams(const generation_rules *rules) {
    if (rules->beams < 1 || rules->beams > PLI_MAX_BEAMS)
        return FAIL(PLI_ERROR_ARGUMENT, "beams must be from 1 to %d, not %d", PLI_MAX_BEAMS,
                    rules->beams);
    if (rules->beams == 1 || rules->sampling.temperature == 0) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "sampling (at temperature %g) in a search of %d beams is not implemented; set the "
                "temperature to 0, or beams to 1",
                rules->sampling.temperature, rules->beams);
}

static void read_length(generation_rules *rules, settings_file *file, pli_optional_int option) {
    const json_t *root = file->root;
    rules->max_includes_prompt = !option.set && !settings_value(root, "max_new_tokens") &&
                                 settings_value(root, "max_length");
    const char *key = rules->max_includes_prompt ? "max_length" : "max_new_tokens";
    rules->max_tokens =
        option.set ? option.value : settings_int(file, root, key, DEFAULT_MAX_TOKENS, 0);
}

/* Several settings are one value or a list of them. */
static size_t item_count(const json_t *value) {
    return json_is_array(value) ? json_array_size(value) : value != NULL;
}

static const json_t *item(const json_t *value, size_t index) {
    return json_is_array(value) ? json_array_get(value, index) : value;
}

static pli_status read_eos(generation_rules *rules, const pli_model *model, arena *memory) {
    const char *key = "eos_token_id";
    settings_file file = json_object_get(model->generation_file.root, key) ? model->generation_file
                                                                           : model->config_file;
    const json_t *value = settings_value(file.root, key);
    rules->eos_count = item_count(value);
    rules->eos = ARENA_NEW(memory, int32_t, rules->eos_count + 1);
    if (!rules->eos) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < rules->eos_count; i++)
        if (!json_text_int32(item(value, i), &rules->eos[i]))
            settings_fail(&file, PLI_ERROR_FORMAT, "%s has %s, which is not a token id", key,
                          json_text_describe(item(value, i)).text);
    int usual = model->config.family->absent.eos;
    if (usual && !json_object_get(file.root, key)) rules->eos[rules->eos_count++] = usual;
    return file.status;
}

static pli_status read_stops(stop_strings *stops, settings_file *file, arena *memory) {
    const json_t *value = settings_value(file->root, "stop_strings");
    size_t count = item_count(value);
    const char **strings = ARENA_NEW(memory, const char *, count + 1);
    if (!strings) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) {
        strings[i] = json_string_value(item(value, i));
        if (!strings[i] || !*strings[i])
            settings_fail(file, PLI_ERROR_FORMAT, "stop_strings has %s, which is not a stop string",
                          json_text_describe(item(value, i)).text);
    }
    *stops = (stop_strings){strings, (int)count};
    return file->status;
}

static pli_status copy_stops(stop_strings *stops, arena *memory) {
    const char **strings = ARENA_NEW(memory, const char *, (size_t)stops->count + 1);
    for (int i = 0; strings && i < stops->count; i++) {
        strings[i] = arena_string(memory, stops->strings[i]);
        if (!strings[i]) return PLI_ERROR_MEMORY;
    }
    stops->strings = strings;
    return strings ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status generation_rules_read(generation_rules *rules, const pli_model *model,
                                 const pli_request_options *options, int64_t context,
                                 arena *memory) {
    TRY(check_options(options));
    *rules = (generation_rules){.context = context, .stops = {options->stops, options->stop_count}};
    TRY(stop_strings_check(&rules->stops));

    /* Before there was a generation_config.json, its settings were in config.json. */
    settings_file file = model->generation_file.root ? model->generation_file : model->config_file;
    rules->sampling = read_sampling(&file, options);
    read_length(rules, &file, options->max_tokens);
    rules->beams =
        options->beams ? options->beams : settings_int(&file, file.root, "num_beams", 1, 1);
    refuse_unimplemented(&file, rules);
    TRY(file.status);
    TRY(check_beams(rules));
    TRY(options->stops ? copy_stops(&rules->stops, memory)
                       : read_stops(&rules->stops, &file, memory));
    if (rules->stops.count > 0 && !model->tokenizer)
        return FAIL(PLI_ERROR_ARGUMENT, "stop strings need a tokenizer, but %s",
                    model->no_tokenizer.message);
    return options->ignore_eos ? PLI_OK : read_eos(rules, model, memory);
}
