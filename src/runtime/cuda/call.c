/* Runs a call on the CUDA device. The inputs and states that are in host memory are uploaded in one
 * copy, and the results and the status word are downloaded in one. */
#include "base/clock.h"
#include "base/memory.h"
#include "base/tensor.h"
#include "runtime/cuda/session.h"
#include "runtime/entry.h"
#include "runtime/profile.h"

#include <stdatomic.h>
#include <string.h>

enum { LARGE_COPY_BYTES = 1 << 20, MAX_PENDING_LAUNCHES = 2048 };

/* ---- Running thunks ---- */

static cuda_session *session_in(const call_stack *stack) { return (cuda_session *)stack->session; }

static pli_status flush(call_stack *stack) {
    cuda_session *s = session_in(stack);
    TRY(submit_launches(s, false));
    return await_launches(s, 0, 0, stack->writes_state);
}

/* Profiling waits for each thunk in turn. The thunks are first all recorded and discarded, so that
 * any allocation failure still comes before the first one runs. */
static pli_status profile_thunks(call_stack *stack, frame *own, const routine *code, int first,
                                 int end) {
    cuda_session *s = session_in(stack);
    TRY(flush(stack));
    for (int i = first; i < end; i++) record_thunk(s, own, &code->thunks.items[i]);
    TRY(s->failure);
    discard_launches(s);
    for (int i = first; i < end; i++) {
        double start = clock_seconds();
        record_thunk(s, own, &code->thunks.items[i]);
        TRY(flush(stack));
        profile_thunk(stack, own, code, i, 1, start);
    }
    return PLI_OK;
}

static pli_status run(call_stack *stack, frame *own, const routine *code) {
    const plan_thunk *thunks = code->thunks.items;
    for (int first = 0, end = 0; first < code->thunks.count; first = ++end) {
        while (end < code->thunks.count && thunks[end].kind != THUNK_LOOP) end++;
        if (profile_is_on())
            TRY(profile_thunks(stack, own, code, first, end));
        else
            for (int i = first; i < end; i++) record_thunk(session_in(stack), own, &thunks[i]);
        TRY(session_in(stack)->failure);
        if (end == code->thunks.count) break;
        double start = clock_seconds();
        session_in(stack)->has_looped = true;
        TRY(run_loop(&cuda_device, stack, own, thunks[end].loop));
        if (profile_is_on()) profile_thunk(stack, own, code, end, 1, start);
    }
    return PLI_OK;
}

/* ---- Loops ---- */

static pli_status place(call_stack *stack, frame *own, const routine *code) {
    cuda_session *s = session_in(stack);
    if (s->launches.count >= MAX_PENDING_LAUNCHES && !s->was_submitted) TRY(flush(stack));
    region *scratch = &s->scratch[own - stack->frames];
    TRY(session_reserve(s, scratch, own->slots[code->scratch_bytes]));
    frame_place_in(own, code, scratch->start);
    return PLI_OK;
}

static pli_status read_for_loop(call_stack *stack, const void *from, int64_t bytes,
                                const void **seen) {
    cuda_session *s = session_in(stack);
    TRY(flush(stack));
    if (!LIST_RESERVE(s->seen, (size_t)bytes + 1)) return PLI_ERROR_MEMORY;
    *seen = s->seen.items;
    return cuda_store_copy(s->seen.items, from, (size_t)bytes);
}

static pli_status fill(call_stack *stack, void *to, int64_t word, int64_t bytes) {
    record_fill(session_in(stack), to, word, bytes);
    return session_in(stack)->failure;
}

/* ---- Placing a call's inputs, states and results ---- */

/* The first three kinds are in the session's `ports`, in this order. */
typedef enum {
    SENT,
    SENT_AND_RETURNED,
    RETURNED,
    COPIED, /* in device memory that kernels cannot use as it is; copied back if assigned */
    IN_PLACE,
    PLACE_COUNT
} port_place;

typedef struct {
    cuda_session *s;
    const call_operands *operands;
    frame *own;
    int first_state, first_output, end;
    int64_t begin[PLACE_COUNT + 1]; /* where the bytes of each kind begin */
    bool uses_callers_memory;
} call_layout;

