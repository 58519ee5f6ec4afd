/* pliant tokenize: the token ids of each text. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "summary.h"

#include <time.h>

static pli_status print_records(pli_data *data, const pli_tokenizer *tokenizer, bool json) {
    int64_t records = 0, tokens = 0;
    clock_t start = clock();
    for (;;) {
        const pli_record *record;
        pli_status status = pli_data_next(data, tokenizer, &record);
        if (status != PLI_OK) return status;
        if (!record) break;
        if (json) fputs("{\"ids\":[", stdout);
        console_print_ids(record->ids, record->count);
        puts(json ? "]}" : "");
        status = console_flush();
        if (status != PLI_OK) return status;
        records++;
        tokens += (int64_t)record->count;
    }
    if (json) summary_print_json(records, tokens, (double)(clock() - start) / CLOCKS_PER_SEC);
    return PLI_OK;
}

pli_status command_tokenize(const arguments *given) {
    pli_data *data = inputs_open_data(given);
    pli_tokenizer *tokenizer = data ? inputs_load_tokenizer(given) : NULL;
    pli_status status = tokenizer ? print_records(data, tokenizer, given->json) : pli_last_status();
    pli_tokenizer_free(tokenizer);
    pli_data_free(data);
    return status;
}
