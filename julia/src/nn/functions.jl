# Activations, norms, attention and losses. Features come first and the batch last, as in Lux. On
# plain arrays each of these compiles a program of its own, so a model also runs outside `jit`.

"A setting that may be a traced number. A plain one takes the precision of what it meets."
setting(x)::Value =
    x isa PlainNumber && !(x isa Integer) ? C.pli_float(graph(), x) : tensor_value(x)

# ---- Activations: broadcast them ----

"`max(x, 0)`, with a gradient of 0 at 0."
relu(x::Symbolic) = same_type(C.pli_relu, as_number(x))

"`1 / (1 + exp(-x))`"
sigmoid(x::Symbolic) = real_function(C.pli_sigmoid, x)

"`x * sigmoid(x)`, also called SiLU."
swish(x::Symbolic) = real_function(C.pli_silu, x)

"GELU in its approximation by `tanh`, as in NNlib."
gelu(x::Symbolic) = real_function(C.pli_gelu_tanh, x)

"GELU in its exact form."
gelu_erf(x::Symbolic) = real_function(C.pli_gelu, x)

"`log(1 + exp(x))`"
softplus(x::Symbolic) = real_function(value -> C.pli_logaddexp(value, int(0)), x)

for f in (:relu, :sigmoid, :swish, :gelu, :gelu_erf, :softplus)
    @eval $f(x::PlainNumber) = tracing() ? $f(number(value_of(x))) : eagerly(x -> $f(x[]), fill(x))
    # One program for the whole array, and not a call for each element.
    @eval function Broadcast.broadcasted(
        ::Broadcast.DefaultArrayStyle{N}, ::typeof($f), x
    ) where {N}
        whole = Broadcast.materialize(x)
        N == 0 && return $f(whole[])
        return tracing() ? $f.(traced(whole)) : eagerly(x -> $f.(x), whole)
    end
end

# ---- Along a dimension ----

float_value(x::AbstractArray)::Value = value_of(float(traced(x)))

for (name, op) in ((:softmax, C.pli_softmax), (:logsoftmax, C.pli_log_softmax))
    @eval @doc $"    $name(x; dims=1)" function $name(x::AbstractArray; dims::Integer=1)
        tracing() || return eagerly(x -> $name(x; dims), x)
        return array($op(float_value(x), ndims(x) - one_dim(traced(x), dims)))
    end
end

"`logsumexp(x; dims=:)` is `log.(sum(exp, x; dims))`, but does not overflow."
function logsumexp(x::AbstractArray; dims=:)
    tracing() || return eagerly(x -> logsumexp(x; dims), x)
    return reduced(C.pli_logsumexp, float(traced(x)), dims)
end

# ---- Layers ----

"""
    linear(weight, x, bias=nothing)

`weight * x .+ bias`, where `x` may have any number of batch dimensions after its first.
"""
function linear(
    weight::AbstractMatrix, x::AbstractArray, bias::Union{Nothing,AbstractVector}=nothing
)
    tracing() || return eagerly(linear, weight, x, bias)
    expect_inner(traced(weight), traced(x))
    y = array(product_value(value_of(weight), value_of(x)))
    return bias === nothing ? y : y .+ bias
end

"""
    layernorm(x, scale=nothing, bias=nothing; epsilon=1e-5)

Normalizes along the first dimension to a mean of 0 and a variance of 1, then scales and shifts.
"""
function layernorm(x::AbstractArray, scale=nothing, bias=nothing; epsilon::PlainNumber=1e-5)
    tracing() || return eagerly((arrays...) -> layernorm(arrays...; epsilon), x, scale, bias)
    return array(C.pli_layer_norm(float_value(x), tensor_value(scale), tensor_value(bias), epsilon))
end

"""
    rmsnorm(x, scale=nothing; epsilon=1e-5)

Divides by the root mean square along the first dimension, then scales.
"""
function rmsnorm(x::AbstractArray, scale=nothing; epsilon::PlainNumber=1e-5)
    tracing() || return eagerly((arrays...) -> rmsnorm(arrays...; epsilon), x, scale)
    return array(C.pli_rms_norm(float_value(x), tensor_value(scale), epsilon))
