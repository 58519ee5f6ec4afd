/* An adapter's folder: the files that it brings, and the model that it goes on. */
#include "base/file.h"
#include "base/memory.h"
#include "lm/common/paths.h"
#include "support/mock_hub.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TOOL_TEMPLATE "additional_chat_templates/tool_use.jinja"
#define COMMIT "1111111111111111111111111111111111111111"

static void put(const char *folder, const char *name, const char *text) {
    assert_ok(path_make_parents(tiny_path(folder, name)));
    testing_write(folder, name, text, strlen(text));
}

/* Valid until the next call. */
static const char *text_of(const char *folder, const char *name) {
    static text_buffer text;
    text_truncate(&text, 0);
    assert_ok(file_read(tiny_path(folder, name), &text));
    return text_string(&text);
}

static bool holds(const char *folder, const char *name) {
    return access(tiny_path(folder, name), F_OK) == 0;
}

static void edit_json(const char *folder, const char *name, const char *changes) {
    json_t *file = json_load_file(tiny_path(folder, name), 0, NULL);
    json_t *update = json_loads(changes, 0, NULL);
    assert_int_equal(json_object_update_recursive(file, update), 0);
    assert_int_equal(json_dump_file(file, tiny_path(folder, name), 0), 0);
    json_decref(update);
    json_decref(file);
}

static const char *write_base(void) {
    const char *folder = tiny_model_write((tiny_model){.generation_config = "{\"max_length\": 9}"});
    put(folder, "tokenizer_config.json",
        "{\"eos_token\": \"<eos>\", \"model_max_length\": 1000000000000000019884624838656}");
    put(folder, "chat_template.jinja", "base{{ eos_token }}");
    put(folder, TOOL_TEMPLATE, "tools");
    return folder;
}

/* Saves an adapter that changes the model, and gives the scores with it. */
static tiny_scores write_adapter(const char *base, const char *folder) {
    pli_model *model = tiny_model_open(base);
    assert_ok(pli_model_add_adapter(model, NULL));
    tiny_scores before = tiny_probe(model);
    pli_train_options options = {.learning_rate = PLI_SET(0.1)};
    assert_ok(tiny_train(model, tiny_records(TINY_LENGTHS(6)), options, 0).status);
    assert_ok(pli_model_save(model, folder));
    tiny_scores after = tiny_probe(model);
    assert_true(tiny_difference(&before, &after) > 0.01);
    pli_model_free(model);
    return after;
}

static const char *write_bare_adapter(const char *base) {
    static const char *const copies[] = {"tokenizer.json", "tokenizer_config.json", TOOL_TEMPLATE,
                                         "chat_template.jinja", "generation_config.json"};
    const char *folder = testing_folder();
    write_adapter(base, folder);
    for (int i = 0; i < COUNT_OF(copies); i++)
        assert_int_equal(unlink(tiny_path(folder, copies[i])), 0);
    return folder;
}

static void assert_text(const pli_tokenizer *tokenizer, int32_t id_of_a, const char *chat) {
    assert_made(tokenizer);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, "a", 1, false, &tokens));
    assert_true(tokens.count == 1 && tokens.ids[0] == id_of_a);
    pli_tokens_free(&tokens);
    char *text = pli_tokenizer_render_chat(
        tokenizer, "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}", true, NULL);
    assert_made(text);
    assert_string_equal(text, chat);
    pli_text_free(text);
}

/* By every way in, and in what each way of saving writes. Gives the folder of the merged model. */
static const char *assert_adapted_text(const char *base, const char *adapter, int32_t id_of_a,
                                       const char *chat) {
    const char *again = testing_folder(), *merged = testing_folder();
    pli_model *model = tiny_model_open(base);
    const pli_tokenizer *earlier = pli_model_tokenizer(model);
    assert_ok(pli_model_load_adapter(model, adapter));
    assert_text(pli_model_tokenizer(model), id_of_a, chat);
    assert_text(earlier, 0, "base<eos>");
    assert_ok(pli_model_save(model, again));
    assert_ok(pli_model_save(model, adapter));
    assert_ok(pli_model_merge_adapter(model));
    assert_ok(pli_model_save(model, merged));
    pli_model_free(model);
    const char *folders[] = {adapter, again, merged};
    for (int i = 0; i < COUNT_OF(folders); i++) {
        model = tiny_model_open(folders[i]);
        assert_text(pli_model_tokenizer(model), id_of_a, chat);
        pli_model_free(model);
    }
    return merged;
}

static void assert_tokenizers(const char *base, const char *adapter, int32_t id_of_a,
                              const char *chat) {
    pli_tokenizer *both[] = {pli_tokenizer_load(adapter),
                             pli_tokenizer_load_adapted(base, adapter)};
    for (int i = 0; i < COUNT_OF(both); i++) {
        assert_text(both[i], id_of_a, chat);
        pli_tokenizer_free(both[i]);
    }
}

