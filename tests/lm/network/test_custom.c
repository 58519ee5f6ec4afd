/* A user's own decoder: equal to the same built-in one, and refused where it is ill-formed. */
#include "pliant_lm.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { WIDTH = 12, HEAD = 6, MLP = 20 };

static const char *name_in(int layer, const char *module) {
    static char name[64];
    snprintf(name, sizeof name, "model.layers.%d.%s", layer, module);
    return name;
}

static pli_value *norm(const pli_model_step *step, const char *name, pli_value *x) {
    pli_value *gain = pli_model_parameter(step, name, 1, &(int64_t){WIDTH}, PLI_START_ONES);
    return pli_rms_norm(x, gain, 1e-6);
}

static pli_value *heads(const pli_model_step *step, const char *module, pli_value *x, int count) {
    pli_value *flat = pli_model_linear(step, module, x, (int64_t)count * HEAD, false);
    return pli_unflatten(flat, 1,
                         PLI_VALUES(pli_int(step->graph, count), pli_int(step->graph, HEAD)));
}

static pli_value *attention(const pli_model_step *step, int i, pli_value *x) {
    pli_graph *g = step->graph;
    pli_value *indices = pli_cast(pli_arange(pli_int(g, 0), pli_int(g, HEAD / 2)), PLI_F32);
    pli_value *rates = pli_exp(pli_mul(indices, pli_float(g, -2 * log(10000) / HEAD)));
    pli_value *q = heads(step, name_in(i, "self_attn.q_proj"), x, 2);
    pli_value *k = heads(step, name_in(i, "self_attn.k_proj"), x, 1);
    pli_value *v = heads(step, name_in(i, "self_attn.v_proj"), x, 1);
    pli_value *mixed =
        pli_kv_attention(step->kv, name_in(i, "cache"), pli_rope(q, step->positions, rates),
                         pli_rope(k, step->positions, rates), v, NULL);
    return pli_model_linear(step, name_in(i, "self_attn.o_proj"), pli_flatten(mixed, 1, 2), WIDTH,
                            false);
}

/* The tiny Llama. With a context it applies the head itself. */
static pli_value *llama(const pli_model_step *step, pli_value *x, void *own_head) {
    for (int i = 0; i < 2; i++) {
        x = pli_add(x, attention(step, i, norm(step, name_in(i, "input_layernorm.weight"), x)));
        pli_value *normed = norm(step, name_in(i, "post_attention_layernorm.weight"), x);
        pli_value *gate = pli_model_linear(step, name_in(i, "mlp.gate_proj"), normed, MLP, false);
        pli_value *up = pli_model_linear(step, name_in(i, "mlp.up_proj"), normed, MLP, false);
        pli_value *inner = pli_model_dropout(step, pli_mul(pli_silu(gate), up));
        x = pli_add(x, pli_model_linear(step, name_in(i, "mlp.down_proj"), inner, WIDTH, false));
    }
    x = norm(step, "model.norm.weight", x);
    return own_head ? pli_model_linear(step, own_head, x, TINY_VOCABULARY, false) : x;
}

static const pli_model_definition usual = {.size = sizeof usual,
                                           .vocabulary = TINY_VOCABULARY,
                                           .width = WIDTH,
                                           .context = 128,
                                           .forward = llama,
                                           .embedding = "model.embed_tokens",
                                           .head = "lm_head",
                                           .tied = true};

static pli_model *define(pli_model_definition definition, const char *folder) {
    pli_compile_options compile = {.size = sizeof compile, .backend = PLI_BACKEND_INTERPRETER};
    pli_model_options options = {
        .size = sizeof options, .compile = &compile, .from_scratch = folder == NULL};
    return pli_model_define(&definition, folder, &options);
}

static void assert_alike(pli_model *a, pli_model *b, double tolerance) {
    tiny_scores first = tiny_probe(a), second = tiny_probe(b);
    assert_true(first.count > 0 && tiny_difference(&first, &second) <= tolerance);
}

