/* A server's model runs on the CUDA device, from the server's own thread, and answers as on the
 * CPU. */
#include "cuda/gpu.h"
#include "lm/serve/client.h"
#include "support/tiny_encoder.h"

#include <math.h>

static test_server serve_on_gpu(const char *folder) {
    test_server served = {.model = pli_model_load(folder, NULL)};
    assert_made(served.model);
    served.server = pli_server_start(
        served.model, &(pli_server_options){sizeof(pli_server_options), .port = PLI_SET(0)});
    assert_made(served.server);
    served.port = server_info(&served).port;
    return served;
}

/* Compares the list of numbers at `path` in the two servers' answers. */
static void compare(const char *folder, const char *line, const char *body, const char *path,
                    size_t count) {
    test_server servers[] = {SERVE(folder, .host = NULL), serve_on_gpu(folder)};
    json_t *lists[2];
    for (int side = 0; side < 2; side++) {
        lists[side] = json_incref(at(post(&servers[side], line, body), path));
        assert_int_equal(json_array_size(lists[side]), count);
        stop_serving(&servers[side]);
    }
    for (size_t i = 0; i < count; i++) {
        double wanted = json_number_value(json_array_get(lists[0], i));
        assert_true(wanted != 0);
        assert_true(fabs(json_number_value(json_array_get(lists[1], i)) - wanted) < 1e-4);
    }
    for (int side = 0; side < 2; side++) json_decref(lists[side]);
}

TEST(a_batch_of_completions_has_the_log_probabilities_of_the_cpu) {
    compare(tiny_model_write((tiny_model){0}), COMPLETIONS,
            "{'prompt': ['abc', 'zyxwvuts'], 'max_tokens': 4, 'temperature': 0, 'logprobs': 1, "
            "'ignore_eos': true}",
            "choices.1.logprobs.token_logprobs", 4);
}

TEST(embeddings_are_those_of_the_cpu) {
    compare(tiny_encoder_write((tiny_encoder){.modules = "Pooling Normalize"}),
            "POST /v1/embeddings", "{'input': ['a b', 'c d e f']}", "data.1.embedding",
            TINY_ENCODER_WIDTH);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_of_completions_has_the_log_probabilities_of_the_cpu),
        cmocka_unit_test(embeddings_are_those_of_the_cpu)};
    int failed = RUN_ON_GPU(tests, argc, argv);
    response_free(&latest);
    return failed;
}
