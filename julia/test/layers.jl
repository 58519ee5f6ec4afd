plain_softmax(x; dims=1) = exp.(x) ./ sum(exp.(x); dims)

function plain_attention(q, k, v, allowed)
    y = zero(q)
    for row in axes(q, 4), head in axes(q, 2)
        shared = cld(head, size(q, 2) ÷ size(k, 2))
        scores = k[:, shared, :, row]' * q[:, head, :, row] ./ sqrt(Float32(size(q, 1)))
        y[:, head, :, row] =
            v[:, shared, :, row] * plain_softmax(ifelse.(allowed(row), scores, -Inf32))
    end
    return y
end

function plain_rope(x, positions)
    half = size(x, 1) ÷ 2
    angles = Float32.(
        reshape(positions .- 1, 1, 1, size(positions)...) ./ 10_000 .^ ((0:(half - 1)) ./ half)
    )
    a, b = x[1:half, :, :, :], x[(half + 1):end, :, :, :]
    return vcat(a .* cos.(angles) .- b .* sin.(angles), b .* cos.(angles) .+ a .* sin.(angles))
end

@testset "functions of networks" begin
    f = jit() do x, w, scale, targets, q, kv, mask
        (;
            activations=(relu.(x), sigmoid.(x), swish.(x), gelu.(x), softplus.(x)),
            softmax=(softmax(x), logsoftmax(x; dims=2), logsumexp(x; dims=1)),
            norms=(layernorm(x, scale, scale), rmsnorm(x, scale; epsilon=0.1)),
            linear=linear(w, x, w[:, 1]),
            losses=(crossentropy(x, targets), linear_crossentropy(w, x, targets)),
            classes=(onehot(targets, 4), onecold(x)),
            attention=(attention(q, kv, 2kv; causal=true), attention(q, kv, kv; mask)),
            rope=rope(q, 1:size(q, 3)),
        )
    end
    count = compiles() do
        for n in (5, 0, 1, 2)
            x, w, scale, targets = floats(4, n), floats(6, 4), floats(4), rand(RNG, 0:4, n)
            q, kv = floats(8, 4, n, 2), floats(8, 2, n, 2)
            mask = Bool[key == 1 || rand(RNG, Bool) for key in 1:n, _ in 1:n, _ in 1:1, _ in 1:2]
            logistic, centred = 1 ./ (1 .+ exp.(-x)), x .- mean(x; dims=1)
            losses(logits) = Float32[
                t == 0 ? 0 : -log(plain_softmax(logits)[t, i]) for (i, t) in enumerate(targets)
            ]
            expected = (;
                activations=(
                    max.(x, 0), logistic, x .* logistic,
                    x .* (1 .+ tanh.(sqrt(2f0 / π) .* (x .+ 0.044715f0 .* x .^ 3))) ./ 2,
                    log1p.(exp.(x)),
                ),
                softmax=(
                    plain_softmax(x), log.(plain_softmax(x; dims=2)), log.(sum(exp.(x); dims=1))
                ),
                norms=(
                    centred ./ sqrt.(mean(centred .^ 2; dims=1) .+ 1f-5) .* scale .+ scale,
                    x ./ sqrt.(mean(x .^ 2; dims=1) .+ 0.1f0) .* scale,
                ),
                linear=w * x .+ w[:, 1],
                losses=(losses(x), sum(losses(w * x))),
                classes=((1:4) .== targets', Int[argmax(x[:, i]) for i in 1:n]),
                attention=(
                    plain_attention(q, kv, 2kv, _ -> (1:n) .<= (1:n)'),
                    plain_attention(q, kv, kv, row -> mask[:, :, 1, row]),
                ),
                rope=plain_rope(q, 1:n),
            )
            found = f(x, w, scale, targets, q, kv, mask)
            @testset "$name of $n" for name in keys(expected)
                @test matches(found[name], expected[name])
            end
        end
    end
    @test count == 1
    @test_throws "class 3" crossentropy(floats(2, 1), [3])
    @test_throws DimensionMismatch crossentropy(floats(2, 1), [1, 1])
    @test gelu_erf(1.0) ≈ 0.8413447460685429
    @test relu.([-1, 2] .+ 0) == [0, 2]
end

@testset "ragged attention" begin
    x = floats(4, 1, 5, 1)
    parts =
        [plain_attention((x[:, :, part, :] for _ in 1:3)..., Returns(true)) for part in (1:2, 3:5)]
    flat = x[:, :, :, 1]
    @test attention(flat, flat, flat; offsets=[0, 2, 2, 5]) ≈ cat(parts...; dims=3)[:, :, :, 1]
end

@testset "dropout and sampling" begin
    logits = repeat(log.(Float32[0.1, 0.2, 0.7]), 1, 2000)
    f = jit(
        (rng, x, logits, rate, temperature) -> (
            dropout(rng, x, rate), sample(rng, logits; temperature, top_k=2)
        )
    )
    kept, drawn = f(RNG, ones(Float32, 2000), logits, 0.75, 1.0)
    @test Set(kept) == Set([0, 4]) && abs(mean(kept) - 1) < 0.15
    @test Set(drawn) == Set([2, 3]) && abs(mean(drawn .== 3) - 7 / 9) < 0.04
    @test f(RNG, Float32[1, 2], logits[:, 1:1], 0.0, 0.0) == ([1, 2], [3])
    @test_throws "outside 0 to 1" f(RNG, Float32[1], logits, 1.5, 1.0)
    @test_throws ArgumentError Dropout(-0.1)
end

function plain_conv(x, w, b; stride, pad, dilation, groups)
    padded =
        zeros(Float32, size(x, 1) + pad[1] + pad[2], size(x, 2) + pad[3] + pad[4], size(x)[3:4]...)
    padded[pad[1] .+ axes(x, 1), pad[3] .+ axes(x, 2), :, :] = x
    counts = (size(padded)[1:2] .- dilation .* (size(w)[1:2] .- 1) .- 1) .÷ stride .+ 1
    y = zeros(Float32, counts..., size(w, 4), size(x, 4))
    for at in CartesianIndices(y), tap in CartesianIndices(size(w)[1:3])
        i, j = (Tuple(at)[1:2] .- 1) .* stride .+ (size(w)[1:2] .- Tuple(tap)[1:2]) .* dilation .+ 1
        channel = (at[3] - 1) ÷ (size(w, 4) ÷ groups) * size(w, 3) + tap[3]
        y[at] += w[tap, at[3]] * padded[i, j, channel, at[4]]
    end
    return y .+ reshape(b, 1, 1, :)
end

@testset "convolution and pooling" begin
    settings = (; stride=(2, 1), pad=(1, 2, 0, 1), dilation=(1, 2), groups=2)
    layer = Conv((3, 2), 4 => 6; settings...)
    ps, st = Pliant.setup(RNG, layer)
    f = jit(
        (x, ps) -> (
            layer(x, ps, st)[1], maxpool(x, (2, 1)), meanpool(x, (2,); stride=1, pad=(1, 0))
        )
    )
    count = compiles() do
        for dims in ((6, 5, 4, 2), (1, 2, 4, 1), (3, 3, 4, 0))
            x = floats(dims...)
            largest = max.(x[1:2:(end - 1), :, :, :], x[2:2:end, :, :, :])
            means = (x .+ vcat(0 .* x[1:1, :, :, :], x[1:(end - 1), :, :, :])) ./ 2
            @test matches(
                f(x, ps), (plain_conv(x, ps.weight, ps.bias; settings...), largest, means)
            )
        end
    end
    @test count == 1
    @test_throws DimensionMismatch f(floats(3, 3, 2, 1), ps)
    @test vec(conv(Float32[1; 2; 3;;;], Float32[1; 10;;;]; flipped=true)) == [21, 32]
end

@testset "layers" begin
    model = Chain(
        Embedding(5 => 4), LayerNorm(4), Dropout(0.5), Dense(4 => 3, tanh; use_bias=false), x -> 2x
    )
    ps, st = Pliant.setup(RNG, model)
    @test keys(ps) == (:layer_1, :layer_2, :layer_3, :layer_4, :layer_5) &&
        keys(ps.layer_4) == (:weight,)
    @test Pliant.trainmode(Pliant.testmode(st)) === st
    ids, f = [1 5; 2 2; 3 4], jit(model)
    x = ps.layer_1.weight[:, vec(ids)]
    normed = (x .- mean(x; dims=1)) ./ sqrt.(var(x; dims=1, corrected=false) .+ 1f-5)
    y, next = f(ids, ps, Pliant.testmode(st))
    @test y ≈ reshape(2 .* tanh.(ps.layer_4.weight * normed), 3, 3, 2) &&
        next === Pliant.testmode(st)
    @test y ≈ model(ids, ps, next)[1]
    @test allunique([y, f(ids, ps, st)[1], f(ids, ps, st)[1]])
end

@testset "buckets" begin
    @test Pliant.choose_buckets([3, 3, 4, 10, 11], 2) == [4, 11]
    @test Pliant.bucket_for([4, 11], 5) == 11
    @test_throws PliantError Pliant.bucket_for([4, 11], 12)
    padded, mask = Pliant.pad_records([[1 2; 3 4], [5; 6;;]], 3; rows=3, fill=9)
    @test padded == [1 2 9; 3 4 9;;; 5 9 9; 6 9 9;;; 9 9 9; 9 9 9] && mask == [1 1 0; 1 0 0; 0 0 0]
    @test_throws PliantError Pliant.pad_records([[1, 2]], 1)
end
