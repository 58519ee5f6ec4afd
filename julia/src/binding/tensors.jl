# Julia's arrays as Pliant's tensors. The one is column-major and the other row-major, so the same
# memory has its axes in reverse: dimension d of N is axis N - d.

const DTYPE_NAMES = IdDict{DataType,String}(
    Bool => "bool", Float16 => "f16", Float32 => "f32", Float64 => "f64",
    Int8 => "i8", Int16 => "i16", Int32 => "i32", Int64 => "i64",
    UInt8 => "u8", UInt16 => "u16", UInt32 => "u32", UInt64 => "u64",
)
const DTYPES = IdDict{DataType,Cint}(
    type => getglobal(C, Symbol("PLI_", uppercase(name))) for (type, name) in DTYPE_NAMES
)
const ELTYPES = Dict{Cint,DataType}(dtype => type for (type, dtype) in DTYPES)

const PlainInteger = Union{Bool,Int8,Int16,Int32,Int64,UInt8,UInt16,UInt32,UInt64}
const PlainNumber = Union{PlainInteger,Float16,Float32,Float64}

function dtype_of(type::Type)::Cint
    haskey(DTYPES, type) || throw(ArgumentError("Pliant has no element type $type"))
    return DTYPES[type]
end

"A type as the library writes it, such as `f32[n,64]` for the sizes `(64, \"n\")`."
function type_text(type::Type, sizes::Vector{String})::String
    dtype_of(type)
    return DTYPE_NAMES[type] * (isempty(sizes) ? "" : "[" * join(reverse(sizes), ",") * "]")
end

type_text(x::AbstractArray)::String = type_text(eltype(x), String[string(n) for n in size(x)])

"The array itself if C can read it in place, and otherwise a copy."
dense(x::Array) = x
dense(x::Real) = fill(x)
function dense(x::AbstractArray)
    Base.require_one_based_indexing(x)
    return Array(x)
end

"Calls `f` with a `pli_tensor` for each of the `Array`s."
function with_tensors(f::Function, arrays::Vector{Any})
    shapes = Vector{Int64}(undef, C.PLI_MAX_RANK * length(arrays))
    tensors = Vector{C.pli_tensor}(undef, length(arrays))
    GC.@preserve arrays shapes begin
        for (i, array) in enumerate(arrays)
            tensors[i] = tensor_of(array, pointer(shapes, C.PLI_MAX_RANK * (i - 1) + 1))
        end
        return f(tensors)
    end
end

"A row-major copy of a tensor, as an `Array`."
function array_of(tensor::C.pli_tensor)::Array
    dims = Int[unsafe_load(tensor.shape, axis) for axis in tensor.rank:-1:1]
    return fill_from!(Array{ELTYPES[tensor.dtype]}(undef, dims...), tensor.data)
end

"The same for tensors that Pliant returned, which this frees."
function take_arrays(tensors::Vector{C.pli_tensor})::Vector{Any}
    try
        return Any[array_of(tensor) for tensor in tensors]
    finally
        for i in eachindex(tensors)
            C.pli_tensor_free(Ref(tensors, i))
        end
    end
end

# These run in every call, and are small enough to compile for each type of array.
@specialize

function tensor_of(x::Array{T,N}, shape::Ptr{Int64})::C.pli_tensor where {T,N}
    N <= C.PLI_MAX_RANK || throw(ArgumentError("an array has at most $(C.PLI_MAX_RANK) dimensions"))
    for d in 1:N
        unsafe_store!(shape, size(x, d), N - d + 1)
    end
    return C.pli_tensor(pointer(x), dtype_of(T), N, shape, C_NULL)
end

function fill_from!(x::Array{T}, data::Ptr{Cvoid}) where {T}
    GC.@preserve x unsafe_copyto!(pointer(x), Ptr{T}(data), length(x))
    return x
end

@nospecialize
