/* The table of devices that the compiler can build for. */
#include "compile/target.h"

#include "base/error.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

static const compile_target *const targets[] = {
    [PLI_DEVICE_CPU] = &cpu_target, [PLI_DEVICE_CUDA] = &cuda_target};

static pli_status find_by_name(const char *name, pli_device *id) {
    for (*id = PLI_DEVICE_CPU; *id < COUNT_OF(targets); ++*id)
        if (strcmp(name, targets[*id]->name) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "PLIANT_DEVICE is \"%s\", not cpu or cuda", name);
}

static pli_status choose(const pli_compile_options *options, pli_device *id) {
    const char *setting = getenv("PLIANT_DEVICE");
    bool is_native = options->backend == PLI_BACKEND_NATIVE;
    *id = options->device ? options->device : PLI_DEVICE_CPU;
    if (!options->device && is_native && setting && *setting) TRY(find_by_name(setting, id));
    if ((unsigned)*id >= COUNT_OF(targets))
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a device", (int)*id);
    if (*id != PLI_DEVICE_CPU && !is_native)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the device %s has only the native backend",
                    targets[*id]->name);
    return targets[*id]->open ? targets[*id]->open() : PLI_OK;
}

const compile_target *target_choose(const pli_compile_options *options) {
    pli_device id;
    return choose(options, &id) == PLI_OK ? targets[id] : NULL;
}
