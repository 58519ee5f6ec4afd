# Pretrained language models, which the library loads and runs by itself.

const WEIGHT_FORMATS = Dict{Symbol,Pair{Symbol,Cint}}(
    :f32 => (:weights => C.PLI_F32),
    :bf16 => (:weights => C.PLI_BF16),
    :f16 => (:weights => C.PLI_F16),
    :int8 => (:quantization => C.PLI_QUANTIZATION_INT8),
    :int4 => (:quantization => C.PLI_QUANTIZATION_INT4),
)

"""
    Pliant.LanguageModel(name; weights=nothing)

Loads a Hugging Face folder, a GGUF file, or a model of the hub, which is downloaded once. `weights`
is `:f32`, `:bf16`, `:f16`, `:int8` or `:int4`; by default they stay as they are stored. `close`
frees the model at once.
"""
struct LanguageModel
    handle::Handle
end

function LanguageModel(name::AbstractString; weights::Union{Nothing,Symbol}=nothing)
    weights === nothing || haskey(WEIGHT_FORMATS, weights) ||
        throw(ArgumentError("weights is :f32, :bf16, :f16, :int8 or :int4, not :$weights"))
    format = weights === nothing ? () : (WEIGHT_FORMATS[weights],)
    found = options(C.pli_model_info)
    handle = exclusively() do
        path = take_text(C.pli_hub_resolve(name, C_NULL))
        Handle(C.pli_model_load(path, options(C.pli_model_options, format...)), C.pli_model_free)
    end
    check(C.pli_model_get_info(handle, found))
    account_for(found[].weight_bytes)
    return LanguageModel(handle)
end

Base.close(model::LanguageModel) = exclusively(() -> release(model.handle))

const Texts = AbstractVector{<:AbstractString}

function records_of(texts::Texts)::Handle
    data = Handle(C.pli_data_new(), C.pli_data_free)
    for text in texts
        bytes = Vector{UInt8}(String(text))
        check(C.pli_data_add_text(data, bytes, length(bytes)))
    end
    return data
end

function keep_text(context::Ptr{Cvoid}, result::Ptr{C.pli_generation})::Cint
    (; text, text_length) = unsafe_load(result)
    push!(unsafe_pointer_to_objref(context)::Vector{String}, unsafe_string(text, text_length))
    return C.PLI_OK
end

function keep_values(context::Ptr{Cvoid}, result::Ptr{C.pli_encoding})::Cint
    (; values, count) = unsafe_load(result)
    append!(unsafe_pointer_to_objref(context)::Vector{Float32}, unsafe_wrap(Array, values, count))
    return C.PLI_OK
end

"Runs `call` on the texts. Its callback appends to `results`."
function run_on_texts!(call::Function, model::LanguageModel, texts::Texts, results::Vector)
    data = records_of(texts)
    try
        GC.@preserve results exclusively() do
            check(call(model.handle, data, pointer_from_objref(results)))
        end
    finally
        release(data)
    end
    return results
end

optional(type::DataType, x) = x === nothing ? nothing : type(true, x)

"""
    Pliant.generate(model, prompt; max_tokens, temperature, top_k, top_p, min_p, seed, stop, chat)

The text that continues a prompt, or for a vector of prompts, which run as one batch, a vector of
texts. A setting that is not given follows the model's `generation_config.json`. `stop` is a string
or a vector of them. With `chat=true` the prompt is a user's turn in the model's chat template.
"""
function generate(
    model::LanguageModel, prompts::Texts; max_tokens=nothing, temperature=nothing, top_k=nothing,
    top_p=nothing, min_p=nothing, seed=nothing, stop=nothing, chat::Bool=false,
)::Vector{String}
    exclusively(() -> C.pli_model_tokenizer(model.handle)) == C_NULL &&
        throw(ArgumentError("the model has no tokenizer, so it cannot take text"))
    stops = stop isa AbstractString ? String[stop] : collect(String, something(stop, String[]))
    pointers = Ptr{UInt8}[Base.unsafe_convert(Cstring, text) for text in stops]
    request = options(
        C.pli_request_options,
        :max_tokens => optional(C.pli_optional_int, max_tokens),
        :temperature => optional(C.pli_optional_real, temperature),
        :top_k => optional(C.pli_optional_int, top_k),
        :top_p => optional(C.pli_optional_real, top_p),
        :min_p => optional(C.pli_optional_real, min_p),
        :seed => seed, :has_seed => seed !== nothing,
        :stops => stop === nothing ? nothing : pointer(pointers), :stop_count => length(stops),
    )
    texts = String[]
    GC.@preserve stops pointers request run_on_texts!(model, prompts, texts) do handle, data, kept
        chat && check(C.pli_data_set_chat(data, C_NULL))
        chosen = options(
            C.pli_generate_options,
            :request => pointer_from_objref(request), :callback_context => kept,
            :on_result => @cfunction(keep_text, Cint, (Ptr{Cvoid}, Ptr{C.pli_generation})),
        )
        C.pli_generate(handle, data, chosen, C_NULL)
    end
end

generate(model::LanguageModel, prompt::AbstractString; settings...)::String =
    only(generate(model, [prompt]; settings...))

"""
    Pliant.embed(model, texts; truncate=false, normalize=false)

A matrix with each text's embedding as a column, as sentence-transformers gives it. Without
`truncate`, a text that is too long for the model is refused.
"""
function embed(model::LanguageModel, texts::Texts; truncate::Bool=false, normalize::Bool=false)
    found = options(C.pli_encoder_info)
    values = run_on_texts!(model, texts, Float32[]) do handle, data, context
        chosen = options(
            C.pli_encode_options,
            :truncate => truncate, :normalize => normalize, :callback_context => context,
            :on_result => @cfunction(keep_values, Cint, (Ptr{Cvoid}, Ptr{C.pli_encoding})),
        )
        check(C.pli_model_get_encoder_info(handle, C.PLI_TASK_EMBED, chosen, found))
        C.pli_embed(handle, data, chosen, C_NULL)
    end
    return reshape(values, found[].count, length(texts))
end
