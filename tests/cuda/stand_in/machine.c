/* Runs a kernel. Each thread of a block is a coroutine, and one warp runs until it reaches a
 * barrier. Every other launch takes blocks, warps and lanes in reverse, to expose any reliance on
 * their order. */
#include "internal.h"
#include "kernel_side.h"

#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { LANES = 32, STACK_BYTES = (64 << 10) + 192 /* so that their tops share no cache set */ };

stand_in_index threadIdx, blockIdx, blockDim, gridDim;

static const kernel_launch *running;

void stand_in_kernel_fault(const char *what) {
    fault("%s, block %u,%u, thread %u: %s", running->name, blockIdx.x, blockIdx.y, threadIdx.x,
          what);
}

/* ---- Coroutines. swapcontext asks the kernel for the signal mask, which takes far longer. ---- */

#ifdef __x86_64__
typedef void *coroutine[5];

__attribute__((noinline)) static void jump_to(coroutine to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void switch_to(coroutine from, coroutine to,
                                                const ucontext_t *first_time) {
    if (__builtin_setjmp(from)) return;
    if (first_time) setcontext(first_time);
    jump_to(to);
}
#else
typedef ucontext_t coroutine[1];

static void switch_to(coroutine from, coroutine to, const ucontext_t *first_time) {
    swapcontext(from, first_time ? first_time : to);
}
#endif

typedef enum { FINISHED, AT_SHUFFLE, AT_WARP_BARRIER, AT_BARRIER } halt;

typedef struct {
    coroutine saved;
    bool has_begun;
    int halt_at; /* 4 * line + halt */
    unsigned long long value;
} thread;

static thread threads[MOST_BLOCK_THREADS];
static coroutine main_loop;
static char *stacks;
static unsigned long long lane_values[LANES];

static void stop(halt why, int line) {
    thread *self = &threads[threadIdx.x];
    self->halt_at = 4 * line + (int)why;
    switch_to(self->saved, main_loop, NULL);
}

static void thread_main(void) {
    for (;;) {
        running->function(running->parameters[0], running->parameters[1]);
        stop(FINISHED, 0);
    }
}

__attribute__((noinline)) static void begin_thread(unsigned index) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack =
        (stack_t){.ss_sp = stacks + (size_t)index * STACK_BYTES, .ss_size = STACK_BYTES};
    makecontext(&start, thread_main, 0);
    threads[index].has_begun = true;
    switch_to(main_loop, threads[index].saved, &start);
}

const unsigned long long *stand_in_exchange(unsigned mask, unsigned long long value, int line) {
    if (mask != ~0U) stand_in_kernel_fault("a shuffle of part of a warp");
    threads[threadIdx.x].value = value;
    stop(AT_SHUFFLE, line);
    return lane_values;
}

void stand_in_warp_barrier(unsigned mask, int line) {
    if (mask != ~0U) stand_in_kernel_fault("a barrier for part of a warp");
    stop(AT_WARP_BARRIER, line);
}

void stand_in_barrier(int line) { stop(AT_BARRIER, line); }

/* ---- Shared memory ---- */

enum { SEVERAL = -1 };

/* The reads, or the writes, of one word since the block's last barrier. */
typedef struct {
    int64_t epoch;
    int64_t warp_epoch; /* at the latest of them */
    int thread, warp;   /* the only one, or SEVERAL */
} uses;

static _Alignas(16) float shared[SM_86_SHARED_BYTES / 4];
float (*stand_in_shared)[] = &shared;
static uses reads[SM_86_SHARED_BYTES / 4], writes[SM_86_SHARED_BYTES / 4];
static int64_t epoch = 1, warp_epoch;

static bool races_with(const uses *earlier) {
    int self = (int)threadIdx.x;
    return earlier->epoch == epoch && earlier->thread != self &&
           (earlier->warp != self / LANES || earlier->warp_epoch == warp_epoch);
}

