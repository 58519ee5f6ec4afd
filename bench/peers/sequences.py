"""The sequences workload: four ordinary PyTorch models, on batches of several lengths."""

from collections.abc import Iterator

from .contest import EAGER, PLIANT, Contest, Entrant, Measure, Settings, Target

MODELS = ["conv-ctc", "lstm-tagger", "t5", "whisper"]


def contests(_settings: Settings) -> Iterator[Contest]:
    entrants = [
        Entrant(PLIANT, "pliant", "sequences_torch.enter", {"compiles": True}),
        Entrant(EAGER, "eager", "sequences_torch.enter", {"compiles": False}),
    ]
    measures = [Measure(name, "ms", targets=[Target(1)]) for name in ("forward", "with gradients")]
    for name in MODELS:
        yield Contest(f"sequences, {name}", entrants, measures, 1e-3, {"name": name})
