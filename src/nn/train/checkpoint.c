/* Saving and loading a train state. docs/reference/training.md describes the file.
 *
 * Both start from one list of the state's tensors: saving writes it, and loading checks the file
 * against it before it copies anything. The file is the same for any number of ranks. */
#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "nn/files/checksummed_file.h"
#include "nn/train/optimizer.h"
#include "nn/train/replica.h"
#include "nn/train/shards.h"

#include <inttypes.h>
#include <string.h>

#define OPTIMIZER RESERVED "optimizer"
#define HYPERPARAMETERS RESERVED "hyperparameters"
#define NOTE RESERVED "note"
#define NOTE_LENGTH RESERVED "note_length"
#define ROLE_OF RESERVED "role/"
#define FROZEN RESERVED "frozen/"

static const checksummed_format format = {"checkpoint", RESERVED "version", 1};

/* A frozen tensor is saved as these i64 words. If its packed bytes were hashed, the dtype word
 * holds its quantization, negated. */
enum { HASH_LOW, HASH_HIGH, FROZEN_DTYPE, FROZEN_SHAPE };

static bool has_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static size_t bytes_of(const pli_tensor *tensor) {
    return (size_t)pli_tensor_count(tensor) * pli_dtype_size(tensor->dtype);
}

/* ---- The list ---- */

static pli_status list_stored(tensor_list *all, pli_store *store, const char *name) {
    pli_tensor view;
    TRY(tensor_list_view(all, store, name, &view));
    return tensor_list_add(all, name, view);
}

/* Hashes a copy, because a view would unpack the tensor permanently. */
static pli_status hash_values(pli_store *store, const char *name, XXH128_hash_t *hash) {
    pli_tensor copy;
    TRY(pli_store_get(store, name, &copy));
    *hash = XXH3_128bits(copy.data, bytes_of(&copy));
    pli_tensor_free(&copy);
    return PLI_OK;
}

static pli_status hash_packed(pli_store *store, const char *name, size_t bytes,
                              XXH128_hash_t *hash) {
    void *copy = mem_alloc(bytes);
    pli_status status = copy ? pli_store_get_packed(store, name, copy, bytes) : PLI_ERROR_MEMORY;
    if (status == PLI_OK) *hash = XXH3_128bits(copy, bytes);
    mem_free(copy);
    return status;
}

static bool records_values(const pli_tensor_file *file, const char *record) {
    pli_tensor words;
    return pli_tensor_file_has(file, record) &&
           checksummed_read_words(&format, file, record, FROZEN_SHAPE, &words) == PLI_OK &&
           word_at(&words, FROZEN_DTYPE) > 0;
}

/* A quantised matrix is not decoded, unless the file being loaded has the hash of its values. */
static pli_status list_frozen(tensor_list *all, pli_store *store, const char *name,
                              const pli_tensor *type, const pli_tensor_file *loaded) {
    const char *record = joined_name(&all->memory, FROZEN, name);
    pli_weight_info held = {.size = sizeof held};
    TRY(pli_store_get_weight_info(store, name, &held));
    bool packed = held.quantization && !records_values(loaded, record);
    XXH128_hash_t hash = {0};
    TRY(packed ? hash_packed(store, name, (size_t)held.bytes, &hash)
               : hash_values(store, name, &hash));
    int64_t words[FROZEN_SHAPE + PLI_MAX_RANK] = {(int64_t)hash.low64, (int64_t)hash.high64,
                                                  packed ? -(int64_t)held.quantization
                                                         : (int64_t)type->dtype};
    size_t count = FROZEN_SHAPE;
    for (int axis = 0; axis < type->rank; axis++) words[count++] = type->shape[axis];
    return tensor_list_add_words(all, record, words, count * sizeof *words);
}

