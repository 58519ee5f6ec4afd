/* A note has sections of named strings. They are only compared, and shown in messages. A note is
 * stored in checkpoints, so to change a name, a wording or a fingerprint takes a new NOTE_VERSION.
 */
#include "lm/train/run_note.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/arithmetic.h"
#include "lm/json_text.h"

#include <inttypes.h>
#include <string.h>

#define ARITHMETIC "the arithmetic"

enum { NOTE_VERSION = 2 };
enum { WEIGHTS, FIXED, FREE, SECTIONS };
static const char *const section_names[SECTIONS] = {"weights", "fixed", "free"};

typedef struct {
    json_t *sections[SECTIONS];
    bool failed;
} note_writer;

PLI_PRINTF(4, 5)
static void record(note_writer *out, int section, const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    out->failed |=
        json_object_set_new(out->sections[section], name, json_vsprintf(format, values)) != 0;
    va_end(values);
}

static void record_config(note_writer *out, const pli_model *model) {
    text_buffer text = {0};
    json_text_print(&text, model->config_file.root, JSON_SORT_KEYS);
    int64_t fingerprint = 0;
    for (size_t i = 0; i < text.length; i++)
        fingerprint = random_bits(fingerprint, (uint8_t)text.bytes[i]);
    record(out, FIXED, "config.json", "fingerprint %016" PRIx64, (uint64_t)fingerprint);
    out->failed |= text.failed;
    text_free(&text);
}

static void record_weights(note_writer *out, const weight_table *table) {
    lora_settings lora = {0};
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        record(out, WEIGHTS, weight->spec.name, "%" PRId64 " values with fingerprint %016" PRIx64,
               weight_elements(weight), (uint64_t)weight->fingerprint);
        if (!lora.rank) lora = weight->lora;
    }
    record(out, FIXED, "the adapter", lora.rank ? "of rank %d and alpha %g" : "none", lora.rank,
           lora.alpha);
}

static void record_options(note_writer *out, const pli_train_options *options) {
    static const char *const schedules[] = {"constant", "linear", "cosine"};
    static const char *const optimizers[] = {"AdamW", "SGD", "SGD with momentum"};
    record(out, FIXED, "the batch size", "%d", options->batch_size);
    record(out, FIXED, "accumulation", "%d", options->accumulate);
    record(out, FIXED, "shuffling", "%s", options->keep_order ? "off" : "on");
    record(out, FIXED, "the seed", "%" PRIu64, options->seed);
    record(out, FIXED, "the optimizer", "%s", optimizers[options->optimizer]);
    record(out, FIXED, "merging", "%s", options->merge ? "on" : "off");
    record(out, FREE, "the learning rate", "%.9g", options->learning_rate.value);
    record(out, FREE, "the schedule", "%s", schedules[options->schedule]);
    record(out, FREE, "the warm-up", "%" PRId64, options->warmup);
    record(out, FREE, "weight decay", "%.9g", options->weight_decay);
    record(out, FREE, "clipping", "%.9g", options->clip_norm.value);
    record(out, FREE, "momentum", "%.9g", options->momentum.value);
    record(out, FREE, "dropout", "%.9g", options->dropout.value);
}

static void record_arithmetic(note_writer *out, const pli_model *model, pli_compute arithmetic) {
    record(out, FIXED, ARITHMETIC, "%s", arithmetic_name(arithmetic));
    if (arithmetic != PLI_COMPUTE_F32)
        record(out, FIXED, "the dtype of keys and values", "%s",
               pli_dtype_name(arithmetic_kv_dtype(model, arithmetic)));
}

static void record_data(note_writer *out, const char *name, const dataset *set) {
    record(out, FIXED, name, "%zu records of %zu tokens with fingerprint %016" PRIx64, set->count,
           set->tokens.count, (uint64_t)set->fingerprint);
}

/* What a resumed run is free to change, but the ranks of one run are not. */
static void record_course(note_writer *out, const dataset *held_out,
                          const pli_train_options *options) {
    int64_t buckets = 0;
    for (int i = 0; i < options->bucket_count; i++)
        buckets = random_bits(buckets, options->buckets[i]);
    record_data(out, "the held-out data", held_out);
    record(out, FREE, "the length of the run", "%" PRId64 " %s",
           options->steps.set ? options->steps.value : options->epochs,
           options->steps.set ? "steps" : "epochs");
    record(out, FREE, "batching",
           options->batching == PLI_BATCHING_RAGGED ? "ragged"
                                                    : "in buckets with fingerprint %016" PRIx64,
           (uint64_t)buckets);
    record(out, FREE, "saving",
           !options->folder      ? "off"
           : options->save_every ? "every %" PRId64 " steps"
                                 : "at the end",
           options->save_every);
    record(out, FREE, "resuming", "%s", options->resume ? "on" : "off");
    record(out, FREE, "sharding", "%s", options->shard_optimizer ? "on" : "off");
}

static pli_status write_note(text_buffer *note, const pli_model *model, const dataset *set,
                             const dataset *held_out, const pli_train_options *options) {
    json_t *root = json_pack("{si s{} s{} s{}}", "version", NOTE_VERSION, section_names[WEIGHTS],
                             section_names[FIXED], section_names[FREE]);
    note_writer out = {0};
    for (int i = 0; i < SECTIONS; i++) out.sections[i] = json_object_get(root, section_names[i]);
    record_weights(&out, &model->weights);
    record_config(&out, model);
    record_data(&out, "the data", set);
    record_options(&out, options);
    record_arithmetic(&out, model, options->compute);
    if (held_out) record_course(&out, held_out, options);
    json_text_print(note, out.failed ? NULL : root, JSON_COMPACT);
    json_decref(root);
    return note->failed ? mem_fail(note->length) : PLI_OK;
}

