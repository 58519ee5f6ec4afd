/* Models of the shapes in bench/shapes: their folders, their arithmetic, and requests to them. */
#include "bench.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "lm/model.h"

#include <ftw.h>
#include <stdlib.h>
#include <sys/stat.h>

static void write_config(const char *folder, const char *shape, int depth) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.json", BENCH_SHAPES, shape);
    json_error_t error;
    json_t *config = json_load_file(path, 0, &error);
    must(config || !pli_fail(PLI_ERROR_ARGUMENT, "the shape %s: %s", shape, error.text));
    json_t *layers = json_object_get(config, "num_hidden_layers");
    if (!layers) layers = json_object_get(config, "n_layer");
    json_integer_set(layers, depth * json_integer_value(layers));
    snprintf(path, sizeof path, "%s/config.json", folder);
    must((mkdir(folder, 0700) == 0 && json_dump_file(config, path, 0) == 0) ||
         !file_fail("write", path));
    json_decref(config);
}

void model_folder_new(model_folder *folder, const char *shape, int depth) {
    char source[sizeof folder->path + sizeof "/shape"];
    file_temporary_pattern(folder->path, sizeof folder->path);
    must(mkdtemp(folder->path) || !file_fail("make", folder->path));
    snprintf(source, sizeof source, "%s/shape", folder->path);
    write_config(source, shape, depth);
    pli_model_options options = {.size = sizeof options, .weights = PLI_BF16, .from_scratch = true};
    pli_model *model = pli_model_load(source, &options);
    must(model && !pli_model_save(model, folder->path));

    const model_config *config = &model->config;
    int mlp_matrices = config->family->modules->gate ? 3 : 2;
    folder->width = config->width;
    folder->layers = config->layer_count;
    folder->query_width = config->heads * config->head_size;
    folder->kv_width = config->kv_heads * config->head_size;
    folder->vocabulary = config->vocabulary;
    folder->layer_weights =
        (double)folder->layers * folder->width *
        (2 * folder->query_width + 2 * folder->kv_width + mlp_matrices * config->mlp_width);
    pli_model_free(model);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void model_folder_remove(const model_folder *folder) {
    must(nftw(folder->path, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0 ||
         !file_fail("remove", folder->path));
}

pli_model *model_load(const model_folder *folder, int weights, int threads) {
    pli_model_options options = {.size = sizeof options,
                                 .weights = precisions[weights].dtype,
                                 .quantization = weights == INT8 ? PLI_QUANTIZATION_INT8
                                                                 : PLI_QUANTIZATION_NONE,
                                 .threads = threads};
    pli_model *model = pli_model_load(folder->path, &options);
    must(model);
    return model;
}

double forward_flops(const model_folder *folder, double depth, double logits_share) {
    /* After the last layer's keys and values, only the tokens that need logits need anything. */
    double layer = 2 * folder->layer_weights / folder->layers + 4.0 * folder->query_width * depth,
           for_all = 4.0 * folder->width * folder->kv_width;
    return (folder->layers - 1) * layer + for_all +
           (layer - for_all + 2.0 * folder->vocabulary * folder->width) * logits_share;
}

double weight_bytes(const model_folder *folder, int weights) {
    return (folder->layer_weights + (double)folder->vocabulary * folder->width) *
           precisions[weights].weight_bytes;
}

double cache_bytes(const model_folder *folder, int weights, double tokens) {
    return 2.0 * folder->layers * folder->kv_width * tokens * precisions[weights].cache_bytes;
}

int32_t *random_ids(const model_folder *folder, int seed, int count) {
    int32_t *ids = mem_zeroed((size_t)count, sizeof *ids);
    must(ids);
    for (int i = 0; i < count; i++)
        ids[i] = (int32_t)((uint64_t)random_bits(seed, i) % (uint64_t)folder->vocabulary);
    return ids;
}

static pli_generator_info info_of(const pli_generator *generator) {
    pli_generator_info info = {.size = sizeof info};
    must(!pli_generator_get_info(generator, &info));
    return info;
}

pli_throughput generate(pli_generator *generator, const model_folder *folder, requests wanted) {
    pli_request_options options = {.size = sizeof options,
                                   .max_tokens = PLI_SET(wanted.steps + 1),
                                   .temperature = PLI_SET(0),
                                   .ignore_eos = true};
    pli_generator_info before = info_of(generator), now;
    for (int row = 0; row < wanted.rows; row++) {
        int count = wanted.shortest + row * wanted.longer;
        int32_t *ids = random_ids(folder, row, count);
        must(!pli_generator_submit(generator, ids, (size_t)count, &options, NULL));
        mem_free(ids);
    }
    do {
        must(!pli_generator_step(generator));
        for (const pli_request_update *news; (news = pli_generator_next_update(generator));)
            must(!news->error || !pli_fail(news->status, "%s", news->error));
        now = info_of(generator);
    } while (now.running || now.waiting);
    return (pli_throughput){.prefill_tokens = now.prefill_tokens - before.prefill_tokens,
                            .decode_tokens = now.decode_tokens - before.decode_tokens,
                            .prefill_seconds = now.prefill_seconds - before.prefill_seconds,
                            .decode_seconds = now.decode_seconds - before.decode_seconds};
}
