# Training steps. The library builds the gradients and the update around the traced objective.

"""
    AutoPliant(; per_shape=false, bucket=nothing)

Chooses the program for a step. By default one program serves batches of all sizes. With
`per_shape`, each size has its own, in which sizes are plain `Int`s. With a `bucket`, any key of
yours, the same holds, and a batch whose sizes are not those of the key's first batch is refused.
"""
Base.@kwdef struct AutoPliant
    per_shape::Bool = false
    bucket::Any = nothing
end

"""
The generators of a model's state draw from the train state's seed and step, which a checkpoint
keeps.
"""
function state_stand_ins(trace::Trace, leaves::Vector{Any})::Vector{Any}
    key =
        trace.step == C_NULL ? C.pli_state(trace.graph, "pliant/key", "i64") :
        C.pli_step_batch_key(trace.step)
    stand_in(i::Int, x) =
        x isa Stored ? declare_state(x) :
        x isa StoredNumber ? number(declare_state(x.array).value) :
        x isa AbstractRNG ? TracedRNG(trace, C.pli_random_bits(key, int(i)), 0) : x
    return Any[stand_in(i, x) for (i, x) in enumerate(leaves)]
end

"""
Gives a value to the step with `in_step`. In a graph of its own, the value only becomes part of the
text.
"""
hand_over(in_step::Function, trace::Trace, name::String, value::Value) =
    trace.step == C_NULL ? C.pli_output(trace.graph, name, value) : in_step(trace.step, value)

function update_states(trace::Trace, ts::TrainState, st, next)::Nothing
    news = leaves_like(st, next, "the model's state")
    for (held, old, new) in zip(flatten(ts.state_tree)[1], flatten(st)[1], news)
        new === old && continue
        # A Bool is compiled in, so its value must stay too.
        expect_same_type("the model's state", map(old isa Bool ? Val : identity, (old, new))...)
        held isa Union{Stored,StoredNumber} || continue
        name = held isa Stored ? held.name : held.array.name
        hand_over((step, x) -> C.pli_step_update(step, name, x), trace, name, tensor_value(new))
    end
end

"Traces an objective, and gives its loss and the tree of its statistics."
function trace_objective(
    trace::Trace, ts::TrainState, arguments::Arguments, objective, training::Bool
)
    stand_ins = declare(trace, arguments, "data")
    ps = map_leaves(x -> x isa Stored ? declare_state(x) : x, ts.parameters)
    states = training ? ts.state_tree : testmode(ts.state_tree)
    st = with_leaves(states, state_stand_ins(trace, flatten(states)[1]))
    result = objective(ts.model, ps, st, with_leaves(arguments.tree, stand_ins))
    result isa Tuple{Union{Real,Tuple{Real,Real}},Any,Any} ||
        throw(
            TraceError("an objective must return `(loss, st, stats)`, with a number for the loss")
        )
    loss, count = result[1] isa Tuple ? result[1] : (result[1], 1)
    type = float(plain_type(loss))
    hand_over(C.pli_step_set_targets, trace, "targets", tensor_value(count))
    update_states(trace, ts, st, result[2])
    hand_over(Returns(nothing), trace, "loss", as(type, loss))
    return (; loss=built(as(type, loss)), type, stats=result_tree(trace, stand_ins, result[3]))
end

# ---- The library's call for a loss function ----

mutable struct LossRequest
    build::Any
    error::Any
end

const REQUEST = LossRequest(nothing, nothing)  # of the step that holds LOCK

# An exception must not unwind through C, so it waits until the library has returned.
function build_loss(step::Ptr{Cvoid}, ::Ptr{Cvoid})::Value
    try
        trace = Trace(; graph=C.pli_step_graph(step), step)
        return with_trace(() -> REQUEST.build(trace), trace).loss
    catch error
        REQUEST.error = error
        return C_NULL
    end
end

new_objective(::Trace)::Handle =
    Handle(
        C.pli_objective_new(@cfunction(build_loss, Value, (Ptr{Cvoid}, Ptr{Cvoid})), C_NULL),
        C.pli_objective_free
    )

