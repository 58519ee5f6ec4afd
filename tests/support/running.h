/* A cmocka fixture that builds, compiles and runs graphs, and frees whatever a test made. */
#ifndef PLIANT_TESTS_RUNNING_H
#define PLIANT_TESTS_RUNNING_H

#include "base/arena.h"
#include "base/memory.h"
#include "support/testing.h"

enum { RIG_THREADS = 3, RIG_MOST_OUTPUTS = 128 };

typedef struct {
    pli_backend backend;
    pli_store *store;
    pli_runner *runner;   /* has the store attached */
    pli_program *program; /* the one that RUN calls: at first, the latest */
    pli_tensor outputs[RIG_MOST_OUTPUTS];

    arena memory;
    VEC(pli_graph *) graphs;
    VEC(pli_program *) programs;
} rig;

/* A test with a rig `r` and an empty graph `g`. List it with ON or ON_EACH_BACKEND. */
#define RIG_TEST(name)                                                         \
    static void name##_body(rig *r, pli_graph *g);                             \
    static void name(void **state) { name##_body(*state, rig_graph(*state)); } \
    static void name##_body(rig *r __attribute__((unused)), pli_graph *g __attribute__((unused)))

#define ON(backend, test)                                                        \
    {                                                                            \
#test " on " #backend, test, rig_set_up, rig_tear_down, &(pli_backend) { \
            PLI_BACKEND_##backend                                                \
        }                                                                        \
    }
#define ON_EACH_BACKEND(test) ON(NATIVE, test), ON(INTERPRETER, test), ON(REFERENCE, test)

int rig_set_up(void **state);
int rig_tear_down(void **state);

pli_graph *rig_graph(rig *r);
pli_program *rig_compile(rig *r, const pli_graph *graph);
pli_program_info rig_info(const rig *r);

/* The results stay in r->outputs until the next call. */
pli_status rig_run(rig *r, int count, const pli_tensor *inputs);
#define RUN(r, ...) rig_run(r, PLI_LIST_OF(pli_tensor, __VA_ARGS__))

/* ---- Tensors ---- */

#define SHAPE(...) PLI_LIST_OF(int64_t, __VA_ARGS__)
#define VECTOR_OF(type, dtype, ...)                                                                \
    ((pli_tensor){(type[]){__VA_ARGS__}, dtype, 1, (int64_t[]){COUNT_OF(((type[]){__VA_ARGS__}))}, \
                  NULL})
#define F32S(...) VECTOR_OF(float, PLI_F32, __VA_ARGS__)
#define I64S(...) VECTOR_OF(int64_t, PLI_I64, __VA_ARGS__)
#define F32(value) ((pli_tensor){.data = &(float){value}, .dtype = PLI_F32})
#define I64(value) ((pli_tensor){.data = &(int64_t){value}, .dtype = PLI_I64})

/* The same memory with another shape. NULL strides mean row-major. */
pli_tensor viewed(pli_tensor tensor, int rank, const int64_t *shape, const int64_t *strides);

/* 0, 1, 2 and so on. */
pli_tensor rig_counting(rig *r, pli_dtype dtype, int rank, const int64_t *shape);

/* Seeded whole numbers from -8 to 7: they, and sums of their products, are exact in any order. */
pli_tensor rig_noise(rig *r, int seed, pli_dtype dtype, int rank, const int64_t *shape);

void rig_set(rig *r, const char *name, pli_tensor tensor);
pli_tensor rig_get(rig *r, const char *name);
pli_tensor rig_copy(rig *r, pli_tensor tensor);

/* Element `index` of a row-major tensor. */
double number_at(pli_tensor tensor, int64_t index);

/* a @ b, or a @ b.T, in f32 by plain loops. */
pli_tensor rig_product(rig *r, pli_tensor a, pli_tensor b, bool transposed);

/* The type, then the elements: "f32[2,2] 1 2 3 4". */
const char *rig_show(rig *r, pli_tensor tensor);

#define assert_output(r, index, text) assert_string_equal(rig_show(r, (r)->outputs[index]), text)
#define assert_state(r, name, text) assert_string_equal(rig_show(r, rig_get(r, name)), text)

/* Equal in type and in every bit. */
bool same_tensors(pli_tensor a, pli_tensor b);

/* The call is refused as a bad argument, with a message that contains each of the strings. */
#define assert_refused(call, ...)                   \
    do {                                            \
        assert_int_equal(call, PLI_ERROR_ARGUMENT); \
        assert_error_has(__VA_ARGS__);              \
    } while (0)

#endif
