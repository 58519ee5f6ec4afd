/* Language models: Hugging Face folders, GGUF files, tokenizers, generation, scoring and training.
 * Link pliant_lm. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_LM_H
#define PLIANT_LM_H

#include "pliant_deploy.h"
#include "pliant_explain.h"
#include "pliant_nn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Finding a model ------------------------------------------------------------------------- */

typedef struct {
    size_t size;
    const char *revision; /* a branch, tag or commit; default "main" */
    bool skip_weights;    /* fetch only the configuration and the tokenizer */
    /* Called as a file downloads, the last time with done == total. */
    void (*progress)(void *context, const char *file, int64_t done, int64_t total);
    void *progress_context;
} pli_hub_options;

/* The path of a model: `name` itself if it is a folder or a GGUF file, else that hub model in the
 * standard cache, downloaded as needed. ORG/NAME:Q4_K_M gives a GGUF file, and an adapter's name
 * the adapter's folder. Free the path with pli_text_free. */
PLI_API char *pli_hub_resolve(const char *name, const pli_hub_options *options);

/* ---- What becomes of the fields in other tools' files ---------------------------------------- */

typedef enum { PLI_FIELD_HONOURED, PLI_FIELD_REFUSED, PLI_FIELD_NO_EFFECT } pli_field_use;

typedef struct {
    const char *name; /* it may have wildcards, and the first row that matches a key decides */
    pli_field_use use;
    const char *note; /* what it does, or why it has no effect */
    /* The families or ways of decoding that the row is for, separated by spaces. NULL is all. */
    const char *scope;
    /* A refused field may still be null or empty, or have one of these space-separated values, as
     * in "1 none true". NULL stands for "false". */
    const char *harmless;
} pli_file_field;

/* The rows of all tables, from index 0, and NULL after the last. *table, if not NULL, is set to
 * "config", "generation", "tokenizer", "adapter", "record" or "message". */
PLI_API const pli_file_field *pli_file_field_at(size_t index, const char **table);

/* ---- Tokenizers ------------------------------------------------------------------------------ */

/* Any number of threads may use one at once. */
typedef struct pli_tokenizer pli_tokenizer;

/* A growing list of token ids. Start it as {0}. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} pli_tokens;

PLI_API pli_status pli_tokens_append(pli_tokens *tokens, const int32_t *ids, size_t count);
PLI_API void pli_tokens_free(pli_tokens *tokens);

/* `path` is a tokenizer.json, a folder that holds one, an adapter's folder, or a GGUF file. */
PLI_API pli_tokenizer *pli_tokenizer_load(const char *path);

/* The tokenizer that the model at `path` has under the adapter in the folder `adapter`, whose own
 * files come first. `adapter` may be NULL. */
PLI_API pli_tokenizer *pli_tokenizer_load_adapted(const char *path, const char *adapter);

/* A tokenizer from the file's bytes. `name` is for messages. */
PLI_API pli_tokenizer *pli_tokenizer_load_bytes(const char *name, const void *bytes, size_t length);

PLI_API void pli_tokenizer_free(pli_tokenizer *tokenizer);

/* Appends the ids of UTF-8 text. `post_process` adds what the file asks for, such as BOS. */
PLI_API pli_status pli_tokenizer_encode(const pli_tokenizer *tokenizer, const char *text,
                                        size_t length, bool post_process, pli_tokens *tokens);

/* The text of a chat, by the template that came with the tokenizer; encode it with no
 * post-processing. `json` is {"messages": [{"role": "user", "content": "Hi"}]}, with any other
 * variables of the template, such as "tools". `generation_prompt` opens a turn of the assistant.
 * `length` may be NULL. Free the text with pli_text_free. */
PLI_API char *pli_tokenizer_render_chat(const pli_tokenizer *tokenizer, const char *json,
                                        bool generation_prompt, size_t *length);

/* Turns ids into text as they arrive, holding back bytes until they make whole characters. Special
 * tokens and ids beyond the vocabulary give no text. Its tokenizer must outlive it. One call at a
 * time. */
