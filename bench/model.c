/* The models that are measured: their files, and requests to them. */
#include "bench.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"

#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char scratch[PATH_MAX / 2];

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_scratch(void) {
    if (nftw(scratch, remove_entry, 4, FTW_DEPTH | FTW_PHYS) != 0) perror(scratch);
}

const char *scratch_folder(void) {
    if (*scratch) return scratch;
    file_temporary_pattern(scratch, sizeof scratch);
    must(mkdtemp(scratch) || !file_fail("make", scratch));
    atexit(remove_scratch);
    return scratch;
}

static json_t *read_shape(const char *shape, int depth) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.json", BENCH_SHAPES, shape);
    json_error_t error;
    json_t *config = json_load_file(path, 0, &error);
    must(config || !pli_fail(PLI_ERROR_ARGUMENT, "the shape %s: %s", shape, error.text));
    json_t *layers = json_object_get(config, "num_hidden_layers");
    if (!layers) layers = json_object_get(config, "n_layer");
    json_integer_set(layers, depth * json_integer_value(layers));
    return config;
}

/* The weights are bf16, so that every precision starts from the same numbers. */
static void write_folder(const char *folder, const json_t *shape) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/config.json", scratch_folder());
    must(json_dump_file(shape, path, 0) == 0 || !file_fail("write", path));
    pli_model_options options = {.size = sizeof options, .weights = PLI_BF16, .from_scratch = true};
    pli_model *model = pli_model_load(scratch_folder(), &options);
    must(model && !pli_model_save(model, folder));
    pli_model_free(model);
}

model_source model_prepare(const bench_options *options, const char *usual_shape, int depth,
                           const precision *kind) {
    model_source source = {.kind = *kind, .compute = options->compute, .threads = options->threads};
    const char *name = options->shape ? options->shape : usual_shape;
    snprintf(source.label, sizeof source.label, "%s, %s%s", options->model ? options->model : name,
             *kind->name ? kind->name : "as stored",
             options->compute == PLI_COMPUTE_F32    ? ", compute f32"
             : options->compute == PLI_COMPUTE_BF16 ? ", compute bf16"
                                                    : "");
    if (options->model) {
        must(!kind->from_gguf ||
             !pli_fail(PLI_ERROR_ARGUMENT, "%s is for shapes, and not for --model", kind->name));
        snprintf(source.path, sizeof source.path, "%s", options->model);
        return source;
    }
    json_t *shape = read_shape(name, depth);
    snprintf(source.path, sizeof source.path, kind->from_gguf ? "%s/%s-%d-%s.gguf" : "%s/%s-%d",
             scratch_folder(), name, depth, kind->name);
    bool missing = access(source.path, F_OK) != 0;
    if (missing && kind->from_gguf) random_gguf_write(source.path, shape, kind);
    if (missing && !kind->from_gguf) write_folder(source.path, shape);
    json_decref(shape);
    return source;
}

pli_model *model_load(const model_source *source) {
    const precision *kind = &source->kind;
    pli_model_options options = {.size = sizeof options,
                                 .weights = kind->dtype,
                                 .quantization =
                                     kind->from_gguf ? PLI_QUANTIZATION_NONE : kind->quantization,
                                 .compute = source->compute,
                                 .threads = source->threads};
    pli_model *model = pli_model_load(source->path, &options);
    must(model);
    return model;
}

arithmetic_ceiling model_ceiling(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    must(!pli_model_get_info(model, &info));
    return ceiling_for(info.compute);
}

int32_t *random_ids(const model_sizes *sizes, int seed, int count) {
    int32_t *ids = mem_zeroed((size_t)count, sizeof *ids);
    must(ids);
    for (int i = 0; i < count; i++)
        ids[i] = (int32_t)((uint64_t)random_bits(seed, i) % (uint64_t)sizes->vocabulary);
    return ids;
}

pli_data *random_records(const model_sizes *sizes, int count, const int *lengths) {
    pli_data *data = pli_data_new();
    for (int i = 0; i < count; i++) {
        int32_t *ids = random_ids(sizes, i, lengths[i]);
        must(!pli_data_add_ids(data, ids, (size_t)lengths[i]));
        mem_free(ids);
    }
    return data;
}

static pli_generator_info info_of(const pli_generator *generator) {
    pli_generator_info info = {.size = sizeof info};
    must(!pli_generator_get_info(generator, &info));
    return info;
}

pli_throughput generate(pli_generator *generator, const model_sizes *sizes, requests wanted) {
    pli_request_options options = {.size = sizeof options,
                                   .max_tokens = PLI_SET(wanted.steps + 1),
                                   .temperature = PLI_SET(0),
                                   .ignore_eos = true};
    pli_generator_info before = info_of(generator), now;
    for (int row = 0; row < wanted.rows; row++) {
        int count = wanted.shortest + row * wanted.longer;
        int32_t *ids = random_ids(sizes, row, count);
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
