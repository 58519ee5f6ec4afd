/* Filling ragged and padded batches. */
#include "lm/train/batch.h"

#include "base/memory.h"
#include "base/scalar.h"

#include <inttypes.h>
#include <string.h>

static const struct {
    const char *name, *type;
} fields[FIELD_COUNT] = {
    [FIELD_IDS] = {"ids", "i32[tokens]"},
    [FIELD_POSITIONS] = {"positions", "i32[tokens]"},
    [FIELD_OFFSETS] = {"offsets", "i32[rows + 1]"},
    [FIELD_TARGETS] = {"targets", "i32[targets]"},
    [FIELD_ROW_RECORDS] = {"row_records", "i32[rows]"},
    [FIELD_TOKEN_RECORDS] = {"token_records", "i32[tokens]"},
    [FIELD_LENGTHS] = {"lengths", "i32[tokens]"},
    [FIELD_PREDICTORS] = {"predictors", "i32[targets]"},
    [FIELD_WEIGHTS] = {"weights", "f32[targets]"},
    [FIELD_DIVISOR] = {"divisor", "f32[1]"},
    [FIELD_SCORED_PREDICTORS] = {"scored_predictors", "i32[scored]"},
    [FIELD_SCORED_TARGETS] = {"scored_targets", "i32[scored]"},
    [FIELD_KEY_TOKENS] = {"key_tokens", "i32[keys]"},
    [FIELD_KEY_OFFSETS] = {"key_offsets", "i32[rows + 1]"},
    [FIELD_TYPES] = {"token_type_ids", "i32[tokens]"},
    [FIELD_PROMPT_LENGTHS] = {"prompt_lengths", "i32[rows]"},
    [FIELD_DOCUMENTS] = {"documents", "i32[documents]"},
    [FIELD_VALUES] = {"values", NULL},
};

pli_value *token_batch_field(pli_step *step, batch_field field) {
    const char *name = fields[field].name;
    return pli_step_has_field(step, name) ? pli_step_field(step, name, fields[field].type) : NULL;
}

pli_value *token_batch_values(pli_step *step, int width) {
    char type[32];
    snprintf(type, sizeof type, "f32[targets,%d]", width);
    return pli_step_field(step, fields[FIELD_VALUES].name, type);
}

static void push(token_batch *out, batch_field field, int64_t value) {
    ((int32_t *)out->fields[field].tensor.data)[out->sizes[field]++] = (int32_t)value;
}

static pli_status begin(token_batch *out, int64_t rows, int64_t tokens, int field_count) {
    if (tokens > INT32_MAX)
        return FAIL(PLI_ERROR_ARGUMENT, "a batch of %" PRId64 " tokens is over the limit of %d",
                    tokens, INT32_MAX);
    size_t room = (size_t)(tokens + rows + 1); /* enough for any field */
    if (!mem_reserve(&out->block, &out->capacity, FIELD_COUNT * room, sizeof *out->block))
        return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        out->sizes[i] = 0;
        out->fields[i] =
            (pli_field){fields[i].name, {out->block + i * room, PLI_I32, 1, &out->sizes[i], NULL}};
    }
    out->batch = (pli_batch){.size = sizeof out->batch,
                             .field_count = field_count,
                             .fields = out->fields,
                             .positions = tokens};
    push(out, FIELD_OFFSETS, 0);
    return PLI_OK;
}

static void push_token(token_batch *out, int64_t record, int32_t length, int32_t id,
                       int32_t position) {
    push(out, FIELD_LENGTHS, length);
    push(out, FIELD_IDS, id);
    push(out, FIELD_POSITIONS, position);
    push(out, FIELD_TOKEN_RECORDS, record);
}

static void end_row(token_batch *out, int64_t record) {
    push(out, FIELD_ROW_RECORDS, record);
    push(out, FIELD_OFFSETS, out->sizes[FIELD_IDS]);
}

/* Nothing follows a record's last token, so that one is never run. */
static int32_t tokens_to_run(const dataset_record *record) {
    return record->targets ? record->length - 1 : 0;
}

