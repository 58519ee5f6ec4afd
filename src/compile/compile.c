/* The list of passes, and the driver that runs, times, checks and dumps them. */
#include "compile/compilation.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/options.h"
#include "compile/cache.h"
#include "graph/evaluate.h"

static pli_status rebuild(compilation *c, node_rewrite rewrite) {
    pli_graph *before = c->graph;
    c->graph = graph_rebuild(before ? before : c->source, rewrite);
    pli_graph_free(before);
    c->task_list = (task_list){.graph = c->graph, .memory = &c->memory};
    return c->graph ? PLI_OK : pli_last_status();
}

static void add_unit(compilation *c, task_list *list, routine *code) {
    for (int i = 0; i < list->tasks.count; i++)
        if (list->tasks.items[i]->body)
            add_unit(c, list->tasks.items[i]->body, ARENA_NEW(&c->plan->memory, routine, 1));
    VEC_PUSH(&c->memory, &c->units,
             (unit){list, code, .formulas = {&code->formulas, &c->plan->memory, &c->memory, {0}}});
}

typedef struct {
    /* NULL expands every op that has a definition. */
    bool (*has_kernel)(kernel_id id, uint32_t operands, int result);
    bool expanded;
} expansion;

static uint32_t given_operands(const pli_value *tuple) {
    uint32_t given = 0;
    for (int i = 0; i < tuple->arg_count; i++) given |= tuple->args[i] ? 1U << i : 0;
    return given;
}

static pli_value *expand_node(void *context, pli_value *node) {
    expansion *e = context;
    const op_def *def = node->op == OP_result ? def_of(node->args[0]) : NULL;
    if (!def || !def->define) return node;
    if (e->has_kernel &&
        (node->args[0]->op == OP_exchange ||
         e->has_kernel(def->kernel, given_operands(node->args[0]), (int)node->attrs[0]->constant)))
        return node;
    e->expanded = true;
    return expand_definition(node);
}

/* A definition may itself use an op that has no kernel, so this repeats until none is left. */
static pli_status expand(compilation *c,
                         bool (*has_kernel)(kernel_id id, uint32_t operands, int result)) {
    for (expansion e = {has_kernel, true}; e.expanded;) {
        e.expanded = false;
        TRY(rebuild(c, (node_rewrite){expand_node, .context = &e}));
    }
    return PLI_OK;
}

static pli_status expand_all(compilation *c) {
    TRY(expand(c, NULL));
    add_unit(c, &c->task_list, &c->plan->main);
    return PLI_OK;
}

static pli_status simplify(compilation *c) {
    if (c->target->has_kernel) TRY(expand(c, c->target->has_kernel));
    return rebuild(c, (node_rewrite){.apply = simplify_node});
}

static pli_status recognize(compilation *c) {
    const node_rewrite patterns = find_patterns(c->graph, &c->memory);
    if (!patterns.apply) return PLI_OK;
    TRY(rebuild(c, patterns));
    return simplify(c);
}

static pli_status fuse_all(compilation *c) {
    fuse(&c->task_list);
    add_unit(c, &c->task_list, &c->plan->main);
    return PLI_OK;
}

static pli_status write_signatures(compilation *c) {
    for (int i = 0; i < c->units.count; i++) TRY(write_signature(c, &c->units.items[i]));
    return PLI_OK;
}

static pli_status lay_out(compilation *c) {
    for (unit *u = c->units.items; u < c->units.items + c->units.count; u++) {
        plan_memory(u->task_list, &u->formulas, u->code);
        join_nests(u->task_list);
        write_thunks(c, u);
    }
    c->plan->state_copies = c->task_list.state_copies;
    return PLI_OK;
}

static pli_status call_evaluator(compilation *c) {
    VEC_PUSH(&c->plan->memory, &c->plan->main.thunks,
             (plan_thunk){.kind = THUNK_CALL, .call = {graph_evaluate, c->graph}});
    c->plan->thunk_count = 1;
    return PLI_OK;
}

static pli_status emit(compilation *c) { return c->target->emit(c); }

static pli_status build(compilation *c) { return c->target->build(c); }

enum {
    NATIVE = 1 << PLI_BACKEND_NATIVE,
    REFERENCE = 1 << PLI_BACKEND_REFERENCE,
    FUSED = NATIVE | 1 << PLI_BACKEND_INTERPRETER
};

typedef enum { SHOWS_NOTHING, SHOWS_GRAPH, SHOWS_TASKS, SHOWS_CODE } pass_output;

typedef struct {
    const char *name;
    int backends;
    pass_output output;
    pli_status (*run)(compilation *c);
    void (*transform)(task_list *list); /* used instead of `run`, and applied to each unit */
} pass;

// clang-format off
static const pass passes[] = {
    {"expand",    REFERENCE,         SHOWS_GRAPH,    .run = expand_all},
    {"simplify",  FUSED,             SHOWS_GRAPH,    .run = simplify},
    {"recognize", FUSED,             SHOWS_GRAPH,    .run = recognize},
    {"fuse",      FUSED,             SHOWS_TASKS, .run = fuse_all},
    {"loops",     FUSED,             SHOWS_TASKS, .transform = reshape_loops},
    {"order",     FUSED,             SHOWS_TASKS, .transform = order_tasks},
    {"in-place",  FUSED,             SHOWS_TASKS, .transform = coalesce_copies},
    {"join",      FUSED,             SHOWS_TASKS, .transform = join_matmuls},
    {"signature", FUSED | REFERENCE, SHOWS_NOTHING,  .run = write_signatures},
    {"evaluator", REFERENCE,         SHOWS_NOTHING,  .run = call_evaluator},
    {"plan",      FUSED,             SHOWS_TASKS, .run = lay_out},
    {"emit",      NATIVE,            SHOWS_CODE,     .run = emit},
    {"build",     NATIVE,            SHOWS_NOTHING,  .run = build},
};
// clang-format on

