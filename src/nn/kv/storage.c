/* A layer's keys and values in a graph. A call-scoped cache gives each row one page of its whole
 * capacity, and a caller-owned one uses a page table. */
#include "nn/kv/graph.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static pli_value *window_state(pli_graph *graph, const char *prefix, int64_t window,
                               const char *type) {
    char name[64];
    snprintf(name, sizeof name, "%s%" PRId64, prefix, window);
    return pli_state(graph, name, type);
}

static kv_slots owned_slots(const pli_kv *kv, pli_value *window) {
    pli_graph *graph = kv->graph;
    const kv_tokens *tokens = &kv->tokens;
    kv_slots slots = {0};
    if (!pli_constant_size(window, &slots.window) || slots.window < 0) slots.window = 0;
    char type[64];
    snprintf(type, sizeof type, "i64[kv_rows, kv_width_%" PRId64 "]", slots.window);
    slots.table = window_state(graph, KV_TABLE, slots.window, type);
    if (slots.window) slots.origins = window_state(graph, KV_ORIGINS, slots.window, "i64[kv_rows]");
    pli_value *page_tokens = pli_int(graph, KV_PAGE_TOKENS);
    if (tokens->counted) { /* the caller reserves no pages for padding */
        pli_value *most = pli_add(tokens->shape[tokens->rank - 1], page_tokens);
        slots.table = pli_pad(slots.table, 1, pli_int(graph, 0), pli_floor_div(most, page_tokens),
                              pli_int(graph, KV_NULL_PAGE));
    }
    slots.count = pli_mul(pli_dim(slots.table, 1), page_tokens);
    return slots;
}

kv_slots kv_slots_for(const pli_kv *kv, pli_value *window) {
    const kv_tokens *tokens = &kv->tokens;
    if (kv->lifetime == PLI_KV_CALLER_OWNED) return owned_slots(kv, window);
    return (kv_slots){.count = kv->lifetime == PLI_KV_CALL_SCOPED
                                   ? kv->capacity
                                   : tokens->shape[tokens->rank - 1]};
}

/* The index tensors that put x [tokens..., heads, size] at each token's page and slot. */
static void index_tokens(kv_kind kind, pli_value *x, pli_value *page, pli_value *slot,
                         pli_value *indices[KV_AXES]) {
    const int *axis = kv_stored_axes(kind);
    pli_value *zero = pli_int(pli_graph_of(x), 0);
    indices[axis[KV_PAGE]] = pli_unsqueeze(pli_unsqueeze(page, -1), -1);
    indices[axis[KV_SLOT]] = pli_unsqueeze(pli_unsqueeze(slot, -1), -1);
    indices[axis[KV_HEAD]] = pli_unsqueeze(pli_arange(zero, pli_dim(x, -2)), 1);
    indices[axis[KV_ELEMENT]] = pli_arange(zero, pli_dim(x, -1));
}

/* Each slot is written once, so a scatter-add into zeros stores it, and has a cheaper gradient than
 * a scatter. Padding adds zero to the row's first slot. */
static pli_value *append_scoped(const pli_kv *kv, kv_layer *layer, kv_kind kind, pli_value *x) {
    const kv_tokens *tokens = &kv->tokens;
    const int *axis = kv_stored_axes(kind);
    pli_value *shape[KV_AXES], *indices[KV_AXES];
    shape[axis[KV_PAGE]] = tokens->rows;
    shape[axis[KV_SLOT]] = kv->capacity;
    shape[axis[KV_HEAD]] = pli_dim(x, -2);
    shape[axis[KV_ELEMENT]] = pli_dim(x, -1);
    if (!layer->stored[kind])
        layer->stored[kind] = pli_variable_beside(
            kv->anchor, pli_full(pli_int(kv->graph, 0), pli_dtype_of(x), KV_AXES, shape));
    index_tokens(kind, x, tokens->row, kv_without_padding(tokens, tokens->position), indices);
    pli_write(layer->stored[kind],
              pli_scatter_add_nd(pli_read(layer->stored[kind]), KV_AXES, indices, x));
    return pli_read(layer->stored[kind]);
}

