resident_bytes() = parse(Int, split(read("/proc/self/statm", String))[2]) * 4096

@testset "parameters outlive their train state, until it is closed" begin
    new_state() = TrainState(nothing, (; w=Float32[1, 2]), (;), Adam())
    w = new_state().parameters.w
    GC.gc()
    @test w == [1, 2]

    ts = new_state()
    @test ts.parameters.w[1] == 1
    close(ts)
    close(ts)
    @test repr(ts) == "TrainState(closed)"
    @test_throws "closed" ts.parameters.w[1]
    @test_throws "closed" jit(sum)(ts.parameters.w)
    @test_throws "closed" single_train_step!(
        AutoPliant(), (_, ps, st, _) -> (sum(ps.w), st, (;)), nothing, ts
    )
    @test_throws "cannot be copied" deepcopy(new_state())
end

@testset "finalizers free memory" begin
    weights = Vector{Float32}(undef, 2^24)
    before = resident_bytes()
    peak = maximum(1:16) do _
        stored(weights)
        resident_bytes()
    end
    @test peak - before < 8 * sizeof(weights)
end

@testset "tasks share functions while the collector runs" begin
    f, done = jit((ps, x) -> ps.w .* x), Threads.Atomic{Bool}(false)
    @test f(stored((; w=[1.0])), [2.0]) == [2]
    collector = Threads.@spawn while !done[]
        GC.gc(false)
        sleep(0.002)
    end
    tasks = map(1:4) do task
        Threads.@spawn all(n -> f(stored((; w=[1.0task])), ones(n)) == fill(task, n), 0:50)
    end
    @test all(fetch, tasks)
    done[] = true
    wait(collector)
end
