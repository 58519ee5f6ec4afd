"""A small language model, trained from scratch, through the binding and through the command."""

import json
import os
import pathlib
import shutil
import signal

import numpy as np
import pytest

import pliant

TOKENIZER = pathlib.Path(__file__).parents[1] / "data/tokenizers/byte_level.json"
TEXT = "bees 21 sea"


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blank")
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    config = {"model_type": "llama", "vocab_size": 300, "eos_token_id": 299, "hidden_size": 32}
    config |= {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def model(blank):
    model = pliant.lm.load(blank, from_scratch=True)
    losses = []
    summary = model.train(
        [TEXT], steps=80, learning_rate=1e-2, held_out=[{"text": TEXT}], on_step=losses.append
    )
    assert [progress.step for progress in losses] == list(range(1, 81))
    assert summary["eval_loss"] < 0.1 < 5 < summary["initial_eval_loss"]
    return model


def test_it_generates_what_it_learnt(model):
    ids = model.tokenizer.encode(TEXT)
    assert (
        model.tokenizer.decode(ids) == TEXT and pliant.lm.Tokenizer(TOKENIZER).encode(TEXT) == ids
    )
    pieces = []
    whole, cut = model.generate([ids[:-2], np.array(ids[:1])], max_tokens=3)
    assert (whole.ids, whole.stop) == ([*ids[-2:], 299], "eos")
    assert (cut.ids, cut.stop) == ([*ids, 299][1:4], "length")
    result = model.generate("bees", stop="sea", on_text=lambda index, text: pieces.append(text))
    assert (result.text, result.stop) == ("".join(pieces), "text") == (" 21 ", "text")


def test_it_evaluates_the_targets_alone(model):
    ids = model.tokenizer.encode(TEXT)
    scores = model.score([[*ids, 299]])[0]
    whole = model.evaluate([TEXT])
    assert whole["targets"] == len(ids)
    assert whole["loss"] == pytest.approx(-scores.mean(), rel=1e-5)
    assert model.evaluate([{"prompt": "bees", "completion": " 21 sea"}])["targets"] < len(ids)


def test_a_script_that_runs_again_overwrites_its_output(blank, tmp_path):
    first, second = (pliant.lm.load(blank, from_scratch=True, seed=seed) for seed in (1, 2))
    first.save(tmp_path)
    with pytest.raises(pliant.ArgumentError, match="overwrite=True"):
        second.save(tmp_path)
    second.save(tmp_path, overwrite=True)
    assert pliant.lm.load(tmp_path).score(TEXT).tobytes() == second.score(TEXT).tobytes()


def test_a_resumed_model_shows_the_tokenizer_of_its_adapter(model, tmp_path):
    model.save(tmp_path / "base")
    first = pliant.lm.load(tmp_path / "base")
    first.add_adapter(2)
    first.train([[1, 2, 3]], steps=0, folder=tmp_path / "run")
    other = TOKENIZER.with_name("byte_fallback.json")
    shutil.copy(other, tmp_path / "run/tokenizer.json")
    resumed = pliant.lm.load(tmp_path / "base")
    resumed.train([[1, 2, 3]], folder=tmp_path / "run", resume=True)
    wanted = pliant.lm.load(tmp_path / "run").tokenizer.encode(TEXT)
    assert resumed.tokenizer.encode(TEXT) == wanted != model.tokenizer.encode(TEXT)


def test_it_scores_saves_and_adapts(model, tmp_path):
    scores = model.score(TEXT)
    assert len(scores) == len(model.tokenizer.encode(TEXT)) - 1 and (scores > -0.2).all()
    model.save(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": TEXT}))
    loaded = pliant.lm.load(tmp_path / "model", weights="f32")
    assert loaded.score(tmp_path / "data.jsonl")[0].tobytes() == scores.tobytes()
    small = pliant.lm.load(tmp_path / "model", weights="int8")
    assert small.info["quantization"] == "int8" and small.generate("bees").text == " 21 sea"
    small = pliant.lm.load(tmp_path / "model", kv="int8")
    assert small.info["kv"] == "i8" and small.generate("bees").text == " 21 sea"
    loaded.add_adapter(2, targets=["v_proj"])
    assert loaded.info["adapter_parameters"] == 128 and loaded.info["weights"] == "f32"
    loaded.merge_adapter()
    assert loaded.info["adapter_parameters"] == 0


def test_an_adapter_brings_its_template_and_spares_other_folders(blank, tmp_path):
    first, second = (pliant.lm.load(blank, from_scratch=True) for _ in range(2))
    first.add_adapter(2)
    first.save(tmp_path)
    with pytest.raises(pliant.ArgumentError, match="already holds"):
        second.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("own")
    earlier = second.tokenizer
    second.load_adapter(tmp_path)
    assert second.tokenizer.render_chat([{"role": "user", "content": TEXT}]) == "own"
    assert earlier.encode(TEXT) == second.tokenizer.encode(TEXT)


def test_it_converts_and_trains_on_packed_weights(model, tmp_path):
    model.save(tmp_path / "model")
    pliant.lm.convert(tmp_path / "model", tmp_path / "small", weights="int4")
    small = pliant.lm.load(tmp_path / "small")
    assert (small.info["quantization"], small.info["compute"]) == ("int4", "int8")
    assert small.generate("bees").text == " 21 sea"
    scores = small.score(TEXT).tobytes()
    assert pliant.lm.load(tmp_path / "model", weights="int4").score(TEXT).tobytes() == scores
    assert pliant.lm.load(tmp_path / "small", compute="f32").score(TEXT).tobytes() != scores
    with pytest.raises(pliant.ArgumentError, match="new or empty"):
        pliant.lm.convert(tmp_path / "model", tmp_path / "small")
    with pytest.raises(pliant.Error, match="cannot round"):
        pliant.lm.load(tmp_path / "model", weights="Q4_K")

    small.add_adapter(2)
    before = small.info["weight_bytes"]
    assert small.train(["sea 21"], steps=2)["compute"] == "int8"
    assert small.info["weight_bytes"] == before and small.score(TEXT).tobytes() != scores


def test_it_trains_in_mixed_precision(blank):
    model = pliant.lm.load(blank, from_scratch=True)
    summary = model.train([TEXT], steps=80, learning_rate=1e-2, compute="bf16")
    assert (summary["compute"], model.info["weights"]) == ("bf16", "f32")
    assert model.generate("bees").text == " 21 sea"
    with pytest.raises(pliant.ArgumentError, match="auto, f32, bf16"):
        pliant.lm.load(blank, compute="int8")


def test_an_option_is_applied_or_refused(blank, tmp_path):
    model = pliant.lm.load(blank, from_scratch=True)
    for function, name in [
        (lambda **given: model.train([TEXT], **given), "epochs"),
        (lambda **given: model.train([TEXT], **given), "max_length"),
        (lambda **given: model.generate(TEXT, **given), "context"),
        (lambda **given: model.generate(TEXT, **given), "beams"),
        (model.add_adapter, "rank"),
        (model.add_adapter, "alpha"),
        (pliant.KVCache, "capacity"),
        (pliant.StepCache, "capacity"),
    ]:
        with pytest.raises(pliant.ArgumentError, match=f"{name} must be above 0"):
            function(**{name: 0})
    with pytest.raises(pliant.ArgumentError, match="momentum"):
        model.train([TEXT], momentum=0.9)
    (tmp_path / "data").write_text(json.dumps({"ids": [1, 2]}))
    assert len(model.score(pliant.lm.Data(tmp_path / "data", format="jsonl"))[0]) == 1


def test_ctrl_c_leaves_a_run_that_resumes(blank, tmp_path):
    model, steps = pliant.lm.load(blank, from_scratch=True), []

    def on_step(progress):
        steps.append(progress.step)
        if progress.step == 2:
            model.info  # noqa: B018 (a callback may use the model)
            os.kill(os.getpid(), signal.SIGINT)

    records = [{"prompt": "bees", "completion": " 21 sea"}]
    with pytest.raises(KeyboardInterrupt):
        model.train(records, steps=4, folder=tmp_path, on_step=on_step)
    model.train(records, steps=4, folder=tmp_path, resume=True, on_step=on_step)
    assert steps == [1, 2, 3, 4]


def test_a_resumed_run_has_its_own_options_unless_given_others(blank, tmp_path):
    def train(folder, adapted=False, **options):
        model, steps = pliant.lm.load(blank, from_scratch=True), []
        if adapted:
            model.add_adapter(2, alpha=3, targets=["v_proj"])
        model.train([TEXT, "sea"], folder=tmp_path / folder, on_step=steps.append, **options)
        return [(step.step, step.learning_rate, step.loss) for step in steps]

    own = {"learning_rate": 0.1, "warmup": 8, "shuffle": False, "seed": 5, "batch_size": 1}
    whole = train("whole", True, steps=4, **own)
    assert train("parts", True, steps=2, **own) + train("parts", steps=4, resume=True) == whole
    assert train("parts", steps=5, resume=True, warmup=0)[0][1] == 0.1
    with pytest.raises(pliant.ArgumentError, match="shuffling was off, and is now on"):
        train("parts", resume=True, shuffle=True)
    with pytest.raises(pliant.ArgumentError, match=r"diverged.*holds step 5"):
        train("parts", steps=6, resume=True, learning_rate=1e30)


def test_errors_are_ordinary_and_leave_the_model_usable(model, tmp_path):
    with pytest.raises(pliant.ArgumentError, match="300"):
        model.generate([[1, 300]])
    with pytest.raises(ZeroDivisionError):
        model.generate("bees", on_text=lambda index, text: 1 / 0)
    with pytest.raises(RuntimeError, match="inside its own call"):
        model.generate("bees", on_text=lambda index, text: model.score(TEXT))
    with pytest.raises(pliant.Error, match=r"config\.json"):
        pliant.lm.load(tmp_path)
    assert model.generate("bees").text == " 21 sea"


def test_chats_and_tables_are_records(blank, tmp_path):
    folder = shutil.copytree(blank, tmp_path / "a café")
    template = "{% for m in messages %}{{ m.content }}{{ end }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    (tmp_path / "rows.csv").write_text("n;body\n1;ab\n")
    chatting = pliant.lm.load(folder, from_scratch=True)
    messages = [{"role": "user", "content": "ab"}]
    assert chatting.tokenizer.render_chat(messages, end="c") == "abc"
    table = pliant.lm.Data(
        tmp_path / "rows.csv", columns="body", chat=True, system="c", variables={"end": "a"}
    )
    for records, text in (table, "caaba"), ([{"messages": messages}], "ab"):
        ids = chatting.tokenizer.encode(text, post_process=False)
        np.testing.assert_array_equal(chatting.score(records), chatting.score([ids]))


def test_samples_have_seeds_and_none_is_dropped(model):
    hot = {"temperature": 20, "max_tokens": 12, "ignore_eos": True}
    first, second = model.generate("bees", **hot), model.generate("bees", **hot)
    assert first.ids != second.ids and model.generate("bees", seed=first.seed, **hot) == first
    assert model.generate("bees").seed is None
    bees, sea = model.generate(["bees", "sea"], num_return_sequences=3, seed=0, **hot)
    assert [result.seed for result in bees + sea] == [*range(6)]
    assert model.generate("bees", num_return_sequences=3, seed=0, **hot) == bees
    with model.generator() as generator:
        generator.submit("bees", num_return_sequences=3, seed=0, **hot)
        assert [(u.sequence, u.result) for u in generator if u.result] == [*enumerate(bees)]


def test_tokens_are_banned_and_beams_ranked(model):
    usual = model.generate("bees").ids
    assert usual[0] not in model.generate("bees", suppress_tokens=np.array(usual[:1])).ids
    other = model.generate("bees", bad_words_ids=[[0, 1], usual[:2]]).ids
    assert other[0] == usual[0] and other[1] != usual[1]
    assert len(model.generate("bees", min_tokens=20).ids) > 20
    best, second = model.generate("bees", beams=3, num_return_sequences=2, early_stopping="never")
    assert best.ids == usual != second.ids


def test_requests_join_a_running_batch(model):
    with model.generator() as generator:
        first = generator.submit("bees")
        text = "".join(update.text for update in generator.step())
        second, dropped = generator.submit("bees 2", beams=2), generator.submit("bees")
        generator.cancel(dropped)
        updates = list(generator)
    assert text + "".join(u.text for u in updates if u.request == first) == " 21 sea"
    assert {u.request: u.result.text for u in updates if u.result} == {
        first: " 21 sea",
        second: "1 sea",
    }
    with pytest.raises(ValueError, match="closed"):
        generator.step()
    assert model.generate("bees").stop == "eos"
