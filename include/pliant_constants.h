/* Inputs that keep their values from call to call, so that they can be packed or quantised once.
 * See docs/reference/graphs.md. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_CONSTANTS_H
#define PLIANT_CONSTANTS_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A graph that reads its constants from a store, and the format of each. Any number of threads may
 * use it at once. */
typedef struct pli_constants pli_constants;

typedef struct {
    size_t size;
    /* Set at most one of these. With neither, a matrix keeps the values that its matmuls read: if
     * they read it through a cast to bf16, it is stored as bf16. */
    pli_dtype dtype;               /* f32, f16 or bf16 */
    pli_quantization quantization; /* int8 or int4 */

    /* With a `dtype` of bf16, PLI_COMPUTE_AUTO rounds activations if there is a matrix unit. */
    pli_compute compute;

    /* For each name, the axis to quantise along, or -1 for the outputs of its first reader. A
     * backward pass needs the axes of its forward pass. NULL is -1 for all. */
    const int *output_axes;
} pli_constant_options;

/* Copies a graph, with these inputs constant. Where a matmul, pli_linear_cross_entropy or, if there
 * is a dtype or a quantization, a gather of rows reads the whole of such a matrix, it now reads the
 * state "constant/NAME". Transposes, casts and a reshape that merges axes may lie between them.
 * Every other use reads the input as before, and a stored input with no other use is an input no
 * longer. Later inputs move up. Add gradients to the graph first. */
PLI_API pli_constants *pli_constants_new(const pli_graph *graph, int count,
                                         const char *const *names,
                                         const pli_constant_options *options);
PLI_API void pli_constants_free(pli_constants *constants);

/* The copy, to compile, print or export. It is valid as long as `constants`. */
PLI_API const pli_graph *pli_constants_graph(const pli_constants *constants);

typedef struct {
    size_t size;
    bool is_input; /* calls still pass it */
    /* The state's name, valid as long as `constants`. If NULL, it is not stored and the rest is 0.
     */
    const char *state;
    pli_dtype dtype;
    pli_quantization quantization;
    int output_axis; /* this and `compute` are 0 unless it is quantised */
    pli_compute compute;
} pli_constant_info;

PLI_API pli_status pli_constants_get_info(const pli_constants *constants, const char *name,
                                          pli_constant_info *info);

/* Copies a constant's value into a store, in its format. Does nothing if it is not stored. */
PLI_API pli_status pli_constants_set(const pli_constants *constants, pli_store *store,
                                     const char *name, const pli_tensor *value);

#ifdef __cplusplus
}
#endif
#endif
