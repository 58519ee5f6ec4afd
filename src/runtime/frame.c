/* Allocates a call's tables, scratch memory and kernel workspace, and reuses them between calls. */
#include "runtime/frame.h"

#include "base/error.h"
#include "base/memory.h"

pli_status frame_reserve(frame *own, const routine *code) {
    size_t buffers = (size_t)first_temporary(code) + (size_t)code->temporary_offsets.count;
    return mem_reserve(&own->slots, &own->slot_capacity,
                       (size_t)formulas_slot_count(&code->formulas), sizeof(int64_t)) &&
                   mem_reserve(&own->addresses, &own->address_capacity, buffers, sizeof(void *))
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

static pli_status ensure(page_source *pages, region *memory, int64_t needed) {
    if (memory->start && (size_t)needed <= memory->bytes) return PLI_OK;
    size_t bytes = (size_t)int_max(needed, (int64_t)(memory->bytes + memory->bytes / 2));
    if (!mem_fits(bytes - memory->bytes)) bytes = (size_t)needed;
    char *extended = pages_extend(pages, memory->start, memory->bytes, bytes);
    if (!extended) pages_free(memory->start, memory->bytes);
    memory->start = extended ? extended : pages_alloc(pages, bytes);
    memory->bytes = memory->start ? bytes : 0;
    return memory->start ? PLI_OK : PLI_ERROR_MEMORY;
}

int64_t frame_workspace_floats(int64_t max_head_size, bool packs_patches) {
    const int64_t products = packs_patches ? patch_workspace_floats() : matmul_workspace_floats();
    return round_up(int_max(int_max(products, attention_backward_workspace_floats(max_head_size)),
                            attention_workspace_floats(max_head_size)),
                    PANEL);
}

/* The workspace only grows, since the routines that enclose a loop's body still need theirs. */
static pli_status ensure_workspace(call_stack *stack, int64_t floats) {
    if (floats <= stack->cpu.workspace_floats) return PLI_OK;
    TRY(ensure(&stack->pages, &stack->workspace,
               floats * (int64_t)sizeof(float) * (pool_threads(stack->cpu.pool) + 1)));
    stack->cpu.workspace = (float *)(void *)stack->workspace.start;
    stack->cpu.workspace_floats = floats;
    return PLI_OK;
}

void frame_place_in(frame *own, const routine *code, char *scratch) {
    int first = first_temporary(code);
    for (int i = 0; i < code->temporary_offsets.count; i++)
        own->addresses[first + i] = scratch + own->slots[code->temporary_offsets.items[i]];
}

pli_status frame_place(call_stack *stack, frame *own, const routine *code, int64_t extra) {
    int64_t needed;
    if (__builtin_add_overflow(own->slots[code->scratch_bytes], extra, &needed))
        return mem_fail(SIZE_MAX);
    TRY(ensure(&stack->pages, &own->scratch, needed));
    frame_place_in(own, code, own->scratch.start);
    return ensure_workspace(
        stack, frame_workspace_floats(own->slots[code->max_head_size], code->packs_patches));
}

int64_t call_stack_scratch_bytes(const call_stack *stack) {
    size_t bytes = 0;
    for (int i = 0; i < COUNT_OF(stack->frames); i++) bytes += stack->frames[i].scratch.bytes;
    return (int64_t)bytes + (stack->session ? stack->session->scratch_bytes : 0);
}

void call_stack_close(call_stack *stack) {
    for (frame *own = stack->frames; own < stack->frames + COUNT_OF(stack->frames); own++) {
        pages_free(own->scratch.start, own->scratch.bytes);
        mem_free(own->slots);
        mem_free(own->addresses);
    }
    pages_free(stack->workspace.start, stack->workspace.bytes);
    page_source_close(&stack->pages);
    if (stack->session) stack->session->close(stack->session);
}
