"""TrainState and language models under mpirun. Each test starts this file again as its ranks."""

import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pliant
from pliant import nn

MPIRUN = pathlib.Path(__file__).parents[2] / "scripts/mpirun-here.sh"
needs_mpi = pytest.mark.skipif(not shutil.which("mpicc"), reason="there is no MPI to build with")

ROWS = np.random.default_rng(0).normal(size=(12, 4)).astype("f4")
CLASSES = np.arange(12) % 3


def launch(ranks, job, *arguments):
    words = [MPIRUN, "-n", str(ranks), sys.executable, __file__, job.__name__, *arguments]
    return subprocess.run(words, capture_output=True, text=True)


def assert_succeeds(done):
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr


def loss(layer, x, targets):
    return nn.cross_entropy(layer(x), targets).sum(), len(targets)


def new_state(**options):
    optimizer = pliant.optim.SGD(0.5, momentum=0.9)
    return pliant.TrainState(nn.Linear.create(4, 3, seed=0), optimizer, **options)


def assert_same(state, alone):
    for name in "weight", "bias":
        got, wanted = getattr(state.params, name), getattr(alone.params, name)
        assert np.linalg.norm(got - wanted) <= 1e-5 * np.linalg.norm(wanted)


def three_batches_and_two(world, folder):
    """Rank 1 runs out of batches first, and takes part with an empty one."""
    state, alone = new_state(communicator=world, shard_optimizer=True), new_state()
    for first, middle, last in (0, 1, 4), (4, 7, 9), (9, 12, 12):
        own = slice(middle, last) if world.rank else slice(first, middle)
        result = state.step(loss, ROWS[own], CLASSES[own])
        wanted = alone.step(loss, ROWS[first:last], CLASSES[first:last])
        assert result.loss == pytest.approx(wanted.loss, rel=1e-5)
    assert_same(state, alone)
    assert state.cache.info["misses"] == 1
    assert world.sum(state.info["optimizer_bytes"]) == alone.info["optimizer_bytes"]
    assert world.sum([[world.rank, 1]]).tolist() == [[1, 2]]

    with pytest.raises(TypeError if world.rank else pliant.Error, match="cannot be traced"):
        state.step(loss, ROWS, object() if world.rank else CLASSES)
    with pytest.raises(pliant.ArgumentError, match=r"rank 1: .*9"):
        state.step(loss, ROWS[:1], np.int64([9 * world.rank]))
    assert_same(state, alone)

    path = pathlib.Path(folder, "state.safetensors")
    state.save(path, b"note")
    assert new_state().load(path) == state.load(path) == b"note"
    with pytest.raises(pliant.Error, match="absent"):
        state.load(path if world.rank else "absent")


@needs_mpi
def test_two_ranks_give_the_weights_of_one_process(tmp_path):
    assert_succeeds(launch(2, three_batches_and_two, tmp_path))


def one_rank_goes(world, how):
    state = new_state(communicator=world)
    for step in range(3):
        if world.rank == 1 and step == 2:
            if how == "raises":
                raise KeyError("the rank's own fault")
            return
        state.step(loss, ROWS, CLASSES)


@needs_mpi
@pytest.mark.parametrize(
    ("how", "message"), [("returns", "rank 1 has left"), ("raises", "the rank's own fault")]
)
def test_a_rank_that_goes_ends_the_job(how, message):
    done = launch(2, one_rank_goes, how)
    assert done.returncode != 0 and message in done.stderr


def language_model(world, folder):
    records = [list(range(1, length)) for length in (9, 3, 6, 4, 7)]
    losses = {}
    for communicator in world, None:
        model = pliant.lm.load(folder, from_scratch=True, threads=world.threads)
        found = losses[communicator] = []
        summary = model.train(
            records,
            batch_size=2,
            optimizer="sgd",
            learning_rate=0.1,
            communicator=communicator,
            on_step=lambda progress, found=found: found.append(world.sum(progress.loss)),
        )
        assert summary["ranks"] == (world.ranks if communicator else 1)
    assert len(losses[None]) == 3 and losses[world] == pytest.approx(losses[None], rel=1e-5)


@needs_mpi
def test_a_language_model(tmp_path):
    config = {"model_type": "llama", "vocab_size": 10, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_succeeds(launch(2, language_model, tmp_path))


def two_of_three(world):
    from mpi4py import MPI

    part = pliant.Communicator(MPI.COMM_WORLD.Split(world.rank // 2))
    assert part.sum(world.rank) == (1 if world.rank < 2 else 2)
    with pytest.raises(pliant.ArgumentError, match="not of an MPI communicator"):
        pliant.Communicator(MPI.COMM_NULL)
    group = MPI.COMM_WORLD.Split(world.rank // 2)
    with pytest.raises(pliant.ArgumentError, match="intercommunicator"):
        pliant.Communicator(group.Create_intercomm(0, MPI.COMM_WORLD, 2 if world.rank < 2 else 0))


@needs_mpi
def test_a_communicator_of_mpi4py():
    assert_succeeds(launch(3, two_of_three))


def test_with_no_launcher_the_world_is_this_process():
    world = pliant.world()
    assert (world.rank, world.ranks, world.sum(2)) == (0, 1, 2) and world is pliant.world()
    assert new_state(communicator=world, shard_optimizer=True).step(loss, ROWS, CLASSES).targets
    with pytest.raises(pliant.ArgumentError, match=r"expected a pliant\.Communicator"):
        new_state(communicator=2)
    with pytest.raises(pliant.ArgumentError, match="expected an mpi4py communicator"):
        pliant.Communicator(None)


if __name__ == "__main__":
    globals()[sys.argv[1]](pliant.world(), *sys.argv[2:])
    if pliant.world().rank == 0:
        print("passed")
