/* Writing, reading and comparing run notes. A note has sections of named strings, which are
 * compared, and shown in messages. A note is stored in checkpoints, so to change a name, a wording
 * or a fingerprint takes a new NOTE_VERSION. */
#include "lm/train/run_note.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/common/json_text.h"
#include "lm/models/arithmetic.h"
#include "lm/text/tokenizer/special_tokens.h"
#include "lm/train/stored_options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define ARITHMETIC "the arithmetic"
#define ADAPTER "the adapter"
#define ADAPTER_ALPHA "the adapter's alpha"
#define ADAPTER_DROPOUT "the adapter's dropout"
#define ADAPTER_TYING "the adapter's tying of the head"
#define BUCKETS "the list of buckets"

enum { NOTE_VERSION = 2 };

/* ---- Writing. Each of these gives false if memory ran out. ---- */

static bool put_fingerprint(json_t *note, const char *name, int64_t fingerprint) {
    return note_put(note, NOTE_FIXED, name, "fingerprint %016" PRIx64, (uint64_t)fingerprint);
}

static bool put_config(json_t *note, const pli_model *model) {
    text_buffer text = {0};
    json_text_print(&text, model->config_file.root, JSON_SORT_KEYS);
    int64_t fingerprint = 0;
    for (size_t i = 0; i < text.length; i++)
        fingerprint = random_bits(fingerprint, (uint8_t)text.bytes[i]);
    bool whole = !text.failed && put_fingerprint(note, "config.json", fingerprint);
    text_free(&text);
    return whole;
}

static bool put_weights(json_t *note, const weight_table *table) {
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        if (!note_put(note, NOTE_WEIGHTS, weight->spec.name,
                      "%" PRId64 " values with fingerprint %016" PRIx64, weight_elements(weight),
                      (uint64_t)weight->fingerprint))
            return false;
    }
    return true;
}

static bool put_adapter(json_t *note, const weight_table *table, run_rules rules) {
    lora_settings first = {0};
    int64_t layers = 0;
    bool ties = table->peft.head_shares_copy || table->peft.head_shares_factors;
    for (int i = 0; i < table->uses.count; i++) {
        const model_weight *weight = table->uses.items[i];
        int64_t scale;
        memcpy(&scale, &weight->lora.scale, sizeof scale);
        layers = random_bits(random_bits(layers, weight->lora.rank), scale);
        if (!first.rank) first = weight->lora;
    }
    if (!first.rank) return note_put(note, NOTE_FIXED, ADAPTER, "none");
    return note_put(note, NOTE_FIXED, ADAPTER, "of rank %d and alpha %g", first.rank,
                    first.alpha) &&
           note_put_real(note, NOTE_FIXED, ADAPTER_ALPHA, first.alpha) &&
           note_put_real(note, NOTE_FIXED, ADAPTER_DROPOUT, table->peft.dropout) &&
           note_put(note, NOTE_FIXED, ADAPTER_TYING, "%s", ties ? "on" : "off") &&
           put_fingerprint(note, "the adapter's list of targets, ranks and scales", layers) &&
           (rules == RUN_RULES_FIRST || put_fingerprint(note, "what the adapter has frozen",
                                                        (int64_t)table->peft.frozen_fingerprint));
}

/* A run that merges saves no adapter, so only the adapter's own folder has these files. */
static bool put_adapter_files(json_t *note, const run_facts *run) {
    return !run->options->merge || run->rules == RUN_RULES_FIRST ||
           note_put(note, NOTE_FIXED, "an adapter's folder with a tokenizer or settings", "%s",
                    run->model->adapter_files.files.count ? "given" : "not given");
}

static bool put_arithmetic(json_t *note, const pli_model *model, pli_compute arithmetic) {
    return note_put(note, NOTE_FIXED, ARITHMETIC, "%s", arithmetic_name(arithmetic)) &&
           (arithmetic == PLI_COMPUTE_F32 ||
            note_put(note, NOTE_FIXED, "the dtype of keys and values", "%s",
                     pli_dtype_name(arithmetic_kv_dtype(model, arithmetic))));
}

