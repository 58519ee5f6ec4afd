/* Loading an adapter's tensors: every one is checked before any is copied. */
#include "lm/load/peft_tensors.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "lm/load/adapter_files.h"
#include "lm/load/weights.h"
#include "lm/models/adapter.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    pli_model *model;
    weight_table *table;
    model_weight *embedding, *head;
    const char *path;
    pli_tensor_file *file;
    arena memory;
    map expected; /* the keys of the adapter's tensors */
} tensor_reader;

static tensor_name key_of(const tensor_reader *reader, model_weight *weight, adapter_part part) {
    return weight_adapter_tensor(reader->table, weight, part).key;
}

static bool has(const tensor_reader *reader, model_weight *weight, adapter_part part) {
    return pli_tensor_file_has(reader->file, key_of(reader, weight, part).text);
}

static pli_status get(const tensor_reader *reader, model_weight *weight, adapter_part part,
                      pli_tensor *view) {
    return pli_tensor_file_get(reader->file, key_of(reader, weight, part).text, view);
}

/* ---- What the file has ---- */

/* peft loads any weight that it finds in the file. It puts the embedding and the head there if
 * they are targets, or if they were resized. */
static void find_frozen_copies(const tensor_reader *reader) {
    for (int i = 0; i < reader->table->uses.count; i++) {
        model_weight *weight = reader->table->uses.items[i];
        if (!weight->copy && has(reader, weight, ADAPTER_COPY)) weight->copy = COPY_FROZEN;
    }
}

static pli_status find_vocabulary(const tensor_reader *reader) {
    model_weight *rows =
        has(reader, reader->embedding, ADAPTER_COPY) ? reader->embedding : reader->head;
    if (!has(reader, rows, ADAPTER_COPY)) return PLI_OK;
    pli_tensor view;
    TRY(get(reader, rows, ADAPTER_COPY, &view));
    if (view.rank == 2 && view.shape[0] >= 1 && view.shape[0] <= INT32_MAX)
        reader->model->config.vocabulary = (int)view.shape[0];
    return PLI_OK;
}

/* Some versions of peft left out the biases that the setting `bias` trains. */
static bool may_be_absent(const weight_table *table, const adapter_tensor *tensor) {
    return tensor->weight->spec.role == WEIGHT_BIAS &&
           weight_table_main(table, tensor->weight)->copy != COPY_TRAINED;
}

static pli_status check_tensor(tensor_reader *reader, const adapter_tensor *tensor) {
    const char *key = tensor->key.text;
    if (!pli_tensor_file_has(reader->file, key))
        return may_be_absent(reader->table, tensor)
                   ? PLI_OK
                   : FAIL(PLI_ERROR_FORMAT,
                          "%s lacks the tensor %s: is the adapter for another model?", reader->path,
                          key);
    pli_tensor view;
    TRY(pli_tensor_file_get(reader->file, key, &view));
    TRY(weights_check_tensor(reader->path, key, &view, "the model and " ADAPTER_CONFIG " imply",
                             tensor->rank, tensor->shape));
    bool put = map_put(&reader->expected, &reader->memory, key, strlen(key), reader);
    return put ? PLI_OK : PLI_ERROR_MEMORY;
}

/* Beside the copy of a module to save, peft may write that copy again, and the unused original. */
static bool is_redundant(const char *key) {
    return strstr(key, ".modules_to_save.") || strstr(key, ".original_module.");
}

/* An embedder does not use its encoder's pooler. */
static bool is_of_unused_part(const model_config *config, const char *key) {
    return (config->wrapper && multimodal_is_other_part(key)) ||
           (config->task == TASK_TRUNK && strstr(key, ".pooler.dense."));
}

static pli_status check_tensors(tensor_reader *reader) {
    bool saves_modules = false;
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(reader->table, &place, &tensor);) {
        TRY(check_tensor(reader, &tensor));
        saves_modules |= tensor.weight->copy == COPY_TRAINED;
    }
    for (int i = 0; i < pli_tensor_file_count(reader->file); i++) {
        const char *key = pli_tensor_file_name(reader->file, i);
        if (is_of_unused_part(reader->table->config, key)) continue;
        if (!map_get(&reader->expected, key, strlen(key)) && !(saves_modules && is_redundant(key)))
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "%s: %s is no LoRA factor of a targeted module, nor a weight of this model",
                        reader->path, key);
    }
    return PLI_OK;
}

