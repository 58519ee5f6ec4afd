/* Loading post-processors. */
#include "lm/text/tokenizer/postprocessor.h"

enum { BYTE_LEVEL, TEMPLATE, BERT, ROBERTA, TYPE_COUNT };

static const char *const type_names[TYPE_COUNT + 1] = {
    [BYTE_LEVEL] = "ByteLevel",
    [TEMPLATE] = "TemplateProcessing",
    [BERT] = "BertProcessing",
    [ROBERTA] = "RobertaProcessing",
};

const template_shape plain_shape = {"A", "A|B"}, bert_shape = {"<A>", "<A>|B>"},
                     roberta_shape = {"<A>", "<A>>B>"};

static pli_status append(token_template *result, int32_t id, int32_t type) {
    TRY(pli_tokens_append(&result->ids, &id, 1));
    return pli_tokens_append(&result->types, &type, 1);
}

static size_t count_of(const token_template *items, int32_t id) {
    size_t count = 0;
    for (size_t i = 0; i < items->ids.count; i++) count += items->ids.ids[i] == id;
    return count;
}

static pli_status split_single(postprocessor *frame) {
    pli_tokens *side = &frame->before;
    for (size_t i = 0; i < frame->single.ids.count; i++) {
        const int32_t *id = &frame->single.ids.ids[i];
        if (*id == FIRST_TEXT)
            side = &frame->after;
        else
            TRY(pli_tokens_append(side, id, 1));
    }
    return PLI_OK;
}

/* ---- Fixed shapes ---- */

static pli_status expand(token_template *result, const char *shape, int32_t opening,
                         int32_t closing) {
    for (int32_t type = 0; *shape; shape++) {
        int32_t id = *shape == 'A'   ? FIRST_TEXT
                     : *shape == 'B' ? SECOND_TEXT
                     : *shape == '<' ? opening
                                     : closing;
        if (*shape == '|')
            type = 1;
        else if (id != NO_TOKEN)
            TRY(append(result, id, type));
    }
    return PLI_OK;
}

pli_status postprocessor_from_shape(postprocessor *result, const template_shape *shape,
                                    int32_t opening, int32_t closing) {
    TRY(expand(&result->single, shape->single, opening, closing));
    TRY(expand(&result->pair, shape->pair, opening, closing));
    return split_single(result);
}

/* ---- The file's templates ---- */

static pli_status read_type(const json_t *item, int32_t *type) {
    const json_t *given = spec_get(item, "type_id");
    *type = 0;
    return given ? spec_number(given, "type_id", type) : PLI_OK;
}

static pli_status append_special(const json_t *spec, const json_t *item, arena *memory,
                                 token_template *result) {
    span name;
    int32_t id, type;
    TRY(spec_within("SpecialToken", spec_text(item, "id", memory, &name)));
    TRY(read_type(item, &type));
    const json_t *special = spec_get(spec_get(spec, "special_tokens"), name.bytes), *ids;
    if (!special)
        return FAIL(PLI_ERROR_FORMAT, "\"%.*s\" is not in \"special_tokens\"", SPAN_SHOWN(name));
    TRY(spec_list(special, "ids", &ids));
    for (size_t i = 0; i < json_array_size(ids); i++) {
        TRY(spec_number(json_array_get(ids, i), "ids", &id));
        TRY(append(result, id, type));
    }
    return PLI_OK;
}

static pli_status read_template(const json_t *spec, bool is_pair, arena *memory,
                                token_template *result) {
    const char *const texts[] = {"A", is_pair ? "B" : NULL, NULL};
    const json_t *items;
    TRY(spec_list(spec, is_pair ? "pair" : "single", &items));
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i), *text = spec_get(item, "Sequence");
        if (!text) {
            TRY(append_special(spec, spec_get(item, "SpecialToken"), memory, result));
            continue;
        }
        int which;
        int32_t type;
        TRY(spec_within("Sequence", spec_choice(text, "id", texts, -1, &which)));
        TRY(read_type(text, &type));
        TRY(append(result, which ? SECOND_TEXT : FIRST_TEXT, type));
    }
    return PLI_OK;
}

static pli_status read_templates(postprocessor *frame, arena *memory, const json_t *spec) {
    TRY(read_template(spec, false, memory, &frame->single));
    size_t texts = count_of(&frame->single, FIRST_TEXT);
    if (texts != 1)
        return FAIL(PLI_ERROR_UNSUPPORTED, "\"single\" must hold the text once, not %zu times",
                    texts);
    /* A decoder's tokenizer never sees a pair, so a fault in that template waits until one comes.
     */
    pli_status status = read_template(spec, true, memory, &frame->pair);
    if (status == PLI_ERROR_MEMORY) return status;
    if (status != PLI_OK || count_of(&frame->pair, FIRST_TEXT) != 1 ||
        count_of(&frame->pair, SECOND_TEXT) != 1)
        frame->pair.ids.count = 0;
    return split_single(frame);
}

static pli_status read_stage(void *target, arena *memory, int type, const json_t *spec) {
    postprocessor *frame = target;
    if (type == BYTE_LEVEL) return PLI_OK; /* it changes only offsets */
    if (frame->single.ids.count)
        return FAIL(PLI_ERROR_UNSUPPORTED, "a second stage that adds tokens is not supported");
    if (type == TEMPLATE) return read_templates(frame, memory, spec);
    int32_t cls, sep;
    TRY(spec_number(json_array_get(spec_get(spec, "cls"), 1), "cls[1]", &cls));
    TRY(spec_number(json_array_get(spec_get(spec, "sep"), 1), "sep[1]", &sep));
    return postprocessor_from_shape(frame, type == BERT ? &bert_shape : &roberta_shape, cls, sep);
}

pli_status postprocessor_load(postprocessor *result, const json_t *root, arena *memory) {
    static const spec_section section = {"post_processor", "processors", type_names, read_stage};
    TRY(spec_read_stages(root, &section, result, memory));
    if (result->single.ids.count) return PLI_OK;
    return postprocessor_from_shape(result, &plain_shape, NO_TOKEN, NO_TOKEN);
}

void postprocessor_free(postprocessor *frame) {
    pli_tokens *lists[] = {&frame->single.ids, &frame->single.types, &frame->pair.ids,
                           &frame->pair.types, &frame->before,       &frame->after};
    for (int i = 0; i < COUNT_OF(lists); i++) pli_tokens_free(lists[i]);
}