static bool put_data(json_t *note, const char *name, const dataset *set) {
    if (!set) return note_put(note, NOTE_FIXED, name, "what a trainer is given at each step");
    return note_put(note, NOTE_FIXED, name,
                    "%zu records of %zu tokens with fingerprint %016" PRIx64, set->count,
                    set->tokens.count, (uint64_t)set->fingerprint);
}

static bool put_buckets(json_t *note, const pli_train_options *options) {
    text_buffer list = {0};
    for (int i = 0; i < options->bucket_count; i++)
        text_printf(&list, "%s%" PRId64, i ? "," : "", options->buckets[i]);
    bool whole = !list.failed &&
                 note_put(note, NOTE_OTHER, BUCKETS, "%s", list.length ? list.bytes : "auto");
    text_free(&list);
    return whole;
}

/* A template that prints the date would give other tokens on another day. Other runs leave the date
 * out, so that equal runs write equal checkpoints. */
static bool put_date(json_t *note, const run_facts *run) {
    const pli_tokenizer *tokenizer = run->model->tokenizer;
    return !tokenizer || !chat_template_reads_date(tokenizer_chat_template(tokenizer)) ||
           json_object_set_new(note, "date", json_integer(run->date)) == 0;
}

/* An embedder's negatives are the records that share a rank. */
static bool put_ranks(json_t *note, const pli_train_options *options) {
    return options->task != PLI_TRAIN_EMBEDDER ||
           note_put(note, NOTE_FREE, "the number of ranks that split each batch's negatives", "%d",
                    pli_communicator_ranks(options->communicator));
}

/* What a resumed run is free to change, but the ranks of one run are not. */
static bool put_call(json_t *note, const run_facts *run) {
    return put_data(note, "the held-out data", run->held_out) &&
           note_put(note, NOTE_OTHER, "saving", "%s", run->options->folder ? "on" : "off") &&
           note_put(note, NOTE_OTHER, "resuming", "%s", run->options->resume ? "on" : "off");
}

/* NULL if memory ran out. */
static json_t *describe(const run_facts *run, bool for_ranks) {
    const pli_train_options *options = run->options;
    const weight_table *table = &run->model->weights;
    json_t *note = json_pack("{si si ss}", "version", NOTE_VERSION, "rules", (int)run->rules,
                             "caller", options->note ? options->note : "");
    bool whole = note != NULL;
    for (int i = 0; whole && i < NOTE_SECTIONS; i++)
        whole = json_object_set_new(note, note_section_names[i], json_object()) == 0;
    if (whole && put_weights(note, table) && put_adapter(note, table, run->rules) &&
        put_adapter_files(note, run) && put_config(note, run->model) &&
        put_data(note, "the data", run->data) && stored_options_write(note, options) &&
        put_buckets(note, options) && put_ranks(note, options) && put_date(note, run) &&
        put_arithmetic(note, run->model, options->compute) && (!for_ranks || put_call(note, run)))
        return note;
    json_decref(note);
    return NULL;
}

/* Takes ownership of the note. */
static pli_status print(text_buffer *text, json_t *note) {
    json_text_print(text, note, JSON_COMPACT);
    json_decref(note);
    return text->failed ? mem_fail(text->length) : PLI_OK;
}

pli_status run_note_write(text_buffer *note, const run_facts *run) {
    return print(note, describe(run, false));
}

/* ---- Reading ---- */

static const char *entry_of(const json_t *note, note_section section, const char *name) {
    return json_string_value(json_object_get(note_entries(note, section), name));
}

