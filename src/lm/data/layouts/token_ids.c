/* Token ids, with the labels, masks and packing that other tools save beside them. */
#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/data/layouts/layout.h"
#include "lm/text/tokenizer/special_tokens.h"

enum { IGNORED_LABEL = -100 };

typedef struct {
    entry_fields *entry;
    encoded_entry *out;
    size_t first, end;  /* the range of tokens that are not padding */
    pli_tokens numbers; /* the latest column that was read */
} id_reader;

static pli_status refuse_number(const id_reader *reader, record_part part, size_t index,
                                const char *why) {
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" has %s at index %zu, which %s",
                entry_field_name(reader->entry, part),
                json_text_describe(json_array_get(reader->entry->parts[part], index)).text, index,
                why);
}

static pli_status read_list(id_reader *reader, record_part part, pli_tokens *numbers) {
    const json_t *list = reader->entry->parts[part];
    if (!json_is_array(list))
        return FAIL(PLI_ERROR_FORMAT, "\"%s\" must be a list, not %s",
                    entry_field_name(reader->entry, part), json_text_describe(list).text);
    size_t count = json_array_size(list);
    if (!mem_reserve(&numbers->ids, &numbers->capacity, count + 1, sizeof *numbers->ids))
        return PLI_ERROR_MEMORY;
    numbers->count = count;
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_array_get(list, i);
        int32_t number = json_is_true(item);
        bool whole = json_text_int32(item, &number);
        if (part == PART_IDS && (!whole || number < 0))
            return refuse_number(reader, part, i, "is not a token id");
        if (!whole && !json_is_boolean(item))
            return refuse_number(reader, part, i, "is not a whole number");
        numbers->ids[i] = number;
    }
    return PLI_OK;
}

/* Reads a column that has a number for each token. */
static pli_status read_column(id_reader *reader, record_part part) {
    TRY(read_list(reader, part, &reader->numbers));
    if (reader->numbers.count == reader->out->tokens.count) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" has %zu items, but \"%s\" has %zu",
                entry_field_name(reader->entry, part), reader->numbers.count,
                entry_field_name(reader->entry, PART_IDS), reader->out->tokens.count);
}

static void start_sequence(id_reader *reader, size_t index) {
    if (index <= reader->first || index >= reader->end) return;
    reader->out->starts.at[index] = true;
    reader->out->packed = true;
}

/* 0 is padding. Axolotl numbers the sequences of a packed entry from 1. */
static pli_status read_attention_mask(id_reader *reader) {
    TRY(read_column(reader, PART_ATTENTION_MASK));
    const int32_t *mask = reader->numbers.ids;
    while (reader->first < reader->end && !mask[reader->first]) reader->first++;
    while (reader->first < reader->end && !mask[reader->end - 1]) reader->end--;
    for (size_t i = reader->first; i < reader->end; i++) {
        if (mask[i] <= 0)
            return refuse_number(reader, PART_ATTENTION_MASK, i,
                                 "is not implemented: only the ends of a record can be padding");
        if (i > reader->first && mask[i] != mask[i - 1]) start_sequence(reader, i);
    }
    return PLI_OK;
}

static pli_status read_seq_lengths(id_reader *reader) {
    TRY(read_list(reader, PART_SEQ_LENGTHS, &reader->numbers));
    size_t end = reader->first;
    for (size_t i = 0; i < reader->numbers.count; i++) {
        if (reader->numbers.ids[i] < 0)
            return refuse_number(reader, PART_SEQ_LENGTHS, i, "is not a length");
        end += (size_t)reader->numbers.ids[i];
        start_sequence(reader, end);
    }
    if (end == reader->end) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "\"%s\" adds up to %zu, but the record has %zu tokens",
                entry_field_name(reader->entry, PART_SEQ_LENGTHS), end - reader->first,
                reader->end - reader->first);
}

static pli_status read_position_ids(id_reader *reader) {
    TRY(read_column(reader, PART_POSITION_IDS));
    const int32_t *positions = reader->numbers.ids;
    for (size_t i = reader->first; i < reader->end; i++) {
        int64_t next = i > reader->first ? (int64_t)positions[i - 1] + 1 : (int64_t)i;
        if (positions[i] == 0) start_sequence(reader, i);
        if (positions[i] != 0 && positions[i] != next)
            return refuse_number(reader, PART_POSITION_IDS, i,
                                 "is not implemented: a sequence's positions count up from 0");
    }
    return PLI_OK;
}

