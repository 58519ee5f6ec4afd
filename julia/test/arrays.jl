const SIZES = (5, 0, 1, 2, 37)

smooth(x::Real) = ifelse(abs(x) < 1, x^2 / 2, abs(x) - oftype(x, 0.5))

@testset "broadcasting and promotion" begin
    cases = @cases (x, i, b, s) begin
        x .* 0.5
        x .* 0.5f0 .+ 1
        x .* s .- π
        x ./ size(x, 2) .+ sqrt(Float32(size(x, 1)))
        -x + 2x - x / 3
        (i ./ 2, i .+ 1, i .* Int32(2), i .* 1.5f0, i .^ 2, x .^ -2, abs.(x) .^ 1.5f0, 2 .^ x)
        (b .+ b, b .* b, .-b, .!b, b .& (x .> 0), b .| false, xor.(b, true), b .* (x ./ 0))
        (i .÷ 3, i .% 3, fld.(i, -3), mod.(i, -3), cld.(i, 3), mod1.(i, 3), 7 .÷ (2 .* i .+ 1))
        (x .÷ 0.3f0, x .% 0.3f0, fld.(x, 0.3f0), mod.(x, 0.3f0))
        (i .<< 2, i .>> 1, i .>>> 1, i .<< i, .~i, i .% UInt8, iseven.(i), isodd.(i))
        ((i .% UInt64) .> i, (i .% UInt8) .+ 0xf0, (i .% UInt8) .== i)
        (x .== 0.1, x .< 1, x .>= s, x .!= i, Float32.(i .+ 2^24) .== i .+ 2^24)
        (
            round.(x), floor.(Int, x), ceil.(Int32, x), trunc.(x), round.(Int, x), Float16.(x) .* 3,
            Float64.(i)
        )
        (
            exp.(x), log.(abs.(x)), tanh.(x), sin.(i), expm1.(x), atan.(x), atan.(x, s), cbrt.(x),
            inv.(x)
        )
        (
            sign.(x), abs.(i), abs2.(x), max.(x, 0), min.(i, x), clamp.(x, -1, 0.5f0), isnan.(x),
            iszero.(i)
        )
        (smooth.(x), map(smooth, x), map(+, x, x), zero.(x), muladd.(x, x, 1), x .* 1//3)
        (x .+ [1, 2, 3], x .* (1:3), x .+ sum(x; dims=2), (1, 2, 3) .* x, [1, 2] .* s)
        (1:size(x, 2)) .<= (1:size(x, 2))'
        (x == x, size(x) .* 2, [s, 1], (s + 1) * size(x, 2))
    end
    integers(n) = Int32[rand(RNG, -9:9) for _ in 1:3, _ in 1:n]
    calls = [(floats(3, n), integers(n), rand(RNG, Bool, 3, n), floats()) for n in SIZES]
    compare_cases(cases, calls)
end

@testset "shapes and indexing" begin
    cases = @cases (x, ids) begin
        (
            reshape(x, 12, :), reshape(x, 2, 2, size(x, 2), size(x, 3)), vec(x), vec(x)',
            permutedims(vec(x))
        )
        (
            permutedims(x, (3, 1, 2)), x[:, 1, :]', transpose(x[2, :, :]),
            dropdims(x[:, 1:1, :]; dims=2)
        )
        (
            x[2:3, :, :], x[:, end, 2:end], x[end:-1:1, 1, :], x[:, :, 1:2:end],
            x[[1, 1, 4], [3, 2], :], x[:]
        )
        (x[ids, 1, :], x[ids', :, :], x[[true, false, true, true], :, :], x[:, :, :, 1], x[2:5:end])
        (view(x, 1, :, :), selectdim(x, 2, 2:3), [10, 20, 30, 40][ids], [1 2 3 4; 5 6 7 8][:, ids])
        (i -> [5, 6, 7, 8][i]).(ids)
        (vcat(x, x), hcat(x, x[:, 1:1, :]), cat(x, x; dims=4))
        (
            vcat(ids, 0.5f0), vcat(0, ids), vcat([1, 2], ids), hcat(ids, ids),
            cat(zeros(4, 3), x; dims=3)
        )
        (stack([x, 2x]), stack((ids, ids); dims=1), reduce(hcat, [ids, ids]), [ids; ids], [ids ids])
        (
            reverse(x), reverse(x; dims=2), repeat(ids, 2), repeat(ids, 1, 3),
            repeat(x; inner=(1, 2, 1))
        )
        (triu(x[:, 1, :]), tril(x[:, 1, :], 1), repeat(x; outer=(2, 1, 2)))
        (
            zeros(Float32, 2, length(ids)), ones(length(ids)), fill(3, length(ids), 2),
            trues(length(ids))
        )
        (ids[1:(end ÷ 2)], zeros(cld(length(ids), 4), length(ids) % 3), mod1(length(ids), 3))
        (collect(length(ids):-2:1), collect(axes(x, 3)), eachindex(ids) .* 2, zero(x), 3 in ids)
        let y =
            copy(x); y[1, :, :] .= 0; y[2:3, 2, :] .+= 1; y[4, :, :] = x[1, :, :]; y .*= 2; y end
        let y = similar(x, Int, 4); fill!(y, 1); y[ids] = ids .* 3; y[1] = length(ids); y end
        let y = copy(x); y[y .> 0] .= 1; @views y[:, 1, :] .+= y[:, 2, :]; y end
    end
    compare_cases(cases, [(floats(4, 3, n), rand(RNG, 1:4, n + 2 * (n > 1))) for n in SIZES])
end

@testset "reductions and products" begin
    cases = @cases (x, w, i) begin
        (
            sum(x), sum(x; dims=2), sum(abs2, x; dims=(1, 2)), sum(x; dims=3), prod(x; dims=1),
            sum(x; init=1.0)
        )
        (
            sum(i), prod(i; dims=1), reduce(+, i), sum(x .> 0), count(>(0), x; dims=1), any(x .> 1),
            all(<(1), x; dims=2)
        )
        (
            maximum(x; dims=1), minimum(i; dims=1), maximum(abs, x; init=0f0), extrema(w),
            argmax(vec(w))
        )
        (
            mean(x; dims=1), mean(x), mean(i; dims=1), var(x; dims=1), std(w; corrected=false),
            norm(x), norm(x, 1)
        )
        (
            cumsum(x; dims=2), cumsum(vec(i)), diff(x; dims=1), sort(x; dims=1, rev=true),
            sortperm(vec(i))
        )
        (
            w * x, x' * w', x * x', w * w[1, :], w[:, 1]' * w, w[:, 1]' * w[:, 2],
            w[:, 1] * x[1, :]', dot(x, x)
        )
        (w' * w * x, [1 2 3] * x, w * ones(3), [1, 2, 3]' * x, i' * i, 2 * w * x, w * x * 2)
    end
    compare_cases(
        cases, [(floats(3, n), floats(4, 3), rand(RNG, Int32.(-3:3), 3, n)) for n in SIZES]
    )

    a, b = floats(2, 3, 4), floats(3, 5, 4)
    @test batched_mul(a, b) ≈ stack(a[:, :, i] * b[:, :, i] for i in 1:4)
    @test jit(
        a -> batched_mul(batched_transpose(a), a[:, :, 1])
    )(a) ≈ stack(a[:, :, i]' * a[:, :, 1] for i in 1:4)
end

@testset "any kind of array is an argument" begin
    x, double = floats(4, 6), jit(x -> 2 .* x)
    @test compiles(() -> for y in (x, x', view(x, 2:3, 1:2:5)); @test double(y) == 2y end) == 1
    @test jit((v, w, r, b) -> (v * w, r .* b))(
        x[:, 1]', x[:, 2], 1:2, BitVector([0, 1])
    )[1] ≈ dot(x[:, 1], x[:, 2])
    @test_throws "no element type ComplexF64" double([1.0im])
end

@testset "a size of 1 stretches, as in Julia" begin
    add = jit((a, b) -> a .+ b)
    @test add(ones(2, 3), ones(2, 3)) == fill(2, 2, 3)
    @test @test_logs((:warn, r"compiles again"), add(ones(2, 1), ones(1, 4))) == fill(2, 2, 4)
    @test compiles(() -> @test add(ones(5, 1), ones(1, 0)) == zeros(5, 0)) == 0
    @test_throws DimensionMismatch add(ones(2, 3), ones(2, 4))
end

@testset "errors are Julia's own, in later calls too" begin
    f = jit((x, y, n) -> (x[n], maximum(y), reshape(y, 2, :), 6 ÷ (n - 2)))
    @test f([1, 2, 3], [4, 5], 3) == (3, 5, [4; 5;;], 6)
    count = compiles() do
        @test_throws BoundsError f([1, 2, 3], [4, 5], 4)
        @test_throws BoundsError f([1, 2, 3], [4, 5], 0)
        @test_throws ArgumentError f([1], Int[], 1)
        @test_throws DimensionMismatch f([1], [1, 2, 3], 1)
        @test_throws DivideError f([1, 2], [4, 5], 2)
    end
    @test count == 0
    @test_throws "size (3) at index [2:4]" jit(x -> x[2:(end + 1)])(ones(3))
    @test_throws "size (2, 3) and (2, 3)" jit(x -> x * x)(ones(2, 3))
    @test_throws DimensionMismatch jit(+)(ones(2, 1), ones(2, 3))
    @test_throws DimensionMismatch jit(vcat)(ones(2, 1), ones(2, 3))

    g = jit((ids, x, d) -> ([1, 2, 3][ids], Int8.(x), 6 .÷ d))
    @test g([3], [2.0], [2]) == ([3], [2], [3])
    @test_throws r"BoundsError: index 4" g([4], [2.0], [2])
    @test_throws r"BoundsError: index 0" g([0], [2.0], [2])
    for x in (0.5, NaN, 128.0)
        @test_throws "InexactError" g([1], [x], [2])
    end
    @test_throws "DivideError" g([1], [2.0], [0])
end

@testset "what cannot be traced is refused" begin
    x = floats(3, 2)
    for (f, advice) in (
        (x -> sum(x) > 0 ? x : -x) => "ifelse",
        (x -> (y = zeros(Float32, 3); y .= x[:, 1])) => "similar",
        (x -> x[x .> 0]) => "mask",
        (x -> (a -> sum(a .* x)).(x)) => "cannot combine an element",
        (x -> x .= 0) => "`copy` it",
        (x -> vec(copy(x)) .= 0) => "`copy` it",
        (x -> (y = copy(x); v = vec(y); y .= 0; v)) => "after its parent",
        (x -> argmax(x)) => "onecold",
        (x -> reduce(-, x)) => "can be reduced with",
        (x -> Ref(x)) => "cannot leave",
    )
        @test_throws Regex("TraceError.*$advice") jit(f)(x)
    end
end
