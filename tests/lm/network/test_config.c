/* config.json: defaults, absent against null, windows, RoPE, and what is refused. */
#include "lm/network/config.h"
#include "pliant_nn.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <string.h>

static arena memory;

/* Later keys replace earlier ones. */
static pli_status try_read(model_config *config, const char *family, const char *keys) {
    char text[1024];
    const char *sizes =
        strcmp(family, "gpt2") == 0
            ? "\"n_embd\": 12, \"n_layer\": 3, \"n_head\": 3"
            : "\"hidden_size\": 256, \"num_hidden_layers\": 3, \"num_attention_heads\": 32";
    snprintf(text, sizeof text,
             "\xEF\xBB\xBF{\"model_type\": \"%s\", \"vocab_size\": 32, %s,\r\n"
             "\"intermediate_size\": 20, \"large\": 1%030d%s%s}",
             family, sizes, 0, *keys ? ", " : "", keys);
    settings_file file;
    pli_status status =
        settings_open(&file, testing_write(testing_folder(), "config.json", text, strlen(text)));
    if (status == PLI_OK) status = model_config_read(config, &file, &memory);
    settings_close(&file);
    return status;
}

static model_config read_config(const char *family, const char *keys) {
    static model_config config;
    assert_ok(try_read(&config, family, keys));
    return config;
}

#define SMALL "\"hidden_size\": 12, \"num_attention_heads\": 2, \"num_key_value_heads\": 1"

TEST(head_size_is_given_or_derived) {
    assert_int_equal(read_config("llama", SMALL ", \"head_dim\": 8").head_size, 8);
    assert_int_equal(read_config("llama", SMALL ", \"head_dim\": null").head_size, 6);
    assert_int_equal(read_config("llama", SMALL).head_size, 6);
    assert_int_equal(read_config("qwen3", SMALL).head_size, 128);
    assert_int_equal(read_config("qwen3", SMALL ", \"head_dim\": null").head_size, 6);
}

TEST(absent_kv_heads_depend_on_the_family) {
    assert_int_equal(read_config("llama", "").kv_heads, 32);
    assert_int_equal(read_config("mistral", "").kv_heads, 8);
    assert_int_equal(read_config("mistral", "\"num_key_value_heads\": null").kv_heads, 32);
    assert_int_equal(read_config("qwen2", "\"num_attention_heads\": 64").kv_heads, 32);
}

TEST(biases_depend_on_the_family) {
    const char *asked = "\"attention_bias\": true, \"mlp_bias\": true";
    model_config llama = read_config("llama", asked), mistral = read_config("mistral", asked);
    model_config qwen2 = read_config("qwen2", ""), qwen3 = read_config("qwen3", asked);
    assert_true(llama.qkv_bias && llama.out_bias && llama.mlp_bias);
    assert_false(mistral.qkv_bias || mistral.out_bias || mistral.mlp_bias);
    assert_true(qwen2.qkv_bias && !qwen2.out_bias && !qwen2.mlp_bias && !qwen2.tied);
    assert_true(qwen3.qkv_bias && qwen3.out_bias && !qwen3.mlp_bias);
}

static void assert_windows(const char *family, const char *keys, int first, int second, int third) {
    model_config config = read_config(family, keys);
    int found[] = {config.layers[0].window, config.layers[1].window, config.layers[2].window};
    assert_memory_equal(found, ((int[]){first, second, third}), sizeof found);
}

#define SLIDING "\"use_sliding_window\": true, \"sliding_window\": 5"

TEST(windows_are_per_layer) {
    assert_windows("llama", SLIDING, 0, 0, 0);
    assert_windows("mistral", "", 4096, 4096, 4096);
    assert_windows("mistral", "\"sliding_window\": null", 0, 0, 0);
    assert_windows("qwen2", "\"sliding_window\": 5, \"max_window_layers\": 0", 0, 0, 0);
    assert_windows("qwen2", SLIDING, 0, 0, 0);
    assert_windows("qwen2", SLIDING ", \"max_window_layers\": 1", 0, 5, 5);
    assert_windows("qwen3",
                   SLIDING ", \"max_window_layers\": 1, \"layer_types\": "
                           "[\"sliding_attention\", \"full_attention\", \"sliding_attention\"]",
                   5, 0, 5);
}

TEST(a_language_model_has_many_names) {
    assert_int_equal(read_config("gpt2", "\"architectures\": [\"GPT2Model\"]").width, 12);
    assert_int_equal(read_config("gpt2", "\"architectures\": [\"GPT2LMHeadModel\"]").width, 12);
    const char *keys = "\"architectures\": [\"LLaMAForCausalLM\"], \"auto_map\": {}";
    assert_int_equal(read_config("llama", keys).width, 256);
}

