/* One definition for decoding and for training. */
#include "llama.h"

#include "base/error.h"
#include "base/scalar.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { NAME_BYTES = 48 };
enum { ATTENTION_NORM, Q, K, V, OUT, MLP_NORM, GATE, UP, DOWN, LAYER_WEIGHTS };

typedef struct {
    char name[NAME_BYTES];
    int64_t rows, columns; /* a norm's gain has no rows */
} weight;

static weight layer_weight(const llama *m, int layer, int which) {
    static const char *const names[] = {"attention_norm", "q",    "k",  "v",   "out",
                                        "mlp_norm",       "gate", "up", "down"};
    int kv_width = m->width / m->heads * m->kv_heads;
    const int rows[] = {0, m->width,     kv_width,     kv_width, m->width,
                        0, m->mlp_width, m->mlp_width, m->width};
    weight w = {"", rows[which], which == DOWN ? m->mlp_width : m->width};
    snprintf(w.name, sizeof w.name, "%d.%s", layer, names[which]);
    return w;
}

/* ---- Weights ---- */

static pli_status set_around(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                             int64_t columns, float middle, float scale) {
    int64_t shape[] = {rows, columns}, count = int_max(rows, 1) * columns,
            key = pli_store_count(store);
    float *values = malloc((size_t)count * sizeof *values);
    if (!values) return FAIL(PLI_ERROR_MEMORY, "no memory for %s", name);
    for (int64_t i = 0; i < count; i++)
        values[i] = middle + scale * (float)(int32_t)random_bits(key, i) * 0x1p-31F;
    pli_status status = pli_store_set(
        store, name, &(pli_tensor){values, PLI_F32, rows ? 2 : 1, shape + !rows, NULL}, dtype);
    free(values);
    return status;
}

pli_status random_tensor(pli_store *store, const char *name, pli_dtype dtype, int64_t rows,
                         int64_t columns, float scale) {
    return set_around(store, name, dtype, rows, columns, 0, scale);
}

static pli_status fill_weight(const llama *m, pli_store *store, weight w) {
    return set_around(store, w.name, m->dtype, w.rows, w.columns, w.rows ? 0 : 1,
                      1 / sqrtf((float)w.columns));
}

pli_status llama_fill(const llama *shape, pli_store *store) {
    TRY(fill_weight(shape, store, (weight){"embedding", shape->vocabulary, shape->width}));
    for (int i = 0; i < shape->layers * LAYER_WEIGHTS; i++)
        TRY(fill_weight(shape, store, layer_weight(shape, i / LAYER_WEIGHTS, i % LAYER_WEIGHTS)));
    return fill_weight(shape, store, (weight){"final_norm", 0, shape->width});
}

/* ---- The graph ---- */

static pli_value *declare(const llama *m, pli_graph *g, weight w) {
    char type[NAME_BYTES];
    if (w.rows)
        snprintf(type, sizeof type, "%s[%d,%d]", pli_dtype_name(m->dtype), (int)w.rows,
                 (int)w.columns);
    else
        snprintf(type, sizeof type, "%s[%d]", pli_dtype_name(m->dtype), (int)w.columns);
    return pli_state(g, w.name, type);
}

static pli_value *embedding(const llama *m, pli_graph *g) {
    return declare(m, g, (weight){"embedding", m->vocabulary, m->width});
}

static pli_value *final_norm(const llama *m, pli_value *x) {
    return pli_rms_norm(x, declare(m, pli_graph_of(x), (weight){"final_norm", 0, m->width}), 1e-5);
}

static pli_value *heads_of(const llama *m, pli_value *x, pli_value *projection) {
    pli_graph *g = pli_graph_of(x);
    return pli_unflatten(pli_linear(x, projection, NULL), 1,
                         PLI_VALUES(pli_int(g, -1), pli_int(g, m->width / m->heads)));
}

