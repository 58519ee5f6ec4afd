# Reshaping, permuting, joining and repeating.

function reshape_traced(x::Traced, given::Tuple)
    colons = count(n -> n isa Colon, given)
    colons <= 1 || throw(DimensionMismatch("only one of the new dimensions may be `:`"))
    known = new_dims(Any[n for n in given if !(n isa Colon)])
    total, others = length(x), product(known)
    fits = colons == 0 ? same_size(total, others) : same_size(mod(total, max(others, 1)), 0)
    expect(fits) do
        DimensionMismatch("cannot reshape $(shape_text(x.dims)) to $(shape_text(given))")
    end
    return alias(reshaped(value_of(x), Dim[n isa Colon ? -1 : as_dim(n) for n in given]), x)
end

# Each of these is as narrow as one of Base's, with which it would otherwise be ambiguous.
for dims in (
    Dims, Tuple{Vararg{Union{Int,Colon}}}, Tuple{Vararg{Union{Integer,Colon}}},
    Tuple{Integer,Vararg{Integer}},
)
    @eval Base.reshape(x::Traced, dims::$dims) = reshape_traced(x, dims)
end

Base.reshape(x::Traced{<:Any,1}, ::Tuple{Colon}) = x
Base.vec(x::Traced) = ndims(x) == 1 ? x : reshape_traced(x, (:,))

function Base.dropdims(x::Traced; dims)
    dropped = Int[checked_dim(d) for d in dims]
    allunique(dropped) && all(<=(ndims(x)), dropped) ||
        throw(ArgumentError("cannot drop the dimensions $dims of $(ndims(x))"))
    for d in dropped
        expect(() -> ArgumentError("dropped dims must all be size 1"), same_size(x.dims[d], 1))
    end
    return alias(reshaped(value_of(x), x.dims[setdiff(1:ndims(x), dropped)]), x)
end

function permuted(x::Traced, order)::Value
    rank = ndims(x)
    length(order) == rank && isperm(order) ||
        throw(ArgumentError("$order is not a permutation of $rank dimensions"))
    return C.pli_permute(value_of(x), rank, Cint[rank - order[d] for d in rank:-1:1])
end

Base.permutedims(x::Traced, order) = array(permuted(x, order))
Base.permutedims(x::Traced{<:Any,2}) = permutedims(x, (2, 1))
Base.permutedims(x::Traced{<:Any,1}) = reshape(x, 1, length(x))
Base.PermutedDimsArray(x::Traced, order) = alias(permuted(x, order), x)

for name in (:transpose, :adjoint)
    @eval Base.$name(x::Traced{<:Any,2}) = x.is_covector ? vec(x) : PermutedDimsArray(x, (2, 1))
    @eval Base.$name(x::Traced{<:Any,1}) = covector(permutedims(x))
end

function covector(x::Traced)
    x.is_covector = true
    return x
end

"The dimensions that a `dims` keyword names, without those past the array's last."
named_dims(x::Traced, dims)::Vector{Int} =
    dims isa Colon ? collect(1:ndims(x)) :
    filter(<=(ndims(x)), unique(Int[checked_dim(d) for d in dims]))

function Base.reverse(x::Traced; dims=:)
    value = value_of(x)
    for d in named_dims(x, dims)
        value = C.pli_slice(value, ndims(x) - d, C_NULL, C_NULL, -1)
    end
    return array(value)
end

# ---- Joining ----

function concatenate(given::Vector{Any}, along::Integer)
    d = checked_dim(along)
    parts = Any[x isa Real ? array(tensor_value(x)) : traced(x) for x in given]
    rank, type = max(d, maximum(ndims, parts)), mapreduce(eltype, promote_type, parts)
    values = Value[]
    for x in parts
        dims = Dim[dim_at(x.dims, i) for i in 1:rank]
        for i in 1:rank
            i == d || expect(same_size(dims[i], dim_at(parts[1].dims, i))) do
                sizes = "$(shape_text(parts[1].dims)) and $(shape_text(x.dims))"
                DimensionMismatch("arrays of size $sizes cannot be joined along dimension $d")
            end
        end
        push!(values, reshaped(cast(type, value_of(x)), dims))
    end
    return array(C.pli_concat(rank - d, length(values), values))
end