TEST(an_adapters_tokenizer_and_template_win) {
    const char *base = write_base(), *adapter = testing_folder();
    write_adapter(base, adapter);
    edit_json(adapter, "tokenizer.json", "{\"model\": {\"vocab\": {\"a\": 1, \"b\": 0}}}");
    put(adapter, "chat_template.jinja", "own");
    assert_tokenizers(base, adapter, 1, "own");
    assert_adapted_text(base, adapter, 1, "own");
    assert_string_equal(text_of(base, "chat_template.jinja"), "base{{ eos_token }}");
}

TEST(what_an_adapter_lacks_is_its_models) {
    const char *base = write_base(), *adapter = write_bare_adapter(base);
    assert_tokenizers(base, adapter, 0, "base<eos>");
    assert_true(holds(assert_adapted_text(base, adapter, 0, "base<eos>"), TOOL_TEMPLATE));

    adapter = write_bare_adapter(base);
    put(adapter, "tokenizer_config.json", "{\"chat_template\": \"key{{ eos_token }}\"}");
    assert_tokenizers(base, adapter, 0, "key<eos>");
    assert_false(holds(assert_adapted_text(base, adapter, 0, "key<eos>"), TOOL_TEMPLATE));

    adapter = write_bare_adapter(base);
    put(adapter, "vocab.json", "{\"a\": 5}");
    assert_null(pli_tokenizer_load(adapter));
    assert_error_has(adapter, "has no tokenizer.json");
}

static pli_status count_tokens(void *count, const pli_generation *result) {
    *(size_t *)count = result->count;
    return PLI_OK;
}

static size_t tokens_generated_by(pli_model *model) {
    size_t count = 0;
    pli_generate_options options = {.size = sizeof options,
                                    .ignore_eos = true,
                                    .on_result = count_tokens,
                                    .callback_context = &count};
    pli_data *data = tiny_records(TINY_LENGTHS(2));
    assert_ok(pli_generate(model, data, &options, NULL));
    pli_data_free(data);
    return count;
}

TEST(generation_settings_come_with_the_adapter_or_not_at_all) {
    const char *base = write_base(), *adapter = write_bare_adapter(base);
    put(adapter, "generation_config.json", "{\"max_new_tokens\": 3}");
    put(adapter, "chat_template.jinja", "own");
    edit_json(adapter, "adapter_config.json", "{\"r\": 1}");
    pli_model *model = tiny_model_open(base);
    assert_int_not_equal(pli_model_load_adapter(model, adapter), PLI_OK);
    assert_int_equal(tokens_generated_by(model), 7);
    assert_text(pli_model_tokenizer(model), 0, "base<eos>");
    edit_json(adapter, "adapter_config.json", "{\"r\": 8}");
    assert_ok(pli_model_load_adapter(model, adapter));
    assert_int_equal(tokens_generated_by(model), 3);
    pli_model_free(model);
}

TEST(running_out_of_memory_leaves_the_model_its_own_text) {
    const char *base = write_base(), *adapter = write_bare_adapter(base);
    put(adapter, "tokenizer_config.json", "{\"chat_template\": \"key{{ eos_token }}\"}");
    pli_model *model = tiny_model_open(base);
    for (int64_t allowed = 0;; allowed++) {
        mem_fail_after(allowed);
        pli_status status = pli_model_load_adapter(model, adapter);
        mem_fail_after(-1);
        assert_text(pli_model_tokenizer(model), 0, status == PLI_OK ? "key<eos>" : "base<eos>");
        if (status == PLI_OK) break;
        assert_error_has("memory");
    }
    pli_model_free(model);
}

static void assert_scores(const char *name, const tiny_scores *wanted) {
    char *folder = pli_hub_resolve(name, NULL);
    assert_made(folder);
    pli_model *model = tiny_model_open(folder);
    tiny_scores found = tiny_probe(model);
    assert_true(tiny_difference(&found, wanted) == 0);
    pli_model_free(model);
    pli_text_free(folder);
}

static void copy(const char *from, const char *to, const char *name) {
    text_buffer file = {0};
    assert_ok(file_read(tiny_path(from, name), &file));
    testing_write(to, name, file.bytes, file.length);
    text_free(&file);
}

TEST(an_adapter_beside_a_model_applies_to_it_once) {
    const char *base = write_base(), *adapter = testing_folder(), *again = testing_folder();
    tiny_scores adapted = write_adapter(base, adapter);
    copy(base, adapter, "config.json"); /* which makes no model without weights */
    assert_scores(adapter, &adapted);
    copy(adapter, base, "adapter_config.json");
    copy(adapter, base, "adapter_model.safetensors");
    edit_json(base, "adapter_config.json", "{\"base_model_name_or_path\": \"./nowhere\"}");
    assert_scores(base, &adapted);
    pli_model *model = tiny_model_open(base);
    assert_ok(pli_model_save(model, again));
    pli_model_free(model);
    assert_scores(again, &adapted);

    pli_file held = {"adapter_config.json", "{}", 2};
    pli_model_options options = {.size = sizeof options, .files = &held, .file_count = 1};
    assert_null(pli_model_load("memory", &options));
    assert_error_has("adapter_config.json", "from memory");
}

