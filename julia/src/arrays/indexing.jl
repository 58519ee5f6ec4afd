# Indexing from 1, where each index selects along its own dimension.

"The first element, the step and the length of a range, or `nothing` for any other index."
function range_parts(index)::Union{Nothing,Tuple{Dim,Int,Dim}}
    index isa Traced && index.range !== nothing && return (index.range..., length(index))
    index isa OrdinalRange{Int,Int} && return (first(index), step(index), length(index))
    return nothing
end

function example_index(index)
    parts = range_parts(index)
    parts === nothing && return example_of(index)
    first, step, count = map(example_of, parts)
    first isa Int && count isa Int || return "?"
    return step == 1 ? range(first; length=count) : range(first; step, length=count)
end

"The array and its indices, with one index for each dimension, and no mask among them."
function normalized(x::Traced, given::Tuple)::Tuple{Value,Vector{Dim},Vector{Any}}
    indices = Any[]
    for index in given
        index isa CartesianIndex ? push!(indices, Tuple(index)...) : push!(indices, index)
    end
    count = length(indices)
    dims = count == 1 ? Dim[length(x)] : Dim[dim_at(x.dims, d) for d in 1:count]
    failure = () -> BoundsError(x, (Any[example_index(index) for index in indices]...,))
    for d in (count + 1):(count == 1 ? 0 : ndims(x))
        expect(failure, same_size(x.dims[d], 1))
    end
    for (d, index) in enumerate(indices)
        indices[d] = checked_index(failure, index, dims[d], count == 1 ? x.dims : dims[d:d])
    end
    return reshaped(value_of(x), dims), dims, indices
end

function checked_index(failure::Function, index, n::Dim, mask_dims::Vector{Dim})
    index isa Colon && return index
    type = index isa AbstractArray ? eltype(index) : plain_type(index)
    if type === Bool && index isa AbstractArray
        index isa Traced &&
            throw(TraceError("a traced mask gives a size that depends on data; use `ifelse.`"))
        for (d, m) in enumerate(ndims(index) == 1 ? Dim[n] : mask_dims)
            expect(failure, same_size(size(index, d), m))
        end
        return checked_index(failure, findall(vec(index)), n, mask_dims)
    end
    index isa AbstractArray && type <: Symbolic &&
        return checked_index(failure, traced(index), n, mask_dims)
    type <: Integer && type !== Bool ||
        throw(ArgumentError("invalid index of type $(typeof(index))"))
    parts = index isa Integer ? (as_dim(index), 1, 1) : range_parts(index)
    if parts !== nothing
        first, step, count = parts
        last = first + step * (count - 1)
        low, high = step > 0 ? (first, last) : (last, first)
        expect(failure, C.pli_or(same_size(count, 0), C.pli_and(at_most(1, low), at_most(high, n))))
    elseif index isa Union{Traced,TracedNumber}
        C.pli_check(cast(Int, value_of(index)), int(1), value_of(n + 1), "BoundsError: index")
    elseif !isempty(index)
        expect(failure, C.pli_and(at_most(1, Int(minimum(index))), at_most(Int(maximum(index)), n)))
    end
    return index
end

from_zero(index::Value)::Value = C.pli_sub(cast(Int, index), int(1))

function select(value::Value, axis::Int, index)::Value
    index isa Colon && return value
    parts = index isa Integer ? (as_dim(index), 1, 1) : range_parts(index)
    if parts === nothing || parts[2] != 1
        return C.pli_gather(value, axis, from_zero(tensor_value(index)))
    end
    value = C.pli_narrow(value, axis, value_of(parts[1] - 1), value_of(parts[3]))
    return index isa Integer ? C.pli_squeeze(value, axis) : value
end

function selection(x::Traced, given::Tuple)::Value
    value, _, indices = normalized(x, given)
    if any(is_element, indices) && all(index -> index isa Real, indices)
        return C.pli_gather_nd(
            value, length(indices), Value[from_zero(value_of(i)) for i in reverse(indices)]
        )
    end
    for (d, index) in enumerate(indices)
        value = select(value, length(indices) - d, index)
    end
    return value
end

function Base.getindex(x::Traced, given...)
    if x.range !== nothing && given isa Tuple{Dim}
        normalized(x, given)
        return x.range[1] + x.range[2] * (given[1] - 1)
    end
    value = selection(x, given)
    return all(index -> index isa Union{Real,CartesianIndex}, given) ? number(value) : array(value)
end

Base.view(x::Traced, given...) = alias(selection(x, given), x)
Base.selectdim(x::Traced, d::Integer, index) =
    view(x, Any[i == d ? index : (:) for i in 1:max(ndims(x), checked_dim(d))]...)

# A table from outside may be indexed with traced ids.
const TracedIndex = Union{Traced,TracedNumber}
const Table = Union{Array{<:PlainNumber},BitArray,Stored}

Base.getindex(x::Table, i::TracedIndex, rest...) = traced(x)[i, rest...]
Base.getindex(x::Table, i::Union{Colon,Int,UnitRange{Int}}, j::TracedIndex, rest...) =
    traced(x)[i, j, rest...]

# ---- Writing ----

"The left side of `x[indices...] .= source`."
struct Selected
    array::Traced
    indices::Tuple
end

"Writes `source(dims)` to the selection, whose size is `dims`."
function scatter!(source::Function, x::Traced, given::Tuple)
    value, dims, indices = normalized(x, given)
    selected, positions = Dim[], Value[]
    for (index, n) in zip(indices, dims)
        position = index isa Colon ? range_value(0, 1, n) : from_zero(tensor_value(index))
        own = array(position).dims
        pushfirst!(positions, reshaped(position, Dim[fill(1, length(selected)); own]))
        append!(selected, own)
    end
    updates = converted(eltype(x), source(selected))
    return write!(x, C.pli_scatter_nd(value, length(positions), positions, updates))
end

function Base.setindex!(x::Traced, source, given...)
    return scatter!(x, given) do dims
        if !(source isa AbstractArray)
            isempty(dims) || throw(ArgumentError("to write one number to many places, use `.=`"))
            return tensor_value(source)
        end
        ours, theirs = filter(n -> n !== 1, dims), filter(n -> n !== 1, traced(source).dims)
        if length(ours) == length(theirs)
            expect_same_dims(theirs, ours)
        elseif ndims(source) == 1
            expect_same_dims(Dim[length(source)], Dim[product(dims)])
        else
            expect_same_dims(
                filter(n -> !are_equal(n, 1), theirs), filter(n -> !are_equal(n, 1), ours)
            )
        end
        return reshaped(value_of(source), dims)
    end
end

Base.dotview(x::Traced, given...) = Selected(x, given)

for source in (Any, Broadcast.Broadcasted{<:Any})
    @eval function Broadcast.materialize!(target::Selected, source::$source)
        x, given, items = target.array, target.indices, Broadcast.materialize(source)
        if given isa Tuple{Traced{Bool}} && items isa Real
            expect_same_dims(x.dims, given[1].dims)
            return x .= ifelse.(given[1], eltype(x)(items), x)
        end
        return scatter!(dims -> broadcast_to(items, dims), x, given)
    end
end
