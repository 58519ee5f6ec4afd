/* A step's work, worked out from its operands: the arithmetic that it needs, and each byte once. */
#include "runtime/profile.h"

#include "base/clock.h"
#include "kernels/attention_rows.h"
#include "kernels/formats/format.h"
#include "runtime/cpu.h"

#include <inttypes.h>
#include <stdio.h>

enum { FORM_BYTES = 96 };

static pli_profile_callback *callback;
static void *callback_context;

void pli_set_profile_callback(pli_profile_callback *function, void *context) {
    callback = function;
    callback_context = context;
}

bool profile_is_on(void) { return callback; }

static double elements_of(const strided *x) {
    double count = 1;
    for (int axis = 0; axis < x->rank; axis++) count *= (double)x->shape[axis];
    return count;
}

static double bytes_of(const strided *x) {
    if (x->format) return elements_of(x) * bits_per_weight(x->format) / 8;
    return elements_of(x) * (double)pli_dtype_size(x->dtype);
}

static void describe_matmuls(pli_kernel_profile *p, char *form, const strided *left,
                             const strided *rights, int count) {
    int64_t rows = 1, depth = left->shape[left->rank - 1], columns = 0;
    for (int axis = 0; axis < left->rank - 1; axis++) rows *= left->shape[axis];
    for (const strided *right = rights; right < rights + count; right++) {
        columns += right->shape[right->rank - 1];
        p->bytes += bytes_of(right);
    }
    p->kind = "matmul";
    p->flops = 2 * elements_of(left) * (double)columns;
    p->bytes += bytes_of(left) + (double)rows * (double)columns * sizeof(float);
    snprintf(form, FORM_BYTES, "%" PRId64 " x %" PRId64 " x %" PRId64 " %s", rows, depth, columns,
             rights->format ? pli_quantization_name(quantization_of(rights->format))
                            : pli_dtype_name(rights->dtype));
}

static void describe_attention(pli_kernel_profile *p, char *form, const kernel_problem *problem,
                               bool backward, bool reads_lengths) {
    const strided *q = &problem->operands[ATTENTION_QUERIES],
                  *v = &problem->operands[ATTENTION_VALUES];
    double pairs = 0, keys = 0, width = (double)(q->shape[3] + v->shape[3]);
    for (int64_t index = 0; reads_lengths && index < attention_row_count(problem); index++) {
        attention_row row = describe_row(problem, index);
        for (int64_t token = row.first_token; token < row.first_token + row.tokens; token++) {
            key_range seen = visible_keys(problem, &row, token, token);
            pairs += (double)(seen.end - seen.begin);
            keys += token == row.first_token ? (double)(row.keys - seen.begin) : 0;
        }
    }
    p->kind = backward ? "attention backward" : "attention";
    p->flops = (backward ? 4 : 2) * pairs * width * (double)q->shape[2];
    p->bytes =
        2 * bytes_of(q) + keys * width * (double)v->shape[2] * (double)pli_dtype_size(v->dtype);
    snprintf(form, FORM_BYTES, "%" PRId64 " x %" PRId64 " x %" PRId64 " %s",
             q->shape[0] * q->shape[1], q->shape[2], q->shape[3], pli_dtype_name(v->dtype));
}

static void describe_cross_entropy(pli_kernel_profile *p, char *form, const plan_step *step,
                                   const strided *operands) {
    const strided right = strided_transpose(&operands[CROSS_ENTROPY_WEIGHT]);
    describe_matmuls(p, form, &operands[CROSS_ENTROPY_INPUT], &right, 1);
    p->kind = "cross-entropy";
    p->flops *= 1 + (step->kernel.results[CROSS_ENTROPY_INPUT_GRADIENT] != NO_BUFFER) +
                (step->kernel.results[CROSS_ENTROPY_WEIGHT_GRADIENT] != NO_BUFFER);
}

static void describe_kernel(pli_kernel_profile *p, char *form, const frame *own,
                            const plan_step *step, bool on_host) {
    kernel_problem problem;
    cpu_resolve_kernel(own, step, &problem);
    if (step->kernel.id == KERNEL_CROSS_ENTROPY) {
        describe_cross_entropy(p, form, step, problem.operands);
    } else if (step->kernel.id == KERNEL_SORT) {
        p->kind = "sort";
        p->bytes = bytes_of(problem.operands) + elements_of(problem.operands) * sizeof(int64_t);
    } else {
        describe_attention(p, form, &problem, step->kernel.id == KERNEL_ATTENTION_BACKWARD,
                           on_host);
    }
}

void profile_step(const call_stack *stack, const frame *own, const routine *code, int index,
                  int count, double start) {
    char form[FORM_BYTES] = "";
    pli_kernel_profile p = {sizeof p, .form = form,           index, (int)(own - stack->frames),
                            start,    clock_seconds() - start};
    const plan_step *step = &code->steps.items[index];
    strided left, rights[MATMUL_MOST_JOINED] = {0};
    switch (step->kind) {
    case STEP_LOOPS:
        p.kind = "fused";
        p.bytes = (double)own->slots[step->nest.rows] * (double)own->slots[step->nest.columns] *
                  step->nest.element_bytes;
        snprintf(form, sizeof form, "%" PRId64 " x %" PRId64 ", %d bytes each",
                 own->slots[step->nest.rows], own->slots[step->nest.columns],
                 step->nest.element_bytes);
        break;
    case STEP_MATMUL:
        cpu_resolve(own, &step->views[0], &left);
        for (int i = 0; i < count; i++) cpu_resolve(own, &step[i].views[1], &rights[i]);
        describe_matmuls(&p, form, &left, rights, count);
        break;
    case STEP_KERNEL: describe_kernel(&p, form, own, step, stack->cpu.isa); break;
    case STEP_COPY:
        p.kind = "copy";
        p.bytes = 2 * (double)own->slots[step->copy.bytes];
        break;
    case STEP_CHECK: p.kind = "check"; break;
    case STEP_REPEAT: p.kind = "loop"; break;
    case STEP_EXCHANGE: p.kind = "exchange"; break;
    case STEP_CALL: p.kind = "reference"; break;
    }
    callback(callback_context, &p);
}
