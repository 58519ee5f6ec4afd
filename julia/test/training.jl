function squared_error(model, ps, st, (x, y))
    guess, st = model(x, ps, st)
    return (sum(abs2, guess .- y), size(x, 2)), st, (; guess)
end

const LINE = Dense(3 => 2)
const START = Pliant.setup(Xoshiro(2), LINE)

line_state(optimizer=Descent(0.1); options...) = TrainState(LINE, START..., optimizer; options...)
line_batch(n) = (floats(3, n), floats(2, n))
train!(ts, data, objective=squared_error; options...) =
    single_train_step!(AutoPliant(; options...), objective, data, ts)

function plain_gradients(ps, (x, y))
    miss = ps.weight * x .+ ps.bias .- y
    return sum(abs2, miss) / size(x, 2), (;
        weight=2miss * x' / size(x, 2), bias=2vec(mean(miss; dims=2))
    )
end

function plain_adam(x, g, (m, v), t)
    m, v = 0.8f0 .* m .+ 0.2f0 .* g, 0.9f0 .* v .+ 0.1f0 .* g .^ 2
    return x .- 0.05f0 .* (
        m ./ (1 - 0.8f0^t) ./ (sqrt.(v ./ (1 - 0.9f0^t)) .+ 1f-3) .+ 0.1f0 .* x
    ), (m, v)
end

@testset "each optimizer follows its rule, with one compile" begin
    for (optimizer, rule) in (
        Descent(0.1) => (x, g, moments, _) -> (x .- 0.1f0 .* g, moments),
        Momentum(0.1, 0.5) => (x, g, (v, _), _) -> (v = 0.5f0 .* v .+ 0.1f0 .* g; (x .- v, (v, 0))),
        AdamW(0.05, (0.8, 0.9), 0.1, 1e-3) => plain_adam,
    )
        ts, ps, moments = line_state(optimizer), START[1], (; weight=(0f0, 0f0), bias=(0f0, 0f0))
        count = compiles() do
            for (t, n) in enumerate((4, 1, 19, 2))
                data = line_batch(n)
                grads, loss, stats, _ = train!(ts, data)
                @test matches((loss, grads), plain_gradients(ps, data))
                @test stats.guess ≈ ps.weight * data[1] .+ ps.bias
                updated =
                    map((x, g, m) -> rule(x, g, m, t), ps, plain_gradients(ps, data)[2], moments)
                ps, moments = map(first, updated), map(last, updated)
                @test matches(ts.parameters, ps)
            end
            train!(ts, line_batch(0))
            @test matches(ts.parameters, ps)
        end
        @test count == 1
        @test (ts.step, Pliant.info(ts).updates) == (5, 4)
    end
end

@testset "programs by shape or by bucket share one state" begin
    batches = [line_batch(n) for n in (2, 5, 2, 5)]
    symbolic, by_shape, by_bucket = (line_state(Adam()) for _ in 1:3)
    @test compiles(() -> foreach(data -> train!(symbolic, data), batches)) == 1
    @test compiles(() -> foreach(data -> train!(by_shape, data; per_shape=true), batches)) == 2
    @test compiles(
        () -> foreach(data -> train!(by_bucket, data; bucket=size(data[1], 2)), batches)
    ) == 2
    @test_throws "the bucket 2 is for" train!(by_bucket, line_batch(3); bucket=2)
    for ts in (by_shape, by_bucket)
        @test matches(ts.parameters, symbolic.parameters)
        @test (ts.step, Pliant.info(ts).bytes) == (4, 4 * sizeof(Float32) * 8)
    end
end

@testset "micro-batches, clipping, groups and frozen parameters" begin
    (x, y), ts = line_batch(5), line_state(; clip_norm=0.5, group=name -> name == "bias" ? 2 : 1)
    Pliant.adjust!(ts; group=2, eta=0.3)
    @test_throws PliantError Pliant.adjust!(ts; eta=1, clip_norm=-1)
    @test_throws "has no beta" Pliant.adjust!(ts; beta=(0.1, 0.1))
    @test Pliant.hyperparameters(ts; group=2) == (; eta=0.3, clip_norm=0.5)
    for part in (1:1, 2:5)
        accumulate_gradients!(AutoPliant(), squared_error, (x[:, part], y[:, part]), ts)
    end
    @test ts.parameters == START[1]
    apply_gradients!(ts)
    grads = plain_gradients(START[1], (x, y))[2]
    factor = 0.5 / norm([grads.weight grads.bias])
    @test ts.parameters.weight ≈ START[1].weight - 0.1factor * grads.weight
    @test ts.parameters.bias ≈ START[1].bias - 0.3factor * grads.bias

    before = deepcopy(ts.parameters)
    @test before == ts.parameters && train!(ts, (x, y))[4].parameters != before

    grads, _, _, ts = train!(line_state(; frozen=endswith("bias")), (x, y))
    @test grads.bias === nothing && ts.parameters.bias == START[1].bias &&
        ts.parameters.weight != START[1].weight
