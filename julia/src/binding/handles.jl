# Errors as exceptions, and C objects that Julia's collector frees.

"""
    PliantError

A refusal by the C library, which has changed nothing. `kind` is `:argument`, `:memory`, `:io`,
`:format`, `:unsupported`, `:compiler` or `:device`. The shapes in its `message` are row-major, so
their axes are in the reverse of Julia's order.
"""
struct PliantError <: Exception
    kind::Symbol
    message::String
end

Base.showerror(io::IO, error::PliantError) = print(io, "PliantError: ", error.message)

const ERROR_KINDS = (:argument, :memory, :io, :format, :unsupported, :compiler, :device)

last_error()::PliantError =
    PliantError(get(ERROR_KINDS, C.pli_last_status(), :unknown), unsafe_string(C.pli_last_error()))

check(status::Cint)::Nothing = status == C.PLI_OK ? nothing : throw(last_error())
check(pointer::Ptr) = pointer == C_NULL ? throw(last_error()) : pointer

function take_text(pointer::Ptr{UInt8})::String
    text = unsafe_string(check(pointer))
    C.pli_text_free(pointer)
    return text
end

"""
Owns one C object. None of them refers to another between calls, so finalizers may run in any order,
on any thread. Passing the handle itself to C keeps it alive for that call.
"""
mutable struct Handle
    pointer::Ptr{Cvoid}
    const free::Function

    Handle(pointer::Ptr{Cvoid}, free::Function) = finalizer(release, new(check(pointer), free))
end

function release(handle::Handle)::Nothing
    pointer, handle.pointer = handle.pointer, C_NULL
    pointer == C_NULL || handle.free(pointer)
    return nothing
end

function Base.unsafe_convert(::Type{Ptr{Cvoid}}, handle::Handle)::Ptr{Cvoid}
    handle.pointer == C_NULL && throw(ArgumentError("this Pliant object has been closed"))
    return handle.pointer
end

Base.deepcopy_internal(::Handle, ::IdDict) =
    throw(ArgumentError("a train state, a cache or a compiled function cannot be copied"))

"A C struct with these fields, the rest zero, and its `size` set if it starts with one."
function options(type::DataType, fields::Pair{Symbol}...)
    bytes = zeros(UInt8, sizeof(type))
    GC.@preserve bytes begin
        fieldname(type, 1) === :size && unsafe_store!(Ptr{Csize_t}(pointer(bytes)), sizeof(type))
        for (name, given) in fields
            given === nothing && continue
            i = Base.fieldindex(type, name)
            unsafe_store!(Ptr{fieldtype(type, i)}(pointer(bytes) + fieldoffset(type, i)), given)
        end
        return Ref(unsafe_load(Ptr{type}(pointer(bytes))))
    end
end

# ---- One call at a time ----

const LOCK = ReentrantLock()
const WARNINGS = String[]
const WARNINGS_LOCK = Threads.SpinLock()

# Logging may switch tasks, which must not happen inside the library, so warnings wait for the end
# of the call.
function keep_warning(::Ptr{Cvoid}, level::Cint, message::Cstring)::Cvoid
    level == C.PLI_LOG_WARNING && @lock WARNINGS_LOCK push!(WARNINGS, unsafe_string(message))
    return nothing
end

"Calls `f` while no other task uses the library. A program already runs on every core."
function exclusively(f::Function)
    result = @lock LOCK f()
    if !isempty(WARNINGS)
        for message in @lock WARNINGS_LOCK splice!(WARNINGS, 1:length(WARNINGS))
            @warn message
        end
    end
    return result
end

const UNCOLLECTED_BYTES = Threads.Atomic{Int}(0)

"The collector cannot see C's memory, so this runs it after each 256 MiB that handles have taken."
function account_for(bytes::Integer)::Nothing
    if Threads.atomic_add!(UNCOLLECTED_BYTES, Int(bytes)) + bytes > 2^28
        UNCOLLECTED_BYTES[] = 0
        GC.gc()
    end
    return nothing
end

"How many programs this process has compiled, or loaded from the cache on disk."
compile_count()::Int = C.pli_compile_count()
