/* The stand-in's device, context and modules. */
#include "internal.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ARCHITECTURE = 90, PROCESSORS = 132, NO_DEVICE = 100, INVALID_IMAGE = 200 };

stand_in_controls stand_in = {.capacity = (int64_t)8 << 30, .allocations_left = -1};

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *zeroed(size_t bytes) {
    void *block = calloc(1, bytes + 1);
    EXPECT(block);
    return block;
}

bool is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && *value;
}

/* ---- The device and its context ---- */

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Thread_local int contexts_pushed;
static bool is_initialised;
static struct CUctx_st { bool is_retained; } primary;

int enter_driver(const char *function) {
    if (!contexts_pushed) fault("%s: no context is current", function);
    return pthread_mutex_lock(&lock);
}

void leave_driver(const int *held) {
    (void)held;
    pthread_mutex_unlock(&lock);
}

CUresult cuInit(unsigned flags) {
    EXPECT(flags == 0);
    is_initialised = !getenv("CUDA_VISIBLE_DEVICES") || is_set("CUDA_VISIBLE_DEVICES");
    return is_initialised ? CUDA_SUCCESS : NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == NO_DEVICE                  ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                                : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    EXPECT(is_initialised && ordinal == 0);
    *device = 0;
    return CUDA_SUCCESS;
}

/* The name is part of the program cache's key, so it includes every setting that affects a
 * cubin. */
CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    EXPECT(is_initialised && device == 0);
    snprintf(name, (size_t)room, "stand-in %.8s%s%s", STAND_IN_IDENTITY,
             is_set("STAND_IN_FAST") ? ", fast" : "", is_set("STAND_IN_NVRTC") ? ", NVRTC" : "");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    EXPECT(is_initialised && device == 0);
    *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? PROCESSORS
             : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? ARCHITECTURE / 10
             : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? ARCHITECTURE % 10
                                                                     : -1;
    EXPECT(*value >= 0);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    EXPECT(is_initialised && device == 0);
    primary.is_retained = true;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    EXPECT(context == &primary && primary.is_retained && contexts_pushed < 4);
    contexts_pushed++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    EXPECT(contexts_pushed-- > 0);
    *context = &primary;
    return CUDA_SUCCESS;
}

/* ---- Modules. Handles are never freed, so that the use of a stale one is seen. ---- */

struct CUfunc_st {
    CUmodule module;
    void (*function)(void *, void *);
    int most_shared_bytes;
    CUfunction next;
    char name[];
};

struct CUmod_st {
    void *library; /* NULL once unloaded */
    uintptr_t begin, end;
    const char *real_cubin;
    size_t real_bytes;
    CUfunction functions;
    CUmodule next;
};

static CUmodule modules;

static int find_extent(struct dl_phdr_info *info, size_t size, void *found) {
    CUmodule module = found;
    for (int i = 0; size && info->dlpi_addr == module->begin && i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_LOAD)
            module->end = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr + info->dlpi_phdr[i].p_memsz;
    return module->end != 0;
}

CUresult cuModuleLoadData(CUmodule *loaded, const void *image) {
    IN_CONTEXT();
    const cubin_header *header = image;
    EXPECT((uintptr_t)image % 8 == 0 && !is_capturing());
    if (strcmp(header->magic, CUBIN_MAGIC) != 0 || header->architecture != ARCHITECTURE)
        return INVALID_IMAGE;
    char path[PATH_MAX];
    temporary_pattern(path, sizeof path);
    int file = mkstemp(path);
    EXPECT(file >= 0 &&
           write(file, header + 1, header->library_bytes) == (ssize_t)header->library_bytes);
    close(file);
    CUmodule module = *loaded = zeroed(sizeof *module);
    *module = (struct CUmod_st){dlopen(path, RTLD_NOW | RTLD_LOCAL),
                                .real_cubin = (const char *)(header + 1) + header->library_bytes,
                                header->real_bytes, .next = modules};
    modules = module;
    unlink(path);
    struct link_map *map;
    if (!module->library || dlinfo(module->library, RTLD_DI_LINKMAP, &map)) fault("%s", dlerror());
    module->begin = map->l_addr;
    dl_iterate_phdr(find_extent, module);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT();
    EXPECT(module->library && dlclose(module->library) == 0);
    module->library = NULL;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
    IN_CONTEXT();
    void *symbol = dlsym(module->library, name);
    char section[128];
    size_t length = (size_t)snprintf(section, sizeof section, ".text.%s", name) + 1;
    if (!symbol ||
        (module->real_bytes && !memmem(module->real_cubin, module->real_bytes, section, length)))
        fault("the module has no kernel named %s", name);
    CUfunction function = *found = zeroed(sizeof *function + strlen(name));
    *function = (struct CUfunc_st){module, NULL, DEFAULT_SHARED_BYTES, module->functions};
    module->functions = function;
    memcpy(&function->function, &symbol, sizeof symbol);
    memcpy(function->name, name, strlen(name) + 1);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    IN_CONTEXT();
    EXPECT(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= SM_86_SHARED_BYTES);
    function->most_shared_bytes = value;
    return CUDA_SUCCESS;
}

typedef struct {
    CUmodule module;
    kernel_launch launch;
} queued_kernel;

static void run_queued(const void *arguments) {
    const queued_kernel *queued = arguments;
    EXPECT(queued->module->library);
    run_kernel(&queued->launch);
}

CUresult cuLaunchKernel(CUfunction f, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
    IN_CONTEXT();
    EXPECT(grid_x >= 1 && grid_x <= INT32_MAX && grid_y >= 1 && grid_y <= 65535 && grid_z == 1);
    EXPECT(block_x >= 1 && block_x <= MOST_BLOCK_THREADS && block_x % 32 == 0);
    EXPECT(block_y == 1 && block_z == 1 && !extra);
    EXPECT(shared_bytes <= (unsigned)f->most_shared_bytes && f->module->library);
    queued_kernel queued = {f->module,
                            {f->function, f->name, .blocks = grid_x, grid_y, block_x, shared_bytes,
                             f->module->begin, f->module->end}};
    for (int i = 0; i < 2; i++) memcpy(&queued.launch.parameters[i], parameters[i], sizeof(void *));
    stand_in.kernel_launches += !is_capturing();
    enqueue(stream, run_queued, &queued, sizeof queued);
    return CUDA_SUCCESS;
}