pli_status token_batch_pack(token_batch *out, const dataset *set, record_list records) {
    int64_t tokens = 0;
    for (int64_t row = 0; row < records.count; row++)
        tokens += tokens_to_run(&set->records[records.indices[row]]);
    TRY(begin(out, records.count, tokens, FIELD_WEIGHTS));
    for (int64_t row = 0; row < records.count; row++) {
        const dataset_record *record = &set->records[records.indices[row]];
        const int32_t *ids = set->tokens.ids + record->start;
        for (int32_t position = 0; position < tokens_to_run(record); position++) {
            if (dataset_is_target(set, record, position + 1)) {
                push(out, FIELD_PREDICTORS, out->sizes[FIELD_IDS]);
                push(out, FIELD_TARGETS, ids[position + 1]);
            }
            push_token(out, records.indices[row], record->length, ids[position], position);
        }
        end_row(out, records.indices[row]);
    }
    return PLI_OK;
}

/* ---- Scored batches ---- */

static void push_real(token_batch *out, batch_field field, float value) {
    memcpy((int32_t *)out->fields[field].tensor.data + out->sizes[field]++, &value, sizeof value);
}

static int32_t key_token(const token_batch *out, int64_t key) {
    return ((const int32_t *)out->fields[FIELD_KEY_TOKENS].tensor.data)[key];
}

static int32_t common_prefix(const dataset *set, const dataset_record *a, const dataset_record *b) {
    const int32_t *ids = set->tokens.ids;
    int32_t common = 0, most = (int32_t)int_min(a->length, b->length);
    while (common < most && ids[a->start + (size_t)common] == ids[b->start + (size_t)common])
        common++;
    return common;
}

/* `before` is the previous row's record, or NULL to share nothing with it. */
static void push_scored(token_batch *out, const dataset *set, int64_t index,
                        const dataset_record *before, const token_scoring *scoring) {
    const dataset_record *record = &set->records[index];
    int32_t common = before ? common_prefix(set, before, record) : 0;
    int32_t keys_before = common ? before->length - 1 : 0;
    for (int32_t position = 0; position < record->length - 1; position++) {
        const int32_t *ids = set->tokens.ids + record->start + position;
        int32_t key = (int32_t)out->sizes[FIELD_KEY_TOKENS], twin = key - keys_before;
        bool is_shared = position < common && position < keys_before;
        push(out, FIELD_KEY_TOKENS, is_shared ? key_token(out, twin) : out->sizes[FIELD_IDS]);
        if (!is_shared) push_token(out, index, record->length, ids[0], position);
        token_prediction *next = &out->predictions[key];
        *next =
            (token_prediction){scoring->offsets[index] + position, ids[1],
                               .first = position + 1 < common ? out->predictions[twin].first : key};
        out->predictions[next->first].weight += scoring->weights[next->place];
    }
    push(out, FIELD_KEY_OFFSETS, out->sizes[FIELD_KEY_TOKENS]);
    end_row(out, index);
}

/* The head's gradient costs as much as the head, so tokens with no weight are kept apart. */
static void push_predictions(token_batch *out) {
    for (int64_t key = 0; key < out->sizes[FIELD_KEY_TOKENS]; key++) {
        token_prediction *next = &out->predictions[key];
        if (next->first != key) continue;
        bool has_weight = next->weight != 0;
        batch_field targets = has_weight ? FIELD_TARGETS : FIELD_SCORED_TARGETS;
        next->slot = (int32_t)out->sizes[targets];
        push(out, targets, next->id);
        push(out, has_weight ? FIELD_PREDICTORS : FIELD_SCORED_PREDICTORS, key_token(out, key));
        if (has_weight) push_real(out, FIELD_WEIGHTS, next->weight);
    }
}

pli_status token_batch_pack_scored(token_batch *out, const dataset *set, record_list records,
                                   const token_scoring *scoring, float divisor,
                                   bool shares_prefixes) {
    int64_t tokens = 0;
    for (int64_t row = 0; row < records.count; row++)
        tokens += int_max(set->records[records.indices[row]].length - 1, 0);
    TRY(begin(out, records.count, tokens, FIELD_TYPES));
    if (!mem_reserve(&out->predictions, &out->prediction_capacity, (size_t)tokens + 1,
                     sizeof *out->predictions))
        return PLI_ERROR_MEMORY;
    out->fields[FIELD_WEIGHTS].tensor.dtype = out->fields[FIELD_DIVISOR].tensor.dtype = PLI_F32;
    push_real(out, FIELD_DIVISOR, divisor);
    push(out, FIELD_KEY_OFFSETS, 0);
    for (int64_t row = 0; row < records.count; row++)
        push_scored(out, set, records.indices[row],
                    row && shares_prefixes ? &set->records[records.indices[row - 1]] : NULL,
                    scoring);
    push_predictions(out);
    return PLI_OK;
}

