/* The runner: it looks up a program's states in the attached stores, and hands the call to the
 * program's device. */
#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/options.h"
#include "runtime/device.h"
#include "runtime/entry.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    pli_store *store;
    uint64_t version; /* when the states were looked up */
} attachment;

struct pli_runner {
    call_stack stack;

    attachment *attached;
    size_t attached_count, attached_capacity;

    /* The states of the program that ran last. */
    uint64_t bound_program;
    stored_tensor **states;
    size_t state_capacity;
    assigned_memory assigned;
};

pli_status choose_threads(int *threads) {
    const char *setting = getenv("PLIANT_THREADS");
    if (*threads == 0) *threads = host_settings().threads;
    if (*threads == 0 && setting && *setting) {
        char *end;
        long value = strtol(setting, &end, 10);
        if (*end || value < 1 || value > POOL_MAX_THREADS)
            return FAIL(PLI_ERROR_ARGUMENT, "PLIANT_THREADS is \"%s\", not a number from 1 to %d",
                        setting, POOL_MAX_THREADS);
        *threads = (int)value;
    }
    if (*threads == 0) *threads = available_cpus();
    if (*threads < 1 || *threads > POOL_MAX_THREADS)
        return FAIL(PLI_ERROR_ARGUMENT, "%d threads were asked for, not 1 to %d", *threads,
                    POOL_MAX_THREADS);
    return PLI_OK;
}

pli_runner *pli_runner_new(const pli_runner_options *options) {
    pli_runner_options chosen;
    if (options_read(&chosen, sizeof chosen, options, "pli_runner_options") ||
        choose_threads(&chosen.threads))
        return NULL;
    pli_runner *runner = mem_zeroed(1, sizeof *runner);
    if (runner) runner->stack.cpu.pool = pool_new(chosen.threads);
    if (runner && runner->stack.cpu.pool) return runner;
    mem_free(runner);
    return NULL;
}

void pli_runner_free(pli_runner *runner) {
    if (!runner) return;
    pool_free(runner->stack.cpu.pool);
    call_stack_close(&runner->stack);
    mem_free(runner->attached);
    mem_free(runner->states);
    mem_free(runner->assigned.items);
    mem_free(runner);
}

call_stack *runner_stack(pli_runner *runner) { return &runner->stack; }

int pli_runner_threads(const pli_runner *runner) {
    return runner ? pool_threads(runner->stack.cpu.pool) : 0;
}

int64_t pli_runner_scratch_bytes(const pli_runner *runner) {
    return runner ? call_stack_scratch_bytes(&runner->stack) : 0;
}

pli_status pli_runner_set_exchange_handler(pli_runner *runner,
                                           const pli_exchange_handler *handler) {
    pli_exchange_handler chosen;
    if (!runner) return FAIL(PLI_ERROR_ARGUMENT, "the runner is NULL");
    TRY(options_read(&chosen, sizeof chosen, handler, "pli_exchange_handler"));
    runner->stack.exchange = chosen;
    return PLI_OK;
}

/* ---- Finding state ---- */

pli_status pli_runner_attach(pli_runner *runner, pli_store *store) {
    if (!runner || !store)
        return FAIL(PLI_ERROR_ARGUMENT, "the %s is NULL", runner ? "store" : "runner");
    for (size_t i = 0; i < runner->attached_count; i++)
        if (runner->attached[i].store == store) return PLI_OK;
    if (!mem_reserve(&runner->attached, &runner->attached_capacity, runner->attached_count + 1,
                     sizeof(attachment)))
        return PLI_ERROR_MEMORY;
    runner->attached[runner->attached_count++] = (attachment){.store = store};
    runner->bound_program = 0;
    return PLI_OK;
}

void pli_runner_detach(pli_runner *runner, pli_store *store) {
    if (!runner) return;
    size_t kept = 0;
    for (size_t i = 0; i < runner->attached_count; i++)
        if (runner->attached[i].store != store) runner->attached[kept++] = runner->attached[i];
    runner->attached_count = kept;
    runner->bound_program = 0;
}