end

@testset "an array that is there twice is one parameter" begin
    w = Float32[1]
    ts = TrainState(nothing, (; a=w, b=w), (;), Descent(1))
    train!(ts, nothing, (_, ps, st, _) -> (sum(ps.a + 2ps.b), st, nothing))
    @test ts.parameters == (; a=[-2], b=[-2]) && w == [1]
end

struct Tracker <: AbstractLayer end
Pliant.initialstates(::AbstractRNG, ::Tracker) = (; total=zeros(Float32, 3), calls=0)
(::Tracker)(x, ps, st) = x, (; total=st.total .+ vec(sum(x; dims=2)), calls=st.calls + 1)

@testset "model state, evaluation and checkpoints" begin
    model = Chain(; tracker=Tracker(), dropout=Dropout(0.5), line=LINE)
    fresh(seed) = TrainState(model, Pliant.setup(Xoshiro(seed), model)..., Adam(0.1))
    ts, data, path = fresh(1), line_batch(8), joinpath(mktempdir(), "run.safetensors")
    Pliant.adjust!(ts, 0)
    @test train!(ts, data)[2] != train!(ts, data)[2]
    @test ts.states.tracker.calls === 2 && ts.states.tracker.total ≈ 2vec(sum(data[1]; dims=2))
    @test evaluate_loss(
        AutoPliant(), squared_error, data, ts
    )[1] ≈ plain_gradients(ts.parameters.line, data)[1]
    @test (ts.step, ts.states.tracker.calls) == (2, 2)

    Pliant.adjust!(ts, 0.1)
    save_checkpoint(path, ts; note="epoch\0é")
    resumed = fresh(2)
    @test resumed.parameters != ts.parameters
    @test load_checkpoint!(resumed, path) == "epoch\0é"
    @test [train!(resumed, data)[2] for _ in 1:3] == [train!(ts, data)[2] for _ in 1:3]
    @test resumed.parameters == ts.parameters && resumed.states.tracker == ts.states.tracker
    @test_throws PliantError load_checkpoint!(line_state(), path)
    @test (@test_throws PliantError load_checkpoint!(ts, path * ".missing")).value.kind == :io
end

@testset "inference sees each update" begin
    teacher, student, (x, y) = line_state(), line_state(), line_batch(3)
    f = jit((a, b, x) -> LINE(x, a, (;))[1] - LINE(x, b, (;))[1])
    count = compiles() do
        for _ in 1:2
            train!(student, (x, y))
            a, b = student.parameters, START[1]
            @test f(a, teacher.parameters, x) ≈ (a.weight - b.weight) * x .+ (a.bias - b.bias)
        end
    end
    @test count == 2
end

penalty = Float32[0, 0]

@testset "an objective sees what has changed outside" begin
    ts = line_state()
    objective(_, ps, st, _) = dot(penalty, ps.bias), st, (;)
    count = compiles() do
        @test train!(ts, nothing, objective)[1].bias == [0, 0]
        penalty[2] = 5
        @test train!(ts, nothing, objective)[1].bias == [0, 5]
    end
    @test count == 1
end

@testset "a refused step changes nothing" begin
    ts = line_state()
    @test_throws DimensionMismatch train!(ts, (floats(4, 2), floats(2, 2)))
    @test_throws "mine" train!(ts, nothing, (_...) -> error("mine"))
    @test_throws "must return" train!(ts, nothing, (_...) -> 1.0)
    @test_throws "must keep its structure" train!(
        ts, nothing, (_, ps, _, _) -> (sum(ps.bias), (; a=1), (;))
    )
    @test_throws "random generator" train!(
        ts, nothing, (_, ps, st, _) -> (sum(ps.bias .* rand(2)), st, (;))
    )
    @test_throws "index 3" train!(ts, [3], (_, ps, st, ids) -> (sum(ps.bias[ids]), st, (;)))
    # The library traces an objective a second time, and this exception has to pass through it.
    fails_in_c(_, ps, st, _) =
        Pliant.current().step == C_NULL ? (sum(ps.bias), st, (;)) : error("inside")
    @test_throws "inside" train!(ts, nothing, fails_in_c)
    @test ts.step == 0
    @test_logs (:warn, r"not finite") train!(ts, (fill(NaN32, 3, 1), floats(2, 1)))
    @test ts.parameters == START[1]
    @test_throws "a group is" Pliant.adjust!(ts; group=0, eta=1)
    @test_throws "must be arrays" TrainState(nothing, (; a=1.0), (;), Adam())
    @test_throws PliantError line_state(Adam(-1))
end
