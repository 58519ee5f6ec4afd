/* The Jinja subset. tests/peers compares it with Jinja2 at length. */
#include "lm/text/template/template.h"
#include "support/testing.h"

static text_buffer page;

static pli_status render(const char *source) {
    json_t *variables = json_loads(
        "{\"m\": [{\"role\": \"user\", \"content\": \" é \"}, {\"role\": \"tool\", \"n\": 2.0}]}",
        0, NULL);
    parsed_template parsed = {0};
    rendering result = {0};
    pli_status status = template_parse(&parsed, span_of(source));
    if (status == PLI_OK) status = template_render(&parsed, variables, &result);
    mem_fail_after(-1);
    text_truncate(&page, 0);
    span_append(&page, result.text);
    arena_free(&parsed.memory);
    arena_free(&result.memory);
    json_decref(variables);
    return status;
}

TEST(templates_give_what_jinja_gives) {
    static const char *const cases[][2] = {
        {"  {% if m %}\n a\n  {% endif %}\n b {#- c -#} d {{- ' e' }}\n", " a\n bd e"},
        {"{% for x in m[::-1] %}{{ loop.index }}{{ x.content | default('-') | trim }}{% endfor %}",
         "1-2é"},
        {"{% set a = 1 %}{% set n = namespace(a=1) %}{% for x in m %}{% set a = 2 %}"
         "{% set n.a = n.a * 3 %}{% endfor %}{{ a }} {{ n.a }}",
         "1 9"},
        {"{{ m[1] | tojson }} {{ m[1] }}",
         "{\"role\": \"tool\", \"n\": 2.0} {'role': 'tool', 'n': 2.0}"},
        {"{{ m | rejectattr('role', 'eq', 'user') | map(attribute='role') | join }}", "tool"},
        {"{{ 'a</t>\\n\\nb'.split('</t>')[-1].lstrip('\\n') ~ -7 // 2 ~ none }}", "b-4None"},
        {"{% macro f(n) %}{{ f(n - 1) ~ n if n }}{% endmacro %}{{ f(3) }}", "123"},
        {"{% for k, v in {'b': 1, 'a': 2} | dictsort %}{{ k }}{% break %}{% endfor %}", "a"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(render(cases[i][0]));
        assert_string_equal(text_string(&page), cases[i][1]);
    }
}

TEST(faults_and_missing_constructs_are_named) {
    static const char *const cases[][2] = {
        {"\n{% include 'x' %}", "line 2: the tag \"include\" is not implemented"},
        {"\n\n{{ m | wordwrap }}", "line 3: the filter \"wordwrap\" is not implemented"},
        {"{{ m is escaped }}", "the test \"escaped\" is not implemented"},
        {"{{ 'a'.zfill(2) }}", "the method \"zfill\" is not implemented"},
        {"{{ m[0].absent.x }}", "\"absent\" is undefined"},
        {"{{ 'a' + none }}", "cannot take none"},
        {"{{ raise_exception('No ' ~ 'system') }}", "refuses this chat: No system"},
        {"{% if m %}", "endif"},
        {"{{ 'a }}", "never closed"},
        {"{% break %}", "out of place"},
        {"{{ 9223372036854775807 + 1 }}", "64 bits"},
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested deeper than the limit"},
        {"{{ '' * 10 ** 12 }}", "steps"},
        {"{{ 'a' * 1000 * 1000000 }}", "MiB"},
        {"{{ range(10 ** 9) }}", "limit of 100000"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_not_equal(render(cases[i][0]), PLI_OK);
        assert_error_has(cases[i][1]);
    }
    char deep[2000] = "{{";
    memset(deep + 2, '(', sizeof deep - 5);
    memset(deep + sizeof deep - 3, '}', 2);
    assert_int_equal(render(deep), PLI_ERROR_UNSUPPORTED);
}

TEST(each_failed_allocation_is_an_error) {
    pli_status status = PLI_ERROR_MEMORY;
    int64_t count = 0;
    for (; status == PLI_ERROR_MEMORY; count++) {
        mem_fail_after(count);
        status = render("{% for i in range(300) %}{{ m | tojson }}{% endfor %}");
    }
    assert_ok(status);
    assert_true(count > 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(templates_give_what_jinja_gives),
        cmocka_unit_test(faults_and_missing_constructs_are_named),
        cmocka_unit_test(each_failed_allocation_is_an_error),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    text_free(&page);
    return failed;
}