void token_batch_read_logprobs(const token_batch *batch, const pli_step_result *result,
                               const token_scoring *scoring) {
    for (int64_t key = 0; key < batch->sizes[FIELD_KEY_TOKENS]; key++) {
        const token_prediction *own = &batch->predictions[key];
        const token_prediction *first = &batch->predictions[own->first];
        const float *logprobs = result->statistics[first->weight == 0].tensor.data;
        scoring->logprobs[own->place] = logprobs[first->slot];
    }
}

/* ---- Texts, and padding ---- */

static void push_texts(token_batch *out, const dataset *set, const dataset_record *record) {
    size_t token = record->start;
    for (int32_t index = record->first_row; index < record->first_row + record->rows; index++) {
        const dataset_row *row = &set->rows[index];
        push(out, index == record->first_row ? FIELD_PREDICTORS : FIELD_DOCUMENTS,
             out->sizes[FIELD_ROW_RECORDS]);
        push(out, FIELD_PROMPT_LENGTHS, row->prompt_length);
        for (int32_t position = 0; position < row->length; position++, token++) {
            push_token(out, index, row->length, set->tokens.ids[token], position);
            push(out, FIELD_TYPES, set->types.ids[token]);
        }
        end_row(out, index);
    }
}

static pli_status fill_values(token_batch *out, const dataset *set, record_list records) {
    size_t width = (size_t)set->label_width, count = (size_t)records.count * width;
    if (!mem_reserve(&out->values, &out->value_capacity, count + 1, sizeof *out->values))
        return PLI_ERROR_MEMORY;
    memset(out->values, 0, count * sizeof *out->values);
    for (size_t row = 0; row < (size_t)records.count; row++) {
        const dataset_record *record = &set->records[records.indices[row]];
        const dataset_label *labels = set->labels + record->first_label;
        for (int32_t i = 0; i < record->labels; i++)
            out->values[row * width + (size_t)labels[i].index] = labels[i].value;
    }
    out->value_shape[0] = records.count;
    out->value_shape[1] = set->label_width;
    out->fields[FIELD_VALUES].tensor =
        (pli_tensor){out->values, PLI_F32, 2, out->value_shape, NULL};
    return PLI_OK;
}

pli_status token_batch_pack_texts(token_batch *out, const dataset *set, record_list records) {
    int64_t tokens = 0; /* no row is empty, so there are no more rows than this */
    for (int64_t i = 0; i < records.count; i++) tokens += set->records[records.indices[i]].length;
    TRY(begin(out, records.count, tokens, set->label_width ? FIELD_COUNT : FIELD_VALUES));
    for (int64_t i = 0; i < records.count; i++) {
        const dataset_record *record = &set->records[records.indices[i]];
        push(out, FIELD_TARGETS,
             record->labels ? set->labels[record->first_label].index : out->sizes[FIELD_DOCUMENTS]);
        push_texts(out, set, record);
    }
    return set->label_width ? fill_values(out, set, records) : PLI_OK;
}

/* Padding comes last in its row, where causal attention keeps it from every real token. */
pli_status token_batch_pad(token_batch *out, const dataset *set, record_list records, int64_t rows,
                           int64_t bucket) {
    static const dataset_record empty = {0};
    TRY(begin(out, rows, rows * bucket, FIELD_PREDICTORS));
    for (int64_t row = 0; row < rows; row++) {
        int64_t index = row < records.count ? records.indices[row] : 0;
        const dataset_record *record = row < records.count ? &set->records[index] : &empty;
        const int32_t *ids = set->tokens.ids + record->start;
        for (int32_t position = 0; position < bucket; position++) {
            bool real = position < record->length;
            bool predicts = dataset_is_target(set, record, position + 1);
            push_token(out, index, record->length, real ? ids[position] : 0, real ? position : 0);
            push(out, FIELD_TARGETS, predicts ? ids[position + 1] : -1);
        }
        end_row(out, index);
        out->batch.padding += bucket - record->length;
    }
    snprintf(out->key, sizeof out->key, "bucket %" PRId64, bucket);
    out->batch.key = out->key;
    return PLI_OK;
}

void token_batch_free(token_batch *out) {
    mem_free(out->block);
    mem_free(out->values);
    mem_free(out->predictions);
    *out = (token_batch){0};
}
