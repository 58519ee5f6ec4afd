# Trees: tuples, named tuples, dictionaries, and arrays of anything but numbers. All else is a leaf.

is_branch(x)::Bool = x isa Union{Tuple,NamedTuple,Dict} || (x isa Array && !(eltype(x) <: Number))

function children(x)::Vector{Any}
    x isa Union{Tuple,NamedTuple} && return Any[getfield(x, i) for i in 1:nfields(x)]
    return collect(Any, x isa Dict ? values(x) : vec(x))
end

"What tells a branch from others, as a value to compare with `===`."
function form_of(x)
    x isa Tuple && return nfields(x)
    x isa NamedTuple && return fieldnames(typeof(x))
    return x isa Dict ? (Dict, keys(x)...) : (Array, size(x))
end

function with_children(x, items::Vector{Any})
    x isa Tuple && return (items...,)
    x isa NamedTuple && return NamedTuple{fieldnames(typeof(x))}((items...,))
    return x isa Dict ? Dict(zip(keys(x), items)) : reshape(map(identity, items), size(x))
end

"Appends the tree's leaves to `leaves`, and a description of its structure to `structure`."
function flatten!(leaves::Vector{Any}, structure::Vector{Any}, tree)::Nothing
    if is_branch(tree)
        push!(structure, form_of(tree))
        for child in children(tree)
            flatten!(leaves, structure, child)
        end
    else
        push!(structure, nothing)
        push!(leaves, tree)
    end
    return nothing
end

function flatten(tree)::Tuple{Vector{Any},Vector{Any}}
    leaves, structure = Any[], Any[]
    flatten!(leaves, structure, tree)
    return leaves, structure
end

function same_items(a::Vector{Any}, b::Vector{Any})::Bool
    length(a) == length(b) || return false
    for i in eachindex(a)
        a[i] === b[i] || return false
    end
    return true
end

"The leaves of `tree`, which must have the structure of `model`."
function leaves_like(model, tree, what::String)::Vector{Any}
    leaves, structure = flatten(tree)
    same_items(structure, flatten(model)[2]) && return leaves
    throw(
        TraceError("$what must keep its structure, but $(outline(model)) became $(outline(tree))")
    )
end

outline(tree)::String = repr(map_leaves(Returns(:_), tree))

function map_leaves(f, tree)
    is_branch(tree) || return f(tree)
    return with_children(tree, Any[map_leaves(f, child) for child in children(tree)])
end

function with_leaves(tree, leaves::Vector{Any})
    rest = copy(leaves)
    return map_leaves(_ -> popfirst!(rest), tree)
end

"The name of each leaf, such as `layer_1.weight`."
function leaf_names(tree, prefix::String="", names::Vector{String}=String[])::Vector{String}
    is_branch(tree) || return push!(names, prefix)
    labels = tree isa Union{NamedTuple,Dict} ? keys(tree) : 1:length(tree)
    for (label, child) in zip(collect(Any, labels), children(tree))
        leaf_names(child, isempty(prefix) ? string(label) : string(prefix, ".", label), names)
    end
    return names
end
