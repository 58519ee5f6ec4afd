/* A GGUF file given to pli_model_load: mixed types, other weights, converting and training. */
#include "base/file.h"
#include "lm/common/paths.h"
#include "lm/precision_fixtures.h"
#include "support/gguf_text.h"

#include <unistd.h>

/* Q8_0 for the tied embedding, Q4_0 for most layers, and one each of Q5_1, F16 and F32. */
static const char mixed_types[] =
    "token_embd.weight tensor 8 64 32\nblk.0.attn_q.weight tensor 2 64 64\n"
    "blk.0.attn_k.weight tensor 1 64 32\nblk.0.attn_v.weight tensor 7 64 32\n"
    "blk.0.ffn_gate.weight tensor 2 64 32\nblk.0.ffn_up.weight tensor 2 64 32\n"
    "blk.0.ffn_down.weight tensor 2 32 64\n";

static const char *file;

static pli_quantization embedding_of(const pli_model *model) {
    return weight_formats_of(&model->weights, &model->weights.weights.items[0]->spec).quantization;
}

TEST(each_tensor_keeps_its_type_and_ids_need_no_tokenizer) {
    watch_warnings();
    pli_model *model = load(file, WITH(0));
    int64_t bytes = info_of(model).weight_bytes;
    assert_int_equal(info_of(model).quantization, PLI_QUANTIZATION_Q4_0);
    assert_string_equal(info_of(model).compute, "int8");
    assert_null(pli_model_tokenizer(model));
    assert_error_has("x.gguf", "tokenizer");
    tiny_probe(model);
    assert_int_equal(embedding_of(model), PLI_QUANTIZATION_Q8_0);
    assert_int_equal(info_of(model).weight_bytes, bytes);
    assert_string_equal(warnings, "");
    pli_model_free(model);
}

TEST(with_f32_arithmetic_the_cache_is_f32_too) {
    const char *halves = gguf_text_write(testing_folder(), "x.gguf", gguf_text_llama,
                                         "token_embd.weight tensor 30 64 32\n");
    const char *files[] = {file, halves};
    for (int i = 0; i < COUNT_OF(files); i++) {
        pli_model *usual = load(files[i], WITH(0));
        pli_model *exact = load(files[i], WITH(.compute = PLI_COMPUTE_F32));
        assert_int_equal(info_of(usual).kv, i == 0 ? PLI_F16 : PLI_BF16);
        assert_int_equal(info_of(exact).kv, PLI_F32);
        pli_model_free(usual);
        pli_model_free(exact);
    }
}

TEST(other_weights_are_honoured) {
    pli_model *decoded = load(file, WITH(.weights = PLI_BF16)), *rounded = load(file, WITH(INT8));
    assert_true(info_of(decoded).weights == PLI_BF16 && !info_of(decoded).quantization);
    assert_int_equal(info_of(rounded).quantization, PLI_QUANTIZATION_INT8);
    assert_int_equal(embedding_of(rounded), PLI_QUANTIZATION_Q8_0);
    pli_model_free(decoded);
    pli_model_free(rounded);
}

TEST(it_converts_and_loads_from_memory_with_the_same_bits) {
    const pli_model_options formats[] = {{0}, {INT4}, {.weights = PLI_F32}};
    for (int i = 0; i < COUNT_OF(formats); i++) {
        pli_model_options options = formats[i];
        const char *folder = testing_folder();
        options.size = sizeof options;
        assert_ok(pli_convert(file, folder, &options));
        for (; options.compute <= PLI_COMPUTE_F32; options.compute++)
            assert_same_bits(last_probe(load(folder, WITH(.compute = options.compute))),
                             last_probe(load(file, options)));
    }
    text_buffer bytes = {0};
    assert_ok(file_read(file, &bytes));
    pli_model *held = load(
        "mine", WITH(.files = &(pli_file){"x.gguf", bytes.bytes, bytes.length}, .file_count = 1));
    text_free(&bytes);
    assert_same_bits(last_probe(held), last_probe(load(file, WITH(0))));
}

static const char *save_adapter(pli_model *model) {
    const char *folder = testing_folder();
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_ok(
        tiny_train(model, tiny_records(TINY_LENGTHS(9)), TINY_OPTIONS(.folder = folder), 0).status);
    return folder;
}

TEST(an_adapter_finds_its_file_again) {
    pli_model *model = load(file, WITH(0));
    const char *folder = save_adapter(model);
    assert_int_equal(embedding_of(model), PLI_QUANTIZATION_Q8_0);
    assert_same_bits(last_probe(load(folder, WITH(0))), last_probe(model));
}

#define COMMIT "0123456789012345678901234567890123456789"

TEST(an_adapter_names_a_file_of_the_hub_as_the_hub_does) {
    char link[PATH_MAX];
    assert_ok(path_print(link, "%s/models--a--b/snapshots/" COMMIT "/y.gguf", testing_folder()));
    assert_ok(path_make_parents(link));
    assert_int_equal(symlink(file, link), 0);
    pli_model *model = load(link, WITH(0));
    text_buffer config = {0};
    assert_ok(file_read(tiny_path(save_adapter(model), "adapter_config.json"), &config));
    assert_text_has(config.bytes, "\"a/b:y.gguf\"", "\"revision\": \"" COMMIT "\"");
    text_free(&config);
    pli_model_free(model);
}

int main(void) {
    file = gguf_text_write(testing_folder(), "x.gguf", gguf_text_llama, mixed_types);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_tensor_keeps_its_type_and_ids_need_no_tokenizer),
        cmocka_unit_test(with_f32_arithmetic_the_cache_is_f32_too),
        cmocka_unit_test(other_weights_are_honoured),
        cmocka_unit_test(it_converts_and_loads_from_memory_with_the_same_bits),
        cmocka_unit_test(an_adapter_finds_its_file_again),
        cmocka_unit_test(an_adapter_names_a_file_of_the_hub_as_the_hub_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
