# Arithmetic on traced numbers. Julia's promotion rules choose each type, and never the library's.

function as(type::Type, x::Real)::Value
    x isa Symbolic && return cast(type, value_of(x))
    return value_of(x isa Integer && type <: Integer && type !== Bool ? x % type : convert(type, x))
end

promoted(a::Real, b::Real)::Type = promote_type(plain_type(a), plain_type(b))
arithmetic_type(type::Type)::Type = type === Bool ? Int : type

"Integer arithmetic on sizes gives a size."
result_of(value::Value, a::Real, b::Real) =
    a isa TracedNumber || b isa TracedNumber ? number(value) : size_or_number(value)

combine(op::Function, type::Type, a::Real, b::Real) =
    result_of(cast(type, op(as(type, a), as(type, b))), a, b)

function multiply(a::Real, b::Real)
    type = promoted(a, b)
    if type <: AbstractFloat && Bool in (plain_type(a), plain_type(b))
        # In Julia `false` is a strong zero: it makes even NaN zero.
        flag, x = plain_type(a) === Bool ? (a, b) : (b, a)
        return number(C.pli_where(value_of(flag), as(type, x), as(type, 0)))
    end
    return combine(C.pli_mul, type, a, b)
end

mixes_signs(a::Real, b::Real)::Bool =
    promoted(a, b) <: Unsigned && (plain_type(a) <: Signed || plain_type(b) <: Signed)

is_exact(type::Type, x::Real)::Bool =
    plain_type(x) in (type, Bool) || (!(x isa Symbolic) && convert(type, x) == x)

# Julia compares exact values, so an operand must not be rounded to the other's type.
function compare(op::Function, plain_op::Function, a::Real, b::Real)
    type = promoted(a, b)
    if type <: AbstractFloat
        narrow = plain_type(a isa Symbolic && plain_type(a) <: AbstractFloat ? a : b)
        type =
            narrow <: AbstractFloat && is_exact(narrow, a) && is_exact(narrow, b) ? narrow : Float64
    end
    value = op(as(type, a), as(type, b))
    if mixes_signs(a, b)
        signed, if_negative = plain_type(a) <: Signed ? (a, plain_op(-1, 0)) : (b, plain_op(0, -1))
        value = C.pli_where(C.pli_lt(value_of(signed), int(0)), value_of(if_negative), value)
    end
    decided = a isa TracedNumber || b isa TracedNumber ? nothing : decide(value)
    return decided === nothing ? number(value) : decided
end

"The quotient and the remainder, with the quotient rounded down or toward zero."
function divide(a::Real, b::Real, rounds_down::Bool)
    type = promoted(a, b)
    mixes_signs(a, b) &&
        throw(TraceError("convert signed and unsigned to one type before dividing"))
    x, y = as(type, a), as(type, b)
    if type <: AbstractFloat
        remainder = rounds_down ? C.pli_mod(x, y) : C.pli_fmod(x, y)
        return C.pli_round(C.pli_div(C.pli_sub(x, remainder), y)), remainder
    end
    if b isa TracedNumber
        refuse_where(C.pli_eq(y, int(0)), "DivideError")
    else
        expect(() -> DivideError(), C.pli_ne(as(Int, b), int(0)))
    end
    quotient, remainder = C.pli_floor_div(x, y), C.pli_mod(x, y)
    rounds_down && return quotient, remainder
    signs_differ = C.pli_xor(C.pli_lt(x, int(0)), C.pli_lt(y, int(0)))
    rounded = C.pli_and(signs_differ, C.pli_ne(remainder, int(0)))
    return C.pli_where(rounded, C.pli_add(quotient, int(1)), quotient),
        C.pli_where(rounded, C.pli_sub(remainder, y), remainder)
end

division(part::Int, rounds_down::Bool, a::Real, b::Real) =
    result_of(cast(promoted(a, b), divide(a, b, rounds_down)[part]), a, b)

function integer_power(x::Real, n::Int)
    n < 0 && plain_type(x) <: Integer && throw(DomainError(n, "an integer has no negative power"))
    n < 0 && return integer_power(inv(x), -n)
    n <= 1 && return n == 1 ? x : one(plain_type(x))
    half = integer_power(x * x, n ÷ 2)
    return isodd(n) ? half * x : half
end

function power(a::Real, b::Real)
    promoted(a, b) <: AbstractFloat && return combine(C.pli_pow, promoted(a, b), a, b)
    b isa Integer || throw(TraceError("an integer to a traced power: convert it to a float"))
    return a isa Symbolic ? integer_power(a, Int(b)) : a^Int(b)
end

