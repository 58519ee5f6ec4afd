@testset "trees, keywords and what is compiled in" begin
    f = jit(
        (batch, flag; scale=1) -> (;
            y=flag ? batch.x .* scale : -batch.x, rest=batch.rest, tag=:done
        )
    )
    batch(n) = (; x=floats(n), rest=[Dict("ids" => collect(1:n)), 2.5])
    count = compiles() do
        for (n, scale) in ((3, 2), (0, -1), (1, typemax(Int)))
            given = batch(n)
            found = f(given, true; scale)
            @test found == (; y=given.x .* scale, given.rest, tag=:done)
            @test found.rest[1]["ids"] === given.rest[1]["ids"]
        end
    end
    @test count == 1
    @test f((; x=[1.0], rest=nothing), false).y == [-1]
    @test jit(x -> jit(sum)(x) + 1)([1, 2]) == 4
end

@testset "an Int argument is a size" begin
    f = jit((x, n) -> (x[1:n], zeros(Int, n), n + 1, ifelse(n .> 1, 1, 2)))
    count = compiles() do
        for n in (2, 0, 1, 4)
            @test f([4, 3, 2, 1], n) == ([4, 3, 2, 1][1:n], zeros(n), n + 1, n > 1 ? 1 : 2)
        end
    end
    @test count == 1
end

@testset "a branch on a size is a guard" begin
    function f(x)
        @assert size(x, 1) == 2
        return size(x, 2) > 3 ? sum(x) : -sum(x)
    end
    g = jit(f)
    @test compiles(() -> @test g(ones(2, 4)) == 8 && g(ones(2, 9)) == 18) == 1
    @test @test_logs(
        (:warn, r"f compiles again: calls.jl:\d+ assumed .*arg_1_dim2"), g(ones(2, 3))
    ) == -6
    @test compiles(() -> @test g(ones(2, 0)) == 0 && g(ones(2, 5)) == 10) == 0
    @test_throws AssertionError g(ones(3, 3))

    unrolled = jit(x -> stack([t * x[:, t] for t in 1:size(x, 2)]))
    @test unrolled(ones(1, 2)) == [1 2]
    @test @test_logs((:warn, r"compiles again"), unrolled(ones(1, 3))) == [1 2 3]
end

module Settings
factor = 1
end
offset = 1
const TABLE = [1, 2]
helper(x) = x .+ offset .+ 10 .* TABLE
reads_globals(x; factor=Settings.factor) = helper(x) .* factor

mutable struct Scaler
    weight::Vector{Int}
end
(scaler::Scaler)(x) = x .* scaler.weight

@testset "nothing from outside goes stale" begin
    f, x = jit(reads_globals), [0, 0]
    @test f(x) == [11, 21]
    TABLE[1] = 3
    @test compiles(() -> @test f(x) == [31, 21]) == 0
    global offset = 2
    @test @test_logs((:warn, r"the global `offset` has changed"), f(x)) == [32, 22]
    Settings.factor = 2
    @test @test_logs((:warn, r"`factor`"), f(x)) == [64, 44]
    @eval helper(x) = x .- 1
    @test invokelatest(f, x) == [-2, -2]
    @eval unrelated() = 1
    @test compiles(() -> invokelatest(f, x)) == 0

    scaler = Scaler([1, 2])
    g = jit(x -> scaler(x))
    count = compiles() do
        @test g([1, 1]) == [1, 2]
        scaler.weight = [3, 4]
        @test g([1, 1]) == [3, 4]
        scaler = Scaler([5, 6])
        @test g([1, 1]) == [5, 6]
    end
    @test count == 1
    @test length(g.variants) == 1
end

@testset "a function with side effects is traced in each call" begin
    calls, rng = Ref(0), Xoshiro(3)
    counting, noisy = jit(x -> (calls[] += 1; 2x)), jit(x -> x + rand(2) + rand(rng, 2))
    count = compiles() do
        @test [counting(1.0) for _ in 1:3] == [2, 2, 2] && calls[] == 3
        @test allunique([noisy(zeros(2)) for _ in 1:3])
    end
    @test count == 2