end

"""
    rope(x, positions; base=10_000)

Rotary position embedding. `x` is `(d, heads, tokens, batch...)`, and `positions`, from 1, is
`(tokens, batch...)`. Elements `i` and `i + d/2` turn by `(position - 1) / base^(2(i - 1)/d)`.
"""
function rope(x::AbstractArray, positions::AbstractArray; base::Real=10_000)
    tracing() || return eagerly(rope_with_base, x, positions, base)
    d = size(x, 1)
    frequencies = Float32.(float(base) .^ (traced(0:2:(d - 2)) ./ -d))
    offsets = from_zero(broadcast_to(positions, as_dims(size(x)[3:end])))
    return array(C.pli_rope(value_of(x), offsets, value_of(frequencies)))
end

rope_with_base(x, positions, base) = rope(x, positions; base)

"""
    dropout(rng, x, rate)

Zeroes each element with probability `rate`, and divides the others by `1 - rate`.
"""
function dropout(rng::AbstractRNG, x::AbstractArray, rate::Real)
    check_rate(rate)
    tracing() || return eagerly(dropout, rng, x, rate)
    return array(C.pli_dropout(float_value(x), setting(rate), next_key(rng)))
end

function check_rate(rate::Real)::Nothing
    rate isa Symbolic &&
        return refuse_where(value_of(!((rate .>= 0) & (rate .<= 1))), "a rate is outside 0 to 1")
    0 <= rate <= 1 || throw(ArgumentError("a rate is between 0 and 1, not $rate"))
    return nothing
end

"""
    attention(q, k, v; causal=false, mask, bias, scale, window, offsets, dropout, rng, cache)

`q` is `(d, heads, queries, batch...)`, and `k` and `v` are `(d, kv heads, keys, batch...)`. The
result has the size of `q`. No matrix of scores is kept, in the gradient either.

- `mask` (true to attend) and `bias` broadcast to `(keys, queries, heads, batch...)`. Masked keys
  have no effect, and a query that sees no key gives zeros.
- `scale` is `1 / sqrt(d)` by default. With a `window`, a query sees only keys less than that far.
- With `offsets`, `q`, `k` and `v` are `(d, heads, tokens)`, and sequence `r` is the tokens
  `offsets[r] + 1:offsets[r + 1]`, so that nothing is padded.
- `dropout` is a rate for the probabilities, and needs an `rng`.
- With a `cache`, `k` and `v` are kept, and `q` attends to all keys so far. See `advance!`.
"""
function attention(
    q::AbstractArray, k::AbstractArray, v::AbstractArray; causal::Bool=false, mask=nothing,
    bias=nothing, scale=nothing, window=nothing, offsets=nothing, dropout=nothing, rng=nothing,
    cache=nothing,
)
    if !tracing()
        keywords = (; causal, mask, bias, scale, window, offsets, dropout, rng, cache)
        return eagerly((q, k, v, keywords) -> attention(q, k, v; keywords...), q, k, v, keywords)
    end
    dropout === nothing || rng !== nothing ||
        throw(ArgumentError("attention's dropout needs an rng"))
    dropout === nothing || check_rate(dropout)
    scores(x) = x === nothing ? nothing : stretchable(traced(x), as_dims((
        cache === nothing ? size(k, 3) : size(x, 1), size(q, 3), size(q, 2), size(q)[4:end]...
    )))
    chosen = options(
        C.pli_attention_options, :causal => causal, :mask => scores(mask), :bias => scores(bias),
        :scale => setting(scale), :window => tensor_value(window),
        :query_offsets => tensor_value(offsets),
        :dropout => setting(dropout), :dropout_key => dropout === nothing ? nothing : next_key(rng),
    )
    cache === nothing &&
        return array(C.pli_attention(value_of(q), value_of(k), value_of(v), chosen))
    cache isa TracedCache ||
        throw(TraceError("pass the KVCache as an argument of a compiled function"))
    causal || throw(ArgumentError("attention with a cache must be causal"))
    check_current(cache.trace)
    # A cache's pages have a fixed size.
    heads(x) = reshaped(value_of(x), Dim[d <= 2 ? Int(n) : n for (d, n) in enumerate(size(x))])
    layer = "layer$(cache.layers += 1)"
    return array(C.pli_kv_attention(cache.pointer, layer, heads(q), heads(k), heads(v), chosen))
