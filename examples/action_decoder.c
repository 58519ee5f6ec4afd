/* A policy head for reinforcement learning, whose whole rollout is one call.
 *
 * From a query, a small transformer emits up to `limit` vectors, each fed back as its next input,
 * while a discrete head samples a token that may stop the row. Its KV cache lives only inside the
 * call. The program checks the rollout, then trains through the loop, and exits with 1 if anything
 * is off. `action_decoder FILE` saves one step's tensors and gradients, to compare elsewhere. */
#include <pliant_nn.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 32, HEADS = 2, HEAD = 8, INNER = HEADS * HEAD, MLP = 64, LAYERS = 2 };
enum { TOKENS = 4, STOP = 0, LONGEST = 5, LIMIT = 8, TASKS = 10, TRIES = 8, UPDATES = 80 };

enum { Q, K, V, OUT, UP, DOWN, PER_LAYER };
enum { VECTOR_HEAD = LAYERS * PER_LAYER, TOKEN_HEAD, WEIGHTS };
static const char *const names[WEIGHTS] = {"0.q",    "0.k",    "0.v",    "0.out", "0.up",
                                           "0.down", "1.q",    "1.k",    "1.v",   "1.out",
                                           "1.up",   "1.down", "vector", "token"};

static const int64_t *shape_of(int weight) {
    static const int64_t shapes[][2] = {{INNER, WIDTH}, {INNER, WIDTH}, {INNER, WIDTH},
                                        {WIDTH, INNER}, {MLP, WIDTH},   {WIDTH, MLP},
                                        {WIDTH, WIDTH}, {TOKENS, WIDTH}};
    return shapes[weight < VECTOR_HEAD ? weight % PER_LAYER : weight - VECTOR_HEAD + PER_LAYER];
}

static void expect(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "action_decoder: expected %s (last error: %s)\n", what, pli_last_error());
    exit(1);
}

/* ---- The model. Every tensor begins with the two batch axes. ---- */

#define INT(value) pli_int(d->graph, value)

typedef struct {
    pli_graph *graph;
    pli_value *masters[WEIGHTS], *weights[WEIGHTS];
    pli_value *query, *keys, *dropout; /* [a,b,1,WIDTH], [a,b,1], a scalar */
} decoder;

typedef struct {
    pli_value *vectors, *tokens, *log_probs; /* [a,b,steps,...] */
    pli_value *lengths;
} actions;

static decoder decoder_new(pli_value *query, pli_value *seed, pli_value *dropout, pli_dtype dtype) {
    decoder *d = &(decoder){pli_graph_of(query), .dropout = dropout};
    for (int i = 0; i < WEIGHTS; i++) {
        char type[32];
        snprintf(type, sizeof type, "f32[%d,%d]", (int)shape_of(i)[0], (int)shape_of(i)[1]);
        d->masters[i] = pli_state(d->graph, names[i], type);
        d->weights[i] = pli_cast(d->masters[i], dtype);
    }
    pli_value *a = pli_dim(query, 0), *b = pli_dim(query, 1),
              *rows = pli_arange(INT(0), pli_mul(a, b));
    d->keys = pli_random_bits(seed, pli_reshape(rows, PLI_VALUES(a, b, INT(1))));
    d->query = pli_unsqueeze(pli_cast(query, dtype), 2);
    return *d;
}

static pli_value *linear(const decoder *d, pli_value *x, int weight) {
    return pli_linear(x, d->weights[weight], NULL);
}

static pli_value *norm(pli_value *x) { return pli_rms_norm(x, NULL, 1e-6); }

static pli_value *heads(const decoder *d, pli_value *x, int weight) {
    return pli_unflatten(linear(d, x, weight), -1, PLI_VALUES(INT(HEADS), INT(HEAD)));
}

/* The same code takes one token a step with a cache, or whole rows with none. Dropout's keys come
 * from positions, so both drop the same elements. */
