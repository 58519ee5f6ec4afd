/* A model in a host application: from memory, on the host's allocator, with an export, and within a
 * budget. */
#include "base/file.h"
#include "base/memory.h"
#include "pliant_kv.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static _Atomic int64_t host_bytes;

static void *reallocate(void *context, void *block, size_t bytes) {
    *(_Atomic int64_t *)context -= (int64_t)malloc_usable_size(block);
    void *resized = bytes ? realloc(block, bytes) : NULL;
    if (!bytes) free(block);
    *(_Atomic int64_t *)context += (int64_t)malloc_usable_size(resized);
    return resized;
}

static const pli_host_options host = {sizeof host, reallocate, (void *)&host_bytes, .threads = 3};

static pli_model_info info_of(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    return info;
}

static void assert_same_scores(pli_model *a, pli_model *b) {
    tiny_scores first = tiny_probe(a), second = tiny_probe(b);
    assert_true(first.count > 0);
    assert_memory_equal(first.logprobs, second.logprobs, first.count * sizeof(float));
}

TEST(the_host_gives_memory_and_threads) {
    const char *folder = tiny_model_write((tiny_model){0});
    int64_t before = host_bytes;
    pli_model *model = pli_model_load(
        folder,
        &(pli_model_options){.size = sizeof(pli_model_options),
                             .compile = &(pli_compile_options){
                                 sizeof(pli_compile_options), .backend = PLI_BACKEND_INTERPRETER}});
    tiny_probe(model);
    pli_model_info info = info_of(model);
    assert_int_equal(info.threads, 3);
    assert_true(host_bytes - before > info.weight_bytes + info.scratch_bytes + (1 << 20));
    pli_model_free(model);
    assert_int_equal(host_bytes, before);
    assert_int_equal(pli_host_set(NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("the allocator cannot change");
}

TEST(the_host_is_not_asked_for_a_whole_budget_at_once) {
    enum { BUDGET = 64 << 20, TOKENS = 32, CALLS = 20 };
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[n,1,1]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance(kv, x, 0, NULL);
    pli_output(g, "y", pli_kv_attention(kv, "layer", x, x, x, NULL));
    pli_program *program = pli_compile(
        g, &(pli_compile_options){sizeof(pli_compile_options), .backend = PLI_BACKEND_INTERPRETER});
    pli_runner *runner = pli_runner_new(NULL);
    pli_kv_cache *cache =
        pli_kv_cache_new(&(pli_kv_cache_options){.size = sizeof(pli_kv_cache_options), .rows = 1});
    assert_ok(pli_kv_cache_set_budget(cache, BUDGET));
    const int64_t before = host_bytes;
    pli_tensor input = {(float[TOKENS]){0}, PLI_F32, 3, (int64_t[]){TOKENS, 1, 1}, NULL}, result;
    for (int call = 0; call < CALLS; call++) {
        assert_ok(pli_kv_cache_run(cache, &(pli_kv_call){sizeof(pli_kv_call), .tokens = TOKENS},
                                   runner, program, 1, &input, 1, &result));
        pli_tensor_free(&result);
    }
    assert_true(host_bytes - before < BUDGET / 2);
    pli_kv_cache_free(cache);
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(g);
}

TEST(a_host_that_forbids_writing_gets_no_download_and_no_folder) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    pli_host_options strict = host;
    strict.no_disk_writes = true;
    assert_ok(pli_host_set(&strict));
    const char *folder = testing_folder();
    setenv("HF_HUB_CACHE", folder, 1);
    setenv("HF_ENDPOINT", "no address", 1);
    assert_null(pli_hub_resolve("some/model", NULL));
    assert_error_has("the application forbids downloads");
    assert_int_equal(pli_model_save(model, tiny_path(folder, "saved")), PLI_ERROR_IO);
    assert_error_has("forbids writing");
    assert_int_equal(remove(folder), 0);
    assert_ok(pli_host_set(&host));
    pli_model_free(model);
}

TEST(a_model_loads_from_memory) {
    static const char *const names[] = {"config.json", "tokenizer.json",
                                        "model.safetensors.index.json", "part-0.safetensors",
                                        "part-1.safetensors"};
    const char *folder = tiny_model_write((tiny_model){.sharded = true});
    text_buffer contents[COUNT_OF(names)] = {0};
    pli_file files[COUNT_OF(names)];
    for (int i = 0; i < COUNT_OF(names); i++) {
        assert_ok(file_read(tiny_path(folder, names[i]), &contents[i]));
        files[i] = (pli_file){names[i], contents[i].bytes, contents[i].length};
    }
    pli_compile_options compile = {.size = sizeof compile, .backend = PLI_BACKEND_INTERPRETER};
    pli_model_options options = {.size = sizeof options,
                                 .compile = &compile,
                                 .files = files,
                                 .file_count = COUNT_OF(files) - 1};
    assert_null(pli_model_load(folder, &options));
    assert_error_has("part-1.safetensors is not among the files in memory");
    options.file_count++;
    files[3].length--;
    assert_null(pli_model_load("mine", &options));
    assert_error_has("mine/part-0.safetensors is truncated");
    files[3].length++;
    pli_model *held = pli_model_load("mine", &options), *opened = tiny_model_open(folder);
    assert_made(held);
    for (int i = 0; i < COUNT_OF(names); i++) text_free(&contents[i]);
    assert_made(pli_model_tokenizer(held));
    assert_same_scores(held, opened);
    assert_int_equal(pli_model_save(held, testing_folder()), PLI_ERROR_UNSUPPORTED);
    pli_model_free(held);
    pli_model_free(opened);
}

static pli_status try_export(tiny_model spec, const char *path) {
    pli_model *model = tiny_model_open(tiny_model_write(spec));
    pli_status status = pli_model_use_program(model, pli_program_load(path));
    pli_model_free(model);
    return status;
}

TEST(an_export_suits_one_configuration) {
    const char *folder = tiny_model_write((tiny_model){0}), *saved = testing_folder();
    const char *path = testing_write(testing_folder(), "model.so", "", 0);
    pli_model *compiled = pli_model_load(folder, NULL);
    assert_ok(pli_model_export(compiled, path, NULL));
    assert_ok(pli_model_save(compiled, saved));
    pli_model *deployed = pli_model_load(saved, NULL);
    pli_program *program = pli_program_load(path);
    /* Exports are matched by this, so it must stay what the first release wrote. */
    assert_string_equal(pli_program_label(program),
                        "language model 1: llama with f32 weights, a tied head, f32 cache and the "
                        "configuration de34f4c719d3dc45");
    assert_ok(pli_model_use_program(deployed, program));
    int64_t compiles = pli_compile_count();
    assert_same_scores(compiled, deployed);
    assert_int_equal(pli_compile_count(), compiles + 1);

    assert_int_equal(try_export((tiny_model){.config = "{\"rms_norm_eps\": 0.5}"}, path),
                     PLI_ERROR_ARGUMENT);
    assert_error_has("the program is for another model");
    assert_int_equal(try_export((tiny_model){.dtype = PLI_BF16}, path), PLI_ERROR_ARGUMENT);
    assert_error_has("f32 weights", "bf16 weights");
    assert_int_equal(try_export((tiny_model){0}, tiny_path(folder, "config.json")),
                     PLI_ERROR_FORMAT);
    assert_error_has("config.json is not an exported program");
    assert_ok(pli_model_add_adapter(compiled, NULL));
    assert_int_equal(pli_model_export(compiled, path, NULL), PLI_ERROR_UNSUPPORTED);
    pli_model_free(compiled);
    pli_model_free(deployed);
}

static pli_memory_need need_of(pli_model *model, int64_t rows, int64_t length) {
    pli_memory_need need = {.size = sizeof need};
    assert_ok(pli_model_memory(model, &(pli_model_sizes){sizeof(pli_model_sizes), rows, length, 0},
                               &need));
    return need;
}

TEST(the_memory_of_a_model_is_what_generating_takes) {
    const char *folder = tiny_model_write((tiny_model){0});
    static const int lengths[] = {20, 64, 120};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        pli_model *model = tiny_model_open(folder);
        pli_data *data = tiny_records(1, &lengths[i]);
        pli_generate_options options = {.size = sizeof options, .max_tokens = PLI_SET(1)};
        assert_ok(pli_generate(model, data, &options, NULL));
        pli_model_info info = info_of(model);
        pli_memory_need need = need_of(model, 1, lengths[i]);
        assert_in_range(need.scratch, info.scratch_bytes * 95 / 100,
                        info.scratch_bytes * 105 / 100);
        /* Two layers of keys and values, with one head of 6, and a page that is no row's. */
        assert_int_equal(need.states - info.weight_bytes,
                         ((lengths[i] + 31) / 32 + 1) * 32 * 2 * 2 * 6 * 4);
        pli_data_free(data);
        pli_model_free(model);
    }
}