typedef struct pli_detokenizer pli_detokenizer;

PLI_API pli_detokenizer *pli_detokenizer_new(const pli_tokenizer *tokenizer);
PLI_API void pli_detokenizer_free(pli_detokenizer *detokenizer);

/* From now on, special tokens give their text too. */
PLI_API void pli_detokenizer_keep_special(pli_detokenizer *detokenizer);

/* Each gives the text that is new, valid UTF-8 and NUL-terminated, until the next call. Finishing
 * turns what was held back into U+FFFD. */
PLI_API pli_status pli_detokenizer_push(pli_detokenizer *detokenizer, int32_t id, const char **text,
                                        size_t *length);
PLI_API pli_status pli_detokenizer_finish(pli_detokenizer *detokenizer, const char **text,
                                          size_t *length);

/* ---- Data: the records to generate from, score, tokenize or train on ------------------------- */

/* A sequence of records, read once, in order. One call at a time. */
typedef struct pli_data pli_data;

typedef enum {
    PLI_DATA_DEFAULT, /* by the file's name, else by how it starts */
    PLI_DATA_JSON,    /* JSON Lines, or a list */
    PLI_DATA_TEXT,    /* a record a line */
    PLI_DATA_CSV,     /* with a header, which shows the separator */
    PLI_DATA_TSV,
    PLI_DATA_PARQUET,  /* which needs DuckDB's library */
    PLI_DATA_UNQUOTED, /* as CSV or TSV, but quotes are ordinary text */
} pli_data_format;

typedef struct {
    size_t size;
    pli_data_format format;
    /* The columns or fields to read, if they have other names than below: "body" for a text,
     * "question,answer" for a prompt and its completion, or pairs such as "messages=dialog". */
    const char *columns;
    /* The encoding of text with no byte-order mark, as iconv names it: "windows-1252". NULL is
     * UTF-8. */
    const char *encoding;
    bool mix_splits; /* allow paths of different splits, such as train and test */
} pli_data_options;

/* Reads a file, which gzip or zstd may have compressed, or a folder of shards, as the records are
 * needed; "-" is standard input. A record is {"text": ...}, {"ids": [...]}, {"prompt": ...,
 * "completion": ...} or {"messages": [...]}, or a row with such columns, or has one of the other
 * layouts in docs/reference/records.md. */
PLI_API pli_data *pli_data_open(const char *path, const pli_data_options *options);

/* Reads several files, or folders of them, one after another. */
PLI_API pli_data *pli_data_open_files(const char *const *paths, size_t count,
                                      const pli_data_options *options);

/* Records in memory: none at first, then a copy of each one added. */
PLI_API pli_data *pli_data_new(void);
PLI_API pli_status pli_data_add_text(pli_data *data, const char *text, size_t length);
PLI_API pli_status pli_data_add_ids(pli_data *data, const int32_t *ids, size_t count);
PLI_API pli_status pli_data_add_completion(pli_data *data, const char *prompt, size_t prompt_length,
                                           const char *completion, size_t completion_length);

/* Any record, as a line of JSON Lines. */
PLI_API pli_status pli_data_add_json(pli_data *data, const char *json, size_t length);

/* Chooses the fields of such records to read, as pli_data_options.columns does for a file. */
PLI_API pli_status pli_data_set_columns(pli_data *data, const char *columns);

typedef struct {
    size_t size;
    const char *system;    /* the system message for each chat that has none of its own */
    const char *variables; /* for the template, as in "{\"enable_thinking\": false}" */
} pli_chat_options;

/* Makes each text or prompt a turn of the user, and a completion the assistant's answer. Records
 * with messages are chats even without this. */
PLI_API pli_status pli_data_set_chat(pli_data *data, const pli_chat_options *options);

/* Training refuses a chat if the template leaves out part of a turn to learn, such as its
 * reasoning, or writes no end-of-turn token. After this call it accepts whatever the template
 * writes. */
PLI_API pli_status pli_data_take_template_as_is(pli_data *data);

PLI_API void pli_data_free(pli_data *data);

