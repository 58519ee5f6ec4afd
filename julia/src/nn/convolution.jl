# Convolution and pooling on arrays `(spatial..., channels, batch)`, with NNlib's meanings.

function per_dimension(given, count::Int)::Vector{Dim}
    given isa Integer && return Dim[as_dim(given) for _ in 1:count]
    length(given) == count ||
        throw(ArgumentError("expected $count values, one for each spatial dimension"))
    return as_dims(given)
end

"Calls `f` with the library's options. `pad` may also have a pair for each dimension."
function with_window(f::Function, count::Int; stride, pad, dilation, groups::Integer=1)
    margins =
        pad isa Integer || length(pad) != 2count ? repeat(per_dimension(pad, count); inner=2) :
        as_dims(pad)
    before, after = shape_values(margins[1:2:end]), shape_values(margins[2:2:end])
    strides, dilations =
        (Int64[Int(n) for n in reverse(per_dimension(x, count))] for x in (stride, dilation))
    groups >= 1 || throw(ArgumentError("groups is 1 or more, not $groups"))
    return GC.@preserve before after strides dilations f(options(
        C.pli_window_options, :strides => pointer(strides), :dilations => pointer(dilations),
        :padding_before => pointer(before), :padding_after => pointer(after),
        :groups => Int(groups),
    ))
end

"""
    conv(x, weight, bias=nothing; stride=1, pad=0, dilation=1, groups=1, flipped=false)

A convolution over 1 to 3 dimensions. `x` is `(spatial..., channels, batch)`, and `weight` is
`(window..., channels ÷ groups, outputs)`. As in NNlib the window is reversed, unless `flipped`,
which gives the cross-correlation that PyTorch calls convolution.
"""
function conv(
    x::AbstractArray, weight::AbstractArray, bias=nothing; stride=1, pad=0, dilation=1, groups=1,
    flipped::Bool=false,
)
    tracing() || return eagerly(
        (arrays...) -> conv(arrays...; stride, pad, dilation, groups, flipped), x, weight, bias
    )
    rank = ndims(x)
    rank == ndims(weight) >= 3 ||
        throw(DimensionMismatch("conv needs two arrays of one rank, 3 or more"))
    expect(same_size(size(x, rank - 1), size(weight, rank - 1) * groups)) do
        given, needed = shape_text(size(x)), shape_text(size(weight))
        DimensionMismatch("an input of size $given does not fit a weight of size $needed")
    end
    spatial = 1:(rank - 2)
    window = flipped ? traced(weight) : reverse(traced(weight); dims=spatial)
    input = permuted(traced(x), (rank - 1, spatial..., rank))
    kernel = permuted(window, (rank, rank - 1, spatial...))
    y = with_window(rank - 2; stride, pad, dilation, groups) do chosen
        C.pli_convolution(input, kernel, tensor_value(bias), chosen)
    end
    return permutedims(array(y), ((spatial .+ 1)..., 1, rank))
end

function pool(op::Function, x::AbstractArray, window::Tuple; stride, pad)
    sizes = shape_values(as_dims(window))
    return with_window(length(sizes); stride, pad, dilation=1) do chosen
        array(op(value_of(x), length(sizes), sizes, chosen))
    end
end

"""
`maxpool(x, window; stride=window, pad=0)` takes the maximum of each window over the first
dimensions.
"""
function maxpool(x::AbstractArray, window::Tuple; stride=window, pad=0)
    tracing() || return eagerly(x -> maxpool(x, window; stride, pad), x)
    return pool(C.pli_max_pool, x, window; stride, pad)
end

"`meanpool(x, window; stride=window, pad=0)` takes the mean, in which padding counts as zeros."
function meanpool(x::AbstractArray, window::Tuple; stride=window, pad=0)
    tracing() || return eagerly(x -> meanpool(x, window; stride, pad), x)
    return pool(C.pli_sum_pool, x, window; stride, pad) ./ prod(window)
end
