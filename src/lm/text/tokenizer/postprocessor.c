/* Loading post-processors. */
#include "lm/text/tokenizer/postprocessor.h"

enum { BYTE_LEVEL, TEMPLATE, ROBERTA, TYPE_COUNT };

static const char *const type_names[TYPE_COUNT + 1] = {
    [BYTE_LEVEL] = "ByteLevel",
    [TEMPLATE] = "TemplateProcessing",
    [ROBERTA] = "RobertaProcessing",
};

static pli_status append_id(const json_t *number, const char *name, pli_tokens *side) {
    int32_t id;
    TRY(spec_number(number, name, &id));
    return pli_tokens_append(side, &id, 1);
}

static pli_status append_special(const json_t *spec, const json_t *item, arena *memory,
                                 pli_tokens *side) {
    span name;
    TRY(spec_within("SpecialToken", spec_text(item, "id", memory, &name)));
    const json_t *special = spec_get(spec_get(spec, "special_tokens"), name.bytes), *ids;
    if (!special)
        return FAIL(PLI_ERROR_FORMAT, "\"%.*s\" is not in \"special_tokens\"", SPAN_SHOWN(name));
    TRY(spec_list(special, "ids", &ids));
    for (size_t i = 0; i < json_array_size(ids); i++)
        TRY(append_id(json_array_get(ids, i), "ids", side));
    return PLI_OK;
}

static pli_status read_template(postprocessor *frame, arena *memory, const json_t *spec) {
    static const char *const first_text[] = {"A", NULL};
    const json_t *items;
    TRY(spec_list(spec, "single", &items));
    int texts = 0, which;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i), *text = spec_get(item, "Sequence");
        if (text) {
            TRY(spec_within("Sequence", spec_choice(text, "id", first_text, -1, &which)));
            texts++;
        } else {
            TRY(append_special(spec, spec_get(item, "SpecialToken"), memory,
                               texts ? &frame->after : &frame->before));
        }
    }
    if (texts == 1) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "\"single\" must hold the text once, not %d times", texts);
}

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    postprocessor *frame = target;
    if (type == BYTE_LEVEL) return PLI_OK; /* it changes only offsets */
    if (frame->has_template)
        return FAIL(PLI_ERROR_UNSUPPORTED, "a second stage that adds tokens is not supported");
    frame->has_template = true;
    if (type == TEMPLATE) return read_template(frame, memory, spec);
    TRY(append_id(json_array_get(spec_get(spec, "cls"), 1), "cls[1]", &frame->before));
    return append_id(json_array_get(spec_get(spec, "sep"), 1), "sep[1]", &frame->after);
}

pli_status postprocessor_load(postprocessor *result, const json_t *root, arena *memory) {
    static const spec_section section = {"post_processor", "processors", type_names, read_stage};
    return spec_read_stages(root, &section, result, memory);
}

void postprocessor_free(postprocessor *frame) {
    pli_tokens_free(&frame->before);
    pli_tokens_free(&frame->after);
}
