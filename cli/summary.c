/* Compiles, speed and memory, as JSON or for a person. */
#include "summary.h"

#include "console.h"

#include <inttypes.h>
#include <stdio.h>

static double rate(int64_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

static void begin_json(int64_t records, int64_t tokens, double seconds) {
    printf("{\"summary\":{\"records\":%" PRId64 ",\"compiles\":%" PRId64
           ",\"compile_seconds\":%.9g,\"tokens\":%" PRId64 ",\"tokens_per_second\":%.9g",
           records, (int64_t)0, 0.0, tokens, rate(tokens, seconds));
}

void summary_print_json(int64_t records, int64_t tokens, double seconds) {
    begin_json(records, tokens, seconds);
    puts("}}");
}