static pli_status list_parameter(tensor_list *all, const pli_train_state *state,
                                 const parameter *item, bool with_gradient,
                                 const pli_tensor_file *loaded) {
    pli_tensor stored;
    TRY(pli_store_describe(state->store, item->name, &stored));
    const char *type = type_name(&all->memory, &stored);
    if (!type) return PLI_ERROR_MEMORY;
    if (strcmp(type, item->type) != 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s was added as %s, but the store now holds %s",
                    item->name, item->type, type);
    const int64_t role[] = {item->role, item->group};
    TRY(tensor_list_add_words(all, joined_name(&all->memory, ROLE_OF, item->name), role,
                              sizeof role));
    if (item->role == PLI_FROZEN)
        return list_frozen(all, state->store, item->name, &stored, loaded);
    TRY(list_stored(all, state->store, item->name));
    for (int i = 0; i < MAX_MOMENTS && item->moments[i]; i++)
        TRY(state->sharded
                ? tensor_list_add(all, item->moments[i], stored) /* a type with no data */
                : list_stored(all, state->private_store, item->moments[i]));
    return with_gradient && item->gradient ? list_stored(all, state->private_store, item->gradient)
                                           : PLI_OK;
}

/* `loaded` is the file that will be checked against the list, or NULL. */
static pli_status list_state(tensor_list *all, const pli_train_state *state, bool mid_step,
                             const pli_tensor_file *loaded) {
    TRY(tensor_list_add_integer(all, OPTIMIZER, state->optimizer));
    for (int i = 0; i < state->parameters.count; i++)
        TRY(list_parameter(all, state, &state->parameters.items[i], mid_step, loaded));
    for (int i = 0; i < (mid_step ? COUNTER_COUNT : COUNTER_LOSS_SUM); i++)
        TRY(list_stored(all, state->private_store, counter_defs[i].name));
    const int64_t table[] = {int_max(state->group_count, 1), HYPERPARAMETER_COUNT};
    const int64_t *shape = arena_copy(&all->memory, table, sizeof table);
    if (!shape) return PLI_ERROR_MEMORY;
    return tensor_list_add(all, HYPERPARAMETERS,
                           (pli_tensor){(void *)state->hyperparameters, PLI_F64, 2, shape, NULL});
}

/* ---- Saving ---- */

static pli_status list_for_saving(tensor_list *all, const pli_train_state *state, const char *path,
                                  const void *note, size_t note_length) {
    bool mid_step = state->counters[COUNTER_MICRO_BATCHES]->integer > 0;
    if (!path || (note_length && !note))
        return FAIL(PLI_ERROR_ARGUMENT, "the checkpoint's %s is NULL", path ? "note" : "path");
    if (mid_step && state->communicator)
        return FAIL(PLI_ERROR_UNSUPPORTED, "several ranks can save only between steps");
    if (pli_communicator_rank(state->communicator) != 0) return PLI_OK;
    TRY(list_state(all, state, mid_step, NULL));
    TRY(tensor_list_add_words(all, NOTE, note, note_length));
    return tensor_list_add_integer(all, NOTE_LENGTH, (int64_t)note_length);
}

static pli_status write_for_all(tensor_list *all, const pli_train_state *state, const char *path) {
    gathered_shards moments = {0};
    pli_status status = PLI_OK;
    if (state->sharded) status = shards_gather(&moments, state, path, all);
    if (status == PLI_OK && pli_communicator_rank(state->communicator) == 0)
        status = checksummed_write(&format, all, path);
    shards_release(&moments);
    return ranks_vote(state->communicator, CALL_SAVE, status, 0, NULL);
}

pli_status pli_train_state_save(const pli_train_state *state, const char *path, const void *note,
                                size_t note_length) {
    TRY(state_check(state));
    tensor_list all = {0};
    pli_status status =
        replica_vote(state, CALL_SAVE, list_for_saving(&all, state, path, note, note_length));
    if (status == PLI_OK) status = write_for_all(&all, state, path);
    tensor_list_free(&all);
    return status;
}

/* ---- Checking a file ---- */

static pli_status check_optimizer(const pli_tensor_file *file, const pli_train_state *state) {
    int64_t saved;
    TRY(checksummed_read_integer(&format, file, OPTIMIZER, &saved));
    if (saved == state->optimizer) return PLI_OK;
    const optimizer_def *theirs = optimizer_of((pli_optimizer)saved);
    return FAIL(PLI_ERROR_ARGUMENT, "the checkpoint is for %s, and the train state for %s",
                theirs ? theirs->name : "an unknown optimizer",
                optimizer_of(state->optimizer)->name);
}

