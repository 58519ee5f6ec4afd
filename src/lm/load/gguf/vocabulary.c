/* Reading the list of tokens and the special ids. */
#include "lm/load/gguf/vocabulary.h"

#include "lm/text/tokenizer/spec.h"

static pli_status read_tokens(gguf_vocabulary *vocabulary) {
    settings_file *metadata = &vocabulary->file->metadata;
    gguf_array texts = gguf_file_array(vocabulary->file, TOKENIZER_KEY("tokens"), true);
    gguf_array types = gguf_file_array(vocabulary->file, TOKENIZER_KEY("token_type"), false);
    if (texts.count > MAX_TOKEN_ID + 1)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED, "there are %zu tokens, and the limit is %d",
                      texts.count, MAX_TOKEN_ID + 1);
    if (types.items && types.count != texts.count)
        settings_fail(metadata, PLI_ERROR_FORMAT,
                      TOKENIZER_KEY("token_type") " has %zu entries for %zu tokens", types.count,
                      texts.count);
    TRY(metadata->status);
    vocabulary->tokens = mem_zeroed(texts.count + 1, sizeof(gguf_token));
    if (!vocabulary->tokens) return PLI_ERROR_MEMORY;
    for (; texts.count > 0; vocabulary->count++) {
        double type = types.items ? gguf_array_number(types, (size_t)vocabulary->count) : 0;
        bool is_known = type >= TOKEN_NORMAL && type <= TOKEN_BYTE;
        vocabulary->tokens[vocabulary->count] =
            (gguf_token){gguf_array_take(&texts), is_known ? (token_type)type : TOKEN_NORMAL};
    }
    return PLI_OK;
}

/* Writers have put -1 for "none", as a signed and as an unsigned number. */
static int read_id(const gguf_vocabulary *vocabulary, const char *key, int usual) {
    settings_file *metadata = &vocabulary->file->metadata;
    const json_t *value = json_object_get(metadata->root, key);
    if (!value) return usual < vocabulary->count ? usual : -1;
    if (json_number_value(value) == UINT32_MAX) return -1;
    int id = settings_int(metadata, metadata->root, key, -1, -1);
    if (vocabulary->count > 0 && id >= vocabulary->count)
        settings_fail(metadata, PLI_ERROR_FORMAT, "%s is %d, but there are %d tokens", key, id,
                      vocabulary->count);
    return id;
}

pli_status gguf_vocabulary_read(gguf_vocabulary *vocabulary, gguf_file *file) {
    const char *kind =
        settings_string(&file->metadata, file->metadata.root, TOKENIZER_KEY("model"), "none");
    *vocabulary = (gguf_vocabulary){.file = file, .kind = strcmp(kind, "no_vocab") ? kind : "none"};
    TRY(read_tokens(vocabulary));
    bool is_sentencepiece = strcmp(kind, "llama") == 0;
    vocabulary->unknown =
        read_id(vocabulary, TOKENIZER_KEY("unknown_token_id"), is_sentencepiece ? 0 : -1);
    vocabulary->bos = read_id(vocabulary, TOKENIZER_KEY("bos_token_id"), is_sentencepiece ? 1 : -1);
    vocabulary->eos = read_id(vocabulary, TOKENIZER_KEY("eos_token_id"), is_sentencepiece ? 2 : -1);
    vocabulary->eot = read_id(vocabulary, TOKENIZER_KEY("eot_token_id"), -1);
    vocabulary->eom = read_id(vocabulary, TOKENIZER_KEY("eom_token_id"), -1);
    vocabulary->padding = read_id(vocabulary, TOKENIZER_KEY("padding_token_id"), -1);
    return file->metadata.status;
}

void gguf_vocabulary_free(gguf_vocabulary *vocabulary) {
    mem_free(vocabulary->tokens);
    *vocabulary = (gguf_vocabulary){0};
}