typedef enum {
    PLI_RECORD_TEXT,
    PLI_RECORD_IDS,
    PLI_RECORD_PROMPT,     /* with no completion */
    PLI_RECORD_COMPLETION, /* after its prompt */
    PLI_RECORD_CHAT,
} pli_record_kind;

/* Pliant owns records, results and reports of progress, and later releases may add fields. */
typedef struct {
    int64_t index; /* from 0 */
    const int32_t *ids;
    size_t count;
    size_t prompt_count; /* the ids before the completion, or all of them */
    pli_record_kind kind;
    const char *file;    /* NULL for a record in memory; it lasts as long as the data */
    int64_t line;        /* on which it begins, from 1; in Parquet, its row */
    const bool *targets; /* for each id, from pli_data_next_with_targets; otherwise NULL */
} pli_record;

/* Sets *record to the next one, valid until the next call, or to NULL at the end. `tokenizer` may
 * be NULL if no record is text. */
PLI_API pli_status pli_data_next(pli_data *data, const pli_tokenizer *tokenizer,
                                 const pli_record **record);

/* The next record as training takes it, before any truncation: with the EOS that training appends,
 * and with `targets`. Each sequence of a packed row is a record. */
PLI_API pli_status pli_data_next_with_targets(pli_data *data, const pli_tokenizer *tokenizer,
                                              const pli_record **record);

/* ---- Models ---------------------------------------------------------------------------------- */

/* Weights, one compiled program, threads and a KV cache. One call at a time. */
typedef struct pli_model pli_model;

typedef struct {
    const char *name; /* within a model's folder, such as "config.json" */
    const void *bytes;
    size_t length;
} pli_file;

typedef struct {
    size_t size;
    pli_dtype weights; /* f32, bf16 or f16; default: as stored */
    pli_dtype kv;      /* the same for cached keys and values; default: the weights' dtype */
    int threads;       /* default: as for a runner */
    const pli_compile_options *compile;
    bool from_scratch; /* read no weights: start them at random, as transformers does */
    uint64_t seed;     /* for from_scratch */

    /* Rounds the matrices to int8 or int4. `weights` is then for the tensors that stay floats. With
     * quantised weights, from here or from the files, `kv` is f16 by default. */
    pli_quantization quantization;

    /* The folder's files in memory, which are needed only while it loads. No file is then opened,
     * and the folder is just a name in messages. Such a model cannot be saved. */
    const pli_file *files;
    int file_count;
    int : 32; /* programs built with a shorter struct may leave this unset */

    /* How activations are rounded: see docs/reference/precision.md. The default rounds them to int8
     * for quantised weights, and to bf16 for bf16 weights if the CPU has a matrix unit. */
    pli_compute compute;
} pli_model_options;

/* Loads a Hugging Face folder, a GGUF file or what pli_convert wrote, such as pli_hub_resolve
 * gives. An adapter in the folder is applied to the model beside it, or else to the one that it
 * names. */
PLI_API pli_model *pli_model_load(const char *folder, const pli_model_options *options);
PLI_API void pli_model_free(pli_model *model);

/* Compiles the program that generates and scores, which the first such call does otherwise. */
PLI_API pli_status pli_model_prepare(pli_model *model);

/* Writes the weights as they are now, the configuration and the tokenizer's files to a folder, made
 * if need be, that transformers loads. Of a model with an adapter it writes the adapter, for peft.
 * Each file is replaced whole or not at all. A folder with a model's or an adapter's files is
 * refused, unless this pli_model saved them, or they are the adapter that it has loaded.
 * Quantised weights that it writes become f32 first. */
PLI_API pli_status pli_model_save(pli_model *model, const char *folder);

/* The same, but another model or adapter in the folder is replaced, with its shards and tokenizer.
 * Other files stay. The folder that the model came from and the hub's cache are still refused. */
PLI_API pli_status pli_model_save_over(pli_model *model, const char *folder);

/* Loads `source` with these options, and saves it as it is then held, to load with the same bits.
 * Quantised weights stay packed, in files that only Pliant reads. `folder` must be new or empty,
 * and gets the whole model or none. */