static pli_value *transform(const decoder *d, pli_kv *kv, pli_value *x) {
    pli_value *positions = pli_kv_advance(kv, x, 2, NULL),
              *keys = pli_random_bits(d->keys, positions);
    pli_value *rates = pli_pow(pli_float(d->graph, 0.25), pli_arange(INT(0), INT(HEAD / 2)));
    for (int first = 0; first < VECTOR_HEAD; first += PER_LAYER) {
        pli_attention_options options = {.size = sizeof options,
                                         .dropout = d->dropout,
                                         .dropout_key = pli_random_bits(d->keys, INT(-1 - first))};
        pli_value *h = norm(x), *q = pli_rope(heads(d, h, first + Q), positions, rates),
                  *k = pli_rope(heads(d, h, first + K), positions, rates);
        h = pli_kv_attention(kv, names[first + K], q, k, heads(d, h, first + V), &options);
        x = pli_add(x, linear(d, pli_flatten(h, -2, -1), first + OUT));
        h = linear(d, pli_gelu(linear(d, norm(x), first + UP)), first + DOWN);
        x = pli_add(x, pli_dropout(h, d->dropout, pli_random_bits(keys, INT(first))));
    }
    return norm(x);
}

static pli_value *logits_of(const decoder *d, pli_value *h) {
    return pli_cast(linear(d, h, TOKEN_HEAD), PLI_F32);
}

static actions act(const decoder *d, pli_value *h, pli_value *tokens) {
    pli_value *all = pli_log_softmax(logits_of(d, h), -1);
    return (actions){pli_tanh(linear(d, h, VECTOR_HEAD)), tokens,
                     pli_squeeze(pli_gather_along(all, -1, pli_unsqueeze(tokens, -1)), -1), NULL};
}

/* Turns [steps,a,b,1,...] into [a,b,steps,...]. */
static pli_value *by_row(pli_variable *collected) {
    return pli_squeeze(pli_transpose(pli_read(collected), 0, 3), 0);
}

static actions roll_out(const decoder *d, pli_value *limit) {
    pli_kv *kv = pli_kv_new(d->graph, PLI_KV_CALL_SCOPED,
                            &(pli_kv_options){.size = sizeof(pli_kv_options), .capacity = limit});
    pli_value *zeros =
        pli_full(INT(0), PLI_I64, PLI_VALUES(pli_dim(d->query, 0), pli_dim(d->query, 1)));
    pli_variable *input = pli_variable_new(d->query), *lengths = pli_variable_new(zeros),
                 *stopped = pli_variable_new(pli_cast(zeros, PLI_BOOL));

    pli_value *step = pli_loop_begin(limit, stopped), *h = transform(d, kv, pli_read(input));
    pli_value *keys = pli_random_bits(pli_not(d->keys), step);
    actions now = act(d, h, pli_sample(logits_of(d, h), keys, NULL));
    pli_write(input, now.vectors);
    pli_write(stopped, pli_eq(pli_squeeze(now.tokens, 2), INT(STOP)));
    pli_write_rows(lengths, pli_add(step, INT(1)));
    pli_variable *vectors = pli_collect(now.vectors), *tokens = pli_collect(now.tokens),
                 *log_probs = pli_collect(now.log_probs);
    pli_loop_end(d->graph);

    return (actions){by_row(vectors), by_row(tokens), by_row(log_probs), pli_read(lengths)};
}

static pli_value *is_taken(const decoder *d, actions a) {
    return pli_lt(pli_arange(INT(0), pli_dim(a.tokens, 2)), pli_unsqueeze(a.lengths, 2));
}

