/* From a multimodal config.json to that of its language model. */
#include "lm/network/multimodal.h"

#include "base/memory.h"
#include "lm/common/json_text.h"

#include <string.h>

static const multimodal_wrapper wrappers[] = {
    {"gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", "Gemma3ForCausalLM", true, true},
    {"mistral3", "Mistral3ForConditionalGeneration", "mistral", "MistralForCausalLM", true, true},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", "Qwen3_5ForCausalLM", false,
     false},
};

/* The wrapper's settings that hold for the text part too. */
static const char *const outer_keys[] = {"auto_map",
                                         "configuration_files",
                                         "quantization_config",
                                         "transformers_weights",
                                         "bos_token_id",
                                         "eos_token_id",
                                         "dtype",
                                         "torch_dtype"};

static const multimodal_wrapper *find_wrapper(const json_t *root, const char *key) {
    const char *type = json_string_value(json_object_get(root, key));
    for (int i = 0; type && i < COUNT_OF(wrappers); i++)
        if (strcmp(wrappers[i].model_type, type) == 0) return &wrappers[i];
    return NULL;
}

static void check_parts(const multimodal_wrapper *wrapper, settings_file *file, json_t *text) {
    const char *name =
        json_string_value(json_array_get(json_object_get(file->root, "architectures"), 0));
    if (name && strcmp(name, wrapper->class_name) != 0 && strcmp(name, wrapper->text_class) != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "architectures has %s, which is not implemented",
                      name);
    if (!json_text_is_object(text))
        settings_fail(file, PLI_ERROR_FORMAT, "text_config must be an object");
    const char *type = settings_string(file, text, "model_type", wrapper->text_type);
    if (strcmp(type, wrapper->text_type) != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "text_config has the model_type \"%s\", which is not implemented; Pliant "
                      "has %s here",
                      type, wrapper->text_type);
}

/* transformers loads the text part either by itself, or under the wrapper's own head, which has no
 * soft cap and follows the wrapper's tying. */
static bool take_outer_settings(const multimodal_wrapper *wrapper, settings_file *file,
                                json_t *text) {
    static const char tie[] = "tie_word_embeddings";
    bool tied = settings_flag(file, file->root, tie, wrapper->tied);
    if (wrapper->loads_whole)
        json_object_del(text, "final_logit_softcapping");
    else
        tied |= settings_flag(file, text, tie, false);
    for (int i = 0; i < COUNT_OF(outer_keys); i++) {
        json_t *value = settings_value(file->root, outer_keys[i]);
        if (value && json_object_set(text, outer_keys[i], value) != 0) return false;
    }
    return json_object_update_new(text,
                                  json_pack("{ss s[s] sb}", "model_type", wrapper->text_type,
                                            "architectures", wrapper->text_class, tie, tied)) == 0;
}

const multimodal_wrapper *multimodal_unwrap(settings_file *file) {
    const multimodal_wrapper *wrapper = find_wrapper(file->root, "model_type");
    if (!wrapper) return find_wrapper(file->root, WRAPPER_KEY);
    json_t *text = json_object_get(file->root, "text_config");
    check_parts(wrapper, file, text);
    if (file->status != PLI_OK) return NULL;
    if (!take_outer_settings(wrapper, file, text)) {
        file->status = mem_fail(sizeof(json_t));
        return NULL;
    }
    json_incref(text);
    json_decref(file->root);
    file->root = text;
    return wrapper;
}

bool multimodal_is_other_part(const char *name) {
    return strstr(name, "vision_tower.") || strstr(name, "visual.") ||
           strstr(name, "_projector.") || strncmp(name, "mtp.", strlen("mtp.")) == 0;
}
