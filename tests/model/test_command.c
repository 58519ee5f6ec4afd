/* A whole model, compiled and run by the command that has the modelled instructions. */
#include "cli/command_runner.h"
#include "kernels/isa.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdlib.h>

static json_t *scores_under(const char *set, const char *folder, const char *chunk,
                            const char *threads) {
    setenv("PLIANT_ISA", set, 1);
    const char *words[] = {(BUILD_DIR "/tests/pliant_modelled"),
                           "score",
                           folder,
                           "--json",
                           "--text=the quick brown fox jumps over the lazy dog and runs away",
                           chunk,
                           threads,
                           NULL};
    if (finish(start(words)) != 0) fail_msg("%s", text_string(&err));
    json_t *record = json_loads(text_string(&out), JSON_DISABLE_EOF_CHECK, NULL),
           *scores = json_incref(json_object_get(record, "logprobs"));
    json_decref(record);
    assert_true(json_array_size(scores) > 32);
    return scores;
}

static void assert_one_answer_near_that_in_f32(const char *set) {
    const char *folder = tiny_model_write((tiny_model){.dtype = PLI_BF16});
    json_t *plain = scores_under("avx2", folder, "--chunk=64", "--threads=1"),
           *whole = scores_under(set, folder, "--chunk=64", "--threads=1"),
           *decoded = scores_under(set, folder, "--chunk=1", "--threads=2");
    assert_true(json_equal(whole, decoded));
    double error = 0;
    for (size_t i = 0; i < json_array_size(plain); i++)
        error += fabs(json_number_value(json_array_get(whole, i)) -
                      json_number_value(json_array_get(plain, i)));
    error /= (double)json_array_size(plain);
    assert_true(error > 1e-4 && error < 0.03); /* activations are rounded to bf16 */
    json_decref(plain);
    json_decref(whole);
    json_decref(decoded);
}

TEST(a_bf16_model_has_one_answer_near_that_in_f32) {
    assert_one_answer_near_that_in_f32("amx-model");
    assert_one_answer_near_that_in_f32("avx512-bf16-model");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bf16_model_has_one_answer_near_that_in_f32)};
    return isa_avx2.supported() ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
