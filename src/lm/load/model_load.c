/* Loading a model from a folder, a GGUF file or memory, and freeing it. */
#include "base/memory.h"
#include "base/options.h"
#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/load/defined.h"
#include "lm/load/model_text.h"
#include "lm/load/sentence_files.h"
#include "lm/load/weights.h"
#include "lm/models/arithmetic.h"
#include "lm/models/initial_weights.h"
#include "lm/models/weight_formats.h"
#include "lm/network/custom.h"

#include <string.h>

static pli_status read_config(pli_model *model, const model_files *files) {
    if (custom_definition(&model->config)) return defined_read_settings(model, files);
    TRY(model_files_settings(files, folder_path(&model->memory, files->folder, MODEL_CONFIG),
                             &model->config_file));
    return model_config_read(&model->config, &model->config_file, &model->memory);
}

static void build_sentence(const network *net, const void *sentence) {
    sentence_embed(net, sentence, NULL);
}

/* `top` is the folder that may have a modules.json. */
static pli_status list_weights(pli_model *model, const model_files *top, bool needs_module_files,
                               const pli_model_options *options) {
    TRY(sentence_files_read(&model->sentence, &model->config, &model->config_file, top,
                            needs_module_files));
    weight_request request = {options->weights, options->quantization, options->compute,
                              options->threads};
    TRY(weight_table_init(&model->weights, &model->config, request));
    if (!model->sentence.modules.count) return PLI_OK;
    return weight_table_extend(&model->weights, build_sentence, &model->sentence);
}

static pli_status draw_weights(pli_model *model, const folder_view *view, const model_files *top,
                               const pli_model_options *options) {
    TRY(read_config(model, &view->files));
    TRY(model_text_load(model, view));
    TRY(list_weights(model, top, false, options));
    return initial_weights_fill(&model->weights, &model->config_file, options->seed);
}

/* A converted model's files have the weights of its modules too. */
static pli_status copy_weights(pli_model *model, weight_files *source, const model_files *top,
                               const pli_model_options *options) {
    weight_loader loader = {source, model->config.family->modules};
    const char *modules = folder_path(&model->memory, top->folder, SENTENCE_MODULES);
    if (!modules) return PLI_ERROR_MEMORY;
    model->config.may_lack_head |= model_files_have(top, modules);
    TRY(weights_check_tying(&loader, &model->config));
    bool has_module_files = !source->packed || strcmp(top->folder, source->folder) != 0;
    TRY(list_weights(model, top, has_module_files, options));
    for (int i = 0; has_module_files && i < model->sentence.modules.count; i++) {
        const sentence_module *module = &model->sentence.modules.items[i];
        if (sentence_module_has_weights(module))
            TRY(weight_files_add_module(source, top, module->folder));
    }
    return weights_load(&loader, &model->weights);
}

static pli_status read_weights(pli_model *model, const folder_view *view, const model_files *top,
                               const pli_model_options *options) {
    held_error unread;
    held_error_keep(&unread, read_config(model, &view->files));
    if (unread.status != PLI_OK && unread.status != PLI_ERROR_IO) return unread.status;
    weight_files source;
    pli_status status = weight_files_open(&source, view, model->config_file.root);
    /* A folder of GGUF files has no config.json, and advice on those files helps more. */
    if (unread.status != PLI_OK && status != PLI_ERROR_UNSUPPORTED)
        status = held_error_raise(&unread);
    if (status == PLI_OK) status = model_text_load(model, view);
    if (status == PLI_OK) status = copy_weights(model, &source, top, options);
    weight_files_close(&source);
    return status;
}

/* GGUF's types are a way to store weights, and imply no precision for anything else. */
static void choose_kv_dtypes(pli_model *model, bool is_gguf, const pli_model_options *options) {
    const weight_table *table = &model->weights;
    bool has_gguf_types =
        weight_formats_have_gguf(table) || (is_gguf && !options->weights && !options->quantization);
    model->kv.given = options->kv;
    model->kv.usual = weight_formats_commonest(table) ? PLI_F16 : weight_table_dtype(table);
    model->kv.for_f32 = has_gguf_types ? PLI_F32 : model->kv.usual;
}

static pli_status start_from_files(pli_model *model, const model_files *files,
                                   const model_files *top, const pli_model_options *options) {
    folder_view view;
    pli_status status = folder_view_open(&view, files);
    bool is_gguf = view.gguf != NULL;
    if (status == PLI_OK)
        status = (options->from_scratch ? draw_weights : read_weights)(
            model, &view, is_gguf && top->folder == files->folder ? &view.files : top, options);
    folder_view_close(&view);
    TRY(status);
    choose_kv_dtypes(model, is_gguf, options);
    return PLI_OK;
}

