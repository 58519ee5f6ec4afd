/* Turning a GGUF file's ARCHITECTURE.* keys into a config.json. Failures go to the metadata's
 * status, and reads after one give harmless values. */
#ifndef PLIANT_LM_LOAD_GGUF_TRANSLATION_H
#define PLIANT_LM_LOAD_GGUF_TRANSLATION_H

#include "lm/load/gguf/parts.h"
#include "lm/network/config.h"

#define GGUF_WINDOW "attention.sliding_window"

typedef struct {
    const gguf_parts *parts;
    settings_file *metadata;
    const char *prefix; /* the architecture's name */
    json_t *config;
    json_t *unread; /* the architecture's keys that nothing has asked for */
    char key[128];  /* the last one asked for */
    /* gguf_translate_sizes sets these. */
    int positions, width, mlp_width, layers, draft_layers, heads, head_size;
} gguf_translation;

/* ---- Reading. An `ending` is a key without its "ARCHITECTURE.". ---- */

/* Both return the whole key, which is valid until the next call. The second marks it as read. */
const char *gguf_key_name(gguf_translation *work, const char *ending);
const char *gguf_key(gguf_translation *work, const char *ending);

/* A negative fallback makes the key required. Where a size is optional, 0 means the fallback. */
int gguf_size(gguf_translation *work, const char *ending, int fallback);
double gguf_real(gguf_translation *work, const char *ending, double fallback);
bool gguf_flag(gguf_translation *work, const char *ending, bool absent);

/* Refuses a size unless it has the one value that Pliant implements. */
void gguf_require_size(gguf_translation *work, const char *ending, int value, const char *reason);

/* A number for each layer. If the key is not a list, the result is empty and the key stays unread.
 */
gguf_array gguf_layer_list(gguf_translation *work, const char *ending);

bool gguf_has_tensor(const gguf_translation *work, const char *name);

/* ---- Writing. Each takes ownership of its values. ---- */

/* A NULL name means that the family has no such setting. */
void gguf_put(gguf_translation *work, const char *name, json_t *value);

/* Writes a list with one of two values for each layer, as its number in `list` is zero or not. If
 * that is empty, the last layer of each `period` counts as zero, and with a period of 0 none does.
 */
void gguf_put_pattern(gguf_translation *work, const char *name, gguf_array list, int period,
                      json_t *if_set, json_t *if_zero);

void gguf_check_memory(gguf_translation *work, bool had_memory);

/* ---- Groups of keys ---- */

/* Names transformers' model, and gives it what family_keys cover, but for the activation. The other
 * groups come after this one. */
void gguf_translate_sizes(gguf_translation *work, const char *model_type, const char *class_name);

/* Writes rope_theta and rope_scaling, and partial_rotary_factor if RoPE may be partial. */
void gguf_translate_rope(gguf_translation *work, bool may_be_partial);

/* Whether it is one of the tensors that gguf_translate_rope reads as settings. */
bool gguf_describes_rope(const char *tensor);

/* The sizes, RoPE on whole heads, attention_bias and mlp_bias. */
void gguf_translate_like_llama(gguf_translation *work, const char *model_type,
                               const char *class_name);

#endif
