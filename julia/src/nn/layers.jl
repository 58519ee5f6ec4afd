# Layers in the manner of Lux: each holds only its settings, and is `(x, ps, st) -> (y, st)`.

"""
A layer defines `(layer)(x, ps, st) -> (y, st)`, and if it has parameters or state,
`Pliant.initialparameters(rng, layer)` and `Pliant.initialstates(rng, layer)`.
"""
abstract type AbstractLayer end

"""
    AbstractContainerLayer{fields}

A layer whose parameters and state are those of the layers in these fields, such as `(:up, :down)`.
"""
abstract type AbstractContainerLayer{fields} <: AbstractLayer end

sublayers(layer::AbstractContainerLayer{fields}) where {fields} =
    NamedTuple{fields}(map(name -> getfield(layer, name), fields))

"`Pliant.initialparameters(rng, layer)` gives a named tuple of arrays, which is empty by default."
function initialparameters end

"`Pliant.initialstates(rng, layer)` gives a layer's first state, which is `(;)` by default."
function initialstates end

for name in (:initialparameters, :initialstates)
    @eval $name(::AbstractRNG, ::Union{AbstractLayer,Function}) = (;)
    @eval $name(rng::AbstractRNG, layer::AbstractContainerLayer) = $name(rng, sublayers(layer))
    @eval $name(rng::AbstractRNG, layers::Union{Tuple,NamedTuple,Vector}) =
        with_children(layers, Any[$name(rng, layer) for layer in children(layers)])
end

"`ps, st = Pliant.setup(rng, model)` gives a model's first parameters and state."
setup(rng::AbstractRNG, model) = (initialparameters(rng, model), initialstates(rng, model))

function with_mode(st, training::Bool)
    is_branch(st) || return st
    updated = with_children(st, Any[with_mode(child, training) for child in children(st)])
    return st isa NamedTuple && haskey(st, :training) ? merge(updated, (; training=Val(training))) :
        updated
end

"`Pliant.testmode(st)` sets each `training` in a model's state to `Val(false)`."
testmode(st) = with_mode(st, false)

"`Pliant.trainmode(st)` sets each `training` in a model's state to `Val(true)`."
trainmode(st) = with_mode(st, true)

"Uniform within ±1/sqrt(fan_in), as in PyTorch."
uniform_weights(rng::AbstractRNG, fan_in::Int, dims::Int...) =
    (2 .* rand(rng, Float32, dims) .- 1) ./ sqrt(Float32(fan_in))

function weight_and_bias(rng::AbstractRNG, dims::Dims, outputs::Int, use_bias::Bool)::NamedTuple
    fan_in = prod(dims) ÷ max(outputs, 1)
    weight = uniform_weights(rng, fan_in, dims...)
    return use_bias ? (; weight, bias=uniform_weights(rng, fan_in, outputs)) : (; weight)
end

activated(activation, y::AbstractArray) = activation === identity ? y : activation.(y)

"""
    Chain(layers...)
    Chain(; named_layers...)

Runs layers in order. They are named `layer_1`, `layer_2` and so on. A function is a layer of `x`
alone.
"""
struct Chain <: AbstractLayer
    layers::NamedTuple

    Chain(layers...) = new(NamedTuple{ntuple(i -> Symbol(:layer_, i), length(layers))}(layers))
    Chain(; layers...) = new(NamedTuple(layers))
end

initialparameters(rng::AbstractRNG, chain::Chain) = initialparameters(rng, chain.layers)
initialstates(rng::AbstractRNG, chain::Chain) = initialstates(rng, chain.layers)

function (chain::Chain)(x, ps::NamedTuple, st::NamedTuple)
    states = Any[]
    for (name, layer) in zip(keys(chain.layers), children(chain.layers))
        x, state = layer isa Function ? (layer(x), st[name]) : layer(x, ps[name], st[name])
        push!(states, state)
    end
    return x, with_children(chain.layers, states)
end

"""
`Dense(inputs => outputs, activation=identity; use_bias=true)` is `activation.(weight * x .+ bias)`.
"""
struct Dense <: AbstractLayer
    inputs::Int
    outputs::Int
    activation::Any
    use_bias::Bool