/* A sequence's first label is never used, so it may be anything. */
static pli_status read_labels(id_reader *reader) {
    TRY(read_column(reader, PART_LABELS));
    encoded_entry *out = reader->out;
    for (size_t i = reader->first + 1; i < reader->end; i++) {
        int32_t label = reader->numbers.ids[i];
        out->targets.at[i] &= label != IGNORED_LABEL;
        if (label != IGNORED_LABEL && label != out->tokens.ids[i] && !out->starts.at[i])
            return refuse_number(reader, PART_LABELS, i,
                                 "is neither -100 nor the id at that index; labels must not be "
                                 "shifted, and other targets than the ids are not implemented");
    }
    return PLI_OK;
}

static pli_status read_mask(id_reader *reader, record_part part) {
    TRY(read_column(reader, part));
    for (size_t i = reader->first; i < reader->end; i++) {
        int32_t bit = reader->numbers.ids[i];
        if (bit != 0 && bit != 1) return refuse_number(reader, part, i, "is neither 0 nor 1");
        reader->out->targets.at[i] &= bit;
    }
    return PLI_OK;
}

/* A tokenized chat's last turn ends with a special token, and perhaps a line break. */
static int32_t find_end_token(const record_encoder *encoder, const id_reader *reader) {
    const encoded_entry *out = reader->out;
    for (size_t i = reader->end; encoder->tokenizer && i > reader->first + 1 && i + 2 > reader->end;
         i--) {
        const added_token *token =
            tokenizer_added_token(encoder->tokenizer, out->tokens.ids[i - 1]);
        if (out->targets.at[i - 1] && token && token->special) return token->id;
    }
    return -1;
}

static pli_status read_targets(const record_encoder *encoder, id_reader *reader) {
    json_t **parts = reader->entry->parts;
    bool masked = false;
    for (record_part part = PART_LABELS; part <= PART_LOSS_MASK; part++) {
        TRY(entry_parse(reader->entry, part));
        if (parts[part]) TRY(part == PART_LABELS ? read_labels(reader) : read_mask(reader, part));
        masked |= parts[part] != NULL;
    }
    if (masked) reader->out->end_token = find_end_token(encoder, reader);
    return PLI_OK;
}

static pli_status read_token_types(id_reader *reader) {
    TRY(entry_parse(reader->entry, PART_TOKEN_TYPES));
    if (!reader->entry->parts[PART_TOKEN_TYPES]) return PLI_OK;
    TRY(read_column(reader, PART_TOKEN_TYPES));
    return pli_tokens_append(&reader->out->types, reader->numbers.ids + reader->first,
                             reader->end - reader->first);
}

static pli_status read_entry(const record_encoder *encoder, id_reader *reader) {
    json_t **parts = reader->entry->parts;
    encoded_entry *out = reader->out;
    if (parts[PART_IDS]) TRY(read_list(reader, PART_IDS, &out->tokens));
    reader->end = out->tokens.count;
    TRY(token_flags_fill(&out->starts, out->tokens.count, false));
    TRY(token_flags_fill(&out->targets, out->tokens.count, true));
    for (record_part part = PART_ATTENTION_MASK; part <= PART_SEQ_LENGTHS; part++)
        TRY(entry_parse(reader->entry, part));
    if (parts[PART_ATTENTION_MASK]) TRY(read_attention_mask(reader));
    if (parts[PART_SEQ_LENGTHS]) TRY(read_seq_lengths(reader));
    if (parts[PART_POSITION_IDS]) TRY(read_position_ids(reader));
    if (encoder->purpose == DATA_TO_LEARN) return read_targets(encoder, reader);
    if (encoder->purpose == DATA_TO_ENCODE) TRY(read_token_types(reader));
    if (!out->packed) return PLI_OK;
    record_part packer = parts[PART_SEQ_LENGTHS]    ? PART_SEQ_LENGTHS
                         : parts[PART_POSITION_IDS] ? PART_POSITION_IDS
                                                    : PART_ATTENTION_MASK;
    return FAIL(
        PLI_ERROR_UNSUPPORTED,
        "\"%s\" packs several sequences into the record, which only training and evaluation read",
        entry_field_name(reader->entry, packer));
}

pli_status token_ids_encode(const record_encoder *encoder, entry_fields *entry,
                            encoded_entry *out) {
    id_reader reader = {.entry = entry, .out = out};
    pli_status status = read_entry(encoder, &reader);
    pli_tokens_free(&reader.numbers);
    TRY(status);
    size_t first = reader.first, count = reader.end - first;
    if (first > 0) {
        memmove(out->tokens.ids, out->tokens.ids + first, count * sizeof *out->tokens.ids);
        memmove(out->targets.at, out->targets.at + first, count);
        memmove(out->starts.at, out->starts.at + first, count);
    }
    out->kind = PLI_RECORD_IDS;
    out->prompt_count = out->tokens.count = count;
    return PLI_OK;
}
