/* The ways in which a folder can hold one model, and the ways in which it can be wrong. */
#include "base/file.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

static text_buffer warnings;

static void keep_warning(void *context, pli_log_level level, const char *message) {
    if (level == PLI_LOG_WARNING) text_add(context, message);
}

static tiny_scores scores_of(const char *folder) {
    text_truncate(&warnings, 0);
    pli_model *model = tiny_model_interpret(folder);
    assert_made(model);
    tiny_scores scores = tiny_score(model, tiny_records(TINY_LENGTHS(9)), 0, 0);
    assert_int_equal(scores.count, 8);
    pli_model_free(model);
    return scores;
}

static void assert_same_model(const char *folder, tiny_model usual) {
    tiny_scores wanted = scores_of(tiny_model_write(usual)), found = scores_of(folder);
    assert_memory_equal(found.logprobs, wanted.logprobs, sizeof found.logprobs);
}

static void assert_refused(const char *folder, const char *message) {
    int64_t compiles = pli_compile_count();
    assert_null(pli_model_load(folder, NULL));
    assert_error_has(folder, message);
    assert_int_equal(pli_compile_count(), compiles);
}

TEST(gpt2_names_may_lack_their_prefix) {
    tiny_model bare = {.family = "gpt2", .bare_names = true, .mask_buffers = true};
    assert_same_model(tiny_model_write(bare), (tiny_model){.family = "gpt2"});
    assert_string_equal(text_string(&warnings), "");
    tiny_model lacking = {.family = "gpt2", .omitted = "transformer.h.1.attn.c_attn.bias"};
    assert_refused(tiny_model_write(lacking), lacking.omitted);
}

/* As in the hub's cache, where a snapshot's files are links. */
TEST(files_may_be_links_and_paths_have_spaces_and_accents) {
    static const char *const names[] = {"config.json", "tokenizer.json", "part-0.safetensors",
                                        "part-1.safetensors", "model.safetensors.index.json"};
    const char *blobs = tiny_model_write((tiny_model){.sharded = true}), *links = testing_folder();
    char path[PATH_MAX];
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        snprintf(path, sizeof path, "..%s/%s", strrchr(blobs, '/'), names[i]);
        assert_int_equal(symlink(path, tiny_path(links, names[i])), 0);
    }
    snprintf(path, sizeof path, "%s/mon modèle [1] 100%%", testing_folder());
    assert_int_equal(symlink(links, path), 0);
    assert_same_model(path, (tiny_model){0});
    assert_int_equal(unlink(tiny_path(blobs, "part-1.safetensors")), 0);
    assert_refused(path, "part-1.safetensors");
}

TEST(the_index_decides_which_files_count) {
    const char *folder = tiny_model_write((tiny_model){.sharded = true});
    testing_write(folder, "part-2.safetensors", "stray", 5);
    assert_same_model(folder, (tiny_model){0});
    assert_int_equal(unlink(tiny_path(folder, "part-1.safetensors")), 0);
    assert_refused(folder, "part-1.safetensors");

    static const char *const indexes[][2] = {
        {"{\"weight_map\": {\"w\": \"../part-0.safetensors\"}}", "not a file in the folder"},
        {"{\"weight_map\": {\"w\": \"/part-0.safetensors\"}}", "not a file in the folder"},
        {"{\"weight_map\": {\"w\": \"part-0.safetensors\"}}", "the weights lack the tensor"},
        {"{}", "weight_map is missing"},
    };
    for (size_t i = 0; i < sizeof indexes / sizeof *indexes; i++) {
        testing_write(folder, "model.safetensors.index.json", indexes[i][0], strlen(indexes[i][0]));
        assert_refused(folder, indexes[i][1]);
    }
}

static void move_file(const char *from, const char *name, const char *to, const char *new_name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", from, name);
    assert_int_equal(rename(path, tiny_path(to, new_name)), 0);
}

