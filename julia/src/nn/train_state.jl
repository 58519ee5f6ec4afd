# The one copy of a model's parameters, state, gradients and moments.

"In a model's state, a number that the train state holds."
struct StoredNumber
    array::Stored
end

"""
    TrainState(model, ps, st, optimizer; clip_norm=0, frozen=Returns(false), group=Returns(1))

Copies a model's parameters and state into the library, where every compiled step shares them.
`frozen` and `group` are given each parameter's name, such as `"layer_1.bias"`. A frozen one is not
trained, and each group has its own hyperparameters: see `Pliant.adjust!`. An array that is in `ps`
twice is one parameter. `clip_norm` limits the norm of all gradients together.

It has the properties `model`, `parameters`, `states` and `step`. `close` frees it at once.
"""
struct TrainState
    model::Any
    parameters::Any
    state_tree::Any
    gradients::Any
    optimizer::Optimizer  # as it began
    handle::Handle
    store::Store
    cache::Handle
    variants::Vector{Variant}
    buckets::Dict{Any,Vector{Any}}  # the sizes of each key's batches
end

watched_fields(::TrainState) = (:model, :store, :state_tree)

function empty_state(optimizer::Optimizer, seed::UInt64=UInt64(0))::Handle
    chosen = options(C.pli_train_state_options, :optimizer => optimizer.rule, :seed => seed)
    return Handle(C.pli_train_state_new(chosen), C.pli_train_state_free)
end

function new_step_cache()::Handle
    compile = compile_options()
    chosen = options(C.pli_step_cache_options, :compile => pointer_from_objref(compile))
    return GC.@preserve compile Handle(C.pli_step_cache_new(chosen), C.pli_step_cache_free)
end

function add_tensor!(store::Store, name::String, x, role::Cint, group::Integer=1)::Stored
    chosen = options(C.pli_parameter_options, :role => role, :group => group_number(group))
    with_tensors(
        tensor -> check(C.pli_train_state_add(store.owner, name, tensor, chosen)), Any[dense(x)]
    )
    return Stored(
        store, name, role == C.PLI_TRAINED && eltype(x) === Float16 ? Float32 : eltype(x), size(x)
    )
end

function add_parameters!(store::Store, ps, frozen, group)
    known, leaves, gradients = IdDict{Any,Any}(), Any[], Any[]
    for (name, x) in zip(leaf_names(ps, is_branch(ps) ? "" : "parameters"), flatten(ps)[1])
        is_numeric_array(x) || x === nothing ||
            throw(ArgumentError("the parameter $name is a $(typeof(x)); parameters must be arrays"))
        parameter, gradient = x === nothing ? (nothing, nothing) : get!(known, x) do
            trained = eltype(x) <: AbstractFloat && !frozen(name)
            added = add_tensor!(store, name, x, trained ? C.PLI_TRAINED : C.PLI_FROZEN, group(name))
            added, trained ? Stored(store, name, eltype(added), size(x); is_gradient=true) : nothing
        end
        push!(leaves, parameter)
        push!(gradients, gradient)
    end
    return with_leaves(ps, leaves), with_leaves(ps, gradients)
end

function add_states!(store::Store, st)
    leaves = Any[]
    for (name, x) in zip(leaf_names(st, "states"), flatten(st)[1])
        held = is_data(x) && !(x isa Bool) ? add_tensor!(store, name, x, C.PLI_MODEL_STATE) : x
        push!(leaves, held isa Stored && x isa Real ? StoredNumber(held) : held)
    end
    return with_leaves(st, leaves)
end

function TrainState(
    model, ps, st, optimizer::Optimizer; clip_norm::Real=0, frozen=Returns(false), group=Returns(1)
)
    seed = sum(UInt64[rand(copy(x), UInt64) for x in flatten(st)[1] if x isa AbstractRNG])
    handle = empty_state(optimizer, seed)
    store = Store(C.pli_train_state_store(handle), handle)
    parameters, gradients = add_parameters!(store, ps, frozen, group)
    cache = new_step_cache()
    ts = TrainState(
        model, parameters, add_states!(store, st), gradients, optimizer, handle, store, cache,
        Variant[], Dict()
    )
    account_for(info(ts).bytes)
    return adjust!(ts; optimizer.settings..., clip_norm)
end

function Base.getproperty(ts::TrainState, name::Symbol)
    name === :step && return info(ts).steps
    name === :states || return getfield(ts, name)
    return map_leaves(x -> x isa StoredNumber ? x.array[] : x, ts.state_tree)