/* Scores stored actions in one pass, with no loop and no cache. */
static actions score(const decoder *d, actions stored) {
    pli_value *inputs = pli_concat(2, PLI_VALUES(d->query, stored.vectors));
    inputs = pli_narrow(inputs, 2, INT(0), pli_dim(stored.tokens, 2));
    actions a =
        act(d, transform(d, pli_kv_new(d->graph, PLI_KV_UNCACHED, NULL), inputs), stored.tokens);
    pli_value *taken = is_taken(d, stored);
    return (actions){pli_where(pli_unsqueeze(taken, 3), a.vectors, INT(0)), stored.tokens,
                     pli_where(taken, a.log_probs, INT(0)), stored.lengths};
}

/* ---- The task: a query names a length and a level, and the row should keep to both ---- */

static float *draw_queries(int64_t tasks, int64_t tries) {
    static float queries[TASKS * TRIES][WIDTH];
    memset(queries, 0, sizeof queries);
    for (int64_t row = 0; row < tasks * tries; row++) {
        queries[row][0] = row % tries ? queries[row - 1][0] : (float)(drand48() - 0.5);
        queries[row][1 + row / tries % LONGEST] = 1;
    }
    return queries[0];
}

/* Lengths are trained by REINFORCE, with the mean reward of a task's tries as the baseline. Levels
 * are differentiable, so they are trained directly. */
static pli_value *loss_of(const decoder *d, pli_value *query, actions a, pli_value **rewards) {
    pli_value *wanted = pli_add(pli_argmax(pli_narrow(query, 2, INT(1), INT(LONGEST)), 2), INT(1));
    pli_value *levels = pli_squeeze(pli_narrow(a.vectors, 3, INT(0), INT(1)), 3);
    pli_value *off =
        pli_where(is_taken(d, a), pli_sub(levels, pli_narrow(query, 2, INT(0), INT(1))), INT(0));
    pli_value *error = pli_div(pli_sum(pli_mul(off, off), 2), a.lengths);
    *rewards = pli_neg(pli_add(pli_abs(pli_sub(a.lengths, wanted)), pli_stop_gradient(error)));
    pli_value *advantages = pli_sub(*rewards, pli_unsqueeze(pli_mean(*rewards, 1), 1));
    return pli_sum(pli_sub(error, pli_mul(advantages, pli_sum(a.log_probs, 2))), PLI_ALL_AXES);
}

static pli_value *policy_loss(pli_step *step, void *context) {
    (void)context;
    pli_value *query = pli_step_field(step, "queries", "f32[a,b,32]"), *rewards;
    pli_value *dropout = pli_float(pli_step_graph(step), 0.05);
    decoder model = decoder_new(query, pli_step_batch_key(step), dropout, PLI_F32), *d = &model;
    pli_value *loss = loss_of(d, query, roll_out(d, INT(LIMIT)), &rewards);
    pli_step_set_targets(step, pli_mul(pli_dim(query, 0), pli_dim(query, 1)));
    pli_step_statistic(step, "reward", pli_mean(rewards, PLI_ALL_AXES));
    return loss;
}

static void train(pli_train_state *state) {
    enum { REPORTED = 10 };
    pli_objective *objective = pli_objective_new(policy_loss, NULL);
    pli_step_cache *cache = pli_step_cache_new(NULL);
    expect(!pli_train_state_set(state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, 2e-3), "a rate");
    double rewards[UPDATES / REPORTED] = {0};
    for (int i = 0; i < UPDATES; i++) {
        pli_field field = {
            "queries",
            {draw_queries(TASKS, TRIES), PLI_F32, 3, (int64_t[]){TASKS, TRIES, WIDTH}, NULL}};
        pli_step_result result = {.size = sizeof result};
        expect(!pli_train_step(cache, state, objective,
                               &(pli_batch){sizeof(pli_batch), 1, .fields = &field}, &result) &&
                   result.outcome == PLI_STEP_APPLIED,
               "each step to be applied");
        rewards[i / REPORTED] += *(float *)result.statistics[0].tensor.data / REPORTED;
        if ((i + 1) % REPORTED == 0)
            printf("update %3d: mean reward %.2f\n", i + 1, rewards[i / REPORTED]);
    }
    expect(rewards[UPDATES / REPORTED - 1] > rewards[0] / 3, "the reward to rise");
    pli_step_cache_free(cache);
    pli_objective_free(objective);
}

