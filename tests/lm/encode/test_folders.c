/* The folders of sentence-transformers: reading, refusing and saving them. */
#include "base/memory.h"
#include "lm/common/settings.h"
#include "lm/encode/encoding.h"

#include <sys/stat.h>
#include <unistd.h>

#define POOLING "1_Pooling/config.json"
#define DENSE "2_Dense/config.json"
#define MODEL "config_sentence_transformers.json"
#define TRUNK "sentence_bert_config.json"

static encodings embed_in(const char *folder, pli_data *data, pli_encode_options options) {
    pli_model *model = tiny_model_open(folder);
    encodings got = embed(model, data, options);
    pli_model_free(model);
    return got;
}

static const char *with_pooling(const char *settings) {
    return tiny_encoder_write(ENCODER(.modules = "Pooling", .files = {{POOLING, settings}}));
}

/* A row of two tokens has them as its first and its last, from which each other mode follows. */
TEST(each_pooling_mode_has_its_formula) {
    enum { W = TINY_ENCODER_WIDTH };
    encodings got = embed_in(with_pooling("{'pooling_mode': ['lasttoken', 'cls', 'max', 'mean', "
                                          "'mean_sqrt_len_tokens', 'weightedmean']}"),
                             RECORDS("a b c", "{'ids': [4, 9]}", "d"), OPTIONS(0));
    assert_int_equal(got.count, 6 * W);
    for (const float *x = got.values[1]; x < got.values[1] + W; x++) {
        float last = x[0], first = x[W];
        assert_true(first != last && x[2 * W] == fmaxf(first, last));
        assert_float_equal(x[3 * W], (first + last) / 2, 1e-6);
        assert_float_equal(x[4 * W], (first + last) / sqrtf(2), 1e-6);
        assert_float_equal(x[5 * W], (first + 2 * last) / 3, 1e-6);
    }
    encodings last = embed_in(with_pooling("{'pooling_mode_lasttoken': true}"),
                              RECORDS("a b c", "{'ids': [4, 9]}"), OPTIONS(0));
    assert_memory_equal(last.values[1], got.values[1], W * sizeof(float));
}

TEST(a_plain_folder_pools_by_the_mean) {
    assert_same_bits(
        embed_in(tiny_encoder_write(ENCODER(0)), RECORDS("a b c"), OPTIONS(0)),
        embed_in(with_pooling("{'pooling_mode_cls_token': false}"), RECORDS("a b c"), OPTIONS(0)));
}

TEST(prompts_go_before_the_text) {
    const char *folder = tiny_encoder_write(
        ENCODER(.modules = "Pooling",
                .files = {{MODEL,
                           "{'prompts': {'query': 'q ', 'title': 't u '}, 'default_prompt_name': "
                           "'query', 'truncate_dim': 5}"},
                          {TRUNK, "{'max_seq_length': 6, 'do_lower_case': true}"}}));
    pli_model *model = tiny_model_open(folder);
    encodings usual = embed(model, RECORDS("A [SEP]"), OPTIONS(0));
    assert_int_equal(usual.count, 5);
    assert_same_bits(usual, embed(model, RECORDS("{'ids': [2, 20, 4, 3, 3]}"), OPTIONS(0)));
    assert_same_bits(
        embed(model, RECORDS("a b c"), OPTIONS(.prompt_name = "title", .truncate = true)),
        embed(model, RECORDS("t u a b"), OPTIONS(.prompt = "")));
    assert_same_bits(embed(model, RECORDS("b"), OPTIONS(.prompt = "a ")),
                     embed(model, RECORDS("a b"), OPTIONS(.prompt_name = "document")));
    pli_model_free(model);
}

