/* Writing model folders as transformers lays them out, with no help from the code under test. */
#include "support/tiny_model.h"

#include "base/arena.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "support/testing.h"

#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 12, LAYERS = 2, HEAD = 6, MLP = 20, POSITIONS = 128, MOST_TENSORS = 64 };

typedef struct {
    tiny_model spec;
    arena memory;
    int count;
    const char *names[MOST_TENSORS];
    pli_tensor tensors[MOST_TENSORS];
} writer;

static bool is_family(const writer *out, const char *family) {
    return strcmp(out->spec.family, family) == 0;
}

/* Tokens are points on a circle, the blocks do nothing, and the head is one point behind. */
static double counting_value(const char *name, int index) {
    if (strstr(name, "norm")) return 1;
    if (strstr(name, "layers") || index % WIDTH > 1) return 0;
    int token = index / WIDTH - (strstr(name, "lm_head") != NULL);
    double angle = 2 * M_PI * token / TINY_VOCABULARY;
    return index % WIDTH ? sin(angle) : cos(angle);
}

static double random_value(const char *name, int index) {
    int64_t key = 0;
    for (const char *c = name; *c; c++) key = random_bits(key, *c);
    double value = (double)random_bits(key, index) * 0x1p-64;
    bool is_gain = (strstr(name, "norm") || strstr(name, "ln_")) && strstr(name, "weight");
    return is_gain ? 1 + value : value;
}

/* A matrix, or with no columns a vector, holding the values that belong to the name `source`. */
static void add_as(writer *out, const char *name, const char *source, int rows, int columns) {
    bool bare = out->spec.bare_names || strstr(name, "lm_head");
    char full[128];
    snprintf(full, sizeof full, "%s%s",
             bare                     ? ""
             : is_family(out, "gpt2") ? "transformer."
                                      : "model.",
             name);
    if (out->spec.omitted && strcmp(full, out->spec.omitted) == 0) return;
    int count = columns ? rows * columns : rows;
    void *data = ARENA_NEW(&out->memory, double, count);
    for (int i = 0; i < count; i++) {
        scalar value = {.real = (out->spec.counting ? counting_value : random_value)(source, i)};
        scalar_store(data, out->spec.dtype, i, scalar_cast(value, PLI_F64, out->spec.dtype));
    }
    int64_t shape[] = {rows, columns};
    assert_true(out->count < MOST_TENSORS);
    out->names[out->count] = arena_string(&out->memory, full);
    out->tensors[out->count++] =
        (pli_tensor){.data = data,
                     .dtype = out->spec.dtype,
                     .rank = columns ? 2 : 1,
                     .shape = arena_copy(&out->memory, shape, sizeof shape)};
}

static void add(writer *out, const char *name, int rows, int columns) {
    add_as(out, name, name, rows, columns);
}

static void add_to_layers(writer *out, const char *name, int rows, int columns) {
    for (int layer = 0; layer < LAYERS; layer++) {
        char full[96];
        snprintf(full, sizeof full, "%s.%d.%s", is_family(out, "gpt2") ? "h" : "layers", layer,
                 name);
        add(out, full, rows, columns);
    }
}

static void add_gpt2(writer *out) {
    add(out, "wpe.weight", POSITIONS, WIDTH);
    add(out, "ln_f.weight", WIDTH, 0);
    add(out, "ln_f.bias", WIDTH, 0);
    add_to_layers(out, "ln_1.weight", WIDTH, 0);
    add_to_layers(out, "ln_1.bias", WIDTH, 0);
    add_to_layers(out, "attn.c_attn.weight", WIDTH, 3 * WIDTH);
    add_to_layers(out, "attn.c_attn.bias", 3 * WIDTH, 0);
    add_to_layers(out, "attn.c_proj.weight", WIDTH, WIDTH);
    add_to_layers(out, "attn.c_proj.bias", WIDTH, 0);
    add_to_layers(out, "ln_2.weight", WIDTH, 0);
    add_to_layers(out, "ln_2.bias", WIDTH, 0);
    add_to_layers(out, "mlp.c_fc.weight", WIDTH, MLP);
    add_to_layers(out, "mlp.c_fc.bias", MLP, 0);
    add_to_layers(out, "mlp.c_proj.weight", MLP, WIDTH);
    add_to_layers(out, "mlp.c_proj.bias", WIDTH, 0);
    if (!out->spec.mask_buffers) return;
    add_to_layers(out, "attn.bias", POSITIONS, POSITIONS);
    add_to_layers(out, "attn.masked_bias", 1, 0);
}

