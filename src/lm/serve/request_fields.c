/* The fields of the API's requests. A scope is the name of an endpoint or of a nested object.
 * Any other field is refused, unless it is null. */
#include "lm/serve/api_call.h"

#define CHAT .scope = "chat"
#define COMPLETIONS .scope = "completions"
#define BOTH .scope = "chat completions"
#define EMBEDDINGS .scope = "embeddings"
#define RERANK .scope = "rerank"
#define ALL .scope = "chat completions embeddings rerank"
#define CONSTRAINED "it needs constrained decoding"
#define SCOPES "decides which requests share prefixes"

static const pli_file_field rows[] = {
    HONOURED("model", "the model or an adapter", ALL),
    HONOURED("user", SCOPES, BOTH),
    NO_EFFECT("user", "nothing is cached", .scope = "embeddings rerank"),
    HONOURED("cache_salt", SCOPES, BOTH),
    NO_EFFECT("cache_salt", "nothing is cached", .scope = "embeddings rerank"),

    HONOURED("messages", "the chat", CHAT),
    HONOURED("tools", "given to the template", CHAT),
    HONOURED("tool_choice", "auto or none", CHAT),
    HONOURED("parallel_tool_calls", "false keeps only the first call", CHAT),
    HONOURED("chat_template_kwargs", "more variables for the template", CHAT),
    HONOURED("max_completion_tokens", "another name for max_tokens", CHAT),
    HONOURED("top_logprobs", "the likeliest tokens in each place", CHAT),
    HONOURED("modalities", "only text", CHAT),
    HONOURED("safety_identifier", SCOPES, CHAT),
    HONOURED("prompt_cache_key", SCOPES, CHAT),
    NO_EFFECT("prediction", "it changes only the speed", CHAT),
    NO_EFFECT("metadata", "nothing is stored", CHAT),
    NO_EFFECT("service_tier", "there is one", CHAT),
    NO_EFFECT("prompt_cache_*", "the prefix cache is always on", CHAT),
    REFUSED("store", "nothing is stored", CHAT),
    REFUSED("function*", "use tools and tool_choice", CHAT, .harmless = "none"),
    REFUSED("reasoning_effort", "give the template's own variables in chat_template_kwargs", CHAT),
    REFUSED("verbosity", "ask for it in a message", CHAT, .harmless = "medium"),
    REFUSED("add_generation_prompt", "a reply is a new turn", CHAT, .harmless = "true"),
    REFUSED("continue_final_message", "a reply is a new turn", CHAT),

    HONOURED("prompt", "texts or ids", COMPLETIONS),
    HONOURED("echo", "puts the prompt before the text", COMPLETIONS),
    HONOURED("best_of", "only as many as n", COMPLETIONS),
    HONOURED("suffix", "only an empty one", COMPLETIONS),

    HONOURED("max_tokens", "the most new tokens", BOTH),
    HONOURED("min_tokens", "new tokens before an end token may come", BOTH),
    HONOURED("ignore_eos", "goes on past end tokens", BOTH),
    HONOURED("stop", "stop strings", BOTH),
    HONOURED("n", "choices for each prompt", BOTH),
    HONOURED("seed", "choice j uses seed + j", BOTH),
    HONOURED("temperature", "0 is greedy", BOTH),
    HONOURED("top_[pk]", "sampling", BOTH),
    HONOURED("min_p", "sampling", BOTH),
    HONOURED("presence_penalty", "over the new tokens", BOTH),
    HONOURED("frequency_penalty", "over the new tokens", BOTH),
    HONOURED("repetition_penalty", "over all tokens", BOTH),
    HONOURED("logit_bias", "added to logits", BOTH),
    HONOURED("logprobs", "of the model's own logits", BOTH),
    HONOURED("return_token_ids", "adds token_ids to each choice", BOTH),
    HONOURED("stream", "server-sent events", BOTH),
    HONOURED("stream_options", "include_usage", BOTH),
    HONOURED("response_format", "only text", BOTH),

    HONOURED("include_usage", "a last chunk has the usage", .scope = "stream_options"),
    NO_EFFECT("include_obfuscation", "chunks are not padded", .scope = "stream_options"),
    REFUSED("type", CONSTRAINED, .scope = "response_format", .harmless = "text"),
    REFUSED("strict", CONSTRAINED, .scope = "function"),
    HONOURED("*", "given to the template", .scope = "function"),

    HONOURED("input", "texts or ids", EMBEDDINGS),
    HONOURED("dimensions", "how many values to keep", EMBEDDINGS),
    HONOURED("encoding_format", "float or base64", EMBEDDINGS),

    HONOURED("query", "what the documents are scored for", RERANK),
    HONOURED("documents", "texts, or objects with a text", RERANK),
    HONOURED("top_n", "how many results to give", RERANK),
    HONOURED("return_documents", "adds each result's text", RERANK),
    HONOURED("truncation", "cuts a document that is too long", RERANK),
    NO_EFFECT("priority", "requests run in turn", RERANK),
};

const field_table request_fields = FIELD_TABLE("request", rows);