/* ---- What the embedding and the head share ---- */

static bool is_same(const pli_tensor *a, const pli_tensor *b) {
    int64_t count = pli_tensor_count(a);
    return a->dtype == b->dtype && count == pli_tensor_count(b) &&
           memcmp(a->data, b->data, (size_t)count * pli_dtype_size(a->dtype)) == 0;
}

static bool is_transpose(const pli_tensor *a, const pli_tensor *b) {
    if (a->shape[0] != b->shape[1] || a->shape[1] != b->shape[0]) return false;
    for (int64_t row = 0; row < a->shape[0]; row++)
        for (int64_t column = 0; column < a->shape[1]; column++)
            if (scalar_load(a->data, a->dtype, row * a->shape[1] + column).real !=
                scalar_load(b->data, b->dtype, column * a->shape[0] + row).real)
                return false;
    return true;
}

/* peft unties shared factors when it casts them. Factors that differ are therefore kept apart.
 */
static pli_status check_shared_factors(const tensor_reader *reader) {
    bool *shares = &reader->table->peft.head_shares_factors;
    for (adapter_part part = LORA_A; *shares && part <= LORA_B; part++) {
        pli_tensor ours, theirs;
        TRY(get(reader, reader->head, part, &ours));
        TRY(get(reader, reader->embedding, part == LORA_A ? LORA_B : LORA_A, &theirs));
        *shares = is_transpose(&ours, &theirs);
    }
    return PLI_OK;
}

/* In a tied model, a frozen copy of the embedding or the head replaces the tensor that both use. */
static pli_status check_shared_copy(const tensor_reader *reader) {
    model_weight *embedding = reader->embedding, *head = reader->head;
    bool *shares = &reader->table->peft.head_shares_copy;
    if (reader->table->config->tied && (embedding->copy || head->copy) &&
        embedding->copy != COPY_TRAINED && head->copy != COPY_TRAINED) {
        embedding->copy = head->copy = COPY_FROZEN;
        *shares = true;
    }
    if (!*shares || !has(reader, embedding, ADAPTER_COPY) || !has(reader, head, ADAPTER_COPY))
        return PLI_OK;
    pli_tensor first, second;
    TRY(get(reader, embedding, ADAPTER_COPY, &first));
    TRY(get(reader, head, ADAPTER_COPY, &second));
    if (is_same(&first, &second)) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "%s: %s and %s differ, but this model ties them", reader->path,
                key_of(reader, embedding, ADAPTER_COPY).text,
                key_of(reader, head, ADAPTER_COPY).text);
}

static pli_status check_vocabulary(const tensor_reader *reader) {
    int64_t base = reader->embedding->spec.shape[0];
    int vocabulary = reader->table->config->vocabulary;
    bool head_follows = reader->head->copy || reader->table->config->task != TASK_LANGUAGE_MODEL;
    if (vocabulary == base || (reader->embedding->copy && head_follows)) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "%s resizes the vocabulary from %" PRId64 " to %d tokens, but lacks the resized %s",
                reader->path, base, vocabulary,
                (reader->head->copy ? reader->embedding : reader->head)->spec.name);
}

/* ---- Copying ---- */

/* Most frozen copies are the base's own values, which need not be held twice. */
static pli_status drop_if_unchanged(const tensor_reader *reader, model_weight *weight) {
    weight_table *table = reader->table;
    if (weight->copy != COPY_FROZEN || !has(reader, weight, ADAPTER_COPY)) return PLI_OK;
    pli_tensor copy, base;
    TRY(get(reader, weight, ADAPTER_COPY, &copy));
    TRY(pli_store_get(table->store, weight_base_name(table, weight), &base));
    bool unchanged = is_same(&copy, &base);
    pli_tensor_free(&base);
    if (!unchanged) return PLI_OK;
    pli_tensor_file_evict(reader->file, key_of(reader, weight, ADAPTER_COPY).text);
    weight->copy = COPY_NONE;
    if (table->peft.head_shares_copy && (weight == reader->embedding || weight == reader->head)) {
        reader->embedding->copy = reader->head->copy = COPY_NONE;
        table->peft.head_shares_copy = false;
    }
    return PLI_OK;
}

