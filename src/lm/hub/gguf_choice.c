/* Matching a tag with file names, in either case. */
#include "lm/hub/gguf_choice.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/text.h"
#include "lm/common/gguf_names.h"

#include <string.h>

/* For the tag Q4_K_M. Only the files that match best count. */
typedef enum {
    NO_MATCH,
    MATCH_WITHIN, /* x-Q4_K_M-imat.gguf, or Q4_K_M/x.gguf */
    MATCH_AT_END, /* x-Q4_K_M.gguf */
    MATCH_WHOLE,  /* Q4_K_M.gguf, or a tag that is the file's path */
} match;

/* Image encoders and importance matrices are published beside models, in the same format. */
static bool is_model(const char *name) {
    const char *slash = strrchr(name, '/'), *last = slash ? slash + 1 : name;
    return gguf_name_has_suffix(name) && gguf_name_parse(name).part <= 1 &&
           !strcasestr(last, "mmproj") && strcasestr(last, "imatrix") != last &&
           !strcasestr(last, ".imatrix.gguf");
}

/* With no tag, every model matches. */
static match match_of(const char *name, const char *tag) {
    if (!is_model(name)) return NO_MATCH;
    if (!tag || strcasecmp(name, tag) == 0) return MATCH_WHOLE;
    size_t stem = gguf_name_parse(name).stem_length, length = strlen(tag);
    match best = NO_MATCH;
    for (size_t start = 0; start + length <= stem; start++) {
        if ((start && !strchr("-._/", name[start - 1])) ||
            strncasecmp(name + start, tag, length) != 0)
            continue;
        if (start + length == stem) return start ? MATCH_AT_END : MATCH_WHOLE;
        if (strchr("-./", name[start + length])) best = MATCH_WITHIN; /* Q4_K is not Q4_K_M */
    }
    return best;
}

typedef struct {
    match quality;
    const char *name;
    bool is_ambiguous;
} choice;

/* A model that is there both whole and split counts once, and the whole file is taken. */
static choice best_match(const file_list *files, const char *tag) {
    choice best = {0};
    for (int i = 0; i < files->names.count; i++) {
        const char *name = files->names.items[i];
        match quality = match_of(name, tag);
        if (quality > best.quality) best = (choice){quality, name, false};
        if (quality == NO_MATCH || quality < best.quality) continue;
        gguf_name parsed = gguf_name_parse(name);
        if (parsed.stem_length != gguf_name_parse(best.name).stem_length ||
            memcmp(name, best.name, parsed.stem_length) != 0)
            best.is_ambiguous = true;
        else if (!parsed.parts)
            best.name = name;
    }
    return best;
}

bool gguf_is_among(const file_list *files) { return best_match(files, NULL).name != NULL; }

static void list_matches(text_buffer *out, const file_list *files, const char *tag, match quality) {
    enum { ROOM = ERROR_MESSAGE_BYTES * 3 / 4 };
    int left_out = 0;
    for (int i = 0; i < files->names.count; i++) {
        const char *name = files->names.items[i];
        if (match_of(name, tag) != quality) continue;
        size_t stem = gguf_name_parse(name).stem_length;
        if (out->length + stem > ROOM)
            left_out++;
        else
            text_printf(out, "%s%.*s", out->length ? ", " : "", (int)stem, name);
    }
    if (left_out) text_printf(out, " and %d more", left_out);
}

static pli_status refuse(const file_list *files, const char *tag, const char *owner, choice best) {
    text_buffer names = {0};
    list_matches(&names, files, best.name ? tag : NULL, best.name ? best.quality : MATCH_WHOLE);
    if (best.name)
        pli_fail(PLI_ERROR_ARGUMENT,
                 "the %s has several GGUF files%s%s; put the end of one's name after a colon: %s",
                 owner, tag ? " for " : "", tag ? tag : "", text_string(&names));
    else if (gguf_is_among(files))
        pli_fail(PLI_ERROR_IO, "the %s has no GGUF file for %s; it has %s", owner, tag,
                 text_string(&names));
    else
        pli_fail(PLI_ERROR_IO, "the %s has no GGUF files", owner);
    text_free(&names);
    return best.name ? PLI_ERROR_ARGUMENT : PLI_ERROR_IO;
}

pli_status gguf_choose(const file_list *files, const char *tag, const char *owner,
                       const char **chosen) {
    static const char *const usual[] = {"Q4_K_M", "Q8_0", "Q4_0"};
    choice best = best_match(files, tag);
    for (int i = 0; !tag && best.is_ambiguous && i < COUNT_OF(usual); i++)
        if (best_match(files, usual[i]).name) best = best_match(files, tag = usual[i]);
    if (!best.name || best.is_ambiguous) return refuse(files, tag, owner, best);
    *chosen = best.name;
    return PLI_OK;
}
