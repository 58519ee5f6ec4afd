/* Merging an adapter into the weights. */
#include "base/scalar.h"
#include "lm/models/adapter.h"
#include "lm/models/weight_formats.h"

#include <string.h>

/* A matrix that may be stored transposed. */
typedef struct {
    const float *values;
    int64_t row_stride, column_stride;
} strided_matrix;

enum { TILE = 64 };

/* sum [rows, columns] += scale * left [rows, rank] * right [rank, columns], for the tile of `right`
 * that starts at `inner` and `column`. The tile is copied so that the inner loop is vectorised. */
static void add_tile(const pli_tensor *sum, float scale, int rank, strided_matrix left,
                     strided_matrix right, int inner, int64_t column) {
    int64_t depth = int_min(TILE, rank - inner), width = int_min(TILE, sum->shape[1] - column);
    float tile[TILE][TILE] = {0};
    for (int k = 0; k < depth; k++)
        for (int j = 0; j < width; j++)
            tile[k][j] =
                right.values[(inner + k) * right.row_stride + (column + j) * right.column_stride];
    for (int64_t row = 0; row < sum->shape[0]; row++) {
        float products[TILE] = {0};
        for (int k = 0; k < depth; k++) {
            float x = left.values[row * left.row_stride + (inner + k) * left.column_stride];
            for (int j = 0; j < TILE; j++) products[j] += x * tile[k][j];
        }
        float *values = (float *)sum->data + row * sum->shape[1] + column;
        for (int j = 0; j < width; j++) values[j] += scale * products[j];
    }
}

/* Only taking the views can fail, and only the first time. So after a dry run of every weight, the
 * real run cannot fail halfway. */
static pli_status add_factors(weight_table *table, model_weight *weight, bool apply) {
    bool shared = weight_adapter_tensor(table, weight, LORA_A).shared;
    model_weight *owner = shared ? weight_table_embedding(table) : weight;
    pli_tensor sum, a, b;
    TRY(pli_store_view(table->store, weight->spec.name, &sum));
    pli_store_end_view(table->store, weight->spec.name); /* no program runs meanwhile */
    TRY(pli_store_view(table->store, weight_adapter_tensor(table, owner, LORA_A).stored.text, &a));
    TRY(pli_store_view(table->store, weight_adapter_tensor(table, owner, LORA_B).stored.text, &b));
    if (!apply) return PLI_OK;
    int rank = owner->lora.rank;
    int64_t in = a.shape[1];
    strided_matrix left = {b.data, rank, 1}, right = {a.data, in, 1};
    if (weight_is_transposed(table, owner))
        left = (strided_matrix){a.data, 1, in}, right = (strided_matrix){b.data, 1, rank};
    for (int64_t column = 0; column < sum.shape[1]; column += TILE)
        for (int inner = 0; inner < rank; inner += TILE)
            add_tile(&sum, (float)weight->lora.scale, rank, left, right, inner, column);
    return PLI_OK;
}

/* Whether the adapter changes the embedding and the head alike. */
static bool keeps_tie(const weight_table *table) {
    model_weight *embedding = weight_table_embedding(table), *head = weight_table_head(table);
    bool same_factors = table->peft.head_shares_factors ? embedding->lora.scale == head->lora.scale
                                                        : !embedding->lora.rank && !head->lora.rank;
    return same_factors && strcmp(weight_current_name(table, embedding).text,
                                  weight_current_name(table, head).text) == 0;
}

/* Gives a weight's own tensor the values that graphs read for it. */
static pli_status absorb(pli_model *model, model_weight *weight) {
    const weight_table *table = &model->weights;
    TRY(model_copy_tensor(model, weight_current_name(table, weight).text, weight->spec.name,
                          PLI_NO_DTYPE));
    weight->spec.shape[0] = weight_adapter_tensor(table, weight, ADAPTER_COPY).shape[0];
    return PLI_OK;
}

/* Unties the head if it must, and puts the adapter's copies in the place of the weights. None of
 * this changes what the model computes, so a failure loses nothing. */
static pli_status absorb_copies(pli_model *model) {
    weight_table *table = &model->weights;
    model_weight *head = weight_table_head(table);
    bool unties = model->config.tied && !keeps_tie(table);
    if (unties) {
        TRY(absorb(model, head));
        if (!VEC_PUSH(&table->memory, &table->weights, head)) return PLI_ERROR_MEMORY;
        model->config.tied = false;
    }
    for (int i = 0; i < table->weights.count - unties; i++)
        if (table->weights.items[i]->copy) TRY(absorb(model, table->weights.items[i]));
    head->spec.shape[0] = model->config.vocabulary;
    return PLI_OK;
}

static pli_status add_all_factors(weight_table *table, bool apply) {
    for (int i = 0; i < table->weights.count; i++)
        if (table->weights.items[i]->lora.rank)
            TRY(add_factors(table, table->weights.items[i], apply));
    return PLI_OK;
}

pli_status pli_model_merge_adapter(pli_model *model) {
    TRY(model_check_idle(model, "pli_model_merge_adapter"));
    if (!adapter_is_present(model))
        return FAIL(PLI_ERROR_ARGUMENT, "the model has no adapter to merge");
    TRY(absorb_copies(model));
    TRY(model_widen(model));
    TRY(add_all_factors(&model->weights, false));
    TRY(add_all_factors(&model->weights, true));
    adapter_remove(model);
    model_forget_program(model);
    return PLI_OK;
}

static pli_status merge_and_store(pli_model *model, model_weight *weight) {
    weight_table *table = &model->weights;
    if (weight->lora.rank) {
        TRY(model_widen_tensor(model, weight->spec.name));
        TRY(add_factors(table, weight, true));
    }
    pli_tensor merged;
    TRY(pli_store_get(table->store, weight->spec.name, &merged));
    weight_values values = weight_values_of(merged);
    pli_status status = weight_formats_fill(table, weight, &values);
    pli_tensor_free(&merged);
    return status;
}

pli_status adapter_merge_as(pli_model *model, const pli_model_options *wanted) {
    weight_table *table = &model->weights;
    /* An adapter's changes are often smaller than bf16 can resolve, so rounding must be asked for.
     * What a quantization leaves as floats keeps its dtype, as in any quantised model. */
    pli_dtype usual = wanted->quantization ? weight_table_dtype(table) : PLI_F32;
    table->request.dtype = wanted->weights ? wanted->weights : usual;
    table->request.quantization = wanted->quantization;
    model_note_change(model);
    TRY(absorb_copies(model));
    for (int i = 0; i < table->weights.count; i++)
        TRY(merge_and_store(model, table->weights.items[i]));
    adapter_remove(model);
    return PLI_OK;
}