/* With no text, all that is left after the prompt is [SEP]. */
TEST(pooling_may_leave_the_prompt_out) {
    encodings got = embed_in(with_pooling("{'pooling_mode': ['mean', 'cls', 'max', 'lasttoken'], "
                                          "'include_prompt': false}"),
                             RECORDS("c", ""), OPTIONS(.prompt = "a b "));
    for (int mode = 0; mode < 3; mode++)
        assert_memory_equal(&got.values[1][mode * TINY_ENCODER_WIDTH],
                            &got.values[1][3 * TINY_ENCODER_WIDTH],
                            TINY_ENCODER_WIDTH * sizeof(float));
    assert_true(got.values[0][0] != got.values[0][3 * TINY_ENCODER_WIDTH]);
}

static const tiny_encoder with_weights = {
    .modules = "Pooling Dense LayerNorm Dropout Normalize",
    .files = {{DENSE, "{'in_features': 32, 'out_features': 7, 'use_residual': true}"},
              {"3_LayerNorm/config.json", "{'dimension': 7}"},
              {TRUNK, "{'max_seq_length': 4}"}}};

TEST(a_saved_or_converted_model_keeps_its_modules) {
    const char *source = tiny_encoder_write(with_weights), *saved = testing_folder();
    pli_model *model = tiny_model_open(source);
    encodings wanted = embed(model, RECORDS("a b c"), OPTIONS(.truncate = true));
    assert_true(wanted.count == 7 && wanted.truncated == 1);
    assert_ok(pli_model_save(model, saved));
    assert_ok(pli_model_save(model, saved));
    pli_model_free(model);
    assert_true(folder_holds(saved, "2_Dense/model.safetensors"));
    assert_same_bits(embed_in(saved, RECORDS("a b c"), OPTIONS(.truncate = true)), wanted);
    assert_true(pli_model_has_file(saved, tiny_path(saved, POOLING), false));

    const char *packed = testing_folder();
    pli_compile_options compile = {sizeof compile, .backend = PLI_BACKEND_INTERPRETER};
    pli_model_options options = {sizeof options, .quantization = PLI_QUANTIZATION_INT8,
                                 .compile = &compile};
    assert_ok(pli_convert(source, packed, &options));
    model = pli_model_load(source, &options);
    assert_same_bits(embed_in(packed, RECORDS("a b"), OPTIONS(0)),
                     embed(model, RECORDS("a b"), OPTIONS(0)));
    pli_model_free(model);

    /* A plain model that replaces it must not inherit the modules. */
    model = tiny_model_open(tiny_encoder_write(ENCODER(0)));
    assert_ok(pli_model_save_over(model, saved));
    assert_same_bits(embed_in(saved, RECORDS("a"), OPTIONS(0)),
                     embed(model, RECORDS("a"), OPTIONS(0)));
    pli_model_free(model);
}

TEST(the_model_may_be_in_a_folder_of_its_own) {
    const char *source = testing_folder(), *saved = testing_folder();
    const char *inner = tiny_encoder_write(ENCODER(0));
    tiny_encoder_put(inner, TRUNK, "{'max_seq_length': 4}");
    assert_int_equal(symlink(inner, tiny_path(source, "0_Transformer")), 0);
    tiny_encoder_put(source, "config.json", "{'__version__': '1.0'}");
    tiny_encoder_put(source, POOLING, "{'pooling_mode_cls_token': true}");
    tiny_encoder_put(
        source, "modules.json",
        "[{'path': '0_Transformer', 'type': 'sentence_transformers.models.Transformer'},"
        " {'path': '1_Pooling', 'type': 'sentence_transformers.models.Pooling'}]");
    encodings wanted =
        embed_in(with_pooling("{'pooling_mode': 'cls'}"), RECORDS("a b"), OPTIONS(0));
    assert_same_bits(embed_in(source, RECORDS("a b c"), OPTIONS(.truncate = true)), wanted);
    assert_ok(pli_convert(source, saved, NULL));
    assert_same_bits(embed_in(saved, RECORDS("a b c"), OPTIONS(.truncate = true)), wanted);
}

