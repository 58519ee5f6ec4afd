/* The part of DuckDB's C API that reading Parquet needs. The library is large, and many machines
 * lack it, so it is opened at the first such file. */
#ifndef PLIANT_LM_DATA_READERS_DUCKDB_H
#define PLIANT_LM_DATA_READERS_DUCKDB_H

#include "pliant.h"

/* All of DuckDB's handle types are pointers. */
typedef void *duckdb_handle;

typedef struct {
    uint64_t unused[5];
    void *internal;
} duckdb_result;

typedef struct {
    uint64_t unused[2];
} duckdb_string;

enum {
    DUCKDB_SUCCESS = 0,
    DUCKDB_TYPE_BLOB = 18,
    DUCKDB_TYPE_LIST = 24,
    DUCKDB_TYPE_STRUCT = 25,
    DUCKDB_TYPE_ARRAY = 33
};

#define DUCKDB_FUNCTIONS(X)                                                   \
    X(int, create_config, (duckdb_handle *))                                  \
    X(int, set_config, (duckdb_handle, const char *, const char *))           \
    X(void, destroy_config, (duckdb_handle *))                                \
    X(int, open_ext, (const char *, duckdb_handle *, duckdb_handle, char **)) \
    X(void, close, (duckdb_handle *))                                         \
    X(int, connect, (duckdb_handle, duckdb_handle *))                         \
    X(void, disconnect, (duckdb_handle *))                                    \
    X(int, query, (duckdb_handle, const char *, duckdb_result *))             \
    X(int, prepare, (duckdb_handle, const char *, duckdb_handle *))           \
    X(const char *, prepare_error, (duckdb_handle))                           \
    X(void, destroy_prepare, (duckdb_handle *))                               \
    X(int, execute_prepared_streaming, (duckdb_handle, duckdb_result *))      \
    X(const char *, result_error, (duckdb_result *))                          \
    X(void, destroy_result, (duckdb_result *))                                \
    X(duckdb_handle, fetch_chunk, (duckdb_result))                            \
    X(uint64_t, data_chunk_get_size, (duckdb_handle))                         \
    X(duckdb_handle, data_chunk_get_vector, (duckdb_handle, uint64_t))        \
    X(void, destroy_data_chunk, (duckdb_handle *))                            \
    X(void *, vector_get_data, (duckdb_handle))                               \
    X(const char *, string_t_data, (duckdb_string *))                         \
    X(uint32_t, string_t_length, (duckdb_string))                             \
    X(duckdb_handle, column_logical_type, (duckdb_result *, uint64_t))        \
    X(int, get_type_id, (duckdb_handle))                                      \
    X(duckdb_handle, list_type_child_type, (duckdb_handle))                   \
    X(duckdb_handle, array_type_child_type, (duckdb_handle))                  \
    X(uint64_t, struct_type_child_count, (duckdb_handle))                     \
    X(char *, struct_type_child_name, (duckdb_handle, uint64_t))              \
    X(duckdb_handle, struct_type_child_type, (duckdb_handle, uint64_t))       \
    X(void, destroy_logical_type, (duckdb_handle *))                          \
    X(void, free, (void *))

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DUCKDB_POINTER(result, name, parameters) result(*name) parameters;
extern struct duckdb_functions { DUCKDB_FUNCTIONS(DUCKDB_POINTER) } duckdb;

/* Fills `duckdb`, or says what to install. */
pli_status duckdb_load(void);

#endif