/* Hashes a sample that includes the last values, where the rows of new tokens are. The hash is the
 * same in any dtype that holds those values. */
static uint64_t fingerprint_of(const pli_tensor *tensor) {
    enum { SAMPLES = 1024 };
    int64_t count = pli_tensor_count(tensor), fingerprint = 0;
    for (int64_t i = count - 1; i >= 0; i -= count / SAMPLES + 1)
        fingerprint = random_bits(fingerprint, scalar_load(tensor->data, tensor->dtype, i).integer);
    return (uint64_t)fingerprint;
}

static pli_status store_tensor(const tensor_reader *reader, const adapter_tensor *tensor) {
    const char *key = tensor->key.text;
    if (!pli_tensor_file_has(reader->file, key))
        return may_be_absent(reader->table, tensor)
                   ? adapter_copy_base(reader->model, tensor)
                   : PLI_OK; /* it is shared, under the other key */
    if (tensor->shared && pli_tensor_file_has(reader->file, tensor->stored.text)) return PLI_OK;
    pli_tensor view;
    TRY(pli_tensor_file_get(reader->file, key, &view));
    peft_settings *peft = &reader->table->peft;
    if (adapter_tensor_is_frozen(tensor, peft->freezes_b))
        peft->frozen_fingerprint += fingerprint_of(&view);
    bool stays_half = tensor->part == ADAPTER_COPY && dtype_is_half(view.dtype);
    TRY(pli_store_set(reader->table->store, tensor->stored.text, &view,
                      stays_half ? view.dtype : PLI_F32));
    pli_tensor_file_evict(reader->file, key);
    return PLI_OK;
}

static pli_status read_tensors(tensor_reader *reader) {
    weight_table *table = reader->table;
    /* With ensure_weight_tying, peft moves the head out of target_modules, and then cannot tell
     * that the name of GPT-2's embedding stands for it. */
    if (table->peft.ensures_tying && has(reader, reader->head, LORA_A)) adapter_tie(table);
    find_frozen_copies(reader);
    TRY(find_vocabulary(reader));
    TRY(check_tensors(reader));
    TRY(check_shared_factors(reader));
    TRY(check_shared_copy(reader));
    TRY(check_vocabulary(reader));
    for (int i = 0; i < table->uses.count; i++)
        TRY(drop_if_unchanged(reader, table->uses.items[i]));
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);)
        TRY(store_tensor(reader, &tensor));
    return PLI_OK;
}

pli_status peft_tensors_read(pli_model *model, const char *path) {
    weight_table *table = &model->weights;
    tensor_reader reader = {model,
                            table,
                            weight_table_embedding(table),
                            weight_table_head(table),
                            path,
                            .file = pli_tensor_file_open(path)};
    pli_status status = reader.file ? read_tensors(&reader) : pli_last_status();
    pli_tensor_file_free(reader.file);
    arena_free(&reader.memory);
    return status;
}

pli_status peft_tensors_count_labels(const char *path, int width, int *labels) {
    static const char *const keys[] = {"base_model.model.classifier.weight",
                                       "base_model.model.classifier.out_proj.weight",
                                       "base_model.model.score.weight"};
    pli_tensor_file *file = pli_tensor_file_open(path);
    if (!file) return pli_last_status();
    const char *key = keys[0];
    for (int i = 1; i < COUNT_OF(keys); i++)
        if (pli_tensor_file_has(file, keys[i])) key = keys[i];
    pli_tensor view = {0};
    pli_status status =
        pli_tensor_file_has(file, key) ? pli_tensor_file_get(file, key, &view) : PLI_OK;
    bool is_matrix = view.rank == 2 && view.shape[0] >= 1 && view.shape[0] <= INT32_MAX &&
                     view.shape[1] == width;
    *labels = is_matrix ? (int)view.shape[0] : 0;
    pli_tensor_file_free(file);
    if (status != PLI_OK || is_matrix) return status;
    return FAIL(PLI_ERROR_FORMAT,
                "%s has no classifier's last layer of %d inputs, which its task_type SEQ_CLS needs",
                path, width);
}