static pli_value *declare_pages(const pli_kv *kv, const kv_layer *layer, kv_kind kind,
                                int64_t window, pli_value *x) {
    const int *axis = kv_stored_axes(kind);
    int64_t shape[KV_AXES] = {0};
    shape[axis[KV_SLOT]] = KV_PAGE_TOKENS;
    if (!pli_constant_size(pli_dim(x, -2), &shape[axis[KV_HEAD]]) ||
        !pli_constant_size(pli_dim(x, -1), &shape[axis[KV_ELEMENT]]) || shape[axis[KV_HEAD]] == 0 ||
        shape[axis[KV_ELEMENT]] == 0 || pli_dtype_of(x) == PLI_F64)
        return pli_graph_fail(kv->graph, "a caller-owned cache holds i8, f32, bf16 or f16, with a "
                                         "constant number and size of heads");
    char type[128];
    snprintf(type, sizeof type, "%s[kv_pages_%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64 "]",
             pli_dtype_name(pli_dtype_of(x)), window, shape[1], shape[2], shape[3]);
    size_t room = strlen(layer->name) + 64;
    char *name = pli_graph_allocate(kv->graph, room);
    if (!name) return NULL;
    snprintf(name, room, KV_PREFIX "%s/%" PRId64 "/%s", kv_kind_name(kind), window, layer->name);
    return pli_state(kv->graph, name, type);
}

_Static_assert(KV_NULL_PAGE == 0, "padding is sent to the null page by zeroing its number");

/* pli_kv_advance has checked that the rows have room, so these writes are beyond their lengths and
 * in pages that they do not share. */
static pli_value *append_owned(const pli_kv *kv, kv_layer *layer, kv_kind kind,
                               const kv_slots *slots, pli_value *x) {
    pli_graph *graph = kv->graph;
    const kv_tokens *tokens = &kv->tokens;
    pli_value *place = tokens->position, *page_tokens = pli_int(graph, KV_PAGE_TOKENS);
    if (slots->origins) place = pli_sub(place, kv_for_each_token(tokens, slots->origins));
    pli_value *column = kv_without_padding(tokens, pli_floor_div(place, page_tokens));
    pli_value *page = pli_gather_nd(slots->table, PLI_VALUES(tokens->row, column));
    pli_value *indices[KV_AXES];
    index_tokens(kind, x, kv_without_padding(tokens, page), pli_mod(place, page_tokens), indices);
    pli_value *state = declare_pages(kv, layer, kind, slots->window, x);
    pli_allow_early_writes(state);
    pli_variable *pages = pli_state_variable(state);
    pli_write(pages, pli_scatter_nd(pli_read(pages), KV_AXES, indices, x));
    return pli_read(pages);
}

static pli_value *append(const pli_kv *kv, kv_layer *layer, kv_kind kind, const kv_slots *slots,
                         pli_value *x) {
    if (!x || kv->lifetime == PLI_KV_UNCACHED) return x;
    pli_value *stored =
        slots->table ? append_owned(kv, layer, kind, slots, x) : append_scoped(kv, layer, kind, x);
    return pli_permute(stored, KV_AXES, kv_stored_axes(kind));
}

/* Gradients pass through the other lifetimes, so they keep the values that i8 stands for. */
void kv_append(const pli_kv *kv, kv_layer *layer, kv_kind kind, const kv_slots *slots, pli_value *x,
               pli_value *held[KV_ATTENTION_KINDS]) {
    pli_value *scales = NULL;
    if (kv->dtype == PLI_I8)
        x = kv->lifetime == PLI_KV_CALLER_OWNED ? kv_quantize(x, &scales) : pli_kv_round(x, PLI_I8);
    else if (kv->dtype)
        x = pli_cast(x, kv->dtype);
    held[kind] = append(kv, layer, kind, slots, x);
    held[kv_scales_of(kind)] = append(kv, layer, kv_scales_of(kind), slots, scales);
}
