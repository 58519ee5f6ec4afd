/* What the program writes: results to standard output, and all else to standard error. */
#ifndef PLIANT_CLI_CONSOLE_H
#define PLIANT_CLI_CONSOLE_H

#include "pliant.h"

/* Flushes standard output, and fails if any write to it has. */
pli_status console_flush(void);

/* As "1,2,3". */
void console_print_ids(const int32_t *ids, size_t count);

/* A JSON string, or null for NULL. */
pli_status console_print_json_string(const char *text, size_t length);

/* These print names from a user's file, which may be any bytes. A name that is not UTF-8 is cut
 * down to ASCII in JSON, and control characters never reach a terminal. */
void console_print_json_name(const char *name);
void console_print_plain(const char *name);

/* A JSON number that reads back as the same f32, or null if it is not finite. */
void console_print_json_float(float value);

/* One line on standard error, after the program's name. */
void console_say(const char *format, ...) PLI_PRINTF(1, 2);

/* The same, but on a terminal the next line of any kind replaces it. */
void console_status(const char *format, ...) PLI_PRINTF(1, 2);

/* Removes that line, before standard output writes to what may be the same terminal. */
void console_clear_status(void);

/* For all ranks but the first: while muted, messages and progress are dropped. */
void console_mute(bool mute);

/* For pli_set_log_callback and pli_hub_options. */
void console_log(void *context, pli_log_level level, const char *message);
void console_progress(void *context, const char *file, int64_t done, int64_t total);

#endif
