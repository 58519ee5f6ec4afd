/* The records to generate from, score, encode, tokenize or train on. Part of pliant_lm.h. */
#ifndef PLIANT_LM_DATA_H
#define PLIANT_LM_DATA_H

#include "pliant_lm_tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A sequence of records, read once, in order. One call at a time. */
typedef struct pli_data pli_data;

typedef enum {
    PLI_DATA_DEFAULT, /* by the file's name, else by how it starts */
    PLI_DATA_JSON,    /* JSON Lines, or a list */
    PLI_DATA_TEXT,    /* a record a line */
    PLI_DATA_CSV,     /* with a header, which shows the separator */
    PLI_DATA_TSV,
    PLI_DATA_PARQUET,  /* which needs DuckDB's library */
    PLI_DATA_UNQUOTED, /* as CSV or TSV, but quotes are ordinary text */
} pli_data_format;

typedef struct {
    size_t size;
    pli_data_format format;
    /* The columns or fields to read, if they have other names than below: "body" for a text,
     * "question,answer" for a prompt and its completion, or pairs such as "messages=dialog". */
    const char *columns;
    /* The encoding of text with no byte-order mark, as iconv names it: "windows-1252". NULL is
     * UTF-8. */
    const char *encoding;
    bool mix_splits; /* allow paths of different splits, such as train and test */
} pli_data_options;

/* Reads a file, which gzip or zstd may have compressed, or a folder of shards, as the records are
 * needed; "-" is standard input. A record is {"text": ...}, {"ids": [...]}, {"prompt": ...,
 * "completion": ...} or {"messages": [...]}, or a row with such columns, or has one of the other
 * layouts in docs/reference/records.md. */
PLI_API pli_data *pli_data_open(const char *path, const pli_data_options *options);

/* Reads several files, or folders of them, one after another. */
PLI_API pli_data *pli_data_open_files(const char *const *paths, size_t count,
                                      const pli_data_options *options);

/* Records in memory: none at first, then a copy of each one added. */
PLI_API pli_data *pli_data_new(void);
PLI_API pli_status pli_data_add_text(pli_data *data, const char *text, size_t length);
PLI_API pli_status pli_data_add_ids(pli_data *data, const int32_t *ids, size_t count);
PLI_API pli_status pli_data_add_completion(pli_data *data, const char *prompt, size_t prompt_length,
                                           const char *completion, size_t completion_length);

/* Two texts that an encoder takes together, such as a query and a passage. */
PLI_API pli_status pli_data_add_pair(pli_data *data, const char *text, size_t length,
                                     const char *pair, size_t pair_length);

/* Any record, as a line of JSON Lines. */
PLI_API pli_status pli_data_add_json(pli_data *data, const char *json, size_t length);

/* Chooses the fields of such records to read, as pli_data_options.columns does for a file. */
PLI_API pli_status pli_data_set_columns(pli_data *data, const char *columns);

typedef struct {
    size_t size;
    const char *system;    /* the system message for each chat that has none of its own */
    const char *variables; /* for the template, as in "{\"enable_thinking\": false}" */
} pli_chat_options;

/* Makes each text or prompt a turn of the user, and a completion the assistant's answer. Records
 * with messages are chats even without this. */
PLI_API pli_status pli_data_set_chat(pli_data *data, const pli_chat_options *options);

/* Training refuses a chat if the template leaves out part of a turn to learn, such as its
 * reasoning, or writes no end-of-turn token. After this call it accepts whatever the template
 * writes. */
PLI_API pli_status pli_data_take_template_as_is(pli_data *data);

/* About how much has been read, from 0 to 1, for a progress bar. It is -1 if that is not known, as
 * for a pipe. */
PLI_API double pli_data_share_read(const pli_data *data);

PLI_API void pli_data_free(pli_data *data);

typedef enum {
    PLI_RECORD_TEXT,
    PLI_RECORD_IDS,
    PLI_RECORD_PROMPT,     /* with no completion */
    PLI_RECORD_COMPLETION, /* after its prompt */
    PLI_RECORD_CHAT,
} pli_record_kind;

/* Pliant owns records, results and reports of progress, and later releases may add fields. */
typedef struct {
    int64_t index; /* from 0 */
    const int32_t *ids;
    size_t count;
    size_t prompt_count; /* the ids before the completion, or all of them */
    pli_record_kind kind;
    const char *file;    /* NULL for a record in memory; it lasts as long as the data */
    int64_t line;        /* on which it begins, from 1; in Parquet, its row */
    const bool *targets; /* for each id, from pli_data_next_with_targets; otherwise NULL */
} pli_record;

/* Sets *record to the next one, valid until the next call, or to NULL at the end. `tokenizer` may
 * be NULL if no record is text. */
PLI_API pli_status pli_data_next(pli_data *data, const pli_tokenizer *tokenizer,
                                 const pli_record **record);

/* The next record as training takes it, before any truncation: with the EOS that training appends,
 * and with `targets`. Each sequence of a packed row is a record. */
PLI_API pli_status pli_data_next_with_targets(pli_data *data, const pli_tokenizer *tokenizer,
                                              const pli_record **record);

#ifdef __cplusplus
}
#endif
#endif