static tiny_run train(pli_model *model, pli_train_options options) {
    options.learning_rate = (pli_optional_real)PLI_SET(1e-2);
    options.batch_size = 2;
    tiny_run run = tiny_train(model, tiny_records(TINY_LENGTHS(9, 2, 14, 5, 30, 7)), options, 0);
    assert_ok(run.status);
    return run;
}

static void assert_trains_alike(pli_model *own, pli_model *built_in) {
    assert_non_null(own);
    assert_alike(own, built_in, 1e-5);
    tiny_run first = train(own, TINY_OPTIONS(0)), second = train(built_in, TINY_OPTIONS(0));
    assert_int_equal(first.count, 3);
    for (int i = 0; i < first.count; i++)
        assert_float_equal(first.steps[i].loss, second.steps[i].loss, 1e-4);
    assert_alike(own, built_in, 1e-3);
    pli_model_free(own);
    pli_model_free(built_in);
}

TEST(it_scores_and_trains_as_the_built_in_model_does) {
    const char *folder = tiny_model_write((tiny_model){.config = "{\"model_type\": \"other\"}"});
    assert_trains_alike(define(usual, folder), tiny_model_open(tiny_model_write((tiny_model){0})));
}

TEST(it_may_give_the_logits_itself) {
    const char *folder = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    pli_model_definition headless = usual;
    headless.head = NULL, headless.tied = false, headless.forward_context = "lm_head";
    assert_trains_alike(define(headless, folder), tiny_model_open(folder));
}

static pli_value *scaled_head(const pli_model_step *step, pli_value *hidden, void *context) {
    (void)context;
    pli_value *scaled = pli_mul(hidden, pli_state(step->graph, "scale", "f32"));
    return pli_model_linear(step, "lm_head", scaled, usual.vocabulary, false);
}

TEST(its_head_may_be_a_function_that_reads_a_store_of_its_own) {
    const char *folder = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    float scale = 1;
    pli_model_definition own = usual;
    own.tied = false, own.logits = scaled_head, own.store = pli_store_new();
    assert_ok(pli_store_borrow(own.store, "scale", &(pli_tensor){&scale, PLI_F32, 0, NULL, NULL}));
    assert_null(define(own, folder));
    assert_error_has("head or logits");
    own.head = NULL;
    pli_model *model = define(own, folder), *built_in = tiny_model_open(folder);
    assert_alike(model, built_in, 1e-5);
    scale = 0;
    assert_float_equal(tiny_probe(model).logprobs[0], -log(usual.vocabulary), 1e-5);
    pli_model_free(model);
    pli_model_free(built_in);
    pli_store_free(own.store);
}

TEST(it_takes_an_adapter) {
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model *own = define(usual, folder), *built_in = tiny_model_open(folder);
    assert_ok(pli_model_add_adapter(own, NULL));
    assert_ok(pli_model_add_adapter(built_in, NULL));
    assert_trains_alike(own, built_in);
}

TEST(its_bits_do_not_depend_on_the_batch) {
    pli_model *model = define(usual, tiny_model_write((tiny_model){0}));
    tiny_scores together = tiny_score(model, tiny_records(TINY_LENGTHS(40, 1, 9, 33)), 4, 64);
    tiny_scores alone = tiny_score(model, tiny_records(TINY_LENGTHS(40, 1, 9, 33)), 1, 3);
    assert_int_equal(together.count, 79);
    assert_memory_equal(together.logprobs, alone.logprobs, together.count * sizeof(float));
    pli_model_free(model);
}

static pli_status keep_result(void *kept, const pli_generation *result) {
    return pli_tokens_append(kept, result->ids, result->count);
}

