"""
The C API under its own names: each function but the variadic ones, each struct and each constant.
It is generated from the headers when the package is precompiled, and again when one changes.
"""
module C

using Base.Libc: Libdl

include("library.jl")
include("headers.jl")

global libpliant::String = ""
global libpliant_lm::String = ""

let bindings = read_headers(header_folder())
    foreach(include_dependency, bindings.headers)
    foreach(eval, bindings.definitions)
end

function open_libraries()::Nothing
    folder = library_folder()
    global libpliant = joinpath(folder, "libpliant.so")
    global libpliant_lm = joinpath(folder, "libpliant_lm.so")
    version = pli_version_number()
    if version < PLI_VERSION_NUMBER || version ÷ 1_000_000 != PLI_VERSION_NUMBER ÷ 1_000_000
        error("$libpliant has version $version, but its headers have $PLI_VERSION_NUMBER")
    end
end

end
