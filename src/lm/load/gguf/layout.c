/* Reordering, transposing and converting a tensor. Quantised blocks move whole. */
#include "lm/load/gguf/layout.h"

#include "base/error.h"
#include "base/tensor.h"

/* Rows of blocks, in the file's order. A float is a block of one. */
typedef struct {
    const char *bytes;
    pli_dtype dtype;
    int64_t rows, columns, block_weights;
    size_t block_bytes;
} stored_matrix;

static stored_matrix matrix_of(const gguf_match *match) {
    const gguf_tensor *tensor = match->tensor;
    const gguf_weight *weight = &match->weight;
    int64_t count = pli_tensor_count(&(pli_tensor){.rank = weight->rank, .shape = weight->shape});
    int64_t rows = weight->shape[weight->output_axis];
    return (stored_matrix){.bytes = tensor->file->contents.bytes + tensor->begin,
                           .dtype = tensor->type.dtype,
                           .rows = rows,
                           .columns = count / rows,
                           .block_weights = tensor->type.block_weights,
                           .block_bytes = (size_t)tensor->type.block_bytes};
}

static int64_t place_of(const gguf_match *match, gguf_order *order, int64_t index) {
    return order ? order(match->config, index) : index;
}

static bool moves_whole_blocks(const gguf_match *match, stored_matrix stored) {
    for (int64_t i = 0; match->fixup.column && i < stored.columns; i++) {
        int64_t within = i % stored.block_weights;
        int64_t start = match->fixup.column(match->config, i - within);
        if (start % stored.block_weights != 0 ||
            match->fixup.column(match->config, i) != start + within)
            return false;
    }
    return true;
}

void gguf_layout_choose_type(gguf_match *match) {
    stored_matrix stored = matrix_of(match);
    gguf_weight *weight = &match->weight;
    bool widens = match->fixup.value || !moves_whole_blocks(match, stored);
    weight->quantization = widens ? PLI_QUANTIZATION_NONE : match->tensor->type.quantization;
    weight->dtype = widens ? PLI_F32 : stored.dtype;
    weight->bytes =
        widens ? (size_t)(stored.rows * stored.columns) * sizeof(float) : match->tensor->bytes;
}

/* A quantised matrix stays as it is, since the store takes blocks output by output. */
static bool is_transposed(const gguf_weight *weight) {
    return weight->output_axis == 1 && !weight->quantization;
}

bool gguf_layout_needs_copy(const gguf_match *match) {
    const gguf_fixup *fixup = &match->fixup;
    return fixup->row || fixup->column || fixup->value || is_transposed(&match->weight) ||
           (uintptr_t)matrix_of(match).bytes % pli_dtype_size(match->weight.dtype) != 0;
}

static void copy_row(const gguf_match *match, stored_matrix from, int64_t row, char *to) {
    int64_t blocks = from.columns / from.block_weights;
    const char *source =
        from.bytes + (size_t)(place_of(match, match->fixup.row, row) * blocks) * from.block_bytes;
    if (!match->fixup.column && !match->fixup.value) {
        memcpy(to, source, (size_t)blocks * from.block_bytes);
        return;
    }
    for (int64_t i = 0; i < blocks; i++) {
        int64_t block =
            place_of(match, match->fixup.column, i * from.block_weights) / from.block_weights;
        if (match->fixup.value)
            ((float *)to)[i] =
                (float)match->fixup.value(scalar_load(source, from.dtype, block).real);
        else
            memcpy(to + (size_t)i * from.block_bytes, source + (size_t)block * from.block_bytes,
                   from.block_bytes);
    }
}

static void reorder(const gguf_match *match, stored_matrix from, char *to) {
    size_t row_bytes = match->weight.bytes / (size_t)from.rows;
    for (int64_t row = 0; row < from.rows; row++)
        copy_row(match, from, row, to + (size_t)row * row_bytes);
}

/* Works in strips of the source's rows, which stay in the cache from one column to the next. No
 * architecture has a fix-up for such a matrix. */
static void transpose(stored_matrix from, char *to) {
    enum { STRIP = 16 };
    size_t columns = (size_t)from.columns, rows = (size_t)from.rows, bytes = from.block_bytes;
    for (size_t first = 0; first < rows; first += STRIP)
        for (size_t column = 0; column < columns; column++)
            for (size_t row = first; row < first + STRIP && row < rows; row++)
                memcpy(to + (column * rows + row) * bytes,
                       from.bytes + (row * columns + column) * bytes, bytes);
}

static pli_status decode(const gguf_tensor *tensor, stored_matrix blocks, pli_tensor *floats) {
    pli_store *store = pli_store_new();
    if (!store) return pli_last_status();
    pli_weight_options options = {
        .size = sizeof options, .quantization = tensor->type.quantization, .threads = 1};
    pli_status status =
        pli_store_set_blocks(store, "weight", (int64_t[]){blocks.rows, blocks.columns},
                             blocks.bytes, tensor->bytes, &options);
    if (status == PLI_OK) status = pli_store_get(store, "weight", floats);
    pli_store_free(store);
    return status;
}

pli_status gguf_layout_copy(const gguf_match *match, char *to) {
    stored_matrix from = matrix_of(match);
    pli_tensor floats = {0};
    if (match->tensor->type.quantization && !match->weight.quantization) {
        TRY(decode(match->tensor, from, &floats));
        if (!floats.data) return PLI_OK; /* it is empty */
        from = (stored_matrix){floats.data, PLI_F32, from.rows, from.columns, 1, sizeof(float)};
    }
    if (is_transposed(&match->weight))
        transpose(from, to);
    else
        reorder(match, from, to);
    pli_tensor_free(&floats);
    return PLI_OK;
}
