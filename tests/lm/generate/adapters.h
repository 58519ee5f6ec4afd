/* Adapters that change a tiny model's results, without training. */
#ifndef PLIANT_TESTS_ADAPTERS_H
#define PLIANT_TESTS_ADAPTERS_H

#include "base/scalar.h"
#include "lm/models/model.h"
#include "support/testing.h"
#include "support/tiny_model.h"

/* Saves an adapter of random values for the model in `base`, and gives its folder. */
static inline const char *write_adapter(const char *base, pli_adapter_options options) {
    pli_model *model = tiny_model_open(base);
    options.size = sizeof options;
    assert_ok(pli_model_add_adapter(model, &options));
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(&model->weights, &place, &tensor);) {
        pli_tensor copy;
        assert_ok(pli_store_get(model->weights.store, tensor.stored.text, &copy));
        for (int64_t i = 0; i < pli_tensor_count(&copy); i++)
            ((float *)copy.data)[i] =
                (float)(random_bits(place + 100 * (int64_t)options.seed, i) % 1000) / 2000;
        assert_ok(pli_store_set(model->weights.store, tensor.stored.text, &copy, PLI_F32));
        pli_tensor_free(&copy);
    }
    const char *folder = testing_folder();
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    return folder;
}

static inline pli_model *open_adapted(const char *base, const char *adapter) {
    pli_model *model = tiny_model_open(base);
    assert_ok(pli_model_load_adapter(model, adapter));
    return model;
}

#endif