static const plan_port *port_at(const call_layout *c, int buffer) {
    const routine *code = &c->operands->plan->main;
    return buffer < c->first_state    ? &code->inputs.items[buffer]
           : buffer < c->first_output ? &code->states.items[buffer - c->first_state]
                                      : &code->outputs.items[buffer - c->first_output];
}

static pli_tensor tensor_at(const call_layout *c, int buffer) {
    if (buffer < c->first_state) return c->operands->inputs[buffer];
    if (buffer >= c->first_output) return c->operands->outputs[buffer - c->first_output];
    const stored_tensor *state = c->operands->states[buffer - c->first_state];
    return (pli_tensor){state->data, state->dtype, state->rank, state->shape, NULL};
}

static int64_t bytes_of(const pli_tensor *tensor) {
    return pli_tensor_count(tensor) * (int64_t)pli_dtype_size(tensor->dtype);
}

static void warn_of_copy(const char *name) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
        pli_report(PLI_LOG_WARNING,
                   "%s is borrowed or viewed in the host's memory, so each call copies it to the "
                   "GPU; others may follow",
                   name);
}

static pli_status place_operand(call_layout *c, int buffer, port_place *place) {
    const plan_port *port = port_at(c, buffer);
    bool is_state = buffer >= c->first_state;
    *place = IN_PLACE;
    if (is_state && c->operands->states[buffer - c->first_state]->device == &cuda_device)
        return PLI_OK;
    pli_tensor tensor = tensor_at(c, buffer);
    int64_t bytes = bytes_of(&tensor);
    int holder = bytes ? cuda_locate(tensor.data) : ON_HOST;
    if (holder > 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: is on GPU %d, and programs run on GPU 0", port->name,
                    holder);
    if (holder == ON_HOST) {
        *place = port->assigned ? SENT_AND_RETURNED : SENT;
        if (is_state && bytes >= LARGE_COPY_BYTES) warn_of_copy(port->name);
        return PLI_OK;
    }
    c->uses_callers_memory = true;
    if (!tensor_is_plain(&tensor) || address_of(tensor.data) % VECTOR_BYTES ||
        (!is_state && call_overwrites(c->operands, tensor.data, (size_t)bytes)))
        *place = COPIED;
    return PLI_OK;
}

static pli_status ask_for_result(cuda_session *s, const plan_port *port, int index,
                                 const int64_t *shape, pli_tensor *result) {
    int64_t bytes;
    TRY(shape_bytes(port->name, port->dtype, port->rank, shape, &bytes));
    pli_tensor given = {NULL, port->dtype, port->rank, shape, NULL};
    TRY(s->allocate_result(s->allocate_context, index, &given));
    if (bytes && (cuda_locate(given.data) != 0 || address_of(given.data) % VECTOR_BYTES))
        return FAIL(PLI_ERROR_ARGUMENT, "%s: allocate must give memory on GPU 0, aligned to %d",
                    port->name, VECTOR_BYTES);
    return tensor_adopt(result, NULL, given.data, port->dtype, port->rank, shape);
}

static pli_status place_result(call_layout *c, int buffer, port_place *place) {
    const plan_port *port = port_at(c, buffer);
    size_t index = (size_t)(buffer - c->first_output);
    pli_tensor *result = &c->operands->outputs[index];
    int64_t shape[PLI_MAX_RANK];
    frame_shape_of(c->own, port, shape);
    bool stays = index < c->s->device_results.count && c->s->device_results.items[index];
    *place = stays ? IN_PLACE : RETURNED;
    c->uses_callers_memory |= stays;
    if (stays && c->s->allocate_result) {
        TRY(ask_for_result(c->s, port, (int)index, shape, result));
        if (!bytes_of(result)) *place = RETURNED; /* kernels get a real address all the same */
        return PLI_OK;
    }
    return stays ? cuda_allocate_result(result, port->dtype, port->rank, shape, c->s->caller_stream)
                 : tensor_allocate(result, port->dtype, port->rank, shape);
}

static int64_t room_for(const call_layout *c, int buffer) {
    pli_tensor tensor = tensor_at(c, buffer);
    return round_up(bytes_of(&tensor), CACHE_LINE);
}

