/* Writing and reading amounts of memory. */
#include "units.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char prefixes[] = "KMGTP";

shown_bytes units_show_bytes(int64_t bytes) {
    shown_bytes shown;
    snprintf(shown.text, sizeof shown.text, "%lld B", (long long)bytes);
    for (int i = 0; prefixes[i] && bytes >> 10 * (i + 1) > 0; i++)
        snprintf(shown.text, sizeof shown.text, "%.1f %ciB", ldexp((double)bytes, -10 * (i + 1)),
                 prefixes[i]);
    return shown;
}

bool units_read_bytes(const char *text, int64_t *bytes) {
    char *end;
    double amount = strtod(text, &end);
    if (end == text) return false;
    end += *end == ' ';
    const char *prefix = *end ? strchr(prefixes, toupper((unsigned char)*end)) : NULL;
    if (prefix) {
        amount = ldexp(amount, 10 * (int)(prefix - prefixes + 1));
        end += end[1] == 'i' ? 2 : 1;
    }
    if ((*end && strcasecmp(end, "B") != 0) || !(amount >= 0 && amount < 0x1p62)) return false;
    *bytes = (int64_t)amount;
    return true;
}
