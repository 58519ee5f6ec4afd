/* Renders a template by walking its syntax tree. */
#include "lm/text/template/syntax.h"
#include "lm/text/template/template.h"

typedef struct scope {
    value names; /* a dict */
    struct scope *outer;
} scope;

typedef struct {
    jinja_state *state;
    const parsed_template *parsed;
    json_t *variables;
    rendering *result;
    writer output;
    writer *out;     /* `output`, or the buffer of a capture */
    int64_t message; /* the index that the innermost loop over messages is at, or -1 */
} renderer;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(renderer *run, const syntax *node, scope *names);
static flow execute(renderer *run, const syntax *statement, scope *names);

static scope *inner_scope(renderer *run, scope *outer) {
    scope *inner = STATE_NEW(run->state, scope, 1);
    *inner = (scope){value_empty(run->state, VALUE_DICT), outer};
    return inner;
}

static value look_up(renderer *run, span name, const scope *names) {
    for (; names; names = names->outer) {
        const value *found = value_find(run->state, names->names, value_text(name));
        if (found) return *found;
    }
    return (value){span_among(name, FUNCTION_NAMES) ? VALUE_FUNCTION : VALUE_UNDEFINED,
                   .text = name};
}

/* ---- Expressions ---- */

static value capture(renderer *run, const syntax *body, scope *names) {
    writer text = {0}, *outer = run->out;
    run->out = &text;
    execute(run, body, names);
    run->out = outer;
    return value_text(writer_span(&text));
}

static void add_argument(jinja_state *state, call_arguments *given, span keyword, value item) {
    value positional = {VALUE_LIST, .items = &given->positional};
    if (span_is(keyword, "*")) {
        const sequence *items = value_iterate(state, item);
        for (size_t i = 0; i < items->count; i++) value_push(state, positional, items->at[i]);
    } else if (span_is(keyword, "**")) {
        if (item.kind != VALUE_DICT) value_refuse(state, "unpacking with **", item);
        for (size_t i = 0; i < item.items->count; i += 2) {
            value key = item.items->at[i];
            if (value_find(state, given->named, value_text(value_expect_text(state, key))))
                FAIL_INVALID(state, "the argument \"%.*s\" is given twice", SPAN_SHOWN(key.text));
            value_put(state, given->named, key, item.items->at[i + 1]);
        }
    } else if (keyword.length) {
        value_put(state, given->named, value_text(keyword), item);
    } else {
        value_push(state, positional, item);
    }
}

static call_arguments evaluate_arguments(renderer *run, const syntax *first, scope *names) {
    call_arguments given = {.named = value_empty(run->state, VALUE_DICT)};
    for (const syntax *each = first; each; each = each->next)
        add_argument(run->state, &given, each->keyword.length ? each->keyword : span_of(""),
                     evaluate(run, each, names));
    return given;
}

/* Binds the arguments that match no parameter to "varargs", "kwargs" and "caller".
 */
static void bind_the_rest(jinja_state *state, const syntax *macro, size_t parameters,
                          const call_arguments *given, value bound) {
    value extra = value_empty(state, VALUE_LIST), named = value_empty(state, VALUE_DICT);
    extra.items->tuple = true;
    for (size_t i = parameters; i < given->positional.count; i++)
        value_push(state, extra, given->positional.at[i]);
    for (size_t i = 0; i < given->named.items->count; i += 2) {
        value key = given->named.items->at[i];
        const syntax *each = macro->a;
        for (size_t place = 0; each && (place++ < given->positional.count ||
                                        !value_equals(state, key, value_text(each->name)));)
            each = each->next;
        if (!each)
            value_put(state, span_is(key.text, "caller") ? bound : named, key,
                      given->named.items->at[i + 1]);
    }
    if ((extra.items->count && !macro->varargs) || (named.items->count && !macro->kwargs))
        FAIL_INVALID(state, "the macro \"%.*s\" is given an argument that it does not take",
                     SPAN_SHOWN(macro->name));
    value varargs = value_text(span_of("varargs")), kwargs = value_text(span_of("kwargs"));
    if (macro->varargs && !value_find(state, bound, varargs))
        value_put(state, bound, varargs, extra);
    if (macro->kwargs && !value_find(state, bound, kwargs)) value_put(state, bound, kwargs, named);
}

