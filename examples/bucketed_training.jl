# Trains a small transformer over length buckets, and generates from the same weights. The task is
# to continue a sequence that counts in steps of 1, 2 or 3. The script checks what it shows.
#
#     julia --project=julia examples/bucketed_training.jl

using Pliant, Random

const VOCABULARY, WIDTH, HEADS, ROWS, STEPS = 16, 32, 4, 16, 300

# ---- The model. With a cache it sees only the new tokens, and with `nothing` whole rows. ----

struct Block <: AbstractContainerLayer{(:norm, :qkv, :out, :mlp)}
    norm::RMSNorm
    qkv::Dense
    out::Dense
    mlp::Chain
end

function Block(width::Int)
    mlp = Chain(RMSNorm(width), Dense(width => 4width, gelu), Dense(4width => width), Dropout(0.05))
    return Block(RMSNorm(width), Dense(width => 3width), Dense(width => width), mlp)
end

function (block::Block)((x, positions, cache)::Tuple, ps::NamedTuple, st::NamedTuple)
    width, tokens, rows = size(x)
    normed, _ = block.norm(x, ps.norm, st.norm)
    qkv = reshape(first(block.qkv(normed, ps.qkv, st.qkv)), width ÷ HEADS, HEADS, 3, tokens, rows)
    q, k, v = (qkv[:, :, i, :, :] for i in 1:3)
    mixed = attention(rope(q, positions), rope(k, positions), v; causal=true, cache)
    x += first(block.out(reshape(mixed, width, tokens, rows), ps.out, st.out))
    y, mlp = block.mlp(x, ps.mlp, st.mlp)
    return (x + y, positions, cache), (; st..., mlp)
end

struct Transformer <: AbstractContainerLayer{(:embed, :blocks, :head)}
    embed::Embedding
    blocks::Chain
    head::Chain
end

function (model::Transformer)((ids, cache)::Tuple, ps::NamedTuple, st::NamedTuple)
    x, _ = model.embed(ids, ps.embed, st.embed)
    (x, _, _), blocks = model.blocks((x, advance!(cache, ids), cache), ps.blocks, st.blocks)
    return first(model.head(x, ps.head, st.head)), (; st..., blocks)
end

# ---- Training ----

"The loss of each next token, summed, and their count. Padding is 0, which is no target."
function objective(model::Transformer, ps::NamedTuple, st::NamedTuple, ids::AbstractMatrix)
    inputs, targets = max.(ids[1:(end - 1), :], 1), ids[2:end, :]
    logits, st = model((inputs, nothing), ps, st)
    return (sum(crossentropy(logits, targets)), count(>(0), targets)), st, (;)
end

counting(start::Int, step::Int, length::Int) = mod1.(start .+ step .* (0:(length - 1)), VOCABULARY)

function padded_batch(rng::AbstractRNG, longest::Int, bucket::Int)::Matrix{Int}
    lengths = [longest; rand(rng, 2:longest, ROWS - 1)]
    rows = [counting(rand(rng, 1:VOCABULARY), rand(rng, 1:3), n) for n in lengths]
    return first(Pliant.pad_records(rows, bucket))
end

# ---- Generating: the prompt and the whole loop are one call ----

function continuation(
    model::Transformer, ps::NamedTuple, st::NamedTuple, prompts::AbstractMatrix, count::Integer
)
    cache = scoped_cache(size(prompts, 1) + count)
    predict(ids) = onecold(first(model((ids, cache), ps, st))[:, end, :])
    _, tokens = scan(predict(prompts), 1:count) do token, _
        return predict(reshape(token, 1, :)), token
    end
    return permutedims(tokens)
end

function main()
    rng, before = Xoshiro(0), compile_count()
    head = Chain(RMSNorm(WIDTH), Dense(WIDTH => VOCABULARY))
    model = Transformer(Embedding(VOCABULARY => WIDTH), Chain(Block(WIDTH), Block(WIDTH)), head)
    ts = TrainState(model, Pliant.setup(rng, model)..., AdamW(0.01); clip_norm=1)

    # `AutoPliant()` would need no buckets, and would compile once.
    lengths = rand(rng, 4:32, STEPS)
    buckets = Pliant.choose_buckets(lengths, 3)
    for (step, longest) in enumerate(lengths)
        bucket = Pliant.bucket_for(buckets, longest)
        Pliant.adjust!(ts, 0.01 * (1 - step / STEPS))
        ids = padded_batch(rng, longest, bucket)
        _, loss, _, ts = single_train_step!(AutoPliant(; bucket), objective, ids, ts)
        step % 100 == 1 && println("step $step: loss $(round(loss; digits=3))")
    end
    programs = compile_count() - before
    println("buckets $buckets: $programs programs share $(Pliant.info(ts).bytes) bytes of state")
    @assert programs == length(buckets)

    generate = jit(continuation)
    for (step, given, count) in ((1, 3, 8), (2, 6, 20), (3, 4, 1))
        whole = counting(5, step, given + count)
        prompt = reshape(whole[1:given], :, 1)
        new = generate(model, ts.parameters, Pliant.testmode(ts.states), prompt, count)
        println(vec(prompt), " continues as ", vec(new))
        @assert vec(new) == whole[(given + 1):end]
    end
    @assert compile_count() - before == programs + 1
end

main()
