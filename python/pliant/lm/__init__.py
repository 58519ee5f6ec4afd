"""Language models from Hugging Face folders and GGUF files: load, generate, score and train."""

from ._generator import Generation, Generator, Sampling, Update
from ._loading import convert, load, merge
from ._model import Model
from ._text import Data, Example, Tokenizer
from ._training import TrainProgress

__all__ = [
    "Data",
    "Example",
    "Generation",
    "Generator",
    "Model",
    "Sampling",
    "Tokenizer",
    "TrainProgress",
    "Update",
    "convert",
    "load",
    "merge",
]