static pli_status choose_places(call_layout *c) {
    if (!LIST_RESERVE(c->s->places, (size_t)c->end)) return PLI_ERROR_MEMORY;
    int64_t sizes[PLACE_COUNT] = {0};
    for (int buffer = 0; buffer < c->end; buffer++) {
        port_place place;
        TRY((buffer < c->first_output ? place_operand : place_result)(c, buffer, &place));
        c->s->places.items[buffer] = (int)place;
        if (place != IN_PLACE && (sizes[place] += room_for(c, buffer)) > INT64_MAX / 16)
            return mem_fail(SIZE_MAX);
    }
    c->begin[0] = CACHE_LINE; /* after the status word */
    for (int place = 0; place < PLACE_COUNT; place++)
        c->begin[place + 1] = c->begin[place] + sizes[place];
    return PLI_OK;
}

static void record_gather(cuda_session *s, void *to, const pli_tensor *from) {
    if (tensor_is_plain(from) || !from->strides) {
        record_copy(s, to, from->data, bytes_of(from));
        return;
    }
    gather_arguments a = {.to = to,
                          .from = from->data,
                          .count = pli_tensor_count(from),
                          .element_bytes = (int64_t)pli_dtype_size(from->dtype),
                          .axes.rank = from->rank};
    memcpy(a.axes.shape, from->shape, (size_t)from->rank * sizeof(int64_t));
    memcpy(a.axes.strides, from->strides, (size_t)from->rank * sizeof(int64_t));
    RECORD(s, CUDA_gather_elements, shape_for(a.count, BLOCK_THREADS), a);
}

static pli_status upload_operands(call_layout *c) {
    cuda_session *s = c->s;
    const routine *code = &c->operands->plan->main;
    int64_t temporaries = c->own->slots[code->scratch_bytes], needed, next[PLACE_COUNT];
    if (__builtin_add_overflow(temporaries, c->begin[IN_PLACE] - c->begin[COPIED], &needed))
        return mem_fail(SIZE_MAX);
    TRY(session_reserve(s, s->scratch, needed));
    TRY(session_reserve_mirror(s, &s->ports, c->begin[COPIED]));
    frame_place_in(c->own, code, s->scratch->start);
    memcpy(next, c->begin, sizeof next);
    next[COPIED] = temporaries;
    for (int buffer = 0; buffer < c->end; buffer++) {
        int place = s->places.items[buffer];
        pli_tensor tensor = tensor_at(c, buffer);
        void **address = &c->own->addresses[buffer];
        *address = tensor.data;
        if (place == IN_PLACE) continue;
        *address = (place == COPIED ? s->scratch->start : s->ports.device.start) + next[place];
        if (place == COPIED) record_gather(s, *address, &tensor);
        if (place < RETURNED) tensor_copy(s->ports.host + next[place], tensor.dtype, &tensor);
        next[place] += room_for(c, buffer);
    }
    memset(s->ports.host, 0xff, CACHE_LINE);
    return DRIVER(cuMemcpyHtoDAsync_v2, address_of(s->ports.device.start), s->ports.host,
                  (size_t)c->begin[RETURNED], s->stream);
}

static void record_copies_back(const call_layout *c) {
    for (int buffer = c->first_state; buffer < c->first_output; buffer++) {
        if (c->s->places.items[buffer] != COPIED || !port_at(c, buffer)->assigned) continue;
        pli_tensor state = tensor_at(c, buffer);
        record_copy(c->s, state.data, c->own->addresses[buffer], bytes_of(&state));
    }
}

static void copy_to_caller(const call_layout *c) {
    for (int buffer = c->first_state; buffer < c->end; buffer++) {
        int place = c->s->places.items[buffer];
        if (place != SENT_AND_RETURNED && place != RETURNED) continue;
        pli_tensor tensor = tensor_at(c, buffer);
        ptrdiff_t offset = (char *)c->own->addresses[buffer] - c->s->ports.device.start;
        if (bytes_of(&tensor))
            memcpy(tensor.data, c->s->ports.host + offset, (size_t)bytes_of(&tensor));
    }
}

