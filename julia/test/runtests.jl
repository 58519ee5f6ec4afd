# julia --project=julia julia/test/runtests.jl [NAME...]

using LinearAlgebra: dot, norm, tril, triu
using Pliant, Random, Statistics, Test

include("support.jl")

const NAMES = [
    "bindings", "arrays", "calls", "control", "layers", "training", "memory", "language_models",
    "docs", "example",
]

@testset "Pliant" verbose = true begin
    @testset "$name" for name in (isempty(ARGS) ? NAMES : ARGS)
        include("$name.jl")
    end
end
