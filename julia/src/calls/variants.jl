# The traces of a function, each with the calls that it is valid for. Traces whose graphs are the
# same share one program.

const MAX_VARIANTS = 64
const SOURCE = dirname(@__DIR__)

mutable struct Variant
    const signature::Vector{Any}
    const graph::Handle  # kept so that guards can be evaluated
    const trace::Trace
    const text::String
    const outside::Outside
    const results::Any
    const program::Handle
    world::UInt  # defining a method begins a new one; 0 if each call must be traced
end

function broken_guard(variant::Variant, symbols::Vector{Int64})::Union{Nothing,Int}
    is_broken(guard::Guard) = evaluate(guard.size, symbols) !== guard.expected
    return GC.@preserve variant findfirst(is_broken, variant.trace.guards)
end

is_candidate(variant::Variant, arguments::Arguments)::Bool =
    same_items(variant.signature, arguments.signature) &&
        broken_guard(variant, arguments.symbols) === nothing

function users_line(backtrace::Vector)::String
    for frame in stacktrace(backtrace)
        # Base's files have relative paths, and an interpreted frame has no module.
        file, scope = string(frame.file), parentmodule(frame)
        outside = isabspath(file) && !any(own -> startswith(file, own), (SOURCE, Sys.STDLIB))
        (scope === nothing ? outside : is_users(scope)) && return "$(basename(file)):$(frame.line)"
    end
    return "it"
end

"Why a variant with the call's signature is not valid for it, unless methods have been redefined."
function reason_against(variant::Variant, arguments::Arguments)::Union{Nothing,String}
    broken = broken_guard(variant, arguments.symbols)
    if broken === nothing
        changed = first_change(variant.outside)
        return changed === nothing ? nothing :
            "$changed has changed; pass what changes as an argument"
    end
    guard = variant.trace.guards[broken]
    text = GC.@preserve variant unsafe_string(C.pli_size_text(guard.size))
    assumed = C.pli_dtype_of(guard.size) != C.PLI_BOOL ? "$text == $(guard.expected)" :
        guard.expected == 1 ? text : "!($text)"
    return "$(users_line(guard.backtrace)) assumed $assumed"
end

function warn_of_compiling(name, variants::Vector{Variant}, arguments::Arguments)::Nothing
    latest = findlast(variant -> same_items(variant.signature, arguments.signature), variants)
    reason = latest === nothing ? nothing : reason_against(variants[latest], arguments)
    reason === nothing || @warn "$name compiles again: $reason"
    return nothing
end

"""
The variant for a call. If none is valid, `build(trace)` traces one and gives its results, and
unless its graph is known, `compile(trace)` gives its program. `roots` are what `build` can read
besides the arguments, and the first is the user's function.
"""
function variant_for!(
    variants::Vector{Variant}, arguments::Arguments, roots::Vector{Any}, build::Function,
    compile::Function,
)::Variant
    world = Base.tls_world_age()
    found = findlast(variants) do variant
        variant.world == world && is_candidate(variant, arguments) &&
            first_change(variant.outside) === nothing
    end
    found === nothing || return last(push!(variants, popat!(variants, found)))

    outside = Outside(Any[roots; with_role(arguments, STATIC)])
    graph = Handle(C.pli_graph_new(), C.pli_graph_free)
    trace = Trace(; graph=graph.pointer)
    results = GC.@preserve graph with_trace(() -> build(trace), trace)
    effect = side_effect(outside)
    if effect !== nothing
        arguments.in_step &&
            throw(TraceError("an objective cannot change $effect; use the model's state"))
        world = UInt(0)
    end
    text = take_text(C.pli_graph_print(graph))
    twin = findlast(variant -> variant.text == text, variants)
    twin === nothing && warn_of_compiling(roots[1], variants, arguments)
    program = twin === nothing ? GC.@preserve(graph, compile(trace)) : variants[twin].program

    # One that differs only in what it read from outside is stale, and holds copies of that.
    filter!(variants) do old
        old.text != text || (old.world == world != 0 && first_change(old.outside) === nothing &&
            (isempty(trace.constants) || same_items(old.signature, arguments.signature)))
    end
    length(variants) < MAX_VARIANTS || popfirst!(variants)
    variant = Variant(arguments.signature, graph, trace, text, outside, results, program, world)
    push!(variants, variant)
    return variant
end
