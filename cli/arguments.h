/* What was given on the command line. */
#ifndef PLIANT_CLI_ARGUMENTS_H
#define PLIANT_CLI_ARGUMENTS_H

#include "pliant_lm.h"

#include <stdio.h>
#include <string.h>

/* Each option says which commands take it, as a set of these. */
enum { GENERATE = 1, SCORE = 2, TOKENIZE = 4, TRAIN = 8, DEMO = 16 };
enum { EXPLAIN = 32, EXPORT = 64, RUN = 128, CACHE = 256, CONVERT = 512 };
enum { FIELDS = 1024, EVAL = 2048, MERGE = 4096 };
enum { EMBED = 8192, RERANK = 16384, CLASSIFY = 32768, ENCODING = EMBED | RERANK | CLASSIFY };
enum { SERVE = 65536 };

typedef struct {
    const char **items;
    int count;
} string_list;

typedef struct {
    const char **paths;
    int count;
    bool expanded; /* Some option had several, as from a shell's pattern. */
} file_list;

typedef struct {
    const char *model; /* the first word that is no option: for some commands, a file or a verb */
    const char *revision, *adapter_revision;
    const char *text, *ids, *data;    /* exactly one is given */
    file_list data_files, eval_files; /* of which `data` and `eval` are the first */
    file_list *open_list;             /* the list that a bare word would join */
    const char *format, *encoding, *columns, *system, *chat_variables;
    const char *weights, *compute, *kv, *device, *adapter;
    pli_optional_int threads, chunk, batch_size, context, max_tokens, top_k, seed, beams;
    pli_optional_real temperature, top_p, repetition_penalty;
    pli_optional_int min_tokens, no_repeat_ngram_size, num_return_sequences;
    pli_optional_real min_p, typical_p, length_penalty;
    const char *suppress_tokens, *early_stopping;
    pli_optional_real presence_penalty, frequency_penalty;
    pli_optional_int top_logprobs, draft_tokens;
    const char *speculate;
    bool logprobs;
    string_list stops, bad_words, files;
    bool json, profile, help, ignore_eos, chat, template_as_is, targets;

    /* Encoding. */
    const char *query, *prompt, *prompt_name;
    pli_optional_int batch_tokens, dimensions;
    bool normalize;

    /* Serving. */
    const char *host, *api_key;
    pli_optional_int port, kv_memory, max_requests, max_body, idle_seconds;
    string_list allowed_hosts, named_adapters;

    /* Training. */
    const char *out, *eval, *optimizer, *schedule, *batching, *buckets, *lora_targets;
    pli_optional_int steps, epochs, accumulate, warmup, max_length, lora, save_every;
    pli_optional_real learning_rate, momentum, weight_decay, clip, dropout, lora_alpha;
    pli_optional_real lora_dropout;
    const char *modules_to_save, *task, *problem_type, *query_prompt, *document_prompt;
    pli_optional_real scale;
    bool ensure_weight_tying;
    bool no_shuffle, truncate, recompute, from_scratch, merge, resume, shard_optimizer;
    pli_communicator *ranks; /* that the command runs on, or NULL */

    /* Deploying and explaining. */
    const char *program, *name, *isa, *show, *fit, *save_state, *trace;
    pli_optional_int budget;
    string_list sizes;

    const char **list_memory; /* holds the items of every list */
} arguments;

/* Whether a word was given, and is this one. */
static inline bool is(const char *word, const char *wanted) {
    return word && strcmp(word, wanted) == 0;
}

/* Reads the words after the command's name. False means wrong usage: see pli_last_error(). */
bool arguments_parse(arguments *given, unsigned command, int count, char **words);
void arguments_free(arguments *given);

/* Whether a folder that was given as MODEL holds an adapter. */
bool arguments_has_adapter(const char *folder);

/* The quantization that a value of --weights names, if it is no dtype. */
pli_quantization arguments_quantization(const char *weights);

/* Reads the next number of a list such as "1,2,3", and moves past it. False if there is none. */
bool arguments_next_id(const char **list, long long *id);

/* Appends all the numbers of such a list. */
pli_status arguments_read_ids(const char *list, pli_tokens *tokens);

#endif
