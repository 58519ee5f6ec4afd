"""OpenVINO as an encoder, converted from transformers' model as optimum-intel does. Its int8 is
NNCF's static quantisation of weights and activations, which sentence-transformers offers."""

import threading
from pathlib import Path
from typing import Any

import openvino

from .contest import Entry
from .embed import BATCH_TOKENS, CHECKED_TEXTS, Forward, Task, peer_entry, sorted_batches

CALIBRATION_TEXTS = 64


def quantized(model: Any, task: Task) -> Any:
    import nncf

    texts = task.texts()[CHECKED_TEXTS:][:CALIBRATION_TEXTS]
    samples = [[batch.ids, batch.mask] for batch in sorted_batches(texts, BATCH_TOKENS[0])]
    return nncf.quantize(
        model,
        nncf.Dataset(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
    )


def write(path: Path, task: Task, folder: Path, weights: str) -> None:
    import torch

    from .embed_torch import Trunk

    batch = sorted_batches(task.texts()[:4], BATCH_TOKENS[-1])[0]
    example = torch.from_numpy(batch.ids), torch.from_numpy(batch.mask)
    model = openvino.convert_model(Trunk(folder, "f32"), example_input=example)
    path.mkdir()
    model = quantized(model, task) if weights == "int8" else model
    openvino.save_model(model, path / "model.xml", compress_to_fp16=False)


def enter(task: Task, folder: Path, threads: int, path: Path, floats: str) -> Entry:
    """`floats` is the precision of all that is not quantised, the weights included."""
    core = openvino.Core()

    def encoder(streams: int, threads: int) -> Forward:
        options = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * threads}
        model = core.compile_model(
            path / "model.xml", "CPU", options | {"INFERENCE_PRECISION_HINT": floats}
        )
        own = threading.local()

        def forward(ids: Any, mask: Any) -> Any:
            if not hasattr(own, "request"):
                own.request = model.create_infer_request()
            own.request.start_async([ids, mask], share_inputs=True)
            own.request.wait()
            return own.request.get_output_tensor().data

        return forward

    return peer_entry(encoder, task, folder, threads, f"OpenVINO {openvino.__version__}")
