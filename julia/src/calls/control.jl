# Loops and conditions that are part of the program. A body is traced once, however often it runs.

is_data(x)::Bool = x isa Union{PlainNumber,Symbolic} || is_numeric_array(x)

"A tree that outlives a block: it has a variable for each array and number, and the rest is fixed."
struct Carried
    tree::Any
    variables::Vector{Ptr{Cvoid}}
end

carried_by(make::Function, tree)::Carried =
    Carried(
        tree,
        Ptr{Cvoid}[is_data(x) ? built(make(tensor_value(x))) : C_NULL for x in flatten(tree)[1]]
    )

function read_all(carried::Carried, wrap::Function=like)
    pairs = zip(flatten(carried.tree)[1], carried.variables)
    leaves = Any[variable == C_NULL ? x : wrap(x, C.pli_read(variable)) for (x, variable) in pairs]
    return with_leaves(carried.tree, leaves)
end

function kind_of(x)::String
    x isa AbstractArray && return "$(ndims(x))-dimensional array of $(eltype(x))"
    return is_data(x) ? string(plain_type(x)) : repr(x)
end

function expect_same_type(what::String, old, new)::Nothing
    before, after = kind_of(old), kind_of(new)
    before == after || throw(TraceError("$what must keep its types, but $before became $after"))
    is_data(old) && expect_same_dims(as_dims(size(old)), as_dims(size(new)))
    return nothing
end

"With `row_rank`, arrays of at least that rank stay as they are in rows that have finished."
function write_all!(carried::Carried, tree, what::String, row_rank::Int=0)::Nothing
    news = leaves_like(carried.tree, tree, what)
    for (old, new, variable) in zip(flatten(carried.tree)[1], news, carried.variables)
        expect_same_type(what, old, new)
        variable == C_NULL && continue
        (0 < row_rank <= ndims(new) ? C.pli_write_rows : C.pli_write)(variable, tensor_value(new))
    end
end

"Calls `f` inside a block, which may run any number of times, and so must change nothing outside."
function inside(f::Function, block::Block, functions::Vector{Any})
    trace, outside = current(), Outside(functions)
    push!(trace.blocks, block)
    result = try
        f()
    finally
        pop!(trace.blocks)
    end
    effect = side_effect(outside)
    effect === nothing || throw(TraceError("a loop's body or a branch cannot change $effect"))
    return result
end

function flag_value(flags)::Value
    is_data(flags) && (flags isa AbstractArray ? eltype(flags) : plain_type(flags)) === Bool &&
        return tensor_value(flags)
    throw(TraceError("a condition must be a Bool, or an array of them, not $(kind_of(flags))"))
end

"A tree of arrays with the same last size, where ranges stay ranges."
function sequences_of(xs)::Tuple{Any,Dim}
    sequences =
        map_leaves(x -> x isa OrdinalRange{Int,Int} || !(x isa AbstractArray) ? x : traced(x), xs)
    leaves = flatten(sequences)[1]
    !isempty(leaves) && all(x -> x isa AbstractArray && ndims(x) > 0, leaves) ||
        throw(ArgumentError("scan runs along a range, or along the last dimension of arrays"))
    counts = Dim[size(x, ndims(x)) for x in leaves]
    foreach(n -> expect_same_dims(counts[1:1], Dim[n]), counts)
    return sequences, counts[1]
end

function item_at(x::AbstractArray, index::Value)
    parts = range_parts(x)
    parts === nothing || return parts[1] + parts[2] * dim_of(index)
    item = array_or_number(C.pli_gather(value_of(x), 0, index))
    return item isa Traced ? read_only(item) : item
end

"""
    carry, ys = scan(body, init, xs; until=nothing)

Runs `carry, y = body(carry, x)` for each `x` of a range, or along the last dimension of an array or
a tuple of them. `ys` has each `y`, stacked along a new last dimension. The carry is a tree that
keeps its types and sizes.

`until(carry)` gives a `Bool`, or an array with one for each row, and the loop ends once all are
true. A row that has finished keeps its carry and has zeros in `ys`, as do iterations that do not
run. Rows are the last dimensions of each array that has enough of them.
"""
function scan(body, init, xs; until=nothing)
    tracing() || return eagerly((init, xs) -> scan(body, init, xs; until), init, xs)
    sequences, count = sequences_of(xs)
    carry = carried_by(C.pli_variable_new, init)
    flags = until === nothing ? C_NULL : flag_value(until(read_all(carry)))
    finished = until === nothing ? C_NULL : built(C.pli_variable_new(flags))
    index = built(C.pli_loop_begin(value_of(count), finished))
    collected = inside(Block(index, value_of(count)), Any[body, until]) do
        result = body(read_all(carry), map_leaves(x -> item_at(x, index), sequences))
        result isa Tuple{Any,Any} ||
            throw(TraceError("the body of a scan must return `(carry, y)`"))
        ys = carried_by(C.pli_collect, result[2])
        write_all!(carry, result[1], "the carry", Int(C.pli_rank(flags)))
        until === nothing || C.pli_write(finished, flag_value(until(read_all(carry))))
        ys
    end
    built(C.pli_loop_end(graph()))
    return read_all(carry), read_all(collected, (_, value) -> array(value))
end

"""
    while_loop(condition, body, init; max_steps)

Runs `carry = body(carry)` while `condition(carry)`, at most `max_steps` times, and gives the carry.
"""
function while_loop(condition, body, init; max_steps::Integer)
    tracing() || return eagerly(
        (init, max_steps) -> while_loop(condition, body, init; max_steps), init, max_steps
    )
    return scan(
        (carry, _) -> (body(carry), nothing), init, 1:max_steps; until=carry -> .!condition(carry)
    )[1]
end

"""
    cond(flag, if_true, if_false, arguments...)

`flag ? if_true(arguments...) : if_false(arguments...)`, for a flag that the program computes. Only
that branch runs. Both give trees of the same types and sizes.
"""
cond(flag::Bool, if_true, if_false, arguments...) =
    flag ? if_true(arguments...) : if_false(arguments...)

function cond(flag::TracedNumber{Bool}, if_true, if_false, arguments...)
    # The results' types are known only inside the branch, but their variables must begin outside.
    anchor = C.pli_variable_new(int(0))
    zeros_like(x::Value) =
        C.pli_variable_beside(anchor, broadcast_to(zero(eltype_of(x)), array(x).dims))
    C.pli_if(tensor_value(flag))
    results = inside(Block(C_NULL, int(1)), Any[if_true]) do
        result = if_true(arguments...)
        carried = carried_by(zeros_like, result)
        write_all!(carried, result, "the result")
        carried
    end
    C.pli_else(graph())
    inside(Block(C_NULL, int(1)), Any[if_false]) do
        write_all!(results, if_false(arguments...), "the result of each branch")
    end
    C.pli_if_end(graph())
    return read_all(results)
end