/* ---- The call ---- */

/* Hashes the sizes, the addresses and the plan, which together determine a call's launches. */
static XXH128_hash_t hash_tables(const pli_program *plan, const frame *own) {
    const routine *code = &plan->main;
    size_t buffers = (size_t)first_temporary(code) + (size_t)code->temporary_offsets.count;
    XXH128_hash_t parts[] = {
        XXH3_128bits(own->slots, (size_t)formulas_slot_count(&code->formulas) * sizeof(int64_t)),
        XXH3_128bits(own->addresses, buffers * sizeof(void *)),
        {plan->identity, 0}};
    return XXH3_128bits(parts, sizeof parts);
}

static pli_status launch_thunks(call_stack *stack, const call_layout *c) {
    cuda_session *s = c->s;
    XXH128_hash_t tables = hash_tables(s->plan, c->own);
    bool may_repeat = !profile_is_on() && c->begin[COPIED] == c->begin[IN_PLACE];
    if (may_repeat && XXH128_isEqual(tables, s->whole_call)) return submit_launches(s, true);
    if (s->was_submitted) discard_launches(s);
    s->whole_call = (XXH128_hash_t){0};
    s->has_looped = false;
    TRY(run(stack, c->own, &s->plan->main));
    record_copies_back(c);
    TRY(submit_launches(s, false));
    if (may_repeat && !s->has_looped && !s->outgrown.count) s->whole_call = tables;
    return PLI_OK;
}

static pli_status check_sizes_are_on_host(const call_operands *operands) {
    const routine *code = &operands->plan->main;
    for (int i = 0; i < code->inputs.count; i++)
        if (code->inputs.items[i].symbol != NO_SLOT &&
            cuda_locate(operands->inputs[i].data) != ON_HOST)
            return FAIL(PLI_ERROR_ARGUMENT, "%s: a size must be in the host's memory",
                        code->inputs.items[i].name);
    return PLI_OK;
}

static pli_status call_in_context(call_stack *stack, cuda_session *s,
                                  const call_operands *operands) {
    const routine *code = &operands->plan->main;
    call_layout c = {s,
                     operands,
                     stack->frames,
                     code->inputs.count,
                     code->inputs.count + code->states.count,
                     .end = first_temporary(code)};
    if (!s->stream) TRY(DRIVER(cuStreamCreate, &s->stream, CU_STREAM_NON_BLOCKING));
    if (!s->caller_ready) TRY(DRIVER(cuEventCreate, &s->caller_ready, CU_EVENT_DISABLE_TIMING));
    TRY(check_sizes_are_on_host(operands));
    TRY(entry_bind(operands->plan, operands->inputs, operands->states, c.own->slots));
    TRY(choose_places(&c));
    TRY(upload_operands(&c));
    if (c.uses_callers_memory) {
        TRY(DRIVER(cuEventRecord, s->caller_ready, s->caller_stream));
        TRY(DRIVER(cuStreamWaitEvent, s->stream, s->caller_ready, 0));
    }
    TRY(launch_thunks(stack, &c));
    TRY(await_launches(s, (size_t)c.begin[SENT_AND_RETURNED], (size_t)c.begin[COPIED],
                       stack->writes_state));
    copy_to_caller(&c);
    return PLI_OK;
}

static pli_status call(call_stack *stack, const call_operands *operands) {
    cuda_session *s;
    TRY(session_of(stack, &s));
    TRY(cuda_enter());
    s->plan = operands->plan;
    stack->cpu.isa = NULL;
    pli_status status = call_in_context(stack, s, operands);
    if (status != PLI_OK) {
        if (s->stream) driver.cuStreamSynchronize(s->stream);
        discard_launches(s);
        session_free_outgrown(s);
    }
    cuda_leave();
    return status;
}

const device cuda_device = {.id = PLI_DEVICE_CUDA,
                            .allocate = cuda_store_allocate,
                            .release = cuda_store_release,
                            .copy = cuda_store_copy,
                            .holds = cuda_store_holds,
                            .call = call,
                            .place = place,
                            .run = run,
                            .read = read_for_loop,
                            .fill = fill};
