/* Generating or training in a new process. The job and its result pass through the child's
 * standard input, which is a file in memory. */
#include "bench.h"

#include "base/clock.h"
#include "base/file.h"
#include "profile.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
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

static pli_status keep_step(void *context, const pli_train_progress *progress) {
    *(pli_train_progress *)context = *progress;
    return PLI_OK;
}

static void train_adapter(pli_model *model, const fresh_job *job, fresh_result *result) {
    pli_data *data = random_records(&result->sizes, 1, &job->wanted.shortest);
    pli_train_options options = {
        .size = sizeof options, .on_step = keep_step, .callback_context = &result->step};
    must(!pli_model_add_adapter(model, NULL) && !pli_train(model, data, &options, NULL));
    pli_data_free(data);
}

static void run_requests(pli_model *model, const fresh_job *job, fresh_result *result) {
    pli_generator_options options = {.size = sizeof options, .batch_size = job->wanted.rows};
    pli_generator *generator = pli_generator_new(model, &options);
    must(generator);
    result->done = generate(generator, &result->sizes, job->wanted);
    pli_generator_free(generator);
}

void fresh_process_main(void) {
    fresh_job job;
    must(pread(STDIN_FILENO, &job, sizeof job, 0) == sizeof job || !file_fail("read", "the job"));
    if (*job.program_cache) {
        setenv("PLIANT_CACHE_DIR", job.program_cache, 1);
        unsetenv("PLIANT_CACHE_SIZE");
    }
    double start = clock_seconds();
    pli_model *model = model_load(&job.source);
    fresh_result result = {.load_seconds = clock_seconds() - start, .sizes = model_sizes_of(model)};
    if (job.profiles) profile_begin();
    (job.trains ? train_adapter : run_requests)(model, &job, &result);
    result.seconds = clock_seconds();
    result.compile_seconds = pli_compile_seconds();
    result.peak_bytes = peak_bytes();
    pli_model_free(model);
    if (job.profiles) profile_end(stdout, job.source.threads);
    must(pwrite(STDIN_FILENO, &result, sizeof result, 0) == sizeof result ||
         !file_fail("write", "the result"));
}

void report_peak_memory(const fresh_job *job, const fresh_result *result) {
    struct stat file;
    must(stat(job->source.path, &file) == 0 || !file_fail("read", job->source.path));
    int rows = job->wanted.rows;
    int length = (int)((result->done.prefill_tokens + result->done.decode_tokens) / rows);
    double weights = result->sizes.weight_bytes;
    double cache = rows * cache_bytes(&result->sizes, (depths){length, length});
    double allowed = 1.15 * (weights + cache);
    if (S_ISREG(file.st_mode)) {
        report_cost("file", (double)file.st_size / 1e6, "MB", 0);
        allowed = 1.15 * (double)file.st_size + cache;
    }
    report_cost("weights", weights / 1e6, "MB", 0);
    report_cost("peak memory", result->peak_bytes / 1e6, "MB", allowed / 1e6 + 50);
}
