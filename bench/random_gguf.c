/* GGUF models with random weights. Any bytes are a valid block once its f16 scales are sane, so a
 * file of any size is written a row at a time, and no weight is ever a float. */
#include "bench.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"

#include <string.h>

enum { GGUF_VERSION = 3, ALIGNMENT = 32, TENSOR_F32 = 0, NAME_BYTES = 64 };
enum { VALUE_U32 = 4, VALUE_F32 = 6, VALUE_STRING = 8 };

static const float WEIGHT_DEVIATION = 0.02F;

static const struct {
    int scale_at;              /* the offset of a block's f16 scale */
    float deviation;           /* of a random block's weights, with a scale of 1 */
    float centring;            /* the f16 after the scale, as a multiple of it, that gives mean 0 */
    pli_quantization fallback; /* llama.cpp's choice for rows that are not whole blocks */
} formats[] = {
    [PLI_QUANTIZATION_Q8_0] = {0, 74, 0, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_Q4_0] = {0, 4.6F, 0, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_Q4_1] = {0, 4.6F, -7.5F, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_Q5_0] = {0, 9.2F, 0, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_Q5_1] = {0, 9.2F, -15.5F, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_Q4_K] = {0, 258, 7.5F, PLI_QUANTIZATION_Q5_0},
    [PLI_QUANTIZATION_Q5_K] = {0, 527, 15.5F, PLI_QUANTIZATION_Q5_1},
    [PLI_QUANTIZATION_Q6_K] = {208, 1368, 0, PLI_QUANTIZATION_Q8_0},
    [PLI_QUANTIZATION_IQ4_NL] = {0, 67, 0, PLI_QUANTIZATION_NONE},
    [PLI_QUANTIZATION_IQ4_XS] = {0, 1245, 0, PLI_QUANTIZATION_IQ4_NL},
};

typedef struct {
    char name[NAME_BYTES];
    int64_t rows, columns;         /* a norm's gains are one row */
    pli_quantization quantization; /* none for a norm */
    pli_quantization_info blocks;
} tensor;

typedef struct {
    const char *family;
    int layers, width, mlp, heads, kv_heads, head_size, vocabulary, positions;
} settings;

static int setting(json_t *shape, const char *key, int usual) {
    json_t *value = json_object_get(shape, key);
    return value ? (int)json_integer_value(value) : usual;
}

static settings settings_of(json_t *shape) {
    settings s = {.family = json_string_value(json_object_get(shape, "model_type")),
                  .layers = setting(shape, "num_hidden_layers", 0),
                  .width = setting(shape, "hidden_size", 0),
                  .mlp = setting(shape, "intermediate_size", 0),
                  .heads = setting(shape, "num_attention_heads", 1),
                  .vocabulary = setting(shape, "vocab_size", 0),
                  .positions = setting(shape, "max_position_embeddings", 0)};
    must(
        strcmp(s.family, "llama") == 0 || strcmp(s.family, "qwen3") == 0 ||
        !pli_fail(PLI_ERROR_UNSUPPORTED, "random GGUF files are llama or qwen3, not %s", s.family));
    s.kv_heads = setting(shape, "num_key_value_heads", s.heads);
    s.head_size = setting(shape, "head_dim", s.width / s.heads);
    return s;
}

static pli_quantization_info blocks_of(pli_quantization quantization) {
    pli_quantization_info info = {sizeof info, 32, TENSOR_F32, 1, sizeof(float)};
    must(!quantization || !pli_quantization_get_info(quantization, &info));
    return info;
}

/* `layer` is -1 for a tensor outside the layers. */
static tensor describe(int layer, const char *name, int rows, int columns, pli_quantization type) {
    while (columns % blocks_of(type).block_weights) type = formats[type].fallback;
    tensor t = {.rows = rows, .columns = columns, .quantization = type, .blocks = blocks_of(type)};
    if (layer < 0)
        snprintf(t.name, sizeof t.name, "%s.weight", name);
    else
        snprintf(t.name, sizeof t.name, "blk.%d.%s.weight", layer, name);
    must(type || rows == 1 ||
         !pli_fail(PLI_ERROR_ARGUMENT, "the rows of %s are not whole blocks", t.name));
    return t;
}

enum { MAX_IN_LAYER = 11, OUTSIDE_LAYERS = 2 };

/* Q4_K_M has Q6_K for the head, and for the values and the MLP's output in the first and last
 * eighths of the layers, and in each third one between. */
static int list_tensors(tensor *list, const settings *s, const precision *kind) {
    pli_quantization none = PLI_QUANTIZATION_NONE, usual = kind->quantization,
                     fine = kind->mixed ? PLI_QUANTIZATION_Q6_K : usual;
    int count = 0, queries = s->heads * s->head_size, keys = s->kv_heads * s->head_size;
    list[count++] = describe(-1, "token_embd", s->vocabulary, s->width, fine);
    list[count++] = describe(-1, "output_norm", 1, s->width, none);
    for (int i = 0, eighth = s->layers / 8; i < s->layers; i++) {
        bool finer = i < eighth || i >= 7 * s->layers / 8 || (i - eighth) % 3 == 2;
        list[count++] = describe(i, "attn_norm", 1, s->width, none);
        list[count++] = describe(i, "attn_q", queries, s->width, usual);
        list[count++] = describe(i, "attn_k", keys, s->width, usual);
        list[count++] = describe(i, "attn_v", keys, s->width, finer ? fine : usual);
        list[count++] = describe(i, "attn_output", s->width, queries, usual);
        list[count++] = describe(i, "ffn_norm", 1, s->width, none);
        list[count++] = describe(i, "ffn_gate", s->mlp, s->width, usual);
        list[count++] = describe(i, "ffn_up", s->mlp, s->width, usual);
        list[count++] = describe(i, "ffn_down", s->width, s->mlp, finer ? fine : usual);
        if (strcmp(s->family, "qwen3") != 0) continue;
        list[count++] = describe(i, "attn_q_norm", 1, s->head_size, none);
        list[count++] = describe(i, "attn_k_norm", 1, s->head_size, none);
    }
    return count;
}