static pli_status start_from_memory(pli_model *model, const model_files *files,
                                    const pli_model_options *options) {
    for (int i = 0; i < files->held_count && !options->from_scratch; i++)
        if (strcmp(files->held[i].name, ADAPTER_CONFIG) == 0)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "%s has an " ADAPTER_CONFIG ", and an adapter is not read from memory",
                        files->folder);
    return start_from_files(model, files, files, options);
}

/* The first releases of sentence-transformers kept the model itself in a folder of its own. */
static pli_status find_trunk(pli_model *model, const char *folder, const char **trunk) {
    module_list modules;
    pli_status status =
        sentence_files_list(&(model_files){.folder = folder}, &model->memory, &modules);
    if (status == PLI_ERROR_MEMORY) return status;
    *trunk = folder;
    if (status == PLI_OK && modules.count && *modules.items[0].folder) {
        const char *inner = folder_path(&model->memory, folder, modules.items[0].folder);
        if (!inner) return PLI_ERROR_MEMORY;
        if (folder_holds(inner, MODEL_CONFIG)) *trunk = inner;
    }
    return PLI_OK;
}

static pli_status start_from_disk(pli_model *model, const char *path,
                                  const pli_model_options *options) {
    bool adapted = !options->from_scratch && folder_holds(path, ADAPTER_CONFIG);
    bool is_elsewhere = adapted && base_model_is_elsewhere(path);
    if (is_elsewhere) TRY(base_model_find(&model->base, &model->memory, path, false));
    const char *whole = is_elsewhere ? model->base.path : path, *trunk;
    const char *top = folder_holds(path, SENTENCE_MODULES) ? path : whole;
    TRY(find_trunk(model, whole, &trunk));
    TRY(start_from_files(model, &(model_files){.folder = trunk}, &(model_files){.folder = top},
                         options));
    if (!is_elsewhere) TRY(base_model_at(&model->base, &model->memory, path));
    model->folder = model->base.path;
    if (trunk != whole) TRY(find_trunk(model, model->base.path, &model->folder));
    if (options->from_scratch) model_note_change(model);
    return adapted ? pli_model_load_adapter(model, path) : PLI_OK;
}

static pli_status start_runner(pli_model *model, const pli_model_options *options) {
    TRY(arithmetic_apply(model));
    model->runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = options->threads});
    if (!model->runner) return pli_last_status();
    return pli_runner_attach(model->runner, model->weights.store);
}

static pli_status load(pli_model *model, const char *folder, const pli_model_options *given) {
    pli_model_options options;
    TRY(options_read(&options, sizeof options, given, "pli_model_options"));
    TRY(options_read(&model->compile, sizeof model->compile, options.compile,
                     "pli_compile_options"));
    model->compile.size = sizeof model->compile;
    TRY(model_check_formats(&options));
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load: the folder is NULL");
    const model_files *files = &(model_files){folder, options.files, options.file_count};
    TRY(model_files_check(files));
    TRY(files->held ? start_from_memory(model, files, &options)
                    : start_from_disk(model, folder, &options));
    return start_runner(model, &options);
}

pli_model *pli_model_load(const char *folder, const pli_model_options *options) {
    pli_model *model = mem_zeroed(1, sizeof *model);
    if (!model || load(model, folder, options) == PLI_OK) return model;
    pli_model_free(model);
    return NULL;
}

static pli_status define(pli_model *model, const pli_model_definition *definition,
                         const char *folder, const pli_model_options *given) {
    static const pli_file no_settings = {MODEL_CONFIG, "{}", 2};
    pli_model_options options;
    TRY(options_read(&options, sizeof options, given, "pli_model_options"));
    options.size = sizeof options;
    TRY(custom_config_make(&model->config, definition, &model->memory));
    if (!folder && !options.from_scratch)
        return FAIL(PLI_ERROR_ARGUMENT, "a model needs a folder with its weights, or from_scratch");
    if (!folder && !options.files) options.files = &no_settings, options.file_count = 1;
    TRY(load(model, folder ? folder : "the definition", &options));
    pli_store *own = custom_definition(&model->config)->store;
    if (own) TRY(pli_runner_attach(model->runner, own));
    return defined_add_eos(model);
}

pli_model *pli_model_define(const pli_model_definition *definition, const char *folder,
                            const pli_model_options *options) {
    pli_model *model = mem_zeroed(1, sizeof *model);
    if (!model || define(model, definition, folder, options) == PLI_OK) return model;
    pli_model_free(model);
    return NULL;
}

void pli_model_free(pli_model *model) {
    if (!model) return;
    pli_runner_free(model->runner);
    for (int i = 0; i < model->thread_runners.count; i++)
        pli_runner_free(model->thread_runners.items[i]);
    model_forget_program(model);
    pli_kv_cache_free(model->cache);
    weight_table_free(&model->weights);
    model_text_free(model);
    settings_close(&model->config_file);
    arena_free(&model->memory);
    mem_free(model);
}
