"""
Compiles Julia functions on arrays once, for every size, and trains models in the manner of Lux.
Start with `jit` and `TrainState`.
"""
module Pliant

using LinearAlgebra: LinearAlgebra, Adjoint, Transpose
using Random: Random, AbstractRNG, Xoshiro
using Statistics: Statistics

export jit, traced, stored, compile_count, PliantError, TraceError
export gradient, withgradient, stop_gradient, recompute, scan, while_loop, cond
export batched_mul, batched_transpose, linear, relu, sigmoid, swish, gelu, gelu_erf, softplus
export softmax, logsoftmax, logsumexp, layernorm, rmsnorm, rope, dropout, attention
export crossentropy, linear_crossentropy, onehot, onecold, sample, conv, maxpool, meanpool
export KVCache, scoped_cache, advance!
export AbstractLayer, AbstractContainerLayer, Chain, Dense, Embedding, LayerNorm, RMSNorm, Dropout
export Conv
export TrainState, AutoPliant, Adam, AdamW, Descent, Momentum, single_train_step!
export accumulate_gradients!, apply_gradients!, evaluate_loss, save_checkpoint, load_checkpoint!

public C, Traced, TracedNumber, Size, Stored, setup, initialparameters, initialstates, testmode
public trainmode
public adjust!, hyperparameters, info, choose_buckets, bucket_for, pad_records
public reset!, rewind!, reorder!, lengths, LanguageModel, generate, embed

# Tracing runs once, so Julia's own time to compile it matters more than its speed.
Base.Experimental.@optlevel 1
Base.Experimental.@max_methods 1
@nospecialize

include("binding/c.jl")
include("binding/handles.jl")
include("binding/tensors.jl")
include("binding/stores.jl")

include("tracing/trees.jl")
include("tracing/outside.jl")
include("tracing/trace.jl")
include("tracing/values.jl")

include("arrays/numbers.jl")
include("arrays/broadcast.jl")
include("arrays/creation.jl")
include("arrays/indexing.jl")
include("arrays/shapes.jl")
include("arrays/reductions.jl")
include("arrays/products.jl")
include("arrays/random.jl")

include("calls/kv.jl")
include("calls/arguments.jl")
include("calls/variants.jl")
include("calls/jit.jl")
include("calls/gradients.jl")
include("calls/control.jl")

include("nn/functions.jl")
include("nn/convolution.jl")
include("nn/layers.jl")
include("nn/optimizers.jl")
include("nn/train_state.jl")
include("nn/steps.jl")
include("nn/buckets.jl")

include("language_models.jl")

function __init__()
    C.open_libraries()
    C.pli_set_log_callback(@cfunction(keep_warning, Cvoid, (Ptr{Cvoid}, Cint, Cstring)), C_NULL)
end

include("precompile.jl")

end
