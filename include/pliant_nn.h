/* Layers and training, built on pliant.h. Errors and option structs work as they do there.
 *
 *   1. Keep what is trained.   pli_train_state_new, pli_train_state_add
 *   2. Describe the loss.      pli_objective_new
 *   3. Take steps.             pli_step_cache_new, pli_train_step
 *   4. Save and resume.        pli_train_state_save, pli_train_state_load */
#ifndef PLIANT_NN_H
#define PLIANT_NN_H

#include "pliant.h"
#include "pliant_deploy.h"
#include "pliant_kv.h"
#include "pliant_ranks.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Layers: each is an ordinary graph, and passes a NULL value on --------------------------- */

/* x [..., in] times the transpose of weight [out, in], plus bias [out], which may be NULL. */
PLI_API pli_value *pli_linear(pli_value *x, pli_value *weight, pli_value *bias);

PLI_API pli_value *pli_relu(pli_value *x);
PLI_API pli_value *pli_silu(pli_value *x);
PLI_API pli_value *pli_gelu(pli_value *x);      /* the exact form, with erf */
PLI_API pli_value *pli_gelu_tanh(pli_value *x); /* the approximation that GPT-2 uses */

/* [..., classes], with a 1 where an id of [...] names the class. `classes` is a size. */
PLI_API pli_value *pli_one_hot(pli_value *ids, pli_value *classes, pli_dtype dtype);

/* -log softmax(logits)[target] for each token, and 0 for one whose target is negative. The logits
 * are [..., classes]. After a linear layer, pli_linear_cross_entropy needs far less memory. */
PLI_API pli_value *pli_cross_entropy(pli_value *logits, pli_value *targets);

/* ---- Train states ----------------------------------------------------------------------------
 *
 * A train state holds the one copy of parameters, model state, gradients, optimizer state, counters
 * and the random seed. It holds no code. One call at a time. */

typedef struct pli_train_state pli_train_state;

/* The update rules are PyTorch's. */
typedef enum { PLI_ADAMW, PLI_SGD, PLI_SGD_MOMENTUM } pli_optimizer;

typedef struct {
    size_t size;
    pli_optimizer optimizer;
    uint64_t seed;
    pli_store *store; /* holds the parameters, and must outlive the state. Default: a new store */

    /* With several ranks, each has an equal state and batches of its own. A step then sums over all
     * of them, and pli_train_step, pli_apply_gradients, saving and loading are collective. The
     * communicator must outlive the state. */
    pli_communicator *communicator;
    bool shard_optimizer; /* each rank keeps the moments of its own part of each parameter */
} pli_train_state_options;

PLI_API pli_train_state *pli_train_state_new(const pli_train_state_options *options);
PLI_API void pli_train_state_free(pli_train_state *state);

/* Parameters and model state, under their own names. Any program may use them between steps. */
PLI_API pli_store *pli_train_state_store(const pli_train_state *state);

typedef enum {
    PLI_TRAINED,     /* updated by the optimizer; an f16 or bf16 tensor becomes f32 */
    PLI_FROZEN,      /* never changes: keeps its dtype, and has no gradient or moments */
    PLI_MODEL_STATE, /* changed by pli_step_update, like a running mean */
} pli_parameter_role;

#define PLI_MAX_GROUPS 256

typedef struct {
    size_t size;
    pli_parameter_role role;
    int group; /* from 0; each group of trained parameters has its own hyperparameters */
} pli_parameter_options;

/* Copies `initial` into the store; NULL takes the tensor that is there already. Add trained
 * parameters before the first step. Tied weights are one parameter, used twice. Names that begin
 * with "pliant/" are reserved. */
PLI_API pli_status pli_train_state_add(pli_train_state *state, const char *name,
                                       const pli_tensor *initial,
                                       const pli_parameter_options *options);

