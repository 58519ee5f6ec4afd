/* The fixture for tests that run graphs. */
#include "support/running.h"

#include "base/scalar.h"
#include "base/tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int rig_set_up(void **state) {
    rig *r = mem_zeroed(1, sizeof *r);
    /* A suite may leave a test to the interpreter, to save a compile. On a GPU it is compiled. */
    r->backend = getenv("RIG_ALL_NATIVE") ? PLI_BACKEND_NATIVE : *(const pli_backend *)*state;
    r->store = pli_store_new();
    r->runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), RIG_THREADS});
    *state = r;
    return pli_runner_attach(r->runner, r->store) != PLI_OK;
}

static void free_outputs(rig *r) {
    for (int i = 0; i < RIG_MOST_OUTPUTS; i++) pli_tensor_free(&r->outputs[i]);
}

int rig_tear_down(void **state) {
    rig *r = *state;
    mem_fail_after(-1);
    free_outputs(r);
    for (int i = 0; i < r->graphs.count; i++) pli_graph_free(r->graphs.items[i]);
    for (int i = 0; i < r->programs.count; i++) pli_program_free(r->programs.items[i]);
    pli_runner_free(r->runner);
    pli_store_free(r->store);
    arena_free(&r->memory);
    mem_free(r);
    return 0;
}

pli_graph *rig_graph(rig *r) {
    pli_graph *graph = pli_graph_new();
    assert_true(graph && VEC_PUSH(&r->memory, &r->graphs, graph));
    return graph;
}

pli_program *rig_compile(rig *r, const pli_graph *graph) {
    pli_compile_options options = {.size = sizeof options, .backend = r->backend};
    r->program = pli_compile(graph, &options);
    assert_made(r->program);
    assert_true(VEC_PUSH(&r->memory, &r->programs, r->program));
    return r->program;
}

pli_program_info rig_info(const rig *r) {
    pli_program_info info = {.size = sizeof info};
    assert_ok(pli_program_get_info(r->program, &info));
    return info;
}

pli_status rig_run(rig *r, int count, const pli_tensor *inputs) {
    free_outputs(r);
    int output_count = rig_info(r).outputs;
    assert_true(output_count <= RIG_MOST_OUTPUTS);
    return pli_run(r->runner, r->program, count, inputs, output_count, r->outputs);
}

pli_tensor viewed(pli_tensor tensor, int rank, const int64_t *shape, const int64_t *strides) {
    return (pli_tensor){tensor.data, tensor.dtype, rank, shape, strides};
}

static pli_tensor zeros(rig *r, pli_dtype dtype, int rank, const int64_t *shape) {
    pli_tensor tensor = {NULL, dtype, rank,
                         arena_copy(&r->memory, shape, (size_t)rank * sizeof *shape), NULL};
    tensor.data = arena_alloc(&r->memory, (size_t)pli_tensor_count(&tensor), pli_dtype_size(dtype));
    assert_made(tensor.data);
    return tensor;
}

static void put(pli_tensor tensor, int64_t index, int64_t value) {
    scalar_store(tensor.data, tensor.dtype, index,
                 scalar_cast((scalar){.integer = value}, PLI_I64, tensor.dtype));
}

pli_tensor rig_counting(rig *r, pli_dtype dtype, int rank, const int64_t *shape) {
    pli_tensor tensor = zeros(r, dtype, rank, shape);
    for (int64_t i = 0, count = pli_tensor_count(&tensor); i < count; i++) put(tensor, i, i);
    return tensor;
}

pli_tensor rig_noise(rig *r, int seed, pli_dtype dtype, int rank, const int64_t *shape) {
    pli_tensor tensor = zeros(r, dtype, rank, shape);
    for (int64_t i = 0, count = pli_tensor_count(&tensor); i < count; i++)
        put(tensor, i, (random_bits(seed, i) & 15) - 8);
    return tensor;
}

void rig_set(rig *r, const char *name, pli_tensor tensor) {
    assert_ok(pli_store_set(r->store, name, &tensor, PLI_NO_DTYPE));
}

pli_tensor rig_copy(rig *r, pli_tensor tensor) {
    pli_tensor copy = zeros(r, tensor.dtype, tensor.rank, tensor.shape);
    tensor_copy(copy.data, copy.dtype, &tensor);
    return copy;
}

pli_tensor rig_get(rig *r, const char *name) {
    pli_tensor stored;
    assert_ok(pli_store_get(r->store, name, &stored));
    pli_tensor copy = rig_copy(r, stored);
    pli_tensor_free(&stored);
    return copy;
}

double number_at(pli_tensor tensor, int64_t index) {
    return scalar_cast(scalar_load(tensor.data, tensor.dtype, index), tensor.dtype, PLI_F64).real;
}

pli_tensor rig_product(rig *r, pli_tensor a, pli_tensor b, bool transposed) {
    int64_t depth = a.shape[1], columns = b.shape[!transposed];
    pli_tensor product = zeros(r, PLI_F32, SHAPE(a.shape[0], columns));
    for (int64_t i = 0; i < a.shape[0] * columns; i++) {
        double sum = 0;
        for (int64_t k = 0, row = i / columns, column = i % columns; k < depth; k++)
            sum += number_at(a, row * depth + k) *
                   number_at(b, transposed ? column * depth + k : k * columns + column);
        ((float *)product.data)[i] = (float)sum;
    }
    return product;
}

const char *rig_show(rig *r, pli_tensor tensor) {
    text_buffer out = {0};
    tensor_print_type(&out, tensor.dtype, tensor.rank, tensor.shape);
    for (int64_t i = 0; tensor.data && i < pli_tensor_count(&tensor); i++) {
        scalar value = scalar_load(tensor.data, tensor.dtype, i);
        if (dtype_is_real(tensor.dtype))
            text_printf(&out, " %.9g", value.real);
        else
            text_printf(&out, " %" PRId64, value.integer);
    }
    const char *shown = arena_string(&r->memory, text_string(&out));
    text_free(&out);
    return shown;
}

bool same_tensors(pli_tensor a, pli_tensor b) {
    bool same = a.dtype == b.dtype && a.rank == b.rank;
    for (int axis = 0; same && axis < a.rank; axis++) same = a.shape[axis] == b.shape[axis];
    return same &&
           memcmp(a.data, b.data, (size_t)pli_tensor_count(&a) * pli_dtype_size(a.dtype)) == 0;
}