static const tiny_model rounded = {.dtype = PLI_BF16};

TEST(a_single_file_wins_over_a_stale_index) {
    const char *folder = tiny_model_write((tiny_model){.sharded = true});
    assert_int_equal(symlink("gone", tiny_path(folder, "model.safetensors")), 0);
    assert_same_model(folder, (tiny_model){0});
    move_file(tiny_model_write(rounded), "model.safetensors", folder, "model.safetensors");
    assert_same_model(folder, rounded);
    assert_int_equal(unlink(tiny_path(folder, "part-1.safetensors")), 0);
    assert_same_model(folder, rounded);
}

TEST(all_tensors_of_the_shards_count_and_the_later_file_wins) {
    const char *folder = tiny_model_write((tiny_model){.sharded = true});
    move_file(tiny_model_write(rounded), "model.safetensors", folder, "z.safetensors");
    const char *index =
        "{\"weight_map\": {\"a\": \"z.safetensors\", \"b\": \"part-0.safetensors\"}}";
    testing_write(folder, "model.safetensors.index.json", index, strlen(index));
    assert_same_model(folder, rounded);
}

TEST(the_configuration_may_name_the_weights) {
    const char *folder =
        tiny_model_write((tiny_model){.config = "{\"transformers_weights\": \"b.safetensors\"}"});
    assert_refused(folder, "b.safetensors");
    move_file(tiny_model_write(rounded), "model.safetensors", folder, "b.safetensors");
    assert_same_model(folder, rounded);
    const char *saved = testing_folder();
    pli_model *model = tiny_model_open(folder);
    assert_ok(pli_model_save(model, saved));
    pli_model_free(model);
    assert_same_model(saved, rounded);
    assert_refused(tiny_model_write(
                       (tiny_model){.config = "{\"transformers_weights\": \"../b.safetensors\"}"}),
                   "transformers_weights must be");
}

TEST(a_layer_is_not_run_without_a_part_of_it) {
    static const char *const names[] = {"model.layers.1.self_attn.q_proj.bias", "lm_head.bias",
                                        "model.layers.0.mlp.up_proj.lora_A.weight",
                                        "v_head.summary.weight"};
    const char *folder = tiny_model_write((tiny_model){.head = TINY_HEAD_OWN});
    const char *index = "{\"weight_map\": {\"a\": \"a.safetensors\", \"b\": \"b.safetensors\"}}";
    move_file(folder, "model.safetensors", folder, "a.safetensors");
    testing_write(folder, "model.safetensors.index.json", index, strlen(index));
    for (int i = 0; i < 4; i++) {
        pli_tensor extra = {.data = &(float){1}, .dtype = PLI_F32};
        assert_ok(pli_tensor_file_write(tiny_path(folder, "b.safetensors"), 1, names + i, &extra));
        if (i < 3) assert_refused(folder, names[i]);
    }
    assert_same_model(folder, (tiny_model){.head = TINY_HEAD_OWN});
}

TEST(misaligned_weights_are_read_exactly) {
    const char *folder = tiny_model_write((tiny_model){0});
    text_buffer aligned = {0}, shifted = {0};
    assert_ok(file_read(tiny_path(folder, "model.safetensors"), &aligned));
    uint64_t header;
    memcpy(&header, aligned.bytes, sizeof header);
    text_append(&shifted, &(uint64_t){header + 1}, sizeof header);
    text_append(&shifted, aligned.bytes + sizeof header, header);
    text_add(&shifted, " ");
    size_t data = sizeof header + header;
    text_append(&shifted, aligned.bytes + data, aligned.length - data);
    testing_write(folder, "model.safetensors", shifted.bytes, shifted.length);
    assert_same_model(folder, (tiny_model){0});
    text_free(&aligned);
    text_free(&shifted);
}

