# Julia saves the code that it compiles for this workload, so a first call need not wait for it.

function exercise_arrays(x, w, ids, scale)
    y = tanh.(w * x .+ w[:, 1]) .* scale .- 1 ./ size(x, 2)
    z = vcat(y, abs.(y) .^ 2)[2:end, ids]
    z[1, :] .= ifelse.(z[1, :] .> 0, 0.0f0, exp.(z[2, :]))
    total, items = scan((total, column) -> (total + sum(column), column), 0.0f0, x)
    slope = gradient(w -> Statistics.mean(abs2, softmax(w' * x)), w)
    return (; z=permutedims(z), most=maximum(y; dims=1), total, items, slope, range=1:length(ids))
end

function exercise_objective(model, ps, st, (ids, targets))
    x, st = model(ids, ps, st)
    q = rope(reshape(x, 2, 2, size(x, 2), :), advance!(nothing, ids))
    logits = x + reshape(attention(q, q[:, 1:1, :, :], q[:, 2:2, :, :]; causal=true), size(x))
    return (sum(crossentropy(logits, targets)), count(>(0), targets)), st, (; best=onecold(logits))
end

function exercise()::Nothing
    x, w, ids = ones(Float32, 2, 3), ones(Float32, 2, 2), [1 2; 3 4]
    compiled = jit(exercise_arrays)
    foreach(_ -> compiled(x, stored(w), [1, 2], 0.5f0), 1:2)
    model = Chain(Embedding(4 => 4), LayerNorm(4), Dense(4 => 4, gelu), RMSNorm(4), Dropout(0.1))
    ts = TrainState(model, setup(Xoshiro(0), model)..., Adam(0.1))
    for backend in (AutoPliant(), AutoPliant(), AutoPliant(; bucket=1))
        single_train_step!(backend, exercise_objective, (ids, ids), adjust!(ts, 0.1))
    end
    jit(model)(ids, ts.parameters, testmode(ts.states))
    return close(ts)
end

# It takes a while, which a process that asks for no optimization would not want.
if Base.generating_output() && Base.JLOptions().opt_level > 0
    C.open_libraries()
    BACKEND[] = C.PLI_BACKEND_REFERENCE
    exercise()
    BACKEND[] = C.PLI_BACKEND_NATIVE
    release(runner())
    RUNNER[] = nothing
end
