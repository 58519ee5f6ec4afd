"""Language models from Hugging Face folders: load, generate, score and train."""

from ._model import Generation, Model, TrainProgress, load
from ._text import Tokenizer

__all__ = ["Generation", "Model", "Tokenizer", "TrainProgress", "load"]