PLI_API pli_status pli_convert(const char *source, const char *folder,
                               const pli_model_options *options);

/* Whether writing to `path` would change the model or adapter at `model`, whatever links lead
 * there. `with_base` adds the model that an adapter names. */
PLI_API bool pli_model_has_file(const char *model, const char *path, bool with_base);

/* The folder's tokenizer, which the model owns. NULL if it has none that Pliant can use. */
PLI_API const pli_tokenizer *pli_model_tokenizer(const pli_model *model);

typedef struct {
    size_t size;
    const char *family; /* the configuration's model_type */
    int64_t vocabulary, context, parameters;
    pli_dtype weights, kv;
    int threads;
    int64_t weight_bytes, cache_bytes, scratch_bytes; /* as they are now */
    int64_t adapter_parameters;
    pli_quantization quantization; /* of most of the linear layers */
    const char *isa;               /* as pli_isa gives it, or "cuda" */
    const char *compute;           /* "f32", "bf16" or "int8": the linear layers' activations */
} pli_model_info;

PLI_API pli_status pli_model_get_info(const pli_model *model, pli_model_info *info);

/* ---- Deploying and explaining a model -------------------------------------------------------- */

/* pli_export, of the program that generates and scores. It holds no weights. */
PLI_API pli_status pli_model_export(pli_model *model, const char *path,
                                    const pli_export_options *options);

/* Generates and scores with such an export, so that nothing compiles. One that was made for another
 * configuration or other dtypes is refused. The model takes ownership of the program even then.
 * With PLI_COMPUTE_AUTO it also adopts the arithmetic that the export was made with. NULL passes on
 * the latest error: pli_model_use_program(model, pli_program_load(path)). */
PLI_API pli_status pli_model_use_program(pli_model *model, pli_program *program);

/* That program's graph, for pli_explain. The caller frees it. */
PLI_API pli_graph *pli_model_graph(pli_model *model);

typedef struct {
    size_t size;
    int64_t rows, length; /* records at once, and the tokens of each, new ones included */
    int chunk;            /* as for pli_generate */
} pli_model_sizes;

/* What generating needs at its peak. The states are the weights and the cache's live pages. */
PLI_API pli_status pli_model_memory(pli_model *model, const pli_model_sizes *sizes,
                                    pli_memory_need *need);

/* Sets `rows` or `length`, whichever is 0, to the largest with a total of at most `budget` bytes.
 */
PLI_API pli_status pli_model_fit(pli_model *model, int64_t budget, pli_model_sizes *sizes);

/* ---- LoRA adapters ---------------------------------------------------------------------------
 *
 * A model has at most one. Adding, loading or merging it makes the next generation compile. */

typedef struct {
    size_t size;
    int rank;     /* default 8 */
    double alpha; /* default: the rank */
    /* Suffixes of the names of linear layers, embeddings or the head, as in "q_proj,mlp.up_proj".
     * Default: "all-linear", which is the blocks' linear layers. */
    const char *targets;
    uint64_t seed;
    double dropout; /* in training, on the input of each linear layer's adapter */
    /* Modules of which the adapter trains a whole copy, as in "lm_head,norm". Default: none. */
    const char *modules_to_save;
    /* A tied embedding and head share one copy, or one pair of factors, if either is named. */
    bool ensure_weight_tying;
} pli_adapter_options;

/* A new adapter, which changes no result until it is trained. */
PLI_API pli_status pli_model_add_adapter(pli_model *model, const pli_adapter_options *options);

/* Loads an adapter that peft or pli_model_save wrote. The folder's tokenizer, chat template and
 * generation settings replace the model's, so ask pli_model_tokenizer again. The old one stays
 * valid. */
PLI_API pli_status pli_model_load_adapter(pli_model *model, const char *folder);

/* Makes the weights f32, quantised ones too, adds the adapter to them, and removes it. A tied head
 * is untied if the adapter changes it and the embedding differently. */
PLI_API pli_status pli_model_merge_adapter(pli_model *model);

/* As pli_convert, with an adapter merged in: that of `source`, or `adapter` if it is not NULL. The
 * sums are f32, unless the options name a format to round them to. */