static pli_value *give_logits(const pli_model_step *step, pli_value *x, void *context) {
    (void)context;
    return pli_model_linear(step, "out", x, 3, false);
}

TEST(a_custom_model_that_gives_logits_has_nothing_to_pool) {
    pli_model_definition definition = {sizeof definition,    .vocabulary = 3,
                                       .width = 8,           .context = 4,
                                       .embedding = "embed", .forward = give_logits};
    pli_model_options options = {sizeof options, .from_scratch = true};
    pli_model *model = pli_model_define(&definition, NULL, &options);
    assert_made(model);
    assert_int_equal(embed(model, RECORDS("{'ids': [1]}"), OPTIONS(0)).status,
                     PLI_ERROR_UNSUPPORTED);
    assert_error_has("no hidden states to pool");
    pli_model_free(model);
}

TEST(a_reranker_has_the_activation_that_its_files_name) {
    tiny_encoder spec = {.classifier = true,
                         .config = "'num_labels': 1, 'sbert_ce_default_activation_function': "
                                   "'torch.nn.modules.linear.Identity'"};
    pli_model *old = tiny_model_open(tiny_encoder_write(spec));
    encodings logit = run_task(old, PLI_TASK_CLASSIFY, NULL,
                               RECORDS("{'text': 'a', 'text_pair': 'b'}"), OPTIONS(0));
    assert_same_bits(run_task(old, PLI_TASK_RERANK, "a", RECORDS("b"), OPTIONS(0)), logit);
    pli_model_free(old);

    pli_model *new = tiny_model_open(tiny_encoder_write(
        ENCODER(.classifier = true, .config = spec.config, .modules = "",
                .files = {
                    {MODEL, "{'model_type': 'CrossEncoder', 'activation_fn': 'torch.nn.Tanh'}"},
                    {TRUNK, "{'transformer_task': 'sequence-classification'}"}})));
    assert_float_equal(run_task(new, PLI_TASK_RERANK, "a", RECORDS("b"), OPTIONS(0)).values[0][0],
                       tanhf(logit.values[0][0]), 1e-6);
    embed(new, RECORDS("a"), OPTIONS(0));
    assert_error_has("is a CrossEncoder");
    pli_model_free(new);
}

TEST(what_is_not_implemented_is_refused_by_name) {
    static const struct {
        const char *modules, *file, *contents, *message;
    } cases[] = {
        {"Pooling Router", NULL, NULL, "module 2 is Router, which is not implemented (see"},
        {"Dense", NULL, NULL, "module 1 is Dense, which is not implemented in that place"},
        {"", NULL, NULL, "the modules give no embedding"},
        {"Pooling Dense", NULL, NULL, "2_Dense/config.json is missing"},
        {"Pooling Dense", DENSE, "{'in_features': 32, 'out_features': 2}",
         "To convert .bin weights"},
        {"Pooling Dense", DENSE, "{'in_features': 31, 'out_features': 2}",
         "in_features is 31, but"},
        {"Pooling Dense", DENSE,
         "{'in_features': 32, 'out_features': 2, 'activation_function': 'my.Tanh'}",
         "activation_function is \"my.Tanh\""},
        {"Pooling Dense", DENSE, "{'module_input_name': 'token_embeddings'}",
         "module_input_name is"},
        {"Pooling", POOLING, "{'pooling_mode': 'median'}", "pooling_mode has \"median\""},
        {"Pooling", POOLING, "{'pooling_mode_median_tokens': true}",
         "pooling_mode_median_tokens is true"},
        {"Pooling", POOLING, "{'include_prompt': 'no'}", "include_prompt must be true or false"},
        {"Pooling", POOLING, "{'pooling_mode': ", POOLING},
        {"Pooling", TRUNK, "{'model_args': {'dtype': 'float16'}}", "model_args is"},
        {"Pooling", TRUNK, "{'transformer_task': 'fill-mask'}",
         "transformer_task is \"fill-mask\""},
        {"Pooling", TRUNK, "{'modality_config': {'text': {'method_output_name': 'pooler_output'}}}",
         "method_output_name is \"pooler_output\""},
        {"Pooling", TRUNK, "{'max_seq_length': 0}", "max_seq_length must be a whole number from 1"},
        {"Pooling", MODEL, "{'model_type': 'SparseEncoder'}", "model_type is \"SparseEncoder\""},
        {"Pooling", MODEL, "{'default_prompt_name': 'title'}", "not among the prompts"},
        {"Pooling", MODEL, "{'prompts': ['a']}", "prompts must be an object"},
        {"Pooling", "modules.json", "{}", "a list of 1 to 64 modules"},
        {"Pooling", "modules.json", "[{'path': '../other', 'type': 'Transformer'}]",
         "must be one folder"},
        {"Pooling", "modules.json", "[{'path': '', 'type': 'custom.Transformer'}]",
         "custom.Transformer"},
    };
    const char *trunk = tiny_encoder_write(ENCODER(0));
    char weights[4096];
    snprintf(weights, sizeof weights, "%s/model.safetensors", trunk);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *folder = tiny_encoder_settings(
            ENCODER(.modules = cases[i].modules, .files = {{cases[i].file, cases[i].contents}}));
        assert_int_equal(symlink(weights, tiny_path(folder, "model.safetensors")), 0);
        assert_int_not_equal(embed_in(folder, RECORDS("a"), OPTIONS(0)).status, PLI_OK);
        assert_error_has(cases[i].message);
    }
}

