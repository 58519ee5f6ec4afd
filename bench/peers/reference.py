"""What a decoder should give: transformers' log-probabilities, in f32, on the very weights that
the decoder has. Only the rounding of activations and of the cache is then left to tolerate."""

from pathlib import Path

import numpy as np
import torch

from . import pytorch
from .generate import checked_ids
from .rounding import Rounding


def write(path: Path, folder: Path, weights: Path | Rounding | None) -> None:
    """`weights` is a GGUF file, or how the linear layers are rounded, or None for the folder's."""
    model = pytorch.load_model(folder, "f32").eval().requires_grad_(False)
    if isinstance(weights, Path):
        from .gguf_files import decoded_weights

        for name, array in decoded_weights(weights, folder).items():
            model.get_parameter(name).copy_(torch.from_numpy(array))
    elif weights:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):  # a new parameter, so a tied table is unchanged
                rounded = torch.from_numpy(weights.values(layer.weight.numpy()))
                layer.weight = torch.nn.Parameter(rounded, requires_grad=False)
            elif type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, which is transposed
                layer.weight.copy_(torch.from_numpy(weights.values(layer.weight.numpy().T).T))
    ids = torch.tensor(checked_ids(folder))
    logits = model(ids[None, :-1], use_cache=False).logits[0]
    np.save(path, logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy())
