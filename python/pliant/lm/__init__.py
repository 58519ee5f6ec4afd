"""Language models from Hugging Face folders and GGUF files: load, generate, embed and train."""

from ._custom import ModelStep, define
from ._encoding import Classification, EncodeOptions
from ._generator import Adapter, Generation, Generator, MaskQuery, Sampling, Update
from ._loading import convert, load, merge
from ._model import Model
from ._serving import ServeOptions, Server
from ._text import Data, Example, Tokenized, Tokenizer
from ._trainer import Trainer, TrainerResult
from ._training import TrainOptions, TrainProgress

__all__ = [
    "Adapter",
    "Classification",
    "Data",
    "EncodeOptions",
    "Example",
    "Generation",
    "Generator",
    "MaskQuery",
    "Model",
    "ModelStep",
    "Sampling",
    "ServeOptions",
    "Server",
    "Tokenized",
    "Tokenizer",
    "TrainOptions",
    "TrainProgress",
    "Trainer",
    "TrainerResult",
    "Update",
    "convert",
    "define",
    "load",
    "merge",
]
