/* Merging generation options with a model's own settings. */
#include "lm/generate/generation_rules.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/common/json_text.h"
#include "lm/fields/fields.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/random.h>

enum {
    DEFAULT_MAX_TOKENS = 128,
    DEFAULT_TOP_K = 50,
    LENGTH_PENALTY_LIMIT = 30, /* any length to this power fits a double */
    PENALTY_LIMIT = 100,       /* which is as good as a ban */
    SEED_BITS = 48,            /* a new seed stays exact where JSON's numbers are doubles */
};

/* ---- One setting: the option if it is set, else the file's ---- */

typedef struct {
    const pli_model *model;
    const pli_request_options *options;
    settings_file file; /* its status also holds a mistake in the options */
    arena *memory;
} rule_reader;

#define REFUSE(reader, ...)                                     \
    ((void)((reader)->file.status = (reader)->file.status       \
                                        ? (reader)->file.status \
                                        : FAIL(PLI_ERROR_ARGUMENT, __VA_ARGS__)))

static void *allocate(rule_reader *reader, size_t count, size_t item_bytes) {
    void *items = reader->file.status ? NULL : arena_alloc(reader->memory, count + 1, item_bytes);
    if (!items && !reader->file.status) reader->file.status = PLI_ERROR_MEMORY;
    return items;
}

static const json_t *setting(const rule_reader *reader, const char *key) {
    return settings_value(reader->file.root, key);
}

static double read_real(rule_reader *reader, const char *key, pli_optional_real option,
                        double fallback, double min, double max) {
    double value = option.set ? option.value
                              : settings_real(&reader->file, reader->file.root, key, fallback, min);
    if (value >= min && value <= max) return value;
    if (option.set)
        REFUSE(reader, "%s must be from %g to %g, not %g", key, min, max, value);
    else
        settings_fail(&reader->file, PLI_ERROR_FORMAT, "%s must be at most %g, not %g", key, max,
                      value);
    return fallback;
}

/* Reads a share of the probability. In a file, a value above 1 keeps all, as in transformers. */
static double read_share(rule_reader *reader, const char *key, pli_optional_real option,
                         double min) {
    return read_real(reader, key, option, 1, min, option.set ? 1 : INFINITY);
}

static int64_t read_count(rule_reader *reader, const char *name, pli_optional_int option,
                          const char *key, int fallback) {
    if (!option.set) return settings_int(&reader->file, reader->file.root, key, fallback, 0);
    if (option.value < 0) REFUSE(reader, "%s must be 0 or more, not %" PRId64, name, option.value);
    return option.value;
}

static int read_width(rule_reader *reader, const char *name, int option, const char *key, int max) {
    int value = option ? option : settings_int(&reader->file, reader->file.root, key, 1, 1);
    if (value < 1 || value > max)
        REFUSE(reader, "%s must be from 1 to %d, not %d", option ? name : key, max, value);
    return value;
}

/* Several settings are one value or a list of them. */
static size_t item_count(const json_t *value) {
    return json_is_array(value) ? json_array_size(value) : value != NULL;
}

static const json_t *item(const json_t *value, size_t index) {
    return json_is_array(value) ? json_array_get(value, index) : value;
}

/* The result has room for one more id. */
static pli_tokens read_ids(rule_reader *reader, const char *key, const json_t *value) {
    pli_tokens tokens = {.ids = allocate(reader, item_count(value), sizeof(int32_t))};
    for (; tokens.ids && tokens.count < item_count(value); tokens.count++)
        if (!json_text_int32(item(value, tokens.count), &tokens.ids[tokens.count]))
            settings_fail(&reader->file, PLI_ERROR_FORMAT, "%s has %s, which is not a token id",
                          key, json_text_describe(item(value, tokens.count)).text);
    return tokens;
}

static void check_id(rule_reader *reader, const char *name, int32_t id) {
    int vocabulary = reader->model->config.vocabulary;
    if (id < 0 || id >= vocabulary)
        REFUSE(reader, "%s has the id %d, and the model's are from 0 to %d", name, id,
               vocabulary - 1);
}

static void check_ids(rule_reader *reader, const char *name, const pli_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++) check_id(reader, name, tokens->ids[i]);
}

static pli_tokens copy_ids(rule_reader *reader, const char *name, const pli_tokens *given) {
    if (given->count > 0 && !given->ids) REFUSE(reader, "%s has a count but no ids", name);
    pli_tokens tokens = {.ids = allocate(reader, given->count, sizeof(int32_t))};
    for (; tokens.ids && tokens.count < given->count; tokens.count++)
        tokens.ids[tokens.count] = given->ids[tokens.count];
    return tokens;
}

