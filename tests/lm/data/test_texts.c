/* The records of encoders: texts, pairs, negatives and labels, under their usual names. */
#include "lm/data/data.h"
#include "support/testing.h"
#include "support/tiny_encoder.h"

#include <unistd.h>

/* Each record as "text|pair|negative=label;", or else the error. A label that is a number has #. */
static const char *shown(pli_data *data, text_shape shape) {
    static text_buffer out;
    text_truncate(&out, 0);
    if (!data) return pli_last_error();
    text_record record;
    pli_status status;
    for (bool found; (status = data_next_texts(data, shape, &record, &found)) == PLI_OK && found;) {
        for (size_t i = 0; i < text_record_count(&record); i++)
            text_printf(&out, "%s%s", i ? "|" : "", text_record_text(&record, i).bytes);
        for (size_t i = 0; i < record.ids.count; i++)
            text_printf(&out, "%d:%d ", record.ids.ids[i],
                        record.types.count ? record.types.ids[i] : 0);
        double number;
        if (text_record_label_number(&record, &number))
            text_printf(&out, "=#%g", number);
        else if (record.label)
            text_printf(&out, "=%s", json_string_value(record.label));
        text_add(&out, ";");
        text_record_free(&record);
    }
    pli_data_free(data);
    return status == PLI_OK ? text_string(&out) : pli_last_error();
}

static const char *read_file(const char *name, const char *contents, const char *columns,
                             text_shape shape) {
    pli_data_options options = {.size = sizeof options, .columns = columns};
    return shown(pli_data_open(tiny_encoder_put(testing_folder(), name, contents), &options),
                 shape);
}

#define assert_reads(name, contents, columns, shape, wanted) \
    assert_string_equal(read_file(name, contents, columns, shape), wanted)

TEST(a_text_has_the_usual_names) {
    assert_reads("a.txt", "one\n\nsentence\n", NULL, TEXTS_ONE, "one;sentence;");
    assert_reads("a.json", "['a', {'text': 'b', 'query': 'q', 'answer': 'x'}]", NULL, TEXTS_ONE,
                 "a;b;");
    assert_reads("a.tsv", "idx\tSentence\tlabel\n0\ta\t1\n", NULL, TEXTS_ONE, "a=#1;");
    assert_reads("a.csv", "title,body\nt,b\n", "body", TEXTS_ONE, "b;");
    assert_reads("a.jsonl", "{'text': 'a', 'text_pair': null}", NULL, TEXTS_ONE, "a;");
}

TEST(a_blank_cell_is_an_empty_text) {
    assert_reads("a.csv", "id,text,label\n1,a,x\n2,,\n3,c,0.5\n", NULL, TEXTS_ONE, "a=x;;c=#0.5;");
}

TEST(a_pair_has_the_usual_names) {
    assert_reads(
        "a.jsonl",
        "{'text_pair': 'b', 'text': 'a', 'label': 'yes'}\n{'sentence1': 'c', 'sentence2': 'd', "
        "'score': 0.25}\n"
        "{'question': 'e', 'sentence': 'f', 'label': true}\n{'sentence': 'g', 'label': -1}",
        NULL, TEXTS_ONE_OR_PAIR, "a|b=yes;c|d=#0.25;e|f=#1;g=#-1;");
    assert_reads("a.csv", "Export\n\npremise;hypothesis;label\na;b;False\n", NULL, TEXTS_PAIR,
                 "a|b=#0;");
    assert_reads("a.csv", "x,y,stars\na,b,4\n", "y,x,label=stars", TEXTS_PAIR, "b|a=#4;");
    assert_reads("a.csv", "review,label\na,good\n", "review,label", TEXTS_ONE_OR_PAIR, "a=good;");
    assert_reads("a.csv", "text,stars,label\na,4,5\n", "label=stars", TEXTS_ONE, "a=#4;");
}