TEST(gpt2_has_its_own_keys) {
    assert_int_equal(read_config("gpt2", "\"num_attention_heads\": 2").head_size, 6);
    model_config config = read_config("gpt2", "\"n_inner\": null");
    assert_true(config.tied && !config.layers[0].rope && config.activation == pli_gelu_tanh);
    assert_int_equal(config.mlp_width, 48);
    assert_int_equal(config.positions, 1024);
    assert_true(config.layers[1].scale == 0.5);
    assert_true(read_config("gpt2", "\"scale_attn_weights\": false").layers[1].scale == 1);
    config = read_config("gpt2", "\"scale_attn_by_inverse_layer_idx\": true");
    assert_true(config.layers[0].scale == 0.5 && config.layers[1].scale == 0.25);
}

/* The head size is 8. */
static void assert_frequencies(const char *keys, double a, double b, double c, double d) {
    const float *found = read_config("llama", keys).layers[0].rope->frequencies;
    double wanted[] = {a, b, c, d};
    for (int i = 0; i < 4; i++) assert_true(fabs(found[i] / wanted[i] - 1) < 1e-6);
}

TEST(rope_is_read_from_either_layout) {
    assert_frequencies("", 1, 0.1, 0.01, 0.001);
    assert_frequencies("\"rope_theta\": 16, \"rope_scaling\": null", 1, 0.5, 0.25, 0.125);
    assert_frequencies("\"rope_theta\": 99, \"rope_scaling\": {}, "
                       "\"rope_parameters\": {\"rope_theta\": 16}",
                       1, 0.5, 0.25, 0.125);
    static const char *const halved[] = {
        "\"rope_scaling\": {\"type\": \"linear\", \"factor\": 2}",
        "\"rope_scaling\": {\"type\": \"yarn\", \"rope_type\": \"linear\", \"factor\": 2}",
        "\"rope_parameters\": {\"rope_type\": \"linear\", \"factor\": 2}",
        ("\"rope_parameters\": {\"rope_theta\": 16}, "
         "\"rope_scaling\": {\"rope_type\": \"linear\", \"factor\": 2}"),
    };
    for (int i = 0; i < 4; i++) assert_frequencies(halved[i], 0.5, 0.05, 0.005, 0.0005);
}

TEST(llama3_and_yarn_slow_the_low_frequencies) {
    double smooth = (128 * 0.1 / (2 * M_PI) - 1) / 3;
    assert_frequencies("\"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": 8, "
                       "\"low_freq_factor\": 1, \"high_freq_factor\": 4, "
                       "\"original_max_position_embeddings\": 128}",
                       1, 0.1 * (smooth + (1 - smooth) / 8), 0.01 / 8, 0.001 / 8);
    /* 32 turns are made at index 0.7 and one at 2.2, so the ramp runs from 0 to 3. */
    const char *yarn = "\"rope_scaling\": {\"rope_type\": \"yarn\", \"factor\": 4, "
                       "\"original_max_position_embeddings\": 1024}";
    assert_frequencies(yarn, 1, 0.075, 0.005, 0.00025);
    double gain = read_config("llama", yarn).layers[0].rope->gain;
    assert_true(fabs(gain - (1 + 0.1 * log(4))) < 1e-12);
}

TEST(longrope_divides_each_frequency) {
    const char *keys = "\"rope_scaling\": {\"rope_type\": \"longrope\", \"factor\": 4, "
                       "\"short_factor\": [1, 2, 4, 5], \"long_factor\": [1, 2, 4, 5], "
                       "\"original_max_position_embeddings\": 16}";
    assert_frequencies(keys, 1, 0.05, 0.0025, 0.0002);
    assert_true(fabs(read_config("llama", keys).layers[0].rope->gain - sqrt(1.5)) < 1e-12);
}