static pli_status check_no_extra_parameters(const pli_tensor_file *file,
                                            const pli_train_state *state) {
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        const char *name = pli_tensor_file_name(file, i);
        if (has_prefix(name, ROLE_OF) && !state_parameter(state, name + strlen(ROLE_OF)))
            return FAIL(PLI_ERROR_ARGUMENT, "%s is in the checkpoint, but not in the train state",
                        name + strlen(ROLE_OF));
    }
    return PLI_OK;
}

static void print_role(text_buffer *out, const pli_tensor *words) {
    if (word_at(words, 0) == PLI_TRAINED)
        text_printf(out, "trained in group %" PRId64, word_at(words, 1));
    else
        text_add(out, word_at(words, 0) == PLI_FROZEN ? "frozen" : "model state");
}

static void print_frozen(text_buffer *out, const pli_tensor *words) {
    int64_t shape[PLI_MAX_RANK];
    int rank = (int)int_min(pli_tensor_count(words) - FROZEN_SHAPE, PLI_MAX_RANK);
    for (int axis = 0; axis < rank; axis++) shape[axis] = word_at(words, FROZEN_SHAPE + axis);
    int64_t dtype = word_at(words, FROZEN_DTYPE);
    const char *quantization =
        dtype < 0 && dtype > INT32_MIN ? pli_quantization_name((pli_quantization)-dtype) : NULL;
    text_add(out, "a frozen ");
    tensor_print_type(out, quantization ? PLI_F32 : (pli_dtype)dtype, rank, shape);
    if (quantization) text_printf(out, " in %s", quantization);
    text_printf(out, " with hash %016" PRIx64 "%016" PRIx64, (uint64_t)word_at(words, HASH_HIGH),
                (uint64_t)word_at(words, HASH_LOW));
}

static void print_type(text_buffer *out, const pli_tensor *tensor) {
    tensor_print_type(out, tensor->dtype, tensor->rank, tensor->shape);
}

/* Checks that `print` describes the file's tensor and the state's in the same way. */
static pli_status check_alike(const char *name, const pli_tensor *saved, const pli_tensor *ours,
                              void (*print)(text_buffer *, const pli_tensor *)) {
    text_buffer theirs = {0}, mine = {0};
    print(&theirs, saved);
    print(&mine, ours);
    pli_status status = theirs.failed || mine.failed ? PLI_ERROR_MEMORY : PLI_OK;
    if (status == PLI_OK && strcmp(text_string(&theirs), text_string(&mine)) != 0)
        status = FAIL(PLI_ERROR_ARGUMENT, "%s is %s in the checkpoint, but %s in the train state",
                      name, text_string(&theirs), text_string(&mine));
    text_free(&theirs);
    text_free(&mine);
    return status;
}

static pli_status check_tensor(const pli_tensor_file *file, const char *name,
                               const pli_tensor *ours) {
    pli_tensor saved;
    if (has_prefix(name, FROZEN)) {
        TRY(checksummed_read_words(&format, file, name, FROZEN_SHAPE, &saved));
        return check_alike(name + strlen(FROZEN), &saved, ours, print_frozen);
    }
    const char *shown = has_prefix(name, ROLE_OF) ? name + strlen(ROLE_OF) : name;
    if (pli_tensor_file_get(file, name, &saved) != PLI_OK)
        return FAIL(PLI_ERROR_ARGUMENT, "%s is in the train state, but not in the checkpoint",
                    shown);
    TRY(check_alike(name, &saved, ours, print_type));
    return shown == name ? PLI_OK : check_alike(shown, &saved, ours, print_role);
}

static pli_status impossible(const char *name) {
    return FAIL(PLI_ERROR_FORMAT, "the checkpoint is damaged: no training gives its %s", name);
}

/* Another program may have written a right checksum over impossible values. The tensors' types have
 * been checked already. */
