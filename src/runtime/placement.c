/* Moves stored tensors between devices. A tensor moves to the device of the program that reads it,
 * so it exists only once. A borrowed or viewed tensor stays where it is; if that is the host, a GPU
 * copies it in for each call. */
#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "runtime/device.h"

const device *_Atomic opened_gpu;

const device *placement_holder(const stored_tensor *tensor) {
    const device *gpu = opened_gpu;
    return tensor->borrowed && gpu && gpu->holds(tensor->data) ? gpu : tensor->device;
}

pli_status placement_check_on_host(const char *name, const void *data) {
    const device *gpu = opened_gpu;
    if (!gpu || !gpu->holds(data)) return PLI_OK;
    return FAIL(
        PLI_ERROR_ARGUMENT,
        "%s: is in a GPU's memory, which only a CUDA program can take, as an input or borrowed",
        name);
}

static bool may_move(const stored_tensor *tensor) { return !tensor->borrowed && !tensor->views; }

static panel_request request_on(const device *on, panel_request wanted) {
    wanted.plain_floats |= !on->reads_panels;
    return wanted;
}

bool placement_suits(const stored_tensor *tensor, const device *on, panel_request wanted) {
    return layout_suits(tensor, request_on(on, wanted)) &&
           (tensor->device == on || !may_move(tensor));
}

/* Moves the tensor to a new block of `bytes` on `to`, and copies as much of its data as fits. */
static pli_status move(pli_store *store, stored_tensor *tensor, const device *to, size_t bytes) {
    size_t capacity, kept = bytes < tensor->bytes ? bytes : tensor->bytes;
    void *data = to->allocate(&store->pages, bytes, bytes > tensor->bytes, &capacity);
    if (!data) return pli_last_status();
    pli_status status = (to == &cpu_device ? tensor->device : to)->copy(data, tensor->data, kept);
    if (status != PLI_OK) {
        to->release(data, capacity);
        return status;
    }
    tensor->device->release(tensor->data, tensor->capacity);
    tensor->device = to;
    tensor->data = data;
    tensor->bytes = bytes;
    tensor->capacity = capacity;
    store->version++;
    return PLI_OK;
}

static pli_status move_to(pli_store *store, stored_tensor *tensor, const device *to) {
    return tensor->device == to || !may_move(tensor) ? PLI_OK
                                                     : move(store, tensor, to, tensor->bytes);
}

pli_status placement_adapt(pli_store *store, stored_tensor *tensor, const device *on,
                           panel_request wanted) {
    wanted = request_on(on, wanted);
    if (!layout_suits(tensor, wanted)) {
        TRY(move_to(store, tensor, &cpu_device));
        TRY(layout_adapt(store, tensor, wanted));
    }
    return move_to(store, tensor, on);
}

/* Memory that is the application's, or from its allocator, stays where it is. */
bool placement_is_spread(const stored_tensor *tensor, const numa_plan *nodes) {
    return !nodes || tensor->spread_data == tensor->data || tensor->device != &cpu_device ||
           tensor->borrowed || host_settings().reallocate;
}

/* A product of few rows gives each thread a contiguous share of the panels. Other tensors, such as
 * the pages of a KV cache, are read in no fixed pattern. */
void placement_spread(stored_tensor *tensor, const numa_plan *nodes) {
    if (placement_is_spread(tensor, nodes)) return;
    numa_place(nodes, tensor->data, tensor->capacity, tensor->panel_axis != NO_AXIS);
    tensor->spread_data = tensor->data;
}

stored_tensor *placement_choose(stored_tensor *tensor, const plan_port *port) {
    bool needs_copy = (tensor->format & FORMAT_INT8_ACTIVATIONS) && !port->assigned &&
                      !layout_suits(tensor, port->panels);
    return needs_copy ? tensor->dequantized : tensor;
}

void placement_drop_dequantized(stored_tensor *tensor) {
    stored_tensor *copy = tensor->dequantized;
    if (copy && copy->data) copy->device->release(copy->data, copy->capacity);
    mem_free(copy);
    tensor->dequantized = NULL;
}

pli_status placement_add_dequantized(pli_store *store, stored_tensor *tensor) {
    stored_tensor *copy = tensor->dequantized = mem_zeroed(1, sizeof *copy);
    pli_status status =
        copy ? store_describe(copy, tensor->name, PLI_F32, 2, tensor->shape) : PLI_ERROR_MEMORY;
    if (status == PLI_OK) {
        copy->name = tensor->name;
        copy->data = pages_alloc(&store->pages, copy->bytes);
        status = copy->data ? placement_read(tensor, copy->data) : PLI_ERROR_MEMORY;
    }
    if (status == PLI_OK)
        layout_note_dequantization(store, tensor);
    else
        placement_drop_dequantized(tensor);
    store->version++;
    return status;
}

pli_status placement_resize(pli_store *store, stored_tensor *tensor, size_t bytes) {
    void *extended = bytes > tensor->capacity && tensor->device == &cpu_device
                         ? pages_extend(&store->pages, tensor->data, tensor->capacity, bytes)
                         : NULL;
    if (extended) {
        tensor->data = extended;
        tensor->capacity = bytes;
    }
    if (bytes < tensor->bytes || bytes > tensor->capacity)
        return move(store, tensor, tensor->device, bytes);
    tensor->bytes = bytes;
    store->version++;
    return PLI_OK;
}

pli_status placement_read(const stored_tensor *tensor, void *destination) {
    const device *holder = placement_holder(tensor);
    if (tensor->panel_axis == NO_AXIS)
        return holder->copy(destination, tensor->data, tensor->bytes);
    stored_tensor on_host = *tensor;
    void *copy = holder == &cpu_device ? NULL : (on_host.data = mem_alloc(tensor->bytes));
    pli_status status = copy           ? holder->copy(copy, tensor->data, tensor->bytes)
                        : on_host.data ? PLI_OK
                                       : PLI_ERROR_MEMORY;
    if (status == PLI_OK) layout_read(&on_host, destination);
    mem_free(copy);
    return status;
}
