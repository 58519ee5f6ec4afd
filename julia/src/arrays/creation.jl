# Sizes and ranges of traced arrays, and new arrays whose sizes are symbolic.

Base.size(x::Traced) = (x.dims...,)
Base.size(x::Traced, d::Integer) = dim_at(x.dims, checked_dim(d))
Base.length(x::Traced) = product(x.dims)
Base.axes(x::Traced) = (Any[axes(x, d) for d in 1:ndims(x)]...,)
Base.axes(x::Traced, d::Integer) = (n = size(x, d); n isa Int ? Base.OneTo(n) : 1:n)
Base.eachindex(x::Traced) = 1:length(x)
Base.firstindex(::Traced, ::Integer=1) = 1
Base.lastindex(x::Traced) = length(x)
Base.lastindex(x::Traced, d::Integer) = size(x, d)
Base.first(x::Traced) = x[1]
Base.last(x::Traced) = x[end]
Base.isempty(x::Traced) = length(x) == 0

# Iterating unrolls the loop, and so fixes the length.
Base.iterate(x::Traced, i::Int=1) = i > Int(length(x)) ? nothing : (x[i], i + 1)
Base.IteratorSize(::Type{<:Traced{<:Any,1}}) = Base.SizeUnknown()
Base.in(item::Real, x::Traced) = any(x .== item)

function checked_dim(d::Integer)::Int
    d >= 1 || throw(ArgumentError("a dimension is 1 or more, not $d"))
    return Int(d)
end

function product(dims::Vector{Dim})::Dim
    count::Dim = 1
    for n in dims
        count *= n
    end
    return count
end

function symbolic_range(first::Dim, step::Int, last::Dim)
    step == 0 && throw(ArgumentError("step cannot be zero"))
    range = read_only(array(range_value(first, step, max(fld(last - first, step) + 1, 0))))
    range.range = (first, step)
    return range
end

for (left, right) in ((Size, Size), (Size, Int), (Int, Size))
    @eval (::Colon)(first::$left, last::$right) = symbolic_range(first, 1, last)
    @eval (::Colon)(first::$left, step::Dim, last::$right) = symbolic_range(first, Int(step), last)
end

(::Colon)(first::Int, step::Size, last::Int) = first:Int(step):last

function new_dims(dims)::Vector{Dim}
    found = as_dims(dims)
    for n in found
        expect(() -> ArgumentError("invalid array dimensions $(shape_text(found))"), at_most(0, n))
    end
    return found
end

filled(item::Real, dims) = array(expanded(tensor_value(item), new_dims(dims)))

const SymbolicDims =
    Union{(Tuple{fill(Int, i)...,Size,Vararg{Integer}} for i in 0:(C.PLI_MAX_RANK - 1))...}

Base.zeros(::Type{T}, dims::SymbolicDims) where {T} = filled(zero(T), dims)
Base.ones(::Type{T}, dims::SymbolicDims) where {T} = filled(one(T), dims)
Base.falses(dims::SymbolicDims) = filled(false, dims)
Base.trues(dims::SymbolicDims) = filled(true, dims)
Base.fill(item::Union{PlainNumber,Symbolic}, dims::SymbolicDims) = filled(item, dims)
Base.fill(item::TracedNumber, dims::Tuple{Int,Vararg{Int}}) = filled(item, dims)

Base.similar(x::Traced) = similar(x, eltype(x))
Base.similar(x::Traced, ::Type{T}) where {T} = filled(zero(T), x.dims)
Base.similar(::Traced, ::Type{T}, dims::Dims) where {T} = filled(zero(T), dims)
Base.similar(::Traced, ::Type{T}, dims::SymbolicDims) where {T} = filled(zero(T), dims)
Base.similar(x::Traced, dims::SymbolicDims) = similar(x, eltype(x), dims)
Base.similar(x::Traced, n::Integer, dims::Integer...) = filled(zero(eltype(x)), (n, dims...))
Base.similar(::Traced, ::Type{T}, n::Integer, dims::Integer...) where {T} =
    filled(zero(T), (n, dims...))
Base.zero(x::Traced) = similar(x)

function Base.copy(x::Traced)
    result = array(value_of(x))
    result.is_covector = x.is_covector
    return result
end

Base.collect(x::Traced) = array(value_of(x))
Base.float(x::Traced) = eltype(x) <: AbstractFloat ? x : float.(x)
