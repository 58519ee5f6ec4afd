/* A KV cache update that is compiled once and then runs at every length.
 *
 * Token ids index an embedding table, a projection turns them into keys, and the keys are written
 * into a cache at the next positions: first a prompt of 1024 tokens, then one token at a time.
 * Three forms follow: a cache that fills up, a ring that never does, and one whose weights are
 * drawn inside the program. The program checks what it shows, and exits with 1 if anything is off.
 */
#include <pliant.h>
#include <pliant_nn.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    VOCABULARY = 50000,
    WIDTH = 5120,
    HEADS = 8,
    HEAD_SIZE = 128,
    CAPACITY = 1056,
    PROMPT = 1024
};
enum { SEEN, POSITIONS, OFFSET, KEYS, RESULTS };

typedef enum { FILLING, RING, RANDOM_WEIGHTS } form;

static void expect(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "kv_update: expected %s (last error: %s)\n", what, pli_last_error());
    exit(1);
}

static pli_value *random_matrix(pli_graph *g, int64_t key, int64_t rows) {
    pli_value *normal = pli_random_normal(pli_int(g, key), pli_int(g, 0),
                                          PLI_VALUES(pli_int(g, rows), pli_int(g, WIDTH)));
    return pli_cast(pli_mul(normal, pli_float(g, 0.1)), PLI_BF16);
}

static pli_program *compile(pli_graph *g) {
    pli_program *program = pli_compile(g, NULL); /* reports any mistake made while building */
    expect(program, "the graph to compile");
    pli_graph_free(g);
    return program;
}

static pli_program *compile_update(form kind) {
    pli_graph *g = pli_graph_new();
    pli_value *ids = pli_input(g, "ids", "i64[1,n]");
    pli_value *seen = pli_size(g, "seen", 0, INT64_MAX);
    pli_value *cache = pli_state(g, "cache", "bf16[1,8,1056,128]");
    pli_value *table = kind == RANDOM_WEIGHTS ? random_matrix(g, 1, VOCABULARY)
                                              : pli_state(g, "table", "bf16[50000,5120]");
    pli_value *projection = kind == RANDOM_WEIGHTS ? random_matrix(g, 2, (int64_t)HEADS * HEAD_SIZE)
                                                   : pli_state(g, "projection", "bf16[1024,5120]");

    pli_value *keys = pli_linear(pli_gather(table, 0, ids), projection, NULL);
    keys =
        pli_transpose(pli_unflatten(keys, -1, PLI_VALUES(pli_int(g, HEADS), pli_int(g, HEAD_SIZE))),
                      1, 2); /* [1, 8, n, 128] */
    pli_value *end = pli_add(seen, pli_dim(ids, 1));
    pli_value *positions = pli_arange(seen, end);
    if (kind == RING) positions = pli_mod(positions, pli_int(g, CAPACITY));
    pli_assign(cache, pli_index_copy(cache, 2, positions, keys));

    pli_output(g, "seen", end);
    pli_output(g, "positions", positions);
    pli_output(g, "offset", pli_max(pli_sub(seen, pli_int(g, CAPACITY - 1)), pli_int(g, 0)));
    pli_output(g, "keys", keys);
    return compile(g);
}

/* The stored weights are the same numbers that the third form draws for itself. */
static void make_weights(pli_runner *runner, pli_store *store) {
    expect(!pli_store_zeros(store, "table", PLI_BF16, 2, (int64_t[]){VOCABULARY, WIDTH}) &&
               !pli_store_zeros(store, "projection", PLI_BF16, 2,
                                (int64_t[]){(int64_t)HEADS * HEAD_SIZE, WIDTH}),
           "room for the weights");
    pli_graph *g = pli_graph_new();
    pli_assign(pli_state(g, "table", "bf16[50000,5120]"), random_matrix(g, 1, VOCABULARY));
    pli_assign(pli_state(g, "projection", "bf16[1024,5120]"),
               random_matrix(g, 2, (int64_t)HEADS * HEAD_SIZE));
    pli_program *program = compile(g);
    expect(!pli_run(runner, program, 0, NULL, 0, NULL), "the weights to be drawn");
    pli_program_free(program);
}

