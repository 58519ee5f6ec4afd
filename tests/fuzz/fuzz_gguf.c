/* GGUF: no weight of an accepted file reaches outside it, and its settings and tokenizer are JSON
 * that their readers take or refuse. */
#include "fuzz/fuzzing.h"

#include "lm/load/gguf/file.h"
#include "lm/load/gguf/gguf_model.h"
#include "lm/network/config.h"
#include "support/gguf_text.h"

static void read_files(const gguf_model *model) {
    const model_files *files = gguf_model_files(model);
    for (const pli_file *file = files->held; file < files->held + files->held_count; file++) {
        if (strcmp(file->name, "tokenizer.json") == 0) {
            pli_tokenizer *tokenizer = pli_tokenizer_load_bytes("input", file->bytes, file->length);
            REQUIRE(made(tokenizer) || !strstr(pli_last_error(), "invalid JSON"));
            pli_tokenizer_free(tokenizer);
            continue;
        }
        settings_file settings;
        model_config config;
        arena memory = {0};
        REQUIRE(settings_parse(&settings, file->name, file->bytes, file->length) == PLI_OK);
        if (strcmp(file->name, "config.json") == 0)
            REQUIRE(model_config_read(&config, &settings, &memory) == PLI_OK);
        settings_close(&settings);
        arena_free(&memory);
    }
}

static void open_and_read(const void *bytes, size_t length) {
    gguf_model *model =
        gguf_model_open(&(model_files){"input", &(pli_file){"x.gguf", bytes, length}, 1});
    if (!made(model)) return;
    read_files(model);
    for (int i = 0; i < gguf_model_weight_count(model); i++) {
        const void *data;
        REQUIRE(gguf_model_read(model, i, &data) == PLI_OK);
        read_all(&(pli_tensor){.data = (void *)data,
                               .dtype = PLI_BOOL,
                               .rank = 1,
                               .shape = &(int64_t){(int64_t)gguf_model_weight(model, i)->bytes}});
        if (i % 2) gguf_model_evict(model, i);
    }
    gguf_model_free(model);
}

/* An input is a file, or else lines that edit the description of a small Llama. Mutating those
 * keeps the file's lengths and offsets right. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span input = {(const char *)bytes, length};
    if (span_starts_with(input, span_of(GGUF_MAGIC))) {
        open_and_read(bytes, length);
        return 0;
    }
    text_buffer description = {0}, file = {0};
    text_add(&description, gguf_text_llama);
    span_append(&description, input);
    if (gguf_from_text(text_string(&description), 1 << 16, &file)) {
        void *exact = memcpy(mem_alloc(file.length), file.bytes, file.length);
        open_and_read(exact, file.length);
        mem_free(exact);
    }
    text_free(&description);
    text_free(&file);
    return 0;
}
