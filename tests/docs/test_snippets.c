/* The C in the README and the docs, as it stands there. Each test gives a block what it takes for
 * granted, includes it, and checks what it did. snippets.cmake makes the files. */
#include "pliant_constants.h"
#include "support/running.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

TEST(the_readme) {
#include "README/your-own-programs.inc"
    assert_made(append);
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(append, &info));
    assert_int_equal(info.state_copies, 0);
    pli_program_free(append);
    pli_graph_free(g);
}

TEST(graphs) {
#include "write-a-graph/keep-state-between-calls.inc"
    assert_int_equal(length, 3);
    pli_runner_free(runner);
    pli_store_free(store);
    pli_program_free(append);
}

RIG_TEST(quantised_weights) {
    pli_store *store = r->store;
    pli_tensor weight = rig_noise(r, 1, PLI_F32, SHAPE(256, 64));
#include "graphs/weights.inc"
    rig_compile(r, g);
    assert_ok(RUN(r, rig_noise(r, 2, PLI_F32, SHAPE(3, 64))));
    assert_in_range(pli_store_bytes(store), 256 * 64 / 2, 256 * 64 * 3 / 4);
}

RIG_TEST(constant_inputs) {
    pli_store *store = r->store;
    pli_tensor weight = rig_noise(r, 1, PLI_BF16, SHAPE(64, 256));
#include "graphs/constant-inputs.inc"
    r->program = program;
    assert_ok(RUN(r, rig_noise(r, 2, PLI_BF16, SHAPE(3, 64))));
    assert_in_range(pli_store_bytes(store), 256 * 64, 256 * 64 * 5 / 4);
    pli_program_free(program);
}

/* Entry i of x is i, and the router is zeros, so a token averages experts 0 and 1. */
RIG_TEST(experts_of_a_mixture) {
#include "graphs/experts.inc"
    rig_compile(r, g);
    assert_ok(pli_store_zeros(r->store, "router", PLI_F32, SHAPE(64, 8)));
    rig_set(r, "experts", rig_counting(r, PLI_F32, SHAPE(8 * 96, 64)));
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(1, 64))));
    double expected = 0;
    for (int i = 0; i < 64; i++) expected += i * (i + 96 * 32);
    assert_true(number_at(r->outputs[0], 0) == expected);
}

RIG_TEST(a_scan) {
#include "loops/a-scan.inc"
    rig_compile(r, g);
    assert_ok(pli_store_zeros(r->store, "w", PLI_F32, SHAPE(64, 64)));
    assert_ok(RUN(r, rig_counting(r, PLI_F32, SHAPE(2, 64)), rig_counting(r, PLI_F32, SHAPE(64))));
    assert_true(fabs(number_at(r->outputs[0], 1) - tanh(1)) < 1e-6);
    assert_true(number_at(r->outputs[0], 64) == 1);
}

RIG_TEST(stopping_early) {
    pli_value *logits = pli_input(g, "logits", "f32[2,2]"), *zero = pli_int(g, 0);
    pli_value *limit = pli_int(g, 3), *key = zero, *eos = pli_int(g, 1), *rows = pli_int(g, 2);
    pli_variable *stopped = pli_variable_new(pli_full(zero, PLI_BOOL, 1, &rows));
    pli_variable *lengths = pli_variable_new(pli_full(zero, PLI_I64, 1, &rows));
#include "loops/stopping-early.inc"
    pli_output(g, "lengths", pli_read(lengths));
    pli_output(g, "tokens", pli_read(tokens));
    pli_output(g, "steps", steps_taken);
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(0, 99, 99, 0), SHAPE(2, 2), NULL)));
    assert_output(r, 0, "i64[2] 1 3");
    assert_output(r, 1, "i64[3,2] 1 0 0 0 0 0");
}

