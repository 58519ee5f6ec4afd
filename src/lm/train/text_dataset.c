/* Tokenizing records as `classify` and `embed` do, and keeping their rows. */
#include "lm/train/text_dataset.h"

#include "base/scalar.h"
#include "lm/data/data.h"

#include <inttypes.h>

typedef struct {
    dataset *set;
    pli_data *data;
    text_shape shape;
    const input_rules *rules[2]; /* for a record's first row, and for the others */
    encoder_row row;
    int64_t truncated;
    /* Each record's label and place, until all labels are known. */
    text_record *labelled;
    size_t labelled_count, labelled_capacity;
} text_reader;

static pli_status add_row(text_reader *reader, dataset_record *record) {
    dataset *set = reader->set;
    const encoder_row *row = &reader->row;
    size_t count = row->ids.count;
    if (set->row_count == INT32_MAX || count > (size_t)(INT32_MAX - record->length))
        return FAIL(PLI_ERROR_ARGUMENT, "there are over %d texts, or tokens in one record",
                    INT32_MAX);
    if (!mem_reserve(&set->rows, &set->row_capacity, set->row_count + 1, sizeof *set->rows))
        return PLI_ERROR_MEMORY;
    set->rows[set->row_count++] = (dataset_row){(int32_t)count, (int32_t)row->prompt_length};
    record->length += (int32_t)count;
    record->rows++;
    TRY(pli_tokens_append(&set->tokens, row->ids.ids, count));
    set->fingerprint = random_bits(set->fingerprint, (int64_t)(count << 32 | row->prompt_length));
    for (size_t i = 0; i < count; i++) {
        int32_t type = row->types.count ? row->types.ids[i] : 0;
        TRY(pli_tokens_append(&set->types, &type, 1));
        set->fingerprint = random_bits(random_bits(set->fingerprint, row->ids.ids[i]), type);
    }
    return PLI_OK;
}

static pli_status keep_label(text_reader *reader, text_record *record) {
    TRY(label_parse(record));
    if (!mem_reserve(&reader->labelled, &reader->labelled_capacity, reader->labelled_count + 1,
                     sizeof *reader->labelled))
        return PLI_ERROR_MEMORY;
    reader->labelled[reader->labelled_count++] = (text_record){
        record->index, record->file, record->line, .label = json_incref(record->label)};
    return PLI_OK;
}

static pli_status add_record(text_reader *reader, text_record *given) {
    dataset *set = reader->set;
    if (!mem_reserve(&set->records, &set->capacity, set->count + 1, sizeof *set->records))
        return PLI_ERROR_MEMORY;
    dataset_record *record = &set->records[set->count++];
    *record =
        (dataset_record){set->tokens.count, .targets = 1, .first_row = (int32_t)set->row_count};
    bool matches = reader->shape == TEXTS_TO_MATCH, any_cut = false;
    for (size_t i = 0; i < (matches ? text_record_count(given) : 1); i++) {
        const input_rules *rules = reader->rules[i > 0];
        bool cut = false;
        TRY(matches ? input_from_texts(rules, text_record_text(given, i), NULL, &reader->row, &cut)
                    : input_from_record(rules, given, &reader->row, &cut));
        TRY(add_row(reader, record));
        any_cut |= cut;
    }
    reader->truncated += any_cut;
    set->fingerprint = random_bits(set->fingerprint, record->rows);
    return matches ? PLI_OK : keep_label(reader, given);
}

static pli_status read_all(text_reader *reader) {
    for (;;) {
        text_record record;
        bool found;
        TRY(data_next_texts(reader->data, reader->shape, &record, &found));
        if (!found) break;
        pli_status status = add_record(reader, &record);
        text_record_free(&record);
        if (status != PLI_OK) return data_blame(reader->data, status);
    }
    const char *name = data_name(reader->data);
    if (reader->set->count == 0) return FAIL(PLI_ERROR_ARGUMENT, "%s has no records", name);
    if (reader->truncated)
        pli_report(PLI_LOG_WARNING, "%s: cut %" PRId64 " of %zu records to %zu tokens", name,
                   reader->truncated, reader->set->count, reader->rules[0]->max_length);
    return PLI_OK;
}

static pli_status add_labels(text_reader *reader, pli_problem_type problem, label_scheme *scheme) {
    dataset *set = reader->set;
    if (!scheme->problem)
        TRY(label_scheme_make(scheme, reader->rules[0]->model, problem, reader->data,
                              reader->labelled, set->count));
    set->label_width = scheme->problem == PLI_PROBLEM_SINGLE_LABEL ? 0 : scheme->names.count;
    for (int i = 0; i < scheme->names.count; i++)
        for (const char *byte = scheme->names.items[i]; *byte; byte++)
            set->fingerprint = random_bits(set->fingerprint, (int64_t)i << 8 | (uint8_t)*byte);
    for (size_t i = 0; i < set->count; i++) {
        dataset_record *record = &set->records[i];
        record->first_label = set->label_count;
        pli_status status = label_scheme_apply(scheme, &reader->labelled[i], set);
        if (status != PLI_OK) return data_blame_record(reader->data, &reader->labelled[i], status);
        record->labels = (int32_t)(set->label_count - record->first_label);
    }
    return PLI_OK;
}

pli_status dataset_read_labelled(dataset *set, pli_data *data, const input_rules *rules,
                                 pli_problem_type problem, label_scheme *scheme) {
    text_reader reader = {set, data, TEXTS_ONE_OR_PAIR, .rules = {rules}};
    pli_status status = read_all(&reader);
    if (status == PLI_OK) status = add_labels(&reader, problem, scheme);
    for (size_t i = 0; i < reader.labelled_count; i++) text_record_free(&reader.labelled[i]);
    mem_free(reader.labelled);
    encoder_row_free(&reader.row);
    return status;
}

pli_status dataset_read_matches(dataset *set, pli_data *data, const input_rules *for_anchors,
                                const input_rules *for_documents) {
    text_reader reader = {set, data, TEXTS_TO_MATCH, .rules = {for_anchors, for_documents}};
    pli_status status = read_all(&reader);
    encoder_row_free(&reader.row);
    return status;
}
