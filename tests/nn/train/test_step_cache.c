/* What a step cache keys on, what it evicts, and what it reports. */
#include "nn/fixtures.h"

#include "base/file.h"

#include <dirent.h>
#include <malloc.h>

enum { LONGEST = 40 };

static pli_status train_on_length(trainer *t, int64_t length, const char *key) {
    static const float zeros[LONGEST];
    pli_batch batch = {sizeof batch, PLI_FIELDS({"x", VECTOR(PLI_F32, zeros, length)}), key, length,
                       length / 2};
    return pli_train_step(t->cache, t->state, t->objective, &batch, NULL);
}

TEST(one_program_serves_all_lengths_by_default) {
    trainer t = new_trainer(PLI_ADAMW, 0.1, product_loss);
    int64_t compiles = pli_compile_count();
    for (int64_t length = 0; length <= 4; length++) assert_ok(train_on_length(&t, length, NULL));
    pli_step_cache_info info = cache_info(t.cache);
    assert_int_equal(pli_compile_count() - compiles, 1);
    assert_true(info.programs == 1 && info.misses == 1 && info.hits == 4);
    assert_near(info.padding_share, 4 / 10.0, 0);
    assert_true(info.compile_seconds > 0);
    trainer_free(&t);
}

static pli_value *scaled_loss(pli_step *step, void *factor) {
    pli_value *loss =
        pli_mul(product_loss(step, NULL), pli_float(pli_step_graph(step), *(double *)factor));
    return pli_step_has_field(step, "extra")
               ? pli_add(loss, pli_step_size_field(step, "extra", 0, 100))
               : loss;
}

TEST(objectives_never_share_a_program) {
    trainer t = new_trainer(PLI_SGD, 0, product_loss);
    pli_batch *batch = BATCH({"x", FLOATS(1)});
    batch->key = "same";
    for (int i = 1; i <= 3; i++) {
        double factor = i;
        pli_objective_free(t.objective); /* the next may well have the same address */
        t.objective = pli_objective_new(scaled_loss, &factor);
        assert_near(train(&t, batch).loss, factor, 0);
    }
    assert_int_equal(cache_info(t.cache).misses_objective, 2);
    trainer_free(&t);
}

TEST(the_fields_of_a_batch_are_part_of_the_key_but_not_their_order) {
    double factor = 1;
    trainer t = new_trainer(PLI_SGD, 0, product_loss);
    use_cache(&t, PLI_BACKEND_INTERPRETER, PLI_CACHE_PER_SHAPE, 0);
    pli_objective_free(t.objective);
    t.objective = pli_objective_new(scaled_loss, &factor);
    int64_t amount = 5;
    pli_field x = {"x", FLOATS(1)}, extra = {"extra", {.data = &amount, .dtype = PLI_I64}};
    assert_near(train(&t, BATCH(x)).loss, 1, 0);
    assert_near(train(&t, BATCH(x, extra)).loss, 6, 0);
    amount = 7;
    assert_near(train(&t, BATCH(extra, x)).loss, 8, 0);
    pli_step_cache_info info = cache_info(t.cache);
    assert_true(info.misses == 2 && info.misses_fields == 1);
    assert_string_equal(info.last_miss,
                        "training on extra: i64, x: f32[1]: new fields, dtypes or ranks");
    trainer_free(&t);
}

TEST(states_share_a_program_only_if_their_structure_is_the_same) {
    const struct {
        pli_tensor v;
        const char *name;
        pli_optimizer optimizer;
        pli_parameter_role role;
        int group, misses;
    } cases[] = {
        {FLOATS(1), "v", PLI_SGD, PLI_TRAINED, 0, 1},
        {FLOATS(2), "v", PLI_SGD, PLI_TRAINED, 0, 1},
        {FLOATS(1), "u", PLI_SGD, PLI_TRAINED, 0, 2},
        {FLOATS(1, 2), "v", PLI_SGD, PLI_TRAINED, 0, 3},
        {FLOATS(1), "v", PLI_ADAMW, PLI_TRAINED, 0, 4},
        {FLOATS(1), "v", PLI_SGD, PLI_FROZEN, 0, 5},
        {FLOATS(1), "v", PLI_SGD, PLI_TRAINED, 1, 6},
    };
    trainer t = new_trainer(PLI_SGD, 0, product_loss);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pli_train_state_free(t.state);
        t.state = new_state(cases[i].optimizer, 0.5);
        assert_ok(add_as(t.state, "w", FLOATS((float)i), PLI_TRAINED, 0));
        assert_ok(add_as(t.state, cases[i].name, cases[i].v, cases[i].role, cases[i].group));
        assert_near(train(&t, BATCH({"x", FLOATS(1)})).loss, i, 0);
        assert_near(weight(t.state, "w", 0), i - 0.5, 1e-6);
        assert_int_equal(cache_info(t.cache).misses_state, cases[i].misses);
    }
    trainer_free(&t);
}

