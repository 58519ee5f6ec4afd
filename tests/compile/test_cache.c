/* The program cache. The C compiler here is a script that counts how often it is run. */
#include "support/running.h"

#include "base/file.h"
#include "pliant_deploy.h"

#include <fcntl.h>
#include <glob.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 120 };

static const char *home, *counter;
static char programs[512], last_warning[2048];
static int warnings;

static void note_warning(void *context, pli_log_level level, const char *message) {
    (void)context;
    warnings += level == PLI_LOG_WARNING;
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

/* Its libraries are padded, so that one is larger than its source. */
static void install_compiler(const char *comment) {
    char script[1024];
    snprintf(script, sizeof script,
             "#!/bin/sh\n# %s\nprintf x >>'%s'\nexec cc "
             "-Wl,-z,separate-code,-z,max-page-size=16384 \"$@\"\n",
             comment, counter);
    const char *path = testing_write(home, "counting-cc", script, strlen(script));
    assert_int_equal(chmod(path, 0700), 0);
    setenv("PLIANT_CC", path, 1);
}

static void begin_with_no_cache(void) {
    home = testing_folder();
    counter = testing_write(home, "starts", "", 0);
    install_compiler("one");
    snprintf(programs, sizeof programs, "%s/new/cache", home);
    setenv("PLIANT_CACHE_DIR", programs, 1);
    unsetenv("PLIANT_CACHE_SIZE");
    snprintf(programs, sizeof programs, "%s/new/cache/programs", home);
}

static struct stat status_of(const char *path) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status;
}

static int builds(void) { return (int)status_of(counter).st_size; }

static pli_program_cache_info cache_info(void) {
    pli_program_cache_info info = {.size = sizeof info};
    assert_ok(pli_program_cache_get_info(&info));
    return info;
}

static const char *only_entry(rig *r) {
    char pattern[600];
    snprintf(pattern, sizeof pattern, "%s/*", programs);
    glob_t found;
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, 1);
    const char *path = arena_string(&r->memory, found.gl_pathv[0]);
    globfree(&found);
    return path;
}

static pli_graph *scaling(rig *r, double factor, pli_dtype dtype) {
    pli_graph *g = rig_graph(r);
    pli_output(g, "y", pli_cast(pli_mul(pli_input(g, "x", "f32[n]"), pli_float(g, factor)), dtype));
    return g;
}

/* Compiles and checks x * factor, and says how often the compiler started. */
static int builds_for(rig *r, double factor) {
    int before = builds();
    rig_compile(r, scaling(r, factor, PLI_F32));
    assert_ok(RUN(r, F32S(1, 4)));
    assert_true(same_tensors(r->outputs[0], F32S((float)factor, (float)(4 * factor))));
    return builds() - before;
}

/* A process warns only once, so each test of a warning needs its own process. */
static pid_t start_child(rig *r, bool (*check)(const pli_graph *graph)) {
    const pli_graph *graph = scaling(r, 2, PLI_F32);
    pid_t child = fork();
    if (child) return child;
    alarm(HANG_SECONDS);
    _exit(!check(graph));
}

