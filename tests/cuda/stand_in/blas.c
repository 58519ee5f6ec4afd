/* The stand-in for cuBLASLt. It enforces the manual's rules: column-major layouts, and the
 * alignments that were promised when the algorithm was chosen. */
#include "base/scalar.h"
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum { A, B, C, D, MATRICES, KC = 32 };

struct blas_handle {
    int unused;
};

struct blas_operation {
    int32_t transposes[2];
};

struct blas_layout {
    cudaDataType_t type;
    int64_t rows, columns, stride, batch_stride;
    int32_t batches;
};

struct blas_preference {
    uint64_t workspace_bytes;
    uint32_t alignments[MATRICES];
};

/* What a blas_algorithm holds. */
typedef struct {
    struct blas_preference promised;
    int64_t problem;
} algorithm;

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status ? "an error" : "success";
}

static cublasStatus_t release(void *object) {
    EXPECT(object);
    free(object);
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set(void *field, size_t field_bytes, const void *value, size_t bytes) {
    EXPECT(bytes == field_bytes);
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

#define SET(field) set(&(field), sizeof(field), value, bytes)

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    IN_CONTEXT();
    EXPECT(!is_capturing());
    *handle = zeroed(sizeof **handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return release(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
    EXPECT(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F);
    *operation = zeroed(sizeof **operation);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t bytes) {
    EXPECT(which == CUBLASLT_MATMUL_DESC_TRANSA || which == CUBLASLT_MATMUL_DESC_TRANSB);
    return SET(operation->transposes[which == CUBLASLT_MATMUL_DESC_TRANSB]);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return release(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
    EXPECT(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF);
    EXPECT(rows > 0 && columns > 0 && stride >= (int64_t)rows);
    *layout = zeroed(sizeof **layout);
    **layout = (struct blas_layout){type, (int64_t)rows, (int64_t)columns, stride, 0, 1};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void *value, size_t bytes) {
    if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return SET(layout->batches);
    EXPECT(which == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    return SET(layout->batch_stride);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return release(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    *preference = zeroed(sizeof **preference);
    **preference = (struct blas_preference){0, {256, 256, 256, 256}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void *value, size_t bytes) {
    if (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return SET(preference->workspace_bytes);
    int matrix = which - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    EXPECT(matrix >= A && matrix <= D);
    return SET(preference->alignments[matrix]);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return release(preference);
}

/* ---- D = op(A) op(B) ---- */

typedef struct {
    struct blas_operation operation;
    struct blas_layout layouts[MATRICES];
    const void *data[MATRICES];
    void *workspace;
    size_t workspace_bytes;
} product;

static int64_t depth_of(const product *p) {
    return p->operation.transposes[A] ? p->layouts[A].rows : p->layouts[A].columns;
}

static int64_t item_bytes(const struct blas_layout *layout) {
    return layout->type == CUDA_R_32F ? 4 : 2;
}

/* Checks the shapes, and returns a hash of them. */
static int64_t check_problem(const product *p) {
    const struct blas_layout *a = &p->layouts[A], *b = &p->layouts[B], *d = &p->layouts[D];
    const int32_t *transposes = p->operation.transposes;
    EXPECT((transposes[A] | transposes[B] | CUBLAS_OP_T) == CUBLAS_OP_T);
    EXPECT(a->type == b->type && d->type == CUDA_R_32F && p->layouts[C].type == d->type);
    EXPECT((transposes[A] ? a->columns : a->rows) == d->rows);
    EXPECT((transposes[B] ? b->rows : b->columns) == d->columns);
    EXPECT((transposes[B] ? b->columns : b->rows) == depth_of(p));
    EXPECT(d->batches == 1 || d->batch_stride >= d->stride * d->columns);
    int64_t hash = 2 * transposes[A] + transposes[B];
    for (const struct blas_layout *m = a; m <= d; m++) {
        EXPECT(m->batches == d->batches && m->batches >= 1 && m->batch_stride >= 0);
        const int64_t words[] = {m->type,   m->rows,    m->columns,
                                 m->stride, m->batches, m->batch_stride};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            hash = random_bits(hash, words[i]);
    }
    return hash;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *found) {
    IN_CONTEXT();
    EXPECT(handle && wanted >= 1);
    algorithm chosen = {*preference,
                        check_problem(&(product){*operation, .layouts = {*a, *b, *c, *d}})};
    *results = (blas_heuristic){.workspaceSize = preference->workspace_bytes};
    memcpy(&results->algo, &chosen, sizeof chosen);
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

static float entry(const product *p, int which, int64_t batch, int64_t row, int64_t column) {
    const struct blas_layout *m = &p->layouts[which];
    int64_t index =
        batch * m->batch_stride +
        (p->operation.transposes[which] ? row * m->stride + column : column * m->stride + row);
    if (m->type == CUDA_R_32F) return ((const float *)p->data[which])[index];
    uint16_t bits = ((const uint16_t *)p->data[which])[index];
    return m->type == CUDA_R_16F ? f16_to_f32(bits) : bf16_to_f32(bits);
}

static void add_times(float *restrict sums, const float *restrict terms, float factor,
                      int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) sums[i] += terms[i] * factor;
}

static void multiply(const product *p, int64_t batch, float *panel) {
    const struct blas_layout *d = &p->layouts[D];
    float *result = (float *)p->data[D] + batch * d->batch_stride;
    for (int64_t j = 0; j < d->columns; j++)
        memset(result + j * d->stride, 0, (size_t)d->rows * sizeof(float));
    for (int64_t first = 0; first < depth_of(p); first += KC) {
        int64_t count = int_min(KC, depth_of(p) - first);
        for (int64_t i = 0; i < d->rows; i++)
            for (int64_t k = 0; k < count; k++)
                panel[k * d->rows + i] = entry(p, A, batch, i, first + k);
        for (int64_t j = 0; j < d->columns; j++)
            for (int64_t k = 0; k < count; k++)
                add_times(result + j * d->stride, panel + k * d->rows,
                          entry(p, B, batch, first + k, j), d->rows);
    }
}

static size_t span_of(const struct blas_layout *m) {
    return (size_t)(((m->batches - 1) * m->batch_stride + (m->columns - 1) * m->stride + m->rows) *
                    item_bytes(m));
}

static void run_product(const void *arguments) {
    const product *p = arguments;
    for (int i = A; i < MATRICES; i++) expect_live(p->data[i], span_of(&p->layouts[i]), "cuBLASLt");
    for (int i = A; i <= B; i++)
        EXPECT((const char *)p->data[i] + span_of(&p->layouts[i]) <= (const char *)p->data[D] ||
               (const char *)p->data[D] + span_of(&p->layouts[D]) <= (const char *)p->data[i]);
    expect_live(p->workspace, p->workspace_bytes, "cuBLASLt's workspace");
    float *panel = zeroed((size_t)p->layouts[D].rows * KC * sizeof(float));
    for (int64_t batch = 0; batch < p->layouts[D].batches; batch++) multiply(p, batch, panel);
    free(panel);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t a_layout,
                              const void *b, cublasLtMatrixLayout_t b_layout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *given,
                              void *workspace, size_t workspace_bytes, CUstream stream) {
    IN_CONTEXT();
    product p = {*operation,
                 {*a_layout, *b_layout, *c_layout, *d_layout},
                 {a, b, c, d},
                 workspace,
                 workspace_bytes};
    algorithm chosen;
    memcpy(&chosen, given, sizeof chosen);
    EXPECT(handle && *(const float *)alpha == 1 && *(const float *)beta == 0);
    EXPECT(chosen.problem == check_problem(&p));
    EXPECT(workspace_bytes >= chosen.promised.workspace_bytes && (uintptr_t)workspace % 256 == 0);
    for (int i = A; i < MATRICES; i++) {
        const struct blas_layout *m = &p.layouts[i];
        uint64_t strides = (uint64_t)((m->stride | m->batch_stride) * item_bytes(m));
        EXPECT(((uintptr_t)p.data[i] | strides) % chosen.promised.alignments[i] == 0);
    }
    stand_in.products += !is_capturing();
    stand_in.tensor_core_products += !is_capturing() && a_layout->type != CUDA_R_32F;
    enqueue(stream, run_product, &p, sizeof p);
    return CUBLAS_STATUS_SUCCESS;
}
