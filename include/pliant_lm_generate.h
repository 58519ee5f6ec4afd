/* Generating and scoring with a decoder. Part of pliant_lm.h. */
#ifndef PLIANT_LM_GENERATE_H
#define PLIANT_LM_GENERATE_H

#include "pliant_lm_data.h"
#include "pliant_lm_model.h"

#ifdef __cplusplus
extern "C" {
#endif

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
    int64_t draft_tokens, accepted_tokens; /* that speculation proposed, and that were right */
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
    int32_t id;
    float logprob;
} pli_top_logprob;

/* Natural logs of tokens' probabilities under the model's own logits, before any penalty, bias,
 * ban, mask or temperature. They have the bits that pli_score gives. */
typedef struct {
    size_t count; /* 0 unless they were asked for */
    const float *values;
    int top_count;
    const pli_top_logprob *top; /* [count, top_count]: the likeliest in each place, best first */
} pli_logprobs;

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
    pli_logprobs logprobs;        /* of `ids` */
    pli_logprobs prompt_logprobs; /* of each token of the prompt but the first; sequence 0 only */
    int64_t cached_tokens;        /* of the prompt, that came from the prefix cache */
} pli_generation;

#define PLI_MAX_BEAMS 1024
#define PLI_MAX_SEQUENCES 65536
#define PLI_MAX_TOP_LOGPROBS 128
#define PLI_MAX_DRAFT_TOKENS 32

typedef struct {
    int32_t id;
    float bias; /* added to its logit; -INFINITY bans it */
} pli_logit_bias;

/* What a token mask is asked before each token of a sequence, in order, and only once. */
typedef struct {
    int64_t request; /* or the index of the record */
    int sequence;
    const int32_t *ids; /* the new tokens so far */
    size_t count;
    int vocabulary;
    /* Token i may come next if bit i % 32 of mask[i / 32] is set, as all are at first. This is the
     * layout of llguidance and XGrammar. */
    uint32_t *mask;
} pli_mask_query;

/* When a beam search that has as many results as beams is over, as in transformers. */
typedef enum {
    PLI_EARLY_STOPPING_DEFAULT,
    PLI_EARLY_STOPPING_FALSE, /* when no live beam is better at its present length */
    PLI_EARLY_STOPPING_TRUE,  /* at once */
    PLI_EARLY_STOPPING_NEVER, /* when no live beam can become better */
} pli_early_stopping;

typedef struct pli_adapter pli_adapter; /* see pli_generator_load_adapter */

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

    const pli_tokens *end_tokens;   /* one list, in place of the model's eos_token_id */
    const pli_tokens *shown_tokens; /* one list of special tokens whose text is kept */
    const pli_adapter *adapter;     /* one of the generator's; default: the model alone */

    /* A beam search refuses all that follow, up to token_mask. */

    /* Subtracted from the logit of a token that was generated before: once, and for each time. */
    double presence_penalty, frequency_penalty;
    const pli_logit_bias *logit_bias;
    int logit_bias_count;
    int top_logprobs; /* how many alternatives come with each log-probability */
    bool logprobs;
    bool prompt_logprobs; /* the prompt is then computed whole, whatever is cached */

    /* Clears the bits of the tokens that may not come next. Another status than PLI_OK ends the
     * request with pli_last_error(). It must not use the generator or the model. */
    pli_status (*token_mask)(void *context, const pli_mask_query *query);
    void *token_mask_context;

    /* A prefix is shared only among requests with the same salt, or among those with none. */
    const char *cache_salt;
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

    /* Speculation, as in pli_generator_options. */
    pli_model *draft_model;
    bool prompt_lookup;
    int max_draft_tokens;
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

    /* The most that the KV cache's rows hold, the prefix cache included; default: no limit. The
     * default context is lowered to what fits. Requests wait for room, and the youngest is
     * preempted when it runs out. */
    int64_t cache_bytes;
    /* The most that the prefix cache adds to the peak of the running requests, though the latest
     * prefix is always kept. Default: 1 GiB, or with cache_bytes, all that is free. */
    pli_optional_int prefix_cache_bytes;

    /* Speculative decoding changes no result. It guesses the next tokens with a smaller model that
     * has the same tokenizer, or else by looking the latest ones up in the sequence itself. The
     * draft model, like the model, does nothing else meanwhile. */
    pli_model *draft_model;
    bool prompt_lookup;
    int max_draft_tokens; /* for a sequence in one step; default 16 */
} pli_generator_options;

/* Until the generator is freed, which must be before the model is, the model does nothing else,
 * except that a pli_trainer may update it between steps. The prefix cache is then dropped, and the
 * running requests are computed anew. */
PLI_API pli_generator *pli_generator_new(pli_model *model, const pli_generator_options *options);
PLI_API void pli_generator_free(pli_generator *generator);

/* Loads a LoRA adapter's folder beside the model, which must have none of its own, for requests to
 * name. It compiles now, shares the model's weights, and lasts as long as the generator. A request
 * gets what pli_model_load_adapter would give it. An adapter that changes the model's task or the
 * size of its vocabulary is refused. */
PLI_API const pli_adapter *pli_generator_load_adapter(pli_generator *generator, const char *folder);

/* The tokenizer and chat template of the adapter's folder, or else as pli_model_tokenizer. */
PLI_API const pli_tokenizer *pli_adapter_tokenizer(const pli_adapter *adapter);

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

    pli_logprobs logprobs;        /* of this update's `ids` */
    pli_logprobs prompt_logprobs; /* all of them, in the request's first update */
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
    int64_t draft_tokens, accepted_tokens; /* and these two */

    int64_t context;
    int64_t prompt_tokens, generated_tokens; /* of all sequences that have begun to run */
    int64_t cache_bytes, cache_limit;        /* what the rows hold now, and the option */
    int64_t cached_prefixes;                 /* how many the prefix cache has now */
    int64_t evictions, preemptions;          /* of prefixes, and of sequences */
} pli_generator_info;

PLI_API pli_status pli_generator_get_info(const pli_generator *generator, pli_generator_info *info);

#ifdef __cplusplus
}
#endif
#endif