typedef enum {
    PLI_LEARNING_RATE, /* default 5e-5 */
    PLI_WEIGHT_DECAY,  /* default 0; on the whole group, so put biases and norms in another */
    PLI_BETA1,         /* AdamW; default 0.9 */
    PLI_BETA2,         /* AdamW; default 0.999 */
    PLI_EPSILON,       /* AdamW; default 1e-8 */
    PLI_MOMENTUM,      /* SGD with momentum; default 0.9 */
    PLI_CLIP_NORM, /* of all gradients together, so for PLI_ALL_GROUPS; default 0, which is off */
} pli_hyperparameter;

#define PLI_ALL_GROUPS (-1)

/* Hyperparameters are run-time values: changing one never compiles. A group need not have any
 * parameters yet. Getting one for PLI_ALL_GROUPS gives group 0's. */
PLI_API pli_status pli_train_state_set(pli_train_state *state, int group, pli_hyperparameter which,
                                       double value);
PLI_API pli_status pli_train_state_get(const pli_train_state *state, int group,
                                       pli_hyperparameter which, double *value);

/* The gradient of the mean loss, before clipping: of the step in progress, or else of the latest
 * one. Until a step ends it covers only this rank's batches. After that, a sharded optimizer
 * refuses the call, since no rank has the whole gradient. Free it with pli_tensor_free. */
PLI_API pli_status pli_train_state_gradient(const pli_train_state *state, const char *name,
                                            pli_tensor *copy);

/* Forgets the micro-batches of the step in progress. */
PLI_API void pli_train_state_discard_gradients(pli_train_state *state);

typedef struct {
    size_t size;
    int64_t steps;         /* ended so far, whether applied or not */
    int64_t updates;       /* those that were applied */
    int64_t micro_batches; /* accumulated in the step in progress */
    int64_t trained_elements;
    int64_t bytes;                                            /* the sum of the next three */
    int64_t parameter_bytes, gradient_bytes, optimizer_bytes; /* on this rank */
} pli_train_state_info;

PLI_API pli_status pli_train_state_get_info(const pli_train_state *state,
                                            pli_train_state_info *info);

/* Counts the trained values that are not finite or exceed `limit` (0 or more) in magnitude, plus
 * this rank's moments that are not finite. A step's outcome covers only its loss and gradients, not
 * the values that its update produces. */
PLI_API pli_status pli_train_state_count_outliers(const pli_train_state *state, double limit,
                                                  int64_t *count);

/* -- Checkpoints: one safetensors file, described in docs/reference/training.md -- */

/* Writes the file whole or not at all. `note` is any bytes of the caller's, such as the position in
 * the data. Frozen tensors are recorded by type and hash only. Rank 0 writes for all ranks,
 * and only between steps. */
PLI_API pli_status pli_train_state_save(const pli_train_state *state, const char *path,
                                        const void *note, size_t note_length);

/* Restores everything, hyperparameters too, into a state with the same parameters and optimizer.
 * The number of ranks may differ. Every rank reads the file. */
PLI_API pli_status pli_train_state_load(pli_train_state *state, const char *path);

/* A checkpoint's note, with a NUL after it. Free it with pli_text_free. `length` may be NULL. */
PLI_API char *pli_checkpoint_note(const char *path, size_t *length);

/* ---- Objectives: a model and its loss -------------------------------------------------------- */

typedef struct pli_objective pli_objective;

/* The step being built. It is valid until the loss function returns. */
typedef struct pli_step pli_step;

/* Builds a graph, and returns the scalar SUM of the loss over the batch's targets. It is called
 * once for each program, not for each batch, so what it reads from `context` must not change. */
typedef pli_value *pli_loss_function(pli_step *step, void *context);

/* No two objectives share a program, even if one has been freed. `context` must outlive it. */
PLI_API pli_objective *pli_objective_new(pli_loss_function *loss, void *context);
PLI_API void pli_objective_free(pli_objective *objective);

/* Declare no inputs or outputs on this graph: use fields and statistics. */
PLI_API pli_graph *pli_step_graph(const pli_step *step);
PLI_API bool pli_step_is_training(const pli_step *step);

/* A field of the batch, with a type such as "f32[rows,n,16]". Fields not asked for are ignored. */
PLI_API pli_value *pli_step_field(pli_step *step, const char *name, const char *type);
PLI_API bool pli_step_has_field(const pli_step *step, const char *name);

