# Julia's arrays stay on the host, and with PLIANT_DEVICE=cuda its programs run on the GPU.

using Pliant, Test

ENV["PLIANT_DEVICE"] = "cuda"
ENV["PLIANT_CACHE_DIR"] = cache = mktempdir()

@testset "a function and its gradient run on the GPU" begin
    loss(w, x) = sum(tanh.(w * x))
    both = jit((w, x) -> (loss(w, x), only(gradient(v -> loss(v, x), w))))
    w = reshape(sin.(1.0f0:12.0f0), 3, 4)
    for n in (5, 1, 40)
        x = reshape(cos.(1.0f0:(4.0f0 * n)), 4, n)
        value, slope = both(w, x)
        @test value ≈ loss(w, x) atol = 1e-4
        @test slope ≈ (1 .- tanh.(w * x) .^ 2) * x' atol = 1e-4
    end
    @test compile_count() == 1
    # A program for the CPU would be a shared library.
    programs = [joinpath(root, name) for (root, _, names) in walkdir(cache) for name in names]
    @test !isempty(programs) && all(path -> read(path, 4) != b"\x7fELF", programs)
end
