/* From the labels that files have, which are names, numbers or lists of those, to a head's outputs.
 * A table's cells are all strings, so a string that spells a number counts as that too. */
#include "lm/train/labels.h"

#include "base/scalar.h"
#include "lm/common/json_text.h"
#include "lm/data/data.h"
#include "lm/load/new_task.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

/* ---- One label, or one item of a list ---- */

static size_t item_count(const json_t *label) {
    return json_is_array(label) ? json_array_size(label) : 1;
}

static json_t *item_at(json_t *label, size_t index) {
    return json_is_array(label) ? json_array_get(label, index) : label;
}

/* NaN if it is none. */
static double number_of(json_t *item) {
    double number;
    return text_record_label_number(&(text_record){.label = item}, &number) ? number : NAN;
}

/* As in Python, 1.0 is real and 1 is not. */
static bool is_real(json_t *item) {
    double number = number_of(item);
    const char *text = json_string_value(item);
    return !isnan(number) &&
           (json_is_real(item) || number != floor(number) || (text && strchr(text, '.')));
}

static const char *name_of(json_t *item, char spelled[static 32]) {
    if (json_is_string(item)) return json_string_value(item);
    if (json_is_boolean(item)) return json_is_true(item) ? "true" : "false";
    if (json_is_integer(item))
        snprintf(spelled, 32, "%lld", (long long)json_integer_value(item));
    else
        snprintf(spelled, 32, "%.15g", json_real_value(item));
    return spelled;
}

pli_status label_parse(text_record *record) {
    if (!record->label)
        return FAIL(PLI_ERROR_FORMAT,
                    "the record has no \"label\"; name its column (--columns label=NAME)");
    const char *cell = json_string_value(record->label);
    if (cell && cell[0] == '[') {
        json_error_t error;
        json_t *list = json_text_parse_record(cell, strlen(cell), &error);
        if (!list) TRY(json_had_memory(&error));
        if (!list && cell[1] == '\'')
            return FAIL(PLI_ERROR_FORMAT, "the label %.100s is a list in Python's syntax; use JSON",
                        cell);
        if (list) json_decref(record->label), record->label = list;
    }
    for (size_t i = 0; i < item_count(record->label); i++) {
        const json_t *item = item_at(record->label, i);
        const char *text = json_string_value(item);
        if (text ? strlen(text) != json_string_length(item)
                 : !json_is_number(item) && !json_is_boolean(item))
            return FAIL(PLI_ERROR_FORMAT, "a label must be a name or a finite number, not %s",
                        json_text_describe(item).text);
    }
    return PLI_OK;
}

/* ---- The scheme ---- */

typedef struct {
    bool any_list, any_real, all_numbers, all_shares, same_length;
} label_survey;

static label_survey survey(const text_record *records, size_t count) {
    label_survey all = {.all_numbers = true, .all_shares = true, .same_length = true};
    for (const text_record *record = records; record < records + count; record++) {
        all.any_list |= json_is_array(record->label);
        all.same_length &= item_count(record->label) == item_count(records->label);
        for (size_t i = 0; i < item_count(record->label); i++) {
            double number = number_of(item_at(record->label, i));
            all.any_real |= is_real(item_at(record->label, i));
            all.all_numbers &= !isnan(number);
            all.all_shares &= number >= 0 && number <= 1;
        }
    }
    return all;
}

/* A head's size decides as in transformers. For a new head, real numbers ask for one output. */
static pli_problem_type usual_problem(label_survey all, int labels) {
    if (labels == 1) return PLI_PROBLEM_REGRESSION;
    if (all.any_list) return PLI_PROBLEM_MULTI_LABEL;
    return !labels && all.all_numbers && all.any_real ? PLI_PROBLEM_REGRESSION
                                                      : PLI_PROBLEM_SINGLE_LABEL;
}

static bool is_dense(label_survey all, pli_problem_type problem, size_t length) {
    if (problem != PLI_PROBLEM_MULTI_LABEL) return problem == PLI_PROBLEM_REGRESSION;
    return all.all_numbers &&
           (all.any_real || (all.all_shares && all.same_length && (length > 1 || !all.any_list)));
}