end

# ---- Classes, which are numbered from 1 ----

function class_ids(targets::AbstractArray, classes::Dim, dims::Tuple)::Value
    eltype(targets) <: Integer && eltype(targets) !== Bool ||
        throw(ArgumentError("classes are integers, not $(eltype(targets))"))
    expect_same_dims(as_dims(dims), traced(targets).dims)
    C.pli_check(cast(Int, value_of(targets)), int(0), value_of(classes + 1), "BoundsError: class")
    return from_zero(reshaped(value_of(targets), as_dims(dims)))
end

"""
    crossentropy(logits, targets)

`-logsoftmax(logits)[target]` for each target, and 0 where the target is 0, as for padding. `logits`
is `(classes, batch...)`, and `targets` and the result are `(batch...)`.
"""
function crossentropy(logits::AbstractArray, targets::AbstractArray)
    tracing() || return eagerly(crossentropy, logits, targets)
    ids = class_ids(targets, size(logits, 1), size(logits)[2:end])
    return array(C.pli_cross_entropy(value_of(logits), ids))
end

"""
    linear_crossentropy(weight, x, targets; bias=nothing)

`sum(crossentropy(linear(weight, x, bias), targets))`, with logits for only a few hundred targets at
a time, in the gradient too.
"""
function linear_crossentropy(
    weight::AbstractMatrix, x::AbstractArray, targets::AbstractArray; bias=nothing
)
    tracing() || return eagerly(
        (bias, arrays...) -> linear_crossentropy(arrays...; bias), bias, weight, x, targets
    )
    expect_inner(traced(weight), traced(x))
    ids, rows =
        class_ids(targets, size(weight, 1), size(x)[2:end]), C.pli_transpose(value_of(weight), 0, 1)
    return number(C.pli_linear_cross_entropy(value_of(x), rows, tensor_value(bias), ids, C_NULL))
end

"""
`onehot(ids, classes)` is a `Bool` array `(classes, size(ids)...)`, true at each id, and false for
0.
"""
function onehot(ids::AbstractArray, classes::Integer)
    tracing() || return eagerly(onehot, ids, classes)
    count = as_dim(classes)
    ids = array(C.pli_unsqueeze(class_ids(ids, count, size(ids)), -1))
    return ids .== (0:(count - 1))
end

"`onecold(x)` is the index of the greatest element along the first dimension, which it drops."
function onecold(x::AbstractArray)
    tracing() || return eagerly(onecold, x)
    expect_items(traced(x), 1)
    return from_one(C.pli_argmax(value_of(x), -1))
end

"""
    sample(rng, logits; temperature, top_k, top_p, min_p)

Draws a class along the first dimension of `logits`, which it drops. A temperature of 0 takes the
likeliest. Each setting is a number, or an array with one for each row, and is off by default.
"""
function sample(
    rng::AbstractRNG, logits::AbstractArray; temperature=nothing, top_k=nothing, top_p=nothing,
    min_p=nothing,
)
    settings = (; temperature, top_k, top_p, min_p)
    tracing() || return eagerly(
        (rng, logits, settings) -> sample(rng, logits; settings...), rng, logits, settings
    )
    chosen = options(C.pli_sample_options, (name => setting(x) for (name, x) in pairs(settings))...)
    return from_one(C.pli_sample(value_of(logits), next_key(rng), chosen))
end