TEST(a_decoder_scores_whatever_its_modules_are) {
    const char *folder = tiny_model_write((tiny_model){0});
    tiny_encoder_put(folder, "modules.json", "[{'path': '', 'type': 'Other'}]");
    pli_model *model = tiny_model_open(folder);
    assert_true(tiny_probe(model).count > 0);
    assert_int_equal(embed(model, RECORDS("a"), OPTIONS(0)).status, PLI_ERROR_UNSUPPORTED);
    pli_model_free(model);
}

TEST(settings_of_the_families_are_refused_by_name) {
    static const char *const cases[][3] = {
        {"bert", "'is_decoder': true", "is_decoder is true"},
        {"bert", "'is_causal': true", "is_causal is true"},
        {"bert", "'position_embedding_type': 'relative_key'", "position_embedding_type is"},
        {"roberta", "'pad_token_id': null", "positions begin after pad_token_id"},
        {"xlm-roberta", "'max_position_embeddings': 2", "positions begin after pad_token_id"},
        {"mpnet", "'relative_attention_num_buckets': 16", "relative_attention_num_buckets must be"},
        {"modernbert", "'classifier_pooling': 'max'", "classifier_pooling must be cls or mean"},
        {"modernbert", "'global_attn_every_n_layers': 0", "global_attn_every_n_layers must be"},
        {"distilbert", "'pruned_heads': {'0': [1]}", "pruned_heads is"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(tiny_model_interpret(
            tiny_encoder_settings(ENCODER(.family = cases[i][0], .config = cases[i][1]))));
        assert_error_has(cases[i][2]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_pooling_mode_has_its_formula),
        cmocka_unit_test(a_plain_folder_pools_by_the_mean),
        cmocka_unit_test(prompts_go_before_the_text),
        cmocka_unit_test(pooling_may_leave_the_prompt_out),
        cmocka_unit_test(a_saved_or_converted_model_keeps_its_modules),
        cmocka_unit_test(the_model_may_be_in_a_folder_of_its_own),
        cmocka_unit_test(a_custom_model_that_gives_logits_has_nothing_to_pool),
        cmocka_unit_test(a_reranker_has_the_activation_that_its_files_name),
        cmocka_unit_test(what_is_not_implemented_is_refused_by_name),
        cmocka_unit_test(a_decoder_scores_whatever_its_modules_are),
        cmocka_unit_test(settings_of_the_families_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