static void lock_stores(const pli_runner *runner) {
    for (size_t i = 0; i < runner->attached_count; i++)
        lock_to_read(&runner->attached[i].store->lock);
}

static void unlock_stores(const pli_runner *runner) {
    for (size_t i = 0; i < runner->attached_count; i++)
        lock_release(&runner->attached[i].store->lock);
}

static bool is_bound(const pli_runner *runner, const pli_program *plan) {
    for (size_t i = 0; i < runner->attached_count; i++)
        if (runner->attached[i].version != runner->attached[i].store->version) return false;
    return runner->bound_program == plan->identity;
}

/* Converts a state to the layout and the device that a port needs. The caller holds the read locks.
 * They are released during the change, so that no thread waits for one store while it holds
 * another. */
static pli_status adapt_state(const pli_runner *runner, pli_store *store, const device *on,
                              const plan_port *port) {
    unlock_stores(runner);
    lock_begin_change(&store->lock);
    stored_tensor *tensor = store_find(store, port->name);
    pli_status status = entry_check_kind(port, tensor->dtype, tensor->rank, tensor->shape);
    if (status == PLI_OK && !placement_choose(tensor, port))
        status = placement_add_dequantized(store, tensor);
    if (status == PLI_OK)
        status = placement_adapt(store, placement_choose(tensor, port), on, port->panels);
    if (status == PLI_OK)
        placement_spread(placement_choose(tensor, port), pool_nodes(runner->stack.cpu.pool));
    store_end_change(store);
    lock_stores(runner);
    return status;
}

static pli_status find_state(const pli_runner *runner, const device *on, const plan_port *port,
                             stored_tensor **found) {
    for (size_t i = 0; i < runner->attached_count; i++) {
        stored_tensor *tensor = store_find(runner->attached[i].store, port->name);
        if (!tensor) continue;
        TRY(entry_check_kind(port, tensor->dtype, tensor->rank, tensor->shape));
        stored_tensor *chosen = placement_choose(tensor, port);
        *found = chosen ? chosen : tensor;
        return chosen && placement_suits(chosen, on, port->panels) &&
                       placement_is_spread(chosen, pool_nodes(runner->stack.cpu.pool))
                   ? PLI_OK
                   : adapt_state(runner, runner->attached[i].store, on, port);
    }
    return FAIL(PLI_ERROR_ARGUMENT, "%s: no attached store has this state (%s)", port->name,
                port->type);
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static int lower_address_first(const void *left, const void *right) {
    const struct assigned_range *a = left, *b = right;
    return a->begin == b->begin ? a->state - b->state : a->begin < b->begin ? -1 : 1;
}

/* The assigned state that this memory overlaps, or -1. */
static int find_assigned(const assigned_memory *assigned, const void *data, size_t bytes) {
    size_t low = 0, high = assigned->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (assigned->items[middle].end <= (uintptr_t)data)
            low = middle + 1;
        else
            high = middle;
    }
    return bytes && low < assigned->count && assigned->items[low].begin < (uintptr_t)data + bytes
               ? assigned->items[low].state
               : -1;
}

static pli_status refuse_sharing(const plan_port *ports, int a, int b) {
    return FAIL(PLI_ERROR_ARGUMENT,
                "the states %s and %s share memory, and the program assigns one of them; use one "
                "name for both",
                ports[a < b ? a : b].name, ports[a < b ? b : a].name);
}