/* ---- How tokens are chosen ---- */

static float read_penalty(rule_reader *reader, const char *name, double value) {
    return (float)read_real(reader, name, (pli_optional_real)PLI_SET(value), 0, -PENALTY_LIMIT,
                            PENALTY_LIMIT);
}

static void read_biases(logit_penalties *penalties, rule_reader *reader) {
    const pli_logit_bias *given = reader->options->logit_bias;
    int count = reader->options->logit_bias_count;
    if (count < 0 || (count > 0 && !given))
        REFUSE(reader, "logit_bias does not hold logit_bias_count (%d) items", count);
    pli_logit_bias *biases = allocate(reader, (size_t)count, sizeof *biases);
    for (int i = 0; biases && i < count; i++) {
        biases[i] = given[i];
        check_id(reader, "logit_bias", given[i].id);
        if (!(given[i].bias < INFINITY))
            REFUSE(reader, "logit_bias has %g for the id %d; a bias is a number, or -infinity",
                   given[i].bias, given[i].id);
    }
    penalties->biases = biases;
    penalties->bias_count = count;
}

static void read_penalties(logit_penalties *penalties, rule_reader *reader) {
    const pli_request_options *options = reader->options;
    penalties->repetition = (float)read_real(reader, "repetition_penalty",
                                             options->repetition_penalty, 1, FLT_MIN, FLT_MAX);
    penalties->presence = read_penalty(reader, "presence_penalty", options->presence_penalty);
    penalties->frequency = read_penalty(reader, "frequency_penalty", options->frequency_penalty);
    read_biases(penalties, reader);
}

static void read_logprobs(generation_rules *rules, rule_reader *reader) {
    const pli_request_options *options = reader->options;
    int top = options->top_logprobs, vocabulary = reader->model->config.vocabulary;
    if (top < 0 || top > PLI_MAX_TOP_LOGPROBS)
        REFUSE(reader, "top_logprobs must be from 0 to %d, not %d", PLI_MAX_TOP_LOGPROBS, top);
    if (top > 0 && !options->logprobs && !options->prompt_logprobs)
        REFUSE(reader, "top_logprobs needs logprobs or prompt_logprobs");
    rules->logprobs = options->logprobs;
    rules->prompt_logprobs = options->prompt_logprobs;
    rules->top_logprobs = top < vocabulary ? top : vocabulary;
}

static pli_sampling read_sampling(rule_reader *reader) {
    const pli_request_options *options = reader->options;
    pli_sampling rules = {.size = sizeof rules};
    bool asked = options->temperature.set || options->top_k.set || options->top_p.set ||
                 options->min_p.set || options->typical_p.set;
    if (!asked && (options->beams > 1 ||
                   !settings_flag(&reader->file, reader->file.root, "do_sample", false)))
        return rules;
    rules.temperature =
        (float)read_real(reader, "temperature", options->temperature, 1, 0, FLT_MAX);
    if (asked && !options->temperature.set && rules.temperature == 0) rules.temperature = 1;

    /* Greedy decoding reads no more of the file, but a wrong option is still refused. */
    json_t *settings = reader->file.root;
    if (rules.temperature == 0) reader->file.root = NULL;
    rules.top_k = read_count(reader, "top_k", options->top_k, "top_k", DEFAULT_TOP_K);
    /* A top_p of 0 keeps one token, but the core takes 0 to mean that the filter is off. */
    rules.top_p = fmax(read_share(reader, "top_p", options->top_p, 0), FLT_MIN);
    rules.min_p = (float)read_real(reader, "min_p", options->min_p, 0, 0, 1);
    rules.typical_p = read_share(reader, "typical_p", options->typical_p, FLT_MIN);
    reader->file.root = settings;
    return rules;
}

static pli_early_stopping read_early_stopping(rule_reader *reader) {
    pli_early_stopping option = reader->options->early_stopping;
    if ((unsigned)option > PLI_EARLY_STOPPING_NEVER)
        REFUSE(reader, "early_stopping is %d, which is no pli_early_stopping", (int)option);
    if (option) return option;
    const char *word = json_string_value(setting(reader, "early_stopping"));
    if (word && strcmp(word, "never") == 0) return PLI_EARLY_STOPPING_NEVER;
    return settings_flag(&reader->file, reader->file.root, "early_stopping", false)
               ? PLI_EARLY_STOPPING_TRUE
               : PLI_EARLY_STOPPING_FALSE;
}

