/* Chat templates: whatever one does, it ends, and what it writes is UTF-8. */
#include "fuzz/fuzzing.h"
#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/text/template/template.h"

#define VARIABLES                                                                             \
    "{\"messages\": [{\"role\": \"user\", \"content\": \" é,b\"}, {\"role\": \"assistant\"," \
    " \"content\": \"\", \"n\": [2.5, -1, null, true]}]}"

/* A second part holds the variables. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span source = {(const char *)bytes, length}, json = second_part(&source, span_of(VARIABLES));
    json_t *variables = json_text_parse_record(json.bytes, json.length, &(json_error_t){0});
    parsed_template parsed = {0};
    rendering result = {0};
    if (json_text_is_object(variables) && accepted(template_parse(&parsed, source)) &&
        accepted(template_render(&parsed, variables, &result))) {
        REQUIRE(utf8_valid_length(result.text) == result.text.length);
        for (int i = 0; i < result.regions.count; i++) {
            output_region region = result.regions.items[i];
            REQUIRE(region.start <= region.end && region.end <= result.text.length);
        }
    }
    arena_free(&parsed.memory);
    arena_free(&result.memory);
    json_decref(variables);
    return 0;
}