/* A field that is an i64 scalar, as a size: see pli_size. It stays symbolic in every program. */
PLI_API pli_value *pli_step_size_field(pli_step *step, const char *name, int64_t min, int64_t max);

/* A tensor of the state, of any role. pli_state with its name and type gives the same value. */
PLI_API pli_value *pli_step_parameter(pli_step *step, const char *name);

/* Random keys. The batch key differs for each micro-batch and rank. The step key is the same
 * throughout a step, so combining it with each record's number, by pli_random_bits, gives keys that
 * do not depend on the batching. */
PLI_API pli_value *pli_step_batch_key(pli_step *step);
PLI_API pli_value *pli_step_key(pli_step *step);

/* How many targets the loss sums over: a scalar, which may be fractional. Default 1. */
PLI_API void pli_step_set_targets(pli_step *step, pli_value *count);

/* A tensor to return in the step's result. */
PLI_API void pli_step_statistic(pli_step *step, const char *name, pli_value *x);

/* The next value of some model state. The update is skipped in evaluation, for a batch with no
 * targets, and once the step's loss or gradients are not finite. */
PLI_API void pli_step_update(pli_step *step, const char *name, pli_value *next);

/* ---- Batches --------------------------------------------------------------------------------- */

typedef struct {
    const char *name;
    pli_tensor tensor;
} pli_field;

#define PLI_FIELDS(...) PLI_LIST_OF(pli_field, __VA_ARGS__)

typedef struct {
    size_t size;
    int field_count;
    const pli_field *fields; /* in any order */
    /* Names the batch's program, which is specialised on the shapes of the first batch with this
     * key, and refuses any other. Default: the cache's own rule. */
    const char *key;
    int64_t positions, padding; /* for the cache's statistics: all positions, and the padded ones */
} pli_batch;

#define PLI_KEEP_SIZE (-1)

/* Pads the end of each axis i to sizes[i] with `fill`. The mask is true where x was, and has only
 * the axes that are not PLI_KEEP_SIZE. `mask` may be NULL. Free both with pli_tensor_free. */
PLI_API pli_status pli_pad_tensor(const pli_tensor *x, const int64_t *sizes, double fill,
                                  pli_tensor *padded, pli_tensor *mask);

/* The same for records of different shapes, stacked along a new first axis of size sizes[0].
 * The mask always has that axis. */
PLI_API pli_status pli_pad_records(int count, const pli_tensor *records, const int64_t *sizes,
                                   double fill, pli_tensor *padded, pli_tensor *mask);

/* Chooses at most `limit` bucket sizes, ascending, that minimise these lengths' total padding. */
PLI_API pli_status pli_choose_buckets(size_t length_count, const int64_t *lengths, int limit,
                                      int64_t *buckets, int *bucket_count);

/* The smallest of the buckets that holds `length`; -1, with an error, if none does. */
PLI_API int64_t pli_bucket_for(int bucket_count, const int64_t *buckets, int64_t length);

/* ---- Step caches -----------------------------------------------------------------------------
 *
 * Compiled steps, with the threads and scratch memory that they share. A cache holds no state, and
 * serves any number of states and objectives. One call at a time. */

typedef struct pli_step_cache pli_step_cache;

typedef enum {
    PLI_CACHE_SYMBOLIC,  /* one program for all shapes of the same fields, dtypes and ranks */
    PLI_CACHE_PER_SHAPE, /* a program specialised for each shape: for batches padded to buckets */
} pli_cache_mode;

typedef struct {
    size_t size;
    pli_cache_mode mode;
    int capacity; /* in programs; the least recently used is evicted. Default 64 */
    int threads;  /* default: as for a runner */
    const pli_compile_options *compile;
} pli_step_cache_options;

PLI_API pli_step_cache *pli_step_cache_new(const pli_step_cache_options *options);
PLI_API void pli_step_cache_free(pli_step_cache *cache);