TEST(a_batch_that_does_not_fit_its_key_is_refused) {
    trainer t = new_trainer(PLI_SGD, 0.1, product_loss);
    assert_ok(train_on_length(&t, 4, "short"));
    assert_ok(train_on_length(&t, 8, "long"));
    assert_ok(train_on_length(&t, 4, "short"));
    uint64_t before = fingerprint(t.state);
    assert_refused(train_on_length(&t, 8, "short"), "the key \"short\"",
                   "expected f32[4], got f32[8]");
    pli_batch *wider = BATCH({"x", FLOATS(1, 2, 3, 4)}, {"y", FLOATS(1)});
    wider->key = "short";
    assert_refused(pli_train_step(t.cache, t.state, t.objective, wider, NULL), "\"short\"",
                   "y: f32[_]");
    pli_batch *hollow = BATCH({"x", VECTOR(PLI_F32, NULL, 3)});
    hollow->key = "new";
    assert_refused(pli_train_step(t.cache, t.state, t.objective, hollow, NULL), "the data is NULL");
    assert_int_equal(fingerprint(t.state), before);
    assert_int_equal(cache_info(t.cache).programs, 2);
    assert_ok(train_on_length(&t, 5, "new"));
    trainer_free(&t);
}

TEST(warming_up_compiles_and_runs_nothing) {
    trainer t = new_trainer(PLI_SGD, 0.1, product_loss);
    use_cache(&t, PLI_BACKEND_INTERPRETER, PLI_CACHE_PER_SHAPE, 0);
    uint64_t before = fingerprint(t.state);
    for (pli_step_program kind = PLI_PROGRAM_TRAIN; kind <= PLI_PROGRAM_EVALUATE; kind++)
        assert_ok(pli_step_cache_warm_up(t.cache, t.state, t.objective,
                                         BATCH({"x", VECTOR(PLI_F32, NULL, 2)}), kind));
    assert_refused(pli_step_cache_warm_up(t.cache, t.state, t.objective, NULL, 3), "3 is not");
    assert_int_equal(fingerprint(t.state), before);
    int64_t compiles = pli_compile_count();
    const pli_batch *batch = BATCH({"x", FLOATS(1, 2)});
    evaluate(&t, batch);
    compute(&t, batch);
    apply(&t);
    train(&t, batch);
    assert_int_equal(pli_compile_count(), compiles);
    trainer_free(&t);
}

TEST(the_least_recently_used_program_is_evicted) {
    trainer t = new_trainer(PLI_SGD, 0.1, product_loss);
    use_cache(&t, PLI_BACKEND_INTERPRETER, PLI_CACHE_PER_SHAPE, 2);
    const int64_t lengths[] = {1, 2, 1, 3, 1, 2}, misses[] = {1, 2, 2, 3, 3, 4};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        assert_ok(train_on_length(&t, lengths[i], NULL));
        assert_int_equal(cache_info(t.cache).misses, misses[i]);
    }
    pli_step_cache_info info = cache_info(t.cache);
    assert_true(info.evictions == 2 && info.misses_shape == 2 && info.misses_evicted == 1);
    assert_text_has(info.last_miss, "x: f32[2]", "evicted");
    trainer_free(&t);
}

typedef struct {
    int64_t heap_bytes, code_mappings, open_files;
} resources;

static resources resources_in_use(void) {
    resources used = {.heap_bytes = (int64_t)mallinfo2().uordblks};
    text_buffer maps = {0};
    assert_ok(file_read("/proc/self/maps", &maps));
    for (const char *at = text_string(&maps); (at = strstr(at, " r-xp ")); at++)
        used.code_mappings++;
    text_free(&maps);
    DIR *files = opendir("/proc/self/fd");
    assert_non_null(files);
    while (files && readdir(files)) used.open_files++;
    if (files) closedir(files);
    return used;
}

static void cycle_through_shapes(pli_backend backend, int64_t longest) {
    trainer t = new_trainer(PLI_SGD, 0.1, product_loss);
    use_cache(&t, backend, PLI_CACHE_PER_SHAPE, 4);
    resources after[2];
    for (int round = 0; round < 2; round++) {
        for (int64_t length = 1; length <= longest; length++) {
            assert_ok(train_on_length(&t, length, NULL));
            assert_in_range(cache_info(t.cache).programs, 1, 4);
        }
        after[round] = resources_in_use();
    }
    assert_int_equal(cache_info(t.cache).misses_evicted, longest);
    assert_int_equal(after[1].code_mappings, after[0].code_mappings);
    assert_int_equal(after[1].open_files, after[0].open_files);
    assert_true(after[1].heap_bytes - after[0].heap_bytes < 32 << 10); /* less than one program */
    trainer_free(&t);
}

TEST(resources_level_off_when_shapes_exceed_the_capacity) {
    cycle_through_shapes(PLI_BACKEND_INTERPRETER, LONGEST);
    cycle_through_shapes(PLI_BACKEND_NATIVE, 6); /* only it loads code, and it compiles slowly */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_program_serves_all_lengths_by_default),
        cmocka_unit_test(objectives_never_share_a_program),
        cmocka_unit_test(the_fields_of_a_batch_are_part_of_the_key_but_not_their_order),
        cmocka_unit_test(states_share_a_program_only_if_their_structure_is_the_same),
        cmocka_unit_test(a_batch_that_does_not_fit_its_key_is_refused),
        cmocka_unit_test(warming_up_compiles_and_runs_nothing),
        cmocka_unit_test(the_least_recently_used_program_is_evicted),
        cmocka_unit_test(resources_level_off_when_shapes_exceed_the_capacity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