# There is a method for each place of the first traced array, up to the fourth. Those for vectors
# and for two arrays are as narrow as some of Base's, with which the others are ambiguous.
for count in 0:3
    names = [Symbol(:plain, i) for i in 1:count]
    head = [:($name::Union{Plain,PlainNumber,Symbolic}) for name in names]
    vectors = [:($name::PlainVector) for name in names]
    parts = :(Any[$(names...), x, rest...])
    @eval Base.cat($(head...), x::Traced, rest...; dims::Union{Integer,Val}) =
        concatenate($parts, dims isa Val ? typeof(dims).parameters[1] : dims)
    for (name, d) in ((:vcat, 1), (:hcat, 2))
        @eval Base.$name($(head...), x::Traced, rest::Union{AbstractArray,Real}...) =
            concatenate($parts, $d)
    end
    @eval Base.vcat($(vectors...), x::Traced{<:Any,1}, rest::AbstractVector...) =
        concatenate($parts, 1)
end

for (name, d) in ((:vcat, 1), (:hcat, 2))
    low_rank = Union{Traced{<:Any,1},Traced{<:Any,2}}
    for (left, right) in
        ((Traced, AbstractArray), (low_rank, AbstractVecOrMat), (Traced{<:Any,1}, AbstractVector))
        @eval Base.$name(x::$left, y::$right) = concatenate(Any[x, y], $d)
    end
    @eval Base.$name(x::Union{Traced{T,1},Traced{T,2}}, rest::AbstractVecOrMat{T}...) where {T} =
        concatenate(Any[x, rest...], $d)
    @eval Base.$name(x::Traced{T,1}, rest::AbstractVector{T}...) where {T} =
        concatenate(Any[x, rest...], $d)
end

for rank in 1:2, (join, d) in ((vcat, 1), (hcat, 2))
    @eval Base.reduce(::typeof($join), parts::AbstractVector{<:Traced{<:Any,$rank}}) =
        concatenate(collect(Any, parts), $d)
end

function Base.stack(parts::Union{AbstractVector{<:Traced},Tuple{Traced,Vararg{Traced}}}; dims=:)
    isempty(parts) && throw(ArgumentError("`stack` on an empty collection is not allowed"))
    d = dims isa Colon ? ndims(parts[1]) + 1 : checked_dim(dims)
    d <= ndims(parts[1]) + 1 || throw(ArgumentError("cannot stack these arrays along dimension $d"))
    foreach(x -> expect_same_dims(parts[1].dims, x.dims), parts)
    return concatenate(
        Any[array(reshaped(value_of(x), insert!(copy(x.dims), d, 1))) for x in parts], d
    )
end

Base.repeat(x::Traced, counts::Integer...) = repeat(x; outer=counts)

function Base.repeat(x::Traced; inner=nothing, outer=nothing)
    insides, outsides = new_dims(something(inner, ())), new_dims(something(outer, ()))
    dims = Dim[dim_at(x.dims, d) for d in 1:max(ndims(x), length(insides), length(outsides))]
    value = value_of(x)
    for (d, n) in enumerate(dims)
        before, after = product(dims[1:(d - 1)]), product(dims[(d + 1):end])
        each, whole = dim_at(insides, d), dim_at(outsides, d)
        each === 1 && whole === 1 && continue
        value = expanded(
            reshaped(value, Dim[before, 1, n, 1, after]), Dim[before, each, n, whole, after]
        )
        dims[d] = each * n * whole
    end
    return array(reshaped(value, dims))
end

function Base.eachslice(x::Traced; dims::Integer)
    return [selectdim(x, dims, i) for i in 1:Int(size(x, dims))]
end

Base.eachrow(x::Traced{<:Any,2}) = eachslice(x; dims=1)
Base.eachcol(x::Traced{<:Any,2}) = eachslice(x; dims=2)

function triangle(keeps::Function, x::Traced, k::Integer)
    rows, columns = traced(1:size(x, 1)), traced(1:size(x, 2))
    return ifelse.(keeps.(columns' .- rows, k), x, zero(eltype(x)))
end

LinearAlgebra.triu(x::Traced{<:Any,2}, k::Integer=0) = triangle(>=, x, k)
LinearAlgebra.tril(x::Traced{<:Any,2}, k::Integer=0) = triangle(<=, x, k)
