/* The settings of each module, and the prompts. */
#include "lm/load/sentence_files.h"

#include "lm/common/json_text.h"
#include "lm/common/span.h"
#include "lm/fields/fields.h"
#include "pliant_nn.h"

enum { MOST_POOLING_MODES = 64, MOST_LABELS = 1 << 20 };

typedef struct {
    const model_files *files;
    const model_config *config;
    arena *memory;
    sentence_config *sentence;
    bool needs_weights;
    bool ends_in_scores;   /* the latest module's result is a CrossEncoder's */
    bool names_activation; /* config_sentence_transformers.json does */
} folder_reader;

typedef void settings_reader(folder_reader *reader, settings_file *file);

static void check_memory(settings_file *file, bool had_memory) {
    if (!had_memory) settings_fail(file, PLI_ERROR_MEMORY, "out of memory");
}

/* ---- Files of settings ---- */

/* Keeps a copy of a file to save, under the name `saved`. *kept is NULL if there is no such file.
 */
static pli_status keep_file(folder_reader *reader, const char *path, const char *saved,
                            const pli_file **kept) {
    *kept = NULL;
    if (!path || !saved) return PLI_ERROR_MEMORY;
    if (!model_files_have(reader->files, path)) return PLI_OK;
    text_buffer text = {0};
    pli_status status = model_files_read(reader->files, path, &text);
    pli_file file = {saved, NULL, text.length};
    if (status == PLI_OK)
        file.bytes = arena_copy(reader->memory, text_string(&text), text.length + 1);
    text_free(&text);
    TRY(status);
    sentence_config *sentence = reader->sentence;
    if (!file.bytes || !VEC_PUSH(reader->memory, &sentence->files, file)) return PLI_ERROR_MEMORY;
    *kept = &sentence->files.items[sentence->files.count - 1];
    return PLI_OK;
}

static const char *name_within(arena *memory, const char *folder, const char *name) {
    return *folder ? folder_path(memory, folder, name) : name;
}

static const char *path_within(const folder_reader *reader, const char *folder, const char *name) {
    const char *inner = name_within(reader->memory, folder, name);
    return inner ? folder_path(reader->memory, reader->files->folder, inner) : NULL;
}

/* An absent file reads as an empty object, unless it is `required`. */
static pli_status read_settings(folder_reader *reader, const char *path, const char *saved,
                                const char *scope, bool required, settings_reader *read) {
    const pli_file *kept;
    TRY(keep_file(reader, path, saved, &kept));
    if (!kept && required) return FAIL(PLI_ERROR_FORMAT, "%s is missing", path);
    settings_file file;
    pli_status status =
        settings_parse(&file, path, kept ? kept->bytes : "{}", kept ? kept->length : 2);
    if (status == PLI_OK && (status = fields_check(&sentence_fields, scope, file.root)) != PLI_OK)
        settings_fail(&file, status, "%s", pli_last_error());
    if (status == PLI_OK) read(reader, &file);
    settings_close(&file);
    return file.status;
}

static activation_function *activation_named(settings_file *file, const char *key,
                                             const char *name) {
    static const struct {
        const char *name;
        activation_function *function;
    } known[] = {{"Identity", NULL}, {"Tanh", pli_tanh}, {"Sigmoid", pli_sigmoid},
                 {"ReLU", pli_relu}, {"GELU", pli_gelu}, {"SiLU", pli_silu}};
    const char *own = python_class_name(name, "torch.nn.");
    for (int i = 0; own != name && i < COUNT_OF(known); i++)
        if (strcmp(own, known[i].name) == 0) return known[i].function;
    settings_fail(file, PLI_ERROR_UNSUPPORTED,
                  "%s is \"%.100s\", which is not implemented (Identity, Tanh, Sigmoid, ReLU, GELU "
                  "and SiLU of torch.nn are)",
                  key, name);
    return NULL;
}

static void expect_string(settings_file *file, const json_t *object, const char *key,
                          const char *wanted) {
    const char *given = settings_string(file, object, key, wanted);
    if (strcmp(given, wanted) != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "%s is \"%.100s\", which is not implemented (\"%s\" is)", key, given, wanted);
}

static const json_t *object_at(settings_file *file, const json_t *object, const char *key) {
    const json_t *value = settings_value(object, key);
    if (value && !json_is_object(value))
        settings_fail(file, PLI_ERROR_FORMAT, "%s must be an object, not %s", key,
                      json_text_describe(value).text);
    return value;
}

