/* pliant train and pliant demo from outside: output, exit statuses, Ctrl-C and kills. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>

static const char *model, *data;

#define TRAIN(folder, ...) COMMAND("train", model, "--data", data, "--out", folder, __VA_ARGS__)

static int run(const char *const *words) { return finish(start(words)); }

TEST(wrong_usage_is_status_2) {
    assert_fails(PLIANT("train", model, "--data", data), 2, "--out DIR is missing");
    assert_fails(PLIANT("train", model, "--out=x"), 2, "--data FILE is missing");
    assert_fails(run(TRAIN("x", "--steps=1", "--epochs=1")), 2, "not both");
    assert_fails(run(TRAIN("x", "--merge")), 2, "--merge needs --lora");
    assert_fails(run(TRAIN("x", "--lora-alpha=2")), 2, "need --lora");
    assert_fails(run(TRAIN("x", "--buckets=8,0")), 2, "--buckets needs auto, or lengths");
    assert_fails(run(TRAIN("x", "--optimizer=lion")), 2, "adamw|sgd");
    assert_fails(PLIANT("demo"), 2, "give text files");
}

TEST(a_refusal_is_status_1_and_one_message) {
    const char *folder = testing_folder();
    assert_fails(run(TRAIN(folder, "--max-length=6")), 1, "set.jsonl:2: the record has 7 tokens");
    assert_fails(run(TRAIN(folder, "--eval=/dev/null")), 1, "/dev/null has no records");
    assert_fails(run(TRAIN(folder, "--eval=absent.jsonl")), 1, "absent.jsonl");
    assert_fails(run(TRAIN(folder, "--lora=2", "--lora-targets=tail")), 1, "\"tail\"");
    assert_fails(run(TRAIN(folder, "--resume")), 1, "to resume from");
    assert_fails(run(TRAIN(folder, "--chat")), 1, "has no chat template");
    assert_fails(PLIANT("score", model, "--ids=1", "--adapter", folder), 1, "adapter_config.json");
    assert_int_equal(rmdir(folder), 0);
}

TEST(steps_then_a_summary) {
    const char *folder = testing_folder();
    assert_int_equal(run(TRAIN(folder, "--json", "--batch-size=1", "--accumulate=2", "--no-shuffle",
                               "--lora=2", "--lr=0.1")),
                     0);
    assert_text_has(out.bytes, "{\"step\":1,\"loss\":", "\"tokens\":5,\"lr\":0.1,", "{\"step\":2,",
                    "\"tokens\":3,");
    assert_text_has(err.bytes, "step 2/2  loss ", " tokens/s  0:00:00 left");
    assert_true(summary_number("compiles") == 1 && summary_number("tokens") == 8);
    assert_true(summary_number("state_bytes") > 0 && summary_number("scratch_bytes") > 0);
    assert_null(strstr(out.bytes, "eval_loss"));

    assert_int_equal(
        run(TRAIN(testing_folder(), "--json", "--adapter", folder, "--eval", data, "--buckets=8")),
        0);
    assert_true(summary_number("compiles") == 2 && summary_number("padding_share") > 0);
    assert_true(summary_number("eval_loss") < summary_number("initial_eval_loss"));
}

#define LONG_RUN(folder, ...)                                                                  \
    TRAIN(folder, "--json", "--steps=1000000", "--batch-size=2", "--dropout=0.1", "--lr=1e-3", \
          "--warmup=9", __VA_ARGS__)

static child_process await_steps(int steps, child_process child) {
    for (int lines = 0; lines < steps; usleep(100)) {
        assert_int_equal(waitpid(child.id, NULL, WNOHANG), 0);
        text_truncate(&out, 0);
        assert_ok(file_read(child.paths[1], &out));
        lines = 0;
        for (size_t i = 0; i < out.length; i++) lines += out.bytes[i] == '\n';
    }
    return child;
}

/* Sends a signal once the program has printed this many steps. */
static int signal_after(int steps, int number, const char *const *words) {
    child_process child = await_steps(steps, start(words));
    kill(child.id, number);
    return finish(child);
}

static long step_of(const char *line) { return strtol(line + strlen("{\"step\":"), NULL, 10); }