RIG_TEST(conditions) {
    pli_value *table = pli_input(g, "table", "f32[n]"), *index = pli_input(g, "index", "i64");
    pli_value *condition = pli_lt(index, pli_dim(table, 0));
    pli_variable *y = pli_variable_new(pli_float(g, 0)), *misses = pli_variable_new(pli_int(g, 0));
#include "loops/conditions.inc"
    pli_output(g, "y", pli_read(y));
    pli_output(g, "misses", pli_read(misses));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(5, 6), I64(1)));
    assert_output(r, 0, "f32 6");
    assert_ok(RUN(r, F32S(5, 6), I64(2)));
    assert_output(r, 1, "i64 1");
}

/* x [batch, tokens, 1] becomes one more than the mean of the tokens so far. */
static pli_value *decoder(pli_kv *kv, pli_value *x) {
    pli_kv_advance(kv, x, -2, NULL);
    pli_value *v = pli_unsqueeze(x, -1), *zeros = pli_sub(v, v);
    pli_value *mean = pli_squeeze(pli_kv_attention(kv, "layer0", zeros, zeros, v, NULL), -1);
    return pli_add(mean, pli_int(pli_graph_of(x), 1));
}

static pli_value *should_stop(pli_value *x) {
    return pli_gt(pli_sum(pli_sum(x, -1), -1), pli_int(pli_graph_of(x), 1));
}

RIG_TEST(a_cache_in_a_loop) {
    pli_value *query = pli_input(g, "query", "f32[1,1,1]"), *most_steps = pli_int(g, 8);
    pli_variable *finished = pli_variable_new(should_stop(query));
#include "caches/in-a-loop.inc"
    pli_output(g, "last", pli_read(input));
    rig_compile(r, g);
    assert_ok(RUN(r, viewed(F32S(0), SHAPE(1, 1, 1), NULL)));
    assert_output(r, 0, "f32[1,1,1] 1.5");
}

#include "caches/recurrent-layers-top.inc"

/* Leaves the rig with the block's program, and gives a cache of one row for it. */
static pli_kv_cache *averaged(rig *r, pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[rows, n, 1]"), *rate = pli_float(g, 0.5);
    pli_kv_lifetime lifetime = PLI_KV_CALLER_OWNED;
#include "caches/recurrent-layers.inc"
    rig_compile(r, g);
    return pli_kv_cache_new(&(pli_kv_cache_options){sizeof(pli_kv_cache_options), .rows = 1});
}

static void average(rig *r, pli_kv_cache *cache, pli_tensor values) {
    pli_kv_call call = {sizeof call, .tokens = values.shape[0]};
    pli_tensor x = viewed(values, SHAPE(1, call.tokens, 1), NULL);
    pli_tensor_free(r->outputs);
    assert_ok(pli_kv_cache_run(cache, &call, r->runner, r->program, 1, &x, 1, r->outputs));
}

RIG_TEST(a_recurrent_layer_and_its_snapshot) {
    pli_kv_cache *cache = averaged(r, g);
    average(r, cache, F32S(4, 6));
    assert_output(r, 0, "f32[1,2,1] 2 4");
    int64_t common = 3;
#define ask_a_question(cache) average(r, cache, F32S(100, 200))
#include "caches/snapshots.inc"
    assert_int_equal(kept, 2);
    average(r, cache, F32S(8));
    assert_output(r, 0, "f32[1,1,1] 6");
    pli_kv_cache_free(cache);
}

/* With `ragged` it takes two rows and their offsets; without, the first token of x. */
static pli_program *cached_program(rig *r, bool ragged) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[n,1,1]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance_options rows = {.size = sizeof rows};
    rows.offsets =
        ragged ? pli_input(g, "offsets", "i64[3]") : pli_arange(pli_int(g, 0), pli_int(g, 2));
    if (!ragged) x = pli_narrow(x, 0, pli_int(g, 0), pli_int(g, 1));
    pli_kv_advance(kv, x, 0, &rows);
    pli_output(g, "y", pli_kv_attention(kv, "layer0", x, x, x, NULL));
    return rig_compile(r, g);
}

