/* pliant eval gives the loss that training would, and pliant fields lists its tables. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <math.h>

static const char *model, *data;

static int set_up(void **state) {
    (void)state;
    static const char records[] =
        "{\"prompt\": \"abc\", \"completion\": \"de\"}\n"
        "\n"
        "{\"input_ids\": [1, 2, 3, 4, 5], \"labels\": [-100, -100, 3, -100, -100]}\n"
        "{\"ids\": [7]}\n"
        "{\"text\": \"hello there\"}\n";
    model = tiny_model_write((tiny_model){.config = "{\"eos_token_id\": 2}"});
    data = testing_write(testing_folder(), "set.jsonl", records, sizeof records - 1);
    return 0;
}

TEST(the_loss_is_that_of_training) {
    assert_int_equal(PLIANT("train", model, "--data", data, "--eval", data, "--out",
                            testing_folder(), "--steps=1", "--json"),
                     0);
    double loss = summary_number("initial_eval_loss"), targets = summary_number("tokens");

    assert_int_equal(PLIANT("eval", model, "--data", data, "--json", "--chunk=2"), 0);
    assert_true(summary_number("targets") == targets && summary_number("compiles") == 1);
    assert_true(fabs(summary_number("loss") - loss) < 1e-5);
    assert_true(fabs(summary_number("perplexity") / exp(loss) - 1) < 1e-5);
    assert_text_has(out.bytes,
                    "{\"targets\":3,\"loss\":", "\"line\":3}\n{\"targets\":0,\"loss\":null,");
}

TEST(a_long_record_is_refused_or_cut) {
    assert_fails(PLIANT("eval", model, "--data", data, "--context=7"), 1, "set.jsonl:5: ");
    assert_int_equal(PLIANT("eval", model, "--data", data, "--context=7", "--truncate"), 0);
    assert_text_has(out.bytes, "records 4  targets 10  loss ");
    assert_text_has(err.bytes, "cut 1 of 4 records");
}

TEST(data_with_no_targets_is_refused) {
    next_input = "{\"ids\": [7]}\n";
    assert_fails(PLIANT("eval", model, "--data=-"), 1, "has no targets");
    assert_fails(PLIANT("eval", model), 2, "--data FILE is missing");
}

TEST(fields_are_listed_by_table) {
    assert_int_equal(PLIANT("fields", "config"), 0);
    assert_text_has(out.bytes, "auto_map", "refused");
    assert_null(strstr(out.bytes, "lora_alpha"));
    assert_fails(PLIANT("fields", "weights"), 1, "there is no table \"weights\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_loss_is_that_of_training),
                                       cmocka_unit_test(a_long_record_is_refused_or_cut),
                                       cmocka_unit_test(data_with_no_targets_is_refused),
                                       cmocka_unit_test(fields_are_listed_by_table)};
    return cmocka_run_group_tests(tests, set_up, NULL);
}
