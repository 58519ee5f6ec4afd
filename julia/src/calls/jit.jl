# Compiled functions.

struct Compiled <: Function
    f::Any
    variants::Vector{Variant}
end

watched_fields(::Compiled) = (:f,)
Base.show(io::IO, compiled::Compiled) = print(io, "jit(", compiled.f, ")")
Base.show(io::IO, ::MIME"text/plain", compiled::Compiled) = show(io, compiled)

"""
    jit(f)

A function that gives what `f` does, from a program that is compiled at the first call and then
serves every size. Arrays, numbers and random generators among the arguments, at any depth of
tuples, named tuples, vectors and dictionaries, may differ in each call. All else is compiled in.
"""
jit(f) = Compiled(f, Variant[])

const RUNNER = Ref{Union{Nothing,Handle}}(nothing)

function runner()::Handle
    RUNNER[] === nothing && (RUNNER[] = Handle(C.pli_runner_new(C_NULL), C.pli_runner_free))
    return RUNNER[]
end

# Precompiling the package runs programs, and should not need a C compiler for that.
const BACKEND = Ref{Cint}(C.PLI_BACKEND_NATIVE)

compile_options() = options(C.pli_compile_options, :backend => BACKEND[])
compile_program(trace::Trace)::Handle =
    Handle(C.pli_compile(trace.graph, compile_options()), C.pli_program_free)

function run_program(
    variant::Variant, arguments::Arguments, inputs::Vector{C.pli_tensor}
)::Vector{Any}
    outputs = Vector{C.pli_tensor}(undef, variant.trace.outputs)
    ports = (runner(), variant.program, length(inputs), inputs, length(outputs), outputs)
    if variant.trace.cached_tokens == C_NULL
        check(C.pli_run(ports...))
    else
        tokens = GC.@preserve variant evaluate(variant.trace.cached_tokens, arguments.symbols)
        call = options(C.pli_kv_call, :tokens => max(something(tokens, 0), 0))
        check(C.pli_kv_cache_run(only(with_role(arguments, CACHE)).handle, call, ports...))
    end
    return take_arrays(outputs)
end

function run_variant(variant::Variant, arguments::Arguments)::Vector{Any}
    try
        foreach(store -> check(C.pli_runner_attach(runner(), store)), arguments.stores)
        return with_tensors(
            inputs -> run_program(variant, arguments, inputs),
            [arguments.inputs; variant.trace.constants]
        )
    finally
        foreach(store -> C.pli_runner_detach(runner(), store.pointer), arguments.stores)
    end
end

function call_compiled(compiled::Compiled, arguments::Arguments)
    function build(trace::Trace)
        stand_ins = declare(trace, arguments, "arg")
        positional..., keywords = with_leaves(arguments.tree, stand_ins)
        return result_tree(trace, stand_ins, compiled.f(positional...; keywords...))
    end
    return exclusively() do
        variant =
            variant_for!(compiled.variants, arguments, Any[compiled.f], build, compile_program)
        fill_in(variant.results, arguments, run_variant(variant, arguments))
    end
end

function (compiled::Compiled)(positional...; keywords...)
    tracing() && return compiled.f(positional...; keywords...)
    return call_compiled(compiled, Arguments((positional..., NamedTuple(keywords))))
end

const EAGER = IdDict{DataType,Compiled}()

"Runs one of Pliant's functions on plain arrays, as a small program of its own."
function eagerly(f::Function, arguments...)
    compiled =
        exclusively(() -> get!(() -> jit((f, arguments...) -> f(arguments...)), EAGER, typeof(f)))
    return compiled(f, arguments...)
end
