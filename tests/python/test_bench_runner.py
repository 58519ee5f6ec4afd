"""The rules of a contest in bench/peers, with entrants that give fixed outputs and times."""

import numpy as np
import pytest

from bench.peers import report, runner
from bench.peers.contest import PLIANT, Contest, Entrant, Expectation, Measure, Target
from bench.peers.rounding import Rounding, nibbles

RIGHT = np.arange(8.0)


class FakeWorker:
    """A worker whose seconds are None outlasts any limit, and takes 1000 without one."""

    def __init__(self, entrant, _compiled):
        self.entrant = entrant

    def ask(self, method, *_, limit=None):
        given = self.entrant.arguments
        if method == "time" and given["seconds"] is None and limit is not None:
            raise runner.TooSlowError(f"{self.entrant.name} was stopped")
        answers = {"start": ({"x": given["x"]}, 1), "time": given["seconds"] or 1000, "facts": {}}
        return answers.get(method)

    def close(self):
        pass


def entrant(name, seconds, x=RIGHT, **more):
    return Entrant(name, "peer", "", {"seconds": seconds, "x": x}, **more)


@pytest.fixture
def race(monkeypatch):
    monkeypatch.setattr(runner, "Worker", FakeWorker)

    def run(*entrants, targets=None):
        contest = Contest("test", entrants, [Measure("m", "ms", 1, targets or [Target(2)])], 0.01)
        result = runner.run(contest, 3, None, 30)
        rounds = {name: len(e["seconds"].get("m", [])) for name, e in result["entrants"].items()}
        return result | {"rounds": rounds, "verdicts": report.judge(contest, result["entrants"])}

    return run


@pytest.mark.parametrize("wrong", [RIGHT + 0.1, RIGHT[::-1], RIGHT[:7], RIGHT * np.nan])
def test_wrong_outputs_are_not_timed(race, wrong):
    result = race(entrant(PLIANT, 2), entrant("wrong", 1, wrong), entrant("near", 6, RIGHT + 0.01))
    assert result["rounds"] == {PLIANT: 3, "near": 3}
    assert [text.split()[0] for text in result["failures"]] == ["wrong"]
    assert [(v["rival"], v["median"], v["met"]) for v in result["verdicts"]] == [("near", 3, True)]


def test_an_entrant_with_other_weights_has_its_own_expectation(race):
    def prepare():
        return Expectation({"x": -RIGHT}, 0.01)

    result = race(
        entrant(PLIANT, 2, prepare=prepare),
        entrant("right", 0.5, -RIGHT, prepare=prepare),
        entrant("as Pliant", 1, prepare=prepare),
    )
    assert result["rounds"] == {"right": 3}
    assert len(result["failures"]) == 2 and not result["verdicts"]


def test_only_a_peer_that_cannot_matter_loses_rounds(race):
    peers = [entrant("best", 2), entrant("near", 3.9), entrant("far", 9), entrant("named", 9)]
    peers.append(entrant("compiler", 9, slow=True))
    result = race(entrant(PLIANT, 20), *peers, targets=[Target(1), Target(1, ["named"])])
    assert result["rounds"] == {name: 1 if name == "far" else 3 for name in result["entrants"]}
    assert [(v["rival"], v["met"]) for v in result["verdicts"]] == [
        ("best", False),
        ("named", False),
    ]


def test_a_slow_peer_is_stopped_only_if_another_was_faster(race):
    slow = entrant("slow", None, stoppable=True)
    assert race(entrant(PLIANT, 1), slow)["rounds"] == {PLIANT: 3, "slow": 3}
    result = race(entrant(PLIANT, 1), entrant("fast", 2), slow)
    assert result["rounds"] == {PLIANT: 3, "fast": 3, "slow": 0}
    assert len(result["stopped"]) == 1 and not result["failures"]


@pytest.mark.parametrize(("bits", "group", "size"), [(4, 32, 32), (4, 128, 64), (8, 0, 192)])
def test_rounding_errs_by_at_most_a_level(bits, group, size):
    matrix = np.random.default_rng(0).standard_normal((5, 192), np.float32)
    matrix[2] = 0
    levels, scales = Rounding(bits, group).levels(matrix)
    assert levels.shape == (5, 192 // size, size)
    assert (levels[[0, 1, 3, 4]].min(-1) == -(2 ** (bits - 1))).all()
    errors = np.abs(Rounding(bits, group).values(matrix) - matrix).reshape(levels.shape)
    assert (errors <= 1.1 * np.abs(scales)).all()


def test_nibbles_put_the_first_level_lowest():
    assert nibbles(np.array([1, -8, -1, 7], np.int8)).tolist() == [0x81, 0x7F]
