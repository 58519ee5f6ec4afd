# Broadcasting. The function is called once, on numbers that stand for whole arrays, and the
# library fuses the loops. With the axes reversed, its rule for shapes is Julia's.

struct TracedStyle <: Broadcast.AbstractArrayStyle{Any} end

Broadcast.BroadcastStyle(::Type{<:Union{Traced,Symbolic}}) = TracedStyle()

dim_at(dims::Vector{Dim}, d::Int)::Dim = d <= length(dims) ? dims[d] : 1

# Sizes that depend on a loop's index are taken to be equal, which the program then checks.
are_equal(a::Dim, b::Dim)::Bool = decide(same_size(a, b)) !== false

function broadcast_dims(arrays::Vector{Any})::Vector{Dim}
    dims = Dim[]
    for x in arrays, (d, n) in enumerate(x.dims::Vector{Dim})
        d > length(dims) && push!(dims, 1)
        n === 1 && continue
        if dims[d] === 1 || (are_equal(dims[d], n) ? n isa Int : are_equal(dims[d], 1))
            dims[d] = n
        end
    end
    return dims
end

"The value of `x`, with a literal 1 for each dimension that must stretch to `dims`."
function stretchable(x::Traced, dims::Vector{Dim})::Value
    value, rank = value_of(x), length(x.dims)
    for (d, n) in enumerate(x.dims)
        (n === 1 || are_equal(n, dim_at(dims, d))) && continue
        if !are_equal(n, 1)
            from, to = shape_text(x.dims), shape_text(dims)
            throw(DimensionMismatch("an array of size $from cannot be broadcast to $to"))
        end
        value = C.pli_narrow(value, rank - d, int(0), int(1))
    end
    for _ in (length(dims) + 1):rank
        value = C.pli_squeeze(value, 0)
    end
    return value
end

broadcast_to(x, dims::Vector{Dim})::Value =
    expanded(x isa AbstractArray ? stretchable(traced(x), dims) : tensor_value(x), dims)

function operand(x)
    x = Broadcast.materialize(x)
    x isa Tuple && return traced(collect(x))
    x isa AbstractArray && (ndims(x) > 0 || x isa Traced) && return traced(x)
    return x isa Union{Ref,AbstractArray} ? Ref{Any}(x[]) : x
end

function broadcast_traced(f, given::Vector{Any})
    trace = current()
    operands = Any[operand(x) for x in given]
    arrays = Any[x for x in operands if x isa Traced]
    dims = broadcast_dims(arrays)
    elements = Any[]
    for x in operands
        x isa TracedNumber && !isempty(dims) && tensor_value(x)
        push!(
            elements, x isa Traced ? number(stretchable(x, dims)) : as_number(x isa Ref ? x[] : x)
        )
    end
    if isempty(dims)
        result = f(elements...)
        return result isa TracedNumber ? size_or_number(value_of(result)) : result
    end
    outer, trace.broadcasting = trace.broadcasting, true
    result = try
        f(elements...)
    finally
        trace.broadcasting = outer
    end
    result isa Real ||
        throw(TraceError("a function that is broadcast or mapped must give a number"))
    return array(expanded(value_of(result), dims))
end

function Broadcast.broadcasted(::TracedStyle, f, arguments...)
    given = collect(Any, arguments)
    if any(x -> x isa Tuple, given) && !any(
        x -> x isa Union{AbstractArray,Broadcast.Broadcasted}, given
    )
        return Broadcast.materialize(Broadcast.Broadcasted(Broadcast.Style{Tuple}(), f, arguments))
    end
    return broadcast_traced(f, given)
end

function expect_same_dims(a::Vector{Dim}, b::Vector{Dim})::Nothing
    for d in 1:max(length(a), length(b))
        expect(same_size(dim_at(a, d), dim_at(b, d))) do
            DimensionMismatch("the sizes $(shape_text(a)) and $(shape_text(b)) must be equal")
        end
    end
end

function elementwise(f, arrays::Vector{Any})
    arrays = Any[traced(x) for x in arrays]
    foreach(x -> expect_same_dims(arrays[1].dims, x.dims), arrays[2:end])
    return broadcast_traced(f, arrays)
end

Base.map(f, x::Traced, others::AbstractArray...) = elementwise(f, Any[x, others...])

const PlainArray{N} = Union{
    StridedArray{<:PlainNumber,N},BitArray{N},Stored{<:Any,N},PermutedDimsArray{<:PlainNumber,N}
}
const PlainVector = Union{PlainArray{1},AbstractRange{<:PlainNumber}}
const PlainMatrix = Union{PlainArray{2},LinearAlgebra.AdjOrTrans{<:PlainNumber,<:PlainArray{2}}}
const PlainCovector = LinearAlgebra.AdjOrTrans{<:PlainNumber,<:PlainArray{1}}
const Plain = Union{PlainArray,PlainVector,PlainMatrix,PlainCovector}

for (left, right) in ((Traced, Traced), (Traced, Plain), (Plain, Traced))
    @eval Base.:+(a::$left, b::$right) = elementwise(+, Any[a, b])
    @eval Base.:-(a::$left, b::$right) = elementwise(-, Any[a, b])
    @eval function Base.:(==)(a::$left, b::$right)
        ndims(a) == ndims(b) && all(map(==, size(a), size(b))) || return false
        return all(a .== b)
    end
end

# ---- Writing ----

function write!(x::Traced, value::Value)
    value_of(x)
    x.read_only && throw(TraceError("cannot write to an argument or a view; `copy` it"))
    x.block === innermost_block(x.trace) && !x.trace.broadcasting ||
        throw(TraceError("a loop's body or a branch cannot write to an array from outside it"))
    x.value = built(reshaped(converted(eltype(x), value), x.dims))
    return x
end

for source in (Any, Broadcast.Broadcasted{<:Any})
    @eval Broadcast.materialize!(x::Traced, source::$source) =
        write!(x, broadcast_to(Broadcast.materialize(source), x.dims))
end

Broadcast.materialize!(::Plain, ::Traced) =
    throw(TraceError("a plain array cannot take traced values; make it with `similar` or `traced`"))

Base.fill!(x::Traced, item) = write!(x, broadcast_to(item, x.dims))
