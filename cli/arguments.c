/* Parsing the command line, and refusing options that do not go together. */
#include "arguments.h"

#include "options.h"
#include "units.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WRONG(...) (pli_fail(PLI_ERROR_ARGUMENT, __VA_ARGS__), false)

pli_quantization arguments_quantization(const char *weights) {
    for (pli_quantization each = 1; pli_quantization_name(each); each++)
        if (is(weights, pli_quantization_name(each))) return each;
    return PLI_QUANTIZATION_NONE;
}

bool arguments_next_id(const char **list, long long *id) {
    char *end;
    *id = strtoll(*list, &end, 10);
    if (end == *list || (*end && *end != ',' && *end != ' ')) return false;
    end += strspn(end, " ");
    *list = end + (*end == ',');
    return true;
}

pli_status arguments_read_ids(const char *list, pli_tokens *tokens) {
    pli_status status = PLI_OK;
    for (long long id; status == PLI_OK && arguments_next_id(&list, &id);) {
        int32_t narrow = (int32_t)id;
        status = narrow == id
                     ? pli_tokens_append(tokens, &narrow, 1)
                     : pli_fail(PLI_ERROR_ARGUMENT, "the token id %lld is out of range", id);
    }
    return status;
}

static bool is_number_list(const char *list, long long min) {
    for (long long number; arguments_next_id(&list, &number);)
        if (number < min) return false;
    return *list == '\0';
}

static bool is_choice(const char *choices, const char *word) {
    while (*choices) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(word) && strncmp(choices, word, length) == 0) return true;
        choices += length + (choices[length] == '|');
    }
    return false;
}

static bool set_integer(pli_optional_int *field, const option *spec, const char *value) {
    char *end;
    errno = 0;
    long long number = strtoll(value, &end, 10);
    if (end == value || *end || errno || (double)number < spec->min || (double)number > spec->max)
        return WRONG("--%s needs a whole number from %.0f to %lld, not \"%s\"", spec->name,
                     spec->min, spec->max > INT_MAX ? LLONG_MAX : (long long)spec->max, value);
    *field = (pli_optional_int)PLI_SET(number);
    return true;
}

static bool set_real(pli_optional_real *field, const option *spec, const char *value) {
    char *end;
    double number = strtod(value, &end);
    if (end == value || *end || !(number >= spec->min && number <= spec->max)) {
        const char *range = spec->max == 1  ? spec->min > 0 ? " above 0, up to 1" : " from 0 to 1"
                            : spec->min > 0 ? " above 0"
                            : spec->min < 0 ? ""
                                            : " of 0 or more";
        return WRONG("--%s needs a number%s, not \"%s\"", spec->name, range, value);
    }
    *field = (pli_optional_real)PLI_SET(number);
    return true;
}

static bool set(arguments *given, const option *spec, const char *value) {
    void *field = (char *)given + spec->offset;
    if (spec->kind == CHOICE && !is_choice(spec->value, value))
        return WRONG("--%s needs one of %s, not \"%s\"", spec->name, spec->value, value);
    if ((spec->kind == ID_LIST || spec->kind == ID_LISTS) && !is_number_list(value, LLONG_MIN))
        return WRONG("--%s needs whole numbers such as 1,2,3, not \"%s\"", spec->name, value);
    if (spec->kind == BUCKET_LIST && !is(value, "auto") && !(*value && is_number_list(value, 1)))
        return WRONG("--%s needs auto, or lengths such as 64,128, not \"%s\"", spec->name, value);
    switch (spec->kind) {
    case FLAG: *(bool *)field = true; return true;
    case INTEGER: return set_integer(field, spec, value);
    case REAL: return set_real(field, spec, value);
    case BYTES: {
        pli_optional_int *amount = field;
        amount->set = units_read_bytes(value, &amount->value) && (double)amount->value >= spec->min;
        return amount->set ||
               WRONG("--%s needs an amount such as 500M or 2G, not \"%s\"", spec->name, value);
    }
    case FILES: {
        file_list *list = given->open_list = field;
        list->paths[list->count++] = value;
        return true;
    }
    case ID_LISTS:
    case STRINGS: {
        string_list *list = field;
        list->items[list->count++] = value;
        return true;
    }
    default:
        /* A second input must not silently replace the first; a later setting may. */
        if (spec->kind != CHOICE && *(const char **)field)
            return WRONG("--%s is given twice", spec->name);
        *(const char **)field = value;
        return true;
    }
}

/* Reads "--name", "--name=value" or "--name value", and moves *words past it. */
static bool parse_option(arguments *given, unsigned command, char ***words, char **end) {
    const char *word = *(*words)++;
    if (strcmp(word, "-h") == 0) word = "--help";
    size_t length = strcspn(word, "=");
    const option *spec = word[1] == '-' ? options_find(command, word + 2, length - 2) : NULL;
    if (!spec) return WRONG("unknown option %.*s", (int)length, word);
    const char *attached = word[length] ? word + length + 1 : NULL;
    if (spec->kind == FLAG)
        return attached ? WRONG("--%s takes no value", spec->name) : set(given, spec, "");
    if (!attached && *words == end) return WRONG("--%s needs a value: %s", spec->name, spec->value);
    return set(given, spec, attached ? attached : *(*words)++);
}

bool arguments_has_adapter(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/adapter_config.json", folder);
    return access(path, F_OK) == 0;
}