static value call_macro(renderer *run, value macro, const call_arguments *given) {
    const syntax *definition = macro.macro.definition;
    scope *names = inner_scope(run, macro.macro.scope);
    size_t position = 0;
    for (const syntax *each = definition->a; each; each = each->next, position++) {
        const value *passed = position < given->positional.count
                                  ? &given->positional.at[position]
                                  : value_find(run->state, given->named, value_text(each->name));
        value item = passed    ? *passed
                     : each->a ? evaluate(run, each->a, names)
                               : value_undefined(each->name);
        value_put(run->state, names->names, value_text(each->name), item);
    }
    bind_the_rest(run->state, definition, position, given, names->names);
    return capture(run, definition->b, names);
}

/* A joiner gives nothing the first time, and its separator after that. */
static value call_joiner(jinja_state *state, value joiner) {
    value used = value_text(span_of("used"));
    if (value_find(state, joiner, used)) return joiner.items->at[1];
    value_put(state, joiner, used, value_bool(true));
    return value_text(span_of(""));
}

static value evaluate_call(renderer *run, const syntax *node, scope *names) {
    bool method = node->kind == SYNTAX_CALL && node->a->kind == SYNTAX_ATTRIBUTE;
    value subject = evaluate(run, method ? node->a->a : node->a, names);
    call_arguments given = evaluate_arguments(run, node->b, names);
    jinja_state *state = run->state;
    state->line = node->line;
    if (node->kind == SYNTAX_FILTER) return call_filter(state, node->name, subject, &given);
    if (node->kind == SYNTAX_TEST) return value_bool(call_test(state, node->name, subject, &given));
    if (method) return call_method(state, node->a->name, subject, &given);
    if (subject.kind == VALUE_MACRO) return call_macro(run, subject, &given);
    if (subject.kind == VALUE_NAMESPACE && subject.items->joiner)
        return call_joiner(state, subject);
    if (subject.kind != VALUE_FUNCTION) value_refuse(state, "a call", subject);
    return call_function(state, subject.text, &given);
}

static value evaluate_items(renderer *run, const syntax *node, scope *names) {
    value made = value_empty(run->state, node->kind == SYNTAX_DICT ? VALUE_DICT : VALUE_LIST);
    made.items->tuple = node->kind == SYNTAX_TUPLE;
    for (const syntax *each = node->a; each; each = each->next) {
        value item = evaluate(run, each, names);
        if (node->kind == SYNTAX_DICT) {
            each = each->next;
            value_put(run->state, made, item, evaluate(run, each, names));
        } else {
            value_push(run->state, made, item);
        }
    }
    return made;
}

