/* The note of a training run: the options of one that is accepted are written and read the same. */
#include "fuzz/fuzzing.h"
#include "lm/train/run_note.h"
#include "lm/train/stored_options.h"

static json_t *written(const pli_train_options *options) {
    json_t *note = json_object();
    for (int i = 0; i < NOTE_SECTIONS; i++)
        json_object_set_new(note, note_section_names[i], json_object());
    REQUIRE(stored_options_write(note, options));
    return note;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    saved_note saved = {0};
    if (accepted(saved_note_parse(&saved, "note", (const char *)bytes, length))) {
        pli_train_options again = {0};
        json_t *first = written(&saved.options);
        REQUIRE(stored_options_read(first, "note", &again) == PLI_OK);
        json_t *second = written(&again);
        REQUIRE(json_equal(first, second));
        json_decref(first);
        json_decref(second);
    }
    saved_note_free(&saved);
    return 0;
}
