/* A classifier's labels. The first part is one label a line, and each that is accepted must be an
 * output of the new head. The second is an adapter's file of two labels. */
#include "fuzz/fuzzing.h"
#include "lm/common/json_text.h"
#include "lm/load/new_task.h"
#include "lm/train/labels.h"

#include <math.h>

enum { MOST_RECORDS = 64 };

static void check_scheme(const text_record *records, size_t count, pli_problem_type problem) {
    static const pli_model bare;
    pli_data *data = pli_data_new();
    label_scheme scheme = {0};
    dataset set = {0};
    if (accepted(label_scheme_make(&scheme, &bare, problem, data, records, count)))
        for (size_t i = 0; i < count; i++) {
            bool fits = accepted(label_scheme_apply(&scheme, &records[i], &set));
            REQUIRE(fits || scheme.dense || scheme.problem == PLI_PROBLEM_SINGLE_LABEL);
        }
    for (const dataset_label *label = set.labels; set.label_count--; label++)
        REQUIRE(label->index >= 0 && label->index < scheme.names.count && isfinite(label->value));
    dataset_free(&set);
    label_scheme_free(&scheme);
    pli_data_free(data);
}

static void check_file(span text) {
    pli_model model = {.config.labels = 2};
    settings_file file;
    if (accepted(settings_parse(&file, "labels", text.bytes, text.length)) &&
        accepted(classifier_read_labels(&model, &file)))
        REQUIRE(pli_model_label(&model, 1) && !pli_model_label(&model, 2));
    settings_close(&file);
    arena_free(&model.memory);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span rest = {(const char *)bytes, length};
    check_file(second_part(&rest, span_of("{}")));
    text_record records[MOST_RECORDS] = {0};
    size_t count = 0;
    while (rest.length && count < MOST_RECORDS) {
        const char *end = memchr(rest.bytes, '\n', rest.length);
        size_t line = end ? (size_t)(end - rest.bytes) + 1 : rest.length;
        records[count].label = json_text_parse_record(rest.bytes, line, &(json_error_t){0});
        if (accepted(label_parse(&records[count])))
            count++;
        else
            text_record_free(&records[count]);
        rest = span_from(rest, line);
    }
    for (int problem = PLI_PROBLEM_AUTO; count && problem <= PLI_PROBLEM_REGRESSION; problem++)
        check_scheme(records, count, (pli_problem_type)problem);
    for (size_t i = 0; i < count; i++) text_record_free(&records[i]);
    return 0;
}
