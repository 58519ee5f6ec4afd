"""`pliant serve` through the `openai` client and lm-evaluation-harness, beside transformers."""

import json
import typing

import openai
import pytest
import torch
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from peft import LoraConfig, get_peft_model
from serving import SPECIAL, new_model, random_model, scripted_model, serving
from transformers import AutoTokenizer

HI = [{"role": "user", "content": "Hi, é"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "number"}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions


def client_of(server, key="none"):
    """It checks each reply against the types of OpenAI's specification."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.folder, "--api-key", "secret") as running:
        yield running
    assert "é" not in running.log and "secret" not in running.log


@pytest.fixture
def client(server):
    with client_of(server, "secret") as made:
        yield made


def test_a_chat_is_transformers(client, tiny, continuation):
    prompt = tiny.tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    ids = continuation(tiny.model, prompt, max_new_tokens=24)
    with torch.no_grad():
        wanted = tiny.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    asked = {"model": "tiny", "messages": HI, "temperature": 0, "max_completion_tokens": 24}
    reply = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert choice.message.content == tiny.tokenizer.decode(ids, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(ids))
    found = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    torch.testing.assert_close(
        torch.tensor(found), wanted.log_softmax(-1).topk(3).values, atol=1e-4, rtol=0
    )
    text = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert text.decode(errors="replace") == choice.message.content

    options = {"logprobs": True, "top_logprobs": 3, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**asked, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.choices[0].logprobs.content == choice.logprobs.content
    assert streamed.usage.total_tokens == reply.usage.total_tokens

    asked |= {"messages": [{"role": "user", "content": "Hi there. " * 10}]}
    client.chat.completions.create(**asked)
    usage = client.chat.completions.create(**asked).usage
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 32 * 32 > 0


def test_sampling_is_that_of_generate(client, tiny, pliant):
    settings = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": -1}
    words = [x for key, value in settings.items() for x in (f"--{key.replace('_', '-')}", value)]
    words += ["--top-k", 0, "--max-tokens", 16, "--seed", 7]
    wanted = pliant("generate", tiny.folder, [{"text": "Once"}] * 3, *words)
    reply = client.completions.create(model="tiny", prompt="Once", n=3, seed=7, **settings)
    assert [choice.text for choice in reply.choices] == [result["text"] for result in wanted]


def test_embeddings_and_models(client, tiny, pliant):
    texts = ["one", "and two"]
    wanted = pliant("embed", tiny.folder, [{"text": text} for text in texts])
    for how in {}, {"encoding_format": "float"}:  # by default the client asks for base64
        found = openai.OpenAI(base_url=client.base_url, api_key="secret").embeddings.create(
            model="tiny", input=texts, **how
        )
        rows = torch.tensor([item.embedding for item in found.data])
        assert torch.equal(rows, torch.tensor([result["embedding"] for result in wanted]))
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


def test_errors_have_their_classes(client, server):
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=HI)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt=[0] * 4096, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIStatusError) as caught:
        client.completions.create(model="tiny", prompt="a" * (9 << 20))
    assert caught.value.status_code == 413


NO_EFFECT = {"user", "metadata", "prediction", "safety_identifier", "service_tier"}
NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


@pytest.mark.parametrize(
    ("path", "fields", "body"),
    [
        ("chat/completions", chat_create_params.CompletionCreateParamsStreaming, {"messages": HI}),
        ("completions", completion_create_params.CompletionCreateParamsStreaming, {"prompt": "a"}),
        ("embeddings", embedding_create_params.EmbeddingCreateParams, {"input": "a"}),
    ],
)
def test_no_field_of_the_specification_is_passed_over(client, path, fields, body):
    """A field that is read, or refused, does not take a value that suits none."""
    for name in typing.get_type_hints(fields).keys() - NO_EFFECT:
        with pytest.raises(openai.BadRequestError, match=name) as caught:
            client.post(path, body=body | {name: -12345.5}, cast_to=object)
        assert caught.value.param == name


def test_adapters_are_chosen_by_name(tiny, pliant, tmp_path):
    options = []
    for name, targets in ("a", ["q_proj", "v_proj"]), ("b", ["down_proj"]):
        config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        get_peft_model(new_model(tiny.tokenizer), config).save_pretrained(tmp_path / name)
        options += ["--lora", f"{name}={tmp_path / name}"]
    with serving(tiny.folder, *options) as server, client_of(server) as client:
        names = [model.id for model in client.models.list()]
        replies = [client.completions.create(model=n, prompt="Once", temperature=0) for n in names]
    assert names == [reply.model for reply in replies] == ["tiny", "a", "b"]
    texts = [reply.choices[0].text for reply in replies]
    words = ["--max-tokens", 16, "--adapter", tmp_path / "b"]
    assert texts[2] == pliant("generate", tiny.folder, [{"text": "Once"}], *words)[0]["text"]
    assert len(set(texts)) == 3


# ---- Published templates ----

ARGUMENTS = {"city": "12 ½", "days": 0.1}
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
IN_TAGS = f'<tool_call>\n{{"name": "weather", "arguments": {AS_JSON}}}\n</tool_call>'
AS_FUNCTION = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n12 ½\n</parameter>\n"
    "<parameter=days>\n0.1\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ("qwen2_5", f"Let me see.\n{IN_TAGS}", None, "Let me see."),
        ("qwen3", f"<think>\nRain? ☂\n</think>\n\n{IN_TAGS}", "Rain? ☂", None),
        ("qwen3_5_think", f"Rain? ☂\n</think>\n\n{AS_FUNCTION}", "Rain? ☂", None),
        ("llama3_1", f'{{"name": "weather", "parameters": {AS_JSON}}}', None, None),
    ],
    ids=lambda value: value if str(value).isidentifier() else "",
)
def test_a_call_goes_round(tmp_path, template, text, reasoning, content):
    folder = scripted_model(tmp_path, template, text)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = {"model": "tiny", "tools": TOOLS}
    with serving(folder) as server, client_of(server) as client:
        (choice,) = client.chat.completions.create(**asked, messages=HI).choices
        chunks = list(client.chat.completions.create(**asked, messages=HI, stream=True))
        (call,) = choice.message.tool_calls
        chat = [*HI, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id}]

        def prompt_length(result):
            chat[-1]["content"] = result
            return client.chat.completions.create(**asked, messages=chat).usage.prompt_tokens

        plain, spelled = prompt_length("Sun"), prompt_length("Sun" + "".join(SPECIAL))

    message = choice.message
    assert (getattr(message, "reasoning_content", None), message.content) == (reasoning, content)
    assert (call.function.name, call.function.arguments) == ("weather", AS_JSON)
    assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls"
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for key, whole in ("content", content), ("reasoning_content", reasoning):
        assert "".join(delta.get(key) or "" for delta in deltas) == (whole or "")
    calls = [each["function"] for delta in deltas for each in delta.get("tool_calls", [])]
    assert calls == [call.function.to_dict()]

    chat[-1]["content"] = "Sun"
    chat[-2]["content"] = content or ""
    chat[-2]["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    wanted = tokenizer.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True)
    assert plain == len(wanted["input_ids"])
    assert spelled == plain + len("".join(SPECIAL))


@pytest.mark.parametrize(("template", "words"), [("smollm2", "takes none"), ("glm4moe", "neither")])
def test_tools_that_cannot_work_are_refused(tmp_path, template, words):
    with (
        serving(scripted_model(tmp_path, template, "Hello")) as server,
        pytest.raises(openai.BadRequestError, match=f"tools.*{words}"),
    ):
        client_of(server).chat.completions.create(model="tiny", messages=HI, tools=TOOLS)


# ---- lm-evaluation-harness ----


def test_the_harness_gives_what_it_does_with_transformers(server, tiny, tmp_path, monkeypatch):
    import lm_eval.tasks  # which takes seconds

    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = [{"q": f"{i} + 2 =", "options": [str(i + 2), "é", "no"], "answer": 0} for i in range(5)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(tmp_path / "sums.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common |= {"doc_to_text": "q", "doc_to_target": "q"}
    kinds = {
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": "answer"},
        "loglikelihood_rolling": {},
        "generate_until": {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8}},
    }
    tasks = [common | more | {"task": kind, "output_type": kind} for kind, more in kinds.items()]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)

    def answers(model, arguments):
        found = lm_eval.simple_evaluate(
            model,
            arguments,
            tasks,
            batch_size=4,
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
        )
        return {kind: [x["filtered_resps"] for x in found["samples"][kind]] for kind in kinds}

    wanted = answers("hf", f"pretrained={tiny.folder}")
    place = f"base_url={server.url}/v1/completions,model=tiny,tokenizer={tiny.folder}"
    found = answers("local-completions", f"{place},tokenizer_backend=huggingface")
    assert found.pop("generate_until") == wanted.pop("generate_until")
    for kind, values in found.items():
        torch.testing.assert_close(
            torch.tensor(values), torch.tensor(wanted[kind]), atol=1e-3, rtol=0
        )
