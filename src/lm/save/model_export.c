/* A model's program as an export. Its label says which models it suits: those with the same
 * configuration and dtypes, whatever the values of their weights. It also says how activations are
 * rounded, which a model that leaves that open takes over. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/common/json_text.h"
#include "lm/models/arithmetic.h"
#include "lm/models/weight_formats.h"
#include "lm/network/custom.h"

#include <inttypes.h>
#include <string.h>

/* The number changes if the arguments of step.c's program ever do. */
#define LABEL_START "language model "
#define LABEL_VERSION "1: "

/* Saving a model rewrites or adds these, and none of them shapes the program. */
static const char *const idle_keys[] = {
    "_name_or_path", "transformers_version", "torch_dtype",  "dtype",
    "use_cache",     "bos_token_id",         "eos_token_id", "tie_word_embeddings"};

/* FNV-1a: it tells configurations apart, and guards against nobody. */
static uint64_t hash_of(const text_buffer *text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < text->length; i++)
        hash = (hash ^ (unsigned char)text->bytes[i]) * 0x100000001b3;
    return hash;
}

static char *label_of(const pli_model *model, pli_compute compute) {
    if (weight_table_adapter_parameters(&model->weights)) {
        pli_fail(PLI_ERROR_UNSUPPORTED, "an export does not go with an adapter; merge it first");
        return NULL;
    }
    if (custom_definition(&model->config)) {
        pli_fail(PLI_ERROR_UNSUPPORTED, "an export cannot tell one defined model from another; "
                                        "give pli_model_graph to pli_export");
        return NULL;
    }
    json_t *config = json_copy(model->config_file.root);
    for (int i = 0; i < COUNT_OF(idle_keys); i++) json_object_del(config, idle_keys[i]);
    text_buffer text = {0}, label = {0};
    json_text_print(&text, config, JSON_SORT_KEYS | JSON_COMPACT);
    json_decref(config);
    const char *quantization = pli_quantization_name(weight_formats_commonest(&model->weights));
    text_printf(&label,
                LABEL_START LABEL_VERSION "%s with %s%s%s weights, %s head, %s cache and the "
                                          "configuration %016" PRIx64,
                model->config.family->model_type, quantization ? quantization : "",
                quantization ? " and " : "", pli_dtype_name(weight_table_dtype(&model->weights)),
                model->config.tied ? "a tied" : "its own",
                pli_dtype_name(arithmetic_kv_dtype(model, compute)), hash_of(&text));
    pli_compute arithmetic = arithmetic_for(model, compute);
    if (arithmetic != PLI_COMPUTE_F32)
        text_printf(&label, ", computing in %s", arithmetic_name(arithmetic));
    label.failed |= text.failed;
    text_free(&text);
    return text_take(&label);
}

pli_status pli_model_export(pli_model *model, const char *path, const pli_export_options *options) {
    pli_export_options chosen;
    TRY(model_check_idle(model, "pli_model_export"));
    if (model->config.task != TASK_LANGUAGE_MODEL)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "exporting an encoder or a classifier is not implemented");
    TRY(options_read(&chosen, sizeof chosen, options, "pli_export_options"));
    if (chosen.label) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_export writes its own label");
    if (pli_model_has_file(model->folder, path, false))
        return FAIL(PLI_ERROR_ARGUMENT, "%s is one of the model's files; export to another", path);
    char *label = label_of(model, model->weights.request.compute);
    chosen.size = sizeof chosen;
    chosen.label = label;
    pli_graph *graph = label ? pli_model_graph(model) : NULL;
    pli_status status = graph ? pli_export(graph, path, &chosen) : pli_last_status();
    pli_graph_free(graph);
    pli_text_free(label);
    return status;
}

static pli_status check_label(const char *found, const char *wanted) {
    size_t start = strlen(LABEL_START LABEL_VERSION);
    if (strncmp(found, LABEL_START, strlen(LABEL_START)) != 0)
        return FAIL(PLI_ERROR_ARGUMENT, "the program was not exported from a language model");
    if (strncmp(found, wanted, start) != 0)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the program is from a newer release than Pliant %s",
                    PLI_VERSION);
    if (strcmp(found, wanted) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the program is for another model: it suits %s, and this is %s",
                found + start, wanted + start);
}

static pli_status check_suits(const pli_model *model, pli_compute compute,
                              const pli_program *program) {
    char *wanted = label_of(model, compute);
    pli_status status =
        wanted ? check_label(pli_program_label(program), wanted) : pli_last_status();
    pli_text_free(wanted);
    return status;
}

static pli_status find_compute(const pli_model *model, const pli_program *program,
                               pli_compute *compute) {
    held_error unsuited;
    *compute = model->weights.request.compute;
    held_error_keep(&unsuited, check_suits(model, *compute, program));
    if (unsuited.status == PLI_ERROR_ARGUMENT && *compute == PLI_COMPUTE_AUTO)
        for (*compute = PLI_COMPUTE_F32; *compute <= PLI_COMPUTE_BF16; ++*compute) {
            pli_status status = check_suits(model, *compute, program);
            if (status != PLI_ERROR_ARGUMENT) return status;
        }
    return held_error_raise(&unsuited);
}

static pli_status adopt(pli_model *model, pli_program *program) {
    TRY(model_check_idle(model, "pli_model_use_program"));
    pli_compute before = model->weights.request.compute, compute;
    TRY(find_compute(model, program, &compute));
    /* After a failure, the next compile puts the weights and the cache back as they were. */
    if (compute != before) model_forget_program(model);
    model->weights.request.compute = compute;
    pli_status status = arithmetic_apply(model);
    if (status == PLI_OK) status = pli_kv_cache_prepare(model->cache, model->runner, program);
    if (status != PLI_OK) {
        model->weights.request.compute = before;
        return status;
    }
    model_forget_program(model);
    model->program = program;
    return PLI_OK;
}

pli_status pli_model_use_program(pli_model *model, pli_program *program) {
    if (!program)
        return pli_last_status() ? pli_last_status()
                                 : FAIL(PLI_ERROR_ARGUMENT, "pli_model_use_program: it is NULL");
    pli_status status = adopt(model, program);
    if (status != PLI_OK) pli_program_free(program);
    return status;
}
