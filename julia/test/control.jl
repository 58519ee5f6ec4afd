function plain_rnn(w, h, xs)
    hs = zeros(eltype(h), length(h), size(xs, 2))
    for t in axes(xs, 2)
        hs[:, t] = h = tanh.(w * h .+ xs[:, t])
    end
    return h, hs
end

rnn(w, h, xs) = scan((h, x) -> (next = tanh.(w * h .+ x); (next, next)), h, xs)

@testset "scan, and its gradient" begin
    w, h, direction = randn(RNG, 3, 3), randn(RNG, 3), randn(RNG, 3, 3)
    f = jit((w, h, xs) -> (rnn(w, h, xs), gradient(w -> sum(rnn(w, h, xs)[2]), w)[1]))
    count = compiles() do
        for n in (4, 0, 1, 9)
            xs = randn(RNG, 3, n)
            found, slope = f(w, h, xs)
            @test matches(found, plain_rnn(w, h, xs))
            ahead, behind =
                (sum(plain_rnn(w + step * direction, h, xs)[2]) for step in (1e-6, -1e-6))
            @test dot(slope, direction) ≈ (ahead - behind) / 2e-6 atol = 1e-6
        end
    end
    @test count == 1
    @test scan((total, (x, i)) -> (total + x * i, total), 0, ([1, 2, 3], 2:2:6)) == (28, [0, 2, 10])
end

@testset "indices, early exits and branches" begin
    collatz(n) = cond(iseven(n), n -> n ÷ 2, n -> 3n + 1, n)
    f = jit() do rng, x, limit
        prefixes = scan(
            (_, t) -> (nothing, sum(x[1:t]) + ifelse(t == 1, 100, 0)), nothing, eachindex(x)
        )[2]
        halved = scan((v, _) -> (v .÷ 2, v), x, 1:limit; until=v -> v .<= 1)
        steps = while_loop(
            s -> s.n != 1, s -> (; n=collatz(s.n), steps=s.steps + 1), (; n=6, steps=0);
            max_steps=limit
        )
        final = cond(length(x) .> 0, () -> x[end], () -> -1)
        noise = scan((_, _) -> (nothing, rand(rng)), nothing, 1:limit)[2]
        return prefixes, halved, steps, final, noise
    end
    count = compiles() do
        found = f(RNG, [8, 1, 3], 4)
        @test found[1:4] == (
            [108, 9, 12], ([1, 1, 1], [8 4 2 0; 0 0 0 0; 3 0 0 0]), (; n=16, steps=4), 3
        )
        @test allunique(found[5])
        @test f(RNG, Int[], 50)[1:4] == (Int[], (Int[], zeros(0, 50)), (; n=1, steps=8), -1)
        @test f(RNG, [5], 0)[1:4] == ([105], ([5], zeros(1, 0)), (; n=6, steps=0), 5)
    end
    @test count == 1
end

@testset "a body must be pure, and keep its carry's types" begin
    for (f, advice) in (
        (x -> (calls = 0; scan((c, y) -> (calls += 1; (c, y)), 0, x))) => "a captured variable",
        (x -> scan((c, y) -> (c + rand(), y), 0.0, x)) => "default random generator",
        (x -> (z = copy(x); scan((c, y) -> (z[1] = y; (c, y)), 0, x))) => "from outside it",
        (x -> scan((c, y) -> (c + y, y), 0, x)) => "Int64 became Float64",
        (x -> scan((c, y) -> ((c, c), y), 0, x)) => "must keep its structure",
        (x -> scan((c, y) -> c, 0, x)) => "must return",
        (x -> scan((c, t) -> (c, (1, 2)[t]), 0, 1:2)) => "loop's index",
        (x -> cond(x[1] > 0, () -> x, () -> 1.0)) => "must keep its types",
    )
        @test_throws Regex("TraceError.*$advice") jit(f)([1.0, 2.0])
    end
    @test_throws DimensionMismatch scan((c, y) -> (c, y), 0, ([1, 2], [1]))
end

function two_layers(x, cache; counts=nothing)
    positions = advance!(cache, x[1, 1, :, :]; counts)
    y = attention(rope(x, positions), rope(x, positions), x; causal=true, cache)
    return attention(y, x, y; causal=true, cache), positions
end

@testset "a cache gives what the whole sequence does" begin
    x = floats(4, 2, 40, 2)
    whole, positions = two_layers(x, nothing)
    @test positions == [1:40 1:40]
    step, cache = jit(two_layers), KVCache(2; capacity=40)
    count = compiles() do
        for part in (1:5, 6:6, 7:6, 7:40)
            @test matches(step(x[:, :, part, :], cache), (whole[:, :, part, :], positions[part, :]))
        end
        @test_throws PliantError step(x[:, :, 1:1, :], cache)
        @test Pliant.lengths(cache) == [40, 40]
        Pliant.rewind!(Pliant.reorder!(cache, [2]), 1, 9)
        @test step(x[:, :, 10:12, 2:2], cache)[1] ≈ whole[:, :, 10:12, 2:2]
    end
    @test count == 1
    @test_throws BoundsError Pliant.reset!(cache, 0)
    @test Pliant.lengths(Pliant.reset!(cache)) == [0]

    stepwise(x, cache) = scan(
        (_, t) -> (nothing, two_layers(x[:, :, t:t, :], cache)[1][:, :, 1, :]), nothing, axes(x, 3)
    )[2]
    cache = KVCache(2)
    for found in jit(
        (x, cache) -> (stepwise(x, cache), stepwise(x, scoped_cache(size(x, 3))))
    )(x, cache)
        @test permutedims(found, (1, 2, 4, 3)) ≈ whole
    end
    jit((x, cache, counts) -> two_layers(x, cache; counts))(x, cache, [3, 0])
    @test Pliant.lengths(cache) == [43, 40]
    close(cache)
    @test_throws "closed" Pliant.lengths(cache)
end
