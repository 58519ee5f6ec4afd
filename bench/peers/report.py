"""Ratios and their spread, set against the targets and printed."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from .contest import PLIANT, Contest, Measure, Target

FIRST_CALL, MEMORY = "first call", "peak memory"
SCALES = {"ms": 1e3, "us": 1e6}


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, float]:
    """Their time over ours, in the rounds that both took part in."""
    ratios = [a / b for a, b in zip(theirs, ours, strict=False)]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def ratio_text(found: dict[str, float]) -> str:
    spread = " ({least:.2f} to {most:.2f})" if found["least"] < found["most"] else ""
    return ("{median:.2f}x" + spread).format(**found)


def figure(measure: Measure, seconds: Sequence[float]) -> float:
    each = statistics.median(seconds) / measure.work
    return each * SCALES[measure.unit] if measure.unit in SCALES else 1 / each


def costs(entrants: dict[str, Any], measure: str) -> dict[str, list[float]]:
    if key := {FIRST_CALL: "first_call_seconds", MEMORY: "peak_mib"}.get(measure):
        return {name: [facts[key]] for name, facts in entrants.items()}
    return {n: f["seconds"][measure] for n, f in entrants.items() if measure in f["seconds"]}


def judge(contest: Contest, entrants: dict[str, Any]) -> list[dict[str, Any]]:
    """A verdict on each target whose subject, and at least one of whose rivals, took part."""

    def verdict(measure: str, target: Target, sweep: str | None = None) -> dict[str, Any] | None:
        cost = costs(entrants, measure)
        rivals = target.rivals_among(cost)
        if target.subject not in cost or not rivals:
            return None
        best = min(rivals, key=lambda name: statistics.median(cost[name]))
        found = ratio(cost[best], cost[target.subject])
        names = {"measure": measure, "sweep": sweep, "subject": target.subject, "rival": best}
        return names | found | {"target": target.factor, "met": found["median"] >= target.factor}

    verdicts = [verdict(m.name, target, m.sweep) for m in contest.measures for target in m.targets]
    verdicts += [verdict(FIRST_CALL, target) for target in contest.first_call]
    # Peak memory means little unless the timed inputs, which are the largest, have been run.
    if any(facts["seconds"] for facts in entrants.values()):
        verdicts += [verdict(MEMORY, target) for target in contest.memory]
    return [found for found in verdicts if found]


def show_verdicts(result: dict[str, Any], measure: str) -> None:
    for v in (v for v in result["targets"] if v["measure"] == measure):
        print(f"    {'met   ' if v['met'] else 'MISSED'} {measure}: {v['subject']} is", end=" ")
        print(f"{ratio_text(v)} against {v['rival']}; the target is {v['target']}x")


def show_measure(result: dict[str, Any], measure: Measure) -> None:
    cost = costs(result["entrants"], measure.name)
    first = next(iter(cost), "")
    if cost:
        print(f"  {measure.name + ', ' + measure.unit:42} {first}'s speed against it")
    for name, seconds in cost.items():
        against = "" if name == first else ratio_text(ratio(seconds, cost[first]))
        if len(seconds) < len(cost[first]):
            against += f", in {len(seconds)} of the rounds"
        print(f"    {name:28} {figure(measure, seconds):10.2f}  {against}".rstrip())
    show_verdicts(result, measure.name)


def show_sweep(result: dict[str, Any], measures: list[Measure]) -> None:
    verdicts = {v["measure"]: v for v in result["targets"] if v["sweep"] == measures[0].sweep}
    if not verdicts:
        return
    rates = {
        name: [figure(m, facts["seconds"][m.name]) for m in measures]
        for name, facts in result["entrants"].items()
    }
    ratios = [verdicts[m.name]["median"] for m in measures]
    print(f"  {measures[0].sweep}, {measures[0].unit}")
    print(f"    {'m':16}" + "".join(f"{m.size:6}" for m in measures))
    for name, row in rates.items():
        print(f"    {name:16}" + "".join(f"{rate:6.0f}" for rate in row))
    print(f"    {'against the best':16}" + "".join(f"{r:6.2f}" for r in ratios))
    drop, size = min(
        (b / a, m.size)
        for (a, b), m in zip(itertools.pairwise(rates[PLIANT]), measures[1:], strict=True)
    )
    mean, level = statistics.geometric_mean(ratios), sum(v["met"] for v in verdicts.values())
    print(f"    geometric mean {mean:.2f}x; level or ahead at {level} of {len(ratios)}", end="; ")
    print(f"Pliant's worst step is at m = {size}, to {drop:.2f} of the rate before")


def show(contest: Contest, result: dict[str, Any]) -> None:
    machine = "{gflops:.0f} GFLOP/s, {gb_per_second:.1f} GB/s".format(**result["ceilings"])
    if matrix_gflops := result["ceilings"]["matrix_gflops"]:
        machine += f", {matrix_gflops:.0f} GFLOP/s on the matrix unit"
    print(f"\n{contest.name} (ceilings afterwards: {machine})")
    print(f"  {'':30} difference  tolerance  compiles  peak MiB  first call, s")
    for name, facts in result["entrants"].items():
        line = "{difference:10.1e} {tolerance:10.1e} {compiles:9} {peak_mib:9.0f}"
        line += " {first_call_seconds:14.2f}"
        note = ", with code kept from an earlier run" if facts["reused_compiled_code"] else ""
        print(f"    {name:28} {line.format(**facts)}{note}")
    for failure in result["failures"]:
        print(f"    NOT TIMED: {failure}")
    for note in result["stopped"]:
        print(f"    TOO SLOW: {note}")
    show_verdicts(result, FIRST_CALL)
    show_verdicts(result, MEMORY)
    for sweep, measures in itertools.groupby(contest.measures, lambda measure: measure.sweep):
        if sweep:
            show_sweep(result, list(measures))
        else:
            for measure in measures:
                show_measure(result, measure)
    print(end="", flush=True)