static pli_status add_name(label_scheme *scheme, const char *name) {
    const char *copy = arena_string(&scheme->memory, name);
    return copy && VEC_PUSH(&scheme->memory, &scheme->names, copy) &&
                   map_put(&scheme->places, &scheme->memory, name, strlen(name), scheme)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

static bool is_whole_number(const char *name) {
    name += *name == '-';
    return *name && !name[strspn(name, "0123456789")];
}

/* Whole numbers come first, by their values, and then the other names by their bytes. */
static int in_label_order(const void *left, const void *right) {
    const char *a = *(const char *const *)left, *b = *(const char *const *)right;
    if (is_whole_number(a) != is_whole_number(b)) return is_whole_number(a) ? -1 : 1;
    long long x = strtoll(a, NULL, 10), y = strtoll(b, NULL, 10);
    return is_whole_number(a) && x != y ? (x > y) - (x < y) : strcmp(a, b);
}

static pli_status collect_names(label_scheme *scheme, const text_record *records, size_t count) {
    char spelled[32];
    for (size_t i = 0; scheme->dense && i < item_count(records->label); i++) {
        snprintf(spelled, sizeof spelled, "LABEL_%zu", i);
        TRY(add_name(scheme, spelled));
    }
    if (scheme->dense) return PLI_OK;
    for (const text_record *record = records; record < records + count; record++)
        for (size_t i = 0; i < item_count(record->label); i++) {
            const char *name = name_of(item_at(record->label, i), spelled);
            if (!map_get(&scheme->places, name, strlen(name))) TRY(add_name(scheme, name));
        }
    if (scheme->names.count)
        qsort(scheme->names.items, (size_t)scheme->names.count, sizeof(char *), in_label_order);
    return PLI_OK;
}

/* Whether a name is a number with a decimal comma. */
static bool has_decimal_comma(const char *name) {
    const char *comma = name ? name + strspn(name, "-0123456789") : "";
    return *comma == ',' && comma > name && is_whole_number(comma + 1);
}

/* One "n/a" among real numbers would otherwise make a class of each. */
static pli_status check_are_classes(const pli_data *data, const text_record *records, size_t count,
                                    label_survey all) {
    for (const text_record *record = records; record < records + count; record++) {
        if (!isnan(number_of(record->label))) continue;
        if (!all.any_real && !has_decimal_comma(json_string_value(record->label))) continue;
        pli_fail(PLI_ERROR_FORMAT,
                 "the labels look like real numbers, but %s is not one; correct it, or take them "
                 "all as names (--problem-type single-label)",
                 json_text_describe(record->label).text);
        return data_blame_record(data, record, PLI_ERROR_FORMAT);
    }
    return PLI_OK;
}

/* Such names may be meant to differ, as "US" and "us" are, but more often one is mistyped. */
static pli_status warn_of_near_twins(label_scheme *scheme, const pli_data *data) {
    map seen = {0};
    for (int i = 0; i < scheme->names.count; i++) {
        char *key = arena_string(&scheme->memory, scheme->names.items[i]);
        if (!key) return PLI_ERROR_MEMORY;
        size_t length = 0;
        for (const char *byte = key; *byte; byte++)
            if (!isspace((uint8_t)*byte)) key[length++] = (char)tolower((uint8_t)*byte);
        const char **twin = map_get(&seen, key, length);
        if (twin)
            pli_report(PLI_LOG_WARNING, "%s: \"%.100s\" and \"%.100s\" are taken as two labels",
                       data_name(data), *twin, scheme->names.items[i]);
        if (!map_put(&seen, &scheme->memory, key, length, &scheme->names.items[i]))
            return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

pli_status label_scheme_make(label_scheme *scheme, const pli_model *model, pli_problem_type problem,
                             const pli_data *data, const text_record *records, size_t count) {
    int labels = model->config.task == TASK_CLASSIFIER ? model->config.labels : 0;
    label_survey all = survey(records, count);
    if (!problem && labels) TRY(classifier_problem_type(model, &problem));
    scheme->problem = problem ? problem : usual_problem(all, labels);
    scheme->dense = is_dense(all, scheme->problem, item_count(records->label));
    for (int i = 0; i < labels; i++) TRY(add_name(scheme, model->sentence.labels.items[i]));
    if (!labels && !problem && scheme->problem == PLI_PROBLEM_SINGLE_LABEL)
        TRY(check_are_classes(data, records, count, all));
    if (!labels) TRY(collect_names(scheme, records, count));
    if (!labels) TRY(warn_of_near_twins(scheme, data));
    scheme->indexed = true;
    for (int i = scheme->names.count - 1; i >= 0; i--) {
        const char **name = &scheme->names.items[i];
        scheme->indexed &= !is_whole_number(*name);
        if (!map_put(&scheme->places, &scheme->memory, *name, strlen(*name), name))
            return PLI_ERROR_MEMORY;
    }
    if (scheme->names.count == 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s has only empty lists of labels", data_name(data));
    if (scheme->names.count > 1 || scheme->problem != PLI_PROBLEM_SINGLE_LABEL) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s has only the label \"%.100s\", and choosing one needs at least two",
                labels ? "the model" : data_name(data), scheme->names.items[0]);
}

void label_scheme_free(label_scheme *scheme) {
    arena_free(&scheme->memory);
    *scheme = (label_scheme){0};
}

/* ---- A record's labels ---- */

static pli_status find_label(const label_scheme *scheme, json_t *item, int32_t *index) {
    char spelled[32];
    const char *name = name_of(item, spelled),
               **place = map_get(&scheme->places, name, strlen(name));
    double number = scheme->indexed && !place ? number_of(item) : NAN;
    if (place || (number >= 0 && number < scheme->names.count && number == floor(number))) {
        *index = place ? (int32_t)(place - scheme->names.items) : (int32_t)number;
        return PLI_OK;
    }
    text_buffer known = {0};
    for (int i = 0; i < scheme->names.count && known.length < 300; i++)
        text_printf(&known, "%s\"%s\"", i ? ", " : "", scheme->names.items[i]);
    pli_fail(PLI_ERROR_ARGUMENT, "the label \"%.100s\" is none of the model's %d, which are %.300s",
             name, scheme->names.count, text_string(&known));
    text_free(&known);
    return PLI_ERROR_ARGUMENT;
}

static pli_status find_value(const label_scheme *scheme, json_t *item, float *value) {
    double number = number_of(item);
    bool is_share = scheme->problem == PLI_PROBLEM_MULTI_LABEL;
    if (is_share ? !(number >= 0 && number <= 1) : !(fabs(number) <= FLT_MAX))
        return FAIL(PLI_ERROR_ARGUMENT, "the label must be a number%s, not %s",
                    is_share ? " from 0 to 1" : " for regression", json_text_describe(item).text);
    *value = (float)number;
    return PLI_OK;
}

pli_status label_scheme_apply(const label_scheme *scheme, const text_record *record, dataset *set) {
    size_t count = item_count(record->label);
    if (scheme->dense && count != (size_t)scheme->names.count)
        return FAIL(PLI_ERROR_ARGUMENT, "the label has %zu values, but the model has %d outputs",
                    count, scheme->names.count);
    if (scheme->problem == PLI_PROBLEM_SINGLE_LABEL && count != 1)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the record has %zu labels, but the classifier chooses one (--problem-type)",
                    count);
    if (!mem_reserve(&set->labels, &set->label_capacity, set->label_count + count + 1,
                     sizeof *set->labels))
        return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) {
        json_t *item = item_at(record->label, i);
        dataset_label label = {(int32_t)i, 1};
        TRY(scheme->dense ? find_value(scheme, item, &label.value)
                          : find_label(scheme, item, &label.index));
        set->labels[set->label_count++] = label;
        int64_t bits;
        memcpy(&bits, &label, sizeof bits);
        set->fingerprint = random_bits(set->fingerprint, bits);
    }
    set->fingerprint = random_bits(set->fingerprint, (int64_t)count);
    return PLI_OK;
}