static void read_search(generation_rules *rules, rule_reader *reader) {
    const pli_request_options *options = reader->options;
    rules->beams = read_width(reader, "beams", options->beams, "num_beams", PLI_MAX_BEAMS);
    rules->sequences = read_width(reader, "num_return_sequences", options->num_return_sequences,
                                  "num_return_sequences", PLI_MAX_SEQUENCES);
    if (rules->sampling.temperature == 0 && rules->sequences > rules->beams)
        REFUSE(reader,
               "num_return_sequences is %d, which needs sampling, or at least as many beams (not "
               "%d); set it to 1 for one result",
               rules->sequences, rules->beams);
    if (rules->beams > 1) {
        rules->length_penalty = read_real(reader, "length_penalty", options->length_penalty, 1,
                                          -LENGTH_PENALTY_LIMIT, LENGTH_PENALTY_LIMIT);
        rules->early_stopping = read_early_stopping(reader);
    } else if ((options->length_penalty.set && options->length_penalty.value != 1) ||
               options->early_stopping > PLI_EARLY_STOPPING_FALSE) {
        REFUSE(reader, "length_penalty and early_stopping are for a search: set beams above 1");
    }
}

/* The name of a rule that is for one sequence alone, or NULL. */
static const char *rule_that_beams_lack(const generation_rules *rules) {
    return rules->penalties.presence     ? "presence_penalty"
           : rules->penalties.frequency  ? "frequency_penalty"
           : rules->penalties.bias_count ? "logit_bias"
           : rules->logprobs             ? "logprobs"
           : rules->prompt_logprobs      ? "prompt_logprobs"
           : rules->token_mask           ? "token_mask"
                                         : NULL;
}

static pli_status refuse_unimplemented(const generation_rules *rules, const settings_file *file) {
    bool sampling = rules->sampling.temperature > 0;
    if (sampling && rules->beams > 1)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "sampling (at temperature %g) in a search of %d beams is not implemented; set "
                    "the temperature to 0, or beams to 1",
                    rules->sampling.temperature, rules->beams);
    if (rules->beams > 1 && rule_that_beams_lack(rules))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s in a search of %d beams is not implemented; set beams to 1",
                    rule_that_beams_lack(rules), rules->beams);
    const char *way = rules->beams > 1 ? "beams" : sampling ? "sampling" : "greedy";
    held_error refusal;
    held_error_keep(&refusal, fields_check(&generation_fields, way, file->root));
    if (refusal.status == PLI_OK) return PLI_OK;
    return FAIL(refusal.status, "%s: %s; remove it to generate without it", file->path,
                refusal.message);
}

static pli_status choose_seed(generation_rules *rules, const pli_request_options *options) {
    rules->seed = options->seed;
    if (options->seed || options->has_seed || rules->sampling.temperature == 0) return PLI_OK;
    if (getentropy(&rules->seed, sizeof rules->seed) != 0)
        return FAIL(PLI_ERROR_IO, "cannot get a random seed (%s); set one", strerror(errno));
    rules->seed >>= 64 - SEED_BITS;
    return PLI_OK;
}

/* ---- Where to stop ---- */

static pli_tokens read_eos(rule_reader *reader) {
    const char *key = "eos_token_id";
    const pli_model *model = reader->model;
    rule_reader source = *reader;
    if (!json_object_get(source.file.root, key)) {
        source.file.root = model->config_file.root;
        source.file.path = model->config_file.path;
    }
    pli_tokens eos = read_ids(&source, key, setting(&source, key));
    int usual = model->config.family->absent.eos;
    if (eos.ids && usual && !json_object_get(source.file.root, key)) eos.ids[eos.count++] = usual;
    reader->file.status = source.file.status;
    return eos;
}

static stop_strings read_stops(rule_reader *reader) {
    const char *const *given = reader->options->stops;
    const json_t *value = setting(reader, "stop_strings");
    size_t count = given ? (size_t)reader->options->stop_count : item_count(value);
    const char **strings = allocate(reader, count, sizeof *strings);
    for (size_t i = 0; strings && i < count && reader->file.status == PLI_OK; i++) {
        strings[i] =
            given ? arena_string(reader->memory, given[i]) : json_string_value(item(value, i));
        if (given && !strings[i]) reader->file.status = PLI_ERROR_MEMORY;
        if (!strings[i] || !*strings[i])
            settings_fail(&reader->file, PLI_ERROR_FORMAT,
                          "stop_strings has %s, which is not a stop string",
                          json_text_describe(item(value, i)).text);
    }
    if (count > 0 && !reader->model->tokenizer)
        REFUSE(reader, "stop strings need a tokenizer, but %s",
               reader->model->no_tokenizer.message);
    return (stop_strings){strings, (int)count};
}