TEST(refusals_name_the_setting) {
    static const struct {
        const char *family, *keys, *message;
    } cases[] = {
        {"t5", "\"architectures\": [\"T5Model\"]", "T5Model (model_type \"t5\")"},
        {"llama", "\"model_type\": null", "model_type is missing"},
        {"llama", "\"hidden_size\": null", "hidden_size is missing"},
        {"llama", "\"hidden_size\": \"12\"", "hidden_size must be a whole number"},
        {"llama", "\"vocab_size\": 1e12", "not 1000000000000"},
        {"llama", "\"num_attention_heads\": 0", "num_attention_heads must be"},
        {"llama", "\"num_hidden_layers\": 100000", "the limit is 4096"},
        {"llama", "\"num_key_value_heads\": 5",
         "(32) is not a multiple of num_key_value_heads (5)"},
        {"llama", "\"head_dim\": 7", "even head size, not 7"},
        {"llama", "\"hidden_act\": \"mish\"", "hidden_act \"mish\" is not implemented"},
        {"llama", "\"tie_word_embeddings\": \"no\"", "must be true or false, not \"no\""},
        {"llama", "\"rope_scaling\": {\"type\": \"dynamic\"}", "\"dynamic\" is not implemented"},
        {"llama", "\"rope_scaling\": {\"type\": \"linear\"}", "factor is missing"},
        {"llama",
         "\"rope_scaling\": {\"type\": \"longrope\", \"short_factor\": [1], \"long_factor\": [2]}",
         "long_factor must list 4 positive numbers"},
        {"llama", "\"rope_parameters\": {\"full_attention\": {\"factor\": 2}}", "by layer type"},
        {"llama", "\"partial_rotary_factor\": 0.5", "partial_rotary_factor"},
        {"llama", "\"quantization_config\": {\"bits\": 4}", "quantization_config"},
        {"llama", "\"is_causal\": false", "is_causal is false"},
        {"llama", "\"rope_parameters\": {\"partial_rotary_factor\": 0.5}", "partial_rotary_factor"},
        {"llama", "\"auto_map\": {\"AutoModelForCausalLM\": \"own.Model\"}", "auto_map"},
        {"llama", "\"per_layer_config\": {\"1\": {\"rms_norm_eps\": 1}}", "per_layer_config"},
        {"gpt2", "\"architectures\": [\"GPT2ForTokenClassification\"]",
         "architectures has GPT2ForTokenClassification"},
        {"qwen2", "\"architectures\": [\"Qwen2ForRewardModel\"]", "Qwen2ForRewardModel"},
        {"llama", "\"architectures\": [\"LlamaBidirectionalModel\"]", "LlamaBidirectionalModel"},
        {"llama", "oops", "line 2: not valid JSON"},
        {"qwen2", SLIDING ", \"layer_types\": []", "must list 3 layers, not 0"},
        {"qwen2", SLIDING ", \"layer_types\": [\"chunked\", 1, 1]", "\"chunked\""},
        {"gpt2", "\"n_head\": 5", "n_embd (12) is not a multiple of n_head (5)"},
        {"gpt2", "\"add_cross_attention\": true", "add_cross_attention"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        model_config config;
        assert_int_not_equal(try_read(&config, cases[i].family, cases[i].keys), PLI_OK);
        assert_error_has("config.json: ", cases[i].message);
    }
}

static pli_status generate(const char *config, int64_t tokens) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.config = config}));
    pli_data *data = tiny_records(TINY_LENGTHS(3));
    pli_generate_options options = {.size = sizeof options, .max_tokens = PLI_SET(tokens)};
    pli_status status = pli_generate(model, data, &options, NULL);
    pli_data_free(data);
    pli_model_free(model);
    return status;
}

TEST(a_llama_does_not_generate_past_a_sliding_window) {
    assert_ok(generate("{\"sliding_window\": 5}", 3));
    assert_int_equal(generate("{\"sliding_window\": 5}", 4), PLI_ERROR_UNSUPPORTED);
    assert_error_has("sliding_window of 5");
    assert_ok(generate("{\"sliding_window\": 2}", 1));
    assert_ok(generate("{\"sliding_window\": 128}", 200));
    assert_ok(generate("{\"sliding_window\": 5, \"layer_types\": [\"full_attention\"]}", 4));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(head_size_is_given_or_derived),
        cmocka_unit_test(absent_kv_heads_depend_on_the_family),
        cmocka_unit_test(biases_depend_on_the_family),
        cmocka_unit_test(windows_are_per_layer),
        cmocka_unit_test(a_language_model_has_many_names),
        cmocka_unit_test(gpt2_has_its_own_keys),
        cmocka_unit_test(rope_is_read_from_either_layout),
        cmocka_unit_test(llama3_and_yarn_slow_the_low_frequencies),
        cmocka_unit_test(longrope_divides_each_frequency),
        cmocka_unit_test(refusals_name_the_setting),
        cmocka_unit_test(a_llama_does_not_generate_past_a_sliding_window),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&memory);
    return failed;
}
