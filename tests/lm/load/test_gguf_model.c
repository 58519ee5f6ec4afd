/* GGUF files as models: their settings, their weights' names and layouts, and their memory. */
#include "base/file.h"
#include "base/memory.h"
#include "lm/generate/generation_rules.h"
#include "lm/load/gguf/gguf_model.h"
#include "lm/network/config.h"
#include "support/gguf_text.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static gguf_model *open_edited(const char *edits) {
    static const char *folder;
    if (!folder) folder = testing_folder();
    return gguf_model_open(
        &(model_files){.folder = gguf_text_write(folder, "x.gguf", gguf_text_llama, edits)});
}

static void read_settings(const gguf_model *model, const char *name, settings_file *file) {
    const model_files *files = gguf_model_files(model);
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", files->folder, name);
    assert_ok(model_files_settings(files, path, file));
}

static model_config config_of(const char *edits, arena *memory) {
    gguf_model *model = open_edited(edits);
    assert_made(model);
    settings_file file;
    model_config config;
    read_settings(model, "config.json", &file);
    assert_ok(model_config_read(&config, &file, memory));
    settings_close(&file);
    gguf_model_free(model);
    return config;
}

static int index_of(const gguf_model *model, const char *name) {
    for (int i = 0; i < gguf_model_weight_count(model); i++)
        if (strcmp(gguf_model_weight(model, i)->name, name) == 0) return i;
    fail_msg("there is no weight %s", name);
    return 0;
}

static const void *data_of(gguf_model *model, const char *name) {
    const void *data;
    assert_ok(gguf_model_read(model, index_of(model, name), &data));
    return data;
}

#define QKV_BIASES                                                                              \
    "blk.0.attn_q.bias tensor 0 64\nblk.0.attn_k.bias tensor 0 32\nblk.0.attn_v.bias tensor 0 " \
    "32\n"

TEST(the_settings_come_from_keys_and_tensors) {
    arena memory = {0};
    model_config config = config_of("", &memory);
    assert_string_equal(config.family->model_type, "llama");
    assert_true(config.vocabulary == 12 && config.positions == 128 && config.width == 64);
    assert_true(config.mlp_width == 32 && config.heads == 4 && config.kv_heads == 2);
    assert_true(config.head_size == 16 && config.epsilon == 0.25 && config.tied);
    assert_true(!config.qkv_bias && config.layers[0].window == 0);
    assert_false(config_of("output.weight tensor 8 64 12\n", &memory).tied);
    assert_int_equal(config_of("llama.attention.sliding_window u32 9\n", &memory).layers[0].window,
                     9);
    config = config_of(QKV_BIASES, &memory);
    assert_true(config.qkv_bias && !config.out_bias);
    assert_true(config_of(QKV_BIASES "blk.0.attn_output.bias tensor 0 64\n", &memory).out_bias);
    config =
        config_of("llama.attention.head_count u32 2\nllama.attention.head_count_kv\n"
                  "llama.attention.key_length u32 16\nllama.attention.value_length u32 16\n"
                  "blk.0.attn_q.weight tensor 0 64 32\nblk.0.attn_output.weight tensor 0 32 64\n"
                  "llama.expert_count u32 0\nllama.expert_used_count u32 0\nmy.note str hi\n",
                  &memory);
    assert_true(config.heads == 2 && config.kv_heads == 2 && config.head_size == 16);
    arena_free(&memory);
}

TEST(rope_is_scaled_as_the_file_says) {
    static const struct {
        const char *edits;
        double first, last, gain; /* what divides the first and the last frequency */
    } cases[] = {
        {"", 1, 1, 1},
        {"llama.rope.scaling.type str linear\nllama.rope.scaling.factor f32 4\n", 4, 4, 1},
        {"llama.rope.scale_linear f32 2\n", 2, 2, 1},
        {"llama.rope.scaling.type str none\nllama.rope.scaling.factor f32 4\n", 1, 1, 1},
        {"rope_freqs.weight tensor 0 8\n", 1, 8, 1},
        {"rope_freqs.weight tensor 0 8\nllama.rope.scaling.factor f32 2\n", 2, 16, 1},
        {"llama.rope.scaling.attn_factor f32 1.5\n", 1, 1, 1.5},
        {"llama.rope.scaling.type str yarn\nllama.rope.scaling.factor f32 4\n"
         "llama.rope.scaling.original_context_length u32 32\n",
         1, 4, 1.1386294},
    };
    arena memory = {0};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char edits[512];
        snprintf(edits, sizeof edits, "llama.rope.freq_base f32 256\n%s", cases[i].edits);
        model_config config = config_of(edits, &memory);
        assert_float_equal(config.layers[0].rope->frequencies[0] * cases[i].first, 1, 1e-6);
        assert_float_equal(config.layers[0].rope->frequencies[7] * cases[i].last * 128, 1, 1e-6);
        assert_float_equal(config.layers[0].rope->gain, cases[i].gain, 1e-6);
    }
    arena_free(&memory);
}

