/* No output replaces an input, and the options that name an adapter. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <stdlib.h>

static const char graph[] = "pliant graph 1\n"
                            "%x = input() : f32 \"x\"\n"
                            "%total = state() : f32 \"total\"\n"
                            "%next = add(%total, %x) : f32\n"
                            "assign %total = %next\n"
                            "output %next \"y\"\n"
                            "end\n";

static const char records[] = "{\"ids\": [1, 2]}\n";

static int enter(void **state) {
    (void)state;
    const char *folder = testing_folder();
    setenv("PLIANT_CACHE_DIR", testing_folder(), 1);
    setenv("HF_HUB_OFFLINE", "1", 1);
    testing_write(folder, "graph.txt", graph, strlen(graph));
    assert_int_equal(chdir(folder) || mkdir("shards", 0777), 0);
    testing_write("shards", "a.jsonl", records, strlen(records));
    testing_write("shards", "b.jsonl", records, strlen(records));
    assert_int_equal(rename(tiny_model_write((tiny_model){.sharded = true}), "model"), 0);
    pli_model *model = tiny_model_open("model");
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_ok(pli_model_save(model, "adapter"));
    pli_model_free(model);
    return 0;
}

static void assert_spares(const char *path, const char *const *words) {
    struct stat before, after;
    assert_int_equal(lstat(path, &before), 0);
    assert_fails(finish(start(words)), 1, "would overwrite");
    assert_int_equal(lstat(path, &after), 0);
    assert_true(file_is_same(&before, &after) && before.st_size == after.st_size);
}

TEST(a_trace_spares_the_data_by_any_name) {
    assert_int_equal(symlink("shards/b.jsonl", "soft") || link("shards/b.jsonl", "hard"), 0);
    const char *names[] = {"shards/b.jsonl", "./model/../shards//b.jsonl", "soft", "hard"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        assert_spares(names[i],
                      COMMAND("score", "model", "--data", "shards/b.jsonl", "--trace", names[i]));
    assert_spares(names[0], COMMAND("score", "model", "--data", "soft", "--trace", names[0]));
    assert_spares(names[0], COMMAND("generate", "model", "--data", "shards", "--trace", names[0]));
    assert_spares(names[0], COMMAND("train", "model", "--data", "shards/a.jsonl", "--eval",
                                    "shards/a.jsonl", names[0], "--out", "o", "--trace", names[0]));
}

TEST(no_output_replaces_a_file_of_the_model) {
    const char *names[] = {"model/config.json", "model/part-1.safetensors", "model/tokenizer.json"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        assert_spares(names[i], COMMAND("score", "model", "--ids", "1", "--trace", names[i]));
        assert_spares(names[i], COMMAND("export", "adapter", "--out", names[i]));
    }
    const char *factors = "adapter/adapter_model.safetensors";
    assert_spares(factors, COMMAND("score", "model", "--adapter", "adapter", "--ids", "1",
                                   "--trace", factors));
    assert_int_equal(mkdir("run", 0777), 0);
    assert_fails(PLIANT("train", "model", "--data", "shards", "--out", "run", "--trace",
                        "run/model.safetensors"),
                 1, "a file of the run");
    testing_write("model", "trace.json", "", 0);
    assert_false(pli_model_has_file("model", "model/trace.json", true));
}

TEST(run_and_export_spare_their_inputs) {
    pli_tensor values[] = {{.data = &(float){1}, .dtype = PLI_F32},
                           {.data = &(float){2}, .dtype = PLI_F32}};
    const char *names[] = {"total", "x"};
    assert_ok(pli_npy_write("x.npy", values));
    assert_ok(pli_tensor_file_write("both", 2, names, values));
    assert_ok(pli_tensor_file_write("state", 1, names, values));
    assert_spares("graph.txt", COMMAND("export", "graph.txt", "--out", "./graph.txt"));
    assert_spares("graph.txt", COMMAND("run", "graph.txt", "both", "--save-state", "graph.txt"));
    assert_spares("x.npy", COMMAND("run", "graph.txt", "x=x.npy", "state", "--out", "x.npy"));
    assert_spares("state", COMMAND("run", "graph.txt", "x=1", "state", "--out", "state"));
    assert_ok(
        pli_tensor_file_write("summed", 2, (const char *[]){"total", "pliant/checksum"}, values));
    assert_spares("summed", COMMAND("run", "graph.txt", "x=1", "summed", "--save-state", "summed"));
    assert_prints(PLIANT("run", "graph.txt", "both", "--save-state", "both"), "y: f32[] = 3\n");
    assert_prints(PLIANT("run", "graph.txt", "both"), "y: f32[] = 5\n");
    assert_fails(PLIANT("run", "graph.txt", "both", "--out", "new", "--save-state", "./new"), 1,
                 "--out and --save-state both name");
    assert_prints(PLIANT("run", "graph.txt", "x=1", "state", "--save-state", "state"),
                  "y: f32[] = 2\n");
    assert_prints(PLIANT("run", "graph.txt", "x=1", "state"), "y: f32[] = 3\n");
}

TEST(tokenize_takes_an_adapters_template) {
    testing_write("adapter", "chat_template.jinja", "abc", 3);
    assert_prints(PLIANT("tokenize", "model", "--adapter", "adapter", "--chat", "--text", "z"),
                  "0,1,2\n");
    assert_prints(PLIANT("tokenize", "adapter", "--chat", "--text", "z"), "0,1,2\n");
    assert_fails(PLIANT("tokenize", "model", "--adapter", "model", "--text", "z"), 1,
                 "adapter_config.json");
    assert_fails(PLIANT("score", "model", "--adapter", "model", "--ids", "1"), 1,
                 "adapter_config.json");
    assert_fails(PLIANT("score", "model", "--adapter", "owner/name", "--adapter-revision", "v2",
                        "--ids", "1"),
                 1, "no copy of revision v2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_trace_spares_the_data_by_any_name, enter),
        cmocka_unit_test_setup(no_output_replaces_a_file_of_the_model, enter),
        cmocka_unit_test_setup(run_and_export_spare_their_inputs, enter),
        cmocka_unit_test_setup(tokenize_takes_an_adapters_template, enter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