static bool check_training(const arguments *given) {
    bool adapted = given->lora.set || given->adapter;
    if (!given->data) return WRONG("--data FILE is missing");
    if (!given->out) return WRONG("--out DIR is missing");
    if (given->steps.set && given->epochs.set) return WRONG("give --steps or --epochs, not both");
    if (given->lora.set && given->adapter) return WRONG("give --lora or --adapter, not both");
    if (adapted && given->from_scratch) return WRONG("--from-scratch trains no adapter");
    if (!given->lora.set && !given->resume &&
        (given->lora_alpha.set || given->lora_dropout.set || given->lora_targets))
        return WRONG("--lora-alpha, --lora-dropout and --lora-targets need --lora");
    if (!given->lora.set && !given->resume &&
        (given->modules_to_save || given->ensure_weight_tying))
        return WRONG("--modules-to-save and --ensure-weight-tying need --lora");
    if (given->lora_dropout.value > 0 && given->dropout.set && given->dropout.value == 0)
        return WRONG("--dropout 0 turns all dropout off, and does not go with --lora-dropout");
    /* A hub name may be an adapter's too, which only loading shows. */
    if (given->merge && !adapted && !given->resume && access(given->model, F_OK) == 0 &&
        !arguments_has_adapter(given->model))
        return WRONG("--merge needs --lora or --adapter");
    if (given->momentum.set && !is(given->optimizer, "sgd") && (given->optimizer || !given->resume))
        return WRONG("--momentum needs --optimizer sgd");
    if (given->buckets && is(given->batching, "ragged"))
        return WRONG("--buckets does not go with --batching ragged");
    return true;
}

static bool check_complete(const arguments *given, unsigned command) {
    if (command == DEMO) return given->files.count > 0 || WRONG("give text files to learn from");
    if (command == FIELDS) return true;
    if (command == CACHE)
        return !given->model || is(given->model, "list") || is(given->model, "clear") ||
               WRONG("give list or clear, not \"%s\"", given->model);
    if (command == RUN)
        return given->model || WRONG("PROGRAM is missing: give a graph or an export");
    if (!given->model) return WRONG("MODEL is missing: give a folder, a GGUF file or a hub name");
    if (given->adapter_revision && !given->adapter)
        return WRONG("--adapter-revision needs --adapter");
    if (command == SERVE)
        return !given->adapter || !given->named_adapters.count ||
               WRONG("give --adapter or --lora, not both");
    if (command & (CONVERT | MERGE)) return given->out || WRONG("--out DIR is missing");
    if (command == EXPORT) return given->out || WRONG("--out FILE is missing");
    if (command == EXPLAIN)
        return !given->show || !(given->json || given->budget.set) ||
               WRONG("--show goes with neither --json nor --budget");
    if ((given->format || given->columns || given->encoding) && !given->data)
        return WRONG("--format, --columns and --encoding need --data");
    if ((given->system || given->chat_variables) && !given->chat)
        return WRONG("--system and --chat-variables need --chat");
    if (given->chat && given->ids) return WRONG("--ids are used as given, and not with --chat");
    if (given->prompt && given->prompt_name)
        return WRONG("give --prompt or --prompt-name, not both");
    if (command == RERANK && given->text && !given->query) return WRONG("--query TEXT is missing");
    if (command == TRAIN) return check_training(given);
    if (command == EVAL) return given->data || WRONG("--data FILE is missing");
    int inputs = (given->text != NULL) + (given->ids != NULL) + (given->data != NULL);
    if (inputs == 1 || (inputs == 0 && given->chat && command == GENERATE)) return true;
    return WRONG("give exactly one of %s%s and --data", command == GENERATE ? "--prompt" : "--text",
                 command == TOKENIZE ? "" : ", --ids");
}

bool arguments_parse(arguments *given, unsigned command, int count, char **words) {
    *given = (arguments){0};
    const char ***lists[] = {&given->stops.items,         &given->bad_words.items,
                             &given->sizes.items,         &given->files.items,
                             &given->allowed_hosts.items, &given->named_adapters.items,
                             &given->data_files.paths,    &given->eval_files.paths};
    size_t list_count = sizeof lists / sizeof *lists, room = (size_t)count + 1;
    given->list_memory = calloc(list_count * room, sizeof *given->list_memory);
    if (!given->list_memory) return WRONG("out of memory");
    for (size_t i = 0; i < list_count; i++) *lists[i] = given->list_memory + i * room;
    options_list_weight_choices();
    bool options_ended = false;
    for (char **end = words + count; words < end && !given->help;) {
        if (!options_ended && strcmp(*words, "--") == 0) {
            options_ended = true;
            words++;
        } else if (!options_ended && **words == '-' && (*words)[1]) {
            given->open_list = NULL;
            if (!parse_option(given, command, &words, end)) return false;
        } else if (command == DEMO || (command == RUN && given->model)) {
            given->files.items[given->files.count++] = *words++;
        } else if (given->model && given->open_list) {
            given->open_list->paths[given->open_list->count++] = *words++;
            given->open_list->expanded = true;
        } else if (given->model) {
            return WRONG("unexpected argument \"%s\" after %s\"%s\"", *words,
                         command & (CACHE | FIELDS) ? "" : "the model ", given->model);
        } else {
            given->model = *words++;
            given->open_list = NULL;
        }
    }
    given->data = given->data_files.paths[0];
    given->eval = given->eval_files.paths[0];
    return given->help || check_complete(given, command);
}

void arguments_free(arguments *given) { free(given->list_memory); }
