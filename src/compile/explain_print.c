/* An explanation as text, as JSON, and as a graph for Graphviz. */
#include "compile/explanation.h"

#include "base/memory.h"

#include <inttypes.h>

static const char *const group_names[PORT_GROUPS] = {"inputs", "states", "outputs"};
static const char *const need_names[NEEDS] = {"inputs", "states", "outputs", "scratch"};

static void print_formula(text_buffer *out, const byte_formula *formula) {
    if (formula->count == 0) text_add(out, "0");
    for (int i = 0; i < formula->count; i++) {
        text_add(out, i ? " + " : "");
        sym_print(out, formula->items[i]);
    }
}

/* Escapes text for a quoted string. Graphviz would read "&" as the start of an HTML entity. */
static void add_escaped(text_buffer *out, const char *text, pli_explanation_form form) {
    for (; *text; text++) {
        if (*text == '"' || *text == '\\') text_add(out, "\\");
        text_append(out, text, 1);
        if (*text == '&' && form == PLI_EXPLAIN_DOT) text_add(out, "amp;");
    }
}

/* ---- Text ---- */

static void print_values(text_buffer *out, const value_list *values) {
    for (int i = 0; i < values->count; i++)
        text_printf(out, "%s%s", i ? ", " : "", values->items[i].name);
}

static void print_steps(text_buffer *out, const step_list *steps, int indent) {
    for (int i = 0; i < steps->count; i++) {
        const shown_step *step = &steps->items[i];
        text_printf(out, "%*s%3d  ", indent, "", i);
        print_values(out, &step->writes);
        text_printf(out, "%s%s(", step->writes.count ? " = " : "", step->kind);
        print_values(out, &step->reads);
        text_printf(out, ")  %s\n", step->size);
        if (step->kernel != NO_KERNEL) {
            text_printf(out, "%*skernel%d: %s", indent + 7, "", step->kernel,
                        step->fused.count ? "" : "store");
            for (int j = 0; j < step->fused.count; j++)
                text_printf(out, "%s%s", j ? " " : "", step->fused.items[j]);
            text_add(out, "\n");
        }
        print_steps(out, &step->body, indent + 5);
    }
}

static void print_lines(text_buffer *out, const char *title, const string_list *lines) {
    text_printf(out, "%s%s\n", title, lines->count ? "" : ": none");
    for (int i = 0; i < lines->count; i++) text_printf(out, "  %s\n", lines->items[i]);
}

static void print_symbols(text_buffer *out, const sym_pool *pool) {
    int shown = 0;
    for (int i = 0; i < pool->symbols.count; i++) {
        const sym *symbol = pool->symbols.items[i];
        if (!symbol->declared) continue;
        text_add(out, shown++ ? "  " : "symbols\n  ");
        if (symbol->min != INT64_MIN) text_printf(out, "%" PRId64 " <= ", symbol->min);
        text_add(out, symbol->name);
        if (symbol->max != INT64_MAX) text_printf(out, " <= %" PRId64, symbol->max);
        if (symbol->divisor > 1) text_printf(out, ", a multiple of %" PRId64, symbol->divisor);
        text_add(out, "\n");
    }
    for (int i = 0; i < pool->names.count; i++) {
        text_printf(out, "  $%d = ", i);
        sym_print_with_names(out, pool->names.items[i]->a);
        text_add(out, "\n");
    }
    if (!shown) text_add(out, "symbols: none\n");
}

static void print_text(text_buffer *out, const pli_explanation *e) {
    const pli_program *plan = e->compiled->plan;
    print_symbols(out, &e->compiled->graph->syms);
    print_lines(out, "entry checks", &e->checks);
    for (int group = 0; group < PORT_GROUPS; group++) {
        text_printf(out, "%s%s\n", group_names[group], e->ports[group].count ? "" : ": none");
        for (int i = 0; i < e->ports[group].count; i++) {
            const shown_port *port = &e->ports[group].items[i];
            text_printf(out, "  %s: %s%s\n", port->name, port->type,
                        port->assigned ? ", assigned" : "");
        }
    }
    text_printf(out, "steps: %d, with generated kernels: %d, for %s\n", plan->thunk_count,
                plan->kernel_count, plan->isa->name);
    print_steps(out, &e->steps, 0);
    print_lines(out, "forced copies of state", &e->copies);
    text_add(out, "memory, in bytes\n");
    for (int kind = 0; kind < NEEDS; kind++) {
        text_printf(out, "  %-8s ", need_names[kind]);
        print_formula(out, &e->needs[kind]);
        text_add(out, "\n");
    }
}

/* ---- JSON ---- */

static void json_string(text_buffer *out, const char *before, const char *text) {
    text_printf(out, "%s\"", before);
    add_escaped(out, text, PLI_EXPLAIN_JSON);
    text_add(out, "\"");
}

static void json_strings(text_buffer *out, const char *key, const string_list *words) {
    text_printf(out, ",\"%s\":[", key);
    for (int i = 0; i < words->count; i++) json_string(out, i ? "," : "", words->items[i]);
    text_add(out, "]");
}

static void json_values(text_buffer *out, const char *key, const value_list *values) {
    text_printf(out, ",\"%s\":[", key);
    for (int i = 0; i < values->count; i++) json_string(out, i ? "," : "", values->items[i].name);
    text_add(out, "]");
}