static value evaluate_node(renderer *run, const syntax *node, scope *names) {
    switch (node->kind) {
    case SYNTAX_LITERAL: return node->literal;
    case SYNTAX_NAME: return look_up(run, node->name, names);
    case SYNTAX_LIST:
    case SYNTAX_TUPLE:
    case SYNTAX_DICT: return evaluate_items(run, node, names);
    case SYNTAX_CALL:
    case SYNTAX_FILTER:
    case SYNTAX_TEST: return evaluate_call(run, node, names);
    case SYNTAX_MACRO: return (value){VALUE_MACRO, .macro = {node, names}};
    case SYNTAX_CAPTURE: return capture(run, node->a, inner_scope(run, names));
    default: break;
    }
    value a = evaluate(run, node->a, names);
    switch (node->kind) {
    case SYNTAX_NOT: return value_bool(!value_is_true(a));
    case SYNTAX_AND: return value_is_true(a) ? evaluate(run, node->b, names) : a;
    case SYNTAX_OR: return value_is_true(a) ? a : evaluate(run, node->b, names);
    case SYNTAX_CONDITIONAL:
        if (value_is_true(a)) return evaluate(run, node->b, names);
        return node->c ? evaluate(run, node->c, names) : (value){0};
    case SYNTAX_ATTRIBUTE: /* as in Jinja, a dict's method hides an item of that name */
        if (a.kind == VALUE_DICT && span_among(node->name, "items keys values get"))
            return (value){VALUE_FUNCTION, .text = node->name};
        return value_item(run->state, a, value_text(node->name));
    default: break;
    }
    value b = evaluate(run, node->b, names);
    if (node->kind == SYNTAX_ITEM) return value_item(run->state, a, b);
    if (node->kind == SYNTAX_OPERATOR) return value_operate(run->state, node->name, a, b);
    value stop = evaluate(run, node->c, names);
    return value_slice(run->state, a, b, stop, evaluate(run, node->d, names));
}

/* A NULL node, such as the missing bound of a slice, evaluates to none. */
static value evaluate(renderer *run, const syntax *node, scope *names) {
    if (!node) return (value){.kind = VALUE_NONE};
    run->state->line = node->line;
    state_enter(run->state);
    value result = evaluate_node(run, node, names);
    state_leave(run->state);
    return result;
}

/* ---- Statements ---- */

static void assign(renderer *run, const syntax *target, value item, scope *names) {
    if (target->kind == SYNTAX_TUPLE) {
        const sequence *items = value_iterate(run->state, item);
        size_t count = 0;
        for (const syntax *each = target->a; each; each = each->next)
            if (count++ < items->count) assign(run, each, items->at[count - 1], names);
        if (count != items->count)
            FAIL_INVALID(run->state, "%zu values cannot be unpacked into %zu names", items->count,
                         count);
        return;
    }
    value holder = target->a ? evaluate(run, target->a, names) : names->names;
    if (target->a && holder.kind != VALUE_NAMESPACE)
        value_refuse(run->state, "setting an attribute", holder);
    value_put(run->state, holder, value_text(target->name), item);
}

static value loop_state(jinja_state *state, const sequence *items, int64_t index) {
    int64_t count = (int64_t)items->count;
    const struct {
        const char *name;
        value item;
    } fields[] = {{"index0", value_integer(index)},
                  {"first", value_bool(index == 0)},
                  {"last", value_bool(index == count - 1)},
                  {"index", value_integer(index + 1)},
                  {"length", value_integer(count)},
                  {"revindex", value_integer(count - index)},
                  {"revindex0", value_integer(count - index - 1)},
                  {"previtem", index > 0 ? items->at[index - 1] : (value){0}},
                  {"nextitem", index + 1 < count ? items->at[index + 1] : (value){0}}};
    value loop = value_empty(state, VALUE_NAMESPACE);
    sequence *entries = loop.items;
    entries->count = entries->capacity = 2 * (size_t)COUNT_OF(fields);
    entries->at = STATE_NEW(state, value, entries->count);
    for (int i = 0; i < COUNT_OF(fields); i++) {
        entries->at[2 * i] = value_text(span_of(fields[i].name));
        entries->at[2 * i + 1] = fields[i].item;
    }
    return loop;
}

static void note_region(renderer *run, size_t start, bool generated) {
    if (run->out == &run->output && run->output.length > start)
        (void)VEC_PUSH(run->state->memory, &run->result->regions,
                       (output_region){start, run->output.length, run->message, generated});
}

static const sequence *loop_items(renderer *run, const syntax *loop, scope *names) {
    const sequence *items = value_iterate(run->state, evaluate(run, loop->b, names));
    const syntax *condition = loop->a->next;
    if (!condition) return items;
    value kept = value_empty(run->state, VALUE_LIST);
    scope *inner = inner_scope(run, names);
    for (size_t i = 0; i < items->count; i++) {
        assign(run, loop->a, items->at[i], inner);
        if (value_is_true(evaluate(run, condition, inner)))
            value_push(run->state, kept, items->at[i]);
    }
    return kept.items;
}

