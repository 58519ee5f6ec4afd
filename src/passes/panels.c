/* Decides which weights may be packed. A stored matrix that only matmuls, losses and gathers read
 * may be packed into panels, and may be quantised. Its strides and format are then symbols that
 * each call binds, so one program serves every layout. */
#include "passes/fuser.h"

/* A table that only gathers read gains nothing from panels, but it may stay quantised, to save
 * memory. */
static panel_request request_of_gathers(const node_state *state, const pli_value *node) {
    for (int i = 0; i < state->demands.count; i++) {
        const demand *wanted = state->demands.items[i];
        if (!(wanted->index[0]->loops & wanted->draft->from_data)) return NO_PANELS;
    }
    return node->dtype == PLI_F32 ? (panel_request){0, .plain_floats = true} : NO_PANELS;
}

/* Finds a layout that all readers accept. Requests are in reverse order, so the earliest reader,
 * which is the forward pass, chooses the axis. */
static panel_request common_request(const node_state *state, const pli_value *node) {
    if (node->rank != 2 || state->assigned) return NO_PANELS;
    if (state->requests.count == 0)
        return state->demands.count ? request_of_gathers(state, node) : NO_PANELS;
    for (int i = 0; i < state->demands.count; i++)
        if (!reads_data_index(node, state->demands.items[i])) return NO_PANELS;
    panel_request common = {NO_AXIS, .either_axis = true};
    for (int i = 0; i < state->requests.count; i++) {
        const panel_request own = state->requests.items[i].panels;
        if (own.axis == NO_AXIS ||
            (!own.either_axis && !common.either_axis && own.axis != common.axis))
            return NO_PANELS;
        if (common.either_axis) common.axis = own.axis;
        common.either_axis &= own.either_axis;
        common.plain_floats |= own.plain_floats;
    }
    common.either_axis &= state->demands.count == 0; /* a gather's address has its axis built in */
    return common;
}

void allow_panels(fuser *f, const pli_value *node) {
    const node_state *state = &f->nodes[node->id];
    buffer *weight = buffer_of(f, node);
    weight->panels = common_request(state, node);
    if (weight->panels.axis == NO_AXIS) return;
    weight->width = node->shape[1];
    for (int i = 0; i < LAYOUT_SLOTS; i++)
        weight->layout[i] = i < layout_slot_count(weight->panels)
                                ? sym_symbol(f->syms, NULL, 0, INT64_MAX, 1)
                                : sym_constant(f->syms, 0);
    for (int i = 0; i < state->requests.count; i++) {
        buffer_view *view = state->requests.items[i].view;
        const bool agrees = state->requests.items[i].column_axis == weight->panels.axis;
        const sym *swapped = weight->layout[LAYOUT_SWAPPED];
        view->panel_stride = weight->layout[LAYOUT_BETWEEN_PANELS];
        view->strides[agrees] = weight->layout[LAYOUT_WITHIN_PANEL];
        view->strides[!agrees] = weight->layout[LAYOUT_ALONG_PANEL];
        view->panels_cross_rows =
            agrees ? swapped : sym_sub(f->syms, sym_constant(f->syms, 1), swapped);
        view->format = format_of(weight);
    }
}

const sym *address_in(fuser *f, const pli_value *node, const sym *const *index) {
    sym_pool *syms = f->syms;
    const buffer *b = buffer_of(f, node);
    if (b->panels.axis == NO_AXIS || b->panels.plain_floats)
        return row_major_address(syms, node->rank, node->shape, index);
    const sym *column = index[b->panels.axis], *width = sym_constant(syms, PANEL);
    const sym *parts[] = {sym_floor_div(syms, column, width), sym_mod(syms, column, width),
                          index[1 - b->panels.axis]};
    const sym *address = sym_constant(syms, 0);
    for (int i = 0; i < 3; i++)
        address = sym_add(syms, address, sym_mul(syms, parts[i], b->layout[i]));
    return address;
}