/* ---- config_sentence_transformers.json ---- */

static bool add_prompt(folder_reader *reader, const char *name, const char *text) {
    named_prompt prompt = {arena_string(reader->memory, name), arena_string(reader->memory, text)};
    return prompt.name && prompt.text &&
           VEC_PUSH(reader->memory, &reader->sentence->prompts, prompt);
}

/* An embedder always knows these two names, so that a caller can give them to any model. */
static bool add_usual_prompts(folder_reader *reader, const json_t *own) {
    return (json_object_get(own, "query") || add_prompt(reader, "query", "")) &&
           (json_object_get(own, "document") || add_prompt(reader, "document", ""));
}

static void read_prompts(folder_reader *reader, settings_file *file) {
    sentence_config *sentence = reader->sentence;
    json_t *prompts = (json_t *)object_at(file, file->root, "prompts");
    for (void *at = json_object_iter(prompts); at; at = json_object_iter_next(prompts, at)) {
        const char *name = json_object_iter_key(at);
        check_memory(file, add_prompt(reader, name, settings_string(file, prompts, name, "")));
    }
    if (sentence->kind == SAVED_AS_EMBEDDER) check_memory(file, add_usual_prompts(reader, prompts));
    if (!settings_value(file->root, "default_prompt_name")) return;
    const char *usual = settings_string(file, file->root, "default_prompt_name", "");
    for (int i = 0; i < sentence->prompts.count; i++)
        if (strcmp(sentence->prompts.items[i].name, usual) == 0)
            sentence->default_prompt = sentence->prompts.items[i].text;
    if (!sentence->default_prompt)
        settings_fail(file, PLI_ERROR_FORMAT,
                      "default_prompt_name is \"%.100s\", which is not among the prompts", usual);
}

static void read_model_config(folder_reader *reader, settings_file *file) {
    sentence_config *sentence = reader->sentence;
    const json_t *root = file->root;
    bool scores = strcmp(settings_string(file, root, "model_type", ""), "CrossEncoder") == 0;
    if (!scores) expect_string(file, root, "model_type", "SentenceTransformer");
    sentence->kind = scores ? SAVED_AS_CROSS_ENCODER : SAVED_AS_EMBEDDER;
    read_prompts(reader, file);
    if (settings_value(root, "truncate_dim"))
        sentence->truncate_dim = settings_int(file, root, "truncate_dim", 0, 1);
    reader->names_activation = scores && settings_value(root, "activation_fn");
    if (reader->names_activation)
        sentence->score_activation = activation_named(
            file, "activation_fn", settings_string(file, root, "activation_fn", ""));
}

/* ---- The modules ---- */

typedef enum { TRUNK_CLASSIFIES, TRUNK_GENERATES, TRUNK_GIVES_STATES } trunk_task;

/* What the model returns for each task, and the name under which the next module gets it. */
static const struct {
    const char *name, *result, *output;
} trunk_tasks[] = {
    [TRUNK_CLASSIFIES] = {"sequence-classification", "logits", "scores"},
    [TRUNK_GENERATES] = {"text-generation", "logits", "causal_logits"},
    [TRUNK_GIVES_STATES] = {"feature-extraction", "last_hidden_state", "token_embeddings"}};

static void read_transformer(folder_reader *reader, settings_file *file) {
    sentence_config *sentence = reader->sentence;
    const json_t *root = file->root;
    if (settings_value(root, "max_seq_length"))
        sentence->max_length = settings_int(file, root, "max_seq_length", 0, 1);
    sentence->lowercase = settings_flag(file, root, "do_lower_case", false);
    const char *name = settings_string(file, root, "transformer_task", "");
    trunk_task task = TRUNK_CLASSIFIES;
    while (task < TRUNK_GIVES_STATES && strcmp(name, trunk_tasks[task].name) != 0) task++;
    reader->ends_in_scores = task == TRUNK_CLASSIFIES;
    sentence->scores_by_token = task == TRUNK_GENERATES;
    expect_string(file, root, "transformer_task", trunk_tasks[task].name);
    expect_string(file, root, "module_output_name", trunk_tasks[task].output);
    const json_t *modalities = object_at(file, root, "modality_config");
    const json_t *message = object_at(file, modalities, "message");
    const json_t *used = message ? message : object_at(file, modalities, "text");
    expect_string(file, used, "method", "forward");
    expect_string(file, used, "method_output_name", trunk_tasks[task].result);
    if (!message) return;
    bool structured = strcmp(settings_string(file, message, "format", ""), "structured") == 0;
    sentence->chat = structured ? CHAT_STRUCTURED : CHAT_FLAT;
}

