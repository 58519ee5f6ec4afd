/* pliant cache: lists or clears the program cache. */
#include "commands.h"
#include "console.h"
#include "units.h"

#include <inttypes.h>
#include <time.h>

static void print_line(void *context, const pli_cache_entry *entry) {
    (void)context;
    char used[32] = "";
    struct tm parts;
    if (localtime_r(&(time_t){entry->last_used}, &parts))
        strftime(used, sizeof used, "%Y-%m-%d %H:%M", &parts);
    printf("%.12s  %s  %10s  ", entry->name, used, units_show_bytes(entry->bytes).text);
    console_print_plain(entry->signature ? entry->signature : "(unusable)");
    putchar('\n');
}

static void print_object(void *context, const pli_cache_entry *entry) {
    (void)context;
    printf("{\"name\":\"%s\",\"bytes\":%" PRId64 ",\"last_used\":%" PRId64 ",\"signature\":",
           entry->name, entry->bytes, entry->last_used);
    console_print_json_name(entry->signature);
    puts("}");
}

static void print_total(const arguments *given, const pli_program_cache_info *info,
                        const char *folder, bool cleared) {
    if (given->json) {
        printf("{\"summary\":{\"entries\":%" PRId64 ",\"bytes\":%" PRId64 ",\"limit\":%" PRId64
               ",\"cleared\":%s,\"folder\":",
               info->entries, info->bytes, info->limit, cleared ? "true" : "false");
        console_print_json_name(folder);
        puts("}}");
        return;
    }
    printf("%s%" PRId64 " program%s, %s, %s %s", cleared ? "removed " : "", info->entries,
           info->entries == 1 ? "" : "s", units_show_bytes(info->bytes).text,
           cleared ? "from" : "in", folder);
    if (!cleared)
        printf(info->limit ? " (limit %s)" : " (off)", units_show_bytes(info->limit).text);
    putchar('\n');
}

pli_status command_cache(const arguments *given) {
    bool clears = is(given->model, "clear");
    pli_program_cache_info info = {.size = sizeof info};
    char *folder = pli_program_cache_folder();
    pli_status status = folder ? pli_program_cache_get_info(&info) : pli_last_status();
    if (status == PLI_OK)
        status = clears ? pli_program_cache_clear()
                        : pli_program_cache_list(given->json ? print_object : print_line, NULL);
    if (status == PLI_OK) print_total(given, &info, folder, clears);
    pli_text_free(folder);
    return status;
}
