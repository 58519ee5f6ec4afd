"""What a decoder should give: transformers' log-probabilities, in f32, on the very weights that
the decoder has. Only the rounding of activations and of the cache is then left to tolerate."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import pytorch
from .generate import checked_ids
from .rounding import Rounding


def round_linear_layers(model: Any, rounding: Rounding) -> None:
    def rounded(matrix: Any) -> Any:
        return torch.from_numpy(rounding.values(matrix.numpy()))

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):  # a new parameter, so a tied table is unchanged
            layer.weight = torch.nn.Parameter(rounded(layer.weight), requires_grad=False)
        elif type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, which is transposed
            layer.weight.copy_(rounded(layer.weight.T).T)
        elif name.endswith(".experts"):
            for matrix in (matrix for stack in layer.parameters() for matrix in stack):
                matrix.copy_(rounded(matrix))


def write(path: Path, folder: Path, weights: Path | Rounding | None) -> None:
    """`weights` is a GGUF file, or how the linear layers are rounded, or None for the folder's."""
    model = pytorch.load_model(folder, "f32").eval().requires_grad_(False)
    if isinstance(weights, Path):
        from .gguf_files import decoded_weights

        # Loading puts the experts into transformers' own stacks.
        state = {name: torch.from_numpy(x) for name, x in decoded_weights(weights, folder).items()}
        model = type(model).from_pretrained(
            None, config=model.config, state_dict=state, dtype=torch.float32
        )
    elif weights:
        round_linear_layers(model, weights)
    ids = torch.tensor(checked_ids(folder))
    with torch.no_grad():
        logits = model(ids[None, :-1], use_cache=False).logits[0]
    np.save(path, logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy())