/* ---- Checking the rollout ---- */

enum { VECTORS, CHOSEN, LOG_PROBS, LENGTHS, PARTS };
enum { QUERY, SEED, ARGUMENTS };

static decoder declare_decoder(pli_graph *g, double dropout, pli_dtype dtype, pli_value **query) {
    *query = pli_input(g, "query", "f32[a,b,32]");
    return decoder_new(*query, pli_input(g, "seed", "i64"), pli_float(g, dropout), dtype);
}

static void output_actions(pli_graph *g, actions a) {
    pli_output(g, "vectors", pli_cast(a.vectors, PLI_F32));
    pli_output(g, "tokens", a.tokens);
    pli_output(g, "log_probs", a.log_probs);
    pli_output(g, "lengths", a.lengths);
}

static pli_program *compile(pli_graph *g) {
    pli_program *program = pli_compile(g, NULL);
    expect(program, "the graph to compile");
    pli_graph_free(g);
    return program;
}

static pli_program *compile_decoder(pli_dtype dtype, bool scores) {
    pli_graph *g = pli_graph_new();
    pli_value *query;
    decoder d = declare_decoder(g, 0.1, dtype, &query);
    actions stored = {0};
    if (scores) {
        stored.vectors = pli_cast(pli_input(g, "vectors", "f32[a,b,n,32]"), dtype);
        stored.tokens = pli_input(g, "tokens", "i64[a,b,n]");
        pli_input(g, "log_probs", "f32[a,b,n]");
        stored.lengths = pli_input(g, "lengths", "i64[a,b]");
    }
    output_actions(g,
                   scores ? score(&d, stored) : roll_out(&d, pli_size(g, "limit", 0, INT32_MAX)));
    return compile(g);
}

/* Whether two sets of actions are exactly equal. Frees `others`. */
static bool agree(const pli_tensor *tensors, pli_tensor *others) {
    bool equal = true;
    for (int i = 0; i < PARTS; i++) {
        for (int64_t j = 0; j < pli_tensor_count(&others[i]); j++)
            equal &= others[i].dtype == PLI_F32
                         ? ((float *)tensors[i].data)[j] == ((float *)others[i].data)[j]
                         : ((int64_t *)tensors[i].data)[j] == ((int64_t *)others[i].data)[j];
        pli_tensor_free(&others[i]);
    }
    return equal;
}

static void check_rollouts(pli_runner *runner, pli_dtype dtype) {
    static const int64_t sizes[][3] = {{2, 3, 8}, {1, 1, 300}, {5, 2, 1},
                                       {0, 4, 3}, {3, 1, 0},   {7, 8, 33}};
    int64_t compiles = pli_compile_count(), seed = 1, limit = 0;
    pli_program *rollout = compile_decoder(dtype, false), *scorer = compile_decoder(dtype, true);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        pli_tensor query = {draw_queries(sizes[i][0], sizes[i][1]), PLI_F32, 3,
                            (int64_t[]){sizes[i][0], sizes[i][1], WIDTH}, NULL};
        pli_tensor inputs[] = {query, {.data = &seed, PLI_I64}, {.data = &limit, PLI_I64}};
        pli_tensor stored[ARGUMENTS + PARTS] = {query, inputs[SEED]}, *first = stored + ARGUMENTS,
                                      again[PARTS];
        limit = sizes[i][2];
        expect(!pli_run(runner, rollout, 3, inputs, PARTS, first), "a rollout");
        seed++;
        expect(!pli_run(runner, rollout, 3, inputs, PARTS, again), "a rollout");
        expect(agree(first, again) == !pli_tensor_count(first),
               "another seed to change the actions");
        seed--;
        expect(!pli_run(runner, rollout, 3, inputs, PARTS, again) && agree(first, again),
               "one seed to give one answer, whatever ran before");
        expect(!pli_run(runner, scorer, ARGUMENTS + PARTS, stored, PARTS, again) &&
                   agree(first, again),
               "one pass with no cache to give the same vectors and log-probabilities");
        for (int part = 0; part < PARTS; part++) pli_tensor_free(&first[part]);
    }
    expect(pli_compile_count() == compiles + 2, "one compile each for all sizes");
    printf("%s: one compile served every batch and limit, and rescoring agreed exactly\n",
           pli_dtype_name(dtype));
    pli_program_free(rollout);
    pli_program_free(scorer);
}