static const char *const pooling_names[POOLING_MODES][2] = {
    [POOL_CLS] = {"cls", "pooling_mode_cls_token"},
    [POOL_MAX] = {"max", "pooling_mode_max_tokens"},
    [POOL_MEAN] = {"mean", "pooling_mode_mean_tokens"},
    [POOL_MEAN_SQRT_LEN] = {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    [POOL_WEIGHTED_MEAN] = {"weightedmean", "pooling_mode_weightedmean_tokens"},
    [POOL_LAST_TOKEN] = {"lasttoken", "pooling_mode_lasttoken"},
};

static void add_pooling(folder_reader *reader, settings_file *file, pooling_mode mode) {
    sentence_config *sentence = reader->sentence;
    if (sentence->pooling.count == MOST_POOLING_MODES ||
        __builtin_add_overflow(sentence->width, reader->config->width, &sentence->width))
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "pooling_mode lists too many modes");
    else
        check_memory(file, VEC_PUSH(reader->memory, &sentence->pooling, mode));
}

static void add_named_pooling(folder_reader *reader, settings_file *file, const json_t *name) {
    pooling_mode mode = 0;
    const char *text = json_is_string(name) ? json_string_value(name) : "";
    while (mode < POOLING_MODES && strcmp(text, pooling_names[mode][0]) != 0) mode++;
    if (mode < POOLING_MODES)
        add_pooling(reader, file, mode);
    else
        settings_fail(file, PLI_ERROR_FORMAT, "pooling_mode has %s, which is no way to pool",
                      json_text_describe(name).text);
}

static void read_pooling(folder_reader *reader, settings_file *file) {
    const json_t *modes = json_object_get(file->root, "pooling_mode");
    if (modes && !json_array_size(modes)) add_named_pooling(reader, file, modes);
    for (size_t i = 0; i < json_array_size(modes); i++)
        add_named_pooling(reader, file, json_array_get(modes, i));
    for (pooling_mode mode = 0; !modes && mode < POOLING_MODES; mode++)
        if (settings_flag(file, file->root, pooling_names[mode][1], false))
            add_pooling(reader, file, mode);
    if (!reader->sentence->pooling.count) add_pooling(reader, file, POOL_MEAN);
    reader->sentence->skips_prompt = !settings_flag(file, file->root, "include_prompt", true);
}

static void read_logit_score(folder_reader *reader, settings_file *file) {
    sentence_config *sentence = reader->sentence;
    int vocabulary = reader->config->vocabulary;
    sentence->true_token = settings_int(file, file->root, "true_token_id", -1, 0);
    sentence->false_token = settings_value(file->root, "false_token_id")
                                ? settings_int(file, file->root, "false_token_id", -1, 0)
                                : -1;
    if (sentence->true_token >= vocabulary || sentence->false_token >= vocabulary)
        settings_fail(file, PLI_ERROR_FORMAT, "its ids must be below the vocab_size of %d",
                      vocabulary);
    if (reader->config->task != TASK_LANGUAGE_MODEL)
        settings_fail(file, PLI_ERROR_FORMAT, "the model has no lm_head to give these logits");
    sentence->width = 1;
    reader->ends_in_scores = true;
}

static sentence_module *latest_module(const folder_reader *reader) {
    return &reader->sentence->modules.items[reader->sentence->modules.count - 1];
}

static void expect_width(const folder_reader *reader, settings_file *file, const char *key) {
    int given = settings_int(file, file->root, key, 0, 1), width = reader->sentence->width;
    if (given != width)
        settings_fail(file, PLI_ERROR_FORMAT, "%s is %d, but the vector before it has %d values",
                      key, given, width);
}

static void read_dense(folder_reader *reader, settings_file *file) {
    sentence_module *dense = latest_module(reader);
    const json_t *root = file->root;
    expect_width(reader, file, "in_features");
    reader->sentence->width = dense->width = settings_int(file, root, "out_features", 0, 1);
    dense->biased = settings_flag(file, root, "bias", true);
    dense->residual = settings_flag(file, root, "use_residual", false);
    dense->activation =
        activation_named(file, "activation_function",
                         settings_string(file, root, "activation_function", "torch.nn.Tanh"));
    reader->ends_in_scores =
        strcmp(settings_string(file, root, "module_output_name", ""), "scores") == 0;
}