PLI_API pli_status pli_merge(const char *source, const char *adapter, const char *folder,
                             const pli_model_options *options);

/* ---- Generating and scoring ------------------------------------------------------------------
 *
 * Both run many records at once, and give results in the order of the records. No result depends
 * on batch_size, chunk or threads. A record that is refused ends the call, after the results of
 * those before it. A callback ends the call by returning another status than PLI_OK. */

/* What one call did. The time of a step that did both kinds of work is shared out by tokens. */
typedef struct {
    size_t size;
    int64_t records;
    int64_t prefill_tokens; /* given tokens that were run: a shared prefix counts once */
    int64_t decode_tokens;  /* generated tokens that were run: all but the last of each record */
    double prefill_seconds, decode_seconds;
} pli_throughput;

/* An option for which zero is a value, not the default: `.temperature = PLI_SET(0)`. */
typedef struct {
    bool set;
    int64_t value;
} pli_optional_int;

typedef struct {
    bool set;
    double value;
} pli_optional_real;

#define PLI_SET(value) \
    { true, (value) }

typedef enum {
    PLI_STOP_EOS,     /* an end-of-sequence token */
    PLI_STOP_TEXT,    /* a stop string */
    PLI_STOP_LENGTH,  /* max_tokens */
    PLI_STOP_CONTEXT, /* the prompt and the new tokens fill the context */
} pli_stop_reason;

/* "eos", "text", "length" or "context". */
PLI_API const char *pli_stop_reason_name(pli_stop_reason reason);

typedef struct {
    int64_t index;      /* of the record */
    const int32_t *ids; /* the new tokens, with the one that stopped them */
    size_t count;
    const char *text; /* without special tokens or the stop string; NULL with no tokenizer */
    size_t text_length;
    pli_stop_reason stop;
    uint64_t seed; /* if sampled, the seed that reproduces these tokens from the prompt alone */
    bool sampled;
    int sequence, sequences; /* which of the record's results this is, from 0, and of how many */
    const char *file;        /* these two as in pli_record */
    int64_t line;
} pli_generation;

#define PLI_MAX_BEAMS 1024
#define PLI_MAX_SEQUENCES 65536

/* When a beam search that has as many results as beams is over, as in transformers. */
typedef enum {
    PLI_EARLY_STOPPING_DEFAULT,
    PLI_EARLY_STOPPING_FALSE, /* when no live beam is better at its present length */
    PLI_EARLY_STOPPING_TRUE,  /* at once */
    PLI_EARLY_STOPPING_NEVER, /* when no live beam can become better */
} pli_early_stopping;

/* How to continue a prompt (docs/reference/generating.md). An unset field follows the model's
 * generation_config.json, else the default here. Lists are copied; an empty one means none. */
typedef struct {
    size_t size;
    pli_optional_int max_tokens;          /* 128 */
    pli_optional_real repetition_penalty; /* 1, which is none */

    /* Greedy, unless the file or one of these three, min_p or typical_p asks for sampling. */
    pli_optional_real temperature; /* 1 when sampling; 0 is greedy */
    pli_optional_int top_k;        /* 50; 0 keeps every token */
    pli_optional_real top_p;       /* 1 */

    const char *const *stops; /* stop strings; none */
    int stop_count;
    bool ignore_eos;
    uint64_t seed; /* sequence j uses seed + j; 0 asks for a new seed, unless has_seed is set */

    /* Above 1, a beam search, which does not sample, and gives its results all at once. */
    int beams;

    pli_optional_real min_p;               /* 0 */
    pli_optional_real typical_p;           /* 1 */
    pli_optional_int min_tokens;           /* new ones before an end token may come; 0 */
    pli_optional_int no_repeat_ngram_size; /* 0, which is none */
    const pli_tokens *suppress_tokens;     /* one list of tokens that are never chosen */
    const pli_tokens *bad_words_ids;       /* lists of tokens that are never completed */
    int bad_word_count;
    int num_return_sequences;         /* results: samples, or the best beams; 1 */
    pli_optional_real length_penalty; /* of a search; 1 */
    pli_early_stopping early_stopping;
    bool has_seed;
} pli_request_options;