static void note(uses *use) {
    int self = (int)threadIdx.x;
    if (use->epoch != epoch) *use = (uses){epoch, 0, self, self / LANES};
    if (use->thread != self) use->thread = SEVERAL;
    if (use->warp != self / LANES) use->warp = SEVERAL;
    use->warp_epoch = warp_epoch;
}

static void access_shared(size_t offset, size_t bytes, bool is_write) {
    if (offset + bytes > running->shared_bytes) stand_in_kernel_fault("beyond its shared memory");
    for (size_t word = offset / 4; word < (offset + bytes + 3) / 4; word++) {
        if (races_with(&writes[word]) || (is_write && races_with(&reads[word])))
            stand_in_kernel_fault("a race in shared memory");
        note(is_write ? &writes[word] : &reads[word]);
    }
}

static bool lies_in(uintptr_t address, const void *start, size_t bytes) {
    return address - (uintptr_t)start < bytes;
}

void stand_in_access(const volatile void *address, unsigned long bytes, int is_write) {
    uintptr_t at = (uintptr_t)address;
    if (lies_in(at, stacks + (size_t)threadIdx.x * STACK_BYTES, STACK_BYTES)) return;
    if (lies_in(at, shared, sizeof shared)) {
        access_shared(at - (uintptr_t)shared, bytes, is_write);
        return;
    }
    bool is_constant =
        lies_in(at, &threadIdx, sizeof threadIdx) || address == &stand_in_shared ||
        lies_in(at, &blockIdx, sizeof blockIdx) || lies_in(at, &blockDim, sizeof blockDim) ||
        lies_in(at, &gridDim, sizeof gridDim) || lies_in(at, lane_values, sizeof lane_values) ||
        (at >= running->image_begin && at < running->image_end);
    if (is_write || !is_constant) expect_live((const void *)address, bytes, running->name);
}

/* ---- Blocks ---- */

static bool is_reversed;

static unsigned in_order(unsigned index, unsigned count) {
    return is_reversed ? count - 1 - index : index;
}

/* Runs a warp until it finishes or reaches a block-wide barrier, and returns its halt_at. */
static int run_warp(unsigned warp) {
    thread *lanes = &threads[warp * LANES];
    for (;;) {
        for (unsigned i = 0; i < LANES; i++) {
            threadIdx.x = warp * LANES + in_order(i, LANES);
            if (threads[threadIdx.x].has_begun)
                switch_to(main_loop, threads[threadIdx.x].saved, NULL);
            else
                begin_thread(threadIdx.x);
        }
        for (int lane = 0; lane < LANES; lane++) {
            if (lanes[lane].halt_at != lanes->halt_at)
                stand_in_kernel_fault("the lanes of its warp do not all meet");
            lane_values[lane] = lanes[lane].value;
        }
        halt why = (halt)(lanes->halt_at % 4);
        if (why == FINISHED || why == AT_BARRIER) return lanes->halt_at;
        warp_epoch += why == AT_WARP_BARRIER;
    }
}

static void run_block(void) {
    unsigned warps = blockDim.x / LANES;
    memset(shared, 0xff, running->shared_bytes);
    for (int halt_at = AT_BARRIER; halt_at != FINISHED; epoch++) {
        halt_at = run_warp(in_order(0, warps));
        for (unsigned i = 1; i < warps; i++)
            if (run_warp(in_order(i, warps)) != halt_at)
                stand_in_kernel_fault("the warps of its block do not all meet");
    }
}

void run_kernel(const kernel_launch *launch) {
    if (!stacks)
        stacks = mmap(NULL, (size_t)MOST_BLOCK_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(stacks != MAP_FAILED);
    running = launch;
    is_reversed = !is_reversed;
    blockDim = (stand_in_index){launch->threads, 1, 1};
    gridDim = (stand_in_index){launch->blocks, launch->blocks_y, 1};
    for (unsigned y = 0; y < gridDim.y; y++)
        for (unsigned x = 0; x < gridDim.x; x++) {
            blockIdx = (stand_in_index){in_order(x, gridDim.x), in_order(y, gridDim.y), 0};
            run_block();
        }
}
