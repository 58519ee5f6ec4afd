"""The contests of the generate workload: one for each precision of weights, with its targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .contest import (
    BACKEND,
    EAGER,
    INDUCTOR,
    PLIANT,
    Contest,
    Entrant,
    Expectation,
    Measure,
    Settings,
    Target,
    pytorch_entrants,
)
from .generate import CHECKED_STEPS, DEEP, EMPTY, MIDDLE, PREFILL, ROWS, tokens_in
from .models import gguf_path, make_in_subprocess, model_folder, read_config
from .rounding import Rounding
from .runner import difference

OURS = "generate.with_pliant"
THROUGH_JAX = f"JAX on {PLIANT}"
SHORT = [PREFILL, EMPTY, MIDDLE]
MEASURES = dict(
    zip(
        ["prefill", "decode", "decode-512", "decode-4096", "rows"],
        [*SHORT, DEEP, ROWS],
        strict=True,
    )
)


@dataclass(frozen=True)
class Precision:
    """`prefill` and `decode` are target speed-ups: without a matrix unit, and with one."""

    file_types: list[str]  # llama.cpp's
    bits: int
    tolerance: float
    prefill: tuple[float, float]
    decode: tuple[float, float]


# A tolerance is a share of the log-probabilities' standard deviation. Unrelated outputs differ by
# 1.4 on that scale. One rounding to f16, to bf16, or to int8 in blocks errs by about 0.02%, 0.17%
# or 0.7%. Errors add as a random walk. Each layer adds only its share of the residual stream, so
# all layers count as one layer's dozen roundings; floats also round the stream some 60 times. That
# comes to 0.17%, 1.4% and 2.4%, and each tolerance allows at least twice as much.
PRECISIONS = {
    "f32": Precision(["F32"], 32, 0.005, (1.2, 1.2), (1, 1)),
    "bf16": Precision(["BF16"], 16, 0.03, (1.4, 2.5), (1.3, 1.3)),
    "int8": Precision(["Q8_0"], 8, 0.06, (1.5, 2), (1.3, 1.3)),
    "int4": Precision(["Q4_0", "Q4_K_M"], 4, 0.06, (1.5, 2), (1.3, 1.5)),
}
QUANTISED_FILES = [*PRECISIONS["int8"].file_types, *PRECISIONS["int4"].file_types]
WEIGHTS = [*PRECISIONS, *QUANTISED_FILES]
# Pliant's own formats may err this much more than Q8_0's and Q4_0's rounding. They round the
# token embedding too, and a few hundred log-probabilities estimate either error to about 5%.
OWN_FORMAT_MARGIN = 1.25
# These families multiply several rounded projections together in each recurrent layer. Their
# activations' rounding to int8 measures 5.9%, where the estimate above is 2.4%.
RECURRENT, RECURRENT_MARGIN = ("lfm2", "qwen3_5_text"), 2.5


def reference(folder: Path, weights: Path | Rounding | None = None) -> Any:
    name = weights.name if isinstance(weights, Path) else weights or "exact"
    path = folder.parent / f"logprobs-{name}.npy"
    return np.load(make_in_subprocess(path, "reference.write", folder, weights))


@dataclass(frozen=True)
class Lineup:
    """The entrants for one model at one precision. Their files are made only if they take part."""

    settings: Settings
    folder: Path
    weights: str
    precision: Precision

    def expect(self, weights: Path | Rounding | None = None, first: int = 0) -> Expectation:
        logprobs = reference(self.folder, weights)[first:]
        return Expectation({"logprobs": logprobs}, self.precision.tolerance)

    def expect_of_file(self, file_type: str, first: int = 0) -> Expectation:
        path = gguf_path(self.folder, file_type)
        make_in_subprocess(path, "gguf_files.write", self.folder, file_type)
        return self.expect(path if file_type in QUANTISED_FILES else None, first)

    def expect_of_own_format(self) -> Expectation:
        found = self.expect()
        if self.precision.bits > 8:
            return found
        usual = difference(self.expect(Rounding(self.precision.bits, 32)).outputs, found.outputs)
        return replace(found, tolerance=math.hypot(OWN_FORMAT_MARGIN * usual, found.tolerance))

    def pliant(self) -> Entrant:
        arguments = {"path": self.folder, "weights": self.weights}
        return Entrant(PLIANT, "pliant", OURS, arguments, prepare=self.expect_of_own_format)

    def pliant_on(self, file_type: str) -> Entrant:
        arguments = {"path": gguf_path(self.folder, file_type), "weights": None}
        prepare = partial(self.expect_of_file, file_type)
        return Entrant(f"{PLIANT} {file_type}", "pliant", OURS, arguments, prepare=prepare)

    def llama_cpp(self, file_type: str) -> list[Entrant]:
        given = {"path": gguf_path(self.folder, file_type), "threads": self.settings.threads}
        prepare = partial(self.expect_of_file, file_type, -CHECKED_STEPS)
        return [
            Entrant(name, "llama.cpp", "generate_llama_cpp.enter", given | more, prepare=prepare)
            for name, more in (
                (f"llama.cpp {file_type}", {"flash": False}),
                (f"llama.cpp {file_type}, flash", {"flash": True}),
            )
        ]

    def built(self, name: str, peer: str, kind: str | Rounding, **more: Any) -> Entrant:
        """A peer of one row, whose graph is built by the module generate_PEER."""
        path = self.folder.parent / f"{peer}-{kind}"

        def prepare() -> Expectation:
            make_in_subprocess(path, f"generate_{peer}.write", self.folder, kind)
            return self.expect(kind if isinstance(kind, Rounding) else None, -CHECKED_STEPS)

        arguments = {"path": path, "threads": self.settings.threads, **more}
        function = f"generate_{peer}.enter"
        return Entrant(name, peer, function, arguments, [*SHORT, DEEP], prepare=prepare)

    def graph_peers(self) -> list[Entrant]:
        """OpenVINO has the groups that its own compressor gives by default."""
        bits, openvino = self.precision.bits, partial(self.built, peer="openvino")
        if read_config(self.folder).family not in ("llama", "qwen3"):
            return []
        if bits == 16:
            return [openvino("OpenVINO", kind="bf16")]
        if bits == 32:
            return [
                self.built("ONNX Runtime", "onnx", "f32"),
                openvino("OpenVINO", kind="f32", exact=True),
            ]
        return [
            self.built("ONNX Runtime", "onnx", Rounding(bits, 32)),
            openvino("OpenVINO", kind=Rounding(bits, 128 if bits == 4 else 0)),
        ]

    def jax(self) -> list[Entrant]:
        if read_config(self.folder).family != "llama" or self.precision.bits < 16:
            return []
        prepare, given = partial(self.expect, first=-CHECKED_STEPS), {"weights": self.weights}
        return [Entrant(THROUGH_JAX, "jax", "generate_jax.enter", given, SHORT, prepare=prepare)]

    def pytorch(self) -> list[Entrant]:
        """Its decoder rewinds by cropping the cache, which a recurrent layer does not allow."""
        if self.precision.bits <= 8 or read_config(self.folder).family in RECURRENT:
            return []
        prepare = partial(self.expect, first=-CHECKED_STEPS)
        eager, *compiled = (
            replace(e, arguments=e.arguments | {"weights": self.weights}, prepare=prepare)
            for e in pytorch_entrants("generate_torch.enter", slow=True, measures=SHORT)
        )
        eager = replace(eager, measures=None if self.settings.long else SHORT, stoppable=True)
        return [eager, *compiled] if self.weights == "f32" or self.settings.long else [eager]


def contest(lineup: Lineup, chosen: list[str]) -> Contest:
    """Pliant's own format races every peer, and Pliant on a file races llama.cpp on that file."""
    settings, precision, own = lineup.settings, lineup.precision, lineup.weights in chosen
    files = [file_type for file_type in precision.file_types if file_type in chosen]
    entrants = [lineup.pliant()] if own else []
    entrants += map(lineup.pliant_on, files)
    for file_type in precision.file_types if own else files:
        entrants += lineup.llama_cpp(file_type)
    if own:
        entrants += lineup.graph_peers() + lineup.jax() + lineup.pytorch()

    names = [*SHORT, DEEP, ROWS] if settings.long or lineup.weights == "bf16" else SHORT
    measures = []
    for name in [MEASURES[key] for key in settings.only if key in MEASURES] or names:
        factors = {PREFILL: precision.prefill, ROWS: (1, 1)}.get(name, precision.decode)
        factor = factors[settings.matrix_unit]
        targets = [Target(factor), Target(1, [EAGER, INDUCTOR], BACKEND)]
        targets.append(Target(0.8, [PLIANT], THROUGH_JAX))
        for file_type in files:
            rivals = [entrant.name for entrant in lineup.llama_cpp(file_type)]
            targets.append(Target(factor, rivals, lineup.pliant_on(file_type).name))
        measures.append(Measure(name, "tokens/s", tokens_in(name), targets))
    name = f"generate, {settings.shape}, {lineup.weights}"
    return Contest(name, entrants, measures, precision.tolerance, {"folder": lineup.folder})


def contests(settings: Settings) -> Iterator[Contest]:
    folder, chosen = model_folder(settings.files, settings.shape), settings.weights or WEIGHTS
    for weights, precision in PRECISIONS.items():
        if {weights, *precision.file_types} & {*chosen}:
            if read_config(folder).family in RECURRENT and precision.bits < 32:
                precision = replace(precision, tolerance=RECURRENT_MARGIN * precision.tolerance)
            yield contest(Lineup(settings, folder, weights, precision), list(chosen))