static int64_t row_bytes(const tensor *t) {
    return t->columns / t->blocks.block_weights * t->blocks.block_bytes;
}

static void put_u32(FILE *out, uint32_t value) { fwrite(&value, sizeof value, 1, out); }
static void put_i64(FILE *out, int64_t value) { fwrite(&value, sizeof value, 1, out); }

static void put_string(FILE *out, const char *text) {
    put_i64(out, (int64_t)strlen(text));
    fputs(text, out);
}

static void put_padding(FILE *out) {
    for (long left = -ftell(out) & (ALIGNMENT - 1); left > 0; left--) fputc(0, out);
}

static void put_header(FILE *out, const settings *s, int tensor_count) {
    const char *texts[][2] = {{"general.architecture", s->family},
                              {"tokenizer.ggml.model", "none"}};
    const struct {
        const char *key;
        uint32_t type, bits;
    } numbers[] = {
        {"vocab_size", VALUE_U32, s->vocabulary},
        {"context_length", VALUE_U32, s->positions},
        {"block_count", VALUE_U32, s->layers},
        {"embedding_length", VALUE_U32, s->width},
        {"feed_forward_length", VALUE_U32, s->mlp},
        {"attention.head_count", VALUE_U32, s->heads},
        {"attention.head_count_kv", VALUE_U32, s->kv_heads},
        {"attention.key_length", VALUE_U32, s->head_size},
        {"attention.value_length", VALUE_U32, s->head_size},
        {"attention.layer_norm_rms_epsilon", VALUE_F32, f32_bits(1e-6F)},
        {"rope.freq_base", VALUE_F32, f32_bits(10000)},
    };
    fputs("GGUF", out);
    put_u32(out, GGUF_VERSION);
    put_i64(out, tensor_count);
    put_i64(out, COUNT_OF(texts) + COUNT_OF(numbers));
    for (int i = 0; i < COUNT_OF(texts); i++) {
        put_string(out, texts[i][0]);
        put_u32(out, VALUE_STRING);
        put_string(out, texts[i][1]);
    }
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        char key[NAME_BYTES];
        snprintf(key, sizeof key, "%s.%s", s->family, numbers[i].key);
        put_string(out, key);
        put_u32(out, numbers[i].type);
        put_u32(out, numbers[i].bits);
    }
}

static void put_directory(FILE *out, const tensor *list, int count) {
    int64_t offset = 0;
    for (const tensor *t = list; t < list + count; t++) {
        put_string(out, t->name);
        put_u32(out, t->quantization ? 2 : 1);
        put_i64(out, t->columns);
        if (t->quantization) put_i64(out, t->rows);
        put_u32(out, (uint32_t)t->blocks.gguf_type);
        put_i64(out, offset);
        offset += round_up(t->rows * row_bytes(t), ALIGNMENT);
    }
}

/* A type without a minimum has asymmetric levels, so its scales get random signs to make the mean
 * 0. */
static void set_scales(uint8_t *row, const tensor *t) {
    float scale = WEIGHT_DEVIATION / formats[t->quantization].deviation;
    float centring = formats[t->quantization].centring;
    uint16_t scales[] = {f32_to_f16(scale), f32_to_f16(centring * scale)};
    for (int64_t at = formats[t->quantization].scale_at, end = row_bytes(t); at < end;
         at += t->blocks.block_bytes) {
        if (!centring) scales[0] ^= (uint16_t)(row[at] << 15);
        memcpy(row + at, scales, centring ? sizeof scales : sizeof *scales);
    }
}

static void put_rows(FILE *out, const tensor *t, uint64_t *counter) {
    if (!t->quantization) {
        for (int64_t i = 0; i < t->columns; i++) put_u32(out, f32_bits(1));
        return;
    }
    size_t bytes = (size_t)row_bytes(t), words = bytes / sizeof(uint64_t) + 1;
    uint64_t *row = mem_zeroed(words, sizeof *row);
    must(row);
    for (int64_t i = 0; i < t->rows; i++) {
        for (size_t word = 0; word < words; word++) row[word] = scramble(++*counter);
        set_scales((uint8_t *)row, t);
        fwrite(row, 1, bytes, out);
    }
    mem_free(row);
}

void random_gguf_write(const char *path, json_t *shape, const precision *kind) {
    settings s = settings_of(shape);
    tensor *list = mem_zeroed(OUTSIDE_LAYERS + MAX_IN_LAYER * (size_t)s.layers, sizeof *list);
    must(list);
    int count = list_tensors(list, &s, kind);
    FILE *out = fopen(path, "wb");
    must(out || !file_fail("write", path));
    put_header(out, &s, count);
    put_directory(out, list, count);
    put_padding(out);
    uint64_t counter = 0;
    for (int i = 0; i < count; i++) {
        put_rows(out, &list[i], &counter);
        put_padding(out);
    }
    bool failed = ferror(out);
    must((fclose(out) == 0 && !failed) || !file_fail("write", path));
    mem_free(list);
}
