/* Matmuls by cuBLASLt. It is column-major, so it computes the transpose of the result: our right
 * operand is its A, and our left one its B. Sums are in f32, and TF32 is not used. */
#include "base/memory.h"
#include "runtime/cuda/session.h"

#include <string.h>

enum { WORKSPACE_BYTES = 32 << 20 /* what NVIDIA advises for Hopper */, CACHED_SHAPES = 256 };

struct blas_session {
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    void *workspace;
    struct {
        product_shape shape;
        blas_algorithm algorithm;
    } cached[CACHED_SHAPES];
};

static pli_status blas_status(cublasStatus_t result, const char *call) {
    if (result == CUBLAS_STATUS_SUCCESS) return PLI_OK;
    return pli_fail(result == CUBLAS_STATUS_ALLOC_FAILED ? PLI_ERROR_MEMORY : PLI_ERROR_DEVICE,
                    "CUDA: %s failed: %s (status %d)", call, blas.cublasLtGetStatusString(result),
                    result);
}

#define BLAS(call, ...) blas_status(blas.call(__VA_ARGS__), #call)
#define SET(kind, object, attribute, type, value) \
    BLAS(cublasLt##kind##SetAttribute, object, attribute, &(type){(type)(value)}, sizeof(type))

void blas_close(struct blas_session *session) {
    if (!session) return;
    if (session->preference) blas.cublasLtMatmulPreferenceDestroy(session->preference);
    if (session->handle) blas.cublasLtDestroy(session->handle);
    cuda_free(session->workspace);
    mem_free(session);
}

static pli_status set_up(struct blas_session *b) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    TRY(BLAS(cublasLtCreate, &b->handle));
    TRY(BLAS(cublasLtMatmulPreferenceCreate, &b->preference));
    TRY(SET(MatmulPreference, b->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
            WORKSPACE_BYTES));
    for (int i = 0; i < COUNT_OF(alignments); i++)
        TRY(SET(MatmulPreference, b->preference, alignments[i], uint32_t, VECTOR_BYTES));
    b->workspace = cuda_allocate(WORKSPACE_BYTES);
    return b->workspace ? PLI_OK : pli_last_status();
}

static pli_status open_blas(cuda_session *s) {
    struct blas_session *b = mem_zeroed(1, sizeof *b);
    pli_status status = b ? set_up(b) : PLI_ERROR_MEMORY;
    if (status == PLI_OK)
        s->blas = b;
    else
        blas_close(b);
    return status;
}

/* ---- Descriptors ---- */

typedef struct {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, c;
} descriptors;

/* Describes a row-major matrix of this shape, or one that is stored as its transpose. */
static pli_status describe_matrix(cublasLtMatrixLayout_t *layout, int64_t dtype, int64_t rows,
                                  int64_t columns, int64_t transposed, int64_t stride,
                                  int64_t batches, int64_t batch_stride) {
    cudaDataType_t type = dtype == PLI_F32   ? CUDA_R_32F
                          : dtype == PLI_F16 ? CUDA_R_16F
                                             : CUDA_R_16BF;
    TRY(BLAS(cublasLtMatrixLayoutCreate, layout, type, (uint64_t)(transposed ? rows : columns),
             (uint64_t)(transposed ? columns : rows), stride));
    if (batches == 1) return PLI_OK;
    TRY(SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t, batches));
    return SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
               batch_stride);
}

static pli_status describe(descriptors *d, const product_shape *p) {
    TRY(BLAS(cublasLtMatmulDescCreate, &d->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
            p->right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
            p->left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY(describe_matrix(&d->a, p->dtype, p->depth, p->columns, p->right_transposed, p->right_stride,
                        p->batches, p->right_batch_stride));
    TRY(describe_matrix(&d->b, p->dtype, p->rows, p->depth, p->left_transposed, p->left_stride,
                        p->batches, p->left_batch_stride));
    return describe_matrix(&d->c, PLI_F32, p->rows, p->columns, false, p->result_stride, p->batches,
                           p->rows * p->result_stride);
}

static void destroy_descriptors(descriptors *d) {
    if (d->a) blas.cublasLtMatrixLayoutDestroy(d->a);
    if (d->b) blas.cublasLtMatrixLayoutDestroy(d->b);
    if (d->c) blas.cublasLtMatrixLayoutDestroy(d->c);
    if (d->operation) blas.cublasLtMatmulDescDestroy(d->operation);
}

/* ---- Products ---- */

static pli_status ask_for_algorithm(const struct blas_session *b, const descriptors *d,
                                    blas_product *product) {
    blas_heuristic best = {.state = CUBLAS_STATUS_SUCCESS};
    int found = 0;
    cublasStatus_t result = blas.cublasLtMatmulAlgoGetHeuristic(
        b->handle, d->operation, d->a, d->b, d->c, d->c, b->preference, 1, &best, &found);
    const product_shape *p = &product->shape;
    product->algorithm = best.algo;
    if (result == CUBLAS_STATUS_NOT_SUPPORTED || (result == CUBLAS_STATUS_SUCCESS && !found))
        return FAIL(PLI_ERROR_UNSUPPORTED, "cuBLASLt cannot multiply %lld x %lld x %lld in %s",
                    (long long)p->rows, (long long)p->depth, (long long)p->columns,
                    pli_dtype_name((pli_dtype)p->dtype));
    return blas_status(result, "cublasLtMatmulAlgoGetHeuristic");
}

pli_status blas_choose_algorithm(cuda_session *s, blas_product *product) {
    if (!s->blas) TRY(open_blas(s));
    size_t at = XXH3_64bits(&product->shape, sizeof product->shape) % CACHED_SHAPES;
    if (memcmp(&s->blas->cached[at].shape, &product->shape, sizeof product->shape) == 0) {
        product->algorithm = s->blas->cached[at].algorithm;
        return PLI_OK;
    }
    descriptors d = {0};
    pli_status status = describe(&d, &product->shape);
    if (status == PLI_OK) status = ask_for_algorithm(s->blas, &d, product);
    destroy_descriptors(&d);
    TRY(status);
    s->blas->cached[at].shape = product->shape;
    s->blas->cached[at].algorithm = product->algorithm;
    return PLI_OK;
}

pli_status blas_launch(cuda_session *s, const blas_product *product) {
    static const float one = 1, zero = 0;
    descriptors d = {0};
    pli_status status = describe(&d, &product->shape);
    if (status == PLI_OK)
        status = BLAS(cublasLtMatmul, s->blas->handle, d.operation, &one, product->right, d.a,
                      product->left, d.b, &zero, product->result, d.c, product->result, d.c,
                      &product->algorithm, s->blas->workspace, WORKSPACE_BYTES, s->stream);
    destroy_descriptors(&d);
    return status;
}
