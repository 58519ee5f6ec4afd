# Random numbers in a program. A generator that is an argument gives each call one key, and each
# draw derives a key of its own from that.

mutable struct TracedRNG <: AbstractRNG
    const trace::Trace
    const key::Value
    draws::Int
end

watched_fields(::TracedRNG) = ()
Base.copy(rng::TracedRNG) = TracedRNG(rng.trace, rng.key, rng.draws)
Base.show(io::IO, ::TracedRNG) = print(io, "TracedRNG()")

function next_key(rng::AbstractRNG)::Value
    rng isa TracedRNG ||
        throw(TraceError("the generator must be an argument, or in the model's state"))
    check_current(rng.trace)
    rng.trace.broadcasting &&
        throw(TraceError("a broadcast function cannot draw numbers; draw a whole array first"))
    key = C.pli_random_bits(rng.key, int(rng.draws += 1))
    for block in rng.trace.blocks
        block.index == C_NULL || (key = C.pli_random_bits(key, block.index))
    end
    return key
end

function draw(op::Function, rng::TracedRNG, type::Type, dims::Tuple)::Value
    shape = shape_values(new_dims(dims))
    return cast(type, op(next_key(rng), int(0), length(shape), shape))
end

for (name, op) in ((:rand, C.pli_random_uniform), (:randn, C.pli_random_normal))
    for type in (Float32, Float64), prefix in (type === Float64 ? (false, true) : (true,))
        head = prefix ? Any[:(rng::TracedRNG), :(::Type{$type})] : Any[:(rng::TracedRNG)]
        @eval Random.$name($(head...)) = number(draw($op, rng, $type, ()))
        @eval Random.$name($(head...), n::Integer, dims::Integer...) =
            array(draw($op, rng, $type, (n, dims...)))
        for shape in (prefix || name === :randn ? (Dims, SymbolicDims) : ())
            @eval Random.$name($(head...), dims::$shape) = array(draw($op, rng, $type, dims))
        end
    end
end

# Every other way of drawing comes to one of these.
Random.rng_native_52(::TracedRNG) = UInt64
Random.rand(::TracedRNG, ::Random.SamplerType{<:PlainInteger}) =
    throw(TraceError("a traced generator has only `rand` and `randn` of Float32 and Float64"))