static int outcome_of(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static bool doubles(const pli_graph *graph) {
    pli_tensor y;
    return !pli_run(pli_runner_new(NULL), pli_compile(graph, NULL), 1, &F32S(1, 4), 1, &y) &&
           same_tensors(y, F32S(2, 8));
}

static bool doubles_with_one_warning(const pli_graph *graph) {
    bool right = true;
    for (int i = 0; i < 2; i++) right &= doubles(graph);
    return right && warnings == 1 && strstr(last_warning, "not cached");
}

RIG_TEST(a_later_process_starts_no_compiler) {
    begin_with_no_cache();
    assert_int_equal(outcome_of(start_child(r, doubles)), 0);
    assert_int_equal(builds(), 1);
    int64_t compiles = pli_compile_count(), hits = cache_info().hits;
    assert_int_equal(builds_for(r, 2), 0);
    assert_int_equal(pli_compile_count(), compiles + 1);
    assert_int_equal(cache_info().hits, hits + 1);
    assert_int_equal(status_of(programs).st_mode & 0777, 0700);
    assert_int_equal(status_of(only_entry(r)).st_mode & 0777, 0600);
}

RIG_TEST(one_change_gives_the_result_of_an_empty_cache) {
    begin_with_no_cache();
    for (int round = 0; round < 2; round++) {
        static const double factors[] = {2, 3, 0.0, -0.0};
        for (int i = 0; i < COUNT_OF(factors); i++)
            assert_int_equal(builds_for(r, factors[i]), round == 0);
    }
    rig_compile(r, scaling(r, 2, PLI_F64));
    assert_ok(RUN(r, F32S(1, 4)));
    assert_output(r, 0, "f64[2] 2 8");

    install_compiler("two");
    assert_int_equal(builds_for(r, 2), 1);
    bool was_portable = strcmp(pli_isa(), "portable") == 0;
    setenv("PLIANT_ISA", "portable", 1);
    assert_int_equal(builds_for(r, 2), !was_portable);
    unsetenv("PLIANT_ISA");
    assert_int_equal(builds_for(r, 2), 0);
}

RIG_TEST(a_cached_program_keeps_its_own_names_and_ranges) {
    begin_with_no_cache();
    for (int i = 0; i < 4; i++) {
        g = rig_graph(r);
        pli_symbol(g, "n", 0, 1 + i % 2, 1);
        pli_output(g, "y", pli_neg(pli_input(g, i % 2 ? "wide" : "narrow", "f32[n]")));
        rig_compile(r, g);
        assert_refused(RUN(r, F32S(1, 2, 3)),
                       i % 2 ? "wide: n = 3 is above its maximum of 2" : "narrow: n = 3");
    }
    assert_int_equal(builds(), 2);
}

RIG_TEST(a_damaged_entry_costs_one_rebuild) {
    begin_with_no_cache();
    builds_for(r, 3);
    text_buffer other = {0}, entry = {0};
    assert_ok(file_read(only_entry(r), &other));
    assert_ok(pli_program_cache_clear());
    builds_for(r, 2);
    const char *name = strrchr(only_entry(r), '/') + 1;
    assert_ok(file_read(only_entry(r), &entry));
    for (int harm = 0; harm < 5; harm++) {
        size_t changed = harm == 2 ? entry.length / 2 : entry.length - 20;
        entry.bytes[changed] ^= harm == 2 || harm == 3;
        testing_write(programs, name, harm == 4 ? other.bytes : entry.bytes,
                      harm < 2    ? harm * entry.length / 2
                      : harm == 4 ? other.length
                                  : entry.length);
        entry.bytes[changed] ^= harm == 2 || harm == 3;
        assert_int_equal(builds_for(r, 2), 1);
        assert_int_equal(builds_for(r, 2), 0);
    }
    assert_int_equal(warnings, 0);
    text_free(&other);
    text_free(&entry);
}

RIG_TEST(a_folder_that_cannot_be_used_gives_one_warning) {
    begin_with_no_cache();
    testing_write(home, "new", "a file", 6);
    assert_int_equal(outcome_of(start_child(r, doubles_with_one_warning)), 0);

    begin_with_no_cache();
    setenv("PLIANT_CACHE_SIZE", "plenty", 1);
    assert_int_equal(outcome_of(start_child(r, doubles_with_one_warning)), 0);
}

RIG_TEST(what_others_can_write_is_not_trusted) {
    begin_with_no_cache();
    builds_for(r, 2);
    assert_int_equal(chmod(only_entry(r), 0666), 0);
    assert_int_equal(builds_for(r, 2), 1);
    assert_int_equal(chmod(programs, 0777), 0);
    assert_int_equal(outcome_of(start_child(r, doubles_with_one_warning)), 0);
    assert_int_equal(builds(), 4);
}

/* With this limit on file size, the library can be written but its cache entry cannot. */
static rlim_t entry_bytes;

static bool is_killed_while_writing(const pli_graph *graph) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){entry_bytes - 1, entry_bytes - 1});
    return doubles_with_one_warning(graph);
}

static bool finds_the_disk_full(const pli_graph *graph) {
    signal(SIGXFSZ, SIG_IGN);
    return is_killed_while_writing(graph);
}

RIG_TEST(writers_may_race_run_out_of_room_or_be_killed) {
    begin_with_no_cache();
    builds_for(r, 2);
    entry_bytes = (rlim_t)status_of(only_entry(r)).st_size;
    assert_ok(pli_program_cache_clear());
    assert_int_equal(outcome_of(start_child(r, finds_the_disk_full)), 0);
    assert_int_equal(cache_info().bytes, 0);

    assert_int_equal(WTERMSIG(outcome_of(start_child(r, is_killed_while_writing))), SIGXFSZ);
    const char *abandoned = only_entry(r);
    assert_text_has(abandoned, ".partial");
    pid_t racers[3];
    for (int i = 0; i < COUNT_OF(racers); i++) racers[i] = start_child(r, doubles);
    for (int i = 0; i < COUNT_OF(racers); i++) assert_int_equal(outcome_of(racers[i]), 0);
    assert_int_equal(builds_for(r, 2), 0);
    assert_int_equal(cache_info().entries, 1);

    assert_int_equal(utimensat(AT_FDCWD, abandoned, (struct timespec[2]){{0}}, 0), 0);
    builds_for(r, 3);
    assert_int_not_equal(access(abandoned, F_OK), 0);
}

