/* What llama.cpp assumes of each architecture beyond a file's keys, and the fix-ups of tensors. */
#include "base/memory.h"
#include "lm/load/gguf/layout.h"
#include "support/gguf_text.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

static gguf_parts parts;
static model_config config;
static gguf_matches matches;

/* Reads the keys of the small Llama under another architecture's name, which is "@" in the edits.
 * Its one layer of tensors is padded with as many others as 62 layers need to be believed. */
static pli_status translate(const char *architecture, const char *edits, bool matches_tensors) {
    text_buffer given = {0}, text = {0};
    text_printf(&given, "%sgeneral.architecture str @\n%s", gguf_text_llama, edits);
    for (int i = 0; !matches_tensors && i < 62; i++) text_printf(&given, "t%d tensor 0 1\n", i);
    for (const char *at = text_string(&given); *at; at++) {
        bool is_key = strncmp(at, "llama.", strlen("llama.")) == 0;
        if (is_key) at += strlen("llama") - 1;
        if (is_key || *at == '@')
            text_add(&text, architecture);
        else
            text_printf(&text, "%c", *at);
    }
    const char *path = gguf_text_write(testing_folder(), "x.gguf", text_string(&text), "");
    text_free(&given);
    text_free(&text);
    gguf_parts_close(&parts);
    assert_ok(gguf_parts_open(&parts, &(model_files){.folder = path}));
    gguf_settings settings;
    pli_status status = gguf_architecture_read(&settings, &parts);
    settings_file file = {.root = settings.config, .path = path};
    if (status == PLI_OK) status = model_config_read(&config, &file, &parts.memory);
    matches = (gguf_matches){0};
    if (status == PLI_OK && matches_tensors)
        status = gguf_tensors_match(&matches, &parts, &config, &settings);
    json_decref(settings.config);
    return status;
}

static const layer_config *layers_of(const char *architecture, const char *edits) {
    assert_ok(translate(architecture, edits, false));
    return config.layers;
}

#define WINDOW "@.attention.sliding_window u32 9\n"
#define WIDE_HEADS "@.attention.key_length u32 64\n"

TEST(gemmas_windows_caps_and_scales_are_those_of_llama_cpp) {
    const layer_config *layers = layers_of("gemma2", WIDE_HEADS "@.block_count u32 26\n");
    assert_true(layers[0].window == 4096 && layers[1].window == 0 && layers[24].window == 4096);
    assert_true(layers[0].soft_cap == 50 && config.logit_soft_cap == 30 &&
                layers[0].scale == 0.125);
    assert_true(layers_of("gemma2", WIDE_HEADS "@.block_count u32 46\n")->scale == 0.25);
    assert_true(layers_of("gemma3", WIDE_HEADS "@.block_count u32 46\n")->scale == 0.125);
    layers =
        layers_of("gemma3", WIDE_HEADS WINDOW "@.block_count u32 62\n@.rope.freq_base f32 256\n"
                                              "@.rope.scaling.factor f32 8\n");
    assert_true(layers[0].scale == 0.25 && layers[0].soft_cap == 0 && config.logit_soft_cap == 0);
    for (int i = 0; i < 62; i++) {
        assert_int_equal(layers[i].window, i % 6 == 5 ? 0 : 9);
        assert_float_equal(layers[i].rope->frequencies[16], (i % 6 == 5 ? 1.0 / 128 : 0.01), 1e-7);
    }
    assert_int_equal(layers_of("gemma3", "")->window, 0);
    assert_int_equal(
        layers_of("gemma3", WINDOW "@.attention.sliding_window_pattern u32 1\n")->window, 0);
}

TEST(absent_keys_mean_what_they_do_to_llama_cpp) {
    const layer_config *layers = layers_of("smollm3", "@.block_count u32 9\n");
    for (int i = 0; i < 9; i++) assert_true(!layers[i].rope == (i % 4 == 3));
    assert_true(layers_of("granite", "@.logit_scale f32 8\n@.ssm.state_size u32 4\n")->scale ==
                0.25);
    assert_true(config.logit_scale == 0.125 && config.residual_scale == 1);
    assert_int_equal(layers_of("phi3", "@.attention.sliding_window u32 0\n")->window, 0);
    layers_of("qwen3moe", "@.expert_count u32 4\n@.expert_used_count u32 2\n");
    assert_true(config.experts.width == 16 && config.experts.normalized);
}

/* 30.0 / 44 * 44 is a little under 30. */
TEST(the_rotated_part_of_a_head_survives_being_a_fraction) {
    const char *edits = "@.attention.key_length u32 44\n@.rope.dimension_count u32 30\n";
    assert_int_equal(layers_of("phi3", edits)->rope->count, 15);
}

