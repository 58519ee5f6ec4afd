/* The list of architectures, and refusing the keys that a file's architecture has not read. */
#include "lm/load/gguf/architecture.h"

#include "base/error.h"
#include "lm/common/json_text.h"

#define ARCHITECTURE(name) extern const gguf_architecture gguf_##name;
#include "lm/load/gguf/architectures.def"
#undef ARCHITECTURE

static const gguf_architecture *const architectures[] = {
#define ARCHITECTURE(name) &gguf_##name,
#include "lm/load/gguf/architectures.def"
};

/* Keys under "prism." describe a rotation of the weights, whatever the architecture. */
static void list_settings(gguf_translation *work) {
    span own = span_of(gguf_key(work, ""));
    const char *name;
    json_t *value;
    json_object_foreach(work->metadata->root, name, value) {
        if (span_starts_with(span_of(name), own) ||
            span_starts_with(span_of(name), span_of("prism.")))
            gguf_check_memory(work, json_object_set(work->unread, name, value) == 0);
    }
}

/* A setting that nothing has read might change the result, unless it is zero or false. */
static void refuse_unread(gguf_translation *work) {
    static const char *const without_effect[] = {
        "attention.layer_norm_epsilon",
        "attention.layer_norm_rms_epsilon",
        "pooling_type",
        "rope.scaling.finetuned",
        "tensor_data_layout",
        "use_parallel_residual",
    };
    for (int i = 0; i < COUNT_OF(without_effect); i++) gguf_key(work, without_effect[i]);
    if (json_object_get(work->unread, gguf_key_name(work, GGUF_WINDOW)) &&
        gguf_size(work, GGUF_WINDOW, work->positions) < work->positions)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s is not implemented, as the file does not say which layers have it",
                      work->key);
    const char *name;
    json_t *value;
    json_object_foreach(work->unread, name, value) {
        if (!json_is_false(value) && !(json_is_number(value) && json_number_value(value) == 0))
            settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                          "the setting %s (%s) is not implemented", name,
                          json_text_describe(value).text);
    }
}

static pli_status find_architecture(settings_file *metadata, const gguf_architecture **found) {
    const char *type = settings_string(metadata, metadata->root, "general.type", "model");
    if (strcmp(type, "adapter") == 0)
        settings_fail(
            metadata, PLI_ERROR_UNSUPPORTED,
            "this is a LoRA adapter, not a model; Pliant reads adapters in PEFT's format");
    else if (strcmp(type, "model") != 0)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                      "this is not a language model: general.type is \"%.100s\"", type);
    const char *name = settings_string(metadata, metadata->root, "general.architecture", NULL);
    for (int i = 0; i < COUNT_OF(architectures); i++) {
        *found = architectures[i];
        if (strcmp(architectures[i]->name, name) == 0) return metadata->status;
    }
    text_buffer known = {0};
    for (int i = 0; i < COUNT_OF(architectures); i++)
        text_printf(&known, "%s%s", i ? ", " : "", architectures[i]->name);
    settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                  "the architecture \"%.100s\"%s is not supported; Pliant runs %s", name,
                  strcmp(name, "clip") == 0 ? " (an mmproj file)" : "", text_string(&known));
    text_free(&known);
    return metadata->status;
}

pli_status gguf_architecture_read(gguf_settings *result, gguf_parts *parts) {
    *result = (gguf_settings){0};
    gguf_translation work = {.parts = parts, .metadata = &parts->files[0]->metadata};
    TRY(find_architecture(work.metadata, &result->architecture));
    work.prefix = result->architecture->name;
    work.config = result->config = json_object();
    work.unread = json_object();
    list_settings(&work);
    result->architecture->translate(&work);
    refuse_unread(&work);
    json_decref(work.unread);
    result->draft_layers = work.draft_layers;
    return work.metadata->status;
}
