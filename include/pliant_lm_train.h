/* Fine-tuning, training from scratch, and reinforcement learning. Part of pliant_lm.h. */
#ifndef PLIANT_LM_TRAIN_H
#define PLIANT_LM_TRAIN_H

#include "pliant_lm_generate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Training --------------------------------------------------------------------------------
 *
 * Trains the model's adapter if it has one, and else all its weights, which become f32. They are
 * updated in place, so a callback may generate, score or save. Every token of a record but the
 * first is a target, except in a prompt; a text or a completion gets an EOS as its last target. A
 * chat's targets are the assistant's turns. Under an adapter, quantised weights stay packed.
 *
 * For a classifier or an embedder, each record is one target. docs/reference/fine-tuning.md has
 * their rules. */

typedef enum {
    /* An embedder if the first record has a "positive". Else a language model if the model is one,
     * a classifier if the record has a label, and an embedder if it is a pair. */
    PLI_TRAIN_AUTO,
    PLI_TRAIN_LANGUAGE_MODEL,
    PLI_TRAIN_CLASSIFIER, /* a model with no such head gets one, for the labels of the data */
    PLI_TRAIN_EMBEDDER,   /* sentence-transformers' MultipleNegativesRankingLoss */
} pli_train_task;

/* A classifier's loss, as transformers' problem_type names it. */
typedef enum {
    PLI_PROBLEM_AUTO,         /* the model's, or else by the labels */
    PLI_PROBLEM_SINGLE_LABEL, /* cross-entropy */
    PLI_PROBLEM_MULTI_LABEL,  /* binary cross-entropy for each label */
    PLI_PROBLEM_REGRESSION,   /* squared error */
} pli_problem_type;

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
    int64_t tokens;        /* a language model's targets, and else the same as record_tokens */
    int64_t record_tokens; /* all tokens of the step's records */
    double seconds;        /* not counting compiles */
    int64_t targets;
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

    pli_train_task task;
    pli_problem_type problem_type; /* of a classifier */

    /* These three are an embedder's. The cosines are multiplied by `scale`; default 20. The prompts
     * go before anchors and before the other texts; default: the folder's. "" is no prompt. */
    double scale;
    const char *query_prompt, *document_prompt;

    /* Follows on_evaluation where the task has an accuracy, as all have but language models and
     * regression. It is the share of the records that get the right label, labels or positive. */
    pli_status (*on_accuracy)(void *context, int64_t step, double accuracy);

    /* Gives a pli_trainer the dropout of config.json and of the adapter, as pli_train always has.
     */
    bool model_dropout;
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
    const char *isa, *compute;                   /* as in pli_model_info */
    double initial_eval_accuracy, eval_accuracy; /* NaN if not measured */
} pli_train_summary;

/* Reads and checks every record before it changes the model or any file. A run that fails later
 * saves the steps that it took. One that diverges fails and saves no more, and the model in memory
 * is then of no use. `summary` may be NULL. */
PLI_API pli_status pli_train(pli_model *model, pli_data *data, const pli_train_options *options,
                             pli_train_summary *summary);

/* The `note` of the run that is saved in a folder, or "", for pli_text_free: what a program needs
 * to open the model and the data as before. `has_adapter` may be NULL. */
PLI_API char *pli_train_note(const char *folder, bool *has_adapter);

/* ---- Trainers: a step at a time, on any loss -------------------------------------------------
 *
 * A trainer keeps a language model's optimizer and programs between steps, and the model generates
 * and scores with each update at once. On the CPU, its log-probabilities have the bits that
 * generating and scoring give. One call at a time, the model's own included. With a communicator
 * each call is collective, and every rank gives the same arguments. docs/reference/trainer.md has
 * the rules. */

typedef struct pli_trainer pli_trainer;

/* Takes pli_train's options, but refuses those about passing over a data set, such as `epochs`.
 * There is no dropout unless it is asked for. Free the trainer before the model. */
PLI_API pli_trainer *pli_trainer_new(pli_model *model, const pli_train_options *options);
PLI_API void pli_trainer_free(pli_trainer *trainer);

/* Values for each token but the first of each record. Record r has those from offsets[r] up to
 * offsets[r + 1]. */
typedef struct {
    int64_t records;
    const int64_t *offsets;
    const float *logprobs;
    const bool *targets; /* false in a prompt, and where a mask leaves a token out */
} pli_record_logprobs;

/* A weight for each token of a record but the first. NULL values are all 1. */
typedef struct {
    const float *values;
    size_t count;
} pli_token_weights;

typedef struct {
    size_t size;

    /* One item for each record. The loss is the mean, over the step's targets, of weight times
     * cross-entropy. Default: every weight is 1. */
    const pli_token_weights *weights;
    size_t weight_count;

    /* Or else the caller's own loss. It sets *value, and the value's derivative by each
     * log-probability in `gradient`, which starts as zeros. A status other than PLI_OK ends the
     * call with no update. */
    pli_status (*loss)(void *context, const pli_record_logprobs *records, double *value,
                       float *gradient);
    void *loss_context;

    pli_optional_real learning_rate; /* of this step, in place of the schedule's */
} pli_trainer_step_options;

/* Pliant owns it, and later releases may add fields. */
typedef struct {
    const pli_train_progress *progress; /* its `steps` is 0 unless the options set it */
    const pli_record_logprobs *records; /* from before the update */
} pli_trainer_result;

/* One update from all the records of `data`, which run `batch_size` at a time. `result` may be
 * NULL, and is valid until the trainer's next call. */
PLI_API pli_status pli_trainer_step(pli_trainer *trainer, pli_data *data,
                                    const pli_trainer_step_options *options,
                                    const pli_trainer_result **result);

typedef enum {
    PLI_POLICY_CURRENT,
    PLI_POLICY_REFERENCE, /* the model with its adapter off */
} pli_policy;

/* Scores records as a step would, with no dropout and no update. *logprobs is valid until the
 * trainer's next call. */
PLI_API pli_status pli_trainer_logprobs(pli_trainer *trainer, pli_data *data, pli_policy policy,
                                        const pli_record_logprobs **logprobs);

/* Writes what pli_train does, for a trainer with `resume` to go on from. `folder` becomes the
 * trainer's own, and NULL is the one that it has. */
PLI_API pli_status pli_trainer_save(pli_trainer *trainer, const char *folder);

/* How many steps it has taken, resumed ones included. */
PLI_API int64_t pli_trainer_steps(const pli_trainer *trainer);

#ifdef __cplusplus
}
#endif
#endif
