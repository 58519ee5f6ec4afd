/* pli_convert: the same bits afterwards, damage that is noticed, and folders that come to no harm.
 */
#include "base/file.h"
#include "base/tensor.h"
#include "lm/load/packed_file.h"
#include "lm/precision_fixtures.h"

#include <dirent.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *wide, *tiny;

static pli_status convert_to(const char *source, const char *folder, pli_model_options options) {
    options.size = sizeof options;
    return pli_convert(source, folder, &options);
}

static const char *converted(const char *source, pli_model_options options) {
    const char *folder = testing_folder();
    assert_ok(convert_to(source, folder, options));
    return folder;
}

static int entries_of(const char *folder) {
    int count = -2;
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

static bool holds(const char *folder, const char *name) {
    return access(tiny_path(folder, name), F_OK) == 0;
}

TEST(a_converted_model_has_the_same_bits) {
    const char *sources[] = {wide, tiny,
                             tiny_model_write((tiny_model){.family = "gpt2", .dtype = PLI_F16})};
    const pli_model_options formats[] = {{INT8}, {INT4}, {.weights = PLI_BF16}};
    for (int i = 0; i < COUNT_OF(sources); i++)
        for (int j = 0; j < COUNT_OF(formats); j++) {
            pli_model_options options = formats[j];
            const char *folder = converted(sources[i], options);
            assert_int_equal(holds(folder, "model.safetensors"), !options.quantization);
            for (; options.compute <= PLI_COMPUTE_F32; options.compute++) {
                tiny_scores wanted = last_probe(load(sources[i], options));
                pli_model *model = load(folder, WITH(.compute = options.compute));
                assert_made(pli_model_tokenizer(model));
                assert_same_bits(last_probe(model), wanted);
                assert_same_bits(last_probe(load(folder, options)), wanted);
            }
        }
}

TEST(each_format_is_kept_across_parts) {
    for (pli_quantization type = 1; pli_quantization_name(type); type++) {
        const char *folder = converted(wide, WITH(INT8));
        pli_model *model = load_quantized(wide, type, WITH(0));
        assert_ok(packed_file_write(&model->weights, folder, 100000));
        assert_true(holds(folder, "packed-2.safetensors"));
        assert_same_bits(last_probe(load(folder, WITH(0))), last_probe(model));
        assert_int_equal(remove(tiny_path(folder, "packed-2.safetensors")), 0);
        assert_null(try_to_load(folder, WITH(0)));
        assert_error_has("packed-2.safetensors");
    }
}

TEST(other_weights_are_made_from_the_packed_ones) {
    const char *folder = converted(wide, WITH(INT8));
    pli_model *decoded = load(folder, WITH(.weights = PLI_F32));
    assert_int_equal(info_of(decoded).quantization, PLI_QUANTIZATION_NONE);
    tiny_scores plain = last_probe(decoded);
    tiny_scores packed = last_probe(load(folder, WITH(.compute = PLI_COMPUTE_F32, .kv = PLI_F32)));
    assert_true(tiny_difference(&plain, &packed) < 2e-5);
    pli_model *smaller = load(folder, WITH(INT4));
    assert_int_equal(info_of(smaller).quantization, PLI_QUANTIZATION_INT4);
    pli_model_free(smaller);
}

/* Adds to one i64 word of a tensor in the file, and expects the model to be refused. */
static void assert_notices(const char *name, int word, int64_t change, pli_status status,
                           const char *message) {
    const char *folder = converted(tiny, WITH(INT4));
    text_buffer bytes = {0};
    pli_tensor view;
    assert_ok(file_read(tiny_path(folder, PACKED_FIRST_PART), &bytes));
    pli_tensor_file *file = pli_tensor_file_open_bytes("part", bytes.bytes, bytes.length);
    assert_ok(pli_tensor_file_get(file, name, &view));
    int64_t value = scalar_load(view.data, PLI_I64, word).integer;
    scalar_store(view.data, PLI_I64, word, (scalar){.integer = value + change});
    testing_write(folder, PACKED_FIRST_PART, bytes.bytes, bytes.length);
    pli_tensor_file_free(file);
    text_free(&bytes);
    assert_null(try_to_load(folder, WITH(0)));
    assert_int_equal(pli_last_status(), status);
    assert_error_has(PACKED_FIRST_PART, message);
}

#define MATRIX "model.layers.1.mlp.up_proj.weight"

TEST(damage_and_later_versions_are_refused_by_name) {
    assert_notices(MATRIX, 9, 1, PLI_ERROR_FORMAT, "checksum of " MATRIX);
    assert_notices("model.norm.weight", 0, 1, PLI_ERROR_FORMAT, "checksum of model.norm.weight");
    assert_notices("pliant/version", 0, 1, PLI_ERROR_UNSUPPORTED, "it has version 2");
    assert_notices("pliant/parts", 0, -1, PLI_ERROR_FORMAT, "pliant/parts");
    assert_notices("pliant/weight/" MATRIX, 1, 1, PLI_ERROR_FORMAT, "checksum of " MATRIX);
    assert_notices("pliant/weight/" MATRIX, 1, 500, PLI_ERROR_UNSUPPORTED, "quantization 502");
    assert_notices("pliant/weight/" MATRIX, 2, 1, PLI_ERROR_FORMAT, "config.json implies");
    assert_notices("pliant/weight/" MATRIX, 4, 1 << 20, PLI_ERROR_FORMAT, MATRIX);
    const char *folder = converted(tiny, WITH(INT4));
    assert_int_equal(truncate(tiny_path(folder, PACKED_FIRST_PART), 9000), 0);
    assert_null(try_to_load(folder, WITH(0)));
    assert_error_has(PACKED_FIRST_PART " is truncated");
}

/* Written by the first release that had the format, and never to be written again. */
TEST(version_1_loads) {
    pli_model_options exact = {.compute = PLI_COMPUTE_F32, .kv = PLI_F32};
    tiny_scores scores = last_probe(load(TEST_DATA "/converted/version1", exact));
    assert_float_equal(scores.logprobs[3], -2.74483919, 1e-4);
    assert_float_equal(scores.logprobs[16], -5.10106182, 1e-4);
}

TEST(no_folder_is_harmed) {
    const char *parent = testing_folder();
    const char *file = testing_write(parent, "notes.txt", "mine", 4);
    assert_int_equal(convert_to(tiny, parent, WITH(INT4)), PLI_ERROR_ARGUMENT);
    assert_error_has("already holds notes.txt");
    assert_int_equal(convert_to(tiny, file, WITH(INT4)), PLI_ERROR_IO);
    assert_int_equal(convert_to(tiny, tiny, WITH(INT4)), PLI_ERROR_ARGUMENT);
    char out[PATH_MAX];
    snprintf(out, sizeof out, "%s/new/", parent);
    assert_int_not_equal(convert_to(testing_folder(), out, WITH(INT4)), PLI_OK);
    assert_int_equal(entries_of(parent), 1);
    assert_ok(convert_to(tiny, out, WITH(INT4)));
    assert_true(entries_of(parent) == 2 && entries_of(out) == 3);

    struct stat about;
    mode_t mask = umask(0);
    umask(mask);
    assert_true(stat(out, &about) == 0 && (about.st_mode & 0777) == (0777 & ~mask));
}

TEST(a_failure_leaves_nothing) {
    for (int is_new = 0; is_new < 2; is_new++) {
        const char *parent = testing_folder();
        char out[PATH_MAX];
        snprintf(out, sizeof out, "%s%s", parent, is_new ? "/new" : "");
        int failures = 0;
        for (int64_t allocations = 0;; allocations += 7, failures++) {
            mem_fail_after(allocations);
            pli_status status = convert_to(tiny, out, WITH(INT4));
            mem_fail_after(-1);
            if (status == PLI_OK) break;
            assert_int_equal(entries_of(parent), 0);
        }
        assert_true(failures > 10);
        assert_same_bits(last_probe(load(out, WITH(0))), last_probe(load(tiny, WITH(INT4))));
    }
}

TEST(an_adapter_is_not_dropped) {
    const char *folder = testing_folder();
    pli_model *model = load(tiny, WITH(0));
    assert_ok(pli_model_add_adapter(model, NULL));
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    assert_int_equal(convert_to(folder, testing_folder(), WITH(INT4)), PLI_ERROR_UNSUPPORTED);
    assert_error_has("is an adapter");
}

int main(void) {
    wide = write_wide_model();
    tiny = tiny_model_write((tiny_model){.dtype = PLI_BF16});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_converted_model_has_the_same_bits),
        cmocka_unit_test(each_format_is_kept_across_parts),
        cmocka_unit_test(other_weights_are_made_from_the_packed_ones),
        cmocka_unit_test(damage_and_later_versions_are_refused_by_name),
        cmocka_unit_test(version_1_loads),
        cmocka_unit_test(no_folder_is_harmed),
        cmocka_unit_test(a_failure_leaves_nothing),
        cmocka_unit_test(an_adapter_is_not_dropped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