typedef struct {
    size_t size;
    int batch_size;  /* the most records run at once; default 16 */
    int chunk;       /* the most tokens of one record in a step; default 512 */
    int64_t context; /* the most tokens of a record, new ones included; default: the model's */

    /* The commonest of pli_request_options. Those that are set override `request`. */
    pli_optional_int max_tokens;
    pli_optional_real repetition_penalty, temperature;
    pli_optional_int top_k;
    pli_optional_real top_p;
    const char *const *stops;
    int stop_count;
    bool ignore_eos;
    uint64_t seed; /* result i of the call uses seed + i; 0 asks for a new seed */
    int beams;

    /* A record's text piece by piece, in whole characters, and then its result; and so on for
     * each of its sequences. Either callback may be NULL. What they receive is valid until they
     * return. */
    pli_status (*on_text)(void *context, int64_t index, const char *text, size_t length);
    pli_status (*on_result)(void *context, const pli_generation *result);
    void *callback_context;

    const pli_request_options *request; /* for every record; may be NULL */
} pli_generate_options;

/* Continues each record's prompt, on a pli_generator. `throughput` may be NULL. */
PLI_API pli_status pli_generate(pli_model *model, pli_data *data,
                                const pli_generate_options *options, pli_throughput *throughput);

typedef struct {
    int64_t index;
    const float *logprobs; /* the natural log of the probability of each token but the first */
    size_t count;
    const char *file; /* these two as in pli_record */
    int64_t line;
} pli_scores;

typedef struct {
    size_t size;
    int batch_size, chunk; /* these three as for pli_generate */
    int64_t context;
    pli_status (*on_result)(void *context, const pli_scores *result);
    void *callback_context;
} pli_score_options;

PLI_API pli_status pli_score(pli_model *model, pli_data *data, const pli_score_options *options,
                             pli_throughput *throughput);

typedef struct {
    int64_t index;
    const char *file; /* these two as in pli_record */
    int64_t line;
    int64_t targets;
    double loss; /* their mean; NaN with none */
} pli_record_loss;

typedef struct {
    size_t size;
    int batch_size, chunk; /* these three as for pli_generate */
    int64_t context;
    bool truncate; /* cut a longer record's end off, and do not refuse it */
    pli_status (*on_result)(void *context, const pli_record_loss *result); /* may be NULL */
    void *callback_context;
} pli_evaluate_options;

typedef struct {
    size_t size;
    int64_t targets, truncated_records;
    double loss, perplexity; /* the mean over all targets, and its exponential */
} pli_evaluation;

/* The loss of the tokens that pli_train would take as targets. Data with none is refused. */
PLI_API pli_status pli_evaluate(pli_model *model, pli_data *data,
                                const pli_evaluate_options *options, pli_evaluation *evaluation,
                                pli_throughput *throughput);

/* ---- A continuous batch, for servers ---------------------------------------------------------
 *
 * Requests join and leave between steps, and a prefix that they have in common is computed once.
 * A request's tokens do not depend on the others. One call at a time.
 *
 *     pli_generator_submit(generator, ids, count, &options, &request);    at any time
 *     pli_generator_step(generator);
 *     while ((update = pli_generator_next_update(generator))) ... */

typedef struct pli_generator pli_generator;

typedef struct {
    size_t size;
    int batch_size, chunk; /* these three as for pli_generate; further requests wait in order */
    int64_t context;
} pli_generator_options;

/* Until the generator is freed, which must be before the model is, the model does nothing else. */
PLI_API pli_generator *pli_generator_new(pli_model *model, const pli_generator_options *options);
PLI_API void pli_generator_free(pli_generator *generator);

/* Copies a prompt, and runs nothing. Requests are numbered from 0; `request` may be NULL. */
PLI_API pli_status pli_generator_submit(pli_generator *generator, const int32_t *ids, size_t count,
                                        const pli_request_options *options, int64_t *request);

