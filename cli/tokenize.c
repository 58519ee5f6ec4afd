/* pliant tokenize: the token ids of each text, and which of them training learns. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "summary.h"

#include <inttypes.h>
#include <time.h>

/* Quotes and escapes show where white space is, and keep control characters from a terminal. */
static void print_escaped(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (byte == 0xC2 && (unsigned char)text[i + 1] < 0xA0)
            printf("\\u%04x", (unsigned char)text[++i]);
        else if (byte == '\n' || byte == '"' || byte == '\\')
            printf("\\%c", byte == '\n' ? 'n' : byte);
        else
            printf(byte < ' ' || byte == 0x7F ? "\\u%04x" : "%c", byte);
    }
}

/* A line for each run of tokens that are all targets, or all not. */
static pli_status print_runs(const pli_record *record, pli_detokenizer *decoder) {
    size_t targets = 0;
    for (size_t i = 0; i < record->count; i++) targets += record->targets[i];
    if (record->file) console_print_plain(record->file), printf(":%" PRId64 ": ", record->line);
    printf("tokens %zu  targets %zu\n", record->count, targets);
    for (size_t i = 0; i < record->count; i++) {
        bool target = record->targets[i], last = i + 1 == record->count;
        if (i == 0 || target != record->targets[i - 1])
            fputs(target ? "  target  \"" : "  context \"", stdout);
        const char *text;
        size_t length;
        pli_status status = pli_detokenizer_push(decoder, record->ids[i], &text, &length);
        if (status == PLI_OK) print_escaped(text, length);
        if (status == PLI_OK && last) status = pli_detokenizer_finish(decoder, &text, &length);
        if (status != PLI_OK) return status;
        if (last) print_escaped(text, length);
        if (last || target != record->targets[i + 1]) puts("\"");
    }
    return PLI_OK;
}

static void print_json(const arguments *given, const pli_record *record) {
    fputs("{\"ids\":[", stdout);
    console_print_ids(record->ids, record->count);
    if (record->targets) fputs("],\"targets\":[", stdout);
    for (size_t i = 0; record->targets && i < record->count; i++)
        printf("%s%s", i ? "," : "", record->targets[i] ? "true" : "false");
    putchar(']');
    inputs_print_place(given, record->file, record->line);
    puts("}");
}

static pli_status print_records(pli_data *data, const pli_tokenizer *tokenizer,
                                pli_detokenizer *decoder, const arguments *given) {
    int64_t records = 0, tokens = 0;
    clock_t start = clock();
    for (;;) {
        const pli_record *record;
        pli_status status = given->targets ? pli_data_next_with_targets(data, tokenizer, &record)
                                           : pli_data_next(data, tokenizer, &record);
        if (status != PLI_OK) return status;
        if (!record) break;
        if (given->json) {
            print_json(given, record);
        } else if (given->targets) {
            status = print_runs(record, decoder);
        } else {
            console_print_ids(record->ids, record->count);
            putchar('\n');
        }
        if (status == PLI_OK) status = console_flush();
        if (status != PLI_OK) return status;
        records++;
        tokens += (int64_t)record->count;
    }
    if (given->json)
        summary_print_json(records, tokens, (double)(clock() - start) / CLOCKS_PER_SEC);
    return PLI_OK;
}

pli_status command_tokenize(const arguments *given) {
    pli_data *data = inputs_open_data(given);
    pli_tokenizer *tokenizer = data ? inputs_load_tokenizer(given) : NULL;
    pli_detokenizer *decoder = tokenizer ? pli_detokenizer_new(tokenizer) : NULL;
    pli_detokenizer_keep_special(decoder);
    pli_status status =
        decoder ? print_records(data, tokenizer, decoder, given) : pli_last_status();
    pli_detokenizer_free(decoder);
    pli_tokenizer_free(tokenizer);
    pli_data_free(data);
    return status;
}
