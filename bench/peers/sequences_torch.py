"""The models of the sequences workload, with random weights. Each gives its loss and its logits."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pliant.torch

from . import pytorch
from .contest import Entry, Timings, repeat, seconds_for

Batch = tuple[Tensor, ...]

LONG_SECONDS = 0.2  # a call this long needs no warming before each round


def some_lengths(rows: int, longest: int) -> Tensor:
    return torch.linspace(longest // 4, longest, rows).long()[torch.randperm(rows)]


class Recognizer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, stride in (80, 2), (256, 1), (256, 1):
            layers += [nn.Conv1d(inputs, 256, 5, stride, 2), nn.BatchNorm1d(256), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv1d(256, 32, 1))

    def forward(self, audio: Tensor, lengths: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.layers(audio).permute(2, 0, 1).log_softmax(-1)
        return functional.ctc_loss(log_probs, targets[0], lengths // 2, targets[1]), log_probs

    @staticmethod
    def batch(frames: int) -> Batch:
        lengths = some_lengths(8, frames)
        return (
            torch.randn(8, 80, frames),
            lengths,
            torch.randint(1, 32, (8, frames // 8)),
            lengths // 8,
        )


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(10000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor, lengths: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
        packed = pack_padded_sequence(self.words(ids), lengths, True, enforce_sorted=False)
        padded, _ = pad_packed_sequence(self.lstm(packed)[0], True, total_length=ids.shape[1])
        logits = self.tags(padded)
        return functional.cross_entropy(logits.flatten(0, 1), tags.flatten()), logits

    @staticmethod
    def batch(length: int) -> Batch:
        shape = 32, length
        return torch.randint(10000, shape), some_lengths(*shape), torch.randint(17, shape)


class EncoderDecoder(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        result = self.model(inputs, labels=labels, use_cache=False)
        return result.loss, result.logits


def make(name: str) -> tuple[nn.Module, list[Batch]]:
    """T5 has the sizes of t5-small, and Whisper those of whisper-tiny. Neither has dropout."""
    if name == "conv-ctc":
        return Recognizer(), [Recognizer.batch(frames) for frames in (400, 250, 610)]
    if name == "lstm-tagger":
        return Tagger(), [Tagger.batch(length) for length in (40, 25, 61)]

    import transformers

    if name == "t5":
        t5 = transformers.T5ForConditionalGeneration(
            transformers.T5Config(dropout_rate=0, decoder_start_token_id=0)
        )
        shapes = [((4, n), (4, n // 3)) for n in (64, 100)]
        return EncoderDecoder(t5), [tuple(torch.randint(32000, s) for s in pair) for pair in shapes]
    whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    batches = [(torch.randn(1, 80, 3000), torch.randint(50000, (1, n))) for n in (20, 45)]
    return EncoderDecoder(whisper.eval()), [*batches]


def enter(name: str, compiles: bool) -> Entry:
    warnings.simplefilter("error", pliant.torch.FallbackWarning)
    pytorch.keep_freed_memory()
    torch.manual_seed(0)
    model, batches = make(name)
    function = pliant.torch.jit(model) if compiles else model

    def forward() -> list[Tensor]:
        with torch.no_grad():
            return [function(*batch)[1] for batch in batches]

    def with_gradients() -> None:
        for batch in batches:
            model.zero_grad()
            function(*batch)[0].backward()

    def outputs() -> dict[str, Any]:
        """Gradients are compared by their norms, since a ReLU's input may round to either side."""
        found = {f"logits {i}": logits for i, logits in enumerate(forward())}
        with_gradients()
        for key, x in model.named_parameters():
            if x.dim() > 1 and x.grad is not None:
                found[key] = x.grad.double().norm()
        assert not compiles or pytorch.graphs() == 2, "one graph with gradients, and one without"
        return {key: x.numpy() for key, x in found.items()}

    def timings(measure: str) -> Timings:
        run: Callable[[], object] = forward if measure == "forward" else with_gradients
        if seconds_for(run) < LONG_SECONDS:
            yield from repeat(run)
        while True:
            yield seconds_for(run)

    return Entry(outputs, timings, pytorch.graphs if compiles else None, pytorch.VERSION)
