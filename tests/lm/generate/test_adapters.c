/* Several adapters on one model, chosen by request. */
#include "lm/generate/adapters.h"
#include "lm/generate/serving.h"

#define SCORED(...) REQUEST(.max_tokens = PLI_SET(6), .logprobs = true, __VA_ARGS__)

static int64_t weight_bytes(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    return info.weight_bytes;
}

static void write_text(const char *folder, const char *name, const char *text) {
    testing_write(folder, name, text, strlen(text));
}

/* The first two have tensors of the same names, and the third has whole copies. */
TEST(each_request_gets_its_own_adapter_and_prefixes) {
    enum { ADAPTERS = 3 };
    const char *base = tiny_model_write((tiny_model){0});
    const char *folders[ADAPTERS] = {
        write_adapter(base, (pli_adapter_options){.rank = 2, .targets = "v_proj"}),
        write_adapter(base, (pli_adapter_options){.rank = 2, .targets = "v_proj", .seed = 1}),
        write_adapter(base, (pli_adapter_options){.targets = "embed_tokens,k_proj",
                                                  .modules_to_save = "norm"})};
    pli_model *model = pli_model_load(base, NULL);
    int64_t bytes = weight_bytes(model);
    token_row row = prompt(0, 0, 0, 40);
    server s = serve(model, 0, 0);
    submit(&s, row, SCORED(.ignore_eos = true));
    step(&s);
    const pli_adapter *adapters[ADAPTERS];
    for (int i = 0; i < ADAPTERS; i++)
        assert_made(adapters[i] = pli_generator_load_adapter(s.generator, folders[i]));
    assert_int_equal(weight_bytes(model), bytes);
    int64_t compiles = pli_compile_count();
    for (int i = 0; i < 2 * ADAPTERS; i++)
        submit(&s, row, SCORED(.ignore_eos = true, .adapter = adapters[i % ADAPTERS]));
    assert_int_equal(finish(&s).shared_tokens, ADAPTERS * 39);
    assert_as_alone(model, row, SCORED(.ignore_eos = true), &s.outputs[0]);
    assert_int_equal(pli_compile_count(), compiles);
    for (int i = 0; i < ADAPTERS; i++) {
        pli_model *adapted = pli_model_load(base, NULL);
        assert_ok(pli_model_load_adapter(adapted, folders[i]));
        for (int copy = 0; copy < 2; copy++)
            assert_as_alone(adapted, row, SCORED(.ignore_eos = true),
                            &s.outputs[1 + i + copy * ADAPTERS]);
        assert_true(s.outputs[1 + i].logprobs[0] != s.outputs[i].logprobs[0]);
        pli_model_free(adapted);
    }
    pli_model_free(model);
}

TEST(an_adapter_brings_its_own_settings_and_tokenizer) {
    const char *base = tiny_model_write((tiny_model){0});
    const char *folder = write_adapter(base, (pli_adapter_options){.rank = 1});
    write_text(folder, "generation_config.json", "{\"max_new_tokens\": 2}");
    write_text(folder, "chat_template.jinja", "abc");
    pli_model *model = tiny_model_open(base);
    server s = serve(model, 0, 0);
    const pli_adapter *adapter = pli_generator_load_adapter(s.generator, folder);
    const char *chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}";
    char *text = pli_tokenizer_render_chat(pli_adapter_tokenizer(adapter), chat, true, NULL);
    assert_string_equal(text, "abc");
    pli_text_free(text);
    assert_null(pli_tokenizer_render_chat(pli_model_tokenizer(model), chat, true, NULL));
    submit(&s, prompt(0, 0, 0, 120), REQUEST(.ignore_eos = true, .adapter = adapter));
    submit(&s, prompt(0, 0, 0, 120), REQUEST(.ignore_eos = true));
    finish(&s);
    assert_true(s.outputs[0].count == 2 && s.outputs[1].count == 8);
    pli_model_free(model);
}

TEST(a_refused_adapter_changes_nothing) {
    const char *base = tiny_model_write((tiny_model){0}), *classifier = testing_folder();
    const char *good = write_adapter(base, (pli_adapter_options){.rank = 1});
    const char *foreign =
        write_adapter(tiny_model_write((tiny_model){.family = "gpt2"}), (pli_adapter_options){0});
    write_text(classifier, "adapter_config.json", "{\"task_type\": \"SEQ_CLS\"}");
    pli_model *model = tiny_model_open(base), *other = open_adapted(base, good);
    server s = serve(model, 0, 0), other_server = serve(other, 0, 0);
    assert_null(pli_generator_load_adapter(other_server.generator, good));
    assert_error_has("an adapter of its own");
    assert_null(pli_generator_load_adapter(s.generator, classifier));
    assert_error_has("SEQ_CLS");
    assert_null(pli_generator_load_adapter(s.generator, foreign));
    assert_null(pli_generator_load_adapter(s.generator, base));
    assert_error_has("adapter_config.json");
    assert_null(pli_generator_load_adapter(s.generator, NULL));

    const pli_adapter *adapter = NULL;
    for (int64_t allocations = 0; !adapter; allocations += 1 + allocations / 8) {
        mem_fail_after(allocations);
        adapter = pli_generator_load_adapter(s.generator, good);
        mem_fail_after(-1);
    }
    token_row row = prompt(0, 0, 0, 5);
    assert_true(pli_generator_submit(other_server.generator, row.ids, 5,
                                     REQUEST(.adapter = adapter), NULL));
    assert_error_has("not one of this generator's");
    submit(&s, row, SCORED(.adapter = adapter));
    submit(&s, row, SCORED(.adapter = NULL));
    finish(&s);
    finish(&other_server);
    assert_as_alone(other, row, SCORED(.adapter = NULL), &s.outputs[0]);
    pli_model_free(other);
    other = tiny_model_open(base);
    assert_as_alone(other, row, SCORED(.adapter = NULL), &s.outputs[1]);
    pli_model_free(other);
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_request_gets_its_own_adapter_and_prefixes),
        cmocka_unit_test(an_adapter_brings_its_own_settings_and_tokenizer),
        cmocka_unit_test(a_refused_adapter_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
