/* Generating in a new process. The job and its result pass through the child's standard input,
 * which is a file in memory. */
#include "bench.h"

#include "base/clock.h"
#include "base/file.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

fresh_result fresh_process_run(const fresh_job *job) {
    int file = memfd_create("job", MFD_CLOEXEC), status = 0;
    must((file >= 0 && file_write_all(file, job, sizeof *job)) || !file_fail("write", "a job"));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, file, STDIN_FILENO);
    pid_t child;
    double start = clock_seconds();
    errno = posix_spawn(&child, "/proc/self/exe", &actions, NULL,
                        (char *[]){"bench", FRESH_PROCESS_FLAG, NULL}, environ);
    must(!errno || !file_fail("start", "a fresh process"));
    posix_spawn_file_actions_destroy(&actions);
    fresh_result result = {0};
    must((waitpid(child, &status, 0) == child && status == 0 &&
          pread(file, &result, sizeof result, 0) == sizeof result) ||
         !pli_fail(PLI_ERROR_IO, "a fresh process failed"));
    close(file);
    result.seconds -= start;
    return result;
}

/* getrusage would count the parent's memory, from before exec. */
static double peak_bytes(void) {
    text_buffer status = {0};
    must(!file_read("/proc/self/status", &status));
    const char *line = strstr(text_string(&status), "VmHWM:");
    if (!line) pli_fail(PLI_ERROR_UNSUPPORTED, "the system does not tell peak memory");
    must(line);
    double bytes = 1024 * strtod(line + strlen("VmHWM:"), NULL);
    text_free(&status);
    return bytes;
}

void fresh_process_main(void) {
    fresh_job job;
    must(pread(STDIN_FILENO, &job, sizeof job, 0) == sizeof job || !file_fail("read", "the job"));
    if (job.program_cache) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/programs%d", job.folder.path, job.program_cache);
        setenv("PLIANT_CACHE_DIR", path, 1);
        unsetenv("PLIANT_CACHE_SIZE");
    }
    pli_model *model = model_load(&job.folder, job.weights, job.threads);
    pli_generator_options options = {.size = sizeof options, .batch_size = job.wanted.rows};
    pli_generator *generator = pli_generator_new(model, &options);
    must(generator);
    fresh_result result = {.done = generate(generator, &job.folder, job.wanted)};
    result.seconds = clock_seconds();
    result.compile_seconds = pli_compile_seconds();
    result.peak_bytes = peak_bytes();
    pli_generator_free(generator);
    pli_model_free(model);
    must(pwrite(STDIN_FILENO, &result, sizeof result, 0) == sizeof result ||
         !file_fail("write", "the result"));
}

void report_peak_memory(const fresh_job *job, const fresh_result *result) {
    double tokens = (double)(result->done.prefill_tokens + result->done.decode_tokens);
    double needed =
        weight_bytes(&job->folder, job->weights) + cache_bytes(&job->folder, job->weights, tokens);
    report_cost("peak memory", result->peak_bytes / 1e6, "MB", 1.15 * needed / 1e6 + 50);
}
