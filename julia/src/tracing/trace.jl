# A trace builds one graph for all sizes while it follows one example call. Where Julia needs an
# actual size, it gets the example's, and that becomes a guard.

"A function does something that cannot be compiled. The message says what to write instead."
struct TraceError <: Exception
    message::String
end

Base.showerror(io::IO, error::TraceError) = print(io, "TraceError: ", error.message)

"A `pli_value *`. After an error it is NULL, which the library passes on until `built` sees it."
const Value = Ptr{Cvoid}

struct Guard
    size::Value
    expected::Int
    backtrace::Vector
end

"A loop's body, with its index and bound, or a branch, where the index is NULL."
mutable struct Block
    const index::Value
    const bound::Value
end

Base.@kwdef mutable struct Trace
    const graph::Ptr{Cvoid}
    const step::Ptr{Cvoid} = C_NULL  # if the graph belongs to a training step
    const symbols::Vector{Int64} = Int64[]  # in the example, in the order of declaration
    const guards::Vector{Guard} = Guard[]
    const guarded::Set{Value} = Set{Value}()
    const inputs::Vector{String} = String[]
    const constants::Vector{Any} = Any[]  # copies of arrays from outside: the last inputs
    const known_constants::IdDict{Any,Any} = IdDict{Any,Any}()
    const blocks::Vector{Block} = Block[]
    outputs::Int = 0
    broadcasting::Bool = false
    cached_tokens::Value = C_NULL  # the most that a call appends to a row of the caller's KV cache
end

watched_fields(::Trace) = ()

tracing()::Bool = get(task_local_storage(), :pliant_trace, nothing) !== nothing

function current()::Trace
    tracing() ||
        throw(TraceError("this works only in a function that Pliant compiles, on its task"))
    return task_local_storage(:pliant_trace)
end

graph()::Ptr{Cvoid} = current().graph
innermost_block(trace::Trace) = isempty(trace.blocks) ? nothing : trace.blocks[end]
is_current(trace::Trace)::Bool = tracing() && current() === trace

function check_current(trace::Trace)::Nothing
    is_current(trace) && return
    throw(TraceError("a traced value was used outside the call, or the task, that made it"))
end

function with_trace(f::Function, trace::Trace)
    try
        return task_local_storage(f, :pliant_trace, trace)
    catch error
        error isa TypeError && error.got isa Union{TracedNumber,Size} || rethrow()
        advice =
            error.expected === Bool ? "choose a branch; use `ifelse`, `cond` or `while_loop`" :
            "become a plain $(error.expected); for an array to write to, use `similar` or `traced`"
        throw(TraceError("a traced number has no value yet, so it cannot $advice"))
    end
end

function built(value::Value)::Value
    check(C.pli_graph_status(graph()))
    return check(value)
end

function unique_name(trace::Trace, name::String)::String
    name = replace(name, r"[^A-Za-z0-9_]" => "_")
    return last(
        push!(trace.inputs, name in trace.inputs ? "$(name)_$(length(trace.inputs))" : name)
    )
end

function input!(trace::Trace, name::String, type::String)::Value
    trace.step == C_NULL && return built(C.pli_input(trace.graph, name, type))
    return built(C.pli_step_field(trace.step, name, type))
end

"Adds a result, and gives its number."
function output!(trace::Trace, value::Value)::Int
    name = "output$(trace.outputs += 1)"
    if trace.step == C_NULL
        C.pli_output(trace.graph, name, value)
    else
        C.pli_step_statistic(trace.step, name, value)
    end
    built(value)
    return trace.outputs
end

# ---- Sizes ----

function evaluate(size::Value, symbols::Vector{Int64})::Union{Int,Nothing}
    found = Ref{Int64}()
    return C.pli_evaluate_size(size, length(symbols), symbols, found) ? found[] : nothing
end

function constant_size(size::Value)::Union{Int,Nothing}
    found = Ref{Int64}()
    return C.pli_constant_size(size, found) ? found[] : nothing
end

"The example's value of a size, with a guard on it. `nothing` if it depends on a loop's index."
function guarded(size::Value)::Union{Int,Nothing}
    trace = current()
    found = evaluate(built(size), trace.symbols)
    if found !== nothing && constant_size(size) === nothing && !(size in trace.guarded)
        push!(trace.guarded, size)
        push!(trace.guards, Guard(size, found, backtrace()))
    end
    return found
end

"The same for a comparison of sizes, which needs no guard if it can be proved."
function decide(condition::Value)::Union{Bool,Nothing}
    proof = C.pli_prove(built(condition))
    proof == C.PLI_UNKNOWN || return proof == C.PLI_YES
    found = guarded(condition)
    return found === nothing ? nothing : found != 0
end

"""
Throws `failure()` in each call whose sizes break a condition: such a call breaks a guard, and so is
traced again. A loop or a branch may not run, so there the program makes the check.
"""
function expect(failure::Function, condition::Value)::Nothing
    if isempty(current().blocks) || C.pli_prove(condition) != C.PLI_UNKNOWN
        decide(condition) === true || throw(failure())
    else
        C.pli_require(condition, string(nameof(typeof(failure()))))
    end
    return nothing
end

"Refuses each call in which an element of the `Bool` value is true."
refuse_where(fault::Value, message::String)::Nothing =
    C.pli_check(C.pli_cast(fault, C.PLI_I64), int(0), int(1), "$message: its flag")

int(n::Int)::Value = C.pli_int(graph(), n)
