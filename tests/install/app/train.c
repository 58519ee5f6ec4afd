/* Fits y = w * x. Built with -DEXPORT it exports the step; else it trains, on the runtime alone. */
#include <pliant_nn.h>

#include <stdio.h>

static int fail(void) {
    puts(pli_last_error());
    return 1;
}

#ifdef EXPORT

static pli_value *squared_error(pli_step *step, void *context) {
    (void)context;
    pli_value *x = pli_step_field(step, "x", "f32[n]");
    pli_value *y = pli_step_field(step, "y", "f32[n]");
    pli_value *error = pli_sub(pli_mul(x, pli_step_parameter(step, "w")), y);
    pli_step_set_targets(step, pli_dim(x, 0));
    return pli_sum(pli_mul(error, error), 0);
}

int main(void) {
    pli_train_state_options options = {.size = sizeof options, .optimizer = PLI_SGD};
    pli_train_state *state = pli_train_state_new(&options);
    pli_tensor vector = {NULL, PLI_F32, 1, (int64_t[]){1}, NULL};
    pli_batch batch = {sizeof batch, PLI_FIELDS({"x", vector}, {"y", vector})};
    if (pli_train_state_add(state, "w", &(pli_tensor){&(float){0}, PLI_F32}, NULL) ||
        pli_train_state_set(state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, 0.25) ||
        pli_train_state_set(state, PLI_ALL_GROUPS, PLI_CLIP_NORM, 0) ||
        pli_export_train_step(state, pli_objective_new(squared_error, NULL), &batch, "step.so",
                              "state.safetensors", NULL))
        return fail();
    return 0;
}

#else

enum { OUTPUTS = 6, LOSS = 1 };

int main(void) {
    pli_program *step = pli_program_load("step.so");
    pli_tensor_file *file = pli_tensor_file_open("state.safetensors");
    pli_store *state = pli_store_new();
    pli_runner *runner = pli_runner_new(NULL);
    if (!step || !file || pli_runner_attach(runner, state)) return fail();
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        const char *name = pli_tensor_file_name(file, i);
        pli_tensor tensor;
        if (pli_tensor_file_get(file, name, &tensor) || pli_store_set(state, name, &tensor, 0))
            return fail();
    }
    for (int64_t n = 1; n <= 3; n++) {
        pli_tensor batch[] = {{(float[]){1, 1, 1}, PLI_F32, 1, &n, NULL},
                              {(float[]){4, 4, 4}, PLI_F32, 1, &n, NULL}};
        pli_tensor outputs[OUTPUTS];
        if (pli_run(runner, step, 2, batch, OUTPUTS, outputs)) return fail();
        printf("%g ", *(double *)outputs[LOSS].data);
        for (int i = 0; i < OUTPUTS; i++) pli_tensor_free(&outputs[i]);
    }
    return 0;
}

#endif
