/* Drawing weights. A tensor's values depend on the seed and its name alone. */
#include "lm/models/initial_weights.h"

#include "base/error.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "lm/models/weight_formats.h"

#include <math.h>
#include <string.h>

static int64_t key_for(uint64_t seed, const char *name) {
    int64_t key = (int64_t)seed;
    for (; *name; name++) key = random_bits(key, *name);
    return key;
}

/* In (0, 1), from the low 23 bits. */
static float unit(uint64_t bits) { return ((float)(bits & 0x7fffff) + 0.5F) * 0x1p-23F; }

/* The Box-Muller transform makes two values at a time. */
static void draw_normal(float *values, int64_t count, int64_t key, float deviation) {
    for (int64_t i = 0; i < count; i += 2) {
        uint64_t bits = (uint64_t)random_bits(key, i);
        float radius = deviation * sqrtf(-2 * logf(unit(bits)));
        float angle = 2 * (float)M_PI * unit(bits >> 32);
        values[i] = radius * cosf(angle);
        if (i + 1 < count) values[i + 1] = radius * sinf(angle);
    }
}

static bool draw_by_family(float *values, const model_weight *weight, const model_family *family,
                           int64_t key) {
    if (weight->spec.role != WEIGHT_PARAMETER || !family->draw) return false;
    for (int64_t i = 0; i < weight_elements(weight); i++)
        if (!family->draw(weight->spec.name, unit((uint64_t)random_bits(key, i)), &values[i]))
            return false;
    return true;
}

static void draw_weight(float *values, const model_weight *weight, const model_config *config,
                        uint64_t seed, double deviation) {
    weight_role role = weight->spec.role;
    int64_t count = weight_elements(weight);
    if (role == WEIGHT_GAIN || role == WEIGHT_BIAS) {
        bool is_one = role == WEIGHT_GAIN && config->family->norm != NORM_RMS_FROM_ONE;
        for (int64_t i = 0; i < count; i++) values[i] = is_one;
        return;
    }
    if (role == WEIGHT_RESIDUAL && config->family->residual_init)
        deviation /= sqrt(2.0 * config->layer_count);
    int64_t key = key_for(seed, weight->spec.name);
    if (draw_by_family(values, weight, config->family, key)) return;
    draw_normal(values, count, key, (float)deviation);
    if (role == WEIGHT_TOKENS && config->padding_id >= 0)
        memset(values + (int64_t)config->padding_id * config->width, 0,
               (size_t)config->width * sizeof *values);
}

pli_status initial_weights_draw(weight_table *table, model_weight *weight, uint64_t seed,
                                double deviation) {
    pli_tensor values;
    TRY(tensor_allocate(&values, PLI_F32, weight->spec.rank, weight->spec.shape));
    draw_weight(values.data, weight, table->config, seed, deviation);
    weight_values drawn = weight_values_of(values);
    pli_status status = weight_formats_fill(table, weight, &drawn);
    pli_tensor_free(&values);
    return status;
}

pli_status initial_weights_fill(weight_table *table, settings_file *config_file, uint64_t seed) {
    double deviation = settings_real(config_file, config_file->root, "initializer_range", 0.02, 0);
    TRY(config_file->status);
    double bytes = 0;
    for (int i = 0; i < table->weights.count; i++)
        bytes += weight_formats_bytes(table, table->weights.items[i],
                                      &(weight_values){.tensor.dtype = PLI_F32});
    TRY(weight_formats_check_fit(table, bytes));
    for (int i = 0; i < table->weights.count; i++)
        TRY(initial_weights_draw(table, table->weights.items[i], seed, deviation));
    return PLI_OK;
}

/* One factor is zero, so that the adapter changes nothing yet. As in peft, that is B for a linear
 * layer and A for an embedding. The other factor is uniform, except that it is normal for an
 * embedding that does not share it with the head. */
pli_status initial_weights_factor(weight_table *table, const adapter_tensor *factor,
                                  uint64_t seed) {
    weight_role role = factor->weight->spec.role;
    bool embeds = weight_is_looked_up(factor->weight);
    const char *name = factor->stored.text;
    if (factor->part == (embeds ? LORA_A : LORA_B))
        return pli_store_zeros(table->store, name, PLI_F32, 2, factor->shape);
    pli_tensor drawn;
    TRY(tensor_allocate(&drawn, PLI_F32, 2, factor->shape));
    float *values = drawn.data, bound = 1 / sqrtf((float)factor->shape[!embeds]);
    int64_t key = key_for(seed, name), count = pli_tensor_count(&drawn);
    if (embeds && !(role == WEIGHT_TOKENS && table->peft.head_shares_factors))
        draw_normal(values, count, key, 1);
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = bound * (2 * unit((uint64_t)random_bits(key, i)) - 1);
    pli_status status = pli_store_set(table->store, name, &drawn, PLI_F32);
    pli_tensor_free(&drawn);
    return status;
}