static pli_model_info info_of(tiny_model spec) {
    pli_model *model = tiny_model_interpret(tiny_model_write(spec));
    pli_model_info info = {.size = sizeof info};
    assert_made(model);
    assert_ok(pli_model_get_info(model, &info));
    pli_model_free(model);
    return info;
}

TEST(tied_weights_are_one_tensor_however_they_were_saved) {
    assert_same_model(tiny_model_write((tiny_model){.head = TINY_HEAD_COPY}), (tiny_model){0});
    assert_same_model(tiny_model_write((tiny_model){.head = TINY_HEAD_ONLY}), (tiny_model){0});
    assert_int_equal(info_of((tiny_model){.head = TINY_HEAD_COPY}).weight_bytes,
                     info_of((tiny_model){0}).weight_bytes);

    tiny_model differing = {.head = TINY_HEAD_OWN, .config = "{\"tie_word_embeddings\": true}"};
    assert_same_model(tiny_model_write(differing), (tiny_model){.head = TINY_HEAD_OWN});
    assert_refused(tiny_model_write((tiny_model){.config = "{\"tie_word_embeddings\": false}"}),
                   "lm_head.weight");
}

TEST(the_cache_follows_the_stored_dtype) {
    pli_model_info half = info_of((tiny_model){.dtype = PLI_BF16});
    assert_true(half.weights == PLI_BF16 && half.kv == PLI_BF16);
    assert_int_equal(half.parameters, 32 * 12 + 12 + 2 * (2 * 12 + 12 * (36 + 3 * 20)));
    assert_int_equal(info_of((tiny_model){.dtype = PLI_F64}).weights, PLI_F32);
    assert_refused(tiny_model_write((tiny_model){.dtype = PLI_I32}), "must be floating-point");
}

TEST(weights_are_checked_against_the_configuration) {
    assert_refused(tiny_model_write((tiny_model){.config = "{\"intermediate_size\": 24}"}),
                   "model.layers.0.mlp.gate_proj.weight is f32[20,12], but config.json implies "
                   "the shape f32[24,12]");
    assert_refused(tiny_model_write((tiny_model){.config = "{\"num_hidden_layers\": 3}"}),
                   "model.layers.2.input_layernorm.weight");
    scores_of(tiny_model_write((tiny_model){.config = "{\"num_hidden_layers\": 1}"}));
    assert_text_has(text_string(&warnings), "no use for 9 of the tensors", "model.layers.1.");
}

TEST(other_kinds_of_weights_get_advice) {
    const char *folder = tiny_model_write((tiny_model){0});
    assert_int_equal(unlink(tiny_path(folder, "model.safetensors")), 0);
    assert_refused(folder, "neither model.safetensors nor");
    testing_write(folder, "pytorch_model.bin", "", 0);
    assert_refused(folder, "save_pretrained");

    folder = testing_folder();
    assert_refused(folder, "config.json");
    testing_write(folder, "tiny-q4.gguf", "", 0);
    assert_refused(folder, "give the path of the .gguf file");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gpt2_names_may_lack_their_prefix),
        cmocka_unit_test(files_may_be_links_and_paths_have_spaces_and_accents),
        cmocka_unit_test(the_index_decides_which_files_count),
        cmocka_unit_test(a_single_file_wins_over_a_stale_index),
        cmocka_unit_test(all_tensors_of_the_shards_count_and_the_later_file_wins),
        cmocka_unit_test(the_configuration_may_name_the_weights),
        cmocka_unit_test(a_layer_is_not_run_without_a_part_of_it),
        cmocka_unit_test(misaligned_weights_are_read_exactly),
        cmocka_unit_test(tied_weights_are_one_tensor_however_they_were_saved),
        cmocka_unit_test(the_cache_follows_the_stored_dtype),
        cmocka_unit_test(weights_are_checked_against_the_configuration),
        cmocka_unit_test(other_kinds_of_weights_get_advice),
    };
    pli_set_log_callback(keep_warning, &warnings);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    text_free(&warnings);
    return failed;
}
