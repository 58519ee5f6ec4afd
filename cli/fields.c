/* pliant fields: says what becomes of each field of the files that Pliant reads. */
#include "commands.h"
#include "console.h"

static const char *const uses[] = {[PLI_FIELD_HONOURED] = "honoured",
                                   [PLI_FIELD_REFUSED] = "refused",
                                   [PLI_FIELD_NO_EFFECT] = "no effect"};

static void print_line(const char *table, const pli_file_field *field) {
    printf("%-10s %-34s %-9s  %s", table, field->name, uses[field->use], field->note);
    if (field->harmless) printf(" [unless: %s]", field->harmless);
    if (field->scope) printf(" [for: %s]", field->scope);
    putchar('\n');
}

static void print_object(const char *table, const pli_file_field *field) {
    const char *const members[][2] = {{"table", table},          {"name", field->name},
                                      {"use", uses[field->use]}, {"note", field->note},
                                      {"scope", field->scope},   {"harmless", field->harmless}};
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) {
        printf("%c\"%s\":", i ? ',' : '{', members[i][0]);
        console_print_json_name(members[i][1]);
    }
    puts("}");
}

pli_status command_fields(const arguments *given) {
    const char *table;
    const pli_file_field *field;
    size_t shown = 0;
    for (size_t i = 0; (field = pli_file_field_at(i, &table)); i++) {
        if (given->model && !is(given->model, table)) continue;
        (given->json ? print_object : print_line)(table, field);
        shown++;
    }
    if (shown == 0)
        return pli_fail(PLI_ERROR_ARGUMENT, "there is no table \"%s\" (see `pliant fields --help`)",
                        given->model);
    if (given->json) printf("{\"summary\":{\"fields\":%zu}}\n", shown);
    return PLI_OK;
}
