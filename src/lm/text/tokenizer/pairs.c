/* Truncating texts, and filling a template with them. */
#include "lm/text/tokenizer/pairs.h"

static bool is_text(int32_t id) { return id == FIRST_TEXT || id == SECOND_TEXT; }

/* This is "longest_first". The shorter text keeps up to half of the room, and the longer has the
 * rest. Of two with one length, the second counts as the longer. */
static void share_room(size_t room, size_t kept[2]) {
    if (kept[0] + kept[1] <= room) return;
    int shorter = kept[0] > kept[1];
    if (kept[shorter] > room / 2) kept[shorter] = room / 2;
    kept[!shorter] = room - kept[shorter];
}

static bool reserve(pli_tokens *list, size_t more) {
    return !list || !more ||
           mem_reserve(&list->ids, &list->capacity, list->count + more, sizeof *list->ids);
}

/* Both lists have the room. */
static void fill(const pair_layout *layout, const pli_tokens texts[2], const size_t kept[2],
                 pli_tokens *ids, pli_tokens *types) {
    const token_template *items = layout->items;
    for (size_t i = 0; i < items->ids.count; i++) {
        const int32_t *source = &items->ids.ids[i];
        size_t start = 0, count = !layout->omits_special;
        if (is_text(*source)) {
            int which = *source == SECOND_TEXT;
            source = texts[which].ids;
            count = kept[which];
            if (layout->truncates_left) start = texts[which].count - count;
        }
        for (size_t k = 0; k < count; k++) {
            ids->ids[ids->count++] = source[start + k];
            if (types) types->ids[types->count++] = layout->hides_types ? 0 : items->types.ids[i];
        }
    }
}

pli_status pair_append(const pair_layout *layout, const pli_tokens texts[2], pli_tokens *ids,
                       pli_tokens *types, size_t *full_length) {
    const pli_tokens *items = &layout->items->ids;
    if (!items->count)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the tokenizer's post_processor has no valid \"pair\" "
                                           "template that holds each text once");
    size_t special = 0, kept[2] = {texts[0].count, texts[1].count};
    for (size_t i = 0; !layout->omits_special && i < items->count; i++)
        special += !is_text(items->ids[i]);
    if (layout->max_length && layout->max_length < special)
        return FAIL(PLI_ERROR_ARGUMENT, "max_length is %zu, but the special tokens alone are %zu",
                    layout->max_length, special);
    if (layout->max_length) share_room(layout->max_length - special, kept);
    size_t length = special + kept[0] + kept[1];
    if (!reserve(ids, length) || !reserve(types, length)) return PLI_ERROR_MEMORY;
    fill(layout, texts, kept, ids, types);
    if (full_length) *full_length = special + texts[0].count + texts[1].count;
    return PLI_OK;
}