/* One call of the model, if any request is unfinished: a token for each that is decoding, and a
 * chunk of the prompts. A step that fails may be retried. */
PLI_API pli_status pli_generator_step(pli_generator *generator);

/* Forgets a request, which gives no more updates. It is refused once it has given its last. */
PLI_API pli_status pli_generator_cancel(pli_generator *generator, int64_t request);

typedef struct {
    int64_t request;
    const int32_t *ids; /* the tokens that are new since its previous update */
    size_t count;
    const char *text; /* likewise, in whole characters, with no NUL at the end */
    size_t text_length;

    /* The last update of each sequence has a result or an error. A failure ends only its own
     * request. */
    const pli_generation *result;
    const char *error;
    pli_status status;
    int64_t sequence; /* from 0: a request's updates are for one sequence after another */
} pli_request_update;

/* The next update of the oldest request that has one, or NULL. It is valid until the generator's
 * next call. */
PLI_API const pli_request_update *pli_generator_next_update(pli_generator *generator);

typedef struct {
    size_t size;
    int running, waiting;  /* sequences and beam searches; if both are 0, a step does nothing */
    int64_t shared_tokens; /* prompt tokens that came from the prefix cache */
    int64_t prefill_tokens, decode_tokens; /* these four as in pli_throughput */
    double prefill_seconds, decode_seconds;
} pli_generator_info;

PLI_API pli_status pli_generator_get_info(const pli_generator *generator, pli_generator_info *info);

/* ---- Training --------------------------------------------------------------------------------
 *
 * Trains the model's adapter if it has one, and else all its weights, which become f32. They are
 * updated in place, so a callback may generate, score or save. Every token of a record but the
 * first is a target, except in a prompt; a text or a completion gets an EOS as its last target. A
 * chat's targets are the assistant's turns. Under an adapter, quantised weights stay packed. */

/* After the warm-up, the linear and cosine rates fall to zero at the end of the last step. */
typedef enum { PLI_SCHEDULE_CONSTANT, PLI_SCHEDULE_LINEAR, PLI_SCHEDULE_COSINE } pli_schedule;

typedef enum {
    PLI_BATCHING_RAGGED,  /* no padding, and one program */
    PLI_BATCHING_BUCKETS, /* rows padded to a bucket, with a program for each; the same losses */
} pli_batching;

typedef struct {
    int64_t step, steps; /* this one, from 1, and the last */
    pli_step_outcome outcome;
    double loss; /* the mean over the step's targets, before the update; NaN with none */
    double learning_rate, gradient_norm;
    int64_t tokens;        /* targets */
    int64_t record_tokens; /* all tokens of the step's records */
    double seconds;        /* not counting compiles */
} pli_train_progress;

/* The options for which zero is a value. When a run resumes, a zero means "as before" unless the
 * option's bit is in `given`. */
