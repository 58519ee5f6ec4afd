/* Random weights in any quantised format. */
#ifndef PLIANT_TESTS_SUPPORT_QUANTIZED_H
#define PLIANT_TESTS_SUPPORT_QUANTIZED_H

#include "pliant.h"

#define FOR_EACH_QUANTIZATION(q) \
    for (pli_quantization q = PLI_QUANTIZATION_INT8; pli_quantization_name(q); (q)++)

/* Every code and factor is random, or is made of the byte `fill` unless that is negative. */
void store_random_weights(pli_store *store, const char *name, const int64_t shape[2],
                          pli_weight_options options, int fill);

#endif
