"""Recurrent layers, packed sequences, the CTC loss and nn.TransformerEncoder, against eager."""

import pytest
import torch
from agreement import agree_with_gradients, interpreted
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import pliant.torch

pytestmark = pytest.mark.filterwarnings("error::pliant.torch.FallbackWarning")


def compiled_plainly(function):
    return torch.compile(function, backend="pliant", options={"backend": "interpreter"})


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(4, 6, bias=False, proj_size=5),
        lambda: nn.GRU(4, 6, bidirectional=True),
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
    ],
    ids=["lstm", "projection", "gru", "relu"],
)
def test_a_recurrent_layer_at_every_length(usage, make):
    calls = [(torch.randn(*shape, 4, requires_grad=True),) for shape in [(3, 5), (7, 2), (2, 2)]]
    agree_with_gradients(make(), *calls, compiler=interpreted)
    assert (usage.traces, usage.fallback_ops) == (1, 0)


def test_torch_compile_takes_a_recurrent_layer_and_other_backends_are_left_alone(usage):
    layer, x, state = nn.GRU(4, 6).eval(), torch.randn(5, 4), torch.randn(1, 6)
    with torch.inference_mode():
        assert_close(compiled_plainly(layer)(x, state), layer(x, state))
    assert (usage.traces, usage.fallback_ops) == (1, 0)
    with pytest.raises(Exception, match="RNN, GRU, or LSTM"):
        torch.compile(layer, backend="eager", fullgraph=True)(x)


class Tagger(nn.Module):
    def __init__(self, kind, enforce_sorted, keeps_length):
        super().__init__()
        self.enforce_sorted, self.keeps_length = enforce_sorted, keeps_length
        self.words, self.tags = nn.Embedding(11, 4), nn.Linear(12, 3)
        self.layer = kind(4, 6, bidirectional=True)

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.words(ids), lengths, True, self.enforce_sorted)
        packed, last = self.layer(packed)
        total = ids.shape[1] if self.keeps_length else None
        y, found = pad_packed_sequence(packed, True, padding_value=-1.0, total_length=total)
        return self.tags(y), found, last, packed[0], packed[1]


@pytest.mark.parametrize(
    "settings",
    [(nn.LSTM, False, True), pytest.param((nn.GRU, True, False), marks=pytest.mark.long)],
    ids=["lstm", "sorted gru"],
)
def test_a_packed_tagger(usage, settings):
    model = Tagger(*settings)
    batches = [[2, 6, 6], [9, 1, 4, 2, 2], [1, 1], [3, 30]]
    batches = [sorted(x, reverse=True) for x in batches] if model.enforce_sorted else batches
    calls = [
        (torch.randint(11, (len(x), max(x) + len(x) % 2 + 1)), torch.tensor(x)) for x in batches
    ]
    compiler = pliant.torch.jit if model.enforce_sorted else interpreted
    compiled = agree_with_gradients(model, *calls, compiler=compiler)
    assert (usage.traces, usage.fallback_ops) == (1, 0)
    ids = torch.zeros(2, 4, dtype=torch.int64)
    for lengths in [[3, 0], [5, 1]] + [[1, 2]] * model.enforce_sorted:
        with pytest.raises(RuntimeError, match="pack_padded_sequence"):
            compiled(ids, torch.tensor(lengths))


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        front = nn.Conv1d(5, 8, 5, stride=2, padding=2), nn.BatchNorm1d(8), nn.GELU()
        back = nn.Conv1d(8, 8, 3, padding=1, groups=8), nn.MaxPool1d(2), nn.Conv1d(8, 6, 1)
        self.layers = nn.Sequential(*front, *back)

    def forward(self, audio, lengths, targets, target_lengths):
        log_probs = self.layers(audio).permute(2, 0, 1).log_softmax(-1)
        return functional.ctc_loss(
            log_probs, targets, lengths // 4, target_lengths, zero_infinity=True
        )


def test_a_convolutional_model_with_ctc(usage):
    calls = []
    for rows, frames, labels in (2, 40, 3), (3, 21, 6), (17, 403, 9):
        lengths = torch.randint(8, frames + 1, (rows,)), torch.randint(labels + 1, (rows,))
        targets = torch.randint(1, 6, (rows, labels))
        calls.append((torch.randn(rows, 5, frames), lengths[0], targets, lengths[1]))
    agree_with_gradients(Recognizer(), *calls)
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 2, 0)


def test_no_kind_of_window_adds_a_graph_for_a_length(usage):
    def function(x, weight, stride):
        return [
            *(pool(x, 3, 2, 1) for pool in (functional.max_pool1d, functional.avg_pool1d)),
            *(
                pool(x, 3)
                for pool in (functional.adaptive_max_pool1d, functional.adaptive_avg_pool1d)
            ),
            functional.conv1d(x, weight, padding="same", dilation=2),
            functional.conv1d(functional.pad(x, (2, 1), "reflect"), weight, stride=stride),
            functional.conv_transpose1d(x, weight, stride=stride, output_padding=1),
        ]

    weight = torch.randn(4, 4, 3, requires_grad=True)
    calls = [(torch.randn(2, 4, n, requires_grad=True), weight, 2) for n in (9, 6, 20)]
    agree_with_gradients(function, *calls, compiler=interpreted)
    assert (usage.traces, usage.fallback_ops) == (1, 0)


def test_an_encoder_in_eval_mode_gives_eagers_zeros_for_padding(usage):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8)).eval()
    compiled = interpreted(model)
    for rows, length, flips in (2, 5, False), (3, 9, False), (3, 4, True):
        x, padding = (
            torch.randn(rows, length, 8),
            torch.arange(length) > torch.arange(rows)[:, None],
        )
        options = {"src_key_padding_mask": padding.flip(1) if flips else padding}
        with torch.no_grad():
            assert_close(compiled(x, **options), model(x, **options))
    assert usage.traces == 1
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    with torch.no_grad():
        assert_close(compiled(x, mask), model(x, mask))
    assert (usage.traces, usage.fallback_ops) == (2, 0)