TEST(what_an_architecture_lacks_is_refused_by_name) {
    static const char *const cases[][3] = {
        {"olmo2", WINDOW, "OLMo 3"},
        {"smollm3", WINDOW, "smollm3.attention.sliding_window"},
        {"smollm3", "@.attention.rope_pattern u32[] 1|0\n", "must list 1 layers, not 2"},
        {"granite", "", "granite.logit_scale is missing"},
        {"granite", "@.logit_scale f32 8\n@.rope.scaling.finetuned bool 0\n", "turns RoPE off"},
        {"granite", "@.logit_scale f32 8\n@.expert_count u32 4\n", "granite.expert_count"},
        {"gemma3", "@.attn_logit_softcapping f32 5\n", "gemma3.attn_logit_softcapping"},
        {"phi3", "@.rope.dimension_count u32 18\n", "phi3.rope.dimension_count is 18"},
        {"phi3", "@.rope.scaling.factor f32 2\n", "linear scaling of RoPE"},
        {"phi3", "rope_factors_long.weight tensor 0 8\n", "rope_factors_short.weight must be 8"},
        {"phi3", "rope_factors_long.weight tensor 0 8\nrope_freqs.weight tensor 0 8\n", "together"},
        {"llama", "@.expert_count u32 4\n", "llama.expert_used_count is missing"},
        {"llama", "@.block_count u32 4000\n", "block_count is 4000, but there are only"},
        {"llama", "@.nextn_predict_layers u32 1\n", "leaves no layers"},
        {"llama", "@.block_count u32 2\n@.attention.head_count_kv u32[] 2|4\n", "has 2 and 4"},
        {"llama", "@.attention.head_count_kv f32[] 1.5\n", "must list whole numbers"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_not_equal(translate(cases[i][0], cases[i][1], false), PLI_OK);
        assert_error_has("x.gguf", cases[i][2]);
    }
}

#define EXPERTS                                                                                  \
    "@.expert_count u32 3\n@.expert_used_count u32 2\nblk.0.ffn_gate_inp.weight tensor 0 64 3\n" \
    "blk.0.ffn_gate.weight\nblk.0.ffn_up.weight\nblk.0.ffn_down.weight\n"                        \
    "blk.0.ffn_gate_exps.weight tensor 8 64 32 3\nblk.0.ffn_up_exps.weight tensor 8 64 32 3\n"

TEST(a_stack_of_experts_has_three_axes_and_draft_layers_are_left_out) {
    assert_ok(translate("llama", EXPERTS "blk.0.ffn_down_exps.weight tensor 8 32 64 3\n", true));
    assert_int_equal(
        translate("llama", EXPERTS "blk.0.ffn_down_exps.weight tensor 8 32 192\n", true),
        PLI_ERROR_FORMAT);
    assert_error_has("x.gguf", "[32, 192], but the metadata implies [32, 64, 3]");
    assert_ok(translate("llama",
                        "@.block_count u32 2\n@.nextn_predict_layers u32 1\n"
                        "blk.1.attn_norm.weight tensor 0 64\n",
                        true));
    assert_int_equal(config.layer_count, 1);
}

/* ---- Fix-ups ---- */

static int64_t reversed(const model_config *unused, int64_t index) {
    (void)unused;
    return 31 - index;
}
static int64_t swapped_blocks(const model_config *unused, int64_t index) {
    (void)unused;
    return index ^ 32;
}
static int64_t swapped_halves(const model_config *unused, int64_t index) {
    (void)unused;
    return index ^ 16;
}

enum { ROWS = 32, COLUMNS = 64, Q8_BLOCK = 34 };

/* The floats that a Q8_0 matrix becomes. The element at row r and column c is c - r in the file. */
static void fix_up(gguf_fixup fixup, pli_quantization wanted, float *values) {
    static int8_t blocks[ROWS * COLUMNS / 32][Q8_BLOCK];
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        blocks[i / 32][1] = 0x3C; /* a scale of 1 in f16 */
        blocks[i / 32][2 + i % 32] = (int8_t)(i % COLUMNS - i / COLUMNS);
    }
    gguf_file file = {.contents.bytes = (char *)blocks};
    gguf_tensor tensor = {.file = &file, .type = gguf_tensor_type_of(8), .bytes = sizeof blocks};
    gguf_match match = {{.rank = 2, .shape = {ROWS, COLUMNS}}, &tensor, .fixup = fixup};
    gguf_layout_choose_type(&match);
    assert_true(match.weight.quantization == wanted && gguf_layout_needs_copy(&match));
    int8_t *copy = mem_alloc(match.weight.bytes);
    assert_ok(gguf_layout_copy(&match, (char *)copy));
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        int code = i / 32 * Q8_BLOCK + 2 + i % 32;
        values[i] = wanted ? (float)copy[code] : ((float *)copy)[i];
    }
    mem_free(copy);
}

TEST(blocks_stay_quantised_only_if_they_move_whole) {
    static const struct {
        gguf_fixup fixup;
        pli_quantization result;
    } cases[] = {
        {{.row = reversed, .column = swapped_blocks}, PLI_QUANTIZATION_Q8_0},
        {{.row = reversed, .column = swapped_halves}, PLI_QUANTIZATION_NONE},
        {{.row = reversed, .column = swapped_blocks, .value = fabs}, PLI_QUANTIZATION_NONE},
    };
    static float values[ROWS * COLUMNS];
    for (int i = 0; i < COUNT_OF(cases); i++) {
        gguf_fixup fixup = cases[i].fixup;
        fix_up(fixup, cases[i].result, values);
        for (int j = 0; j < ROWS * COLUMNS; j++) {
            double stored = (double)(fixup.column(NULL, j % COLUMNS) - reversed(NULL, j / COLUMNS));
            assert_true(values[j] == (fixup.value ? fabs(stored) : stored));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gemmas_windows_caps_and_scales_are_those_of_llama_cpp),
        cmocka_unit_test(absent_keys_mean_what_they_do_to_llama_cpp),
        cmocka_unit_test(the_rotated_part_of_a_head_survives_being_a_fraction),
        cmocka_unit_test(what_an_architecture_lacks_is_refused_by_name),
        cmocka_unit_test(a_stack_of_experts_has_three_axes_and_draft_layers_are_left_out),
        cmocka_unit_test(blocks_stay_quantised_only_if_they_move_whole),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    gguf_parts_close(&parts);
    return failed;
}