static pli_value *trunk(const llama *m, pli_kv *kv, pli_value *ids, pli_value *offsets) {
    pli_graph *g = pli_graph_of(ids);
    int half = m->width / m->heads / 2;
    pli_value *positions = pli_kv_advance(
        kv, ids, 0, &(pli_kv_advance_options){sizeof(pli_kv_advance_options), .offsets = offsets});
    pli_value *frequencies = pli_exp(
        pli_mul(pli_arange(pli_int(g, 0), pli_int(g, half)), pli_float(g, -log(10000) / half)));
    pli_value *x = pli_cast(pli_gather(embedding(m, g), 0, ids), PLI_F32);
    for (int layer = 0; layer < m->layers; layer++) {
        pli_value *w[LAYER_WEIGHTS];
        for (int i = 0; i < LAYER_WEIGHTS; i++) w[i] = declare(m, g, layer_weight(m, layer, i));
        pli_value *h = pli_rms_norm(x, w[ATTENTION_NORM], 1e-5);
        pli_value *mixed = pli_kv_attention(kv, layer_weight(m, layer, OUT).name,
                                            pli_rope(heads_of(m, h, w[Q]), positions, frequencies),
                                            pli_rope(heads_of(m, h, w[K]), positions, frequencies),
                                            heads_of(m, h, w[V]), NULL);
        x = pli_add(x, pli_linear(pli_flatten(mixed, 1, 2), w[OUT], NULL));
        h = pli_rms_norm(x, w[MLP_NORM], 1e-5);
        h = pli_mul(pli_silu(pli_linear(h, w[GATE], NULL)), pli_linear(h, w[UP], NULL));
        x = pli_add(x, pli_linear(h, w[DOWN], NULL));
    }
    return x;
}

pli_program *llama_compile_decoder(const llama *shape, const pli_compile_options *options) {
    pli_graph *g = pli_graph_new();
    pli_symbol(g, "offsets", 1, INT64_MAX, 1);
    pli_value *ids = pli_input(g, "ids", "i64[tokens]");
    pli_value *offsets = pli_input(g, "offsets", "i64[offsets]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED,
                            &(pli_kv_options){sizeof(pli_kv_options), .dtype = shape->dtype});
    pli_value *last = pli_sub(pli_slice(offsets, 0, pli_int(g, 1), NULL, 1), pli_int(g, 1));
    pli_value *hidden = pli_gather(trunk(shape, kv, ids, offsets), 0, last);
    pli_value *logits = pli_linear(final_norm(shape, hidden), embedding(shape, g), NULL);
    pli_output(g, "logits", logits);
    pli_output(g, "next", pli_argmax(logits, 1));
    pli_program *program = pli_compile(g, options);
    pli_graph_free(g);
    return program;
}

/* ---- Training ---- */

pli_train_state *llama_train_state(pli_store *store) {
    pli_train_state *state = pli_train_state_new(
        &(pli_train_state_options){.size = sizeof(pli_train_state_options), .store = store});
    pli_status status = pli_train_state_set(state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, 1e-3);
    if (status == PLI_OK) status = pli_train_state_set(state, PLI_ALL_GROUPS, PLI_CLIP_NORM, 1);
    for (int i = 0; status == PLI_OK && i < pli_store_count(store); i++)
        status = pli_train_state_add(state, pli_store_name(store, i), NULL, NULL);
    if (status == PLI_OK) return state;
    pli_train_state_free(state);
    return NULL;
}

pli_value *llama_loss(pli_step *step, void *shape) {
    pli_graph *g = pli_step_graph(step);
    pli_symbol(g, "offsets", 1, INT64_MAX, 1);
    pli_value *ids = pli_step_field(step, "ids", "i64[tokens]");
    pli_value *targets = pli_step_field(step, "targets", "i64[tokens]");
    pli_value *offsets = pli_step_field(step, "offsets", "i64[offsets]");
    pli_value *hidden = trunk(shape, pli_kv_new(g, PLI_KV_UNCACHED, NULL), ids, offsets);
    pli_step_set_targets(step, pli_sum(pli_ge(targets, pli_int(g, 0)), 0));
    return pli_linear_cross_entropy(final_norm(shape, hidden), embedding(shape, g), NULL, targets,
                                    NULL);
}
