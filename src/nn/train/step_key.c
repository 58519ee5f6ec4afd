/* Making and comparing the keys of a step cache. */
#include "nn/train/step_key.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"

#include <stdlib.h>
#include <string.h>

pli_status step_check_fields(const pli_batch *batch) {
    if (batch->field_count < 0 || (batch->field_count && !batch->fields))
        return FAIL(PLI_ERROR_ARGUMENT, "the batch has %d fields%s", batch->field_count,
                    batch->fields ? "" : ", and their list is NULL");
    for (int i = 0; i < batch->field_count; i++) {
        const pli_field *field = &batch->fields[i];
        if (!field->name) return FAIL(PLI_ERROR_ARGUMENT, "field %d of the batch has no name", i);
        int64_t bytes;
        TRY(shape_bytes(field->name, field->tensor.dtype, field->tensor.rank, field->tensor.shape,
                        &bytes));
    }
    return PLI_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const pli_field *)a)->name, ((const pli_field *)b)->name);
}

static void print_field(text_buffer *out, const pli_field *field, bool with_sizes) {
    const pli_tensor *tensor = &field->tensor;
    text_printf(out, "%s%s: ", out->length ? ", " : "", field->name);
    tensor_print_type(out, tensor->dtype, with_sizes ? tensor->rank : 0, tensor->shape);
    for (int axis = 0; !with_sizes && axis < tensor->rank; axis++)
        text_printf(out, "%s_%s", axis ? "," : "[", axis + 1 == tensor->rank ? "]" : "");
}

static pli_status print_fields(step_key *key, pli_field *fields, int count, bool with_shapes) {
    qsort(fields, (size_t)count, sizeof *fields, compare_names);
    for (int i = 0; i < count; i++) {
        if (i && compare_names(&fields[i - 1], &fields[i]) == 0)
            return FAIL(PLI_ERROR_ARGUMENT, "the batch has two fields named %s", fields[i].name);
        print_field(&key->fields, &fields[i], false);
        if (with_shapes) print_field(&key->shapes, &fields[i], true);
    }
    return key->fields.failed || key->shapes.failed ? PLI_ERROR_MEMORY : PLI_OK;
}

static XXH128_hash_t hash_of_state(const pli_train_state *state) {
    const uint64_t words[] = {state->structure.low64, state->structure.high64, state->sharded,
                              (uint64_t)pli_communicator_rank(state->communicator),
                              (uint64_t)pli_communicator_ranks(state->communicator)};
    return XXH3_128bits(words, sizeof words);
}

pli_status step_key_fill(step_key *key, const step_request *request, pli_cache_mode mode) {
    const pli_batch *batch = &request->batch;
    TRY(step_check_fields(batch));
    *key = (step_key){.state = hash_of_state(request->state),
                      .objective = request->objective ? request->objective->identity : 0,
                      .kind = request->kind,
                      .named = batch->key != NULL};
    if (key->named) text_printf(&key->shapes, "the key \"%s\"", batch->key);
    pli_field *fields = mem_zeroed((size_t)batch->field_count, sizeof *fields);
    if (!fields) return PLI_ERROR_MEMORY;
    for (int i = 0; i < batch->field_count; i++) fields[i] = batch->fields[i];
    pli_status status =
        print_fields(key, fields, batch->field_count, !key->named && mode == PLI_CACHE_PER_SHAPE);
    mem_free(fields);
    return status;
}

void step_key_free(step_key *key) {
    text_free(&key->fields);
    text_free(&key->shapes);
}

bool step_key_same_fields(const step_key *a, const step_key *b) {
    return strcmp(text_string(&a->fields), text_string(&b->fields)) == 0;
}

key_match step_key_compare(const step_key *a, const step_key *b) {
    if (!XXH128_isEqual(a->state, b->state)) return DIFFERS_IN_STATE;
    if (a->objective != b->objective || a->kind != b->kind) return DIFFERS_IN_OBJECTIVE;
    bool same_shapes =
        a->named == b->named && strcmp(text_string(&a->shapes), text_string(&b->shapes)) == 0;
    if (same_shapes && a->named) return SAME_KEY;
    if (!step_key_same_fields(a, b)) return DIFFERS_IN_FIELDS;
    return same_shapes ? SAME_KEY : DIFFERS_IN_SHAPE;
}

uint64_t step_key_hash(const step_key *key) {
    const uint64_t words[] = {key->state.low64, key->objective, key->kind,
                              XXH3_64bits(key->shapes.bytes, key->shapes.length),
                              key->named ? 0 : XXH3_64bits(key->fields.bytes, key->fields.length)};
    return XXH3_64bits(words, sizeof words);
}