function shift(a::Real, b::Real, left::Bool, logical::Bool)
    type, count = arithmetic_type(plain_type(a)), as(Int, b)
    right = logical || type <: Unsigned ? C.pli_shift_right_logical : C.pli_shift_right_arithmetic
    x, distance = as(type, a), cast(type, C.pli_min(C.pli_abs(count), int(64)))
    goes_left = left ? C.pli_ge(count, int(0)) : C.pli_lt(count, int(0))
    return number(C.pli_where(goes_left, C.pli_shift_left(x, distance), right(x, distance)))
end

const BINARY = Pair{Symbol,Expr}[
    :+ => :(combine(C.pli_add, arithmetic_type(promoted(a, b)), a, b)),
    :- => :(combine(C.pli_sub, arithmetic_type(promoted(a, b)), a, b)),
    :* => :(multiply(a, b)),
    :/ => :(combine(C.pli_div, float(promoted(a, b)), a, b)),
    :^ => :(power(a, b)),
    :min => :(combine(C.pli_min, promoted(a, b), a, b)),
    :max => :(combine(C.pli_max, promoted(a, b), a, b)),
    :& => :(combine(C.pli_and, promoted(a, b), a, b)),
    :| => :(combine(C.pli_or, promoted(a, b), a, b)),
    :xor => :(combine(C.pli_xor, promoted(a, b), a, b)),
    :<< => :(shift(a, b, true, false)),
    :>> => :(shift(a, b, false, false)),
    :>>> => :(shift(a, b, false, true)),
    :div => :(division(1, false, a, b)),
    :rem => :(division(2, false, a, b)),
    :fld => :(division(1, true, a, b)),
    :mod => :(division(2, true, a, b)),
    :cld => :(fld(a, b) + result_of(as(promoted(a, b), as_number(mod(a, b)) != 0), a, b)),
    :mod1 => :(mod(a, b) + result_of(as(promoted(a, b), as_number(mod(a, b)) == 0), a, b) * b),
    :atan => :(combine(C.pli_atan2, float(promoted(a, b)), a, b)),
    :(==) => :(compare(C.pli_eq, ==, a, b)),
    :< => :(compare(C.pli_lt, <, a, b)),
    :<= => :(compare(C.pli_le, <=, a, b)),
]

# Base has methods of its own for some of the plain types, which a wider one would be ambiguous
# with.
const OPERAND_TYPES = let symbolic = (TracedNumber, Size), plain = (PlainNumber, Bool, Int)
    [
        vec(collect(Iterators.product(symbolic, symbolic)))
        vec(collect(Iterators.product(symbolic, plain)))
        vec(collect(Iterators.product(plain, symbolic)))
    ]
end

for (name, body) in BINARY, (left, right) in OPERAND_TYPES
    @eval Base.$name(a::$left, b::$right) = $body
end

Base.:^(a::Union{Float16,Float32}, b::Size) = power(a, b)
Base.:^(a::Float64, b::Size) = power(a, b)
Base.literal_pow(::typeof(^), x::Symbolic, ::Val{n}) where {n} =
    integer_power(n < 0 ? float(x) : x, n)

"A size as a number, whose comparisons are part of the program."
as_number(x) = x isa Size ? number(value_of(x)) : x

function Base.ifelse(flag::TracedNumber{Bool}, a::Real, b::Real)
    type = promoted(a, b)
    return number(cast(type, C.pli_where(value_of(flag), as(type, a), as(type, b))))
end

Base.ifelse(flag::TracedNumber{Bool}, a::AbstractArray, b::AbstractArray) =
    cond(flag, Returns(a), Returns(b))

Base.clamp(x::Symbolic, low::Real, high::Real) = min(max(x, low), high)
Base.clamp(x::Size, low::Integer, high::Integer) = min(max(x, low), high)
Base.fma(a::TracedNumber, b::TracedNumber, c::TracedNumber) = a * b + c

# ---- One operand ----

real_function(op::Function, x::Symbolic) = number(op(as(float(plain_type(x)), x)))

for name in (
    :sqrt, :cbrt, :exp, :exp2, :expm1, :log, :log2, :log10, :log1p, :sin, :cos, :tan, :asin, :acos,
    :atan, :sinh, :cosh, :tanh, :asinh, :acosh, :atanh,
)
    @eval Base.$name(x::Symbolic) = real_function(C.$(Symbol(:pli_, name)), x)
end

for name in (:isnan, :isinf, :isfinite)
    @eval Base.$name(x::TracedNumber) =
        number(C.$(Symbol(:pli_, name))(as(float(plain_type(x)), x)))
end