RIG_TEST(the_least_recently_used_entry_is_evicted) {
    begin_with_no_cache();
    builds_for(r, 2);
    char limit[32];
    snprintf(limit, sizeof limit, "%dK", (int)(cache_info().bytes * 5 / 2 / 1024));
    setenv("PLIANT_CACHE_SIZE", limit, 1);
    builds_for(r, 3);
    usleep(20000); /* past the tick of the clock that stamps files */
    assert_int_equal(builds_for(r, 2), 0);
    builds_for(r, 5);
    assert_int_equal(cache_info().entries, 2);
    assert_int_equal(builds_for(r, 2) + builds_for(r, 5), 0);
    assert_int_equal(builds_for(r, 3), 1);

    setenv("PLIANT_CACHE_SIZE", "0", 1);
    assert_int_equal(builds_for(r, 3), 1);
    assert_int_equal(cache_info().entries, 2);
}

static void add_signature(void *text, const pli_cache_entry *entry) {
    text_printf(text, "%s;", entry->signature ? entry->signature : "unusable");
}

RIG_TEST(listing_and_clearing_touch_only_entries) {
    begin_with_no_cache();
    assert_ok(pli_program_cache_clear());
    builds_for(r, 2);
    const char *kept = testing_write(programs, "notes.txt", "mine", 4);
    testing_write(programs, "0123456789abcdef0123456789abcdef", "", 0);
    text_buffer list = {0};
    assert_ok(pli_program_cache_list(add_signature, &list));
    assert_text_has(list.bytes, "(x: f32[n]) -> (y: f32[n]);", "unusable;");
    text_free(&list);
    assert_ok(pli_program_cache_clear());
    assert_string_equal(only_entry(r), kept);
    assert_ok(RUN(r, F32S(3)));
    assert_output(r, 0, "f32[1] 6");
}

static bool is_confined(const pli_graph *graph) {
    pli_host_options host = {.size = sizeof host, .no_subprocesses = true};
    bool right = !pli_host_set(&host) && doubles(graph) && builds() == 0 &&
                 strstr(last_warning, "forbids subprocesses");
    host = (pli_host_options){.size = sizeof host, .no_disk_writes = true};
    return right && !pli_host_set(&host) && doubles(graph) && warnings == 1 &&
           pli_tensor_file_write(counter, 0, NULL, NULL) == PLI_ERROR_IO &&
           strstr(pli_last_error(), "forbids writing");
}

RIG_TEST(a_host_can_forbid_compiling_and_still_use_the_cache) {
    begin_with_no_cache();
    assert_int_equal(outcome_of(start_child(r, is_confined)), 0);
    assert_int_equal(builds(), 0);
    assert_int_not_equal(access(programs, F_OK), 0);

    builds_for(r, 2);
    assert_int_equal(utimensat(AT_FDCWD, only_entry(r), (struct timespec[2]){{0}}, 0), 0);
    int64_t hits = cache_info().hits;
    char folder[512];
    snprintf(folder, sizeof folder, "%s", getenv("PLIANT_CACHE_DIR"));
    setenv("PLIANT_CACHE_DIR", home, 1);
    pli_host_options host = {.size = sizeof host, .no_disk_writes = true, .cache_folder = folder};
    assert_ok(pli_host_set(&host));
    assert_int_equal(builds_for(r, 2), 0);
    assert_int_equal(cache_info().hits, hits + 1);
    assert_int_equal(status_of(only_entry(r)).st_mtime, 0);
    assert_int_equal(pli_program_cache_clear(), PLI_ERROR_IO);
    assert_ok(pli_host_set(NULL));
}

RIG_TEST(each_allocation_of_a_hit_may_fail) {
    begin_with_no_cache();
    builds_for(r, 2);
    g = scaling(r, 2, PLI_F32);
    pli_program *program = NULL;
    for (int64_t count = 0; !program; count++) {
        mem_fail_after(count);
        program = pli_compile(g, NULL);
        assert_int_equal(mem_fail_after(-1) < 0, program == NULL);
        if (!program) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
    }
    pli_program_free(program);
    assert_int_equal(builds(), 1);
}

int main(void) {
    alarm(HANG_SECONDS);
    pli_set_log_callback(note_warning, NULL);
    const struct CMUnitTest tests[] = {
        ON(NATIVE, a_later_process_starts_no_compiler),
        ON(NATIVE, one_change_gives_the_result_of_an_empty_cache),
        ON(NATIVE, a_cached_program_keeps_its_own_names_and_ranges),
        ON(NATIVE, a_damaged_entry_costs_one_rebuild),
        ON(NATIVE, a_folder_that_cannot_be_used_gives_one_warning),
        ON(NATIVE, what_others_can_write_is_not_trusted),
        ON(NATIVE, writers_may_race_run_out_of_room_or_be_killed),
        ON(NATIVE, the_least_recently_used_entry_is_evicted),
        ON(NATIVE, listing_and_clearing_touch_only_entries),
        ON(NATIVE, a_host_can_forbid_compiling_and_still_use_the_cache),
        ON(NATIVE, each_allocation_of_a_hit_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
