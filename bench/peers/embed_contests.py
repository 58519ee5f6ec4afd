"""The contests of the embed workload: one for each encoder and precision of weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .contest import EAGER, PLIANT, Contest, Entrant, Expectation, Measure, Settings, Target
from .embed import Task
from .models import hub_folder, make_in_subprocess

ENCODERS = {
    "minilm": Task("sentence-transformers/all-MiniLM-L6-v2", 512),
    "reranker": Task("cross-encoder/ms-marco-MiniLM-L6-v2", 512, reranks=True),
    "bert-base": Task("google-bert/bert-base-uncased", 128),
}
# As shares of the spread between texts' results, on which unrelated results differ by 1.4.
TOLERANCES = {"f32": 0.001, "bf16": 0.04, "int8": 0.1}
# Peers' int8 has one scale for a whole row or tensor of activations, which BERT's outliers coarsen.
COARSE_TOLERANCE = 0.5


@dataclass(frozen=True)
class Lineup:
    task: Task
    folder: Path
    weights: str
    threads: int

    def expect(self, ours: bool = False) -> Expectation:
        path = self.folder.parent / "results.npy"
        make_in_subprocess(path, "embed_torch.write_reference", self.task, self.folder)
        coarse = self.weights == "int8" and not ours
        tolerance = COARSE_TOLERANCE if coarse else TOLERANCES[self.weights]
        return Expectation(self.task.checked(np.load(path)), tolerance)

    def pliant(self) -> Entrant:
        given = {"weights": self.weights}
        return Entrant(
            PLIANT, "pliant", "embed.with_pliant", given, prepare=lambda: self.expect(True)
        )

    def pytorch(self) -> Entrant:
        given = {"threads": self.threads, "weights": self.weights}
        return Entrant(
            EAGER, "eager", "embed_torch.enter", given, stoppable=True, prepare=self.expect
        )

    def converted(self, name: str, peer: str, **more: Any) -> Entrant:
        """A peer whose model is written by the module embed_PEER."""
        stored = "int8" if self.weights == "int8" else "f32"
        path = self.folder.parent / f"{peer}-{stored}"

        def prepare() -> Expectation:
            make_in_subprocess(path, f"embed_{peer}.write", self.task, self.folder, stored)
            return self.expect()

        given = {"path": path, "threads": self.threads, **more}
        return Entrant(name, peer, f"embed_{peer}.enter", given, prepare=prepare)

    def entrants(self) -> list[Entrant]:
        found = [self.pliant()]
        if self.weights != "int8":
            found += [self.pytorch(), self.converted("OpenVINO", "openvino", floats=self.weights)]
        else:
            found += [
                self.converted(f"OpenVINO, {x}", "openvino", floats=x) for x in ("f32", "bf16")
            ]
        if self.weights != "bf16":
            found.append(self.converted("ONNX Runtime", "onnx"))
            found.append(self.converted("CTranslate2", "ctranslate2"))
        return found


def contests(settings: Settings) -> Iterator[Contest]:
    for name in settings.encoders:
        task = ENCODERS[name]
        folder, tokens = hub_folder(settings.files, task.model), sum(map(len, task.texts()))
        for weights, tolerance in TOLERANCES.items():
            if settings.weights and weights not in settings.weights:
                continue
            target = Target(2.5 if settings.matrix_unit and weights != "f32" else 1.5)
            measure = Measure(
                "reranking" if task.reranks else "embedding", "tokens/s", tokens, [target]
            )
            entrants = Lineup(task, folder, weights, settings.threads).entrants()
            given = {"task": task, "folder": folder}
            yield Contest(f"embed, {name}, {weights}", entrants, [measure], tolerance, given)