static void add_llama(writer *out) {
    add(out, "norm.weight", WIDTH, 0);
    add_to_layers(out, "input_layernorm.weight", WIDTH, 0);
    add_to_layers(out, "self_attn.q_proj.weight", 2 * HEAD, WIDTH);
    add_to_layers(out, "self_attn.k_proj.weight", HEAD, WIDTH);
    add_to_layers(out, "self_attn.v_proj.weight", HEAD, WIDTH);
    add_to_layers(out, "self_attn.o_proj.weight", WIDTH, 2 * HEAD);
    add_to_layers(out, "post_attention_layernorm.weight", WIDTH, 0);
    add_to_layers(out, "mlp.gate_proj.weight", MLP, WIDTH);
    add_to_layers(out, "mlp.up_proj.weight", MLP, WIDTH);
    add_to_layers(out, "mlp.down_proj.weight", WIDTH, MLP);
    if (!is_family(out, "qwen3")) return;
    add_to_layers(out, "self_attn.q_norm.weight", HEAD, 0);
    add_to_layers(out, "self_attn.k_norm.weight", HEAD, 0);
}

static void add_tensors(writer *out) {
    const char *embedding = is_family(out, "gpt2") ? "wte.weight" : "embed_tokens.weight";
    tiny_head head = out->spec.head;
    if (head != TINY_HEAD_ONLY) add(out, embedding, TINY_VOCABULARY, WIDTH);
    if (head != TINY_HEAD_TIED)
        add_as(out, "lm_head.weight", head == TINY_HEAD_OWN ? "lm_head.weight" : embedding,
               TINY_VOCABULARY, WIDTH);
    (is_family(out, "gpt2") ? add_gpt2 : add_llama)(out);
}

/* Takes the value. */
static void write_json(const char *folder, const char *name, json_t *value) {
    char *text = json_dumps(value, JSON_INDENT(2));
    assert_non_null(text);
    testing_write(folder, name, text, strlen(text));
    free(text);
    json_decref(value);
}

static void write_tensors(const writer *out, const char *folder) {
    int shards = out->spec.sharded ? 2 : 1;
    json_t *weight_map = json_object();
    for (int shard = 0; shard < shards; shard++) {
        int first = out->count * shard / shards, end = out->count * (shard + 1) / shards;
        char name[32] = "model.safetensors", path[PATH_MAX];
        if (out->spec.sharded) snprintf(name, sizeof name, "part-%d.safetensors", shard);
        snprintf(path, sizeof path, "%s/%s", folder, name);
        assert_ok(
            pli_tensor_file_write(path, end - first, out->names + first, out->tensors + first));
        for (int i = first; i < end; i++)
            json_object_set_new(weight_map, out->names[i], json_string(name));
    }
    if (out->spec.sharded)
        write_json(folder, "model.safetensors.index.json",
                   json_pack("{sO}", "weight_map", weight_map));
    json_decref(weight_map);
}

static json_t *make_config(const writer *out) {
    json_t *config =
        is_family(out, "gpt2")
            ? json_pack("{sisisisisi}", "n_embd", WIDTH, "n_layer", LAYERS, "n_head", 2, "n_inner",
                        MLP, "n_positions", POSITIONS)
            : json_pack("{sisisisisisisi}", "hidden_size", WIDTH, "num_hidden_layers", LAYERS,
                        "num_attention_heads", 2, "num_key_value_heads", 1, "head_dim", HEAD,
                        "intermediate_size", MLP, "max_position_embeddings", POSITIONS);
    json_object_update_new(config,
                           json_pack("{sssisisb}", "model_type", out->spec.family, "vocab_size",
                                     TINY_VOCABULARY, "eos_token_id", TINY_EOS,
                                     "tie_word_embeddings", out->spec.head != TINY_HEAD_OWN));
    if (out->spec.config)
        assert_int_equal(json_object_update_new(config, json_loads(out->spec.config, 0, NULL)), 0);
    return config;
}

static json_t *make_tokenizer(void) {
    /* ByteLevel's spellings of E2, 82, AC and 20. */
    static const char *const others[] = {"\u00e2", "\u0124", "\u00ac", "\u0120", "END", "<eos>"};
    json_t *vocabulary = json_object();
    for (int id = 0; id < TINY_VOCABULARY; id++) {
        char letter[] = {(char)('a' + id), '\0'};
        json_object_set_new(vocabulary, id < TINY_EURO ? letter : others[id - TINY_EURO],
                            json_integer(id));
    }
    return json_pack("{s[{sisssbsb}]s{sssb}s{ss}s{sssos[]}}", "added_tokens", "id", TINY_EOS,
                     "content", "<eos>", "special", true, "normalized", false, "pre_tokenizer",
                     "type", "ByteLevel", "add_prefix_space", false, "decoder", "type", "ByteLevel",
                     "model", "type", "BPE", "vocab", vocabulary, "merges");
}

