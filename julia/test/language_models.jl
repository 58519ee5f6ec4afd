@testset "results are those of the command" begin
    folder = tiny_model()
    command = joinpath(dirname(dirname(Pliant.C.libpliant)), "pliant")
    output(arguments) = chomp(read(pipeline(`$command $arguments`; stderr=devnull), String))
    model = Pliant.LanguageModel(folder)
    generate(prompt; options...) = Pliant.generate(model, prompt; max_tokens=12, options...)

    greedy = generate("bees")
    @test !isempty(greedy) && greedy == output(`generate $folder --prompt bees --max-tokens 12`)
    @test generate(["sea", "bees"]) == [generate("sea"), greedy] && generate(String[]) == []
    @test generate("bees"; chat=true) == generate("bees sea") != greedy
    @test generate("bees"; stop=string(first(greedy))) == ""
    sampled = generate("bees"; temperature=9, top_k=20, top_p=0.9, seed=7)
    options = `--max-tokens 12 --temperature 9 --top-k 20 --top-p 0.9 --seed 7`
    @test greedy != sampled == output(`generate $folder --prompt bees $options`)

    listed = match(r"\"embedding\": ?\[(.*?)\]", output(`embed $folder --text sea --json`))[1]
    @test Pliant.embed(model, ["bees", "sea"])[:, 2] ≈ parse.(Float32, split(listed, ","))
    @test size(Pliant.embed(model, String[])) == (32, 0)

    @test_throws PliantError generate("bees"; temperature=-1)
    @test_throws ArgumentError Pliant.LanguageModel(folder; weights=:int3)
    @test_throws PliantError Pliant.LanguageModel(mktempdir())
    close(model)
    @test_throws "closed" generate("bees")
end
