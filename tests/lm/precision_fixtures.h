/* What the tests of weight formats and arithmetic share. */
#ifndef PLIANT_TESTS_LM_PRECISION_FIXTURES_H
#define PLIANT_TESTS_LM_PRECISION_FIXTURES_H

#include "base/memory.h"
#include "base/scalar.h"
#include "kernels/isa.h"
#include "lm/models/model.h"
#include "lm/models/weight_formats.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <stdlib.h>
#include <string.h>

#define WITH(...) ((pli_model_options){__VA_ARGS__})
#define INT8 .quantization = PLI_QUANTIZATION_INT8
#define INT4 .quantization = PLI_QUANTIZATION_INT4

static const pli_compile_options interpreted = {sizeof interpreted,
                                                .backend = PLI_BACKEND_INTERPRETER};
static const pli_compile_options compiled = {sizeof compiled, .device = PLI_DEVICE_CPU};

/* For the interpreter, unless the options say otherwise. NULL if it is refused. */
static inline pli_model *try_to_load(const char *folder, pli_model_options options) {
    options.size = sizeof options;
    if (!options.compile) options.compile = &interpreted;
    if (!options.threads) options.threads = 1;
    return pli_model_load(folder, &options);
}

static inline pli_model *load(const char *folder, pli_model_options options) {
    pli_model *model = try_to_load(folder, options);
    assert_made(model);
    return model;
}

static inline pli_model_info info_of(const pli_model *model) {
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    return info;
}

/* Frees the model. */
static inline tiny_scores last_probe(pli_model *model) {
    tiny_scores scores = tiny_probe(model);
    pli_model_free(model);
    return scores;
}

static inline void assert_same_bits(tiny_scores a, tiny_scores b) {
    assert_true(a.count > 0);
    assert_memory_equal(a.logprobs, b.logprobs, sizeof a.logprobs);
}

/* A Llama of one layer whose rows are whole blocks of every GGUF type. */
static inline const char *write_wide_model(void) {
    const char *blank = tiny_model_write((tiny_model){
        .head = TINY_HEAD_OWN,
        .config = "{\"hidden_size\": 256, \"head_dim\": 128, \"intermediate_size\": 256, "
                  "\"num_hidden_layers\": 1, \"initializer_range\": 0.05}"});
    const char *folder = testing_folder();
    assert_ok(pli_convert(blank, folder, &WITH(sizeof(pli_model_options), .from_scratch = true)));
    return folder;
}

/* Replaces every matrix with random blocks of a GGUF type. Each pair of bytes is a small f16, so
 * the scales are finite wherever the type keeps them. */
static inline void fill_with_blocks(pli_model *model, pli_quantization type) {
    pli_quantization_info info = {.size = sizeof info};
    assert_ok(pli_quantization_get_info(type, &info));
    int exponent = info.block_weights > 32 ? 0 : 0x1000; /* larger blocks have two scales */
    weight_table *table = &model->weights;
    for (int i = 0; i < table->weights.count; i++) {
        model_weight *weight = table->weights.items[i];
        if (weight->spec.rank != 2) continue;
        size_t bytes = (size_t)(weight_elements(weight) / info.block_weights * info.block_bytes);
        uint16_t *blocks = mem_alloc(bytes);
        for (size_t j = 0; j < bytes / 2; j++)
            blocks[j] = (uint16_t)((random_bits(i, (int64_t)j) & 0x83ff) | exponent);
        weight_values values = {{blocks, PLI_F32, 2, weight->spec.shape, NULL}, bytes, type, false};
        assert_ok(weight_formats_fill(table, weight, &values));
        mem_free(blocks);
    }
}

/* The wide model with its matrices in any quantization. */
static inline pli_model *load_quantized(const char *wide, pli_quantization type,
                                        pli_model_options options) {
    pli_quantization_info info = {.size = sizeof info};
    assert_ok(pli_quantization_get_info(type, &info));
    if (info.gguf_type < 0) options.quantization = type;
    if (!options.kv) options.kv = PLI_F16;
    pli_model *model = load(wide, options);
    if (info.gguf_type >= 0) fill_with_blocks(model, type);
    assert_int_equal(info_of(model).quantization, type);
    return model;
}

/* Makes the next instruction set that runs here the one in use. After the last, gives false and
 * goes back to the default. *place starts as 0. */
static inline bool next_isa(int *place) {
    while (all_isas[*place]) {
        const isa *set = all_isas[(*place)++];
        if (set->supported && !set->supported()) continue;
        setenv("PLIANT_ISA", set->name, 1);
        return true;
    }
    unsetenv("PLIANT_ISA");
    return false;
}

static char warnings[1024];

static inline void keep_warning(void *context, pli_log_level level, const char *message) {
    (void)context;
    if (level == PLI_LOG_WARNING)
        strncat(warnings, message, sizeof warnings - strlen(warnings) - 1);
}

static inline void watch_warnings(void) {
    warnings[0] = '\0';
    pli_set_log_callback(keep_warning, NULL);
}

#endif
