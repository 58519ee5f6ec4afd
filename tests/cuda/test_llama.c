/* A tiny Llama decodes and trains on the CUDA device as on the CPU, each with one compile. */
#include "cuda/gpu.h"
#include "support/tiny_model.h"

#include <math.h>

enum { CPU, GPU, STEPS = 20 };

static const char *folder;

static pli_model *model_on(int side) {
    if (!folder)
        folder = tiny_model_write((tiny_model){.config = "{\"max_position_embeddings\": 256}"});
    pli_model *model = side == GPU ? pli_model_load(folder, NULL) : tiny_model_open(folder);
    assert_non_null(model);
    return model;
}

TEST(scores_are_those_of_the_cpu) {
    tiny_scores scores[2];
    for (int side = CPU; side <= GPU; side++) {
        pli_model *model = model_on(side);
        int64_t compiles = pli_compile_count();
        scores[side] = tiny_score(model, tiny_records(TINY_LENGTHS(35, 2, 7)), 2, 16);
        assert_int_equal(pli_compile_count(), compiles + 1);
        pli_model_free(model);
    }
    assert_true(tiny_difference(&scores[GPU], &scores[CPU]) < 2e-5);
}

/* ---- Decoding ---- */

static void submit(pli_generator *const both[2], size_t count) {
    int32_t ids[128];
    for (size_t i = 0; i < count; i++) ids[i] = (int32_t)(3 + i % 7);
    pli_request_options options = {.size = sizeof options, .ignore_eos = true};
    for (int side = CPU; side <= GPU; side++)
        assert_ok(pli_generator_submit(both[side], ids, count, &options, NULL));
}

static void take_steps(pli_generator *const both[2], int count) {
    for (int step = 0; step < count; step++) {
        const pli_request_update *updates[2];
        for (int side = CPU; side <= GPU; side++) {
            assert_ok(pli_generator_step(both[side]));
            updates[side] = pli_generator_next_update(both[side]);
            assert_true(updates[side] && updates[side]->count == 1);
        }
        assert_int_equal(updates[GPU]->ids[0], updates[CPU]->ids[0]);
    }
}

TEST(a_decode_step_is_one_graph_at_every_length) {
    pli_model *models[] = {model_on(CPU), model_on(GPU)};
    pli_generator *both[] = {pli_generator_new(models[CPU], NULL),
                             pli_generator_new(models[GPU], NULL)};
    submit(both, 58);
    take_steps(both, 3);
    int64_t compiles = pli_compile_count();
    stand_in_controls before = stand_in() ? *stand_in() : (stand_in_controls){0};
    take_steps(both, 8);
    for (int side = CPU; side <= GPU; side++) assert_ok(pli_generator_cancel(both[side], 0));
    submit(both, 126);
    take_steps(both, 1);
    stand_in_controls between = stand_in() ? *stand_in() : before;
    take_steps(both, 4);
    if (stand_in()) { /* The cache has gained pages and moved, and its table has grown. */
        assert_int_equal(stand_in()->kernel_launches, between.kernel_launches);
        assert_int_equal(stand_in()->graphs, between.graphs);
        assert_int_equal(stand_in()->graph_launches, between.graph_launches + 4);
        assert_in_range(between.graph_launches - before.graph_launches, 8, 9);
        assert_true(stand_in()->copied_bytes - between.copied_bytes < 4 * (32 << 10));
    }
    assert_int_equal(pli_compile_count(), compiles);
    for (int side = CPU; side <= GPU; side++) {
        pli_generator_free(both[side]);
        pli_model_free(models[side]);
    }
}

/* ---- Training ---- */

static tiny_run train(int side, int stop_after, const char *out, bool resume) {
    pli_model *model = model_on(side);
    tiny_run run =
        tiny_train(model, tiny_records(TINY_LENGTHS(5, 33, 2, 12)),
                   TINY_OPTIONS(.steps = PLI_SET(STEPS), .batch_size = 2,
                                .learning_rate = PLI_SET(1e-2), .folder = out, .resume = resume),
                   stop_after);
    assert_ok(run.status);
    assert_int_equal(run.compiles, 1);
    pli_model_free(model);
    return run;
}

TEST(twenty_training_steps_with_a_checkpoint_follow_the_cpu) {
    const char *out = testing_folder();
    tiny_run wanted = train(CPU, 0, NULL, false), first = train(GPU, STEPS / 2, out, false),
             second = train(GPU, 0, out, true);
    assert_int_equal(first.count + second.count, STEPS);
    for (int i = 0; i < STEPS; i++) {
        double loss = (i < first.count ? first.steps[i] : second.steps[i - first.count]).loss;
        assert_true(fabs(loss / wanted.steps[i].loss - 1) < 1e-4);
    }
    assert_true(wanted.steps[STEPS - 1].loss < 0.8 * wanted.steps[0].loss);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scores_are_those_of_the_cpu),
        cmocka_unit_test(a_decode_step_is_one_graph_at_every_length),
        cmocka_unit_test(twenty_training_steps_with_a_checkpoint_follow_the_cpu)};
    return RUN_ON_GPU(tests, argc, argv);
}
