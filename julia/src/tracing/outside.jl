# What a function can read besides its arguments: captured variables, the fields of structs, and
# the globals that its code names. A trace is valid only while all of those stay the same. Noting
# too much does no harm, since a new trace compiles only if its graph differs.

struct Outside
    globals::Vector{Tuple{Module,Symbol,Any}}
    fields::Vector{Tuple{Any,Int,Any}}
    arrays::Vector{Tuple{Any,Any}}  # each with a copy
    seen::Base.IdSet{Any}
    random::Xoshiro
end

struct Undefined end

global_or_undefined(scope::Module, name::Symbol) =
    isdefined(scope, name) ? getglobal(scope, name) : Undefined()
field_or_undefined(x, i::Int) = isdefined(x, i) ? getfield(x, i) : Undefined()
item_or_undefined(x, i::Int) = isassigned(x, i) ? x[i] : Undefined()

const Unwatched = Union{
    AbstractString,Symbol,Module,Task,IO,Regex,WeakRef,Base.AbstractLock,Method,Core.TypeName,Handle
}

"The fields of `x` whose values a function may depend on."
watched_fields(x) = x isa Unwatched ? () : fieldnames(typeof(x))
watched_fields(::Stored) = (:store,)
watched_fields(::Store) = (:version,)

function is_users(scope::Module)::Bool
    root = Base.moduleroot(scope)
    root in (Core, Base, Pliant) && return false
    path = pathof(root)
    return path === nothing || !startswith(path, Sys.STDLIB)
end

function find_names!(found::Vector{Any}, code)::Vector{Any}
    code isa Union{GlobalRef,QuoteNode} && push!(found, code)
    code isa Core.ReturnNode && isdefined(code, :val) && find_names!(found, code.val)
    code isa Core.GotoIfNot && find_names!(found, code.cond)
    for part in (code isa Expr ? code.args : code isa Core.CodeInfo ? code.code : Any[])
        find_names!(found, part)
    end
    return found
end

"The globals that the user's methods of a callable type name, such as `rate` or `Config.rate`."
function globals_of(callable::Type)::Vector{GlobalRef}
    globals = GlobalRef[]
    for match in Base._methods_by_ftype(Tuple{callable,Vararg{Any}}, -1, Base.tls_world_age())
        method = match.method::Method
        is_users(method.module) && isdefined(method, :source) || continue
        names = find_names!(Any[], Base.uncompressed_ir(method))
        named = GlobalRef[name for name in names if name isa GlobalRef]
        for name in named  # which grows, so as to follow `A.B.rate`
            scope = global_or_undefined(name.mod, name.name)
            scope isa Module && is_users(scope) || continue
            for field in names
                field isa QuoteNode && field.value isa Symbol || continue
                inner = GlobalRef(scope, field.value)
                isdefined(scope, field.value) && !(inner in named) && push!(named, inner)
            end
        end
        append!(globals, named)
    end
    return globals
end

function note_code!(outside::Outside, pending::Vector{Any}, callable::Type)::Nothing
    for name in globals_of(callable)
        key = (name.mod, name.name)
        key in outside.seen && continue
        push!(outside.seen, key)
        held = global_or_undefined(name.mod, name.name)
        isconst(name.mod, name.name) || push!(outside.globals, (name.mod, name.name, held))
        push!(pending, held)
    end
end

function note!(outside::Outside, pending::Vector{Any}, x)::Nothing
    if x isa Type
        type = Base.unwrap_unionall(x)
        # Base's functions have too many methods to search at each trace.
        type isa DataType && !isabstracttype(type) && is_users(parentmodule(type)) || return
        note_code!(outside, pending, type.name.wrapper)
        type <: Function || note_code!(outside, pending, Type{<:type.name.wrapper})
    elseif x isa Union{Array,Memory}
        push!(outside.arrays, (x, copy(x)))
        isbitstype(eltype(x)) && return (push!(pending, eltype(x)); nothing)
        for i in 1:length(x)
            push!(pending, item_or_undefined(x, i))
        end
    else
        push!(pending, typeof(x))
        for name in watched_fields(x)
            i = name isa Int ? name : Base.fieldindex(typeof(x), name)
            push!(pending, field_or_undefined(x, i))
            ismutable(x) && push!(outside.fields, (x, i, pending[end]))
        end
    end
    return nothing
end

function Outside(roots::Vector{Any}; follow_code::Bool=true)
    outside = Outside([], [], [], Base.IdSet{Any}(), copy(Random.default_rng()))
    pending = copy(roots)
    while !isempty(pending)
        x = pop!(pending)
        (x isa PlainNumber || (x isa Type && !follow_code) || x in outside.seen) && continue
        push!(outside.seen, x)
        note!(outside, pending, x)
    end
    return outside
end

"All that `x` holds, at any depth."
reachable(x)::Vector{Any} = collect(Outside(Any[x]; follow_code=false).seen)

function same_contents(a, b)::Bool
    size(a) === size(b) || return false
    if isbitstype(eltype(a))
        return GC.@preserve a b Libc.memcmp(pointer(a), pointer(b), sizeof(a)) == 0
    end
    for i in 1:length(a)::Int
        item_or_undefined(a, i) === item_or_undefined(b, i) || return false
    end
    return true
end

"The first thing that has changed, in words, or `nothing`."
function first_change(outside::Outside)::Union{Nothing,String}
    for (scope, name, held) in outside.globals
        global_or_undefined(scope, name) === held || return "the global `$name`"
    end
    for (x, i, held) in outside.fields
        field_or_undefined(x, i) === held && continue
        return x isa Core.Box ? "a captured variable" : "a field of a $(nameof(typeof(x)))"
    end
    for (x, held) in outside.arrays
        same_contents(x, held) || return "an array from outside"
    end
    return nothing
end

"What a function has changed, just after it ran: the same, or the default random generator."
function side_effect(outside::Outside)::Union{Nothing,String}
    outside.random == copy(Random.default_rng()) || return "the default random generator"
    return first_change(outside)
end