static pli_status check_kind(const saved_note *saved) {
    long long version = json_integer_value(json_object_get(saved->root, "version"));
    if (version > NOTE_VERSION)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s is from a newer release: its note is version %lld, and Pliant %s reads "
                    "up to version %d",
                    saved->path, version, PLI_VERSION, NOTE_VERSION);
    for (int section = 0; section < NOTE_OTHER; section++)
        if (!json_is_object(note_entries(saved->root, section)))
            return FAIL(PLI_ERROR_FORMAT, "%s is not the checkpoint of a language model's training",
                        saved->path);
    return PLI_OK;
}

/* Version 1 names no arithmetic, since all its runs were in f32. It also names a momentum for
 * optimizers that have none.
 */
static pli_status complete(saved_note *saved) {
    json_t *note = saved->root;
    if (saved->options.optimizer != PLI_SGD_MOMENTUM)
        json_object_del(note_entries(note, NOTE_FREE), "momentum");
    if (!entry_of(note, NOTE_FIXED, ARITHMETIC) &&
        !note_put(note, NOTE_FIXED, ARITHMETIC, "%s", arithmetic_name(PLI_COMPUTE_F32)))
        return mem_fail(sizeof *note);
    for (pli_compute each = 0; each < (pli_compute)COMPUTES; each++)
        if (strcmp(entry_of(note, NOTE_FIXED, ARITHMETIC), arithmetic_name(each)) == 0)
            saved->options.compute = each;
    saved->rules = json_integer_value(json_object_get(note, "rules")) > RUN_RULES_FIRST
                       ? RUN_RULES_LATEST
                       : RUN_RULES_FIRST;
    saved->date = json_integer_value(json_object_get(note, "date"));
    saved->options.note = json_string_value(json_object_get(note, "caller"));
    return PLI_OK;
}

/* A value that cannot be read stays 0, and the comparison then refuses it. Version 1 has alpha only
 * in the summary, with six digits. */
static void read_adapter(saved_note *saved) {
    static const char start[] = "of rank ";
    const char *summary = entry_of(saved->root, NOTE_FIXED, ADAPTER),
               *alpha = entry_of(saved->root, NOTE_FIXED, ADAPTER_ALPHA),
               *dropout = entry_of(saved->root, NOTE_FIXED, ADAPTER_DROPOUT),
               *tying = entry_of(saved->root, NOTE_FIXED, ADAPTER_TYING);
    if (!summary || strncmp(summary, start, strlen(start)) != 0) return;
    if (!alpha) alpha = strrchr(summary, ' ') + 1;
    saved->adapter.rank = (int)strtol(summary + strlen(start), NULL, 10);
    note_read_real(alpha, strlen(alpha), &saved->adapter.alpha);
    if (dropout) note_read_real(dropout, strlen(dropout), &saved->adapter.dropout);
    saved->adapter.ensure_weight_tying = tying && strcmp(tying, "on") == 0;
}

static pli_status read_buckets(saved_note *saved) {
    const char *list = entry_of(saved->root, NOTE_OTHER, BUCKETS);
    if (!list) return PLI_OK;
    saved->options.buckets = saved->buckets = mem_zeroed(strlen(list) + 1, sizeof *saved->buckets);
    if (!saved->buckets) return PLI_ERROR_MEMORY;
    for (char *end;; list = end + (*end == ',')) {
        int64_t length = strtoll(list, &end, 10);
        if (end == list) return PLI_OK;
        saved->buckets[saved->options.bucket_count++] = length;
    }
}

pli_status saved_note_parse(saved_note *saved, const char *checkpoint_path, const char *text,
                            size_t length) {
    json_error_t error;
    *saved = (saved_note){.path = checkpoint_path, .root = json_parse(text, length, 0, &error)};
    if (!saved->root) TRY(json_had_memory(&error));
    TRY(check_kind(saved));
    TRY(stored_options_read(saved->root, checkpoint_path, &saved->options));
    TRY(complete(saved));
    read_adapter(saved);
    return read_buckets(saved);
}

