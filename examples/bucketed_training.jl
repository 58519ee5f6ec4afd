# Training over length buckets from Julia, through ccall alone: one train state, and one compiled
# step for each bucket. The script checks what it shows.
#
#     julia examples/bucketed_training.jl PREFIX/lib/libpliant.so

const lib = isempty(ARGS) ? "libpliant" : abspath(ARGS[1])
const Handle = Ptr{Cvoid}

# ---- What this needs of pliant.h and pliant_nn.h ----

const PLI_BOOL, PLI_F32 = Cint(1), Cint(6)
const PLI_ALL_AXES, PLI_ALL_GROUPS = typemax(Cint), Cint(-1)
const PLI_LEARNING_RATE, PLI_CACHE_PER_SHAPE = Cint(0), Cint(1)

struct Tensor
    data::Ptr{Cvoid}
    dtype::Cint
    rank::Cint
    shape::Ptr{Int64}
    strides::Ptr{Int64}
end

struct Field
    name::Ptr{UInt8}
    tensor::Tensor
end

# A struct that starts with its size may stop after any field.
struct Batch
    size::Csize_t
    field_count::Cint
    fields::Ptr{Field}
    key::Ptr{UInt8}
end

struct CacheOptions
    size::Csize_t
    mode::Cint
    capacity::Cint
end

struct StepResult
    size::Csize_t
    outcome::Cint
    loss::Cdouble
end

check(status) = status == 0 || error(unsafe_string(@ccall lib.pli_last_error()::Cstring))

# Julia's arrays are column-major, so Pliant sees their axes in reverse.
shape_of(array) = collect(Int64, reverse(size(array)))
tensor(array, shape) =
    Tensor(pointer(array), eltype(array) == Bool ? PLI_BOOL : PLI_F32, ndims(array), pointer(shape), C_NULL)

field(step, name, type) = @ccall lib.pli_step_field(step::Handle, name::Cstring, type::Cstring)::Handle
parameter(step, name) = @ccall lib.pli_step_parameter(step::Handle, name::Cstring)::Handle
linear(x, weight) = @ccall lib.pli_linear(x::Handle, weight::Handle, C_NULL::Handle)::Handle
total(x, axis = PLI_ALL_AXES) = @ccall lib.pli_sum(x::Handle, axis::Cint)::Handle

# ---- The model: recover a signal from its tanh ----

const CHANNELS, WIDTH, ROWS, STEPS = 4, 32, 8, 200
const BUCKETS = [16, 32, 64]

# Pliant calls this once for each bucket. It sums over the real samples only.
function restoration_loss(step::Handle, ::Handle)::Handle
    clean, real = field(step, "traces", "f32[rows,n,$CHANNELS]"), field(step, "mask", "bool[rows,n]")
    hidden = linear(@ccall(lib.pli_tanh(clean::Handle)::Handle), parameter(step, "in"))
    guess = linear(@ccall(lib.pli_gelu(hidden::Handle)::Handle), parameter(step, "out"))
    miss = @ccall lib.pli_sub(guess::Handle, clean::Handle)::Handle
    losses = total(@ccall(lib.pli_mul(miss::Handle, miss::Handle)::Handle), -1)
    @ccall lib.pli_step_set_targets(step::Handle, total(real)::Handle)::Cvoid
    graph = @ccall lib.pli_step_graph(step::Handle)::Handle
    nothing_lost = @ccall lib.pli_int(graph::Handle, 0::Int64)::Handle
    total(@ccall lib.pli_where(real::Handle, losses::Handle, nothing_lost::Handle)::Handle)
end

function add_weight(state, name, inputs, outputs)
    weight = randn(Float32, inputs, outputs) ./ Float32(sqrt(inputs))
    shape = shape_of(weight)
    GC.@preserve weight shape check(@ccall lib.pli_train_state_add(
        state::Handle, name::Cstring, tensor(weight, shape)::Ref{Tensor}, C_NULL::Handle)::Cint)
end

function train_step(cache, state, objective, arrays)
    names, shapes = collect(keys(arrays)), map(shape_of, collect(values(arrays)))
    result = Ref(StepResult(sizeof(StepResult), 0, 0))
    fields = [Field(pointer(name), tensor(arrays[name], shape)) for (name, shape) in zip(names, shapes)]
    GC.@preserve arrays names shapes fields begin
        batch = Batch(sizeof(Batch), length(fields), pointer(fields), C_NULL)
        check(@ccall lib.pli_train_step(
            cache::Handle, state::Handle, objective::Handle, batch::Ref{Batch}, result::Ref{StepResult})::Cint)
    end
    result[].loss
end

function padded_batch(longest)
    bucket = @ccall lib.pli_bucket_for(length(BUCKETS)::Cint, BUCKETS::Ptr{Int64}, longest::Int64)::Int64
    lengths = [longest; rand(1:longest, ROWS - 1)]
    mask = Bool[sample <= lengths[row] for sample in 1:bucket, row in 1:ROWS]
    traces = (2 .* rand(Float32, CHANNELS, bucket, ROWS) .- 1) .* reshape(mask, 1, bucket, ROWS)
    Dict{String,Array}("traces" => traces, "mask" => mask)
end

function main()
    state = @ccall lib.pli_train_state_new(C_NULL::Handle)::Handle
    add_weight(state, "in", CHANNELS, WIDTH)
    add_weight(state, "out", WIDTH, CHANNELS)
    check(@ccall lib.pli_train_state_set(
        state::Handle, PLI_ALL_GROUPS::Cint, PLI_LEARNING_RATE::Cint, 0.01::Cdouble)::Cint)
    loss = @cfunction(restoration_loss, Handle, (Handle, Handle))
    objective = @ccall lib.pli_objective_new(loss::Handle, C_NULL::Handle)::Handle
    options = CacheOptions(sizeof(CacheOptions), PLI_CACHE_PER_SHAPE, 0)
    cache = @ccall lib.pli_step_cache_new(options::Ref{CacheOptions})::Handle

    losses = [train_step(cache, state, objective, padded_batch(mod1(7 * step, 64))) for step in 1:STEPS]
    compiles = @ccall lib.pli_compile_count()::Int64
    println("64 lengths in $compiles programs; the loss went from $(losses[1]) to $(losses[end])")
    @assert compiles == length(BUCKETS) && losses[end] < losses[1] / 10

    @ccall lib.pli_step_cache_free(cache::Handle)::Cvoid
    @ccall lib.pli_objective_free(objective::Handle)::Cvoid
    @ccall lib.pli_train_state_free(state::Handle)::Cvoid
end

main()
