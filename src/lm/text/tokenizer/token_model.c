/* Choosing among the three types of model. */
#include "lm/text/tokenizer/token_model.h"

pli_status token_model_type_of(const tokenizer_document *document, token_model_type *type) {
    static const char *const names[] = {
        [MODEL_BPE] = "BPE", [MODEL_WORDPIECE] = "WordPiece", [MODEL_UNIGRAM] = "Unigram", NULL};
    const json_t *spec = spec_get(document->root, "model");
    if (!json_is_object(spec)) return FAIL(PLI_ERROR_FORMAT, "it is missing, or not an object");
    int index, implied = spec_get(spec, "merges")                     ? MODEL_BPE
                         : spec_get(spec, "max_input_chars_per_word") ? MODEL_WORDPIECE
                         : document->has_scores                       ? MODEL_UNIGRAM
                                                                      : -1;
    if (implied < 0 && !spec_get(spec, "type"))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "it has no \"type\", nor the fields of BPE, WordPiece or Unigram");
    TRY(spec_choice(spec, "type", names, implied, &index));
    *type = (token_model_type)index;
    return PLI_OK;
}

pli_status token_model_load(token_model *model, const tokenizer_document *document, arena *memory) {
    TRY(token_model_type_of(document, &model->type));
    bool needs_scores = model->type == MODEL_UNIGRAM;
    if (!document->vocab_count || document->has_scores != needs_scores)
        return FAIL(PLI_ERROR_FORMAT, "\"vocab\" must be %s",
                    needs_scores ? "a list of tokens and their scores"
                                 : "an object of tokens and their ids");
    TRY(vocab_load(&model->vocab, document, memory));
    switch (model->type) {
    case MODEL_BPE: return bpe_load(&model->bpe, &model->vocab, document, memory);
    case MODEL_UNIGRAM: return unigram_load(&model->unigram, &model->vocab, document, memory);
    default:
        return wordpiece_load(&model->wordpiece, &model->vocab, spec_get(document->root, "model"),
                              memory);
    }
}

void token_model_scratch_free(token_model_scratch *scratch) {
    bpe_scratch_free(&scratch->bpe);
    unigram_scratch_free(&scratch->unigram);
}

pli_status token_model_encode(const token_model *model, span word, token_model_scratch *scratch,
                              pli_tokens *tokens) {
    switch (model->type) {
    case MODEL_BPE: return bpe_encode(&model->bpe, word, &scratch->bpe, tokens);
    case MODEL_UNIGRAM: return unigram_encode(&model->unigram, word, &scratch->unigram, tokens);
    default: return wordpiece_encode(&model->wordpiece, word, tokens);
    }
}