TEST(a_budget_gives_the_longest_sequence_or_the_largest_batch) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    int64_t budget = need_of(model, 3, 50).total;
    pli_model_sizes sizes = {.size = sizeof sizes, .rows = 3};
    assert_ok(pli_model_fit(model, budget, &sizes));
    assert_int_equal(sizes.length, 50);
    sizes.rows = 0;
    assert_ok(pli_model_fit(model, budget - 1, &sizes));
    assert_int_equal(sizes.rows, 2);
    assert_int_equal(pli_model_fit(model, budget, &sizes), PLI_ERROR_ARGUMENT);
    sizes.length = 0;
    assert_int_equal(pli_model_fit(model, 1000, &sizes), PLI_ERROR_ARGUMENT);
    assert_error_has("nothing fits in 1000 bytes");
    assert_ok(pli_model_fit(model, INT64_MAX, &sizes));
    assert_int_equal(sizes.length, info_of(model).context);
    pli_model_free(model);
}

int main(void) {
    if (pli_host_set(&host) != PLI_OK) return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_host_gives_memory_and_threads),
        cmocka_unit_test(the_host_is_not_asked_for_a_whole_budget_at_once),
        cmocka_unit_test(a_host_that_forbids_writing_gets_no_download_and_no_folder),
        cmocka_unit_test(a_model_loads_from_memory),
        cmocka_unit_test(an_export_suits_one_configuration),
        cmocka_unit_test(the_memory_of_a_model_is_what_generating_takes),
        cmocka_unit_test(a_budget_gives_the_longest_sequence_or_the_largest_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
