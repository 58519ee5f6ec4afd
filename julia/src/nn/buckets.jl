# Padding batches to a few sizes.

"""
`Pliant.choose_buckets(lengths, count)` gives the at most `count` sizes that pad these lengths
least.
"""
function choose_buckets(lengths::AbstractVector{<:Integer}, count::Integer)::Vector{Int}
    buckets, found = Vector{Int64}(undef, clamp(count, 0, length(lengths) + 1)), Ref{Cint}()
    limit = min(count, length(buckets))
    check(C.pli_choose_buckets(length(lengths), Vector{Int64}(lengths), limit, buckets, found))
    return resize!(buckets, found[])
end

"`Pliant.bucket_for(buckets, length)` gives the smallest of the buckets that holds `length`."
function bucket_for(buckets::AbstractVector{<:Integer}, count::Integer)::Int
    bucket = C.pli_bucket_for(length(buckets), Vector{Int64}(buckets), count)
    return bucket < 0 ? throw(last_error()) : bucket
end

"""
    padded, mask = Pliant.pad_records(records, length; rows=length(records), fill=0)

Pads each record's last dimension to `length`, and stacks them along a new one of size `rows`. The
mask is `(length, rows)`, and true where a record was.
"""
function pad_records(
    records::AbstractVector{<:AbstractArray}, count::Integer; rows::Integer=length(records),
    fill::Real=0
)
    isempty(records) && throw(ArgumentError("there are no records to pad"))
    min(count, rows) >= 0 || throw(ArgumentError("cannot pad to $rows rows of length $count"))
    sizes = Int64[rows; count; Base.fill(C.PLI_KEEP_SIZE, C.PLI_MAX_RANK)]
    results = Vector{C.pli_tensor}(undef, 2)
    with_tensors(Any[dense(x) for x in records]) do tensors
        padded, mask = Ref(results, 1), Ref(results, 2)
        check(C.pli_pad_records(length(tensors), tensors, sizes, fill, padded, mask))
    end
    return (take_arrays(results)...,)
end
