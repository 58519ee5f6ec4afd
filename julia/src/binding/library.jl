# Finds Pliant's shared libraries and headers, and in a checkout builds the libraries.

const CHECKOUT = dirname(dirname(dirname(@__DIR__)))

in_checkout()::Bool = isfile(joinpath(CHECKOUT, "include", "pliant.h"))

function is_out_of_date(library::String)::Bool
    built = mtime(library)
    for part in ("include", "src"), (folder, _, files) in walkdir(joinpath(CHECKOUT, part))
        for file in files
            mtime(joinpath(folder, file)) > built && return true
        end
    end
    return false
end

function built_folder()::String
    folder = joinpath(CHECKOUT, "build", "lib")
    if is_out_of_date(joinpath(folder, "libpliant_lm.so"))
        println(stderr, "Building Pliant's libraries in ", folder)
        # Installing a missing package must not stop to ask for a password.
        make = addenv(`make -C $CHECKOUT libraries`, "SUDO_FLAGS" => "-n")
        run(pipeline(make; stdout=devnull))
    end
    return folder
end

"The folder that holds libpliant.so."
function library_folder()::String
    chosen = get(ENV, "PLIANT_LIBRARY_DIR", "")
    if !isempty(chosen)
        isfile(joinpath(chosen, "libpliant.so")) && return abspath(chosen)
        error("PLIANT_LIBRARY_DIR is $chosen, which has no libpliant.so")
    end
    in_checkout() && return built_folder()
    found = Libdl.find_library(["libpliant"], ["/usr/local/lib", "/usr/local/lib64"])
    isempty(found) || return dirname(Libdl.dlpath(found))
    error(
        "libpliant.so was not found. Run `make install` in Pliant's source folder, ",
        "or set PLIANT_LIBRARY_DIR to the folder that holds it.",
    )
end

"The folder that holds pliant.h."
function header_folder()::String
    in_checkout() && return joinpath(CHECKOUT, "include")
    libraries = library_folder()
    for up in ("..", "../..")
        folder = normpath(libraries, up, "include")
        isfile(joinpath(folder, "pliant.h")) && return folder
    end
    error("pliant.h is not installed beside $libraries")
end
