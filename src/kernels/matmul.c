/* Matmul's entry points, which choose a driver. The arithmetic follows from the operands' types,
 * and never from a size. */
#include "kernels/matmul.h"

int64_t matmul_workspace_floats(void) {
    return int_max(float_matmul_workspace_floats(), packed_matmul_workspace_floats());
}

static bool is_empty(const matmul_problem *problem) {
    const matmul_sizes sizes = sizes_of(problem);
    return sizes.batches == 0 || sizes.rows == 0 || sizes.columns == 0;
}

void matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count) {
    for (int first = 0, end; first < count; first = end) {
        end = first + 1;
        if (is_empty(&problems[first])) continue;
        const int form = packed_left_form(cpu->isa, &problems[first]);
        while (end < count && !is_empty(&problems[end]) &&
               packed_left_form(cpu->isa, &problems[end]) == form)
            end++;
        (form ? packed_matmul_run : float_matmul_run)(cpu, problems + first, end - first);
    }
}

typedef struct {
    const isa *set;
    float *result;
    int64_t stride;
    bool add;
} destination;

static void store_block(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                        int64_t column_end, const float *block, int64_t block_stride) {
    const destination *to = context;
    matrix part = {block, PLI_F32, row_end - row_begin, column_end - column_begin, block_stride, 1};
    float *result = to->result + row_begin * to->stride + column_begin;
    if (!to->add) to->set->copy(result, to->stride, &part);
    for (int64_t row = 0; to->add && row < part.rows; row++)
        to->set->add(result + row * to->stride, block + row * block_stride, part.columns);
}

void matmul_into(const cpu_context *cpu, matmul_problem problem, float *result, int64_t stride,
                 bool add) {
    destination to = {cpu->isa, result, stride, add};
    problem.epilogue = store_block;
    problem.context = &to;
    matmul_run(cpu, &problem, 1);
}
