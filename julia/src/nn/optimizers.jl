# The optimizers, with the names and defaults of Optimisers.jl. The library has their rules.

struct Optimizer
    rule::Cint
    settings::NamedTuple
end

"`Descent(eta=0.1)`: `x -= eta * gradient`."
Descent(eta::Real) = Descent(; eta)
Descent(; eta::Real=0.1) = Optimizer(C.PLI_SGD, (; eta))

"`Momentum(eta=0.01, rho=0.9)`: `v = rho * v + gradient`, and `x -= eta * v`."
Momentum(eta::Real, rho::Real=0.9) = Momentum(; eta, rho)
Momentum(; eta::Real=0.01, rho::Real=0.9) = Optimizer(C.PLI_SGD_MOMENTUM, (; eta, rho))

"`Adam(eta=0.001, beta=(0.9, 0.999), epsilon=1e-8)`"
Adam(eta::Real, beta::Tuple{Real,Real}=(0.9, 0.999), epsilon::Real=1e-8) =
    Adam(; eta, beta, epsilon)
Adam(; eta::Real=0.001, beta::Tuple{Real,Real}=(0.9, 0.999), epsilon::Real=1e-8) =
    AdamW(; eta, beta, epsilon)

"`AdamW(eta=0.001, beta=(0.9, 0.999), lambda=0, epsilon=1e-8)`: Adam, and `x -= eta * lambda * x`."
AdamW(eta::Real, beta::Tuple{Real,Real}=(0.9, 0.999), lambda::Real=0, epsilon::Real=1e-8) =
    AdamW(; eta, beta, lambda, epsilon)
AdamW(; eta::Real=0.001, beta::Tuple{Real,Real}=(0.9, 0.999), lambda::Real=0, epsilon::Real=1e-8) =
    Optimizer(C.PLI_ADAMW, (; eta, beta, lambda, epsilon))

const HYPERPARAMETERS = Dict{Symbol,Vector{Cint}}(
    :eta => [C.PLI_LEARNING_RATE], :beta => [C.PLI_BETA1, C.PLI_BETA2],
    :lambda => [C.PLI_WEIGHT_DECAY],
    :epsilon => [C.PLI_EPSILON], :rho => [C.PLI_MOMENTUM], :clip_norm => [C.PLI_CLIP_NORM],
)
