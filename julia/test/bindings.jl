@testset "structs have the layout that the C compiler gives them" begin
    structs = [
        getglobal(Pliant.C, name)
        for name in names(Pliant.C; all=true) if startswith(string(name), "pli_")
    ]
    filter!(x -> x isa DataType, structs)
    @test length(structs) > 50
    claims = String[]
    for type in structs
        push!(claims, "sizeof($(nameof(type))) == $(sizeof(type))")
        for (i, field) in enumerate(fieldnames(type))
            occursin(r"^padding\d", string(field)) && continue
            push!(claims, "offsetof($(nameof(type)), $field) == $(fieldoffset(type, i))")
            push!(claims, "sizeof((($(nameof(type)) *)0)->$field) == $(sizeof(fieldtype(type, i)))")
        end
    end
    for name in names(Pliant.C; all=true)
        startswith(string(name), "PLI_") && push!(claims, "$name == $(getglobal(Pliant.C, name))")
    end
    folder = Pliant.C.header_folder()
    includes = ["#include \"$name\"" for name in readdir(folder) if endswith(name, ".h")]
    source = join([includes; ["_Static_assert($claim, \"$claim\");" for claim in claims]], "\n")
    @test success(pipeline(`cc -fsyntax-only -I$folder -x c -`; stdin=IOBuffer(source), stderr))
end

@testset "each binding that the package uses exists" begin
    used = Set{Symbol}()
    for (folder, _, files) in walkdir(joinpath(ROOT, "julia", "src")), file in files
        union!(
            used, Symbol(found[1])
            for found in eachmatch(r"\bC\.(\w+)", read(joinpath(folder, file), String))
        )
    end
    @test length(used) > 100
    @test isempty(filter(name -> !isdefined(Pliant.C, name), used))
end

@testset "a declaration that cannot be bound is named" begin
    mktempdir() do folder
        write(joinpath(folder, "pliant.h"), "typedef union { int a; } pli_either;")
        @test_throws "pli_either" Pliant.C.read_headers(folder)
    end
end

@testset "finding the library" begin
    withenv("PLIANT_LIBRARY_DIR" => "/nowhere") do
        @test_throws "/nowhere, which has no libpliant.so" Pliant.C.library_folder()
    end
    @test Pliant.C.is_out_of_date(joinpath(ROOT, "no-such-library.so"))
    @test "$(pkgversion(Pliant))" == match(
        r"PLI_VERSION \"(.*)\"", read("$ROOT/include/pliant.h", String)
    )[1]
end

@testset "the workload for precompiling runs" begin
    Pliant.BACKEND[] = Pliant.C.PLI_BACKEND_REFERENCE
    @test compiles(Pliant.exercise) == 4
    Pliant.BACKEND[] = Pliant.C.PLI_BACKEND_NATIVE
end

@testset "no method is ambiguous" begin
    @test detect_ambiguities(Pliant) == []
end

@testset "each public name has a docstring" begin
    @test isempty(Docs.undocumented_names(Pliant))
end