TEST(the_model_is_named_as_given_and_found_from_anywhere) {
    const char *project = testing_folder(), *elsewhere = testing_folder();
    assert_int_equal(chdir(project), 0);
    assert_int_equal(rename(write_base(), "base"), 0);
    tiny_scores adapted = write_adapter("base", "runs/first");
    assert_text_has(text_of("runs/first", "adapter_config.json"), "_or_path\": \"base\"");
    assert_text_has(text_of("runs/first", "pliant_base.json"), "\"../../base\"");
    write_adapter("base", elsewhere);
    assert_false(holds(elsewhere, "pliant_base.json")); /* which would give the path away */
    assert_scores(elsewhere, &adapted);

    assert_int_equal(chdir(elsewhere), 0);
    assert_int_equal(rename(tiny_model_write((tiny_model){.dtype = PLI_BF16}), "base"), 0);
    assert_int_equal(rename(project, "moved"), 0);
    assert_scores("moved/runs/first", &adapted);
    edit_json("moved/runs/first", "adapter_config.json",
              "{\"base_model_name_or_path\": \"./other\"}");
    assert_null(pli_model_load("moved/runs/first", NULL));
    assert_error_has("base_model_name_or_path", "./other");
    edit_json("moved/runs/first", "pliant_base.json", "{\"version\": 2}");
    assert_null(pli_model_load("moved/runs/first", NULL));
    assert_error_has("pliant_base.json", "version 2");
    assert_int_equal(chdir("/"), 0);
}

static void publish(mock_hub *hub, text_buffer *bytes, const char *folder, const char *name) {
    assert_ok(file_read(tiny_path(folder, name), bytes));
    mock_hub_put(hub, name, bytes->bytes, bytes->length);
}

TEST(adapters_and_their_models_may_be_on_the_hub) {
    const char *base = write_base(), *adapter = testing_folder(), *local = testing_folder();
    tiny_scores adapted = write_adapter(base, adapter);
    mock_hub hub = {.commit = COMMIT};
    text_buffer files[4] = {0};
    const char *other = tiny_model_write((tiny_model){.dtype = PLI_BF16});
    publish(&hub, &files[0], adapter, "adapter_config.json");
    publish(&hub, &files[1], adapter, "adapter_model.safetensors");
    publish(&hub, &files[2], other, "config.json");
    publish(&hub, &files[3], other, "model.safetensors");
    mock_hub_start(&hub);
    setenv("HF_ENDPOINT", hub.endpoint, 1);
    setenv("HF_HOME", testing_folder(), 1);
    assert_scores(MOCK_REPO, &adapted);

    edit_json(adapter, "adapter_config.json",
              "{\"base_model_name_or_path\": \"" MOCK_REPO "\", \"revision\": \"v9\"}");
    assert_null(pli_model_load(adapter, NULL));
    assert_error_has("no revision v9");
    edit_json(adapter, "adapter_config.json", "{\"revision\": null}");
    pli_model *model = tiny_model_open(adapter);
    tiny_scores on_other = tiny_probe(model);
    assert_true(tiny_difference(&on_other, &adapted) > 0);
    assert_ok(pli_model_save(model, local));
    assert_text_has(text_of(local, "adapter_config.json"), "\"" MOCK_REPO "\"", COMMIT);
    pli_model_free(model);

    char *snapshot = pli_hub_resolve(MOCK_REPO, NULL);
    model = tiny_model_open(snapshot);
    assert_int_equal(pli_model_save(model, snapshot), PLI_ERROR_ARGUMENT);
    assert_error_has("the hub's copy of " MOCK_REPO);
    pli_model_free(model);
    pli_text_free(snapshot);
    mock_hub_stop(&hub);
    for (int i = 0; i < COUNT_OF(files); i++) text_free(&files[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_adapters_tokenizer_and_template_win),
        cmocka_unit_test(what_an_adapter_lacks_is_its_models),
        cmocka_unit_test(generation_settings_come_with_the_adapter_or_not_at_all),
        cmocka_unit_test(running_out_of_memory_leaves_the_model_its_own_text),
        cmocka_unit_test(an_adapter_beside_a_model_applies_to_it_once),
        cmocka_unit_test(the_model_is_named_as_given_and_found_from_anywhere),
        cmocka_unit_test(adapters_and_their_models_may_be_on_the_hub),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
