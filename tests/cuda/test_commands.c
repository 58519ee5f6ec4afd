/* The commands with --device cuda, compared with --device cpu. */
#include "cli/command_runner.h"
#include "cuda/gpu.h"
#include "support/tiny_model.h"

#include <math.h>

TEST(generation_gives_the_tokens_of_the_cpu) {
    const char *model = tiny_model_write((tiny_model){.dtype = PLI_BF16});
    char *wanted = NULL;
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        assert_int_equal(PLIANT("generate", model,
                                "--ids=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17", "--max-tokens=6",
                                "--ignore-eos", "--beams=2", "--json",
                                on_gpu ? "--device=cuda" : "--device=cpu"),
                         0);
        assert_true(take_summary("compiles") == 1);
        if (!wanted) wanted = strdup(out.bytes);
    }
    assert_string_equal(out.bytes, wanted);
    free(wanted);
}

TEST(training_gives_the_loss_of_the_cpu) {
    static const char records[] = "{\"ids\":[1,2,3,4,5]}\n{\"ids\":[9,8,7]}\n";
    const char *model = tiny_model_write((tiny_model){0}),
               *data = testing_write(testing_folder(), "set.jsonl", records, strlen(records));
    double losses[2];
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        assert_int_equal(PLIANT("train", model, "--data", data, "--out", testing_folder(),
                                "--steps=3", "--save-every=1", "--lr=0.01", "--json",
                                on_gpu ? "--device=cuda" : "--device=cpu"),
                         0);
        assert_true(take_summary("compiles") == 1);
        const char *last = strstr(out.bytes, "{\"step\":3,\"loss\":");
        assert_non_null(last);
        losses[on_gpu] = strtod(strchr(strchr(last, ','), ':') + 1, NULL);
    }
    assert_true(losses[0] > 0 && fabs(losses[1] - losses[0]) < 1e-4);
}

TEST(what_is_missing_is_named_before_the_model_is_read) {
    assert_fails(
        PLIANT("score", testing_folder(), "--ids=1", "--program=model.so", "--device=cuda"), 1,
        "only on the CPU");
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_fails(PLIANT("score", testing_folder(), "--ids=1", "--device=cuda"), 1,
                 "no CUDA-capable device");
    unsetenv("CUDA_VISIBLE_DEVICES");
}

/* Copies the stand-in to a folder of its own, beside a built-ins library that reports being
 * opened. */
TEST(nvrtc_gets_the_builtins_that_lie_beside_it) {
    if (!stand_in()) skip();
    static const char source[] = "#include <stdio.h>\n__attribute__((constructor)) static void "
                                 "opened(void) { fputs(\"built-ins\", stderr); }\n";
    static const char script[] =
        "cd \"$1\" && cc -shared -fPIC builtins.c -o libnvrtc-builtins.so.13.99 && "
        "cp -P " BUILD_DIR "/tests/stand_in/lib* . && LD_LIBRARY_PATH=$1 PLIANT_CACHE_SIZE=0 "
        "STAND_IN_NVRTC= " BUILD_DIR "/pliant run graph.txt x=1";
    static const char graph[] =
        "pliant graph 1\n%0 = input() : f32 \"x\"\n%1 = neg(%0) : f32\noutput %1 \"y\"\nend\n";
    const char *folder = testing_folder();
    testing_write(folder, "builtins.c", source, strlen(source));
    testing_write(folder, "graph.txt", graph, strlen(graph));
    assert_int_equal(finish(start((const char *[]){"/bin/sh", "-c", script, "sh", folder, NULL})),
                     0);
    assert_string_equal(text_string(&err), "built-ins");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(generation_gives_the_tokens_of_the_cpu),
        cmocka_unit_test(training_gives_the_loss_of_the_cpu),
        cmocka_unit_test(nvrtc_gets_the_builtins_that_lie_beside_it),
        cmocka_unit_test(what_is_missing_is_named_before_the_model_is_read)};
    return RUN_ON_GPU(tests, argc, argv);
}
