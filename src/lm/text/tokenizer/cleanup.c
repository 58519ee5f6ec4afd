/* The cleanup rules of the WordPiece decoder and of transformers. */
#include "lm/text/tokenizer/cleanup.h"

const cleanup_rule cleanup_rules[CLEANUP_RULES] = {
    {" .", ".", false},     {" ?", "?", false},          {" !", "!", false},
    {" ,", ",", false},     {" ' ", "'", false},         {" n't", "n't", false},
    {" 'm", "'m", false},   {" do not", " don't", true}, {" 's", "'s", false},
    {" 've", "'ve", false}, {" 're", "'re", false},
};

size_t cleanup_apply(const cleanup_rule *rule, text_buffer *text) {
    span from = span_of(rule->from), to = span_of(rule->to);
    size_t written = 0, undecided = 0;
    for (span rest = buffer_span(text); rest.length;) {
        if (span_starts_with(rest, from)) {
            memcpy(text->bytes + written, to.bytes, to.length);
            written += to.length;
            rest = span_from(rest, from.length);
            continue;
        }
        if (!undecided && span_starts_with(from, rest)) undecided = rest.length;
        text->bytes[written++] = rest.bytes[0];
        rest = span_from(rest, 1);
    }
    text_truncate(text, written);
    return undecided;
}