/* Refuses an assigned state that shares memory with another, as borrowed tensors may. */
static pli_status list_assigned(pli_runner *runner, const pli_program *plan) {
    const plan_port *ports = plan->main.states.items;
    assigned_memory *all = &runner->assigned;
    all->count = 0;
    if (!plan->writes_state) return PLI_OK;
    if (!mem_reserve(&all->items, &all->capacity, (size_t)plan->main.states.count,
                     sizeof *all->items))
        return PLI_ERROR_MEMORY;
    for (int i = 0; i < plan->main.states.count; i++) {
        const uintptr_t begin = (uintptr_t)runner->states[i]->data,
                        bytes = runner->states[i]->bytes;
        if (ports[i].assigned && bytes)
            all->items[all->count++] = (struct assigned_range){begin, begin + bytes, i};
    }
    qsort(all->items, all->count, sizeof *all->items, lower_address_first);
    for (size_t i = 1; i < all->count; i++)
        if (all->items[i].begin < all->items[i - 1].end)
            return refuse_sharing(ports, all->items[i - 1].state, all->items[i].state);
    for (int i = 0; i < plan->main.states.count; i++) {
        const stored_tensor *state = runner->states[i];
        int other = ports[i].assigned ? -1 : find_assigned(all, state->data, state->bytes);
        if (other >= 0) return refuse_sharing(ports, i, other);
    }
    return PLI_OK;
}

/* Adapting a state releases the locks, so this repeats until a whole pass finds no store
 * changed. */
static pli_status bind_states(pli_runner *runner, const pli_program *plan) {
    while (!is_bound(runner, plan)) {
        runner->bound_program = 0;
        if (!mem_reserve(&runner->states, &runner->state_capacity, (size_t)plan->main.states.count,
                         sizeof(stored_tensor *)))
            return PLI_ERROR_MEMORY;
        TRY(frame_reserve(runner->stack.frames, &plan->main));
        memset(runner->stack.frames->slots, 0,
               (size_t)plan->main.formulas.symbol_count * sizeof(int64_t));
        for (size_t i = 0; i < runner->attached_count; i++)
            runner->attached[i].version = runner->attached[i].store->version;
        for (int i = 0; i < plan->main.states.count; i++)
            TRY(find_state(runner, plan->device, &plan->main.states.items[i], &runner->states[i]));
        TRY(list_assigned(runner, plan));
        runner->bound_program = plan->identity;
    }
    return PLI_OK;
}

static pli_status check_handles(const pli_runner *runner, const pli_program *program) {
    return runner && program
               ? PLI_OK
               : FAIL(PLI_ERROR_ARGUMENT, "the %s is NULL", runner ? "program" : "runner");
}

pli_status pli_prepare(pli_runner *runner, const pli_program *program) {
    TRY(check_handles(runner, program));
    lock_stores(runner);
    pli_status status = bind_states(runner, program);
    unlock_stores(runner);
    return status;
}

/* ---- Calls ---- */

bool call_overwrites(const call_operands *operands, const void *data, size_t bytes) {
    return find_assigned(operands->assigned, data, bytes) >= 0;
}

static pli_status run(pli_runner *runner, const pli_program *plan, const pli_tensor *inputs,
                      pli_tensor *outputs) {
    TRY(bind_states(runner, plan));
    runner->stack.writes_state = plan->writes_state;
    return plan->device->call(
        &runner->stack, &(call_operands){plan, inputs, runner->states, outputs, &runner->assigned});
}

pli_status pli_run(pli_runner *runner, const pli_program *program, int input_count,
                   const pli_tensor *inputs, int output_count, pli_tensor *outputs) {
    if (input_count > 0 && output_count > 0 && inputs && outputs &&
        overlap(inputs, (size_t)input_count * sizeof *inputs, outputs,
                (size_t)output_count * sizeof *outputs))
        return FAIL(PLI_ERROR_ARGUMENT, "the lists of inputs and of outputs overlap");
    for (int i = 0; outputs && i < output_count; i++) outputs[i] = (pli_tensor){0};
    TRY(check_handles(runner, program));
    if (input_count != program->main.inputs.count || output_count != program->main.outputs.count)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the program has %d inputs and %d outputs, but the call has %d and %d",
                    program->main.inputs.count, program->main.outputs.count, input_count,
                    output_count);
    if ((input_count && !inputs) || (output_count && !outputs))
        return FAIL(PLI_ERROR_ARGUMENT, "the list of inputs or of outputs is NULL");
    lock_stores(runner);
    pli_status status = run(runner, program, inputs, outputs);
    unlock_stores(runner);
    for (int i = 0; status != PLI_OK && i < output_count; i++) pli_tensor_free(&outputs[i]);
    return status;
}
