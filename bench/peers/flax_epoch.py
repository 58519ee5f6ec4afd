"""The flax-epoch workload: the same Flax code under pliant.jax.jit and jax.jit, on the train
workload's batches, each padded to its longest row. The first call is a whole first epoch."""

from collections.abc import Iterator

from .contest import PLIANT, Contest, Entrant, Settings, Target
from .train import EPOCH_BATCHES, measure

FUNCTION = "flax_epoch_model.enter"


def contests(_settings: Settings) -> Iterator[Contest]:
    entrants = [
        Entrant(PLIANT, "pliant", FUNCTION, {"compiler": "pliant"}),
        Entrant(
            f"{PLIANT}, attention_fn", "pliant", FUNCTION, {"compiler": "pliant", "fused": True}
        ),
        Entrant("jax.jit", "jax-padded", FUNCTION, {"compiler": "xla"}, slow=True),
    ]
    measures = [measure(EPOCH_BATCHES, [Target(1.5)])]
    yield Contest("flax-epoch", entrants, measures, 1e-2, first_call=[Target(10)])