static pli_status check_values(const pli_tensor_file *file) {
    int64_t counts[COUNTER_COUNT];
    for (int i = COUNTER_STEPS; i <= COUNTER_MICRO_BATCHES; i++) {
        TRY(checksummed_read_integer(&format, file, counter_defs[i].name, &counts[i]));
        if (counts[i] < 0 || counts[i] > INT64_MAX / 2) return impossible(counter_defs[i].name);
    }
    if (counts[COUNTER_UPDATES] > counts[COUNTER_STEPS])
        return impossible(counter_defs[COUNTER_UPDATES].name);
    pli_tensor table;
    TRY(pli_tensor_file_get(file, HYPERPARAMETERS, &table));
    for (int64_t i = 0; i < pli_tensor_count(&table); i++) {
        pli_hyperparameter which = (pli_hyperparameter)(i % HYPERPARAMETER_COUNT);
        if (!hyperparameter_allows(which, scalar_load(table.data, PLI_F64, i).real))
            return impossible(hyperparameter_name(which));
    }
    return PLI_OK;
}

/* ---- Loading ---- */

static pli_status check_file(tensor_list *all, const pli_train_state *state,
                             const pli_tensor_file *file, int64_t *checksum) {
    int64_t micro_batches;
    TRY(checksummed_check_version(&format, file));
    TRY(checksummed_verify(&format, file));
    TRY(check_optimizer(file, state));
    TRY(check_no_extra_parameters(file, state));
    TRY(checksummed_read_integer(&format, file, counter_defs[COUNTER_MICRO_BATCHES].name,
                                 &micro_batches));
    TRY(list_state(all, state, micro_batches != 0, file));
    for (int i = 0; i < all->names.count; i++)
        TRY(check_tensor(file, all->names.items[i], &all->tensors.items[i]));
    TRY(check_values(file));
    return checksummed_read_integer(&format, file, CHECKSUM_NAME, checksum);
}

static void restore(const tensor_list *all, pli_train_state *state, const pli_tensor_file *file) {
    pli_train_state_discard_gradients(state);
    for (int i = 0; i < all->names.count; i++) {
        pli_tensor saved;
        pli_tensor_file_get(file, all->names.items[i], &saved);
        if (all->tensors.items[i].data && !has_prefix(all->names.items[i], FROZEN))
            tensor_copy(all->tensors.items[i].data, saved.dtype, &saved);
        pli_tensor_file_evict(file, all->names.items[i]);
    }
    if (state->sharded) shards_restore(state, file);
    /* Only rank 0 keeps a step in progress, so that the sum over ranks counts it once. */
    if (pli_communicator_rank(state->communicator) != 0) pli_train_state_discard_gradients(state);
}

pli_status pli_train_state_load(pli_train_state *state, const char *path) {
    TRY(state_check(state));
    tensor_list all = {0};
    int64_t checksum = 0;
    pli_tensor_file *file = pli_tensor_file_open(path);
    pli_status status = file ? check_file(&all, state, file, &checksum) : pli_last_status();
    if (file && status != PLI_OK) pli_fail(status, "%s: %s", path, pli_last_error());
    status = ranks_vote(state->communicator, CALL_LOAD, status,
                        INVARIANTS({"the checkpoint that they load", (uint64_t)checksum}));
    if (status == PLI_OK) restore(&all, state, file);
    tensor_list_free(&all);
    pli_tensor_file_free(file);
    return status;
}

static pli_status read_note(const pli_tensor_file *file, char **note, int64_t *length) {
    pli_tensor words;
    TRY(checksummed_check_version(&format, file));
    TRY(checksummed_read_integer(&format, file, NOTE_LENGTH, length));
    TRY(checksummed_read_words(
        &format, file, NOTE, *length < 0 ? INT64_MAX : ceil_div(*length, sizeof(int64_t)), &words));
    *note = mem_zeroed((size_t)*length + 1, 1);
    if (*note && *length) memcpy(*note, words.data, (size_t)*length);
    return *note ? PLI_OK : PLI_ERROR_MEMORY;
}

char *pli_checkpoint_note(const char *path, size_t *length) {
    char *note = NULL;
    int64_t bytes = 0;
    pli_tensor_file *file = pli_tensor_file_open(path);
    if (file) checksummed_close(file, path, read_note(file, &note, &bytes));
    if (length) *length = note ? (size_t)bytes : 0;
    return note;
}