static flow execute_for(renderer *run, const syntax *loop, scope *names) {
    const sequence *items = loop_items(run, loop, names);
    flow outcome = FLOW_ON;
    bool completed = false; /* Jinja runs the else unless some iteration reached its end. */
    for (size_t i = 0; i < items->count && outcome != FLOW_BREAK; i++) {
        value item = items->at[i];
        scope *inner = inner_scope(run, names);
        assign(run, loop->a, item, inner);
        value_put(run->state, inner->names, value_text(span_of("loop")),
                  loop_state(run->state, items, (int64_t)i));
        size_t start = run->output.length;
        int64_t outer = run->message;
        bool is_message = item.kind == VALUE_DICT && item.items->message;
        if (is_message) run->message = item.items->message - 1;
        outcome = execute(run, loop->c, inner);
        completed |= outcome == FLOW_ON;
        if (is_message) note_region(run, start, false);
        run->message = outer;
    }
    return completed ? FLOW_ON : execute(run, loop->d, inner_scope(run, names));
}

static flow execute_with(renderer *run, const syntax *node, scope *names) {
    scope *inner = inner_scope(run, names);
    for (const syntax *each = node->a; each; each = each->next)
        assign(run, each->a, evaluate(run, each->b, names), inner);
    return execute(run, node->b, inner);
}

static flow execute_one(renderer *run, const syntax *node, scope *names) {
    size_t start = run->output.length;
    switch (node->kind) {
    case SYNTAX_IF:
        return execute(run, value_is_true(evaluate(run, node->a, names)) ? node->b : node->c,
                       names);
    case SYNTAX_FOR: return execute_for(run, node, names);
    case SYNTAX_WITH: return execute_with(run, node, names);
    case SYNTAX_BREAK: return FLOW_BREAK;
    case SYNTAX_CONTINUE: return FLOW_CONTINUE;
    case SYNTAX_SET: assign(run, node->a, evaluate(run, node->b, names), names); break;
    case SYNTAX_MACRO:
        value_put(run->state, names->names, value_text(node->name), evaluate(run, node, names));
        break;
    case SYNTAX_GENERATION:
        execute(run, node->a, inner_scope(run, names));
        note_region(run, start, true);
        break;
    default:
        writer_add(run->state, run->out, value_string(run->state, evaluate(run, node->a, names)));
    }
    return FLOW_ON;
}

static flow execute(renderer *run, const syntax *statement, scope *names) {
    flow outcome = FLOW_ON;
    state_enter(run->state);
    for (; statement && outcome == FLOW_ON; statement = statement->next) {
        state_use_fuel(run->state, 1);
        outcome = execute_one(run, statement, names);
    }
    state_leave(run->state);
    return outcome;
}

static void render(jinja_state *state, void *context) {
    renderer *run = context;
    scope *globals = STATE_NEW(state, scope, 1);
    globals->names = value_from_json(state, run->variables);
    value messages = look_up(run, span_of("messages"), globals);
    for (size_t i = 0; messages.kind == VALUE_LIST && i < messages.items->count; i++)
        if (messages.items->at[i].kind == VALUE_DICT)
            messages.items->at[i].items->message = (int64_t)i + 1;
    run->out = &run->output;
    execute(run, run->parsed->body, globals);
    run->result->text = writer_span(&run->output);
}

pli_status template_render(const parsed_template *parsed, json_t *variables, rendering *out) {
    jinja_state state = {
        .memory = &out->memory, .line = 1, .safe_is_plain = out->safe_is_plain, .date = out->date};
    renderer run = {
        .state = &state, .parsed = parsed, .variables = variables, .result = out, .message = -1};
    return state_run(&state, render, &run);
}
