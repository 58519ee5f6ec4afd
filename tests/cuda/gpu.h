/* For tests that run on a GPU or on its stand-in, whichever the loader finds. */
#ifndef PLIANT_TESTS_CUDA_GPU_H
#define PLIANT_TESTS_CUDA_GPU_H

#include "cuda/stand_in/stand_in.h"
#include "pliant_cuda.h"
#include "support/testing.h"

#include <dlfcn.h>
#include <stdlib.h>

/* NULL on a real GPU. */
static inline stand_in_controls *stand_in(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return library ? dlsym(library, STAND_IN_CONTROLS) : NULL;
}

/* Makes CUDA the default device. Without one the tests fail, and do not run on the CPU. */
static inline int use_gpu(void **cmocka_state __attribute__((unused))) {
    setenv("PLIANT_DEVICE", "cuda", 1);
    const char *name = pli_cuda_name();
    print_message("Device: %s\n", name ? name : pli_last_error());
    return !name;
}

#define RUN_ON_GPU(tests, argc, argv)                          \
    ((argc) > 1 ? cmocka_set_test_filter((argv)[1]) : (void)0, \
     cmocka_run_group_tests(tests, use_gpu, NULL))

#endif
