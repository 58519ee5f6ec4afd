/* Reading records for training: their targets, their end tokens and their limits. */
#include "lm/train/dataset.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/data/data.h"

#include <inttypes.h>

typedef struct {
    dataset *set;
    const pli_model *model;
    const pli_data *data;
    length_limit limit;
    int64_t truncated, targets;
} dataset_reader;

static bool gets_eos(const pli_record *record) {
    return record->kind != PLI_RECORD_IDS && record->kind != PLI_RECORD_CHAT;
}

static void note_end_token(dataset *set, int32_t id) {
    for (int i = 0; i < set->end_token_count; i++)
        if (set->end_tokens[i] == id) return;
    if (set->end_token_count < DATASET_MOST_END_TOKENS)
        set->end_tokens[set->end_token_count++] = id;
}

static pli_status add_record(dataset_reader *reader, const pli_record *record) {
    dataset *set = reader->set;
    size_t start = set->tokens.count;
    TRY(model_check_ids(reader->model, record->ids, record->count));
    TRY(pli_tokens_append(&set->tokens, record->ids, record->count));
    int64_t length = (int64_t)(set->tokens.count - start), most = reader->limit.max_length;
    if (length > most && !reader->limit.truncate)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the record has %" PRId64 " tokens%s, more than %s of %" PRId64
                    "; shorten it, or ask to truncate",
                    length, gets_eos(record) ? " with its EOS" : "", reader->limit.limit_name,
                    most);
    reader->truncated += length > most;
    length = int_min(length, most);
    set->tokens.count = start + (size_t)length;

    if (!mem_reserve(&set->records, &set->capacity, set->count + 1, sizeof *set->records) ||
        !mem_reserve(&set->is_target, &set->flag_capacity, set->tokens.count + 1, sizeof(bool)))
        return PLI_ERROR_MEMORY;
    dataset_record *added = &set->records[set->count++];
    *added = (dataset_record){.start = start, .length = (int32_t)length};
    set->fingerprint = random_bits(set->fingerprint, length);
    int32_t end_token = data_end_token(reader->data);
    for (size_t i = start; i < set->tokens.count; i++) {
        set->is_target[i] = record->targets[i - start];
        if (set->is_target[i] && set->tokens.ids[i] == end_token) note_end_token(set, end_token);
        added->targets += set->is_target[i];
        set->fingerprint =
            random_bits(set->fingerprint, 2 * (int64_t)set->tokens.ids[i] + set->is_target[i]);
    }
    reader->targets += added->targets;
    return PLI_OK;
}

void dataset_choose_eos(pli_data *data, const pli_model *model) {
    int32_t eos = eos_configured(model->config_file.root, model->generation_file.root);
    data_set_configured_eos(data, eos < model->config.vocabulary ? eos : -1);
}

pli_status dataset_read(dataset *set, const pli_model *model, const pli_tokenizer *tokenizer,
                        pli_data *data, length_limit limit) {
    dataset_reader reader = {.set = set, .model = model, .data = data, .limit = limit};
    dataset_choose_eos(data, model);
    for (;;) {
        const pli_record *record;
        TRY(data_next(data, DATA_TO_LEARN, tokenizer, model->no_tokenizer.message, &record));
        if (!record) break;
        pli_status status = add_record(&reader, record);
        if (status != PLI_OK) return data_blame(data, status);
    }
    if (set->count == 0 && !set->may_lack_targets)
        return FAIL(PLI_ERROR_ARGUMENT, "%s has no records", data_name(data));
    if (reader.targets == 0 && !set->may_lack_targets)
        return FAIL(PLI_ERROR_ARGUMENT, "%s has no targets: no record has a token %s",
                    data_name(data),
                    reader.truncated ? "left after its prompt or first token"
                                     : "after its first that no mask or weight leaves out");
    if (reader.truncated)
        pli_report(PLI_LOG_WARNING, "%s: cut %" PRId64 " of %zu records to %" PRId64 " tokens",
                   data_name(data), reader.truncated, set->count, limit.max_length);
    return PLI_OK;
}

void dataset_free(dataset *set) {
    pli_tokens_free(&set->tokens);
    mem_free(set->is_target);
    mem_free(set->records);
    pli_tokens_free(&set->types);
    mem_free(set->rows);
    mem_free(set->labels);
    *set = (dataset){0};
}

pli_status dataset_count_lengths(const dataset *set, int64_t *distinct) {
    int64_t longest = 0;
    for (size_t i = 0; i < set->count; i++) longest = int_max(longest, set->records[i].length);
    bool *seen = mem_zeroed((size_t)longest + 1, sizeof *seen);
    if (!seen) return PLI_ERROR_MEMORY;
    *distinct = 0;
    for (size_t i = 0; i < set->count; i++) {
        *distinct += !seen[set->records[i].length];
        seen[set->records[i].length] = true;
    }
    mem_free(seen);
    return PLI_OK;
}
