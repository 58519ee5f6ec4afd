@testset "the example, which checks what it shows" begin
    @test compiles(
        () -> Base.include(Module(), joinpath(ROOT, "examples", "bucketed_training.jl"))
    ) == 4
end