TEST(ctrl_c_and_kills_lose_no_bits) {
    const char *folder = testing_folder();
    assert_int_equal(signal_after(3, SIGINT, LONG_RUN(folder, NULL)), 1);
    assert_text_has(err.bytes, "interrupted after step", "--resume");
    long saved = (long)take_summary("steps");
    text_buffer lines = {0};
    text_add(&lines, out.bytes);

    /* A save follows each line at once, and takes longer than a step. */
    for (int round = 0; round < 3; round++) {
        const char **words = LONG_RUN(folder, "--resume", "--save-every=1");
        assert_int_equal(signal_after(2, SIGKILL, words), -SIGKILL);
        assert_true(round == 0 ? step_of(out.bytes) == saved + 1 : step_of(out.bytes) > saved);
        saved = step_of(out.bytes);
        text_add(&lines, out.bytes);
    }
    long last = step_of(strrchr(lines.bytes, '{'));
    assert_int_equal(signal_after((int)last, SIGTERM, LONG_RUN(testing_folder(), NULL)), 1);
    for (char *rest = lines.bytes, *line; (line = strtok_r(rest, "\n", &rest));)
        assert_text_has(out.bytes, line);
    text_free(&lines);
    assert_int_equal(PLIANT("score", folder, "--text=abc"), 0);
}

/* The step after which the run in this folder was saved. */
static long saved_step(const char *folder) {
    assert_int_equal(run(TRAIN(folder, "--json", "--resume", "--steps=0")), 0);
    return (long)summary_number("steps");
}

/* A shell and its terminal both send SIGHUP, and timeout(1) sends its signal twice. */
TEST(a_hangup_saves_unless_it_is_ignored) {
    static const int signals[] = {SIGHUP, SIGTERM};
    signal(SIGHUP, SIG_DFL);
    for (int i = 0; i < 2; i++) {
        const char *folder = testing_folder();
        child_process child = await_steps(2, start(LONG_RUN(folder, NULL)));
        for (int again = 0; again < 50; again++, sched_yield()) kill(child.id, signals[i]);
        assert_int_equal(finish(child), 1);
        long taken = (long)summary_number("steps");
        assert_int_equal(saved_step(folder), taken);
    }

    signal(SIGHUP, SIG_IGN);
    child_process child = await_steps(2, start(LONG_RUN(testing_folder(), NULL)));
    signal(SIGHUP, SIG_DFL);
    kill(child.id, SIGHUP);
    text_truncate(&out, 0);
    assert_ok(file_read(child.paths[1], &out));
    int lines = 0;
    for (size_t i = 0; i < out.length; i++) lines += out.bytes[i] == '\n';
    kill(await_steps(lines + 5, child).id, SIGKILL);
    assert_int_equal(finish(child), -SIGKILL);
}

TEST(a_closed_pipe_or_a_full_disk_for_the_log_saves) {
    signal(SIGHUP, SIG_DFL);
    static const char *const scripts[] = {"\"$@\" --json | head -n 2",
                                          "\"$@\" 2>&1 >/dev/null | head -n 1",
                                          "\"$@\" --json >/dev/full"};
    for (size_t i = 0; i < sizeof scripts / sizeof *scripts; i++) {
        const char *folder = testing_folder();
        const char *words[] = {"/bin/bash",
                               "-o",
                               "pipefail",
                               "-c",
                               scripts[i],
                               "bash",
                               (BUILD_DIR "/pliant"),
                               "train",
                               model,
                               "--data",
                               data,
                               "--out",
                               folder,
                               "--steps=1000000",
                               "--batch-size=2",
                               "--dropout=0.1",
                               NULL};
        assert_int_equal(run(words), 1);
        assert_true(saved_step(folder) > 0);
    }
}

TEST(a_run_that_diverges_is_status_1) {
    const char *folder = testing_folder();
    assert_int_equal(run(TRAIN(folder, "--optimizer=sgd", "--clip=0", "--lr=1e30")), 1);
    assert_text_has(err.bytes, "training diverged");
    assert_int_equal(rmdir(folder), 0);
}