static void read_layer_norm(folder_reader *reader, settings_file *file) {
    expect_width(reader, file, "dimension");
}

static void read_dropout(folder_reader *reader, settings_file *file) {
    latest_module(reader)->dropout = settings_real(file, file->root, "dropout", 0.2, 0);
    if (latest_module(reader)->dropout > 1)
        settings_fail(file, PLI_ERROR_FORMAT, "dropout must be from 0 to 1");
}

static void read_nothing(folder_reader *reader, settings_file *file) { (void)reader, (void)file; }

static const struct {
    const char *type;
    settings_reader *read;
} later_modules[] = {[MODULE_DENSE] = {"Dense", read_dense},
                     [MODULE_LAYER_NORM] = {"LayerNorm", read_layer_norm},
                     [MODULE_NORMALIZE] = {"Normalize", read_nothing},
                     [MODULE_DROPOUT] = {"Dropout", read_dropout}};

static pli_status read_module_config(folder_reader *reader, listed_module listed, bool required,
                                     settings_reader *read) {
    /* A module with no folder of its own would read the model's config.json. */
    if (!*listed.folder && !required) return PLI_OK;
    return read_settings(reader, path_within(reader, listed.folder, "config.json"),
                         name_within(reader->memory, listed.folder, "config.json"), listed.type,
                         required, read);
}

static pli_status refuse_module(const folder_reader *reader, listed_module listed, int index) {
    const pli_file_field *row = fields_find(&sentence_fields, "modules", listed.type);
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%s/" SENTENCE_MODULES ": module %d is %.100s, which is not "
                "implemented%s",
                reader->files->folder, index, listed.type,
                row->use == PLI_FIELD_REFUSED ? " (see `pliant fields sentence`)"
                                              : " in that place");
}

static pli_status check_weights_exist(const folder_reader *reader, const char *folder) {
    const char *path = path_within(reader, folder, "model.safetensors");
    if (!path) return PLI_ERROR_MEMORY;
    if (model_files_have(reader->files, path)) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%s is missing. To convert .bin weights, load the model in sentence-transformers "
                "and call save",
                path);
}

static pli_status read_later_module(folder_reader *reader, listed_module listed, int index) {
    for (module_kind kind = 0; kind <= MODULE_DROPOUT; kind++) {
        if (strcmp(listed.type, later_modules[kind].type) != 0) continue;
        sentence_module module = {kind, listed.folder, .width = reader->sentence->width};
        if (!VEC_PUSH(reader->memory, &reader->sentence->modules, module)) return PLI_ERROR_MEMORY;
        bool has_weights = sentence_module_has_weights(&module);
        TRY(read_module_config(reader, listed, has_weights, later_modules[kind].read));
        return has_weights && reader->needs_weights ? check_weights_exist(reader, listed.folder)
                                                    : PLI_OK;
    }
    return refuse_module(reader, listed, index);
}

/* It is beside the model's config.json, and both are saved at the top of the folder. */
static pli_status read_trunk_config(folder_reader *reader, const char *folder) {
    const char *path = path_within(reader, folder, "config.json");
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(reader->files, path)) folder = "";
    for (int i = 0; i < TRUNK_CONFIG_NAMES; i++)
        if (!(path = path_within(reader, folder, sentence_trunk_configs[i])) ||
            model_files_have(reader->files, path))
            break;
    return read_settings(reader, path, SENTENCE_TRUNK_CONFIG, "Transformer", false,
                         read_transformer);
}

static pli_status read_module(folder_reader *reader, listed_module listed, int index) {
    if (index == 0 && strcmp(listed.type, "Transformer") == 0)
        return read_trunk_config(reader, listed.folder);
    if (index == 0 || reader->ends_in_scores) return refuse_module(reader, listed, index);
    if (index > 1) return read_later_module(reader, listed, index);
    bool by_token = reader->sentence->scores_by_token;
    if (strcmp(listed.type, by_token ? "LogitScore" : "Pooling") != 0)
        return refuse_module(reader, listed, index);
    return read_module_config(reader, listed, true, by_token ? read_logit_score : read_pooling);
}

