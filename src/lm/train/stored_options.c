/* One table drives writing an option, reading it back and restoring it. Its names and words are
 * stored in checkpoints, so they never change. */
#include "lm/train/stored_options.h"

#include "base/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define UNSET "unset"

const char *const note_section_names[NOTE_SECTIONS] = {"weights", "fixed", "free", "other"};

typedef enum {
    FLAG,
    CHOICE,
    INT,
    INT64,
    UINT64,
    REAL,
    TEXT,
    OPTIONAL_INT,
    OPTIONAL_REAL
} option_kind;

typedef struct {
    const char *name;
    note_section section;
    option_kind kind;
    size_t offset, size;
    unsigned given;       /* the bit that tells its zero from its absence */
    const char *words[4]; /* for the values of a flag or a choice */
} stored_option;

#define AT(field) offsetof(pli_train_options, field), sizeof(((pli_train_options *)0)->field)

/* clang-format off */
static const stored_option stored_options[] = {
    {"the task",           NOTE_FIXED,  CHOICE,        AT(task), 0,
     {"unknown", "a language model", "a classifier", "an embedder"}},
    {"the problem type",   NOTE_FIXED,  CHOICE,        AT(problem_type), 0,
     {"none", "single-label", "multi-label", "regression"}},
    {"the query prompt",   NOTE_FIXED,  TEXT,          AT(query_prompt), 0, {0}},
    {"the document prompt", NOTE_FIXED, TEXT,          AT(document_prompt), 0, {0}},
    {"the scale",          NOTE_FREE,   REAL,          AT(scale), 0, {0}},
    {"the batch size",     NOTE_FIXED,  INT,           AT(batch_size), 0, {0}},
    {"accumulation",       NOTE_FIXED,  INT,           AT(accumulate), 0, {0}},
    {"shuffling",          NOTE_FIXED,  FLAG,          AT(keep_order), PLI_GIVEN_KEEP_ORDER,
     {"on", "off"}},
    {"the seed",           NOTE_FIXED,  UINT64,        AT(seed), PLI_GIVEN_SEED, {0}},
    {"the optimizer",      NOTE_FIXED,  CHOICE,        AT(optimizer), PLI_GIVEN_OPTIMIZER,
     {"AdamW", "SGD", "SGD with momentum"}},
    {"merging",            NOTE_FIXED,  FLAG,          AT(merge), PLI_GIVEN_MERGE, {"off", "on"}},
    {"the learning rate",  NOTE_FREE,   OPTIONAL_REAL, AT(learning_rate), 0, {0}},
    {"the schedule",       NOTE_FREE,   CHOICE,        AT(schedule), PLI_GIVEN_SCHEDULE,
     {"constant", "linear", "cosine"}},
    {"the warm-up",        NOTE_FREE,   INT64,         AT(warmup), PLI_GIVEN_WARMUP, {0}},
    {"weight decay",       NOTE_FREE,   REAL,          AT(weight_decay), PLI_GIVEN_WEIGHT_DECAY, {0}},
    {"clipping",           NOTE_FREE,   OPTIONAL_REAL, AT(clip_norm), 0, {0}},
    {"momentum",           NOTE_FREE,   OPTIONAL_REAL, AT(momentum), 0, {0}},
    {"dropout",            NOTE_FREE,   OPTIONAL_REAL, AT(dropout), 0, {0}},
    {"the last step",      NOTE_OTHER, OPTIONAL_INT,  AT(steps), 0, {0}},
    {"the last epoch",     NOTE_OTHER, INT,           AT(epochs), 0, {0}},
    {"the maximum length", NOTE_OTHER, INT64,         AT(max_length), 0, {0}},
    {"truncating",         NOTE_OTHER, FLAG,          AT(truncate), PLI_GIVEN_TRUNCATE,
     {"off", "on"}},
    {"batching",           NOTE_OTHER, CHOICE,        AT(batching), PLI_GIVEN_BATCHING,
     {"ragged", "in buckets"}},
    {"recomputing",        NOTE_OTHER, FLAG,          AT(recompute), PLI_GIVEN_RECOMPUTE,
     {"off", "on"}},
    {"the save interval",  NOTE_OTHER, INT64,         AT(save_every), 0, {0}},
    {"sharding",           NOTE_OTHER, FLAG,          AT(shard_optimizer), PLI_GIVEN_SHARD_OPTIMIZER,
     {"off", "on"}},
};
/* clang-format on */

/* Any option's value. Enumerations have the size of an int. */
typedef union {
    bool flag;
    int number;
    int64_t integer;
    uint64_t natural;
    double real;
    const char *text; /* read from a note, it lasts as long as that */
    pli_optional_int optional_int;
    pli_optional_real optional_real;
} option_value;

static option_value value_of(const stored_option *option, const pli_train_options *options) {
    option_value value = {.optional_int = {0}};
    memcpy(&value, (const char *)options + option->offset, option->size);
    return value;
}

static void assign(const stored_option *option, pli_train_options *options, option_value value) {
    memcpy((char *)options + option->offset, &value, option->size);
}

/* ---- Writing ---- */

bool note_put(json_t *note, note_section section, const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    json_t *text = json_vsprintf(format, values);
    va_end(values);
    return json_object_set_new(note_entries(note, section), name, text) == 0;
}

bool note_put_real(json_t *note, note_section section, const char *name, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.9g", value);
    if (strtod(text, NULL) != value) snprintf(text, sizeof text, "%.17g", value);
    return note_put(note, section, name, "%s", text);
}

