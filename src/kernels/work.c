/* Counting a launch's flops and bytes from its operands. */
#include "kernels/work.h"

#include "kernels/attention_rows.h"
#include "kernels/formats/format.h"

#include <inttypes.h>
#include <stdio.h>

double work_elements(const strided *x) {
    double count = 1;
    for (int axis = 0; axis < x->rank; axis++) count *= (double)x->shape[axis];
    return count;
}

double work_bytes(const strided *x) {
    if (x->format) return work_elements(x) * bits_per_weight(x->format) / 8;
    return work_elements(x) * (double)pli_dtype_size(x->dtype);
}

void write_form(kernel_work *work, int64_t a, int64_t b, int64_t c, const char *type) {
    snprintf(work->form, sizeof work->form, "%" PRId64 " x %" PRId64 " x %" PRId64 " %s", a, b, c,
             type);
}

void matmul_describe(kernel_work *work, const strided *left, const strided *rights, int count) {
    int64_t rows = 1, depth = left->shape[left->rank - 1], columns = 0;
    for (int axis = 0; axis < left->rank - 1; axis++) rows *= left->shape[axis];
    work->bytes = 0;
    for (const strided *right = rights; right < rights + count; right++) {
        columns += right->shape[right->rank - 1];
        work->bytes += work_bytes(right);
    }
    work->kind = "matmul";
    work->flops = 2 * work_elements(left) * (double)columns;
    work->bytes += work_bytes(left) + (double)rows * (double)columns * sizeof(float);
    write_form(work, rows, depth, columns,
               rights->format ? pli_quantization_name(quantization_of(rights->format))
                              : pli_dtype_name(rights->dtype));
}

void attention_describe(kernel_work *work, const kernel_problem *problem) {
    const strided *q = &problem->operands[ATTENTION_QUERIES],
                  *v = &problem->operands[ATTENTION_VALUES];
    double pairs = 0, keys = 0, width = (double)(q->shape[3] + v->shape[3]);
    for (int64_t index = 0; work->on_host && index < attention_row_count(problem); index++) {
        attention_row row = describe_row(problem, index);
        for (int64_t token = row.first_token; token < row.first_token + row.tokens; token++) {
            key_range seen = visible_keys(problem, &row, token, token);
            pairs += (double)(seen.end - seen.begin);
            keys += token == row.first_token ? (double)(row.keys - seen.begin) : 0;
        }
    }
    work->flops = 2 * pairs * width * (double)q->shape[2];
    const double key_bytes =
        width * (double)pli_dtype_size(v->dtype) + (v->dtype == PLI_I8 ? 2 * sizeof(float) : 0);
    work->bytes = 2 * work_bytes(q) + keys * key_bytes * (double)v->shape[2];
    write_form(work, q->shape[0] * q->shape[1], q->shape[2], q->shape[3], pli_dtype_name(v->dtype));
}

void attention_backward_describe(kernel_work *work, const kernel_problem *problem) {
    attention_describe(work, problem);
    work->kind = "attention backward";
    work->flops *= 2;
}

void kernel_describe(kernel_work *work, kernel_id id, const kernel_problem *problem) {
    work->kind = kernel_signatures[id].name;
    for (int i = 0; i < kernel_signatures[id].operands; i++)
        if (problem->operands[i].data) work->bytes += work_bytes(&problem->operands[i]);
    if (cpu_kernels[id]->describe) cpu_kernels[id]->describe(work, problem);
}