function call_step(
    call::Function, ts::TrainState, variant::Variant, arguments::Arguments, build::Function
)
    result, names = options(C.pli_step_result), variant.trace.inputs
    with_tensors([arguments.inputs; variant.trace.constants]) do tensors
        fields = C.pli_field[
            C.pli_field(pointer(name), tensor) for (name, tensor) in zip(names, tensors)
        ]
        batch = options(C.pli_batch, :field_count => length(fields), :fields => pointer(fields))
        REQUEST.build, REQUEST.error = build, nothing
        try
            status =
                GC.@preserve names fields call(ts.cache, ts.handle, variant.program, batch, result)
            REQUEST.error === nothing ? check(status) : throw(REQUEST.error)
        finally
            REQUEST.build, REQUEST.error = nothing, nothing
        end
    end
    return result[]::C.pli_step_result
end

function check_bucket(ts::TrainState, bucket, sizes::Vector{Any})::Nothing
    first = get(ts.buckets, bucket, sizes)
    first == sizes || throw(DimensionMismatch(
        "the bucket $(repr(bucket)) is for sizes $(join(first, ", ")), not $(join(sizes, ", "))"
    ))
    return nothing
end

function note_outcome(ts::TrainState, result::C.pli_step_result)::Nothing
    ts.store.version += 1
    if result.outcome == C.PLI_STEP_NOT_FINITE
        @warn "The loss or a gradient is not finite, so this step makes no update"
    end
    return nothing
end

function run_step(call::Function, backend::AutoPliant, objective, data, ts::TrainState)
    tracing() && throw(TraceError("a training step cannot be part of a compiled function"))
    training = call !== C.pli_evaluate_loss
    arguments = Arguments(data; fixed=backend.per_shape || backend.bucket !== nothing, in_step=true)
    push!(arguments.signature, objective, training)
    sizes = Any[size(x) for x in with_role(arguments, ARRAY)]
    build(trace::Trace) = trace_objective(trace, ts, arguments, objective, training)
    return exclusively() do
        check_bucket(ts, backend.bucket, sizes)
        variant = variant_for!(
            ts.variants, arguments, Any[objective, ts.model, ts.state_tree], build, new_objective
        )
        result = call_step(call, ts, variant, arguments, build)
        fields = unsafe_wrap(Array, result.statistics, result.statistic_count)
        outputs = GC.@preserve ts Any[array_of(field.tensor) for field in fields]
        backend.bucket === nothing || (ts.buckets[backend.bucket] = sizes)
        training && note_outcome(ts, result)
        variant.results.type(result.loss), fill_in(variant.results.stats, arguments, outputs)
    end
end

"""
    grads, loss, stats, ts = single_train_step!(AutoPliant(), objective, data, ts)

One update. `objective(model, ps, st, data)` returns `(loss, st, stats)`. The loss is a number, or
`(sum, count)` to give each target the same weight over all micro-batches of the step. `grads` shows
the train state's own gradients, so the next step changes it.
"""
single_train_step!(backend::AutoPliant, objective, data, ts::TrainState) =
    (ts.gradients, run_step(C.pli_train_step, backend, objective, data, ts)..., ts)

"""
    grads, loss, stats, ts = accumulate_gradients!(AutoPliant(), objective, data, ts)

Adds a micro-batch to the step in progress, which `single_train_step!` or `apply_gradients!` ends.
The loss and the gradients are the means over the step so far.
"""
accumulate_gradients!(backend::AutoPliant, objective, data, ts::TrainState) =
    (ts.gradients, run_step(C.pli_compute_gradients, backend, objective, data, ts)..., ts)

"`apply_gradients!(ts)` ends the step in progress with an update."
apply_gradients!(ts::TrainState)::TrainState = exclusively() do
    result = options(C.pli_step_result)
    check(C.pli_apply_gradients(ts.cache, ts.handle, result))
    note_outcome(ts, result[])
    ts
end

"""
`loss, stats = evaluate_loss(AutoPliant(), objective, data, ts)` runs in test mode, and changes
nothing.
"""
evaluate_loss(backend::AutoPliant, objective, data, ts::TrainState) =
    run_step(C.pli_evaluate_loss, backend, objective, data, ts)
