# What each argument of a call becomes in its program, and how results come back.

@enum Role ARRAY SIZE SCALAR STATE RANDOM CACHE STATIC

struct Arguments
    tree::Any
    leaves::Vector{Any}
    roles::Vector{Role}
    signature::Vector{Any}  # calls can share a program only if theirs are the same
    inputs::Vector{Any}
    symbols::Vector{Int64}
    stores::Vector{Store}
    fixed::Bool  # sizes are compiled in
    in_step::Bool
end

# A runner finds a tensor by its name alone, so a store that shares a name with another is copied.
function attach!(stores::Vector{Store}, store::Store)::Bool
    any(other -> other === store, stores) && return true
    all(other -> isdisjoint(other.names, store.names), stores) || return false
    push!(stores, store)
    return true
end

function role_of(arguments::Arguments, x)::Role
    x isa Int && return SIZE
    x isa PlainNumber && !(x isa Bool) && return SCALAR
    x isa AbstractRNG && return RANDOM
    x isa KVCache && return CACHE
    is_numeric_array(x) || return STATIC
    in_place = x isa Stored && !x.is_gradient && !arguments.in_step
    return in_place && attach!(arguments.stores, x.store) ? STATE : ARRAY
end

function add_leaf!(arguments::Arguments, x)::Nothing
    role = role_of(arguments, x)
    (; signature, inputs, symbols) = arguments
    push!(arguments.roles, role)
    push!(signature, role)
    if role == ARRAY
        held = dense(x)
        push!(inputs, held)
        push!(signature, typeof(held), is_covector(x))
        arguments.fixed ? push!(signature, size(held)) : append!(symbols, size(held))
    elseif role == SIZE || role == SCALAR
        push!(inputs, dense(x))
        push!(signature, typeof(x))
        role == SIZE && push!(symbols, x)
    elseif role == RANDOM
        push!(inputs, dense(rand(x, Int64)))
    elseif role == STATE
        push!(signature, x.name, typeof(x), size(x))
    elseif role == STATIC
        x isa Symbolic && check_current(x.trace)
        push!(signature, x)
    end
    return nothing
end

function Arguments(tree; fixed::Bool=false, in_step::Bool=false)
    leaves, structure = flatten(tree)
    arguments = Arguments(tree, leaves, Role[], structure, Any[], Int64[], Store[], fixed, in_step)
    for x in leaves
        x isa Traced && check_current(x.trace)
        add_leaf!(arguments, x)
    end
    return arguments
end

with_role(arguments::Arguments, role::Role)::Vector{Any} =
    arguments.leaves[arguments.roles .== role]

# ---- Declaring them ----

function declare_array(trace::Trace, name::String, x::AbstractArray, fixed::Bool)
    sizes = String[fixed ? string(n) : "$(name)_dim$d" for (d, n) in enumerate(size(x))]
    for (symbol, n) in zip(fixed ? () : sizes, size(x))
        C.pli_symbol(trace.graph, symbol, 0, typemax(Int64), 1)
        push!(trace.symbols, n)
    end
    input = array(input!(trace, name, type_text(eltype(x), sizes)))
    is_covector(x) || return read_only(input)
    return read_only(covector(array(reshaped(input.value, Dim[1, size(input, 2)]))))
end

function declare_size(trace::Trace, name::String, n::Int)::Dim
    push!(trace.symbols, n)
    trace.step == C_NULL &&
        return dim_of(C.pli_size(trace.graph, name, typemin(Int64), typemax(Int64)))
    return dim_of(C.pli_step_size_field(trace.step, name, typemin(Int64), typemax(Int64)))
end

declare_state(x::Stored) = read_only(array(C.pli_state(graph(), x.name, type_text(x))))

function declare(trace::Trace, arguments::Arguments, role::Role, label::String, x)
    role == STATIC && return x
    role == STATE && return declare_state(x)
    if role == CACHE
        arguments.in_step &&
            throw(TraceError("a training step takes no KVCache; use `scoped_cache`"))
        trace.cached_tokens = int(0)
        return TracedCache(C.PLI_KV_CALLER_OWNED, C_NULL)
    end
    name = unique_name(trace, label)
    role == ARRAY && return declare_array(trace, name, x, arguments.fixed)
    role == SIZE && return declare_size(trace, name, x)
    role == SCALAR && return number(input!(trace, name, type_text(typeof(x), String[])))
    return TracedRNG(trace, input!(trace, name, "i64"), 0)
end

"The traced stand-in for each leaf."
function declare(trace::Trace, arguments::Arguments, prefix::String)::Vector{Any}
    labels = leaf_names(arguments.tree, prefix)
    return Any[
        declare(trace, arguments, leaf...)
        for leaf in zip(arguments.roles, labels, arguments.leaves)
    ]
end

# ---- Results ----

"In a tree of results, what the program's output of this number becomes."
struct Output
    index::Int
    form::Function
end

"In a tree of results, an argument that the function returned as it was."
struct Returned
    index::Int
end

is_traced(x)::Bool = x isa Union{Traced,Symbolic,TracedRNG,TracedCache}

function result_leaf(trace::Trace, stand_ins::Vector{Any}, x)
    if x isa Union{Traced,TracedRNG,TracedCache}
        index = findfirst(
            y -> y === x || (x isa TracedRNG && y isa TracedRNG && y.key == x.key), stand_ins
        )
        index === nothing || return Returned(index)
    end
    x isa Symbolic && return Output(output!(trace, value_of(x)), getindex)
    is_numeric_array(x) &&
        return Output(output!(trace, value_of(x)), is_covector(x) ? adjoint ∘ vec : identity)
    if any(is_traced, reachable(x))
        throw(TraceError("a $(nameof(typeof(x))) cannot leave a compiled function; use a tuple"))
    end
    return x
end

"Makes the result's arrays and numbers outputs, and gives a tree with their places."
result_tree(trace::Trace, stand_ins::Vector{Any}, result) =
    map_leaves(x -> result_leaf(trace, stand_ins, x), result)

function fill_in(tree, arguments::Arguments, outputs::Vector{Any})
    return map_leaves(tree) do x
        x isa Output ? x.form(outputs[x.index]) : x isa Returned ? arguments.leaves[x.index] : x
    end
end
