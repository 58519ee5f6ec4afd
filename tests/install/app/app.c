/* Runs a linked export at three sizes, on its own allocator, with only the runtime. */
#include "halve.h"

#include <stdio.h>
#include <stdlib.h>

static long live_blocks;

static void *reallocate(void *context, void *block, size_t bytes) {
    (void)context;
    live_blocks += !block - !bytes;
    if (bytes) return realloc(block, bytes);
    free(block);
    return NULL;
}

/* Pliant has functions of these names too, which its libraries must keep to themselves. */
int arena_alloc, map_get, text_add;

int main(void) {
    pli_host_options host = {.size = sizeof host, .reallocate = reallocate, .threads = 1};
    host.no_subprocesses = host.no_disk_writes = true;
    pli_host_set(&host);
    pli_program *program = pli_program_link(&halve_program);
    pli_runner *runner = pli_runner_new(NULL);
    for (int64_t n = 0; n <= 4; n += 2) {
        pli_tensor x = {(float[]){2, 4, 6, 8}, PLI_F32, 1, &n, NULL}, y;
        if (pli_run(runner, program, 1, &x, 1, &y) != PLI_OK) {
            puts(pli_last_error());
            return 1;
        }
        for (int64_t i = 0; i < y.shape[0]; i++) printf("%g ", ((float *)y.data)[i]);
        printf("; ");
        pli_tensor_free(&y);
    }
    bool was_used = live_blocks > 0;
    pli_runner_free(runner);
    pli_program_free(program);
    return !was_used || live_blocks != 0;
}
