/* The table of options, which drives both parsing and --help. */
#include "arguments.h"

#include "units.h"

#include <errno.h>
#include <float.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { RUNNING = GENERATE | SCORE | EVAL, LOADING = RUNNING | TRAIN, NAMING = LOADING | TOKENIZE };
enum { COMPILING = EXPLAIN | EXPORT, ALL = ~0U >> 1 };

typedef enum {
    FLAG,
    STRING,
    STRINGS,
    FILES,
    CHOICE,
    ID_LIST,
    ID_LISTS,
    BUCKET_LIST,
    INTEGER,
    REAL,
    BYTES
} option_kind;

typedef struct {
    const char *name, *value; /* a CHOICE's value lists its words */
    unsigned commands;
    option_kind kind;
    size_t offset;
    double min, max;
    const char *help;
} option;

/* list_weight_choices adds the quantizations. */
static char weight_choices[128] = "f32|bf16|f16";

#define AT(field) offsetof(arguments, field)

static const option options[] = {
    {"prompt", "TEXT", GENERATE, STRING, AT(text), 0, 0, "the text to continue"},
    {"text", "TEXT", SCORE | TOKENIZE, STRING, AT(text), 0, 0, "one text"},
    {"ids", "1,2,3", GENERATE | SCORE, ID_LIST, AT(ids), 0, 0, "token ids, used exactly as given"},
    {"data", "FILE...", NAMING, FILES, AT(data_files), 0, 0,
     "files of records, or a folder; - is standard input"},
    {"format", "json|jsonl|parquet|text|csv|tsv|unquoted", NAMING, CHOICE, AT(format), 0, 0,
     "of the files (by their names and starts)"},
    {"encoding", "NAME", NAMING, STRING, AT(encoding), 0, 0,
     "of text with no byte-order mark (utf-8)"},
    {"columns", "PROMPT,COMPLETION", NAMING, STRING, AT(columns), 0, 0,
     "the two columns to read, or the one of text"},
    {"chat", "", NAMING, FLAG, AT(chat), 0, 0,
     "put texts and prompts in the model's chat template"},
    {"system", "TEXT", NAMING, STRING, AT(system), 0, 0, "the system message of each chat"},
    {"chat-variables", "JSON", NAMING, STRING, AT(chat_variables), 0, 0,
     "more variables for the template"},
    {"targets", "", TOKENIZE, FLAG, AT(targets), 0, 0, "show which tokens training learns"},
    {"template-as-is", "", TOKENIZE | TRAIN | EVAL, FLAG, AT(template_as_is), 0, 0,
     "accept a template that drops part of a turn, or never ends it"},
    {"max-tokens", "N", GENERATE, INTEGER, AT(max_tokens), 0, INT_MAX, "most new tokens (128)"},
    {"min-tokens", "N", GENERATE, INTEGER, AT(min_tokens), 0, INT_MAX,
     "new tokens before an end-of-sequence token may come (0)"},
    {"temperature", "T", GENERATE, REAL, AT(temperature), 0, FLT_MAX,
     "0 is greedy (0, or 1 with any of the next four)"},
    {"top-k", "K", GENERATE, INTEGER, AT(top_k), 0, INT_MAX,
     "sample from the K likeliest tokens; 0 is all (50)"},
    {"top-p", "P", GENERATE, REAL, AT(top_p), 0, 1,
     "sample from the likeliest tokens that add up to P (1)"},
    {"min-p", "P", GENERATE, REAL, AT(min_p), 0, 1,
     "sample from tokens at least P times as likely as the best (0)"},
    {"typical-p", "P", GENERATE, REAL, AT(typical_p), FLT_MIN, 1,
     "sample from the most typical tokens that add up to P (1)"},
    {"repetition-penalty", "R", GENERATE, REAL, AT(repetition_penalty), FLT_MIN, FLT_MAX,
     "above 1, discourage tokens already seen (1)"},
    {"no-repeat-ngram-size", "N", GENERATE, INTEGER, AT(no_repeat_ngram_size), 0, INT_MAX,
     "let no run of N tokens occur twice; 0 is off (0)"},
    {"suppress-tokens", "1,2,3", GENERATE, ID_LIST, AT(suppress_tokens), 0, 0,
     "never choose these tokens"},
    {"bad-words-ids", "1,2,3", GENERATE, ID_LISTS, AT(bad_words), 0, 0,
     "never complete this run of tokens; may be repeated"},
    {"stop", "TEXT", GENERATE, STRINGS, AT(stops), 0, 0, "stop before this text; may be repeated"},
    {"ignore-eos", "", GENERATE, FLAG, AT(ignore_eos), 0, 0, "go on past end-of-sequence tokens"},
    {"seed", "N", GENERATE, INTEGER, AT(seed), 0, 0x1p63,
     "result i samples with seed N + i (a new one)"},
    {"beams", "N", GENERATE, INTEGER, AT(beams), 1, PLI_MAX_BEAMS,
     "search N continuations at once, and give the likeliest (1)"},
    {"length-penalty", "L", GENERATE, REAL, AT(length_penalty), -FLT_MAX, FLT_MAX,
     "of a search: the higher, the longer its results (1)"},
    {"early-stopping", "true|false|never", GENERATE, CHOICE, AT(early_stopping), 0, 0,
     "of a search: end once every beam has a result (false)"},
    {"num-return-sequences", "N", GENERATE, INTEGER, AT(num_return_sequences), 1, PLI_MAX_SEQUENCES,
     "results for each prompt: samples, or the best beams (1)"},
    {"out", "DIR", TRAIN, STRING, AT(out), 0, 0, "where to save the result and the checkpoint"},
    {"steps", "N", TRAIN | DEMO, INTEGER, AT(steps), 0, INT_MAX, "updates in all"},
    {"epochs", "N", TRAIN, INTEGER, AT(epochs), 1, INT_MAX, "or passes over the data (1)"},
    {"batch-size", "ROWS", TRAIN, INTEGER, AT(batch_size), 1, INT_MAX, "records at once (8)"},
    {"accumulate", "N", TRAIN, INTEGER, AT(accumulate), 1, INT_MAX, "batches in a step (1)"},
    {"optimizer", "adamw|sgd", TRAIN, CHOICE, AT(optimizer), 0, 0, "(adamw)"},
    {"lr", "RATE", TRAIN, REAL, AT(learning_rate), 0, FLT_MAX, "the learning rate (5e-5)"},
    {"momentum", "M", TRAIN, REAL, AT(momentum), 0, 1, "of sgd (0)"},
    {"weight-decay", "D", TRAIN, REAL, AT(weight_decay), 0, FLT_MAX, "of matrices only (0)"},
    {"clip", "NORM", TRAIN, REAL, AT(clip), 0, FLT_MAX,
     "the gradient's largest norm; 0 is off (1)"},
    {"schedule", "constant|linear|cosine", TRAIN, CHOICE, AT(schedule), 0, 0,
     "of the rate (constant)"},
    {"warmup", "N", TRAIN, INTEGER, AT(warmup), 0, INT_MAX, "steps in which the rate rises (0)"},
    {"dropout", "P", TRAIN, REAL, AT(dropout), 0, 1,
     "0 turns off an adapter's too (the rates in config.json)"},
    {"no-shuffle", "", TRAIN, FLAG, AT(no_shuffle), 0, 0, "keep the order of the records"},
    {"seed", "N", TRAIN | DEMO | CONVERT, INTEGER, AT(seed), 0, 0x1p63,
     "of all that is random (0)"},
    {"batching", "ragged|buckets", TRAIN, CHOICE, AT(batching), 0, 0, "buckets pads rows (ragged)"},
    {"buckets", "64,128|auto", TRAIN, BUCKET_LIST, AT(buckets), 0, 0, "lengths to pad to (auto)"},
    {"max-length", "N", TRAIN, INTEGER, AT(max_length), 1, INT_MAX,
     "most tokens of a record (the model's)"},
    {"truncate", "", TRAIN | EVAL, FLAG, AT(truncate), 0, 0,
     "cut longer records, and do not refuse them"},
    {"recompute", "", TRAIN, FLAG, AT(recompute), 0, 0, "save memory by running each block twice"},
    {"shard-optimizer", "", TRAIN, FLAG, AT(shard_optimizer), 0, 0,
     "under mpirun, split the moments over the ranks"},
    {"from-scratch", "", TRAIN | CONVERT, FLAG, AT(from_scratch), 0, 0,
     "start from random weights"},
    {"lora", "RANK", TRAIN, INTEGER, AT(lora), 1, INT_MAX, "train a new adapter, not the weights"},
    {"lora-alpha", "A", TRAIN, REAL, AT(lora_alpha), FLT_MIN, FLT_MAX, "(the rank)"},
    {"lora-dropout", "P", TRAIN, REAL, AT(lora_dropout), 0, 1, "on the adapter's inputs (0)"},
    {"lora-targets", "q_proj,v_proj", TRAIN, STRING, AT(lora_targets), 0, 0,
     "linear layers, embeddings or lm_head (all-linear: those of the blocks)"},
    {"modules-to-save", "lm_head,norm", TRAIN, STRING, AT(modules_to_save), 0, 0,
     "modules that the adapter trains whole (none)"},
    {"ensure-weight-tying", "", TRAIN, FLAG, AT(ensure_weight_tying), 0, 0,
     "adapt a tied embedding and head as one"},
    {"merge", "", TRAIN, FLAG, AT(merge), 0, 0, "save a whole model, with the adapter added in"},
    {"eval", "FILE...", TRAIN, FILES, AT(eval_files), 0, 0,
     "held-out records to measure the loss on"},
    {"save-every", "N", TRAIN, INTEGER, AT(save_every), 1, INT_MAX, "steps (only at the end)"},
    {"resume", "", TRAIN, FLAG, AT(resume), 0, 0,
     "go on with the run in DIR, and with its options"},
    {"out", "FILE", EXPORT, STRING, AT(out), 0, 0,
     "a shared library, or C source if it ends in .c"},
    {"name", "NAME", EXPORT, STRING, AT(name), 0, 0,
     "the header declares NAME_program (the file's)"},
    {"isa", "NAME", EXPORT, STRING, AT(isa), 0, 0,
     "the instruction set that it needs (this CPU's)"},
    {"out", "DIR", CONVERT | MERGE, STRING, AT(out), 0, 0, "a new or empty folder"},
    {"out", "FILE", RUN, STRING, AT(out), 0, 0, "write the outputs, as safetensors or as .npy"},
    {"save-state", "FILE", RUN, STRING, AT(save_state), 0, 0,
     "write the states afterwards, as safetensors"},
    {"show", "source|dot|graph", EXPLAIN, CHOICE, AT(show), 0, 0,
     "only the generated C, a drawing, or the text form"},
    {"size", "NAME=N", EXPLAIN, STRINGS, AT(sizes), 0, 0, "a symbol of a graph; may be repeated"},
    {"budget", "BYTES", EXPLAIN, BYTES, AT(budget), 0, 0,
     "such as 2G: say what fits in this much memory"},
    {"fit", "SYMBOL", EXPLAIN, STRING, AT(fit), 0, 0,
     "the symbol of a graph that the budget decides"},
    {"batch-size", "ROWS", EXPLAIN, INTEGER, AT(batch_size), 1, INT_MAX, "records at once (1)"},
    {"program", "FILE", RUNNING, STRING, AT(program), 0, 0,
     "an export of this model, so that nothing compiles"},
    {"context", "N", RUNNING | EXPLAIN, INTEGER, AT(context), 1, INT_MAX,
     "most tokens of a record in all (the model's)"},
    {"adapter", "DIR", NAMING | EXPLAIN | MERGE, STRING, AT(adapter), 0, 0,
     "a LoRA adapter as peft saves it, or its hub name"},
    {"adapter-revision", "NAME", NAMING | EXPLAIN | MERGE, STRING, AT(adapter_revision), 0, 0,
     "branch, tag or commit of a hub adapter (main)"},
    {"weights", weight_choices, MERGE, CHOICE, AT(weights), 0, 0, "round the sums (f32)"},
    {"weights", weight_choices, LOADING | COMPILING | CONVERT, CHOICE, AT(weights), 0, 0,
     "convert the weights (as stored)"},
    {"compute", "auto|f32|bf16", LOADING | COMPILING, CHOICE, AT(compute), 0, 0,
     "what activations are rounded to; f32 rounds none (auto)"},
    {"kv", "f32|bf16|f16", RUNNING | COMPILING, CHOICE, AT(kv), 0, 0,
     "dtype of the KV cache (follows --weights and --compute)"},
    {"device", "cpu|cuda", LOADING, CHOICE, AT(device), 0, 0,
     "where it runs (PLIANT_DEVICE, else cpu)"},
    {"batch-size", "ROWS", RUNNING, INTEGER, AT(batch_size), 1, INT_MAX,
     "most records at once (16)"},
    {"chunk", "N", RUNNING | EXPLAIN, INTEGER, AT(chunk), 1, INT_MAX,
     "most tokens of a record per step (512)"},
    {"threads", "N", ALL & ~(CACHE | FIELDS), INTEGER, AT(threads), 1, INT_MAX,
     "most threads (PLIANT_THREADS, else every CPU)"},
    {"revision", "NAME", NAMING | COMPILING | CONVERT | MERGE, STRING, AT(revision), 0, 0,
     "branch, tag or commit of a hub model (main)"},
    {"json", "", NAMING | EXPLAIN | RUN | CACHE | FIELDS, FLAG, AT(json), 0, 0,
     "write JSON Lines, ending with a summary"},
    {"profile", "", LOADING | RUN, FLAG, AT(profile), 0, 0, "show where the kernels' time went"},
    {"trace", "FILE", LOADING | RUN, STRING, AT(trace), 0, 0,
     "write every kernel launch, for Perfetto"},
    {"help", "", ALL, FLAG, AT(help), 0, 0, "show this help"},
};

