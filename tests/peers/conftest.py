"""What the comparisons of models share: running `pliant`, and the same work in transformers."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

PROGRAM = Path(__file__).resolve().parents[2] / "build" / "pliant"


def run_program(command, model, records, *options):
    """Runs a command on records, and gives its results and its summary."""
    words = [PROGRAM, command, model, "--data", "-", "--json", *options]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    done = subprocess.run(
        list(map(str, words)), input=lines.encode(), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    *results, last = map(json.loads, done.stdout.splitlines())
    return results, last["summary"]


@pytest.fixture(scope="session")
def field_table():
    """The rows of one of the tables that `pliant fields` prints."""

    def read(table):
        lines = subprocess.check_output([PROGRAM, "fields", table, "--json"]).splitlines()
        return [json.loads(line) for line in lines[:-1]]

    return read


@pytest.fixture
def pliant():
    """Runs a command on records, checks that it compiled once, and gives a result for each."""

    def run(command, model, records, *options):
        results, summary = run_program(command, model, records, *options)
        assert summary["compiles"] == 1
        assert len(results) == len(records)
        return results

    return run


@pytest.fixture
def train():
    """Runs `pliant train`, and gives its steps and its summary."""

    def run(model, records, out, *options):
        return run_program("train", model, records, "--out", out, *options)

    return run


@pytest.fixture
def score_error(pliant, record_property):
    """The largest difference in log-probability between a folder in Pliant and a loaded model."""

    def measure(folder, reference, rows, *options):
        results = pliant("score", folder, [{"ids": row} for row in rows], *options)
        errors = []
        for row, result in zip(rows, results, strict=True):
            ids = torch.tensor(row)
            with torch.no_grad():
                logits = reference(ids[None]).logits[0, :-1]
            wanted = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            found = torch.tensor(result["logprobs"])
            assert found.shape == wanted.shape
            errors.append((found - wanted).abs())
        error = torch.cat(errors).max().item()
        record_property("score_error", error)
        return error

    return measure


@pytest.fixture
def continuation():
    """The new ids that transformers generates for one prompt, without sampling."""

    def generate(reference, prompt, **settings):
        ids = torch.tensor([prompt])
        output = reference.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, **settings
        )
        return output[0, len(prompt) :].tolist()

    return generate