/* The block lets each result overwrite the last. */
static pli_tensor *results_to_free;
#define pli_kv_cache_run(...) (pli_tensor_free(results_to_free), pli_kv_cache_run(__VA_ARGS__))

RIG_TEST(a_cache_between_calls) {
    pli_program *prefill = cached_program(r, true), *decode = cached_program(r, false);
    pli_runner *runner = r->runner;
    pli_tensor inputs[] = {rig_counting(r, PLI_F32, SHAPE(7, 1, 1)), I64S(0, 2, 7)};
    pli_tensor *outputs = results_to_free = r->outputs;
#include "caches/between-calls.inc"
    assert_int_equal(pli_kv_cache_length(cache, 0), 2);
    assert_int_equal(pli_kv_cache_length(cache, 1), 6);
    pli_kv_cache_free(cache);
}

#include "training/training-top.inc"

RIG_TEST(training) {
    pli_tensor initial_weight = rig_noise(r, 1, PLI_F32, SHAPE(4, 16));
    pli_tensor x = rig_noise(r, 2, PLI_F32, SHAPE(3, 16)),
               y = rig_noise(r, 3, PLI_F32, SHAPE(3, 4));
#include "training/training.inc"
    assert_int_equal(result.outcome, PLI_STEP_APPLIED);
    assert_true(result.targets == 3);
    pli_step_cache_free(cache);
    pli_objective_free(objective);
    pli_train_state_free(state);
}

TEST(ranks) {
#include "clusters/from-c.inc"
    assert_made(state);
    assert_int_equal(pli_communicator_ranks(world), 1);
    pli_train_state_free(state);
    pli_communicator_free(world);
}

static char replied[8];

static void reply(int64_t request, const char *text, size_t length) {
    snprintf(replied, sizeof replied, "%d:%.*s", (int)request, (int)length, text);
}

static void hang_up(int64_t request) { fail_msg("request %d ended", (int)request); }

TEST(serving) {
    pli_model *model = tiny_model_open(
        tiny_model_write((tiny_model){.counting = true, .generation_config = "{\"top_k\": 1}"}));
    pli_tokens prompt = {(int32_t[]){0, 1}, 2, 2};
#include "generating/serving.inc"
    assert_string_equal(replied, "0:c");
    pli_generator_free(generator);
    pli_model_free(model);
}

TEST(fine_tuning) {
    static const char record[] = "{\"ids\": [1, 2, 3]}\n";
    const char *folder = tiny_model_write((tiny_model){0}), *here = testing_folder();
    testing_write(here, "train.jsonl", record, strlen(record));
    assert_int_equal(chdir(here), 0);
#include "fine-tuning/from-c.inc"
    assert_int_equal(access("adapter/adapter_model.safetensors", F_OK), 0);
    pli_data_free(data);
    pli_model_free(model);
}

#include "trainer/from-c-top.inc"

TEST(a_loss_in_c) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    pli_data *data = tiny_records(TINY_LENGTHS(9, 4)), *again = tiny_records(TINY_LENGTHS(9, 4));
#include "trainer/from-c.inc"
    double before = result->progress->loss;
    assert_ok(pli_trainer_step(trainer, again, &options, &result));
    assert_true(0 < result->progress->loss && result->progress->loss < before);
    pli_data_free(again);
    pli_data_free(data);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_readme),
        cmocka_unit_test(graphs),
        ON(INTERPRETER, quantised_weights),
        ON(INTERPRETER, constant_inputs),
        ON(INTERPRETER, experts_of_a_mixture),
        ON(INTERPRETER, a_scan),
        ON(INTERPRETER, stopping_early),
        ON(INTERPRETER, conditions),
        ON(INTERPRETER, a_cache_in_a_loop),
        ON(INTERPRETER, a_recurrent_layer_and_its_snapshot),
        ON(INTERPRETER, a_cache_between_calls),
        ON(INTERPRETER, training),
        cmocka_unit_test(ranks),
        cmocka_unit_test(serving),
        cmocka_unit_test(fine_tuning),
        cmocka_unit_test(a_loss_in_c),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