for (mode, op) in (
    RoundNearest => C.pli_round, RoundDown => C.pli_floor, RoundUp => C.pli_ceil,
    RoundToZero => C.pli_trunc,
)
    @eval Base.round(x::TracedNumber, ::$(typeof(mode))) =
        plain_type(x) <: Integer ? x : number($op(value_of(x)))
end

Base.round(type::Type{<:PlainInteger}, x::TracedNumber, mode::RoundingMode) = type(round(x, mode))

same_type(op::Function, x::Symbolic) = result_of(cast(plain_type(x), op(value_of(x))), x, x)

Base.:-(x::Symbolic) = result_of(C.pli_neg(as(arithmetic_type(plain_type(x)), x)), x, x)
Base.:!(x::TracedNumber{Bool}) = same_type(C.pli_not, x)
Base.:~(x::Symbolic) = same_type(C.pli_not, x)
Base.abs(x::Symbolic) = same_type(C.pli_abs, x)
Base.sign(x::TracedNumber) = same_type(C.pli_sign, x)
Base.inv(x::Symbolic) = one(plain_type(x)) / x
Base.iseven(x::Symbolic) = mod(x, plain_type(x)(2)) == 0
Base.isodd(x::Symbolic) = mod(x, plain_type(x)(2)) == 1
Base.zero(x::Symbolic) = zero(plain_type(x))
Base.one(x::Symbolic) = one(plain_type(x))
Base.eps(::Type{TracedNumber{T}}) where {T} = eps(T)
Base.typemin(::Type{TracedNumber{T}}) where {T} = typemin(T)
Base.typemax(::Type{TracedNumber{T}}) where {T} = typemax(T)

# ---- Conversions ----

"`type(x)`, which like Julia's refuses a value that an integer type cannot hold."
function converted(type::Type, value::Value)::Value
    source, result = eltype_of(value), cast(type, value)
    (source === type || source === Bool || type <: AbstractFloat) && return result
    source <: Integer && typemin(type) <= typemin(source) && typemax(source) <= typemax(type) &&
        return result
    fault = C.pli_ne(cast(source, result), value)
    fault =
        C.pli_or(fault, C.pli_xor(C.pli_lt(cast(Float64, result), int(0)), C.pli_lt(value, int(0))))
    refuse_where(fault, "InexactError: a value is not an exact $type")
    return result
end

for type in keys(DTYPES)
    @eval (::Type{$type})(x::TracedNumber) = number(converted($type, value_of(x)))
    type <: AbstractFloat && @eval (::Type{$type})(n::Size) = number(as($type, n))
    type <: Integer && type !== Int && @eval (::Type{$type})(n::Size) = $type(Int(n))
end

function Base.Int(n::Size)
    found = guarded(value_of(n))
    found === nothing &&
        throw(TraceError("a loop's index has no value yet, so it cannot be an Int"))
    return found
end

Base.rem(x::TracedNumber{<:Integer}, type::Type{<:PlainInteger}) =
    type === Bool ? isodd(x) : number(as(type, x))
Base.float(x::Symbolic) = number(as(float(plain_type(x)), x))
Base.print(io::IO, n::Size) = is_current(n.trace) ? print(io, Int(n)) : show(io, n)
Base.string(n::Size) = sprint(print, n)
Base.hash(n::Size, seed::UInt) = hash(Int(n), seed)

TracedNumber{T}(x::TracedNumber) where {T} = T(x)
TracedNumber{T}(x::Union{Size,PlainNumber,Rational,AbstractIrrational}) where {T} =
    number(x isa Size ? converted(T, value_of(x)) : value_of(convert(T, x)))
Size(n::PlainInteger) = Size(current(), int(Int(n)), Int(n))

Base.promote_rule(::Type{TracedNumber{T}}, ::Type{TracedNumber{S}}) where {T,S} =
    TracedNumber{promote_type(T, S)}
Base.promote_rule(::Type{TracedNumber{T}}, ::Type{Size}) where {T} =
    TracedNumber{promote_type(T, Int)}
Base.promote_rule(::Type{TracedNumber{T}}, ::Type{S}) where {T,S<:Union{PlainNumber,Rational}} =
    TracedNumber{promote_type(T, S)}
Base.promote_rule(::Type{S}, ::Type{TracedNumber{T}}) where {T,S<:AbstractIrrational} =
    TracedNumber{promote_type(T, S)}
Base.promote_rule(::Type{Size}, ::Type{S}) where {S<:PlainNumber} =
    S <: Integer ? Size : TracedNumber{S}
Base.promote_rule(::Type{S}, ::Type{Size}) where {S<:AbstractIrrational} = TracedNumber{Float64}