static pli_status dump(compilation *c, const pass *done, double seconds) {
    text_buffer shown = {0};
    if (done->output == SHOWS_TASKS) task_list_print(&shown, &c->task_list);
    if (done->output == SHOWS_CODE) text_add(&shown, text_string(&c->code));
    char *text = done->output == SHOWS_GRAPH ? pli_graph_print(c->graph) : text_take(&shown);
    if (!text) return PLI_ERROR_MEMORY;
    c->options.dump(c->options.dump_context, done->name, seconds, text);
    pli_text_free(text);
    return PLI_OK;
}

static pli_status run_passes(void *context) {
    compilation *c = context;
    int backend = 1 << c->options.backend;
    for (const pass *next = passes; next < passes + COUNT_OF(passes); next++) {
        if (!(next->backends & backend)) continue;
        if (next->run == build && c->stops_at_source) break;
        double start = clock_seconds();
        if (next->run) TRY(next->run(c));
        for (int i = 0; next->transform && i < c->units.count; i++)
            next->transform(c->units.items[i].task_list);
        for (int i = 0; i < c->units.count; i++) {
            pli_graph *graph = c->units.items[i].task_list->graph;
            if (graph_failed(graph)) return pli_graph_status(graph);
        }
        if (c->scratch.failed) return mem_fail(c->scratch.length);
        if (c->options.dump) TRY(dump(c, next, clock_seconds() - start));
    }
    return PLI_OK;
}

pli_status compilation_guard(compilation *c, pli_status (*work)(void *context), void *context) {
    jmp_buf escape;
    pli_status status = PLI_ERROR_MEMORY;
    c->memory.escape = c->plan->memory.escape = &escape;
    if (setjmp(escape) == 0)
        status = work(context);
    else
        status = PLI_ERROR_MEMORY;
    c->memory.escape = c->plan->memory.escape = NULL;
    return status;
}

pli_status compilation_run(compilation *c) { return compilation_guard(c, run_passes, c); }

static void free_texts(compilation *c) {
    text_free(&c->code);
    text_free(&c->library);
    text_free(&c->kernel);
    text_free(&c->scratch);
}

void compilation_free(compilation *c) {
    if (!c) return;
    free_texts(c);
    pli_program_free(c->plan);
    pli_program_free(c->loaded);
    pli_graph_free(c->graph);
    arena_free(&c->memory);
    mem_free(c);
}

static pli_status begin(compilation *c, const pli_compile_options *options, const isa *set) {
    TRY(graph_check_whole(c->source));
    TRY(options_read(&c->options, sizeof c->options, options, "pli_compile_options"));
    if ((unsigned)c->options.backend > PLI_BACKEND_REFERENCE)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a backend", (int)c->options.backend);
    c->target = options ? target_choose(&c->options) : &cpu_target;
    if (!c->target) return pli_last_status();
    c->plan = plan_new();
    if (!c->plan) return PLI_ERROR_MEMORY;
    c->plan->device = c->target->runtime;
    c->plan->name = "pliant_program";
    c->plan->isa = set ? set : isa_select();
    return c->plan->isa ? PLI_OK : PLI_ERROR_UNSUPPORTED;
}

compilation *compilation_new(const pli_graph *graph, const pli_compile_options *options,
                             const isa *set) {
    compilation *c = mem_zeroed(1, sizeof *c);
    if (!c) return NULL;
    c->source = graph;
    if (begin(c, options, set) == PLI_OK) return c;
    compilation_free(c);
    return NULL;
}

/* A dump shows the passes at work, so it bypasses the cache. */
static pli_status load_or_run(compilation *c) {
    if (c->options.backend != PLI_BACKEND_NATIVE || c->options.dump) return compilation_run(c);
    cache_location place;
    TRY(cache_look_up(&place, c, &c->loaded));
    if (c->loaded) return PLI_OK;
    TRY(compilation_run(c));
    return c->loaded ? cache_store(&place, &c->library) : PLI_OK;
}

static void release(void *finished) { compilation_free(finished); }

/* Returns the finished program. An interpreted program reads the compilation, so it takes ownership
 * of it; otherwise the compilation is freed. */
static pli_program *take_program(compilation *c) {
    pli_program *program = c->loaded;
    if (program) {
        c->loaded = NULL;
        compilation_free(c);
        return program;
    }
    program = c->plan;
    c->plan = NULL;
    free_texts(c);
    program->code = c;
    program->release_code = release;
    return program;
}

pli_program *pli_compile(const pli_graph *graph, const pli_compile_options *options) {
    double start = clock_seconds();
    compilation *c = compilation_new(
        graph, options ? options : &(pli_compile_options){.size = sizeof *options}, NULL);
    if (!c || load_or_run(c) != PLI_OK) {
        compilation_free(c);
        return NULL;
    }
    return plan_count(take_program(c), start);
}