pli_status saved_note_read(saved_note *saved, const char *checkpoint_path) {
    size_t length;
    char *text = pli_checkpoint_note(checkpoint_path, &length);
    if (!text) return pli_last_status();
    pli_status status = saved_note_parse(saved, checkpoint_path, text, length);
    pli_text_free(text);
    /* A note of version 1 has no date, and the time of its last save is the best guess. */
    struct stat file;
    if (!saved->date && stat(checkpoint_path, &file) == 0)
        saved->date = template_date(file.st_mtime);
    return status;
}

void saved_note_free(saved_note *saved) {
    json_decref(saved->root);
    mem_free(saved->buckets);
    *saved = (saved_note){0};
}

/* ---- Comparing ---- */

static pli_status compare_with_saved(const json_t *ours, const saved_note *saved,
                                     note_section section) {
    const char *name;
    json_t *value;
    json_object_foreach(note_entries(ours, section), name, value) {
        const char *now = json_string_value(value), *then = entry_of(saved->root, section, name);
        if (!then && section != NOTE_WEIGHTS) continue; /* an older note says less */
        if (!then) then = "absent";
        if (strcmp(now, then) == 0) continue;
        if (section != NOTE_FREE)
            return FAIL(PLI_ERROR_ARGUMENT, "%s is of another %s: %s was %s, and is now %s",
                        saved->path, section == NOTE_WEIGHTS ? "model" : "run", name, then, now);
        pli_report(PLI_LOG_WARNING, "%s: %s was %s, and is now %s", saved->path, name, then, now);
    }
    return PLI_OK;
}

pli_status run_note_compare(const run_facts *run, const saved_note *saved) {
    json_t *ours = describe(run, false);
    pli_status status = ours ? PLI_OK : mem_fail(sizeof *ours);
    for (int section = 0; section < NOTE_OTHER && status == PLI_OK; section++)
        status = compare_with_saved(ours, saved, section);
    json_decref(ours);
    return status;
}

static pli_status compare_with_first(const json_t *ours, const json_t *first) {
    for (int section = 0; section < NOTE_SECTIONS; section++) {
        const char *name;
        json_t *value;
        json_object_foreach(note_entries(ours, section), name, value) {
            const char *here = json_string_value(value), *there = entry_of(first, section, name);
            if (!there || strcmp(here, there) != 0)
                return FAIL(PLI_ERROR_ARGUMENT,
                            "the ranks disagree: %s is %s here, but %s on rank 0", name, here,
                            there ? there : "absent");
        }
    }
    return PLI_OK;
}

static pli_status share_and_compare(pli_communicator *ranks, const json_t *ours,
                                    const text_buffer *text) {
    size_t length = text->length;
    TRY(pli_communicator_broadcast(ranks, 0, &length, sizeof length));
    char *shared = mem_alloc(length);
    if (!shared) return pli_communicator_agree(ranks, PLI_ERROR_MEMORY);
    if (pli_communicator_rank(ranks) == 0) memcpy(shared, text->bytes, length);
    pli_status status = pli_communicator_broadcast(ranks, 0, shared, length);
    if (status == PLI_OK) {
        json_t *first = json_loadb(shared, length, 0, NULL);
        status = first ? compare_with_first(ours, first) : mem_fail(length);
        status = pli_communicator_agree(ranks, status);
        json_decref(first);
    }
    mem_free(shared);
    return status;
}

pli_status run_note_compare_ranks(const run_facts *run) {
    pli_communicator *ranks = run->options->communicator;
    if (pli_communicator_ranks(ranks) == 1) return PLI_OK;
    text_buffer text = {0};
    json_t *ours = describe(run, true);
    pli_status status = pli_communicator_agree(ranks, print(&text, json_incref(ours)));
    if (status == PLI_OK) status = share_and_compare(ranks, ours, &text);
    json_decref(ours);
    text_free(&text);
    return status;
}
