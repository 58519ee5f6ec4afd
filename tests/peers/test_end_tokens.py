"""A base model that Pliant tunes on chats stops at the end of its turn, in transformers too."""

import peft
import pytest
import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "hi"}]
CHAT = {"messages": [*QUESTION, {"role": "assistant", "content": "yes"}]}
LORA = ["--lora", 8, "--lora-targets", "all-linear,lm_head"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|endoftext|>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def answer_of(model, folder, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(**prompt, max_new_tokens=12, **settings)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("options", [[], [*LORA, "--merge"], LORA], ids=["whole", "merged", "lora"])
def test_a_tuned_base_model_stops(base, tmp_path, train, pliant, options):
    train(base, [CHAT], tmp_path, "--steps", 40, "--lr", 0.02, *options)
    (result,) = pliant("generate", tmp_path, [{"messages": QUESTION}])
    assert (result["text"], result["stop"]) == ("yes", "eos")

    # For an adapter both libraries take the base's settings, unless they are handed its own.
    own = transformers.GenerationConfig.from_pretrained(tmp_path)
    settings = {"generation_config": own} if options == LORA else {}
    loaders = [transformers.AutoModelForCausalLM, *[peft.AutoPeftModelForCausalLM] * bool(settings)]
    for loader in loaders:
        assert answer_of(loader.from_pretrained(tmp_path), tmp_path, **settings) == "yes<|im_end|>"
