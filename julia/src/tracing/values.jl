# The types that stand for arrays and numbers while a function is traced.

"""
    Size <: Integer

An `Int` that may differ in each call: an array's size, an `Int` argument, a loop's index, or
arithmetic on them. `Int(n)` and comparisons give the value in the present call, and a later call
in which they would differ compiles again.
"""
struct Size <: Integer
    trace::Trace
    value::Value
    example::Union{Int,Nothing}
end

const Dim = Union{Int,Size}

"""
    TracedNumber{T} <: Real

A number of type `T` that the program computes. In a function that is being broadcast, it stands
for every element at once.
"""
struct TracedNumber{T} <: Real
    trace::Trace
    value::Value
end

const Symbolic = Union{Size,TracedNumber}

"""
    Traced{T,N} <: AbstractArray{T,N}

An array that the program computes. Its `size` holds a `Size` for each dimension that may vary.
"""
mutable struct Traced{T,N} <: AbstractArray{T,N}
    const trace::Trace
    value::Value
    const dims::Vector{Dim}
    const block::Union{Nothing,Block}
    read_only::Bool
    parent::Union{Nothing,Tuple{Traced,Value}}  # what it is a view of, and that array's value then
    range::Union{Nothing,Tuple{Dim,Int}}  # the first element and the step, if it is a range
    is_covector::Bool  # the transpose of a vector
end

watched_fields(::Union{Symbolic,Traced}) = ()

is_size(value::Value)::Bool = C.pli_dtype_of(value) == C.PLI_I64 && C.pli_size_text(value) != C_NULL

function dim_of(value::Value)::Dim
    trace, constant = current(), constant_size(built(value))
    return constant === nothing ? Size(trace, value, evaluate(value, trace.symbols)) : constant
end

eltype_of(value::Value)::DataType = ELTYPES[C.pli_dtype_of(built(value))]
number(value::Value) = TracedNumber{eltype_of(value)}(current(), value)
size_or_number(value::Value) = is_size(value) ? dim_of(value) : number(value)

function array(value::Value)
    trace, type, rank = current(), eltype_of(value), Int(C.pli_rank(value))
    dims = Dim[dim_of(C.pli_dim(value, rank - d)) for d in 1:rank]
    return Traced{type,rank}(
        trace, value, dims, innermost_block(trace), false, nothing, nothing, false
    )
end

array_or_number(value::Value) = C.pli_rank(built(value)) == 0 ? number(value) : array(value)

"An array that Julia would make share memory with `parent`."
function alias(value::Value, parent::Traced)
    x = array(value)
    x.read_only, x.parent = true, (parent, parent.value)
    return x
end

function read_only(x::Traced)
    x.read_only = true
    return x
end

# ---- From Julia's objects to the graph's values ----

function value_of(x::Symbolic)::Value
    check_current(x.trace)
    return x.value
end

function value_of(x::Traced)::Value
    check_current(x.trace)
    if x.parent !== nothing && value_of(x.parent[1]) != x.parent[2]
        throw(TraceError("a view or reshape is read after its parent was written; `copy` it"))
    end
    return x.value
end

function value_of(x::Real)::Value
    x isa Bool && return C.pli_ne(int(Int(x)), int(0))
    dtype = dtype_of(typeof(x))
    return C.pli_cast(x isa Integer ? int(x % Int) : C.pli_float(graph(), Float64(x)), dtype)
end

function value_of(x::AbstractArray)::Value
    x isa OrdinalRange{Int,Int} && return range_value(first(x), step(x), length(x))
    eltype(x) <: PlainNumber && isconcretetype(eltype(x)) && return constant_input(x)
    isempty(x) && dtype_of(eltype(x))
    type = mapreduce(plain_type, promote_type, x)
    items = Value[C.pli_unsqueeze(cast(type, tensor_value(item)), 0) for item in x]
    return reshaped(C.pli_concat(0, length(items), vec(items)), Dim[size(x)...])
end

range_value(first::Dim, step::Int, count::Dim)::Value =
    C.pli_add(C.pli_mul(C.pli_arange(int(0), value_of(count)), int(step)), value_of(first))

# The program takes a copy as an input, so other contents need no other program.
function constant_input(x::AbstractArray)::Value
    trace, held = current(), x isa Array ? copy(x) : dense(x)
    known = get(trace.known_constants, x, nothing)
    known !== nothing && same_contents(known[1], held) && return known[2]
    value = input!(trace, unique_name(trace, "constant"), type_text(held))
    push!(trace.constants, held)
    trace.known_constants[x] = (held, value)
    return value
end

is_element(x)::Bool = x isa TracedNumber && C.pli_rank(value_of(x)) > 0

"The value of an array, or of one number. `nothing` gives NULL."
function tensor_value(x)::Value
    x === nothing && return C_NULL
    is_element(x) || return value_of(x)
    throw(TraceError("a broadcast or mapped function cannot combine an element with an array"))
end

plain_type(x)::Type = x isa Size ? Int : x isa TracedNumber ? typeof(x).parameters[1] : typeof(x)
cast(type::Type, value::Value)::Value = C.pli_cast(value, dtype_of(type))

"The library's form of a shape: the last dimension comes first."
shape_values(dims::Vector{Dim})::Vector{Value} = Value[value_of(dims[d]) for d in length(dims):-1:1]
reshaped(value::Value, dims::Vector{Dim})::Value =
    C.pli_reshape(value, length(dims), shape_values(dims))
expanded(value::Value, dims::Vector{Dim})::Value =
    C.pli_expand(value, length(dims), shape_values(dims))

as_dim(n::Integer)::Dim = n isa Size ? n : Int(n)
as_dims(dims)::Vector{Dim} = Dim[as_dim(n) for n in dims]
same_size(a::Dim, b::Dim)::Value = C.pli_eq(value_of(a), value_of(b))
at_most(a::Dim, b::Dim)::Value = C.pli_le(value_of(a), value_of(b))

"""
    traced(x)

In a compiled function, a plain array as a traced one, which can be written to or indexed with
traced values. Anywhere else, and for a traced array, `x` itself.
"""
traced(x::AbstractArray) = x isa Traced || !tracing() ? x : array(value_of(x))

# ---- Showing, which must work after the trace has ended ----

example_of(n) = n isa Size ? something(n.example, "?") : n
shape_text(dims)::String = "(" * join([example_of(n) for n in dims], ", ") * ")"

Base.show(io::IO, n::Size) = print(io, "Size(", example_of(n), ")")
Base.show(io::IO, x::TracedNumber) = print(io, "TracedNumber{", plain_type(x), "}()")
Base.summary(io::IO, x::Traced) = print(io, "Traced{", eltype(x), "} of size ", shape_text(x.dims))
Base.show(io::IO, x::Traced) = summary(io, x)
Base.show(io::IO, ::MIME"text/plain", x::Traced) = summary(io, x)
