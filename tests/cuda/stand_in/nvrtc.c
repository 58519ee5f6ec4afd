/* The stand-in for NVRTC: the system's C compiler builds the source, with kernel_side.h before
 * it. */
#include "internal.h"
#include "runtime/cuda/nvrtc_builtins.h"

#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_OPTIONS = 32 };

struct nvrtc_program {
    const char *source, *name, *const *header_texts, *const *header_names; /* the caller's */
    int header_count;
    cubin_header header;
    char *library, *real_cubin;
};

void temporary_pattern(char *path, size_t room) {
    snprintf(path, room, "%s/pliant-stand-in-XXXXXX", is_set("TMPDIR") ? getenv("TMPDIR") : "/tmp");
}

static char *read_whole(const char *path, size_t *bytes) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    EXPECT(file && stat(path, &status) == 0);
    char *contents = zeroed(*bytes = (size_t)status.st_size);
    EXPECT(fread(contents, 1, *bytes, file) == *bytes && fclose(file) == 0);
    return contents;
}

static void write_file(char path[PATH_MAX], const char *folder, const char *name,
                       const char *text) {
    EXPECT(snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX);
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    EXPECT(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static const char *arithmetic_flag(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) return "-mfma";
#endif
    return "-pipe";
}

/* After an error the folder stays, with the source that the compiler's message names. */
static void build_library(nvrtcProgram p) {
    char folder[PATH_MAX], source[PATH_MAX], library[PATH_MAX];
    temporary_pattern(folder, sizeof folder);
    EXPECT(mkdtemp(folder));
    for (int i = 0; i < p->header_count; i++)
        write_file(source, folder, p->header_names[i], p->header_texts[i]);
    write_file(source, folder, p->name, p->source);
    write_file(library, folder, "kernels.so", "");
    Dl_info self;
    EXPECT(dladdr(&stand_in, &self));
    bool is_fast = is_set("STAND_IN_FAST");
    // clang-format off
    const char *arguments[] = {
        STAND_IN_CC, "-std=gnu11", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-nostdlib",
        "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", arithmetic_flag(),
        is_fast ? "-O2" : "-Og", is_fast ? "-fpeel-loops" : "-fsanitize=thread,alignment",
        "--param=tsan-instrument-func-entry-exit=0", "-Werror=implicit-function-declaration",
        "-Werror=incompatible-pointer-types", "-DSTAND_IN_KERNEL", "-include", STAND_IN_PRELUDE,
        "-I", folder, "-x", "c", source, "-x", "none", self.dli_fname, "-lm", "-lc", "-lgcc",
        "-o", library, NULL};
    // clang-format on
    pid_t child;
    int status = -1;
    if (posix_spawnp(&child, *arguments, NULL, NULL, (char *const *)arguments, environ) == 0)
        waitpid(child, &status, 0);
    if (status != 0) fault("%s does not compile as C", source);
    p->library = read_whole(library, &p->header.library_bytes);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* ---- The real NVRTC ---- */

#define FIND_FUNCTION(result, name, ...) *(void **)&real.name = dlsym(library, #name);

static void build_real_cubin(nvrtcProgram p, int count, const char *const *given,
                             int architecture) {
    struct {
        NVRTC_FUNCTIONS(FUNCTION_POINTER)
    } real;
    void *library = dlopen(getenv("STAND_IN_NVRTC"), RTLD_NOW | RTLD_LOCAL);
    if (!library) fault("%s", dlerror());
    NVRTC_FUNCTIONS(FIND_FUNCTION)
    EXPECT(real.nvrtcCompileProgram && real.nvrtcCompileProgram != nvrtcCompileProgram);
    open_nvrtc_builtins(*(void **)&real.nvrtcCompileProgram);

    const char *options[MOST_OPTIONS];
    char target[48];
    snprintf(target, sizeof target, "--gpu-architecture=sm_%d", architecture);
    for (int i = 0; i < count; i++) options[i] = strstr(given[i], "=sm_") ? target : given[i];
    options[count++] = "--no-cache"; /* its cache needs the real driver */
    nvrtcProgram program;
    size_t log_bytes;
    EXPECT(!real.nvrtcCreateProgram(&program, p->source, p->name, p->header_count, p->header_texts,
                                    p->header_names));
    nvrtcResult result = real.nvrtcCompileProgram(program, count, options);
    EXPECT(!real.nvrtcGetProgramLogSize(program, &log_bytes));
    if (result != NVRTC_SUCCESS || log_bytes > 1) {
        char *log = zeroed(log_bytes);
        real.nvrtcGetProgramLog(program, log);
        fault("%s\nNVRTC, for sm_%d:\n%s", p->source, architecture, log);
    }
    EXPECT(!real.nvrtcGetCUBINSize(program, &p->header.real_bytes) && p->header.real_bytes);
    free(p->real_cubin);
    p->real_cubin = zeroed(p->header.real_bytes);
    EXPECT(!real.nvrtcGetCUBIN(program, p->real_cubin) && !real.nvrtcDestroyProgram(&program));
}

/* ---- Its functions ---- */

const char *nvrtcGetErrorString(nvrtcResult result) { return result ? "an error" : "success"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name,
                               int count, const char *const *texts, const char *const *names) {
    *program = zeroed(sizeof **program);
    **program =
        (struct nvrtc_program){source, name, texts, names, count, .header.magic = CUBIN_MAGIC};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    free((*program)->library);
    free((*program)->real_cubin);
    free(*program);
    *program = NULL;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    static const char target[] = "--gpu-architecture=sm_";
    EXPECT(count < MOST_OPTIONS);
    for (int i = 0; i < count; i++)
        if (strncmp(options[i], target, strlen(target)) == 0)
            program->header.architecture = (int)strtol(options[i] + strlen(target), NULL, 10);
    build_library(program);
    for (int architecture = 80; is_set("STAND_IN_NVRTC") && architecture <= 90; architecture += 10)
        build_real_cubin(program, count, options, architecture);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *bytes) {
    EXPECT(program);
    *bytes = 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    EXPECT(program);
    *log = '\0';
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *bytes) {
    *bytes = sizeof program->header + program->header.library_bytes + program->header.real_bytes;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    const cubin_header *header = &program->header;
    cubin =
        mempcpy(mempcpy(cubin, header, sizeof *header), program->library, header->library_bytes);
    if (header->real_bytes) memcpy(cubin, program->real_cubin, header->real_bytes);
    return NVRTC_SUCCESS;
}
