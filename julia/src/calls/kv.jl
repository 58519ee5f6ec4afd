# Caches of attention's keys and values: one that the caller keeps, and one that lasts for a call.

"""
    KVCache(rows=1; capacity=nothing)

Keys and values that last from one call to the next, for `rows` sequences of at most `capacity`
tokens. Pass it to a compiled function, which uses it with `advance!` and `attention`.
"""
struct KVCache
    handle::Handle
end

function KVCache(rows::Integer=1; capacity::Union{Nothing,Integer}=nothing)
    something(capacity, 1) > 0 ||
        throw(ArgumentError("a cache's capacity is 1 or more, not $capacity"))
    chosen = options(C.pli_kv_cache_options, :rows => rows, :capacity => capacity)
    return KVCache(Handle(C.pli_kv_cache_new(chosen), C.pli_kv_cache_free))
end

Base.close(cache::KVCache) = exclusively(() -> release(cache.handle))

"The number of tokens in each row of a `KVCache`."
lengths(cache::KVCache)::Vector{Int} = exclusively() do
    Int[C.pli_kv_cache_length(cache.handle, row - 1) for row in 1:C.pli_kv_cache_rows(cache.handle)]
end

function row_number(cache::KVCache, row::Integer)::Cint
    1 <= row <= C.pli_kv_cache_rows(cache.handle) || throw(BoundsError(lengths(cache), row))
    return row - 1
end

function change!(f::Function, cache::KVCache)::KVCache
    exclusively(() -> check(f()))
    return cache
end

"`reset!(cache, [row])` empties one row, or all."
reset!(cache::KVCache) = change!(() -> C.pli_kv_cache_reset(cache.handle, C.PLI_ALL_ROWS), cache)
reset!(cache::KVCache, row::Integer) = rewind!(cache, row, 0)

"`rewind!(cache, row, count)` keeps a row's first `count` tokens."
rewind!(cache::KVCache, row::Integer, count::Integer) =
    change!(() -> C.pli_kv_cache_rewind(cache.handle, row_number(cache, row), count), cache)

"""
`reorder!(cache, sources)` makes row `i` what row `sources[i]` was. Rows may repeat, or be left out.
"""
reorder!(cache::KVCache, sources::AbstractVector{<:Integer}) = change!(cache) do
    C.pli_kv_cache_reorder(
        cache.handle, length(sources), Cint[row_number(cache, row) for row in sources]
    )
end

# ---- In a program ----

mutable struct TracedCache
    const trace::Trace
    const pointer::Ptr{Cvoid}
    const is_callers::Bool
    layers::Int  # that have run since the last `advance!`
end

watched_fields(::TracedCache) = ()

function TracedCache(lifetime::Cint, capacity::Value)
    pointer =
        built(C.pli_kv_new(graph(), lifetime, options(C.pli_kv_options, :capacity => capacity)))
    return TracedCache(current(), pointer, lifetime == C.PLI_KV_CALLER_OWNED, 0)
end

"""
    scoped_cache(capacity)

In a compiled function, an empty cache for rows of at most `capacity` tokens, which is gone after
the call. Make it before a loop to use it in every iteration. Gradients pass through it.
"""
scoped_cache(capacity::Integer) = TracedCache(C.PLI_KV_CALL_SCOPED, value_of(as_dim(capacity)))

"""
    advance!(cache, ids; counts=nothing)

Announces new tokens, and gives their positions, from 1. Only the size of `ids` is used, which is
`(tokens, batch...)`. `counts` says how many tokens of each row are real, and the rest are padding.
Each layer must then call `attention` once, in the same order as before. With `nothing` for the
cache, the positions are `1:tokens`, so one model serves for training and for generating.
"""
function advance!(cache::TracedCache, ids::AbstractArray; counts=nothing)
    check_current(cache.trace)
    trace = cache.trace
    chosen = options(C.pli_kv_advance_options, :counts => tensor_value(counts))
    positions = C.pli_kv_advance(cache.pointer, value_of(ids), ndims(ids) - 1, chosen)
    cache.layers = 0
    if cache.is_callers
        tokens = foldl(
            (n, block) -> C.pli_mul(n, block.bound), trace.blocks; init=value_of(size(ids, 1))
        )
        evaluate(built(tokens), trace.symbols) === nothing &&
            throw(TraceError("the tokens that go to a KVCache cannot depend on a loop's index"))
        trace.cached_tokens = C.pli_add(trace.cached_tokens, tokens)
    end
    return from_one(positions)
end

advance!(::Nothing, ids::AbstractArray; counts=nothing) = (1:size(ids, 1)) .+ zeros(Int, size(ids))

advance!(::KVCache, ::AbstractArray; counts=nothing) =
    throw(TraceError("pass the KVCache as an argument of a compiled function"))
