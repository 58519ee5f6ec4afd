/* What the workloads share: a Llama with tied embeddings, its folder, arithmetic and records. */
#include "bench.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"

#include <stdlib.h>
#include <unistd.h>

void model_folder_new(model_folder *folder, const llama_shape *shape) {
    const char *parent = getenv("TMPDIR");
    snprintf(folder->path, sizeof folder->path, "%s/pliant-bench-XXXXXX", parent ? parent : "/tmp");
    must(mkdtemp(folder->path) || !file_fail("make", folder->path));
    snprintf(folder->config, sizeof folder->config, "%s/config.json", folder->path);
    snprintf(folder->weights, sizeof folder->weights, "%s/model.safetensors", folder->path);
    file_draft draft;
    must(!file_draft_open(&draft, folder->config));
    fprintf(
        draft.stream,
        "{\"model_type\": \"llama\", \"hidden_size\": %d, \"num_hidden_layers\": %d,\n"
        " \"num_attention_heads\": %d, \"num_key_value_heads\": %d, \"intermediate_size\": %d,\n"
        " \"vocab_size\": %d, \"tie_word_embeddings\": true, \"max_position_embeddings\": 8192}\n",
        shape->width, shape->layers, shape->heads, shape->kv_heads, shape->mlp, shape->vocabulary);
    must(!file_draft_commit(&draft));
}

void model_folder_remove(const model_folder *folder) {
    unlink(folder->config);
    unlink(folder->weights);
    rmdir(folder->path);
}

double layer_weights(const llama_shape *shape) {
    double kv_width = (double)shape->width / shape->heads * shape->kv_heads;
    return (double)shape->layers * shape->width *
           (2 * shape->width + 2 * kv_width + 3 * shape->mlp);
}

double forward_flops(const llama_shape *shape, double depth, double logits_share) {
    return 2 * layer_weights(shape) + 4.0 * shape->layers * shape->width * depth +
           2.0 * shape->vocabulary * shape->width * logits_share;
}

void add_random_record(pli_data *data, const llama_shape *shape, int seed, int length) {
    int32_t *ids = mem_zeroed((size_t)length, sizeof *ids);
    must(ids);
    for (int i = 0; i < length; i++)
        ids[i] = (int32_t)((uint64_t)random_bits(seed, i) % (uint64_t)shape->vocabulary);
    must(!pli_data_add_ids(data, ids, (size_t)length));
    mem_free(ids);
}
