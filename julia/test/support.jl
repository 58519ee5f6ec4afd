const ROOT = dirname(dirname(@__DIR__))
const RNG = Xoshiro(1)

floats(dims...) = randn(RNG, Float32, dims...)

"Whether a result has the type, size and values of plain Julia's."
function matches(found, expected)
    @nospecialize
    expected isa Union{Tuple,NamedTuple} &&
        return keys(found) == keys(expected) &&
            all(matches(found[key], expected[key]) for key in keys(expected))
    expected isa Union{Number,AbstractArray} || return found === expected
    (found isa Number) == (expected isa Number) && eltype(found) == eltype(expected) || return false
    size(found) == size(expected) || return false
    a, b = Float64[x for x in found], Float64[x for x in expected]
    eltype(expected) <: Integer && return all(found .== expected)
    tolerance = eltype(expected) === Float64 ? 1e-12 : eltype(expected) === Float32 ? 2e-5 : 2e-3
    return all(i -> isapprox(a[i], b[i]; rtol=tolerance, atol=tolerance, nans=true), eachindex(a))
end

function compiles(f)
    before = compile_count()
    f()
    return compile_count() - before
end

"""
Compiles all the cases as one program, and compares each with plain Julia, for each call's
arguments.
"""
function compare_cases(cases::Vector, calls; programs=1)
    @nospecialize
    together = jit((arguments...) -> Any[f(arguments...) for (_, f) in cases])
    before = compile_count()
    for arguments in calls, (found, (text, f)) in zip(together(arguments...), cases)
        @testset let text =
            text, sizes = map(size, arguments), found = found, expected = f(arguments...)
            @test matches(found, expected)
        end
    end
    @test compile_count() - before == programs
end

"`@cases (x, y) begin ... end` makes a function of `x` and `y` from each line."
macro cases(parameters, block)
    lines = filter(line -> !(line isa LineNumberNode), block.args)
    return esc(:(Any[$((:($(string(line)) => $parameters -> $line) for line in lines)...)]))
end

"A folder with a tiny model whose weights are random, and whose tokens are letters."
function tiny_model()
    C, blank, folder = Pliant.C, mktempdir(), mktempdir()
    letters = ['a':'z'; 'A':'Z'; '?'; 'Ġ']
    vocabulary = join(("\"$letter\": $(i - 1)" for (i, letter) in enumerate(letters)), ", ")
    bytes = """{"type": "ByteLevel", "add_prefix_space": false}"""
    tokenizer = """{"pre_tokenizer": $bytes, "decoder": $bytes,
        "model": {"type": "BPE", "vocab": {$vocabulary}, "merges": []}}"""
    config = """{"model_type": "llama", "vocab_size": $(length(letters)), "hidden_size": 32,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
        "initializer_range": 1.0, "bos_token_id": null, "eos_token_id": null}"""
    write(joinpath(blank, "tokenizer.json"), tokenizer)
    write(joinpath(blank, "config.json"), config)
    write(joinpath(blank, "chat_template.jinja"), "{{ messages[0].content }} sea")
    chosen = Pliant.options(C.pli_model_options, :from_scratch => true)
    model = Pliant.check(C.pli_model_load(blank, chosen))
    Pliant.check(C.pli_model_save(model, folder))
    C.pli_model_free(model)
    return folder
end