pli_status run_note_write(text_buffer *note, const pli_model *model, const dataset *set,
                          const pli_train_options *options) {
    return write_note(note, model, set, NULL, options);
}

/* NULL if the entry is absent. Version 1 names no arithmetic, since all its runs were in f32. */
static const char *saved_entry(const json_t *note, int section, const char *name) {
    const json_t *entry = json_object_get(json_object_get(note, section_names[section]), name);
    if (!entry && strcmp(name, ARITHMETIC) == 0) return arithmetic_name(PLI_COMPUTE_F32);
    return json_string_value(entry);
}

/* Their note is of the checkpoint at `path`, or with NULL of rank 0. */
static pli_status compare_section(int section, const json_t *ours, const json_t *theirs,
                                  const char *path) {
    json_t *entries = json_object_get(ours, section_names[section]), *value;
    const json_t *saved = json_object_get(theirs, section_names[section]);
    if (!json_is_object(saved))
        return FAIL(PLI_ERROR_FORMAT, "%s is not the checkpoint of a language model's training",
                    path ? path : "the note of rank 0");
    const char *name;
    json_object_foreach(entries, name, value) {
        const char *now = json_string_value(value), *then = saved_entry(theirs, section, name);
        if (!then) then = "absent";
        if (strcmp(now, then) == 0) continue;
        if (!path)
            return FAIL(PLI_ERROR_ARGUMENT, "the ranks disagree: %s is %s here, but %s on rank 0",
                        name, now, then);
        if (section != FREE)
            return FAIL(PLI_ERROR_ARGUMENT, "%s is of another %s: %s was %s, and is now %s", path,
                        section == WEIGHTS ? "model" : "run", name, then, now);
        pli_report(PLI_LOG_WARNING, "%s: %s was %s, and is now %s", path, name, then, now);
    }
    return PLI_OK;
}

static pli_status compare(const text_buffer *note, const char *other, size_t length,
                          const char *path) {
    json_t *theirs = json_loadb(other, length, 0, NULL);
    json_t *ours = json_loadb(note->bytes, note->length, 0, NULL);
    pli_status status = ours ? PLI_OK : mem_fail(note->length);
    long long version = json_integer_value(json_object_get(theirs, "version"));
    if (path && version > NOTE_VERSION)
        status = FAIL(PLI_ERROR_UNSUPPORTED,
                      "%s is from a newer release: its note is version %lld, and Pliant %s reads "
                      "up to version %d",
                      path, version, PLI_VERSION, NOTE_VERSION);
    for (int section = 0; section < SECTIONS && status == PLI_OK; section++)
        status = compare_section(section, ours, theirs, path);
    json_decref(ours);
    json_decref(theirs);
    return status;
}

pli_status run_note_compare(const text_buffer *note, const char *checkpoint_path) {
    size_t length;
    char *saved = pli_checkpoint_note(checkpoint_path, &length);
    if (!saved) return pli_last_status();
    pli_status status = compare(note, saved, length, checkpoint_path);
    pli_text_free(saved);
    return status;
}

/* A note that names none of this release's is left for run_note_compare to refuse. */
pli_status run_note_arithmetic(const char *checkpoint_path, pli_compute *arithmetic) {
    size_t length;
    char *saved = pli_checkpoint_note(checkpoint_path, &length);
    if (!saved) return pli_last_status();
    json_error_t error;
    json_t *note = json_parse(saved, length, 0, &error);
    pli_text_free(saved);
    if (!note) TRY(json_had_memory(&error));
    const char *name = saved_entry(note, FIXED, ARITHMETIC);
    for (int each = 0; name && each < COMPUTES; each++)
        if (strcmp(name, arithmetic_name((pli_compute)each)) == 0) *arithmetic = (pli_compute)each;
    json_decref(note);
    return PLI_OK;
}

static pli_status compare_with_first(pli_communicator *ranks, const text_buffer *note) {
    size_t length = note->length;
    TRY(pli_communicator_broadcast(ranks, 0, &length, sizeof length));
    char *first = mem_alloc(length);
    if (!first) return pli_communicator_agree(ranks, PLI_ERROR_MEMORY);
    if (pli_communicator_rank(ranks) == 0) memcpy(first, note->bytes, length);
    pli_status status = pli_communicator_broadcast(ranks, 0, first, length);
    if (status == PLI_OK)
        status = pli_communicator_agree(ranks, compare(note, first, length, NULL));
    mem_free(first);
    return status;
}

pli_status run_note_compare_ranks(const pli_model *model, const dataset *set,
                                  const dataset *held_out, const pli_train_options *options) {
    pli_communicator *ranks = options->communicator;
    if (pli_communicator_ranks(ranks) == 1) return PLI_OK;
    text_buffer note = {0};
    pli_status status =
        pli_communicator_agree(ranks, write_note(&note, model, set, held_out, options));
    if (status == PLI_OK) status = compare_with_first(ranks, &note);
    text_free(&note);
    return status;
}
