/* New heads, the names of labels, and the settings that record them. */
#include "lm/load/new_task.h"

#include "lm/common/json_text.h"
#include "lm/load/sentence_files.h"
#include "lm/load/weights.h"
#include "lm/models/adapter.h"
#include "lm/models/initial_weights.h"
#include "lm/network/heads.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <stdio.h>
#include <string.h>

/* ---- The task, and the names that follow from it ---- */

static bool is_in_base(const model_config *config, const weight_spec *spec) {
    return span_starts_with(span_of(spec->name), span_of(config->family->modules->base));
}

/* A class with a head has the base model as a member, whose name then begins those of its modules.
 */
static void set_class(pli_model *model, model_task task, bool generates_wrapped) {
    size_t former = strlen(network_module_base(&model->config));
    model->config.task = task;
    model->config.generates_wrapped = generates_wrapped;
    for (int i = 0; i < model->weights.uses.count; i++) {
        weight_spec *spec = &model->weights.uses.items[i]->spec, old = *spec;
        if (is_in_base(&model->config, spec))
            snprintf(spec->module, sizeof spec->module, "%s%s", network_module_base(&model->config),
                     old.module + former);
    }
    model_forget_program(model);
}

static void set_task(pli_model *model, model_task task) {
    set_class(model, task, model->config.generates_wrapped);
}

void new_task_name_modules(pli_model *model, bool wrapped) {
    set_class(model, model->config.task, wrapped);
}

task_snapshot task_snapshot_take(const pli_model *model) {
    return (task_snapshot){model->config, model->sentence, model->weights, model->retasked};
}

void task_snapshot_restore(pli_model *model, const task_snapshot *snapshot) {
    const model_config *former = &snapshot->config;
    if (model->config.task != former->task ||
        model->config.generates_wrapped != former->generates_wrapped)
        set_class(model, former->task, former->generates_wrapped);
    if (model->weights.uses.items != snapshot->weights.uses.items) model_forget_program(model);
    model->config.labels = snapshot->config.labels;
    model->config.tied = snapshot->config.tied;
    model->sentence = snapshot->sentence;
    model->retasked = snapshot->retasked;
    model->weights.weights = snapshot->weights.weights;
    model->weights.uses = snapshot->weights.uses;
    model->weights.by_name = snapshot->weights.by_name;
    model->weights.head = snapshot->weights.head;
}

pli_status new_task_keep_trunk(pli_model *model) {
    const model_weight *head = weight_table_head(&model->weights);
    if (head->lora.rank || head->copy)
        return FAIL(PLI_ERROR_ARGUMENT, "the adapter changes %s, which an embedder does not use",
                    head->spec.module);
    set_task(model, TASK_TRUNK);
    return PLI_OK;
}

/* Sets the model up as a folder with just these files of sentence-transformers would. */
static pli_status read_sentence(pli_model *model, const pli_file *files, int count) {
    sentence_config sentence = {0};
    TRY(sentence_files_read(&sentence, &model->config, &model->config_file,
                            &(model_files){"the model", files, count}, false));
    TRY(held_error_raise(&sentence.unusable));
    model->sentence = sentence;
    return PLI_OK;
}

/* ---- Classifiers ---- */

