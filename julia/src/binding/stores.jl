# Arrays that live in one of the library's stores, where programs read them with no copy.

mutable struct Store
    const pointer::Ptr{Cvoid}
    const owner::Handle  # of the store, or of the train state that holds it
    const names::Set{String}
    version::Int  # counts changes, so that a copy knows when it is stale
end

Store(pointer::Ptr{Cvoid}, owner::Handle) = Store(pointer, owner, Set{String}(), 0)

function Store()
    handle = Handle(C.pli_store_new(), C.pli_store_free)
    return Store(handle.pointer, handle)
end

function Base.unsafe_convert(::Type{Ptr{Cvoid}}, store::Store)::Ptr{Cvoid}
    Base.unsafe_convert(Ptr{Cvoid}, store.owner)
    return store.pointer
end

"""
    Stored{T,N} <: AbstractArray{T,N}

An array in the library's memory: a parameter of a `TrainState`, its gradient, or what `stored`
gives. It always shows the present values. `Array(x)` copies them out, and `x .= y` replaces them.
"""
mutable struct Stored{T,N} <: AbstractArray{T,N}
    const store::Store
    const name::String
    const dims::NTuple{N,Int}
    const is_gradient::Bool
    copy::WeakRef  # for reading elements
    copy_version::Int
end

function Stored(store::Store, name::String, type::Type, dims::Dims; is_gradient::Bool=false)
    push!(store.names, name)
    return Stored{type,length(dims)}(store, name, dims, is_gradient, WeakRef(), -1)
end

function fetch_array(x::Stored)::Array
    tensor = Vector{C.pli_tensor}(undef, 1)
    exclusively() do
        x.is_gradient && return check(C.pli_train_state_gradient(x.store.owner, x.name, tensor))
        check(C.pli_store_get(x.store, x.name, tensor))
    end
    return take_arrays(tensor)[1]
end

Base.Array(x::Stored) = fetch_array(x)
Base.collect(x::Stored) = fetch_array(x)
Base.copy(x::Stored) = fetch_array(x)

function Base.copyto!(x::Stored, source::Array)
    size(source) == size(x) ||
        throw(DimensionMismatch("$(x.name) has size $(size(x)), not $(size(source))"))
    x.is_gradient && throw(ArgumentError("a gradient cannot be written to"))
    with_tensors(Any[convert(Array{eltype(x)}, source)]) do tensor
        exclusively() do
            check(C.pli_store_set(x.store, x.name, tensor, C.PLI_NO_DTYPE))
            x.store.version += 1
        end
    end
    return x
end

Base.copyto!(x::Stored, source::Broadcast.Broadcasted{Nothing}) =
    copyto!(x, copyto!(Array{eltype(x)}(undef, size(x)), source))
Base.copyto!(x::Stored, source::Stored) = copyto!(x, Array(source))
Base.fill!(x::Stored, item) = copyto!(x, fill(item, size(x)))

is_numeric_array(x)::Bool = x isa AbstractArray && eltype(x) <: Number

"""
    stored(tree)

A copy of a tree of arrays, such as a model's parameters, in the library's memory. A compiled
function that takes it as an argument knows its sizes, and packs its matrices for faster products.
"""
function stored(tree)
    store, leaves = Store(), flatten(tree)[1]
    # Trees of one shape share programs, and trees of different shapes share no names.
    prefix = string(hash(repr(Any[size(x) for x in leaves if is_numeric_array(x)])); base=16)
    for (i, x) in enumerate(leaves)
        is_numeric_array(x) && (leaves[i] = add_copy!(store, "$prefix/$i", x))
    end
    return with_leaves(tree, leaves)
end

function add_copy!(store::Store, name::String, x::AbstractArray)::Stored
    held = dense(x)
    account_for(sizeof(held))
    return copyto!(Stored(store, name, eltype(x), size(x)), held)
end

Base.deepcopy_internal(x::Stored, seen::IdDict) =
    get!(() -> add_copy!(get!(Store, seen, x.store.pointer), x.name, x), seen, x)

@specialize

Base.size(x::Stored) = x.dims
Base.IndexStyle(::Type{<:Stored}) = IndexLinear()

function Base.getindex(x::Stored{T,N}, i::Int) where {T,N}
    held, version = x.copy.value, x.store.version
    if held === nothing || x.copy_version != version
        held = fetch_array(x)
        x.copy, x.copy_version = WeakRef(held), version
    end
    return (held::Array{T,N})[i]
end

@nospecialize