static void json_steps(text_buffer *out, const step_list *steps) {
    text_add(out, ",\"steps\":[");
    for (int i = 0; i < steps->count; i++) {
        const shown_step *step = &steps->items[i];
        json_string(out, i ? ",{\"kind\":" : "{\"kind\":", step->kind);
        json_string(out, ",\"size\":", step->size);
        if (step->kernel != NO_KERNEL) text_printf(out, ",\"kernel\":%d", step->kernel);
        json_strings(out, "fused", &step->fused);
        json_values(out, "reads", &step->reads);
        json_values(out, "writes", &step->writes);
        if (step->body.count) json_steps(out, &step->body);
        text_add(out, "}");
    }
    text_add(out, "]");
}

static void json_symbols(text_buffer *out, const sym_pool *pool) {
    text_add(out, ",\"symbols\":[");
    for (int i = 0, shown = 0; i < pool->symbols.count; i++) {
        const sym *symbol = pool->symbols.items[i];
        if (!symbol->declared) continue;
        json_string(out, shown++ ? ",{\"name\":" : "{\"name\":", symbol->name);
        if (symbol->min != INT64_MIN) text_printf(out, ",\"min\":%" PRId64, symbol->min);
        if (symbol->max != INT64_MAX) text_printf(out, ",\"max\":%" PRId64, symbol->max);
        text_printf(out, ",\"divisor\":%" PRId64 "}", symbol->divisor);
    }
    text_add(out, "],\"definitions\":[");
    for (int i = 0; i < pool->names.count; i++) {
        text_add(out, i ? ",\"" : "\"");
        sym_print_with_names(out, pool->names.items[i]->a);
        text_add(out, "\"");
    }
    text_add(out, "]");
}

static void print_json(text_buffer *out, const pli_explanation *e) {
    const pli_program *plan = e->compiled->plan;
    text_printf(out, "{\"isa\":\"%s\",\"kernels\":%d", plan->isa->name, plan->kernel_count);
    json_symbols(out, &e->compiled->graph->syms);
    json_strings(out, "entry_checks", &e->checks);
    for (int group = 0; group < PORT_GROUPS; group++) {
        text_printf(out, ",\"%s\":[", group_names[group]);
        for (int i = 0; i < e->ports[group].count; i++) {
            const shown_port *port = &e->ports[group].items[i];
            json_string(out, i ? ",{\"name\":" : "{\"name\":", port->name);
            json_string(out, ",\"type\":", port->type);
            text_add(out, port->assigned ? ",\"assigned\":true}" : "}");
        }
        text_add(out, "]");
    }
    json_steps(out, &e->steps);
    json_strings(out, "forced_copies", &e->copies);
    for (int kind = 0; kind < NEEDS; kind++) {
        text_printf(out, ",%s\"%s\":\"", kind ? "" : "\"memory\":{", need_names[kind]);
        print_formula(out, &e->needs[kind]);
        text_add(out, "\"");
    }
    text_add(out, "}}\n");
}

/* ---- Graphviz: a box for each step, and an ellipse for each use of a port ---- */

static void dot_label(text_buffer *out, const char *text) {
    add_escaped(out, text, PLI_EXPLAIN_DOT);
}

static void dot_box(text_buffer *out, const shown_step *step, int node, int number) {
    enum { WORDS_IN_A_LINE = 6 };
    text_printf(out, "  n%d [label=\"%d: %s ", node, number, step->kind);
    dot_label(out, step->size);
    for (int i = 0; i < step->fused.count; i++)
        text_printf(out, "%s%s", i % WORDS_IN_A_LINE ? " " : "\\n", step->fused.items[i]);
    text_add(out, "\"];\n");
}

static int dot_port(text_buffer *out, const shown_value *value, int *nodes) {
    text_printf(out, "  n%d [shape=ellipse, label=\"", *nodes);
    dot_label(out, value->name);
    text_add(out, "\"];\n");
    return (*nodes)++;
}

static void dot_steps(text_buffer *out, const step_list *steps, int *nodes) {
    int first = *nodes;
    *nodes += steps->count;
    for (int i = 0; i < steps->count; i++) {
        const shown_step *step = &steps->items[i];
        if (step->body.count) text_printf(out, "subgraph cluster%d {\n", first + i);
        dot_box(out, step, first + i, i);
        dot_steps(out, &step->body, nodes);
        if (step->body.count) text_add(out, "}\n");
        for (int j = 0; j < step->reads.count + step->writes.count; j++) {
            bool reads = j < step->reads.count;
            const shown_value *value =
                reads ? &step->reads.items[j] : &step->writes.items[j - step->reads.count];
            if (value->writer >= 0)
                text_printf(out, "  n%d -> n%d;\n", first + value->writer, first + i);
            if (!value->is_port || (reads && value->writer >= 0)) continue;
            int port = dot_port(out, value, nodes);
            text_printf(out, "  n%d -> n%d;\n", reads ? port : first + i, reads ? first + i : port);
        }
    }
}

static void print_dot(text_buffer *out, const pli_explanation *e) {
    text_add(out, "strict digraph program {\n  node [shape=box];\n");
    dot_steps(out, &e->steps, &(int){0});
    text_add(out, "}\n");
}

char *pli_explanation_print(const pli_explanation *explanation, pli_explanation_form form) {
    if (!explanation || (unsigned)form > PLI_EXPLAIN_SOURCE) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_explanation_print: %s",
                 explanation ? "the form is unknown" : "the explanation is NULL");
        return NULL;
    }
    text_buffer out = {0};
    switch (form) {
    case PLI_EXPLAIN_TEXT: print_text(&out, explanation); break;
    case PLI_EXPLAIN_JSON: print_json(&out, explanation); break;
    case PLI_EXPLAIN_DOT: print_dot(&out, explanation); break;
    case PLI_EXPLAIN_SOURCE: text_add(&out, text_string(&explanation->compiled->code)); break;
    }
    return text_take(&out);
}