const char *tiny_model_write(tiny_model spec) {
    writer out = {.spec = spec};
    if (!spec.family) out.spec.family = "llama";
    if (!spec.dtype) out.spec.dtype = PLI_F32;
    if (spec.counting) out.spec.head = TINY_HEAD_OWN;
    const char *folder = testing_folder(), *generation = spec.generation_config;
    add_tensors(&out);
    write_tensors(&out, folder);
    write_json(folder, "config.json", make_config(&out));
    if (!spec.no_tokenizer) write_json(folder, "tokenizer.json", make_tokenizer());
    if (generation) testing_write(folder, "generation_config.json", generation, strlen(generation));
    arena_free(&out.memory);
    return folder;
}

pli_model *tiny_model_interpret(const char *folder) {
    pli_compile_options compile = {.size = sizeof compile, .backend = PLI_BACKEND_INTERPRETER};
    pli_model_options options = {.size = sizeof options, .threads = 1, .compile = &compile};
    return pli_model_load(folder, &options);
}

pli_model *tiny_model_open(const char *folder) {
    pli_model *model = tiny_model_interpret(folder);
    assert_made(model);
    return model;
}

pli_data *tiny_records(int count, const int *lengths) {
    pli_data *data = pli_data_new();
    assert_made(data);
    for (int record = 0; record < count; record++) {
        int32_t ids[POSITIONS];
        assert_true(lengths[record] <= POSITIONS);
        for (int i = 0; i < lengths[record]; i++)
            ids[i] = (int32_t)int_mod(random_bits(record, i), TINY_VOCABULARY);
        assert_ok(pli_data_add_ids(data, ids, (size_t)lengths[record]));
    }
    return data;
}

static pli_status collect(void *context, const pli_scores *result) {
    tiny_scores *all = context;
    assert_int_equal(result->index, all->records++);
    assert_true(all->count + result->count <= TINY_MOST_SCORES);
    for (size_t i = 0; i < result->count; i++) {
        assert_true(isfinite(result->logprobs[i]) && result->logprobs[i] < 0);
        all->logprobs[all->count++] = result->logprobs[i];
    }
    return PLI_OK;
}

tiny_scores tiny_score(pli_model *model, pli_data *data, int batch_size, int chunk) {
    tiny_scores all = {0};
    pli_score_options options = {.size = sizeof options,
                                 .batch_size = batch_size,
                                 .chunk = chunk,
                                 .on_result = collect,
                                 .callback_context = &all};
    assert_ok(pli_score(model, data, &options, NULL));
    pli_data_free(data);
    return all;
}

tiny_scores tiny_probe(pli_model *model) {
    return tiny_score(model, tiny_records(TINY_LENGTHS(12, 7)), 0, 0);
}

double tiny_difference(const tiny_scores *a, const tiny_scores *b) {
    assert_true(a->count == b->count && a->count > 0);
    double largest = 0;
    for (size_t i = 0; i < a->count; i++)
        largest = fmax(largest, fabsf(a->logprobs[i] - b->logprobs[i]));
    return largest;
}

static pli_status keep_step(void *context, const pli_train_progress *progress) {
    tiny_run *run = context;
    assert_true(run->count < TINY_MOST_STEPS);
    run->steps[run->count++] = *progress;
    return PLI_OK;
}

static bool has_enough(void *context) {
    const tiny_run *run = context;
    return run->stop_after && run->count == run->stop_after;
}

tiny_run tiny_train(pli_model *model, pli_data *data, pli_train_options options, int stop_after) {
    tiny_run run = {.summary.size = sizeof run.summary, .stop_after = stop_after};
    options.size = sizeof options;
    options.on_step = keep_step;
    options.should_stop = has_enough;
    options.callback_context = &run;
    int64_t compiles = pli_compile_count();
    run.status = pli_train(model, data, &options, &run.summary);
    run.compiles = pli_compile_count() - compiles;
    pli_data_free(data);
    pli_data_free(options.held_out);
    return run;
}

const char *tiny_path(const char *folder, const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

void tiny_assert_same_tensors(const char *got, const char *wanted, const char *name,
                              double tolerance) {
    pli_tensor_file *ours = pli_tensor_file_open(tiny_path(got, name));
    pli_tensor_file *theirs = pli_tensor_file_open(tiny_path(wanted, name));
    assert_true(ours && theirs && pli_tensor_file_count(theirs) > 0);
    for (int i = 0; i < pli_tensor_file_count(theirs); i++) {
        pli_tensor a, b;
        assert_ok(pli_tensor_file_get(ours, pli_tensor_file_name(theirs, i), &a));
        assert_ok(pli_tensor_file_get(theirs, pli_tensor_file_name(theirs, i), &b));
        double error = 0, norm = 0;
        for (int64_t j = 0; j < pli_tensor_count(&b); j++) {
            error = hypot(error, ((float *)a.data)[j] - ((float *)b.data)[j]);
            norm = hypot(norm, ((float *)b.data)[j]);
        }
        assert_true(error <= tolerance * norm);
    }
    pli_tensor_file_free(ours);
    pli_tensor_file_free(theirs);
}
