# Gradients, as more values of the same program.

is_real(x)::Bool =
    (x isa Real && plain_type(x) <: AbstractFloat) ||
        (x isa AbstractArray && eltype(x) <: AbstractFloat)

"A traced array or number, whichever `model` is."
function like(model, value::Value)
    model isa AbstractArray || return number(value)
    return is_covector(model) ? covector(array(value)) : array(value)
end

function without_gradient(x)
    is_data(x) || !any(is_real, filter(is_numeric_array, reachable(x))) ||
        throw(TraceError("a gradient cannot reach the arrays in a struct; use a named tuple"))
    return x
end

"""
    withgradient(f, arguments...) -> (; val, grad)

The result of `f(arguments...)`, and a tuple with its gradient for each argument. A gradient has its
argument's structure, with `nothing` for a leaf that holds no floats. As in Zygote, `f` returns a
number, or a tuple or named tuple that begins with one.
"""
function withgradient(f, arguments...)
    tracing() || return eagerly(withgradient, f, arguments...)
    primals = map_leaves(arguments) do x
        is_real(x) || return without_gradient(x)
        primal = like(x, C.pli_distinct(tensor_value(x)))
        primal isa Traced ? read_only(primal) : primal
    end
    val = f(primals...)
    loss = val isa Union{Tuple,NamedTuple} && !isempty(val) ? val[1] : val
    loss isa Real ||
        throw(TraceError("a gradient needs a function that gives a number, not $(summary(loss))"))
    targets = Value[value_of(x) for x in flatten(primals)[1] if is_real(x)]
    found = Vector{Value}(undef, length(targets))
    check(C.pli_gradients(as(float(plain_type(loss)), loss), length(targets), targets, found))
    return (; val, grad=map_leaves(x -> is_real(x) ? like(x, popfirst!(found)) : nothing, primals))
end

"`gradient(f, arguments...)` is the `grad` of `withgradient`."
gradient(f, arguments...) = withgradient(f, arguments...).grad

map_traced(op::Function, tree) =
    map_leaves(x -> is_traced(x) && is_real(x) ? like(x, op(value_of(x))) : x, tree)

"`stop_gradient(tree)` has the same values, and lets no gradient through."
stop_gradient(tree) = map_traced(C.pli_stop_gradient, tree)

"""
    recompute(f, arguments...)

`f(arguments...)`, which a gradient runs again and keeps nothing of: less memory, for the time of a
second pass.
"""
function recompute(f, arguments...)
    inputs = Value[value_of(x) for x in flatten(arguments)[1] if x isa Traced]
    result = f(arguments...)
    return isempty(inputs) ? result :
        map_traced(y -> C.pli_recompute(y, length(inputs), inputs), result)
end