TEST(a_beam_search_stops_at_its_own_end_token) {
    pli_model_definition ending = usual;
    ending.head = "lm_head", ending.tied = false, ending.eos = (pli_optional_int)PLI_SET(5);
    tiny_model counting = {.counting = true, .head = TINY_HEAD_OWN, .generation_config = "{}"};
    pli_model *model = define(ending, tiny_model_write(counting));
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_text(data, "abc", 3));
    pli_tokens found = {0};
    pli_generate_options options = {
        .size = sizeof options, .beams = 2, .on_result = keep_result, .callback_context = &found};
    assert_ok(pli_generate(model, data, &options, NULL));
    assert_int_equal(found.count, 3);
    assert_memory_equal(found.ids, ((int32_t[]){3, 4, 5}), 3 * sizeof(int32_t));
    pli_tokens_free(&found);
    pli_data_free(data);
    pli_model_free(model);
}

TEST(one_made_from_scratch_is_saved_and_read_again) {
    pli_model_definition dropping = usual;
    dropping.dropout = 0.5;
    pli_model *plain = define(usual, NULL), *model = define(dropping, NULL);
    assert_alike(plain, model, 0);
    const char *folder = testing_folder();
    tiny_run run = train(model, TINY_OPTIONS(.folder = folder));
    assert_true(run.steps[0].loss != train(plain, TINY_OPTIONS(0)).steps[0].loss);
    pli_model *again = define(usual, folder);
    assert_non_null(again);
    assert_alike(model, again, 0);
    pli_model_free(plain);
    pli_model_free(model);
    pli_model_free(again);
}

static pli_value *misbehave(const pli_model_step *step, pli_value *x, void *fault) {
    switch (*(const char *)fault) {
    case 'w': return pli_model_linear(step, "narrow", x, 5, false);
    case 'n': return pli_model_linear(step, "a b", x, WIDTH, false);
    case 't': return pli_model_linear(step, "a", pli_model_linear(step, "a", x, 5, true), 5, true);
    case 'm': return pli_model_linear(step, "missing", x, WIDTH, false);
    default: return NULL;
    }
}

TEST(faults_are_named) {
    static const char *const cases[][2] = {{"width", "must give [tokens, 12]"},
                                           {"0", "must give [tokens, 12]"},
                                           {"name", "\"a b\""},
                                           {"twice", "a.weight is read with two shapes"},
                                           {"missing", "lack the tensor missing.weight"}};
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model_definition faulty = usual;
    faulty.forward = misbehave;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        faulty.forward_context = (void *)cases[i][0];
        assert_null(define(faulty, folder));
        assert_error_has(cases[i][1]);
    }
    faulty = usual, faulty.head = NULL;
    assert_null(define(faulty, folder));
    assert_error_has("tied needs a head");
    assert_null(pli_model_define(&usual, NULL, NULL));
    assert_error_has("from_scratch");
    assert_null(pli_model_define(NULL, folder, NULL));
    assert_error_has("pli_model_definition");

    pli_model *model = define(usual, folder);
    tiny_run run =
        tiny_train(model, tiny_records(TINY_LENGTHS(4)), TINY_OPTIONS(.recompute = true), 0);
    assert_int_not_equal(run.status, PLI_OK);
    assert_error_has("recompute is not implemented");
    assert_int_not_equal(pli_model_export(model, tiny_path(testing_folder(), "x.so"), NULL),
                         PLI_OK);
    assert_error_has("one defined model from another");
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_scores_and_trains_as_the_built_in_model_does),
        cmocka_unit_test(it_may_give_the_logits_itself),
        cmocka_unit_test(its_head_may_be_a_function_that_reads_a_store_of_its_own),
        cmocka_unit_test(it_takes_an_adapter),
        cmocka_unit_test(its_bits_do_not_depend_on_the_batch),
        cmocka_unit_test(a_beam_search_stops_at_its_own_end_token),
        cmocka_unit_test(one_made_from_scratch_is_saved_and_read_again),
        cmocka_unit_test(faults_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
