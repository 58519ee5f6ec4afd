# Matrix products. With the axes reversed, Julia's `a * b` is the library's `b` times `a`.

function expect_inner(a::Traced, b::Traced)::Nothing
    expect(same_size(size(a, 2), size(b, 1))) do
        DimensionMismatch("cannot multiply size $(shape_text(a.dims)) and $(shape_text(b.dims))")
    end
end

function product_value(a::Value, b::Value)::Value
    type = arithmetic_type(promote_type(eltype_of(a), eltype_of(b)))
    return cast(type, C.pli_matmul(cast(type, b), cast(type, a)))
end

is_covector(x)::Bool = x isa Traced ? x.is_covector : x isa PlainCovector

function matrix_product(left::AbstractArray, right::AbstractArray)
    a, b = traced(left), traced(right)
    expect_inner(a, b)
    result = array(product_value(reshaped(value_of(a), Dim[size(a, 1), size(a, 2)]), value_of(b)))
    is_covector(left) || return result
    return ndims(b) == 1 ? result[1] : covector(result)
end

let matrix = Traced{<:Any,2}, vector = Traced{<:Any,1}
    operands = Any[
        (matrix, matrix), (matrix, vector), (vector, matrix), (matrix, PlainVector),
        (PlainVector, matrix)
    ]
    for plain in (
        PlainMatrix, Adjoint{<:PlainNumber,<:PlainArray{1}},
        Transpose{<:PlainNumber,<:PlainArray{1}}
    )
        push!(operands, (plain, matrix), (plain, vector), (matrix, plain), (vector, plain))
    end
    for (left, right) in operands
        @eval Base.:*(a::$left, b::$right) = matrix_product(a, b)
    end
    # LinearAlgebra would order these by their sizes, and so compile again when the order changes.
    @eval Base.:*(a::$matrix, b::$matrix, c::$matrix) = (a * b) * c
end

for (left, right) in ((Traced, Traced), (Traced, Plain), (Plain, Traced))
    @eval LinearAlgebra.dot(a::$left, b::$right) = vec(traced(a))' * vec(traced(b))
end

"""
    batched_mul(a, b)

The product of each matrix `a[:, :, i...]` with `b[:, :, i...]`. The batch dimensions broadcast.
"""
function batched_mul(left::AbstractArray, right::AbstractArray)
    tracing() || return eagerly(batched_mul, left, right)
    a, b = traced(left), traced(right)
    min(ndims(a), ndims(b)) >= 2 ||
        throw(DimensionMismatch("batched_mul needs 2 or more dimensions"))
    expect_inner(a, b)
    batch = broadcast_dims(Any[(; dims=x.dims[3:end]) for x in (a, b)])
    return array(product_value((stretchable(x, Dim[x.dims[1:2]; batch]) for x in (a, b))...))
end

"Each matrix `x[:, :, i...]`, transposed."
batched_transpose(x::AbstractArray) = PermutedDimsArray(x, (2, 1, 3:ndims(x)...))