static bool write_option(json_t *note, const stored_option *option, option_value value) {
    const char *name = option->name;
    note_section section = option->section;
    switch (option->kind) {
    case FLAG: return note_put(note, section, name, "%s", option->words[value.flag]);
    case CHOICE: return note_put(note, section, name, "%s", option->words[value.number]);
    case INT: return note_put(note, section, name, "%d", value.number);
    case INT64: return note_put(note, section, name, "%" PRId64, value.integer);
    case UINT64: return note_put(note, section, name, "%" PRIu64, value.natural);
    case REAL: return note_put_real(note, section, name, value.real);
    case TEXT: return !value.text || note_put(note, section, name, "%s", value.text);
    case OPTIONAL_INT:
        if (!value.optional_int.set) break;
        return note_put(note, section, name, "%" PRId64, value.optional_int.value);
    case OPTIONAL_REAL:
        if (!value.optional_real.set) break;
        return note_put_real(note, section, name, value.optional_real.value);
    }
    return note_put(note, section, name, UNSET);
}

bool stored_options_write(json_t *note, const pli_train_options *options) {
    for (int i = 0; i < COUNT_OF(stored_options); i++)
        if (!write_option(note, &stored_options[i], value_of(&stored_options[i], options)))
            return false;
    return true;
}

/* ---- Reading ---- */

/* The writer's locale may have had a decimal comma, and so may this one. JSON has neither. */
bool note_read_real(const char *text, size_t length, double *value) {
    char digits[32];
    if (length >= sizeof digits) return false;
    for (size_t i = 0; i < length; i++) digits[i] = (char)(text[i] == ',' ? '.' : text[i]);
    json_t *number = json_loadb(digits, length, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    bool is_number = json_is_number(number);
    *value = json_number_value(number);
    json_decref(number);
    return is_number;
}

static bool read_word(const stored_option *option, const char *text, option_value *value) {
    for (int i = 0; i < COUNT_OF(option->words) && option->words[i]; i++) {
        if (strcmp(text, option->words[i]) != 0) continue;
        *value = option->kind == FLAG ? (option_value){.flag = i} : (option_value){.number = i};
        return true;
    }
    return false;
}

static bool read_whole(option_kind kind, const char *text, option_value *value) {
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (end == text || *end || errno || (kind != UINT64 && number > INT32_MAX)) return false;
    *value = kind == INT            ? (option_value){.number = (int)number}
             : kind == OPTIONAL_INT ? (option_value){.optional_int = PLI_SET((int64_t)number)}
                                    : (option_value){.natural = number};
    return true;
}

static bool read_option(const stored_option *option, const char *text, option_value *value) {
    *value = (option_value){.optional_int = {0}};
    if (option->kind >= OPTIONAL_INT && strcmp(text, UNSET) == 0) return true;
    switch (option->kind) {
    case FLAG:
    case CHOICE: return read_word(option, text, value);
    case TEXT: value->text = text; return true;
    case REAL: return note_read_real(text, strlen(text), &value->real);
    case OPTIONAL_REAL:
        value->optional_real.set = true;
        return note_read_real(text, strlen(text), &value->optional_real.value);
    default: return read_whole(option->kind, text, value);
    }
}

pli_status stored_options_read(const json_t *note, const char *path, pli_train_options *options) {
    for (int i = 0; i < COUNT_OF(stored_options); i++) {
        const stored_option *option = &stored_options[i];
        const json_t *entry = json_object_get(note_entries(note, option->section), option->name);
        option_value value;
        if (!entry) continue;
        if (!json_is_string(entry) || !read_option(option, json_string_value(entry), &value))
            return FAIL(PLI_ERROR_FORMAT, "%s is damaged: %s cannot be read", path, option->name);
        assign(option, options, value);
    }
    return PLI_OK;
}

/* ---- Restoring ---- */

static bool is_given(const stored_option *option, const pli_train_options *options) {
    option_value value = value_of(option, options);
    if (options->given & option->given) return true;
    switch (option->kind) {
    case FLAG: return value.flag;
    case CHOICE:
    case INT: return value.number != 0;
    case REAL: return value.real != 0;
    case TEXT: return value.text != NULL;
    case OPTIONAL_INT: return value.optional_int.set;
    case OPTIONAL_REAL: return value.optional_real.set;
    default: return value.natural != 0;
    }
}

void stored_options_restore(pli_train_options *options, const pli_train_options *own) {
    const pli_train_options given = *options;
    for (int i = 0; i < COUNT_OF(stored_options); i++)
        if (!is_given(&stored_options[i], &given))
            assign(&stored_options[i], options, value_of(&stored_options[i], own));

    /* Some options go together. */
    if (given.steps.set || given.epochs) {
        options->steps = given.steps;
        options->epochs = given.epochs;
    }
    if (given.optimizer == PLI_SGD && !given.momentum.set && own->optimizer == PLI_SGD_MOMENTUM)
        options->optimizer = PLI_SGD_MOMENTUM;
    if (options->optimizer != PLI_SGD_MOMENTUM) options->momentum = given.momentum;
    if (options->batching == PLI_BATCHING_BUCKETS && !given.bucket_count &&
        !(given.given & PLI_GIVEN_BUCKETS)) {
        options->bucket_count = own->bucket_count;
        options->buckets = own->buckets;
    }
    if (!given.note) options->note = own->note;
}
