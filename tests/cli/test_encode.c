/* pliant embed, rerank and classify. */
#include "cli/command_runner.h"
#include "lm/common/settings.h"
#include "support/tiny_encoder.h"

#include <dirent.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>

static const char *embedder, *classifier;

static int write_models(void **state) {
    (void)state;
    embedder = tiny_encoder_write(
        (tiny_encoder){.modules = "Pooling Normalize",
                       .files = {{"sentence_bert_config.json", "{'max_seq_length': 6}"}}});
    classifier = tiny_encoder_write(
        (tiny_encoder){.classifier = true, .config = "'id2label': {'0': 'fit'}"});
    return 0;
}

static json_t *line_at(int index) {
    const char *line = text_string(&out);
    while (index--) line = strchr(line, '\n') + 1;
    json_t *object = json_loads(line, JSON_DISABLE_EOF_CHECK, NULL);
    assert_non_null(object);
    return object;
}

static int files_in(const char *folder) {
    int count = -2;
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

TEST(the_npy_file_has_what_json_has) {
    const char *texts = tiny_encoder_put(testing_folder(), "a.txt", "a b\n\nc d e f g\n");
    const char *path = testing_write(testing_folder(), "out.npy", "", 0);
    assert_int_equal(PLIANT("embed", embedder, "--data", texts, "--truncate", "--out", path), 0);
    assert_string_equal(text_string(&out), "");
    assert_text_has(text_string(&err), "cut 1 of 2 records", "1 compile", "encoded 10 tokens");
    pli_tensor matrix;
    assert_ok(pli_npy_read(path, &matrix));
    assert_true(matrix.rank == 2 && matrix.shape[0] == 2 && matrix.shape[1] == TINY_ENCODER_WIDTH);

    assert_int_equal(
        PLIANT("embed", embedder, "--data", texts, "--truncate", "--json", "--batch-size", "1"), 0);
    assert_true(summary_number("compiles") == 1 && summary_number("tokens") == 10);
    assert_true(summary_number("tokens_per_second") > 0);
    json_t *second = line_at(1), *embedding = json_object_get(second, "embedding");
    assert_int_equal(json_integer_value(json_object_get(second, "line")), 3);
    assert_true(json_is_true(json_object_get(second, "truncated")));
    for (size_t i = 0; i < TINY_ENCODER_WIDTH; i++)
        assert_true((float)json_real_value(json_array_get(embedding, i)) ==
                    ((float *)matrix.data)[TINY_ENCODER_WIDTH + i]);
    json_decref(second);
    pli_tensor_free(&matrix);

    assert_int_equal(PLIANT("embed", embedder, "--data", "-", "--out", path), 0);
    assert_ok(pli_npy_read(path, &matrix));
    assert_true(matrix.shape[0] == 0 && matrix.shape[1] == TINY_ENCODER_WIDTH);
    pli_tensor_free(&matrix);
}

TEST(a_refusal_leaves_the_old_file_and_no_other) {
    const char *folder = testing_folder(), *path = testing_write(folder, "out.npy", "old", 3);
    next_input = "a\na b c d e\n";
    assert_fails(PLIANT("embed", embedder, "--data", "-", "--out", path), 1,
                 "standard input:2: the record has 7 tokens, but the limit is 6");
    text_buffer kept = {0};
    assert_ok(file_read(path, &kept));
    assert_string_equal(kept.bytes, "old");
    text_free(&kept);
    assert_int_equal(files_in(folder), 1);
    assert_fails(PLIANT("embed", embedder, "--data", path, "--out", path), 1,
                 "would overwrite the input");
}

TEST(rerank_and_classify_print_their_keys) {
    next_input = "b c\nd\n";
    assert_int_equal(PLIANT("rerank", classifier, "--query", "a", "--data", "-", "--json"), 0);
    json_t *scored = line_at(1);
    double score = json_real_value(json_object_get(scored, "score"));
    json_decref(scored);
    next_input = "text,text_pair\na,d\n";
    assert_int_equal(PLIANT("classify", classifier, "--data", "-", "--json"), 0);
    json_t *classified = line_at(0);
    assert_string_equal(json_string_value(json_object_get(classified, "label")), "fit");
    double logit = json_real_value(json_array_get(json_object_get(classified, "logits"), 0));
    assert_float_equal(score, 1 / (1 + exp(-logit)), 1e-6);
    json_decref(classified);

    char wanted[64];
    snprintf(wanted, sizeof wanted, "%.9g\n", score);
    assert_prints(PLIANT("rerank", classifier, "--query", "a", "--text", "d"), wanted);
    assert_int_equal(PLIANT("classify", classifier, "--text", "a"), 0);
    assert_memory_equal(out.bytes, "fit\t", 4);
}

TEST(wrong_usage_and_the_wrong_model_are_named) {
    assert_fails(PLIANT("embed", embedder), 2, "give exactly one of --text, --ids and --data");
    assert_fails(PLIANT("rerank", classifier, "--text", "a"), 2, "--query TEXT is missing");
    assert_fails(PLIANT("embed", embedder, "--text", "a", "--chat"), 2, "unknown option --chat");
    assert_fails(PLIANT("embed", embedder, "--text", "a", "--prompt", "", "--prompt-name", "query"),
                 2, "not both");
    assert_fails(PLIANT("rerank", embedder, "--query", "a", "--text", "b"), 1,
                 "embeds and does not rerank");
    assert_fails(PLIANT("generate", embedder, "--prompt", "a"), 1, "is an encoder");
}

TEST(an_encoder_is_explained_but_not_exported) {
    assert_int_equal(PLIANT("explain", embedder, "--json", "--context", "8"), 0);
    assert_true(summary_number("outputs_bytes") == 4 * TINY_ENCODER_WIDTH);
    double one = summary_number("scratch_bytes");
    assert_int_equal(PLIANT("explain", embedder, "--json", "--context", "8", "--batch-size", "50"),
                     0);
    assert_true(summary_number("scratch_bytes") > 10 * one);
    assert_int_equal(PLIANT("explain", classifier, "--json", "--context", "40", "--budget", "8M"),
                     0);
    assert_in_range(summary_number("largest"), 2, (8 << 20) / (40 * 4 * TINY_ENCODER_WIDTH));
    const char *path = testing_write(testing_folder(), "out.c", "", 0);
    assert_fails(PLIANT("export", embedder, "--out", path), 1, "exporting an encoder");
}

/* A command whose standard input and output are pipes. */
typedef struct {
    pid_t id;
    int input, output;
} piped_process;

static piped_process start_piped(const char *const *words) {
    int input[2], output[2];
    assert_int_equal(pipe2(input, O_CLOEXEC) | pipe2(output, O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], 0);
    posix_spawn_file_actions_adddup2(&actions, output[1], 1);
    posix_spawn_file_actions_addopen(&actions, 2, "/dev/null", O_WRONLY, 0);
    piped_process child = {.input = input[1], .output = output[0]};
    assert_int_equal(posix_spawn(&child.id, words[0], &actions, NULL, (char **)words, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(input[0]);
    close(output[1]);
    return child;
}

static int finish_piped(piped_process child) {
    int status;
    close(child.input);
    assert_int_equal(waitpid(child.id, &status, 0), child.id);
    close(child.output);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(a_pipe_gets_each_answer_before_it_gives_the_next_text) {
    piped_process child = start_piped(COMMAND("embed", embedder, "--data", "-", "--json"));
    for (int i = 0; i < 3; i++) {
        char answer[4096];
        assert_true(file_write_all(child.input, "{\"text\": \"a b\"}\n", 16));
        assert_int_equal(poll(&(struct pollfd){child.output, POLLIN, 0}, 1, 300000), 1);
        assert_true(read(child.output, answer, sizeof answer) > 0);
        assert_memory_equal(answer, "{\"embedding\":[", 14);
    }
    assert_int_equal(finish_piped(child), 0);
}

TEST(an_interrupt_or_a_pipe_gets_no_npy_file) {
    arena memory = {0};
    const char *folder = testing_folder();
    piped_process child = start_piped(COMMAND("embed", embedder, "--data", "-", "--out",
                                              folder_path(&memory, folder, "out.npy")));
    assert_true(file_write_all(child.input, "a b\n", 4));
    for (int i = 0; i < 30000 && files_in(folder) == 0; i++) usleep(10000);
    assert_int_equal(kill(child.id, SIGTERM), 0);
    assert_int_equal(finish_piped(child), 1);
    assert_int_equal(files_in(folder), 0);
    arena_free(&memory);
    assert_int_equal(finish_piped(start_piped(
                         COMMAND("embed", embedder, "--text", "a", "--out", "/dev/stdout"))),
                     1);
}

/* The command's own peak, in KiB, read while it waits for the end of its input. */
static long peak_after(piped_process child, int texts) {
    enum { AT_ONCE = 500 }; /* whose answers fit in the pipe */
    char lines[6 * AT_ONCE], block[4096], path[64];
    for (size_t i = 0; i < AT_ONCE; i++)
        memcpy(lines + 6 * i, "a b c\n", 6); /* NOLINT: no string */
    for (int sent = 0, answered = 0; answered < texts;) {
        if (sent == answered)
            sent += AT_ONCE, assert_true(file_write_all(child.input, lines, sizeof lines));
        ssize_t count = read(child.output, block, sizeof block);
        assert_true(count > 0);
        for (ssize_t i = 0; i < count; i++) answered += block[i] == '\n';
    }
    text_buffer status = {0};
    snprintf(path, sizeof path, "/proc/%d/status", (int)child.id);
    assert_ok(file_read(path, &status));
    long peak = strtol(strstr(status.bytes, "VmHWM:") + 6, NULL, 10);
    text_free(&status);
    return peak;
}

/* A sanitizer holds freed memory back, unless it is told not to. */
TEST(a_hundred_thousand_texts_take_no_more_memory_than_a_thousand) {
    const char *small = tiny_encoder_write(
        (tiny_encoder){.config = "'hidden_size': 2, 'num_attention_heads': 1, 'intermediate_size': "
                                 "2, 'num_hidden_layers': 1"});
    setenv("ASAN_OPTIONS", "quarantine_size_mb=0:thread_local_quarantine_size_kb=0", 1);
    piped_process child =
        start_piped(COMMAND("embed", small, "--data", "-", "--format", "text", "--threads", "1"));
    long few = peak_after(child, 1000), many = peak_after(child, 99000);
    assert_int_equal(finish_piped(child), 0);
    assert_in_range(many, few, few + 512);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_npy_file_has_what_json_has),
        cmocka_unit_test(a_refusal_leaves_the_old_file_and_no_other),
        cmocka_unit_test(rerank_and_classify_print_their_keys),
        cmocka_unit_test(wrong_usage_and_the_wrong_model_are_named),
        cmocka_unit_test(an_encoder_is_explained_but_not_exported),
        cmocka_unit_test(a_pipe_gets_each_answer_before_it_gives_the_next_text),
        cmocka_unit_test(an_interrupt_or_a_pipe_gets_no_npy_file),
        cmocka_unit_test(a_hundred_thousand_texts_take_no_more_memory_than_a_thousand),
    };
    return cmocka_run_group_tests(tests, write_models, NULL);
}