end

Dense(sizes::Pair{<:Integer,<:Integer}, activation=identity; use_bias::Bool=true) =
    Dense(sizes..., activation, use_bias)

initialparameters(rng::AbstractRNG, layer::Dense) =
    weight_and_bias(rng, (layer.outputs, layer.inputs), layer.outputs, layer.use_bias)

(layer::Dense)(x::AbstractArray, ps::NamedTuple, st::NamedTuple) =
    activated(layer.activation, linear(ps.weight, x, layer.use_bias ? ps.bias : nothing)), st

"`Embedding(vocabulary => width)` is `weight[:, ids]`, for ids from 1."
struct Embedding <: AbstractLayer
    vocabulary::Int
    width::Int
end

Embedding(sizes::Pair{<:Integer,<:Integer}) = Embedding(sizes...)

initialparameters(rng::AbstractRNG, layer::Embedding) =
    (; weight=randn(rng, Float32, layer.width, layer.vocabulary))

(::Embedding)(ids, ps::NamedTuple, st::NamedTuple) = ps.weight[:, ids], st

"`LayerNorm(width; epsilon=1e-5)` is `layernorm`, along the first dimension."
struct LayerNorm <: AbstractLayer
    width::Int
    epsilon::Float64

    LayerNorm(width::Integer; epsilon::Real=1e-5) = new(width, epsilon)
end

initialparameters(::AbstractRNG, layer::LayerNorm) =
    (; scale=ones(Float32, layer.width), bias=zeros(Float32, layer.width))

(layer::LayerNorm)(x::AbstractArray, ps::NamedTuple, st::NamedTuple) =
    layernorm(x, ps.scale, ps.bias; layer.epsilon), st

"`RMSNorm(width; epsilon=1e-5)` is `rmsnorm`, along the first dimension."
struct RMSNorm <: AbstractLayer
    width::Int
    epsilon::Float64

    RMSNorm(width::Integer; epsilon::Real=1e-5) = new(width, epsilon)
end

initialparameters(::AbstractRNG, layer::RMSNorm) = (; scale=ones(Float32, layer.width))

(layer::RMSNorm)(x::AbstractArray, ps::NamedTuple, st::NamedTuple) =
    rmsnorm(x, ps.scale; layer.epsilon), st

"`Dropout(rate)` is `dropout`, with a generator in its state. It does nothing in `Pliant.testmode`."
struct Dropout <: AbstractLayer
    rate::Float64

    Dropout(rate::Real) = (check_rate(rate); new(rate))
end

initialstates(rng::AbstractRNG, ::Dropout) = (; rng=Xoshiro(rand(rng, UInt64)), training=Val(true))

(layer::Dropout)(x::AbstractArray, ::NamedTuple, st::NamedTuple) =
    (st.training === Val(true) ? dropout(st.rng, x, layer.rate) : x), st

"""
    Conv(window, inputs => outputs, activation=identity; stride, pad, dilation, groups, use_bias)

`activation.(conv(x, weight, bias))`, where `window` is a tuple such as `(3, 3)`.
"""
struct Conv <: AbstractLayer
    weight_size::Dims
    activation::Any
    use_bias::Bool
    settings::NamedTuple
end

function Conv(
    window::Dims, (inputs, outputs)::Pair{<:Integer,<:Integer}, activation=identity;
    stride=1, pad=0, dilation=1, groups::Integer=1, use_bias::Bool=true,
)
    inputs % groups == 0 == outputs % groups ||
        throw(ArgumentError("$groups groups do not divide $inputs inputs and $outputs outputs"))
    return Conv(
        (window..., inputs ÷ groups, outputs), activation, use_bias,
        (; stride, pad, dilation, groups)
    )
end

initialparameters(rng::AbstractRNG, layer::Conv) =
    weight_and_bias(rng, layer.weight_size, last(layer.weight_size), layer.use_bias)

function (layer::Conv)(x::AbstractArray, ps::NamedTuple, st::NamedTuple)
    y = conv(x, ps.weight, layer.use_bias ? ps.bias : nothing; layer.settings...)
    return activated(layer.activation, y), st
end
