# Turns the public headers into Julia definitions, so that no copy of them is kept by hand.

const PRIMITIVES = Dict{String,Any}(
    "void" => :Cvoid, "bool" => :Bool, "char" => :UInt8, "int" => :Cint, "unsigned" => :Cuint,
    "float" => :Cfloat, "double" => :Cdouble, "size_t" => :Csize_t, "uintptr_t" => :UInt,
    ("int$(bits)_t" => Symbol(:Int, bits) for bits in (8, 16, 32, 64))...,
    ("uint$(bits)_t" => Symbol(:UInt, bits) for bits in (8, 16, 32, 64))...,
)

struct Bindings
    types::Dict{String,Any}  # Julia's type for each C name; Cvoid if it is opaque
    definitions::Vector{Expr}
    headers::Vector{String}
end

"The Julia type and the name of a declarator such as `const char *const *names`."
function declarator(bindings::Bindings, text::AbstractString; parameter::Bool=false)
    callback = match(r"\(\*\s*(\w+)\)", text)
    callback === nothing || return :(Ptr{Cvoid}), Symbol(callback[1])
    parts = match(r"^\s*(\w+)([\s*]+)(\w+)\s*(?:\[(\w*)\])?\s*$", replace(text, r"\bconst\b" => ""))
    parts === nothing && error("cannot bind the declaration `$text`")
    base, stars, name, length = parts.captures
    type = bindings.types[base]
    for _ in 1:(count('*', stars) + (parameter && length !== nothing))
        type = :(Ptr{$type})
    end
    if length !== nothing && !parameter
        type = :(NTuple{Int($(Meta.parse(length))),$type})
    end
    return type, Symbol(name)
end

"Splits at each `separator` that is outside brackets."
function split_outside(text::AbstractString, separator::Char)::Vector{String}
    parts, depth, start = String[], 0, 1
    for (at, character) in pairs(text)
        depth += (character in "({") - (character in ")}")
        if depth == 0 && character == separator
            push!(parts, strip(text[start:prevind(text, at)]))
            start = at + 1
        end
    end
    return filter(!isempty, push!(parts, strip(text[start:end])))
end

function bind_enum!(bindings::Bindings, body::AbstractString)
    next = 0
    for item in split_outside(body, ',')
        name, given... = strip.(split(item, '='))
        value = isempty(given) ? next : Meta.parse(given[1])
        push!(bindings.definitions, :(const $(Symbol(name)) = Cint($value)))
        next = :($(Symbol(name)) + 1)
    end
end

function bind_struct!(bindings::Bindings, name::AbstractString, body::AbstractString)
    fields = Expr[]
    for line in split_outside(body, ';')
        line = replace(line, r"^int\s*:\s*32$" => "int padding$(length(fields))")
        first, others... = split_outside(line, ',')
        base = match(r"^(?:const\s+)?\w+", first).match
        for text in [first; base * " " .* others]
            type, field = declarator(bindings, text)
            push!(fields, :($field::$type))
        end
    end
    push!(bindings.definitions, Expr(:struct, false, Symbol(name), Expr(:block, fields...)))
    bindings.types[name] = Symbol(name)
end

function bind_function!(
    bindings::Bindings, library::Symbol, head::AbstractString, list::AbstractString
)
    result, name = declarator(bindings, head)
    texts = strip(list) == "void" ? String[] : split_outside(list, ',')
    "..." in texts && return
    names = [Symbol(:argument, i) for i in eachindex(texts)]
    types = Any[declarator(bindings, text; parameter=true)[1] for text in texts]
    for (i, text) in enumerate(texts)
        # Cstring refuses text that holds a NUL, which would cut it short if no length follows it.
        counted = i < length(texts) && occursin(r"^size_t \w*length$", texts[i + 1])
        occursin(r"^const char \*\w+$", text) && !counted && (types[i] = :Cstring)
    end
    call = :(ccall(($(QuoteNode(name)), $library), $result, ($(types...),), $(names...)))
    push!(bindings.definitions, :($name($(names...)) = $call))
end

function bind_declaration!(bindings::Bindings, library::Symbol, text::String)
    if (found = match(r"^(?:typedef\s+)?enum\s*\w*\s*\{(.*)\}\s*(\w*)$"s, text)) !== nothing
        bind_enum!(bindings, found[1])
        bindings.types[found[2]] = :Cint
    elseif (found = match(r"^typedef\s+struct\s*\w*\s*\{(.*)\}\s*(\w+)$"s, text)) !== nothing
        bind_struct!(bindings, found[2], found[1])
    elseif (found = match(r"^typedef struct \w+ (\w+)$|^typedef[^(]*?(\w+)\(", text)) !== nothing
        bindings.types[something(found.captures...)] = :Cvoid
    elseif (found = match(r"^PLI_API([^(]*)\((.*)\)$"s, text)) !== nothing
        bind_function!(bindings, library, found[1], found[2])
    else
        error("cannot bind the declaration `$text`")
    end
end

function bind_header!(bindings::Bindings, path::String)
    path in bindings.headers && return
    push!(bindings.headers, path)
    text = replace(read(path, String), r"/\*.*?\*/|\\\n|#ifdef __cplusplus.*?#endif"s => " ")
    for included in eachmatch(r"^#include \"(.*)\""m, text)
        bind_header!(bindings, joinpath(dirname(path), included[1]))
    end
    for define in eachmatch(r"^#define (PLI_\w+) \(?(-?\d+|INT32_MAX)\)?\s*$"m, text)
        value = define[2] == "INT32_MAX" ? Int(typemax(Int32)) : parse(Int, define[2])
        push!(bindings.definitions, :(const $(Symbol(define[1])) = $value))
    end
    library = startswith(basename(path), "pliant_lm") ? :libpliant_lm : :libpliant
    for declaration in split_outside(replace(text, r"^#.*$|PLI_PRINTF\(.*?\)"m => ""), ';')
        bind_declaration!(bindings, library, declaration)
    end
end

function read_headers(folder::String)::Bindings
    bindings = Bindings(copy(PRIMITIVES), Expr[], String[])
    for name in readdir(folder)
        occursin(r"^pliant\w*\.h$", name) && bind_header!(bindings, joinpath(folder, name))
    end
    return bindings
end