static const option *const options_end = options + sizeof options / sizeof *options;

#define WRONG(...) (pli_fail(PLI_ERROR_ARGUMENT, __VA_ARGS__), false)

pli_quantization arguments_quantization(const char *weights) {
    for (pli_quantization each = 1; pli_quantization_name(each); each++)
        if (is(weights, pli_quantization_name(each))) return each;
    return PLI_QUANTIZATION_NONE;
}

/* GGUF's types are only read. */
static void list_weight_choices(void) {
    for (pli_quantization each = 1; pli_quantization_name(each); each++) {
        pli_quantization_info info = {.size = sizeof info};
        size_t length = strlen(weight_choices);
        if (pli_quantization_get_info(each, &info) == PLI_OK && info.gguf_type < 0)
            snprintf(weight_choices + length, sizeof weight_choices - length, "|%s",
                     pli_quantization_name(each));
    }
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
        amount->set = units_read_bytes(value, &amount->value);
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

static const option *find(unsigned command, const char *name, size_t length) {
    for (const option *spec = options; spec < options_end; spec++)
        if ((spec->commands & command) && strlen(spec->name) == length &&
            strncmp(spec->name, name, length) == 0)
            return spec;
    return NULL;
}

/* Reads "--name", "--name=value" or "--name value", and moves *words past it. */
static bool parse_option(arguments *given, unsigned command, char ***words, char **end) {
    const char *word = *(*words)++;
    if (strcmp(word, "-h") == 0) word = "--help";
    size_t length = strcspn(word, "=");
    const option *spec = word[1] == '-' ? find(command, word + 2, length - 2) : NULL;
    if (!spec) return WRONG("unknown option %.*s", (int)length, word);
    const char *attached = word[length] ? word + length + 1 : NULL;
    if (spec->kind == FLAG)
        return attached ? WRONG("--%s takes no value", spec->name) : set(given, spec, "");
    if (!attached && *words == end) return WRONG("--%s needs a value: %s", spec->name, spec->value);
    return set(given, spec, attached ? attached : *(*words)++);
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
    if (given->merge && !adapted && !given->resume)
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
    if (command == TRAIN) return check_training(given);
    if (command == EVAL) return given->data || WRONG("--data FILE is missing");
    int inputs = (given->text != NULL) + (given->ids != NULL) + (given->data != NULL);
    if (inputs == 1 || (inputs == 0 && given->chat && command == GENERATE)) return true;
    return WRONG("give exactly one of %s%s and --data", command == GENERATE ? "--prompt" : "--text",
                 command == TOKENIZE ? "" : ", --ids");
}

bool arguments_parse(arguments *given, unsigned command, int count, char **words) {
    *given = (arguments){.stops.items = calloc((size_t)count + 1, sizeof(char *)),
                         .bad_words.items = calloc((size_t)count + 1, sizeof(char *)),
                         .sizes.items = calloc((size_t)count + 1, sizeof(char *)),
                         .files.items = calloc((size_t)count + 1, sizeof(char *))};
    given->data_files.paths = calloc((size_t)count + 1, sizeof(char *));
    given->eval_files.paths = calloc((size_t)count + 1, sizeof(char *));
    if (!given->data_files.paths || !given->eval_files.paths || !given->stops.items ||
        !given->bad_words.items || !given->sizes.items || !given->files.items)
        return WRONG("out of memory");
    list_weight_choices();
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

void arguments_free(arguments *given) {
    free(given->stops.items);
    free(given->bad_words.items);
    free(given->sizes.items);
    free(given->files.items);
    free(given->data_files.paths);
    free(given->eval_files.paths);
}

void arguments_print_help(unsigned command, FILE *out) {
    enum { COLUMN = 30 };
    for (const option *spec = options; spec < options_end; spec++)
        if (spec->commands & command)
            fprintf(out, "  --%s %-*s %s\n", spec->name, COLUMN - (int)strlen(spec->name),
                    spec->value, spec->help);
}
