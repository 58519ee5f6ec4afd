/* The table of options, which drives both parsing and --help. */
#include "options.h"

#include <float.h>
#include <limits.h>

enum { RUNNING = GENERATE | SCORE | EVAL, LOADING = RUNNING | TRAIN | ENCODING };
enum { NAMING = LOADING | TOKENIZE, CHATTING = NAMING & ~ENCODING };
enum { COMPILING = EXPLAIN | EXPORT, ALL = ~0U >> 1 };

/* options_list_weight_choices adds the quantizations. */
static char weight_choices[128] = "f32|bf16|f16";

#define AT(field) offsetof(arguments, field)

static const option options[] = {
    {"prompt", "TEXT", GENERATE, STRING, AT(text), 0, 0, "the text to continue"},
    {"query", "TEXT", RERANK, STRING, AT(query), 0, 0, "what each text is scored for"},
    {"text", "TEXT", SCORE | TOKENIZE | ENCODING, STRING, AT(text), 0, 0, "one text"},
    {"ids", "1,2,3", GENERATE | SCORE | ENCODING, ID_LIST, AT(ids), 0, 0,
     "token ids, used exactly as given"},
    {"data", "FILE...", NAMING, FILES, AT(data_files), 0, 0,
     "files of records, or a folder; - is standard input"},
    {"format", "json|jsonl|parquet|text|csv|tsv|unquoted", NAMING, CHOICE, AT(format), 0, 0,
     "of the files (by their names and starts)"},
    {"encoding", "NAME", NAMING, STRING, AT(encoding), 0, 0,
     "of text with no byte-order mark (utf-8)"},
    {"columns", "PROMPT,COMPLETION", CHATTING, STRING, AT(columns), 0, 0,
     "the two columns to read, or the one of text"},
    {"columns", "NAME", EMBED, STRING, AT(columns), 0, 0, "the column of text to read"},
    {"columns", "TEXT,PAIR", RERANK | CLASSIFY, STRING, AT(columns), 0, 0,
     "the column of text to read, or the two of a pair"},
    {"out", "FILE.npy", ENCODING, STRING, AT(out), 0, 0,
     "write the results as a matrix, and do not print them"},
    {"prompt", "TEXT", ENCODING, STRING, AT(prompt), 0, 0,
     "put this before each input (the model's default prompt)"},
    {"prompt-name", "NAME", EMBED | RERANK, STRING, AT(prompt_name), 0, 0,
     "or one of the model's prompts, such as query"},
    {"dimensions", "N", EMBED, INTEGER, AT(dimensions), 1, INT_MAX,
     "keep only the first N values (the model's)"},
    {"normalize", "", EMBED, FLAG, AT(normalize), 0, 0, "then scale each embedding to length 1"},
    {"chat", "", CHATTING, FLAG, AT(chat), 0, 0,
     "put texts and prompts in the model's chat template"},
    {"system", "TEXT", CHATTING, STRING, AT(system), 0, 0, "the system message of each chat"},
    {"chat-variables", "JSON", CHATTING, STRING, AT(chat_variables), 0, 0,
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
    {"task", "lm|classify|embed", TRAIN, CHOICE, AT(task), 0, 0,
     "what to learn (by the model and the first record)"},
    {"problem-type", "single-label|multi-label|regression", TRAIN, CHOICE, AT(problem_type), 0, 0,
     "a classifier's loss (the model's, else by the labels)"},
    {"scale", "S", TRAIN, REAL, AT(scale), FLT_MIN, FLT_MAX, "of an embedder's cosines (20)"},
    {"query-prompt", "TEXT", TRAIN, STRING, AT(query_prompt), 0, 0,
     "put this before an embedder's anchors (the model's)"},
    {"document-prompt", "TEXT", TRAIN, STRING, AT(document_prompt), 0, 0,
     "and this before its other texts (the model's)"},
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
    {"max-length", "N", TRAIN | ENCODING, INTEGER, AT(max_length), 1, INT_MAX,
     "most tokens of a record (the model's)"},
    {"truncate", "", TRAIN | EVAL | ENCODING, FLAG, AT(truncate), 0, 0,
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
     "held-out records to measure the loss and accuracy on"},
    {"save-every", "N", TRAIN, INTEGER, AT(save_every), 1, INT_MAX, "steps (every 15 minutes)"},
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
    {"batch-size", "ROWS", ENCODING, INTEGER, AT(batch_size), 1, INT_MAX,
     "most records in a step (no limit)"},
    {"batch-tokens", "N", ENCODING, INTEGER, AT(batch_tokens), 1, INT_MAX,
     "most tokens in a step (1024, or 256 for each thread)"},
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

/* GGUF's types are left out, since Pliant cannot round to them. */
void options_list_weight_choices(void) {
    for (pli_quantization each = 1; pli_quantization_name(each); each++) {
        pli_quantization_info info = {.size = sizeof info};
        size_t length = strlen(weight_choices);
        if (pli_quantization_get_info(each, &info) == PLI_OK && info.gguf_type < 0)
            snprintf(weight_choices + length, sizeof weight_choices - length, "|%s",
                     pli_quantization_name(each));
    }
}

const option *options_find(unsigned command, const char *name, size_t length) {
    for (const option *spec = options; spec < options_end; spec++)
        if ((spec->commands & command) && strlen(spec->name) == length &&
            strncmp(spec->name, name, length) == 0)
            return spec;
    return NULL;
}

void options_print_help(unsigned command, FILE *out) {
    enum { COLUMN = 30 };
    for (const option *spec = options; spec < options_end; spec++)
        if (spec->commands & command)
            fprintf(out, "  --%s %-*s %s\n", spec->name, COLUMN - (int)strlen(spec->name),
                    spec->value, spec->help);
}