end

Base.propertynames(::TrainState, private::Bool=false) = (:model, :parameters, :states, :step)

function Base.show(io::IO, ts::TrainState)
    ts.handle.pointer == C_NULL && return print(io, "TrainState(closed)")
    return print(io, "TrainState($(info(ts).trained_elements) trained values, step $(ts.step))")
end

Base.close(ts::TrainState) = exclusively() do
    empty!(ts.variants)
    ts.store.version += 1
    foreach(release, (ts.cache, ts.handle))
end

"""
    Pliant.info(ts)

Counts of `steps`, of the `updates` among them, of `micro_batches` in the step in progress, and of
`trained_elements`; and `bytes`, the sum of `parameter_bytes`, `gradient_bytes` and
`optimizer_bytes`.
"""
function info(ts::TrainState)::NamedTuple
    found = options(C.pli_train_state_info)
    exclusively(() -> check(C.pli_train_state_get_info(ts.handle, found)))
    names = fieldnames(C.pli_train_state_info)[2:end]
    return NamedTuple{names}(map(name -> getfield(found[], name), names))
end

# ---- Hyperparameters ----

setting_names(ts::TrainState)::Vector{Symbol} = [keys(ts.optimizer.settings)..., :clip_norm]

"The library's number for a group, where `nothing` is all."
function group_number(group::Union{Nothing,Integer})::Cint
    group === nothing && return C.PLI_ALL_GROUPS
    1 <= group <= C.PLI_MAX_GROUPS && return group - 1
    throw(ArgumentError("a group is 1 to $(C.PLI_MAX_GROUPS), not $group"))
end

function hyperparameter(ts::TrainState, group::Integer, name::Symbol)
    number, found = group_number(name === :clip_norm ? nothing : group), Ref{Float64}()
    values = map(HYPERPARAMETERS[name]) do which
        exclusively(() -> check(C.pli_train_state_get(ts.handle, number, which, found)))
        found[]
    end
    return length(values) == 1 ? values[1] : Tuple(values)
end

"`Pliant.hyperparameters(ts; group=1)` gives the settings that `adjust!` changes."
hyperparameters(ts::TrainState; group::Integer=1)::NamedTuple =
    NamedTuple(name => hyperparameter(ts, group, name) for name in setting_names(ts))

"""
    Pliant.adjust!(ts, eta)
    Pliant.adjust!(ts; group=nothing, eta, beta, lambda, epsilon, rho, clip_norm)

Changes hyperparameters, for one group or for all. This never compiles, so a schedule may call it
before each step.
"""
adjust!(ts::TrainState, eta::Real) = adjust!(ts; eta)

function adjust!(ts::TrainState; group::Union{Nothing,Integer}=nothing, settings...)::TrainState
    known, changes = setting_names(ts), Pair{Cint,Float64}[]
    for (name, values) in settings
        name in known ||
            throw(ArgumentError("this optimizer has no $name, only $(join(known, ", "))"))
        length(values) == length(HYPERPARAMETERS[name]) ||
            throw(ArgumentError("$name cannot be $values"))
        append!(changes, HYPERPARAMETERS[name] .=> values)
    end
    # Several are first tried on an empty state, so that a refusal changes none of them.
    trial = length(changes) > 1 ? [empty_state(ts.optimizer)] : Handle[]
    exclusively() do
        for handle in [trial; ts.handle], (which, value) in changes
            check(C.pli_train_state_set(handle, group_number(group), which, value))
        end
    end
    foreach(release, trial)
    return ts
end

# ---- Checkpoints ----

"""
    save_checkpoint(path, ts; note="")

Writes the parameters, state, moments, hyperparameters and counters as one safetensors file, whole
or not at all. `note` is any text of yours, such as your position in the data.
"""
function save_checkpoint(path::AbstractString, ts::TrainState; note::AbstractString="")::Nothing
    bytes = Vector{UInt8}(String(note))
    exclusively(() -> check(C.pli_train_state_save(ts.handle, path, bytes, length(bytes))))
    return nothing
end

"""
`load_checkpoint!(ts, path)` restores a state with the same parameters and optimizer, and gives the
note.
"""
load_checkpoint!(ts::TrainState, path::AbstractString)::String = exclusively() do
    count = Ref{Csize_t}()
    text = check(C.pli_checkpoint_note(path, count))
    note = unsafe_string(text, count[])
    C.pli_text_free(text)
    check(C.pli_train_state_load(ts.handle, path))
    ts.store.version += 1
    note
end