typedef struct {
    pli_runner *runner;
    pli_program *program;
    int64_t seen;
    uint16_t cache[HEADS][CAPACITY][HEAD_SIZE]; /* what the stored cache should hold */
} sequence;

static pli_status append(sequence *s, int64_t count) {
    int64_t ids[PROMPT];
    for (int64_t i = 0; i < count; i++) ids[i] = (s->seen + i) * 7919 % VOCABULARY;
    pli_tensor inputs[] = {{ids, PLI_I64, 2, (int64_t[]){1, count}, NULL},
                           {.data = &s->seen, .dtype = PLI_I64}},
               results[RESULTS];
    pli_status status = pli_run(s->runner, s->program, 2, inputs, RESULTS, results);
    if (status != PLI_OK) return status;

    const uint16_t *keys = results[KEYS].data;
    for (int64_t i = 0; i < count; i++) {
        int64_t position = (s->seen + i) % CAPACITY;
        expect(((int64_t *)results[POSITIONS].data)[i] == position, "positions to follow on");
        for (int64_t head = 0; head < HEADS; head++)
            memcpy(s->cache[head][position], keys + (head * count + i) * HEAD_SIZE,
                   sizeof s->cache[0][0]);
    }
    expect(*(int64_t *)results[OFFSET].data == (s->seen < CAPACITY ? 0 : s->seen - CAPACITY + 1),
           "the offset of the oldest key");
    s->seen = *(int64_t *)results[SEEN].data;
    for (int i = 0; i < RESULTS; i++) pli_tensor_free(&results[i]);
    return PLI_OK;
}

static void run_form(sequence *s, pli_runner *runner, pli_store *store, form kind,
                     const char *title, int64_t length) {
    expect(
        !pli_store_zeros(store, "cache", PLI_BF16, 4, (int64_t[]){1, HEADS, CAPACITY, HEAD_SIZE}),
        "room for the cache");
    int64_t compiles_before = pli_compile_count();
    s->runner = runner;
    s->program = compile_update(kind);
    expect(!append(s, PROMPT), "the prompt to fit");
    while (s->seen < length) expect(!append(s, 1), "each token to fit");

    pli_program_info info = {.size = sizeof info};
    expect(!pli_program_get_info(s->program, &info) && info.state_copies == 0,
           "the cache to be updated in place");
    expect(pli_compile_count() == compiles_before + 1, "one compile");
    printf("%s: %d tokens, then %d single ones; length %d, 1 compile, updated in place\n", title,
           PROMPT, (int)s->seen - PROMPT, (int)s->seen);
    if (kind == FILLING) {
        expect(append(s, 1) == PLI_ERROR_ARGUMENT, "a full cache to refuse");
        printf("  one more: %s\n", pli_last_error());
    }

    pli_tensor stored;
    expect(!pli_store_get(store, "cache", &stored) &&
               memcmp(stored.data, s->cache, sizeof s->cache) == 0,
           "the cache to hold just the keys written");
    pli_tensor_free(&stored);
    pli_program_free(s->program);
}

int main(void) {
    static sequence filling, ring, drawn;
    pli_store *store = pli_store_new();
    pli_runner *runner = pli_runner_new(NULL);
    expect(store && runner && !pli_runner_attach(runner, store), "a runner and a store");
    make_weights(runner, store);
    run_form(&filling, runner, store, FILLING, "filling cache", CAPACITY);
    run_form(&ring, runner, store, RING, "ring cache", (int64_t)3 * CAPACITY);
    run_form(&drawn, runner, store, RANDOM_WEIGHTS, "weights drawn in the program", CAPACITY);
    expect(memcmp(filling.cache, drawn.cache, sizeof drawn.cache) == 0,
           "drawn and stored weights to give the same keys");
    pli_runner_free(runner);
    pli_store_free(store);
    return 0;
}