TEST(what_would_change_the_result_is_refused_by_name) {
    static const struct {
        const char *edits, *message;
        bool is_damage;
    } cases[] = {
        {"general.architecture str falcon\n", "\"falcon\" is not supported; Pliant runs gpt2,",
         false},
        {"general.architecture str clip\n", "mmproj", false},
        {"general.type str adapter\n", "LoRA adapter", false},
        {"general.type str imatrix\n", "imatrix", false},
        {"llama.expert_shared_count u32 8\n", "llama.expert_shared_count (8)", false},
        {"llama.attention.causal bool 0\n", "llama.attention.causal", false},
        {"llama.attention.value_length u32 8\n", "llama.attention.value_length", false},
        {"llama.rope.dimension_count u32 8\n", "llama.rope.dimension_count is 8, not 16", false},
        {"llama.rope.scaling.type str longrope\n", "longrope", false},
        {"llama.rope.scaling.type str yarn\nrope_freqs.weight tensor 0 8\n", "YaRN together",
         false},
        {"llama.logit_scale f32 8\n", "llama.logit_scale (8) is not implemented", false},
        {"prism.hadamard.version u32 1\n", "prism.hadamard.version", false},
        {"output.bias tensor 0 12\n", "tensor output.bias has no place", false},
        {"blk.1.ffn_norm.weight tensor 0 64\n", "blk.1.ffn_norm.weight has no place", false},
        {"output_norm.weight tensor 8 64\n", "output_norm.weight is Q8_0", false},
        {"blk.0.ffn_up.weight tensor 10 64 32\n", "ffn_up.weight has the type Q2_K", false},
        {"blk.0.ffn_up.weight tensor 18 64 32\n", "IQ3_XXS", false},
        {"blk.0.ffn_up.weight tensor 39 64 32\n",
         "MXFP4, and Pliant reads only F32, F16, BF16, Q8_0", false},
        {"blk.0.ffn_up.weight tensor 4000000000 64 32\n", "the type number 4000000000", false},
        {"general.architecture\n", "general.architecture is missing", true},
        {"llama.block_count\n", "llama.block_count is missing", true},
        {"llama.block_count u32 2\n", "lacks the tensor blk.1.attn_norm.weight", true},
        {"llama.attention.head_count u32[] 4\n", "head_count must be a whole number", true},
        {"llama.attention.head_count u32 0\n", "head_count must be a whole number", true},
        {"llama.rope.freq_base f32 nan\n", "llama.rope.freq_base must be a number", true},
        {"llama.vocab_size u32 13\n", "[64, 12], but the metadata implies [64, 13]", true},
        {"blk.0.attn_k.weight tensor 0 32 64\n", "attn_k.weight has the shape [32, 64]", true},
        {"token_embd.weight\n", "lacks the tensor token_embd.weight", true},
        {"rope_freqs.weight tensor 0 7\n", "rope_freqs.weight must be 8 numbers", true},
        {"tokenizer.ggml.tokens str[] a|b|c|d|e|f|g|h|i|j|k|l|m\n", "13 tokens", true},
        {"tokenizer.ggml.tokens str[] a\ntokenizer.ggml.eos_token_id u32 1\n", "eos_token_id is 1",
         true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(open_edited(cases[i].edits));
        assert_error_has("x.gguf", cases[i].message);
        assert_int_equal(pli_last_status(),
                         cases[i].is_damage ? PLI_ERROR_FORMAT : PLI_ERROR_UNSUPPORTED);
    }
}

TEST(llamas_interleaved_heads_are_separated) {
    gguf_model *model = open_edited(QKV_BIASES "blk.0.attn_q.weight tensor 2 64 64\n");
    assert_made(model);
    const gguf_weight *weight =
        gguf_model_weight(model, index_of(model, "model.layers.0.self_attn.q_proj.weight"));
    assert_true(weight->quantization == PLI_QUANTIZATION_Q4_0 && weight->bytes == 64 * 36);
    const uint8_t *q = data_of(model, weight->name);
    const float *k = data_of(model, "model.layers.0.self_attn.k_proj.weight");
    const float *k_bias = data_of(model, "model.layers.0.self_attn.k_proj.bias");
    const float *v = data_of(model, "model.layers.0.self_attn.v_proj.weight");
    const int order[16] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    for (int row = 0; row < 64; row++) {
        int stored = row / 16 * 16 + order[row % 16];
        assert_true(q[row * 36] == stored && q[row * 36 + 35] == stored);
        if (row >= 32) continue;
        assert_true(k[row * 64 + 5] == (float)(stored * 64 + 6));
        assert_true(k_bias[row] == (float)(stored + 1));
        assert_true(v[row * 64] == (float)(row * 64 + 1));
    }
    gguf_model_free(model);
}

TEST(gpt2s_matrices_are_transposed) {
    text_buffer text = {0};
    text_add(&text,
             "general.architecture str gpt2\ngeneral.alignment u32 1\ngpt2.block_count u32 1\n"
             "gpt2.context_length u32 8\ngpt2.embedding_length u32 32\n"
             "gpt2.feed_forward_length u32 20\ngpt2.attention.head_count u32 2\n"
             "gpt2.attention.layer_norm_epsilon f32 0.5\ntoken_embd.weight tensor 0 32 5\n"
             "position_embd.weight tensor 0 32 8\n");
    static const char *const modules[][3] = {
        {"output_norm", "0 32", "32"},       {"blk.0.attn_norm", "0 32", "32"},
        {"blk.0.ffn_norm", "0 32", "32"},    {"blk.0.attn_qkv", "8 32 96", "96"},
        {"blk.0.ffn_up", "0 32 20", "20"},   {"blk.0.attn_output", "1 32 32", "32"},
        {"blk.0.ffn_down", "0 20 32", "32"},
    };
    for (int i = 0; i < COUNT_OF(modules); i++)
        text_printf(&text, "%s.weight tensor %s\n%s.bias tensor 0 %s\n", modules[i][0],
                    modules[i][1], modules[i][0], modules[i][2]);
    const char *path = gguf_text_write(testing_folder(), "x.gguf", text_string(&text), "");
    text_free(&text);
    gguf_model *model = gguf_model_open(&(model_files){.folder = path});
    assert_made(model);
    const float *up = data_of(model, "transformer.h.0.mlp.c_fc.weight");
    for (int in = 0; in < 32; in++)
        for (int out = 0; out < 20; out++)
            assert_true(up[in * 20 + out] == (float)(out * 32 + in + 1));
    const uint16_t *halves = data_of(model, "transformer.h.0.attn.c_proj.weight");
    assert_int_equal(halves[32 + 3], 0x0303);
    const float *positions = data_of(model, "transformer.wpe.weight");
    assert_true((uintptr_t)positions % sizeof(float) == 0 && positions[33] == 34);
    const gguf_weight *qkv =
        gguf_model_weight(model, index_of(model, "transformer.h.0.attn.c_attn.weight"));
    assert_true(qkv->shape[0] == 32 && qkv->shape[1] == 96 && qkv->output_axis == 1);
    assert_int_equal(((const uint8_t *)data_of(model, qkv->name))[5 * 34], 5);
    gguf_model_free(model);
}

static void assert_generation(const char *edits, const char *wanted) {
    gguf_model *model = open_edited(edits);
    assert_made(model);
    settings_file got, expected;
    read_settings(model, "generation_config.json", &got);
    assert_ok(settings_parse(&expected, "wanted", wanted, strlen(wanted)));
    assert_true(json_equal(got.root, expected.root));
    settings_close(&got);
    settings_close(&expected);
    gguf_model_free(model);
}

TEST(generation_ends_and_samples_as_the_file_says) {
    assert_generation("", "{\"eos_token_id\": null}");
    assert_generation("tokenizer.ggml.tokens str[] <|im_end|>|a|b|c|<|endoftext|>|</s>\n"
                      "tokenizer.ggml.token_type i32[] 3|1|3|3|3|1\n"
                      "tokenizer.ggml.eos_token_id u32 4\ntokenizer.ggml.eot_token_id u32 2\n"
                      "tokenizer.ggml.padding_token_id u32 4294967295\n",
                      "{\"eos_token_id\": [4, 2, 0]}");
    assert_generation("general.sampling.temp f32 0.6\ngeneral.sampling.top_k i32 -1\n"
                      "general.sampling.penalty_repeat f32 1.1\n"
                      "tokenizer.ggml.suppress_tokens i32[] 3|4\n",
                      "{\"eos_token_id\": null, \"do_sample\": true, \"temperature\": 0.6, "
                      "\"top_k\": 0, \"repetition_penalty\": 1.1, \"suppress_tokens\": [3, 4]}");
}

TEST(a_sampler_that_pliant_lacks_refuses_only_sampling) {
    pli_model *model = tiny_model_open(
        gguf_text_write(testing_folder(), "x.gguf", gguf_text_llama,
                        "general.sampling.temp f32 0.5\ngeneral.sampling.mirostat i32 2\n"));
    pli_request_options options = {.size = sizeof options};
    generation_rules rules;
    arena memory = {0};
    assert_int_equal(generation_rules_read(&rules, model, &options, 128, &memory),
                     PLI_ERROR_UNSUPPORTED);
    assert_error_has("x.gguf", "mirostat");
    options.temperature.set = true;
    assert_ok(generation_rules_read(&rules, model, &options, 128, &memory));
    arena_free(&memory);
    pli_model_free(model);
}

static double resident_mib(void) {
    text_buffer text = {0};
    assert_ok(file_read("/proc/self/statm", &text));
    double pages = strtod(strchr(text_string(&text), ' '), NULL);
    text_free(&text);
    return pages * (double)sysconf(_SC_PAGESIZE) / (1 << 20);
}

/* One of the two large weights is read from the file, and the other from a copy. */
TEST(evicting_gives_the_memory_back) {
    gguf_model *model = open_edited(
        "llama.attention.head_count u32 8192\nllama.attention.key_length u32 16\n"
        "blk.0.attn_q.weight tensor 1 64 131072\nblk.0.attn_output.weight tensor 1 131072 64\n");
    assert_made(model);
    for (int round = 0; round < 4; round++) {
        const char *name = round % 2 ? "model.layers.0.self_attn.q_proj.weight"
                                     : "model.layers.0.self_attn.o_proj.weight";
        double before = resident_mib();
        const volatile char *data = data_of(model, name);
        for (size_t i = 0; i < 16 << 20; i += 1024) (void)data[i];
        double reading = resident_mib();
        assert_true(reading - before > 12);
        gguf_model_evict(model, index_of(model, name));
        assert_true(reading - resident_mib() > 12);
    }
    gguf_model_free(model);
}

TEST(running_out_of_memory_is_reported) {
    const char *path = gguf_text_write(testing_folder(), "x.gguf", gguf_text_llama,
                                       "tokenizer.ggml.model str llama\n"
                                       "tokenizer.ggml.tokens str[] <unk>|<s>|</s>|a|aa\n");
    for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
        mem_fail_after(allowed);
        gguf_model *model = gguf_model_open(&(model_files){.folder = path});
        left = mem_fail_after(-1);
        if (model) assert_ok(gguf_model_check_tokenizer(model));
        assert_true(model ? left >= 0 : pli_last_status() == PLI_ERROR_MEMORY);
        gguf_model_free(model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_settings_come_from_keys_and_tensors),
        cmocka_unit_test(rope_is_scaled_as_the_file_says),
        cmocka_unit_test(what_would_change_the_result_is_refused_by_name),
        cmocka_unit_test(llamas_interleaved_heads_are_separated),
        cmocka_unit_test(gpt2s_matrices_are_transposed),
        cmocka_unit_test(generation_ends_and_samples_as_the_file_says),
        cmocka_unit_test(a_sampler_that_pliant_lacks_refuses_only_sampling),
        cmocka_unit_test(evicting_gives_the_memory_back),
        cmocka_unit_test(running_out_of_memory_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