/* Its lists are new ones, so that a snapshot keeps the old. */
static pli_status keep_base_weights(weight_table *table) {
    const weight_table old = *table;
    table->weights = (__typeof__(table->weights)){0};
    table->uses = (__typeof__(table->uses)){0};
    table->by_name = (map){0};
    if (!(table->head = ARENA_NEW(&table->memory, model_weight, 1))) return PLI_ERROR_MEMORY;
    table->head->spec.role = WEIGHT_HEAD;
    for (int i = 0; i < old.uses.count; i++) {
        model_weight *weight = old.uses.items[i];
        const char *name = weight->spec.name;
        if (!is_in_base(table->config, &weight->spec)) {
            if (!weight->lora.rank && !weight->copy) continue;
            return FAIL(PLI_ERROR_ARGUMENT,
                        "the adapter changes %s, which a classifier does not use",
                        weight->spec.module);
        }
        if (!VEC_PUSH(&table->memory, &table->weights, weight) ||
            !VEC_PUSH(&table->memory, &table->uses, weight) ||
            !map_put(&table->by_name, &table->memory, name, strlen(name), weight))
            return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

const char *new_task_class_stem(const model_family *family) {
    static const char *const stems[][2] = {{"bert", "Bert"},
                                           {"distilbert", "DistilBert"},
                                           {"modernbert", "ModernBert"},
                                           {"roberta", "Roberta"},
                                           {"xlm-roberta", "XLMRoberta"},
                                           {"mpnet", "MPNet"},
                                           {"gpt2", "GPT2"},
                                           {"llama", "Llama"},
                                           {"mistral", "Mistral"},
                                           {"mixtral", "Mixtral"},
                                           {"qwen2", "Qwen2"},
                                           {"qwen3", "Qwen3"},
                                           {"qwen3_moe", "Qwen3Moe"},
                                           {"qwen3_5_text", "Qwen3_5Text"},
                                           {"gemma2", "Gemma2"},
                                           {"gemma3_text", "Gemma3Text"},
                                           {"olmo2", "Olmo2"},
                                           {"phi3", "Phi3"},
                                           {"smollm3", "SmolLM3"}};
    for (int i = 0; i < COUNT_OF(stems); i++)
        if (strcmp(stems[i][0], family->model_type) == 0) return stems[i][1];
    return NULL;
}

pli_status new_task_drop_heads(pli_model *model) {
    const model_family *family = model->config.family;
    if (!new_task_class_stem(family))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "a new classifier's head is not implemented for a %s model, which has none in "
                    "transformers",
                    family->model_type);
    TRY(keep_base_weights(&model->weights));
    model->config.tied = false;
    return read_sentence(model, &(pli_file){0}, 0);
}

/* A file's "classifier" is that of another task, such as tagging tokens. `loader` may be NULL. */
static pli_status fill_head(pli_model *model, int first, const weight_loader *loader,
                            uint64_t seed) {
    weight_table *table = &model->weights;
    settings_file file = model->config_file;
    double deviation = settings_real(&file, file.root, "initializer_range", 0.02, 0);
    TRY(file.status);
    bool adapted = adapter_is_present(model);
    for (int i = first; i < table->weights.count; i++) {
        model_weight *weight = table->weights.items[i];
        weight->is_drawn = !loader || adapter_classifier_layer(weight->spec.module) ||
                           !weights_find(loader, weight->spec.name);
        TRY(weight->is_drawn ? initial_weights_draw(table, weight, seed, deviation)
                             : weights_load_one(loader, table, weight));
        /* A run resumes from its own values, whichever were drawn. */
        if (weight->is_drawn) weight->fingerprint = 0;
        if (!adapted) continue;
        weight->copy = COPY_TRAINED;
        adapter_tensor copy = weight_adapter_tensor(table, weight, ADAPTER_COPY);
        TRY(adapter_copy_base(model, &copy));
    }
    return PLI_OK;
}

static pli_status fill_head_from_files(pli_model *model, int first, uint64_t seed) {
    folder_view view;
    weight_files source = {0};
    pli_status status = folder_view_open(&view, &(model_files){.folder = model->folder});
    if (status == PLI_OK) status = weight_files_open(&source, &view, model->config_file.root);
    if (status == PLI_OK)
        status =
            fill_head(model, first, &(weight_loader){&source, model->config.family->modules}, seed);
    weight_files_close(&source);
    folder_view_close(&view);
    return status;
}

static void build_classifier(const network *net, const void *context) {
    (void)context;
    head_classify(net);
}

pli_status new_task_add_classifier(pli_model *model, int labels, uint64_t seed) {
    int first = model->weights.weights.count;
    model->config.labels = labels;
    set_task(model, TASK_CLASSIFIER);
    TRY(read_sentence(model, &(pli_file){0}, 0));
    /* Any names in config.json are those of another head. */
    for (int i = 0; i < labels; i++) {
        char name[32];
        snprintf(name, sizeof name, "LABEL_%d", i);
        if (!(model->sentence.labels.items[i] = arena_string(&model->memory, name)))
            return PLI_ERROR_MEMORY;
    }
    model->retasked = (retasked_settings){.changed = true};
    TRY(weight_table_extend(&model->weights, build_classifier, NULL));
    return model->folder && !model->changed ? fill_head_from_files(model, first, seed)
                                            : fill_head(model, first, NULL, seed);
}

/* ---- Labels ---- */

static const char *const problem_names[] = {
    [PLI_PROBLEM_SINGLE_LABEL] = "single_label_classification",
    [PLI_PROBLEM_MULTI_LABEL] = "multi_label_classification",
    [PLI_PROBLEM_REGRESSION] = "regression"};

pli_status new_task_set_labels(pli_model *model, const char *const *names,
                               pli_problem_type problem) {
    __typeof__(model->sentence.labels) copies = {0};
    for (int i = 0; names && i < model->config.labels; i++) {
        const char *copy = arena_string(&model->memory, names[i]);
        if (!copy || !VEC_PUSH(&model->memory, &copies, copy)) return PLI_ERROR_MEMORY;
    }
    if (names) model->sentence.labels = copies;
    model->retasked = (retasked_settings){true, problem};
    return PLI_OK;
}

static pli_problem_type read_problem_type(settings_file *file) {
    const char *name = settings_string(file, file->root, "problem_type", "");
    for (int i = PLI_PROBLEM_SINGLE_LABEL; i < COUNT_OF(problem_names); i++)
        if (strcmp(name, problem_names[i]) == 0) return (pli_problem_type)i;
    if (*name)
        settings_fail(file, PLI_ERROR_FORMAT, "problem_type must be %s, %s or %s, not \"%.100s\"",
                      problem_names[1], problem_names[2], problem_names[3], name);
    return PLI_PROBLEM_AUTO;
}

pli_status classifier_problem_type(const pli_model *model, pli_problem_type *problem) {
    settings_file file = model->config_file;
    *problem = model->retasked.changed ? model->retasked.problem_type : read_problem_type(&file);
    return file.status;
}

bool classifier_describe(const pli_model *model, json_t *settings) {
    pli_problem_type problem;
    if (classifier_problem_type(model, &problem) != PLI_OK) problem = PLI_PROBLEM_AUTO;
    bool whole =
        json_object_update_new(settings, json_pack("{s{} s{} ss?}", "id2label", "label2id",
                                                   "problem_type", problem_names[problem])) == 0;
    json_t *names = json_object_get(settings, "id2label");
    json_t *ids = json_object_get(settings, "label2id");
    for (int i = 0; whole && i < model->sentence.labels.count; i++) {
        const char *name = model->sentence.labels.items[i];
        char id[16];
        snprintf(id, sizeof id, "%d", i);
        whole = json_object_set_new(names, id, json_string(name)) == 0 &&
                json_object_set_new(ids, name, json_integer(i)) == 0;
    }
    return whole;
}

pli_status classifier_read_labels(pli_model *model, settings_file *file) {
    const json_t *given = json_object_get(file->root, "id2label");
    int count = model->config.labels;
    const char **names = mem_zeroed((size_t)count, sizeof *names);
    if (!names) return PLI_ERROR_MEMORY;
    if (json_object_size(given) != (size_t)count)
        settings_fail(file, PLI_ERROR_FORMAT, "id2label names %zu labels, but the head has %d",
                      json_object_size(given), count);
    for (int i = 0; i < count && file->status == PLI_OK; i++) {
        char id[16];
        snprintf(id, sizeof id, "%d", i);
        names[i] = settings_string(file, given, id, NULL);
    }
    pli_problem_type problem = read_problem_type(file);
    pli_status status =
        file->status == PLI_OK ? new_task_set_labels(model, names, problem) : file->status;
    mem_free(names);
    return status;
}

/* ---- Embedders ---- */

#define MODULE(index, path, type)                                     \
    "{\"idx\": " index ", \"name\": \"" index "\", \"path\": \"" path \
    "\", \"type\": \"sentence_transformers.models." type "\"}"
#define METHOD "\"method\": \"forward\", \"method_output_name\": \"last_hidden_state\""

/* The keys are those that every release of sentence-transformers reads, except for a template. */
pli_status new_task_become_embedder(pli_model *model, int max_length) {
    static const char modules[] =
        "[\n  " MODULE("0", "", "Transformer") ",\n  " MODULE("1", "1_Pooling", "Pooling") "\n]\n";
    static const char settings[] =
        "{\"model_type\": \"SentenceTransformer\", \"similarity_fn_name\": \"cosine\"}\n";
    static const char as_chat[] =
        ", \"module_output_name\": \"token_embeddings\", \"modality_config\": {\"text\": {" METHOD
        "}, \"message\": {" METHOD ", \"format\": \"flat\"}}";
    if (model->config.family->encoder) model->retasked.changed = true;
    if (model->sentence.kind != SAVED_PLAIN) return PLI_OK;
    bool chats = model->tokenizer && tokenizer_chat_template(model->tokenizer)->exists;
    bool by_mean = model->sentence.pooling.items[0] == POOL_MEAN;
    char trunk[sizeof as_chat + 64], pooling[160];
    snprintf(trunk, sizeof trunk, "{\"max_seq_length\": %d%s}\n", max_length, chats ? as_chat : "");
    snprintf(pooling, sizeof pooling,
             "{\"word_embedding_dimension\": %d, \"pooling_mode_mean_tokens\": %s, "
             "\"pooling_mode_lasttoken\": %s}\n",
             model->config.width, by_mean ? "true" : "false", by_mean ? "false" : "true");
    const pli_file files[] = {{SENTENCE_MODULES, modules, strlen(modules)},
                              {SENTENCE_MODEL_CONFIG, settings, strlen(settings)},
                              {SENTENCE_TRUNK_CONFIG, trunk, strlen(trunk)},
                              {"1_Pooling/config.json", pooling, strlen(pooling)}};
    return read_sentence(model, files, COUNT_OF(files));
}