static pli_status read_modules(folder_reader *reader, module_list modules) {
    TRY(read_settings(reader, path_within(reader, "", SENTENCE_MODEL_CONFIG), SENTENCE_MODEL_CONFIG,
                      "model", false, read_model_config));
    for (int i = 0; i < modules.count; i++) TRY(read_module(reader, modules.items[i], i));
    bool scores = reader->sentence->kind == SAVED_AS_CROSS_ENCODER;
    if (scores == reader->ends_in_scores && (scores || modules.count > 1)) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s/" SENTENCE_MODULES ": the modules give no %s",
                reader->files->folder, scores ? "scores" : "embedding of a whole text");
}

/* ---- config.json ---- */

/* A causal model's last token has seen all the others. A multimodal class does not count as causal.
 */
static void set_up_plain(folder_reader *reader, settings_file *file) {
    const json_t *first = json_array_get(json_object_get(file->root, "architectures"), 0);
    const char *ending =
        json_is_string(first) ? strstr(json_string_value(first), "ForCausalLM") : NULL;
    add_pooling(reader, file, ending && !reader->config->wrapper ? POOL_LAST_TOKEN : POOL_MEAN);
    check_memory(file, add_usual_prompts(reader, NULL));
    reader->sentence->chat = CHAT_IF_TEMPLATE;
}

static void read_score_activation(folder_reader *reader, settings_file *file) {
    sentence_config *sentence = reader->sentence;
    const json_t *holder = json_object_get(file->root, "sentence_transformers");
    const char *key = "activation_fn";
    if (!json_object_get(holder, key))
        holder = file->root, key = "sbert_ce_default_activation_function";
    bool has_scorer = sentence->kind == SAVED_AS_CROSS_ENCODER && sentence->width;
    if (settings_value(holder, key))
        sentence->score_activation =
            activation_named(file, key, settings_string(file, holder, key, ""));
    else if ((has_scorer ? sentence->width : reader->config->labels) == 1)
        sentence->score_activation = pli_sigmoid;
}

static void read_labels(folder_reader *reader, settings_file *file) {
    const json_t *names = json_object_get(file->root, "id2label");
    if (reader->config->labels > MOST_LABELS)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "there are %d labels, and the limit is %d",
                      reader->config->labels, MOST_LABELS);
    for (int i = 0; i < reader->config->labels && file->status == PLI_OK; i++) {
        char unnamed[32];
        snprintf(unnamed, sizeof unnamed, "LABEL_%d", i);
        const json_t *name = json_object_get(names, unnamed + strlen("LABEL_"));
        const char *label =
            arena_string(reader->memory, json_is_string(name) ? json_string_value(name)
                                         : name               ? json_text_describe(name).text
                                                              : unnamed);
        check_memory(file, label && VEC_PUSH(reader->memory, &reader->sentence->labels, label));
    }
}

static pli_status read_folder(folder_reader *reader, settings_file config_file) {
    const model_config *config = reader->config;
    if (config->task == TASK_LANGUAGE_MODEL && !config->family->modules->head)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the model's forward function gives logits, so it has "
                                           "no hidden states to pool; give it a `head`");
    module_list modules;
    TRY(keep_file(reader, path_within(reader, "", SENTENCE_MODULES), SENTENCE_MODULES,
                  &(const pli_file *){0}));
    TRY(sentence_files_list(reader->files, reader->memory, &modules));
    if (modules.count)
        TRY(read_modules(reader, modules));
    else
        set_up_plain(reader, &config_file);
    if (reader->config->task == TASK_CLASSIFIER) read_labels(reader, &config_file);
    if (!reader->names_activation && reader->sentence->kind != SAVED_AS_EMBEDDER)
        read_score_activation(reader, &config_file);
    return config_file.status;
}

pli_status sentence_files_read(sentence_config *sentence, const model_config *config,
                               const settings_file *config_file, const model_files *files,
                               bool needs_weights) {
    folder_reader reader = {files, config, config->memory, sentence,
                            .needs_weights = needs_weights};
    if (!(sentence->folder = arena_string(config->memory, files->folder))) return PLI_ERROR_MEMORY;
    pli_status status = read_folder(&reader, *config_file);
    held_error_keep(&sentence->unusable, status);
    if (status != PLI_OK) sentence->modules.count = sentence->pooling.count = 0;
    return status == PLI_ERROR_MEMORY ? status : PLI_OK;
}
