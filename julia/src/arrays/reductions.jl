# Reductions, running sums and sorting. A dimension that `dims` names stays, with size 1.

function reduced(op::Function, x::Traced, dims)
    dims isa Colon && return number(op(value_of(x), C.PLI_ALL_AXES))
    value = op(C.pli_unsqueeze(value_of(x), 0), 0)  # gives the result's type even with no dims
    for d in named_dims(x, dims)
        value = C.pli_unsqueeze(op(value, ndims(x) - d), ndims(x) - d)
    end
    return array(value)
end

reduced_count(x::Traced, dims)::Dim = product(x.dims[named_dims(x, dims)])

expect_items(x::Traced, dims)::Nothing = expect(at_most(1, reduced_count(x, dims))) do
    ArgumentError("reducing over an empty collection is not allowed")
end

const REDUCERS = IdDict{Any,Function}(
    Base.add_sum => C.pli_sum, (+) => C.pli_sum, Base.mul_prod => C.pli_prod, (*) => C.pli_prod,
    max => C.pli_amax, min => C.pli_amin, (|) => C.pli_amax, (&) => C.pli_amin,
)

# `sum`, `prod`, `maximum`, `minimum` and `reduce` all come here.
function Base.mapreduce(f, op, x::Traced; dims=:, init=Base._InitialValue())
    items = f === identity ? x : f.(x)
    items isa Traced || (items = array(tensor_value(items)))
    haskey(REDUCERS, op) && (eltype(items) === Bool || !(op in (|, &))) ||
        throw(TraceError("a traced array can be reduced with +, *, max, min, & and |, but not $op"))
    has_init = !(init isa Base._InitialValue)
    op in (max, min) && !has_init && expect_items(items, dims)
    has_init && (items = promote_type(plain_type(init), eltype(items)).(items))
    type = typeof(op(one(eltype(items)), one(eltype(items))))
    result = reduced((value, axis) -> cast(type, REDUCERS[op](value, axis)), items, dims)
    has_init || return result
    joined = (op === Base.add_sum ? (+) : op === Base.mul_prod ? (*) : op).(init, result)
    return dims isa Colon ? joined : array(converted(plain_type(init), value_of(joined)))
end

function flags(f, x::Traced)
    found = f === identity ? x : f.(x)
    eltype(found) === Bool || throw(TypeError(:reduce, Bool, zero(eltype(found))))
    return found
end

for (name, op) in ((:any, |), (:all, &), (:count, +))
    @eval Base.$name(x::Traced; dims=:) = mapreduce(identity, $op, flags(identity, x); dims)
    @eval Base.$name(f::Function, x::Traced; dims=:) = mapreduce(identity, $op, flags(f, x); dims)
end

Base.extrema(x::Traced) = (minimum(x), maximum(x))

Statistics.mean(x::Traced; dims=:) = reduced(C.pli_mean, float(x), dims)
Statistics.mean(f, x::Traced; dims=:) = Statistics.mean(f.(x); dims)

function Statistics.var(x::Traced; corrected::Bool=true, mean=nothing, dims=:)
    centre = mean === nothing ? Statistics.mean(x; dims) : mean
    return sum(abs2, x .- centre; dims) ./ max(reduced_count(x, dims) - corrected, 0)
end

Statistics.std(x::Traced; options...) = sqrt.(Statistics.var(x; options...))

function LinearAlgebra.norm(x::Traced, p::Real=2)
    # Squares of Float32 cannot overflow a Float64.
    type, sizes = float(eltype(x)), abs.(Float64.(x))
    p == 2 && return type(sqrt(sum(abs2, sizes)))
    p == Inf && return type(maximum(sizes; init=0.0))
    p >= 1 || throw(TraceError("the norm of a traced array needs p >= 1, not $p"))
    return type(p == 1 ? sum(sizes) : sum(sizes .^ p)^inv(p))
end

function one_dim(x::Traced, dims)::Int
    dims === nothing && ndims(x) != 1 && throw(UndefKeywordError(:dims))
    d = checked_dim(something(dims, 1))
    d <= ndims(x) ||
        throw(ArgumentError("an array of size $(shape_text(x.dims)) has no dimension $d"))
    return d
end

function Base.cumsum(x::Traced; dims::Union{Nothing,Integer}=nothing)
    type = typeof(Base.add_sum(one(eltype(x)), one(eltype(x))))
    return array(cast(type, C.pli_cumsum(value_of(x), ndims(x) - one_dim(x, dims))))
end

function Base.diff(x::Traced; dims::Union{Nothing,Integer}=nothing)
    d = one_dim(x, dims)
    return selectdim(x, d, 2:size(x, d)) .- selectdim(x, d, 1:(size(x, d) - 1))
end

function Base.sort(x::Traced; dims::Union{Nothing,Integer}=nothing, rev::Bool=false)
    axis = ndims(x) - one_dim(x, dims)
    return array(C.pli_gather_along(value_of(x), axis, C.pli_argsort(value_of(x), axis, rev)))
end

from_one(index::Value) = array_or_number(C.pli_add(index, int(1)))

Base.sortperm(x::Traced{<:Any,1}; rev::Bool=false) = from_one(C.pli_argsort(value_of(x), 0, rev))

for name in (:argmax, :argmin)
    @eval function Base.$name(x::Traced; dims=:)
        ndims(x) == 1 && dims isa Colon ||
            throw(TraceError("a CartesianIndex cannot be traced; use `onecold(x)`, or a vector"))
        expect_items(x, :)
        return from_one(C.$(Symbol(:pli_, name))(value_of(x), 0))
    end
end