/* Saves the actions and gradients of one step with no dropout, then the query and the weights. */
static void save_step(pli_runner *runner, pli_store *store, const char *path) {
    enum { SOURCES = WEIGHTS + 1, RESULTS = PARTS + SOURCES };
    pli_graph *g = pli_graph_new();
    pli_value *sources[SOURCES], *gradients[SOURCES], *rewards;
    decoder d = declare_decoder(g, 0, PLI_F32, &sources[WEIGHTS]);
    memcpy(sources, d.masters, sizeof d.masters);
    actions a = roll_out(&d, pli_int(g, LIMIT));
    output_actions(g, a);
    pli_gradients(loss_of(&d, sources[WEIGHTS], a, &rewards), SOURCES, sources, gradients);
    const char *labels[RESULTS + SOURCES] = {"vectors", "tokens", "log_probs", "lengths"};
    char gradient_labels[SOURCES][32];
    for (int i = 0; i < SOURCES; i++) {
        labels[RESULTS + i] = i < WEIGHTS ? names[i] : "query";
        snprintf(gradient_labels[i], sizeof *gradient_labels, "%s.gradient", labels[RESULTS + i]);
        pli_output(g, labels[PARTS + i] = gradient_labels[i], gradients[i]);
    }
    pli_program *program = compile(g);
    pli_tensor inputs[] = {{draw_queries(TASKS, TRIES), PLI_F32, 3,
                            (int64_t[]){TASKS, TRIES, WIDTH}, NULL},
                           {.data = &(int64_t){1}, PLI_I64}},
               tensors[RESULTS + SOURCES];
    tensors[RESULTS + WEIGHTS] = inputs[QUERY];
    for (int i = 0; i < WEIGHTS; i++)
        expect(!pli_store_view(store, names[i], &tensors[RESULTS + i]), "a weight");
    expect(!pli_run(runner, program, ARGUMENTS, inputs, RESULTS, tensors) &&
               !pli_tensor_file_write(path, RESULTS + SOURCES, labels, tensors),
           "the step to be saved");
    for (int i = 0; i < RESULTS; i++) pli_tensor_free(&tensors[i]);
    pli_program_free(program);
}

int main(int argc, char **argv) {
    pli_train_state *state = pli_train_state_new(NULL);
    srand48(1);
    for (int i = 0; i < WEIGHTS; i++) {
        float values[MLP * WIDTH];
        for (int j = 0; j < MLP * WIDTH; j++)
            values[j] = (float)((2 * drand48() - 1) / sqrt(shape_of(i)[1]));
        expect(!pli_train_state_add(state, names[i],
                                    &(pli_tensor){values, PLI_F32, 2, shape_of(i), NULL}, NULL),
               "room for a weight");
    }
    pli_runner *runner = pli_runner_new(NULL);
    expect(!pli_runner_attach(runner, pli_train_state_store(state)), "a runner");
    if (argc > 1) {
        save_step(runner, pli_train_state_store(state), argv[1]);
    } else {
        check_rollouts(runner, PLI_F32);
        check_rollouts(runner, PLI_BF16);
        train(state);
    }
    pli_runner_free(runner);
    pli_train_state_free(state);
    return 0;
}
