"""
Runs a page's examples in order, in a folder of their own, and gives their module and their
compiles.
"""
function run_page(page; prepare=Returns(nothing))
    text, scope = read(joinpath(ROOT, "docs", page), String), Module()
    counts = cd(mktempdir()) do
        prepare()
        [
            compiles(() -> include_string(scope, found[1], page))
            for found in eachmatch(r"^```julia\n(.*?)^```"ms, text)
        ]
    end
    return scope, counts
end

guide, counts = run_page("guides/train-in-julia.md")

@testset "the guide" begin
    @test counts == [1, 1, 1]
    @test size(guide.long) == (8, 500) && all(≈(1; atol=1e-3), std(guide.long; dims=2))
    @test guide.loss < 0.01
    @test guide.y ≈ sin.([0 1.5]) atol = 0.1
    @test (guide.note, guide.resumed.step) == ("step 500", 500)
end

stand_in() = mv(tiny_model(), joinpath(mkdir("HuggingFaceTB"), "SmolLM2-135M-Instruct"))
reference, counts = run_page("reference/julia.md"; prepare=stand_in)

@testset "the reference" begin
    @test counts[1:6] == [1, 1, 1, 1, 0, 1]
    @test reference.steps == [[3, 5], [], []]
    @test reference.found == (; val=9, grad=((; w=[6 6]),))
    @test (reference.final, reference.history) == ([1, 1], [8 4 2 0; 2 0 0 0])
    @test Pliant.lengths(reference.cache) == [21]
    @test reference.ts.step == 1 && all(>(0), reference.ts.states.layer_1.mean)
    @test !isempty(reference.answer) && size(reference.vectors) == (32, 2)
end
