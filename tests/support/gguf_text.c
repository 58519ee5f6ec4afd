/* Writing GGUF files for tests. */
#include "support/gguf_text.h"

#include "lm/load/gguf/file.h"
#include "support/testing.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_LINES = 128 };

const char gguf_text_llama[] = "general.architecture str llama\n"
                               "llama.block_count u32 1\n"
                               "llama.context_length u32 128\n"
                               "llama.embedding_length u32 64\n"
                               "llama.feed_forward_length u32 32\n"
                               "llama.attention.head_count u32 4\n"
                               "llama.attention.head_count_kv u32 2\n"
                               "llama.attention.layer_norm_rms_epsilon f32 0.25\n"
                               "token_embd.weight tensor 0 64 12\n"
                               "output_norm.weight tensor 0 64\n"
                               "blk.0.attn_norm.weight tensor 0 64\n"
                               "blk.0.attn_q.weight tensor 0 64 64\n"
                               "blk.0.attn_k.weight tensor 0 64 32\n"
                               "blk.0.attn_v.weight tensor 0 64 32\n"
                               "blk.0.attn_output.weight tensor 0 64 64\n"
                               "blk.0.ffn_norm.weight tensor 0 64\n"
                               "blk.0.ffn_gate.weight tensor 0 64 32\n"
                               "blk.0.ffn_up.weight tensor 0 64 32\n"
                               "blk.0.ffn_down.weight tensor 0 32 64\n";

typedef struct {
    char *name, *type, *value;
} line;

static void put(text_buffer *out, uint64_t number, size_t bytes) {
    text_append(out, &number, bytes);
}

static void put_string(text_buffer *out, const char *string) {
    put(out, strlen(string), 8);
    text_add(out, string);
}

static void pad(text_buffer *out, size_t alignment) {
    while (out->length % alignment != 0) put(out, 0, 1);
}

static void put_value(text_buffer *out, gguf_value_type type, size_t bytes, const char *text) {
    double real = strtod(text, NULL);
    if (type == GGUF_STRING)
        put_string(out, text);
    else if (type == GGUF_F32)
        text_append(out, &(float){(float)real}, bytes);
    else if (type == GGUF_F64)
        text_append(out, &real, bytes);
    else
        put(out, strtoull(text, NULL, 10), bytes);
}

/* The bars of a token such as <|end|> separate nothing. */
static bool separates(const char *list, const char *c) {
    return *c == '|' && c[1] != '>' && (c == list || c[-1] != '<');
}

static void put_key(text_buffer *out, line key) {
    static const char *const types[GGUF_VALUE_TYPES] = {
        "u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "str", "list", "u64", "i64", "f64"};
    bool is_list = strchr(key.type, '[');
    const char *name = strsep(&key.type, "[");
    gguf_value_type type = 0;
    while (type < GGUF_VALUE_TYPES && strcmp(types[type], name) != 0) type++;
    size_t bytes = type < GGUF_VALUE_TYPES ? strtoul(name + 1, NULL, 10) / 8 : 0, count = 1;
    for (const char *c = key.value; *c; c++) count += separates(key.value, c);
    put_string(out, key.name);
    if (is_list) put(out, GGUF_ARRAY, 4);
    put(out, type, 4);
    if (is_list) put(out, count, 8);
    char *item = key.value;
    for (char *c = item; is_list && *c; c++) {
        if (!separates(key.value, c)) continue;
        *c = '\0';
        put_value(out, type, bytes ? bytes : 1, item);
        item = c + 1;
    }
    put_value(out, type, bytes ? bytes : 1, item);
}

static bool put_tensor(text_buffer *out, text_buffer *data, line tensor, size_t most_bytes) {
    uint32_t number = (uint32_t)strtoul(tensor.value, &tensor.value, 10);
    uint64_t sizes[GGUF_MAX_RANK + 1] = {1};
    double rows = 1;
    int rank = 0;
    for (; rank < COUNT_OF(sizes) && *tensor.value == ' '; rank++) {
        sizes[rank] = strtoull(tensor.value + 1, &tensor.value, 10);
        if (rank) rows *= (double)sizes[rank];
    }
    put_string(out, tensor.name);
    put(out, (uint64_t)rank, 4);
    text_append(out, sizes, (size_t)rank * sizeof *sizes);
    put(out, number, 4);
    put(out, data->length, 8);
    gguf_tensor_type type = gguf_tensor_type_of(number);
    double row_bytes =
        type.block_weights ? floor((double)sizes[0] / type.block_weights) * type.block_bytes : 1;
    if (fmax(rows, 1) * fmax(row_bytes, 1) > (double)most_bytes) return false;
    size_t bytes = (size_t)(rows * row_bytes);
    if (!mem_reserve(&data->bytes, &data->capacity, data->length + bytes + 1, 1)) return false;
    char *start = data->bytes + data->length;
    for (size_t i = 0; number == 0 && i < bytes / sizeof(float); i++)
        memcpy(start + i * sizeof(float), &(float){(float)(i + 1)}, sizeof(float));
    for (size_t row = 0; number != 0 && row < (size_t)rows; row++)
        memset(start + row * (size_t)row_bytes, (int)row, (size_t)row_bytes);
    data->length += bytes;
    return true;
}

static int read_lines(char *text, line lines[static MOST_LINES]) {
    int count = 0;
    for (char *rest; count < MOST_LINES && (rest = strsep(&text, "\n"));) {
        line next = {.name = strsep(&rest, " ")};
        next.type = strsep(&rest, " ");
        next.value = rest;
        int place = 0;
        while (place < count && strcmp(lines[place].name, next.name) != 0) place++;
        lines[place] = next;
        count += place == count;
    }
    return count;
}

bool gguf_from_text(const char *description, size_t most_bytes, text_buffer *file) {
    char *text = mem_copy_string(description);
    line lines[MOST_LINES];
    int count = read_lines(text, lines);
    text_buffer keys = {0}, tensors = {0}, data = {0};
    size_t key_count = 0, tensor_count = 0, alignment = 32;
    for (int i = 0; i < count; i++)
        if (lines[i].value && strcmp(lines[i].name, "general.alignment") == 0)
            alignment = (strtoul(lines[i].value, NULL, 10) - 1) % 4096 + 1;
    bool fits = true;
    for (int i = 0; i < count; i++) {
        if (!lines[i].value) continue;
        bool is_tensor = strcmp(lines[i].type, "tensor") == 0;
        if (is_tensor) fits = fits && put_tensor(&tensors, &data, lines[i], most_bytes);
        if (!is_tensor) put_key(&keys, lines[i]);
        ++*(is_tensor ? &tensor_count : &key_count);
        pad(&data, alignment);
    }
    text_add(file, GGUF_MAGIC);
    put(file, 3, 4);
    put(file, tensor_count, 8);
    put(file, key_count, 8);
    span_append(file, buffer_span(&keys));
    span_append(file, buffer_span(&tensors));
    pad(file, alignment);
    span_append(file, buffer_span(&data));
    text_free(&keys);
    text_free(&tensors);
    text_free(&data);
    mem_free(text);
    return fits;
}

const char *gguf_text_write(const char *folder, const char *name, const char *base,
                            const char *edits) {
    text_buffer description = {0}, file = {0};
    text_printf(&description, "%s%s", base, edits);
    assert_true(gguf_from_text(text_string(&description), SIZE_MAX, &file));
    const char *path = testing_write(folder, name, file.bytes, file.length);
    text_free(&description);
    text_free(&file);
    return path;
}
