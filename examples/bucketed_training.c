/* One train state, any number of compiled steps.
 *
 * A small network learns to remove a distortion from sensor traces of many lengths. It is trained
 * three times, each in a process of its own so that peak memory can be compared: padded to 8
 * buckets, padded to the largest alone, and with no buckets. The program checks what it shows, and
 * exits with 1 if anything is off. */
#include <pliant_nn.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHANNELS = 16, WIDTH = 512, ROWS = 8, LONGEST = 800, STEPS = 16, BUCKETS = 8 };

typedef struct {
    double losses[STEPS], padding_share;
    int64_t compiles, state_bytes, peak_bytes;
} report;

static void expect(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "bucketed_training: expected %s (last error: %s)\n", what, pli_last_error());
    exit(1);
}

/* The squared error, summed over the real samples of each trace. */
static pli_value *restoration_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *clean = pli_step_field(step, "traces", "f32[rows,n,16]");
    pli_value *real = pli_step_field(step, "mask", "bool[rows,n]");
    pli_value *h = pli_tanh(clean); /* what the sensor reports */
    h = pli_gelu(pli_linear(h, pli_step_parameter(step, "in"), NULL));
    h = pli_gelu(pli_linear(h, pli_step_parameter(step, "middle"), NULL));
    pli_value *error = pli_sub(pli_linear(h, pli_step_parameter(step, "out"), NULL), clean);
    pli_value *losses = pli_mean(pli_mul(error, error), -1);
    pli_step_set_targets(step, pli_sum(real, PLI_ALL_AXES));
    return pli_sum(pli_where(real, losses, pli_int(pli_step_graph(step), 0)), PLI_ALL_AXES);
}

static void add_weight(pli_train_state *state, const char *name, int64_t out, int64_t in) {
    static float values[WIDTH * WIDTH];
    for (int64_t i = 0; i < out * in; i++) values[i] = (float)((2 * drand48() - 1) / sqrt(in));
    pli_tensor initial = {values, PLI_F32, 2, (int64_t[]){out, in}, NULL};
    expect(!pli_train_state_add(state, name, &initial, NULL), "room for a weight");
}

/* Draws traces of up to `longest` samples, and pads them to `bucket`. */
static void make_batch(int64_t longest, int64_t bucket, pli_field fields[2], pli_batch *batch) {
    static float samples[ROWS][LONGEST * CHANNELS];
    int64_t shapes[ROWS][2];
    pli_tensor traces[ROWS];
    *batch = (pli_batch){sizeof *batch, 2, fields, NULL, ROWS * bucket, ROWS * bucket};
    for (int row = 0; row < ROWS; row++) {
        int64_t length = longest - longest * row / (4 * ROWS);
        for (int i = 0; i < length * CHANNELS; i++) samples[row][i] = (float)(2 * drand48() - 1);
        shapes[row][0] = length;
        shapes[row][1] = CHANNELS;
        traces[row] = (pli_tensor){samples[row], PLI_F32, 2, shapes[row], NULL};
        batch->padding -= length;
    }
    expect(!pli_pad_records(ROWS, traces, (int64_t[]){ROWS, bucket, PLI_KEEP_SIZE}, 0,
                            &fields[0].tensor, &fields[1].tensor),
           "the traces to fit their bucket");
}

static void train(int bucket_count, report *out) {
    int64_t lengths[STEPS], buckets[BUCKETS];
    srand48(1);
    for (int i = 0; i < STEPS; i++) lengths[i] = 1 + lrand48() % LONGEST;
    if (bucket_count)
        expect(!pli_choose_buckets(STEPS, lengths, bucket_count, buckets, &bucket_count),
               "buckets");

    pli_train_state *state = pli_train_state_new(NULL);
    add_weight(state, "in", WIDTH, CHANNELS);
    add_weight(state, "middle", WIDTH, WIDTH);
    add_weight(state, "out", CHANNELS, WIDTH);
    expect(!pli_train_state_set(state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, 1e-3), "a rate");
    pli_objective *objective = pli_objective_new(restoration_loss, NULL);
    pli_step_cache_options options = {
        .size = sizeof options, .mode = bucket_count ? PLI_CACHE_PER_SHAPE : PLI_CACHE_SYMBOLIC};
    pli_step_cache *cache = pli_step_cache_new(&options);

    for (int i = 0; i < STEPS; i++) {
        pli_field fields[] = {{.name = "traces"}, {.name = "mask"}};
        pli_batch batch;
        int64_t size =
            bucket_count ? pli_bucket_for(bucket_count, buckets, lengths[i]) : lengths[i];
        make_batch(lengths[i], size, fields, &batch);
        pli_step_result result = {.size = sizeof result};
        expect(!pli_train_step(cache, state, objective, &batch, &result) &&
                   result.outcome == PLI_STEP_APPLIED,
               "each step to be applied");
        out->losses[i] = result.loss;
        for (int f = 0; f < 2; f++) pli_tensor_free(&fields[f].tensor);
    }

    pli_train_state_info held = {.size = sizeof held};
    pli_step_cache_info cached = {.size = sizeof cached};
    struct rusage usage;
    expect(!pli_train_state_get_info(state, &held) && !pli_step_cache_get_info(cache, &cached) &&
               !getrusage(RUSAGE_SELF, &usage) && cached.state_copies == 0,
           "every update to be in place");
    out->compiles = pli_compile_count();
    out->state_bytes = held.bytes;
    out->peak_bytes = usage.ru_maxrss * 1024;
    out->padding_share = cached.padding_share;
    pli_step_cache_free(cache);
    pli_objective_free(objective);
    pli_train_state_free(state);
}

static report train_in_child(const char *title, int bucket_count) {
    report *r = mmap(NULL, sizeof *r, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    expect(r != MAP_FAILED && fflush(stdout) == 0, "memory to share");
    if (fork() == 0) {
        train(bucket_count, r);
        exit(0);
    }
    int status = 1;
    expect(wait(&status) > 0 && status == 0, "the child to finish");
    printf("%-11s %8d %9.1f MB %8.1f MB %7.0f%%   %.4f to %.4f\n", title, (int)r->compiles,
           r->state_bytes / 1e6, r->peak_bytes / 1e6, 100 * r->padding_share, r->losses[0],
           r->losses[STEPS - 1]);
    return *r;
}

int main(void) {
    printf("            compiles        state        peak  padding   loss\n");
    report many = train_in_child("8 buckets", BUCKETS);
    report one = train_in_child("1 bucket", 1);
    report none = train_in_child("no buckets", 0);
    expect(many.compiles == BUCKETS && one.compiles == 1, "a compile for each bucket");
    expect(none.compiles == 1, "one compile for all lengths");
    expect(many.state_bytes == one.state_bytes, "one copy of the state");
    expect(many.peak_bytes <= 1.05 * one.peak_bytes, "the largest bucket's memory, within 5%");
    expect(many.losses[STEPS - 1] < many.losses[0] / 4, "the loss to fall");
    for (int i = 0; i < STEPS; i++)
        expect(fabs(many.losses[i] / none.losses[i] - 1) < 1e-4 &&
                   fabs(one.losses[i] / none.losses[i] - 1) < 1e-4,
               "the same losses, however the batches are padded");
    return 0;
}