typedef enum {
    PLI_PROGRAM_TRAIN,    /* for pli_train_step and pli_compute_gradients */
    PLI_PROGRAM_APPLY,    /* for pli_apply_gradients; needs no objective or batch */
    PLI_PROGRAM_EVALUATE, /* for pli_evaluate_loss */
} pli_step_program;

/* Compiles ahead of time, and runs nothing. The batch's tensors need no data. */
PLI_API pli_status pli_step_cache_warm_up(pli_step_cache *cache, const pli_train_state *state,
                                          const pli_objective *objective, const pli_batch *batch,
                                          pli_step_program program);

typedef struct {
    size_t size;
    int64_t programs; /* held now */
    int64_t hits, misses, evictions;
    /* Misses by cause: the first of these that sets a program apart from all those held. */
    int64_t misses_evicted;   /* it is among the latest 1024 evicted */
    int64_t misses_state;     /* other parameters, groups or optimizer; or the cache was empty */
    int64_t misses_objective; /* another objective, or another pli_step_program */
    int64_t misses_fields;    /* other field names, dtypes or ranks */
    int64_t misses_shape;     /* other shapes, or another key */
    const char *last_miss;    /* the latest one in words, valid until the cache's next call */
    double compile_seconds;
    double padding_share; /* of the positions of all batches run */
    int64_t scratch_bytes;
    int64_t state_copies; /* over the programs held: see pli_program_info */
} pli_step_cache_info;

PLI_API pli_status pli_step_cache_get_info(const pli_step_cache *cache, pli_step_cache_info *info);

/* ---- Steps -----------------------------------------------------------------------------------
 *
 * A step is one update, from the gradients of one or more micro-batches, weighted by their targets.
 * To accumulate, call pli_compute_gradients on all but the last, and pli_train_step on that one:
 * both run the same program. `result` may be NULL. */

typedef enum {
    PLI_STEP_APPLIED,
    PLI_STEP_COMPUTED,   /* accumulated or evaluated, as asked */
    PLI_STEP_NO_TARGETS, /* the step ended with no update */
    PLI_STEP_NOT_FINITE, /* the loss or a gradient is NaN or infinite, so there is no update */
} pli_step_outcome;

typedef struct {
    size_t size;
    pli_step_outcome outcome;
    double loss, targets;             /* the step's mean so far (0 with no targets), and count */
    double batch_loss, batch_targets; /* the same for this batch alone */
    double gradient_norm;             /* of the mean loss so far, before clipping */
    int statistic_count;
    const pli_field *statistics; /* this batch's, in order; valid until the cache's next call */
} pli_step_result;

/* Adds a batch's gradients to the step in progress, and ends the step. */
PLI_API pli_status pli_train_step(pli_step_cache *cache, pli_train_state *state,
                                  const pli_objective *objective, const pli_batch *batch,
                                  pli_step_result *result);

/* The two halves of pli_train_step: accumulate a batch's gradients, and end the step. */
PLI_API pli_status pli_compute_gradients(pli_step_cache *cache, pli_train_state *state,
                                         const pli_objective *objective, const pli_batch *batch,
                                         pli_step_result *result);
PLI_API pli_status pli_apply_gradients(pli_step_cache *cache, pli_train_state *state,
                                       pli_step_result *result);

/* The loss and statistics of one batch. A step in progress is left as it is. */
PLI_API pli_status pli_evaluate_loss(pli_step_cache *cache, const pli_train_state *state,
                                     const pli_objective *objective, const pli_batch *batch,
                                     pli_step_result *result);

/* Writes pli_train_step, for batches of all sizes with this one's fields, as pli_export does. The
 * batch's tensors need no data. The fields are the program's inputs; all else is its state, whose
 * present values go to the safetensors file `state_path` unless that is NULL.
 * docs/reference/deploying.md names its states and outputs. */
PLI_API pli_status pli_export_train_step(const pli_train_state *state,
                                         const pli_objective *objective, const pli_batch *batch,
                                         const char *path, const char *state_path,
                                         const pli_export_options *options);

#ifdef __cplusplus
}
#endif
#endif