static void read_ending(generation_rules *rules, rule_reader *reader) {
    pli_optional_int most = reader->options->max_tokens;
    rules->max_includes_prompt =
        !most.set && !setting(reader, "max_new_tokens") && setting(reader, "max_length");
    const char *key = rules->max_includes_prompt ? "max_length" : "max_new_tokens";
    rules->max_tokens = read_count(reader, "max_tokens", most, key, DEFAULT_MAX_TOKENS);
    rules->stops = read_stops(reader);
    if (reader->options->shown_tokens)
        rules->shown_tokens = copy_ids(reader, "shown_tokens", reader->options->shown_tokens);
    if (reader->options->ignore_eos) return;
    const pli_tokens *given = reader->options->end_tokens;
    rules->eos = given ? copy_ids(reader, "end_tokens", given) : read_eos(reader);
}

/* ---- What is banned ---- */

static bool is_lone_eos(const pli_tokens *word, const pli_tokens *eos) {
    for (size_t i = 0; word->count == 1 && i < eos->count; i++)
        if (eos->ids[i] == *word->ids) return true;
    return false;
}

static void read_bad_words(generation_rules *rules, rule_reader *reader) {
    const char *key = "bad_words_ids";
    const pli_tokens *given = reader->options->bad_words_ids;
    int given_count = reader->options->bad_word_count;
    if (given_count < 0 || (given_count > 0 && !given))
        REFUSE(reader, "%s does not hold bad_word_count (%d) words", key, given_count);
    const json_t *value = setting(reader, key);
    size_t count = given ? (size_t)given_count : item_count(value);
    pli_tokens *words = allocate(reader, count, sizeof *words);
    rules->bans.bad_words = words;
    for (size_t i = 0; words && i < count && reader->file.status == PLI_OK; i++) {
        if (!given && !json_is_array(item(value, i)))
            settings_fail(&reader->file, PLI_ERROR_FORMAT, "%s has %s, which is not a list of ids",
                          key, json_text_describe(item(value, i)).text);
        pli_tokens word =
            given ? copy_ids(reader, key, &given[i]) : read_ids(reader, key, item(value, i));
        check_ids(reader, key, &word);
        /* As in transformers, a list of bad words cannot keep a text from ending. */
        if (word.count > 0 && !is_lone_eos(&word, &rules->eos))
            words[rules->bans.bad_word_count++] = word;
    }
}

static void read_bans(generation_rules *rules, rule_reader *reader) {
    const pli_request_options *options = reader->options;
    token_bans *bans = &rules->bans;
    const char *key = "suppress_tokens";
    bans->always = options->suppress_tokens ? copy_ids(reader, key, options->suppress_tokens)
                                            : read_ids(reader, key, setting(reader, key));
    if (options->suppress_tokens) check_ids(reader, key, &bans->always);
    key = "begin_suppress_tokens";
    bans->at_first = read_ids(reader, key, setting(reader, key));
    key = "no_repeat_ngram_size";
    bans->ngram = (size_t)read_count(reader, key, options->no_repeat_ngram_size, key, 0);
    bans->too_early = rules->eos;
    bans->min_includes_prompt = !options->min_tokens.set && !setting(reader, "min_new_tokens");
    key = bans->min_includes_prompt ? "min_length" : "min_new_tokens";
    bans->min_tokens = (size_t)read_count(reader, "min_tokens", options->min_tokens, key, 0);
    read_bad_words(rules, reader);
}

pli_status generation_rules_read(generation_rules *rules, const pli_model *model,
                                 const pli_request_options *options, int64_t context,
                                 arena *memory) {
    TRY(stop_strings_check(&(stop_strings){options->stops, options->stop_count}));
    /* Before there was a generation_config.json, its settings were in config.json. */
    settings_file file = model->generation_file.root ? model->generation_file : model->config_file;
    rule_reader reader = {model, options, file, memory};
    *rules = (generation_rules){.adapter = options->adapter,
                                .salt = salt_digest_of(options->cache_salt),
                                .context = context,
                                .token_mask = options->token_mask,
                                .token_mask_context = options->token_mask_context};
    read_penalties(&rules->penalties, &reader);
    read_logprobs(rules, &reader);
    rules->sampling = read_sampling(&reader);
    read_search(rules, &reader);
    read_ending(rules, &reader);
    read_bans(rules, &reader);
    TRY(reader.file.status);
    TRY(refuse_unimplemented(rules, &file));
    return choose_seed(rules, options);
}

int64_t generation_rules_longest(const generation_rules *rules, size_t given) {
    int64_t most = int_min(rules->max_tokens, rules->context);
    return int_min(most + (rules->max_includes_prompt ? 0 : (int64_t)given), rules->context);
}
