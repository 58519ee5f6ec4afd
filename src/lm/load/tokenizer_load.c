/* Loading the tokenizer at a path: a file, a model's or an adapter's folder, or a GGUF file. */
#include "lm/load/tokenizer_load.h"

#include "lm/load/base_model.h"
#include "lm/load/gguf/gguf_model.h"
#include "lm/load/gguf/tokenizer_files.h"
#include "lm/network/config.h"
#include "lm/text/tokenizer/loading.h"
#include "lm/text/tokenizer/special_tokens.h"

#include <sys/stat.h>

/* A tokenizer is of use without these files, and a model reports what is wrong with them. */
static bool read_if_sound(arena *memory, const model_files *files, const char *name,
                          settings_file *file) {
    const char *path = folder_path(memory, files->folder, name);
    return path && (!model_files_have(files, path) ||
                    model_files_settings(files, path, file) != PLI_ERROR_MEMORY);
}

pli_tokenizer *tokenizer_with_configured_eos(pli_tokenizer *tokenizer, const model_files *files) {
    if (!tokenizer) return NULL;
    arena memory = {0};
    settings_file config = {0}, generation = {0};
    bool had_memory = read_if_sound(&memory, files, MODEL_CONFIG, &config) &&
                      read_if_sound(&memory, files, GENERATION_CONFIG, &generation);
    tokenizer_chat_template(tokenizer)->configured_eos =
        eos_configured(config.root, generation.root);
    settings_close(&config);
    settings_close(&generation);
    arena_free(&memory);
    if (had_memory) return tokenizer;
    pli_tokenizer_free(tokenizer);
    return NULL;
}

static pli_tokenizer *load_file(const char *folder, const char *name) {
    const model_files files = {.folder = folder};
    return tokenizer_with_configured_eos(
        tokenizer_load_file(&files, name, strcmp(name, TOKENIZER_FILE) == 0), &files);
}

static pli_tokenizer *load_gguf(const char *path) {
    gguf_tokenizer_files files = {0};
    pli_tokenizer *tokenizer = NULL;
    if (gguf_tokenizer_files_read(&files, path) == PLI_OK) {
        pli_file settings = {TOKENIZER_CONFIG, files.settings.bytes, files.settings.length};
        tokenizer = tokenizer_load_text(&files.tokenizer, &(model_files){path, &settings, 1});
    }
    gguf_tokenizer_files_free(&files);
    return tokenizer;
}

pli_tokenizer *pli_tokenizer_load(const char *path) {
    if (!path) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_load: the path is NULL");
        return NULL;
    }
    if (gguf_model_recognize(&(model_files){.folder = path})) return load_gguf(path);
    if (base_model_is_elsewhere(path)) return pli_tokenizer_load_adapted(path, NULL);
    struct stat about;
    if (stat(path, &about) == 0 && S_ISDIR(about.st_mode))
        return load_file(path, tokenizer_file_name(&(model_files){.folder = path}));
    /* The settings beside a file are those of the folder's tokenizer.json, and of no other. */
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    text_buffer folder = {0};
    text_append(&folder, path, (size_t)(name - path));
    pli_tokenizer *tokenizer = NULL;
    if (buffer_status(&folder) == PLI_OK) tokenizer = load_file(slash ? folder.bytes : ".", name);
    text_free(&folder);
    return tokenizer;
}
