/* The commands run, export, explain and cache. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <stdlib.h>

static const char accumulate[] = "pliant graph 1\n"
                                 "symbol n min 0\n"
                                 "%x = input() : f32[n] \"x\"\n"
                                 "%total = state() : f32 \"total\"\n"
                                 "%sums = cumsum(%x; 0) : f32[n]\n"
                                 "%y = add(%sums, %total) : f32[n]\n"
                                 "%sum = sum(%x; 0) : f32\n"
                                 "%next = add(%total, %sum) : f32\n"
                                 "assign %total = %next\n"
                                 "output %y \"y\"\n"
                                 "end\n";

/* Works in a new folder, which holds that graph and the cache. */
static int enter(void **state) {
    (void)state;
    const char *folder = testing_folder();
    testing_write(folder, "graph.txt", accumulate, strlen(accumulate));
    setenv("PLIANT_CACHE_DIR", folder, 1);
    return chdir(folder);
}

TEST(run_takes_numbers_npy_and_safetensors) {
    assert_prints(
        PLIANT("run", "graph.txt", "x=[1,2,3]", "total=10", "--save-state", "s.safetensors"),
        "y: f32[3] = [11, 13, 16]\n");
    assert_prints(PLIANT("run", "graph.txt", "x=[1,2]", "total=0.5", "--out", "y.npy"),
                  "y: f32[2]\n");
    next_input = accumulate;
    int status = PLIANT("run", "-", "x=y.npy", "s.safetensors", "--json");
    assert_int_equal(take_summary("compiles"), 1);
    assert_prints(status,
                  "{\"name\":\"y\",\"dtype\":\"f32\",\"shape\":[2],\"values\":[17.5,21.0]}\n");
    assert_prints(PLIANT("run", "graph.txt", "x=[]", "total=0"), "y: f32[0] = []\n");

    assert_fails(PLIANT("run", "graph.txt", "x=[1]"), 1, "total (f32) has no value");
    assert_fails(PLIANT("run", "graph.txt", "z=[1]"), 1, "no input or state z");
    assert_fails(PLIANT("run", "graph.txt", "x=[[1],2]"), 1,
                 "neither an .npy file nor f32 numbers");
    assert_fails(PLIANT("run", "graph.txt", "x=[[1]]", "total=0"), 1,
                 "expected f32[n], got f32[1,1]");
    assert_fails(PLIANT("run", "graph.txt", "y.npy"), 1, "as in NAME=y.npy");
    assert_fails(PLIANT("run", "y.npy"), 1, "y.npy: ");
    assert_fails(PLIANT("run"), 2, "PROGRAM is missing");
}

TEST(an_export_runs_with_no_compiler) {
    assert_prints(PLIANT("export", "graph.txt", "--out", "sums.so"), "");
    setenv("PLIANT_CC", "false", 1);
    assert_prints(PLIANT("run", "sums.so", "x=[1,2]", "total=1"), "y: f32[2] = [2, 4]\n");
    unsetenv("PLIANT_CC");
    assert_fails(PLIANT("explain", "sums.so"), 1, "sums.so is a library");
    assert_int_equal(truncate("sums.so", 3000), 0);
    assert_fails(PLIANT("run", "sums.so"), 1, "sums.so: the file is damaged");
    assert_fails(PLIANT("export", "graph.txt"), 2, "--out FILE is missing");
}

TEST(the_cache_is_listed_and_cleared) {
    assert_int_equal(PLIANT("run", "graph.txt", "x=[1]", "total=0"), 0);
    assert_int_equal(PLIANT("cache"), 0);
    assert_text_has(out.bytes, "(x: f32[n]) -> (y: f32[n])\n1 program, ", "(limit 256.0 MiB)");
    assert_int_equal(PLIANT("cache", "clear"), 0);
    assert_text_has(out.bytes, "removed 1 program");
    assert_int_equal(PLIANT("cache", "list", "--json"), 0);
    assert_int_equal(summary_number("entries"), 0);
    assert_fails(PLIANT("cache", "purge"), 2, "give list or clear");
}

TEST(explain_answers_for_a_graph) {
    assert_int_equal(PLIANT("explain", "graph.txt"), 0);
    assert_text_has(out.bytes, "0 <= n\n", "cumsum", "outputs  4*n\n");
    assert_int_equal(PLIANT("explain", "graph.txt", "--show", "dot"), 0);
    assert_text_has(out.bytes, "digraph");
    assert_int_equal(PLIANT("explain", "graph.txt", "--size", "n=1000", "--json"), 0);
    assert_int_equal(summary_number("outputs_bytes"), 4000);
    assert_int_equal(PLIANT("explain", "graph.txt", "--budget", "1G", "--fit", "n", "--json"), 0);
    assert_in_range(summary_number("total_bytes"), (1 << 30) - 100, 1 << 30);
    assert_int_equal(summary_number("inputs_bytes"), 4 * summary_number("largest"));
    assert_fails(PLIANT("explain", "graph.txt", "--budget", "lots"), 2, "an amount such as");
    assert_fails(PLIANT("explain", "graph.txt", "--budget", "1G"), 1, "--fit SYMBOL");
    assert_fails(PLIANT("explain", "graph.txt", "--size", "n"), 1, "NAME=NUMBER");
    assert_fails(PLIANT("explain", "graph.txt", "--kv=f16"), 1, "--kv is for a model");
    assert_fails(PLIANT("export", "graph.txt", "--weights=int8", "--out=small.so"), 1,
                 "--weights is for a model");
}

TEST(explain_answers_for_a_model) {
    const char *model = tiny_model_write((tiny_model){0});
    assert_int_equal(PLIANT("explain", model), 0);
    assert_text_has(out.bytes, "attention(", "sigmoid mul mul", "memory at these sizes");
    assert_int_equal(PLIANT("explain", model, "--budget", "1G"), 0);
    assert_text_has(out.bytes, "the largest context that fits in 1.0 GiB is 128\n");
    assert_fails(PLIANT("explain", model, "--budget", "1K", "--context", "8"), 1, "nothing fits");
}

TEST(a_trace_holds_each_launch) {
    assert_int_equal(PLIANT("explain", "graph.txt", "--json"), 0);
    json_t *explained = json_loads(out.bytes, JSON_DISABLE_EOF_CHECK, NULL);
    assert_int_equal(PLIANT("run", "graph.txt", "x=[1]", "total=0", "--trace", "t.json"), 0);
    json_t *trace = json_load_file("t.json", 0, NULL),
           *events = json_object_get(trace, "traceEvents");
    assert_int_equal(json_array_size(events),
                     1 + json_array_size(json_object_get(explained, "steps")));
    double end = 0;
    for (size_t i = 1; i < json_array_size(events); i++) {
        double start, length;
        assert_int_equal(
            json_unpack(json_array_get(events, i), "{s:f,s:f}", "ts", &start, "dur", &length), 0);
        assert_true(start >= end - 1e-6);
        end = start + length;
    }
    assert_true(end > 0);
    json_decref(trace);
    json_decref(explained);
}

#define IN_A_FOLDER(test) cmocka_unit_test_setup(test, enter)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(run_takes_numbers_npy_and_safetensors),
        IN_A_FOLDER(an_export_runs_with_no_compiler),
        IN_A_FOLDER(the_cache_is_listed_and_cleared),
        IN_A_FOLDER(explain_answers_for_a_graph),
        IN_A_FOLDER(explain_answers_for_a_model),
        IN_A_FOLDER(a_trace_holds_each_launch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