typedef enum {
    PLI_GIVEN_KEEP_ORDER = 0x1,
    PLI_GIVEN_SEED = 0x2,
    PLI_GIVEN_OPTIMIZER = 0x4,
    PLI_GIVEN_WEIGHT_DECAY = 0x8,
    PLI_GIVEN_SCHEDULE = 0x10,
    PLI_GIVEN_WARMUP = 0x20,
    PLI_GIVEN_RECOMPUTE = 0x40,
    PLI_GIVEN_BATCHING = 0x80,
    PLI_GIVEN_BUCKETS = 0x100,
    PLI_GIVEN_TRUNCATE = 0x200,
    PLI_GIVEN_MERGE = 0x400,
    PLI_GIVEN_SHARD_OPTIMIZER = 0x800,
    PLI_GIVEN_ADAPTER_DROPOUT = 0x1000,
} pli_given_option;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): released fields keep their places */
typedef struct {
    size_t size;
    pli_optional_int steps; /* in all, resumed ones included; or else: */
    int epochs;             /* default 1 */
    int batch_size;         /* records run at once; default 8 */
    int accumulate;         /* batches in a step; default 1 */
    bool keep_order;        /* do not shuffle the records for each epoch */
    uint64_t seed;          /* of shuffling and dropout */

    pli_optimizer optimizer;
    pli_optional_real learning_rate; /* 5e-5 */
    pli_optional_real clip_norm;     /* 1; 0 is off */
    pli_optional_real momentum;      /* 0.9, for PLI_SGD_MOMENTUM */
    double weight_decay;             /* of matrices only */
    pli_schedule schedule;
    int64_t warmup;            /* steps over which the rate rises from zero */
    pli_optional_real dropout; /* replaces config.json's rates; 0 turns off the adapter's too */
    bool recompute; /* keep one tensor for each block, and run blocks again for their gradients */

    pli_batching batching;
    int bucket_count;
    const int64_t *buckets; /* default: the four that pad least */
    int64_t max_length;     /* of a record; default: the model's context, or the largest bucket */
    bool truncate;          /* cut a longer record's end off, and do not refuse it */

    pli_data *held_out; /* evaluated before the first step, at each save and at the end */

    /* Receives what pli_model_save writes, and a checkpoint. NULL saves nothing. A folder that is
     * in use is refused, except to resume. */
    const char *folder;
    int64_t save_every; /* steps; default: by save_seconds, and at the end */
    bool resume;        /* from the folder's checkpoint, with its options as the defaults */
    bool merge;         /* end with pli_model_merge_adapter, and save the model, not the adapter */

    bool shard_optimizer; /* over the communicator's ranks: see pli_train_state_options */

    /* Each may be NULL. A status other than PLI_OK saves, and ends the call. */
    pli_status (*on_step)(void *context, const pli_train_progress *progress);
    pli_status (*on_evaluation)(void *context, int64_t step, double loss);
    bool (*should_stop)(void *context); /* asked between steps; true saves, and returns PLI_OK */
    void *callback_context;

    /* With several ranks the call is collective. Each gives the same model, data and options, and
     * runs its share of each batch. Callbacks are called on every rank, and if one rank asks to
     * stop, all do. Rank 0 alone writes to the folder, but all read it to resume. */
    pli_communicator *communicator;

    /* PLI_COMPUTE_BF16 is mixed precision. Default: the model's, and where that is the default too,
     * a resumed run's own. The model keeps it afterwards. */
    pli_compute compute;

    unsigned given; /* bits of pli_given_option */

    /* A new adapter to train, as from pli_model_add_adapter. A resumed run needs none: it adds the
     * saved adapter to a model that has none, and fills in any options left out here. */
    const pli_adapter_options *adapter;

    const char *note; /* any UTF-8 of the caller's, which the checkpoint keeps */

    /* Without save_every, the run saves once this long has passed since it last did. Default 900.
     */
    double save_seconds;
} pli_train_options;

typedef struct {
    size_t size;
    int64_t records, distinct_lengths;
    int64_t steps; /* taken so far, resumed ones included */
    bool stopped;  /* before the last one, by should_stop */
    /* Sums over this call's steps: see pli_train_progress. */
    int64_t tokens, record_tokens;
    double seconds;
    int64_t skipped_steps;               /* steps that made no update */
    double initial_eval_loss, eval_loss; /* NaN if not measured */
    double padding_share;
    int64_t trained_parameters;
    int64_t state_bytes; /* on this rank: weights, gradients and the optimizer's moments */
    int64_t scratch_bytes;
    int64_t optimizer_bytes; /* the moments alone */
    int ranks;
    const char *isa, *compute; /* as in pli_model_info */
} pli_train_summary;

/* Reads and checks every record before it changes the model or any file. A run that fails later
 * saves the steps that it took. One that diverges fails and saves no more, and the model in memory
 * is then of no use. `summary` may be NULL. */
PLI_API pli_status pli_train(pli_model *model, pli_data *data, const pli_train_options *options,
                             pli_train_summary *summary);

/* The `note` of the run that is saved in a folder, or "", for pli_text_free: what a program needs
 * to open the model and the data as before. `has_adapter` may be NULL. */
PLI_API char *pli_train_note(const char *folder, bool *has_adapter);

#ifdef __cplusplus
}
#endif
#endif