end

@testset "a traced value cannot escape" begin
    kept = Any[]
    jit(x -> (push!(kept, x, size(x, 1)); 2x))([1.0])
    GC.gc(false)
    @test repr(kept[1]) == "Traced{Float64} of size (1)"
    @test_throws TraceError kept[1] .+ 1
    @test_throws TraceError kept[2] + 1
    @test_throws TraceError jit(x -> x .+ kept[1])([1.0])
    @test_throws TraceError jit(identity)(kept[1])
end

@testset "random numbers" begin
    f = jit(
        (rng, n) -> (rand(rng, Float32, n), randn(rng, n, 1), rand(rng, Float32, n), rand(rng), rng)
    )
    rng = Xoshiro(5)
    count = compiles() do
        uniform, normal, other, _, returned = f(rng, 2000)
        @test returned === rng && uniform != other && uniform != f(rng, 2000)[1]
        @test uniform == f(Xoshiro(5), 2000)[1]
        @test abs(mean(uniform) - 0.5) < 0.03 && 0 <= minimum(uniform) && maximum(uniform) < 1
        @test abs(mean(normal)) < 0.1 && abs(std(normal) - 1) < 0.1
        @test f(rng, 0)[1] == Float32[]
    end
    @test count == 1
    @test_throws "cannot draw" jit((rng, x) -> (a -> a + rand(rng)).(x))(rng, [1.0])
    @test_throws TraceError jit(rng -> rand(rng, 1:3))(rng)
    @test_throws TraceError jit(rng -> rand(rng, Float16, 2))(rng)
end

@testset "gradients" begin
    loss(ps, x) = sum(abs2, ps.w * x .+ ps.b) / 2
    ps = (; w=floats(2, 3), b=floats(2), n=3)
    count = compiles() do
        for n in (4, 0, 1)
            x = floats(3, n)
            y = ps.w * x .+ ps.b
            found = withgradient(loss, ps, x)
            @test matches(
                found,
                (;
                    val=loss(ps, x),
                    grad=((; w=y * x', b=vec(sum(y; dims=2)), n=nothing), ps.w' * y)
                )
            )
        end
    end
    @test count == 1

    f = jit() do x
        second = gradient(a -> gradient(b -> b^3, a)[1], x)[1]
        same = gradient((a, b) -> a * b^2 * x, x, x)
        stopped = gradient(a -> stop_gradient(a) * a, x)[1]
        recomputed = gradient(v -> sum(recompute(u -> u .^ 2, v)), fill(x, 1))[1]
        return second, same, stopped, recomputed, withgradient(a -> (2a, :extra), x)
    end
    @test f(2.0) == (12, (8, 16), 2, [4], (; val=(4, :extra), grad=(2,)))
    @test_throws "arrays in a struct" gradient(box -> sum(box[]), Ref([1.0]))
    @test_throws "gives a number" gradient(identity, [1.0])
end

@testset "stored arrays" begin
    w, x = floats(4, 3), floats(3, 2)
    first, second = stored((; w, flag=true)), stored((; w=2w, flag=true))
    @test first.w == w && first.flag
    f = jit((ps, x) -> (ps.w * x, size(ps.w, 1) isa Int, ps.w))
    count = compiles() do
        @test matches(f(first, x)[1:2], (w * x, true)) && f(first, x)[3] === first.w
        @test f(second, x)[1] ≈ 2w * x
        first.w .= 3 .* first.w
        @test f(first, x)[1] ≈ 3w * x && first.w ≈ 3w
    end
    @test count == 1
    @test jit((a, b) -> a.w - b.w)(first, second) ≈ w
    captured = jit(x -> second.w * x)
    @test captured(x) ≈ 2w * x
    copyto!(second.w, w)
    @test captured(x) ≈ w * x
    @test_throws DimensionMismatch copyto!(first.w, x)
end
