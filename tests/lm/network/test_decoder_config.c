/* config.json of Gemma, Phi-3, Granite, OLMo 2 and SmolLM3: their defaults, and what is refused. */
#include "base/memory.h"
#include "lm/network/config.h"
#include "pliant_nn.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

static arena memory;

static pli_status try_read(model_config *config, const char *family, const char *keys) {
    char text[1024];
    snprintf(text, sizeof text, "{\"model_type\": \"%s\"%s%s}", family, *keys ? ", " : "", keys);
    for (char *quote = text; (quote = strchr(quote, '\''));) *quote = '"';
    settings_file file;
    pli_status status = settings_parse(&file, "config.json", text, strlen(text));
    if (status == PLI_OK) status = model_config_read(config, &file, &memory);
    settings_close(&file);
    return status;
}

static model_config read_config(const char *family, const char *keys) {
    model_config config;
    assert_ok(try_read(&config, family, keys));
    return config;
}

static void assert_theta(const rope_table *rope, double theta) {
    assert_float_equal(rope->frequencies[rope->count / 2] * sqrt(theta), 1, 1e-5);
}

TEST(absent_keys_have_the_defaults_of_transformers) {
    static const struct {
        const char *family;
        int vocabulary, width, mlp_width, layers, heads, kv_heads, head_size, positions, padding;
        double epsilon, theta;
        bool tied;
    } cases[] = {
        {"gemma2", 256000, 2304, 9216, 26, 8, 4, 256, 8192, 0, 1e-6, 1e4, true},
        {"gemma3_text", 262208, 2304, 9216, 26, 8, 4, 256, 131072, 0, 1e-6, 1e4, true},
        {"granite", 32000, 4096, 11008, 32, 32, 32, 128, 2048, -1, 1e-6, 1e4, false},
        {"olmo2", 50304, 4096, 11008, 32, 32, 32, 128, 2048, 1, 1e-5, 1e4, false},
        {"phi3", 32064, 3072, 8192, 32, 32, 32, 96, 4096, 32000, 1e-5, 1e4, false},
        {"smollm3", 128256, 2048, 11008, 36, 16, 4, 128, 32768, 128004, 1e-6, 2e6, true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        model_config got = read_config(cases[i].family, "");
        assert_true(got.vocabulary == cases[i].vocabulary && got.width == cases[i].width);
        assert_true(got.mlp_width == cases[i].mlp_width && got.layer_count == cases[i].layers);
        assert_true(got.heads == cases[i].heads && got.kv_heads == cases[i].kv_heads);
        assert_true(got.head_size == cases[i].head_size && got.positions == cases[i].positions);
        assert_true(got.padding_id == cases[i].padding && got.epsilon == cases[i].epsilon);
        assert_true(got.tied == cases[i].tied && !got.qkv_bias && !got.mlp_bias);
        assert_string_equal(got.dropout[DROP_ATTENTION].key, "attention_dropout");
        assert_theta(got.layers[0].rope, cases[i].theta);
    }
}

TEST(layers_follow_each_familys_pattern) {
    model_config gemma2 = read_config("gemma2", ""), gemma3 = read_config("gemma3_text", "");
    model_config smollm3 = read_config("smollm3", "'sliding_window': 9");
    for (int i = 0; i < 26; i++) {
        assert_int_equal(gemma2.layers[i].window, i % 2 == 1 ? 0 : 4096);
        assert_int_equal(gemma3.layers[i].window, i % 6 == 5 ? 0 : 4096);
        assert_theta(gemma3.layers[i].rope, i % 6 == 5 ? 1e6 : 1e4);
        assert_true(gemma2.layers[i].soft_cap == 50 && gemma3.layers[i].soft_cap == 0);
        assert_true(gemma2.layers[i].scale == 0.0625 && gemma3.layers[i].scale == 0.0625);
        assert_true(!smollm3.layers[i].rope == (i % 4 == 3) && !smollm3.layers[i].window);
    }
    assert_true(gemma2.logit_soft_cap == 30 && gemma3.logit_soft_cap == 0);
    assert_true(gemma2.activation == pli_gelu_tanh && gemma2.embedding_scale == 48);
    assert_true(read_config("granite", "").layers[31].scale == 1);
    assert_int_equal(read_config("olmo2", "'sliding_window': 9").stray_window, 9);
}

#define LONGROPE                                                                             \
    "'head_dim': 4, 'max_position_embeddings': 65536, 'rope_scaling': {'type': 'longrope', " \
    "'short_factor': [1, 2], 'long_factor': [3, 4], 'original_max_position_embeddings': 9}"

TEST(phi3s_original_context_is_that_of_the_top_level) {
    model_config config = read_config("phi3", LONGROPE);
    assert_int_equal(config.long_after, 4096);
    assert_float_equal(config.layers[0].rope->gain, sqrt(4.0 / 3), 1e-6);
    config = read_config("phi3", LONGROPE ", 'original_max_position_embeddings': 70");
    assert_int_equal(config.long_after, 70);
    assert_string_equal(config.dropout[DROP_MIXER].key, "resid_pdrop");
    assert_string_equal(config.dropout[DROP_MLP].key, "resid_pdrop");
    assert_null(config.dropout[DROP_EMBEDDING].key);
}

#define ONE_LAYER "'num_hidden_layers': 1, 'layer_types': "

TEST(granite_4_has_rope_only_if_it_says_so) {
    const char *keys = ONE_LAYER "['attention'], 'num_local_experts': 0";
    model_config config = read_config("granitemoehybrid", keys);
    assert_true(!config.layers[0].rope && config.mlp_width == 1024);
}

TEST(what_is_wrong_or_not_implemented_is_refused_by_name) {
    static const char *const cases[][3] = {
        {"gemma2", "'use_bidirectional_attention': true", "use_bidirectional_attention"},
        {"gemma2", "'attn_logit_softcapping': 0", "attn_logit_softcapping"},
        {"gemma2", "'sliding_window': null", "no sliding_window"},
        {"gemma2", "'query_pre_attn_scalar': 0", "query_pre_attn_scalar"},
        {"gemma2", "'rope_parameters': {'full_attention': {'rope_theta': 9}}", "full_attention"},
        {"gemma3_text", "'use_bidirectional_attention': true", "use_bidirectional_attention"},
        {"gemma3_text", "'sliding_window_pattern': 0", "sliding_window_pattern"},
        {"gemma3_text", "'rope_parameters': {'rope_theta': 9}", "each type of layer"},
        {"gemma3_text", "'rope_parameters': {'full_attention': 9}", "full_attention must be"},
        {"gemma3_text", "'rope_scaling': {'type': 'linear', 'factor': 2}", "must have rope_type"},
        {"gemma3_text", "'rope_scaling': {'rope_type': 'dynamic'}", "dynamic"},
        {"gemma3_text", "'partial_rotary_factor': 0.5", "partial_rotary_factor"},
        {"granite", "'logits_scaling': 0", "logits_scaling"},
        {"granitemoehybrid", "'num_local_experts': 0", "every layer is Mamba"},
        {"granitemoehybrid", ONE_LAYER "['mamba'], 'num_local_experts': 0", "layer_types has"},
        {"granitemoehybrid", ONE_LAYER "['attention']", "num_local_experts is 8"},
        {"phi3", "'partial_rotary_factor': 0.1", "even part of a head, not 9"},
        {"phi3", "'rope_scaling': {'type': 'su'}", "_factor must list 48"},
        {"smollm3", "'no_rope_layers': [1, 0]", "no_rope_layers"},
        {"smollm3", "'no_rope_layer_interval': 0", "no_rope_layer_interval"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        model_config config;
        assert_int_not_equal(try_read(&config, cases[i][0], cases[i][1]), PLI_OK);
        assert_error_has("config.json", cases[i][2]);
    }
}

TEST(phi3_may_name_its_own_classes) {
    model_config config = read_config("phi3", "'auto_map': {'AutoTokenizer': 'a/b', "
                                              "'AutoConfig': 'configuration_phi3.Phi3Config'}");
    assert_int_equal(config.width, 3072);
    assert_int_not_equal(try_read(&config, "phi3", "'auto_map': {'AutoModel': 'own.Model'}"),
                         PLI_OK);
    assert_error_has("auto_map has \"own.Model\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(phi3_may_name_its_own_classes),
        cmocka_unit_test(absent_keys_have_the_defaults_of_transformers),
        cmocka_unit_test(layers_follow_each_familys_pattern),
        cmocka_unit_test(phi3s_original_context_is_that_of_the_top_level),
        cmocka_unit_test(granite_4_has_rope_only_if_it_says_so),
        cmocka_unit_test(what_is_wrong_or_not_implemented_is_refused_by_name),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&memory);
    return failed;
}