TEST(resuming_needs_only_the_files) {
    static const char table[] = "a\tb\nabc\tde\nf\tghi\n";
    const char *path = testing_write(testing_folder(), "pairs.txt", table, strlen(table));
    const char *whole = testing_folder(), *parts = testing_folder();
#define ON_TABLE(folder, ...) \
    PLIANT("train", model, "--data", path, "--json", "--out", folder, __VA_ARGS__)
#define MANY_OPTIONS                                                                \
    "--format=tsv", "--columns=b,a", "--weights=bf16", "--compute=f32", "--lora=2", \
        "--lora-alpha=5", "--lora-targets=v_proj", "--lr=0.1", "--optimizer=sgd",   \
        "--momentum=0.5", "--seed=3", "--batch-size=1"
    assert_int_equal(ON_TABLE(whole, MANY_OPTIONS, "--steps=4"), 0);
    assert_int_equal(ON_TABLE(parts, MANY_OPTIONS, "--steps=2"), 0);
    assert_fails(ON_TABLE(parts, "--resume", "--seed=0"), 1, "the seed was 3, and is now 0");
    assert_fails(ON_TABLE(parts, "--resume", "--lora-alpha=2"), 1, "alpha 5, and is now");
    assert_int_equal(ON_TABLE(parts, "--resume", "--steps=3"), 0);
    assert_int_equal(ON_TABLE(parts, "--resume", "--steps=4", "--lora=2", "--optimizer=sgd"), 0);
    assert_null(strstr(err.bytes, "warning"));
    tiny_assert_same_tensors(parts, whole, "adapter_model.safetensors", 0);
}

TEST(the_demo_counts_lengths_and_compiles) {
    static const char text[] = "one\r\ntwo\n\nthree\nand the last";
    const char *path = testing_write(testing_folder(), "lines.txt", text, strlen(text));
    assert_int_equal(PLIANT("demo", path, "--steps=60"), 0);
    assert_text_has(out.bytes, "from 4 lines", "> t",
                    "3 distinct lengths, 1 compile to train, 1 to generate");
}

static int write_inputs(void **state) {
    (void)state;
    static const char records[] =
        "{\"text\": \"ab\"}\n{\"prompt\": \"cdef\", \"completion\": \"gh\"}\n"
        "{\"ids\": [4, 3, 2, 1]}\n";
    model = tiny_model_write((tiny_model){0});
    data = testing_write(testing_folder(), "set.jsonl", records, strlen(records));
    return setenv("HF_HUB_OFFLINE", "1", true);
}

TEST(an_adapter_as_the_model_merges_and_is_needed_to_resume) {
    const char *adapter = testing_folder(), *merged = testing_folder();
    assert_int_equal(run(TRAIN(adapter, "--lora=2", "--steps=0")), 0);
    testing_write(adapter, "chat_template.jinja", "", 0);
#define MERGE(from, ...) PLIANT("train", from, "--data", data, "--out", merged, __VA_ARGS__)
    assert_int_equal(MERGE(adapter, "--merge", "--steps=0"), 0);
    assert_int_equal(access(tiny_path(merged, "model.safetensors"), F_OK), 0);
    assert_fails(MERGE(model, "--resume"), 1, "was given, and is now not given");
    assert_int_equal(MERGE(adapter, "--resume"), 0);
    assert_int_equal(access(tiny_path(merged, "chat_template.jinja"), F_OK), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_usage_is_status_2),
        cmocka_unit_test(a_refusal_is_status_1_and_one_message),
        cmocka_unit_test(steps_then_a_summary),
        cmocka_unit_test(ctrl_c_and_kills_lose_no_bits),
        cmocka_unit_test(a_hangup_saves_unless_it_is_ignored),
        cmocka_unit_test(a_closed_pipe_or_a_full_disk_for_the_log_saves),
        cmocka_unit_test(a_run_that_diverges_is_status_1),
        cmocka_unit_test(resuming_needs_only_the_files),
        cmocka_unit_test(the_demo_counts_lengths_and_compiles),
        cmocka_unit_test(an_adapter_as_the_model_merges_and_is_needed_to_resume),
    };
    int failed = cmocka_run_group_tests(tests, write_inputs, NULL);
    text_free(&out);
    text_free(&err);
    return failed;
}
