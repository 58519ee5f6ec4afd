/* The readers of data files and templates, on seeded mutations of good input. Each entry point
 * takes bytes in memory, as a fuzzer's does. */
#include "base/scalar.h"
#include "lm/rows/rows.h"
#include "lm/template/template.h"
#include "support/testing.h"

static pli_status read_rows(char *bytes, size_t length) {
    row_reader reader = {.name = "a", .source.stream = fmemopen(bytes, length, "r")};
    pli_status status = columns_choose(&reader.columns, NULL, NULL);
    for (bool found = true; status == PLI_OK && found;) {
        record_row row = {0};
        status = rows_next(&reader, &row, &found);
        row_free(&row);
    }
    fclose(reader.source.stream);
    rows_free(&reader);
    return status;
}

static pli_status render_template(char *bytes, size_t length) {
    json_t *variables =
        json_loads("{\"m\": [{\"r\": \" é\"}, {\"r\": \"a,b\", \"n\": 2.5}]}", 0, NULL);
    parsed_template parsed = {0};
    rendering result = {0};
    pli_status status = template_parse(&parsed, (span){bytes, length});
    if (status == PLI_OK) status = template_render(&parsed, variables, &result);
    arena_free(&parsed.memory);
    arena_free(&result.memory);
    json_decref(variables);
    return status;
}

/* Each round overwrites, inserts or removes a few runs of the seed's own bytes. */
static void mutate(pli_status (*reader)(char *, size_t), const char *seed) {
    enum { ROUNDS = 4000, ROOM = 1024 };
    size_t seed_length = strlen(seed);
    int refused = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char bytes[ROOM];
        size_t length = seed_length;
        memcpy(bytes, seed, length + 1);
        for (int edit = 0; edit < round % 4; edit++) {
            uint64_t bits = (uint64_t)random_bits(round, edit);
            size_t at = (bits & 0xFFFF) % (length - 4),
                   from = (bits >> 16 & 0xFFFF) % (seed_length - 4);
            size_t removed = bits >> 32 & 3, added = bits >> 34 & 3;
            memmove(bytes + at + added, bytes + at + removed, length - at - removed);
            memcpy(bytes + at, seed + from, added);
            length += added - removed;
            if ((bits >> 36 & 15) == 0) bytes[at] = (char)(bits >> 40);
        }
        pli_status status = reader(bytes, length);
        if (round % 4 == 0) assert_ok(status);
        assert_true(status == PLI_OK || status == PLI_ERROR_FORMAT ||
                    status == PLI_ERROR_UNSUPPORTED);
        refused += status != PLI_OK;
    }
    assert_true(refused > 0);
}

TEST(damaged_data_is_read_or_refused) {
    mutate(read_rows, "Title\r\nid;text;ids\n1;\"a\n\"\"é\";\n;;\n2;;1 2\n3;;\"[4]\"\n");
    mutate(read_rows, " [{\"text\": \"a\\\"\", \"x\": NaN},\n{\"ids\": [1, 2]}, \"é\"]\n");
}

TEST(damaged_templates_are_rendered_or_refused) {
    mutate(render_template,
           "{% for x in m[::-1] if x.r %}\n {{- x.r.strip().split(',')[-1] ~ loop.index0 }}"
           "{% if x is mapping and 'n' in x %}{{ x | tojson(indent=1) }}{% else %}{% break %}{% "
           "endif %}{% endfor %}{# é #}");
    mutate(
        render_template,
        "{% macro f(a, b=1) %}{{ (a * b, -7 // 2, 1.5e3, '\\u00e9') }}{% endmacro %}{% set n = "
        "namespace(a=[3, 1]) %}"
        "{% set n.a = n.a | sort | map('string') | list %}{{ f(n.a, b=2) }}{{ m[1] | dictsort }}");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damaged_data_is_read_or_refused),
        cmocka_unit_test(damaged_templates_are_rendered_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
