/* The serve command: its refusals, its key from the environment, and how it ends. */
#include "cli/command_runner.h"
#include "lm/serve/client.h"

#include <signal.h>

/* Reads one of the child's streams into `out`, once it has these words. */
static const char *await_output(const char *path, const char *words) {
    AWAIT((text_truncate(&out, 0), file_read(path, &out), strstr(text_string(&out), words)));
    return strstr(out.bytes, words) + strlen(words);
}

TEST(wrong_options_are_refused_before_any_model_is_loaded) {
    const char *empty = testing_folder();
    unsetenv("PLIANT_API_KEY");
    assert_fails(PLIANT("serve", empty, "--host", "0.0.0.0"), 1, "needs an API key");
    assert_fails(PLIANT("serve", empty, "--lora", "folder"), 1, "NAME=DIR");
    assert_fails(PLIANT("serve", empty, "--port", "65536"), 2, "--port");
    assert_fails(PLIANT("serve", empty, "--kv-memory", "0"), 2, "--kv-memory");
}

TEST(sigterm_lets_open_requests_finish) {
    setenv("PLIANT_API_KEY", "secret", 1);
    child_process child =
        start(COMMAND("serve", endless_folder(), "--port", "0", "--batch-size", "1", "--json"));
    int port = (int)strtol(await_output(child.paths[1], "{\"url\":\"http://127.0.0.1:"), NULL, 10);
    assert_int_equal(status_of(send_request(port, COMPLETIONS, "", SHORT)), 401);
    int running = send_request(port, COMPLETIONS, KEY, ENDLESS("true"));
    assert_int_equal(read(running, &(char){0}, 1), 1);
    int waiting = send_request(port, COMPLETIONS, KEY, "{'prompt': 'unlogged', 'stream': true}");
    assert_int_equal(recv(waiting, &(char){0}, 1, MSG_PEEK), 1);

    kill(child.id, SIGTERM);
    await_output(child.paths[2], "finishing the open requests");
    assert_int_equal(status_of(send_request(port, COMPLETIONS, KEY, SHORT)), 503);
    close(running);
    assert_int_equal(status_of(waiting), 200);
    assert_non_null(latest.json);
    assert_int_equal(finish(child), 0);
    assert_true(summary_number("records") == 1 && summary_number("compiles") == 1);
    assert_null(strstr(err.bytes, "unlogged"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_options_are_refused_before_any_model_is_loaded),
        cmocka_unit_test(sigterm_lets_open_requests_finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