TEST(an_anchor_may_have_any_number_of_negatives) {
    assert_reads("a.jsonl",
                 "{'anchor': 'a', 'positive': 'p'}\n{'anchor': 'a', 'positive': 'p', 'negative': "
                 "['m', 'n']}",
                 NULL, TEXTS_TO_MATCH, "a|p;a|p|m|n;");
    assert_reads("a.csv",
                 "query,positive,negative_1,negative_2,negative_score\nq,p,m,n,1\nq,p,m,,1\n", NULL,
                 TEXTS_TO_MATCH, "q|p|m|n;q|p|m;");
    assert_reads("a.csv", "a,b,c,negative\n1,2,3,4\n", "a,b,negative=c", TEXTS_TO_MATCH, "1|2|3;");
    assert_reads("a.csv", "a,b,negative\n1,2,4\n", "a,b", TEXTS_TO_MATCH, "1|2;");
}

TEST(ids_lose_their_padding_and_keep_their_types) {
    assert_reads("a.jsonl",
                 "{'text': 'x', 'input_ids': [0, 5, 6, 0], 'attention_mask': [0, 1, 1, 0], "
                 "'token_type_ids': [0, 0, 1, 0], 'labels': 2}",
                 NULL, TEXTS_ONE, "5:0 6:1 =#2;");
    assert_reads("a.csv", "ids,label\n[5 6],1\n", NULL, TEXTS_PAIR, "5:0 6:0 =#1;");
}

TEST(a_record_of_another_shape_is_refused) {
    assert_text_has(read_file("a.csv", "question,answer\nq,a\n", NULL, TEXTS_ONE),
                    "a.csv:2: the record has both \"question\" and \"answer\"", "--columns");
    assert_text_has(read_file("a.txt", "a\n", NULL, TEXTS_TO_MATCH),
                    "an \"anchor\" and a \"positive\"");
    assert_text_has(read_file("a.csv", "x,y\n1,2\n", NULL, TEXTS_ONE),
                    "the header needs \"text\" or \"ids\", but has \"x\", \"y\"");
    assert_text_has(read_file("a.csv", "text,Text\n1,2\n", NULL, TEXTS_ONE), "two columns named");
    assert_text_has(read_file("a.jsonl", "{'x': 'a'}", "x,y", TEXTS_PAIR),
                    "needs \"x\" and \"y\", but has \"x\"");
    assert_text_has(read_file("a.jsonl", "{'text': 'a', 'ids': [1]}", NULL, TEXTS_ONE),
                    "both \"text\" and \"ids\"");
    assert_text_has(read_file("a.jsonl", "{'anchor': 'a', 'positive': 'p', 'negative': [1]}", NULL,
                              TEXTS_TO_MATCH),
                    "\"negative\" must be a string");
}

TEST(columns_for_the_other_kind_of_model_are_refused_when_it_reads) {
    assert_text_has(read_file("a.jsonl", "{'m': []}", "messages=m", TEXTS_ONE), "TEXT,PAIR",
                    "not \"messages=m\"");
    pli_data *data = pli_data_new();
    assert_ok(pli_data_set_columns(data, "anchor=a,positive=b"));
    assert_int_equal(pli_data_next(data, NULL, &(const pli_record *){0}), PLI_ERROR_ARGUMENT);
    assert_error_has("PROMPT,COMPLETION");
    pli_data_free(data);
}

TEST(the_share_that_is_read_grows_with_each_record) {
    pli_data *data =
        pli_data_open(tiny_encoder_put(testing_folder(), "a.txt", "abc\ndef\nghi\njkl\n"), NULL);
    for (int i = 1; i <= 4; i++) {
        text_record record;
        assert_ok(data_next_texts(data, TEXTS_ONE, &record, &(bool){0}));
        assert_float_equal(pli_data_share_read(data), i / 4.0, 1e-9);
        assert_false(data_would_wait(data));
        text_record_free(&record);
    }
    pli_data_free(data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_text_has_the_usual_names),
        cmocka_unit_test(a_blank_cell_is_an_empty_text),
        cmocka_unit_test(a_pair_has_the_usual_names),
        cmocka_unit_test(an_anchor_may_have_any_number_of_negatives),
        cmocka_unit_test(ids_lose_their_padding_and_keep_their_types),
        cmocka_unit_test(a_record_of_another_shape_is_refused),
        cmocka_unit_test(columns_for_the_other_kind_of_model_are_refused_when_it_reads),
        cmocka_unit_test(the_share_that_is_read_grows_with_each_record),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
