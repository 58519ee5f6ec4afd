/* Running the pliant program in a test, and looking at what it wrote. */
#ifndef PLIANT_TESTS_CLI_COMMAND_RUNNER_H
#define PLIANT_TESTS_CLI_COMMAND_RUNNER_H

#include "base/file.h"
#include "support/testing.h"

#include <fcntl.h>
#include <jansson.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* For the next run only. */
static const char *next_input, *next_output_path;

static text_buffer out, err;

typedef struct {
    pid_t id;
    const char *paths[3]; /* of its standard streams */
} child_process;

static inline child_process start(const char *const *words) {
    const char *folder = testing_folder(), *input = next_input ? next_input : "";
    child_process child = {.paths = {testing_write(folder, "in", input, strlen(input)),
                                     testing_write(folder, "out", "", 0),
                                     testing_write(folder, "err", "", 0)}};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; fd++)
        posix_spawn_file_actions_addopen(
            &actions, fd, fd == 1 && next_output_path ? next_output_path : child.paths[fd], O_RDWR,
            0);
    next_input = next_output_path = NULL;
    assert_int_equal(posix_spawn(&child.id, words[0], &actions, NULL, (char **)words, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    return child;
}

/* Fills `out` and `err`, and gives the exit status, or minus the signal that ended the process. */
static inline int finish(child_process child) {
    int status;
    assert_int_equal(waitpid(child.id, &status, 0), child.id);
    text_truncate(&out, 0);
    text_truncate(&err, 0);
    assert_ok(file_read(child.paths[1], &out));
    assert_ok(file_read(child.paths[2], &err));
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

#define COMMAND(...) ((const char *[]){(BUILD_DIR "/pliant"), __VA_ARGS__, NULL})
#define PLIANT(...) finish(start(COMMAND(__VA_ARGS__)))

static inline void assert_prints(int status, const char *wanted) {
    if (status != 0) fail_msg("exit status %d: %s", status, text_string(&err));
    assert_string_equal(text_string(&out), wanted);
}

/* No results, and one line that has the message. */
static inline void assert_fails(int status, int wanted_status, const char *message) {
    assert_text_has(text_string(&err), "pliant: ", message);
    assert_ptr_equal(strchr(err.bytes, '\n'), err.bytes + err.length - 1);
    assert_string_equal(text_string(&out), "");
    assert_int_equal(status, wanted_status);
}

/* A number from the output's last line. */
static inline double summary_number(const char *key) {
    const char *line = strstr(text_string(&out), "{\"summary\"");
    assert_non_null(line);
    json_t *last = json_loads(line, 0, NULL);
    const json_t *value = json_object_get(json_object_get(last, "summary"), key);
    assert_true(json_is_number(value));
    double number = json_number_value(value);
    json_decref(last);
    return number;
}

/* The same, and cuts that line off. */
static inline double take_summary(const char *key) {
    double number = summary_number(key);
    text_truncate(&out, (size_t)(strstr(out.bytes, "{\"summary\"") - out.bytes));
    return number;
}

#endif
