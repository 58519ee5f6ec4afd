"""What `make gpu-check` runs once it has built: the tests, compute-sanitizer, and three workloads
beside torch.compile. The peers compile while the tests run, and each timing has the GPU to itself.
Each stage has a time limit of its own, so one that fails or hangs hides no other.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# For each peer: Pliant's workload, and how far the results may be apart. The peers of `generate`
# round every activation to bf16.
PEERS = {
    "kv-update": ("kv-update", 0.01),
    "prefill": ("generate", 0.1),
    "decode": ("generate", 0.1),
    "train": ("train", 0.01),
}
TARGETS = {"kv-update prefill": 1.0, "kv-update step": 1.0, "generate decode": 1.5}

# Only memcheck gets tests that call cuBLASLt, whose kernels are not ours to answer for.
SANITIZED = [
    ("memcheck", "cuda_kernels", "*"),
    ("memcheck", "cuda_llama", "*"),
    ("memcheck", "cuda_state", "*"),
    ("racecheck", "cuda_kernels", "reductions*"),
    ("racecheck", "cuda_kernels", "attention*"),
    ("synccheck", "cuda_kernels", "reductions*"),
    ("synccheck", "cuda_kernels", "attention*"),
]


# The files of tests/python/cuda, and the packages that each needs beside Pliant's own.
PYTHON_TESTS = {
    "test_dlpack.py": [],
    "test_torch_graphs.py": ["torch"],
    "test_torch_on_gpu.py": ["torch"],
    "test_optimize_front.py": ["torch", "transformers"],
    "test_jax_front.py": ["jax"],
}

ROOT = Path(__file__).parents[2]

# Shares of the whole time: the most for one of Pliant's workloads, for one test, and for all tests.
WORKLOAD_SHARE, TEST_SHARE, TESTS_END = 0.1, 0.4, 0.85


class Stage(NamedTuple):
    name: str
    command: Sequence[str | Path]
    settings: dict[str, str]


def search_path(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))}


class Check:
    def __init__(self, given: argparse.Namespace, folder: str) -> None:
        self.build: Path = given.build.resolve()
        self.prefix: Path = given.prefix.resolve()
        self.folder, self.rehearses, self.seconds = folder, given.rehearse, given.seconds
        self.start = time.monotonic()
        self.outcomes: dict[str, str | None] = {}  # what went wrong in each stage
        self.left_out: dict[str, str] = {}  # what each lacks

    def seconds_left(self, share: float = 1) -> float:
        return float(max(self.start + share * self.seconds - time.monotonic(), 1))

    def run(self, stage: Stage, share: float) -> str | None:
        """The command's output, or None if it failed."""
        limit, problem = min(share * self.seconds, self.seconds_left(TESTS_END)), None
        # Files, since a pipe would stay open for as long as any child of the command did.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                with subprocess.Popen(
                    stage.command,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    env=os.environ | stage.settings,
                    start_new_session=True,
                ) as child:
                    try:
                        problem = f"exit status {child.returncode}" if child.wait(limit) else None
                    finally:
                        with contextlib.suppress(ProcessLookupError):
                            os.killpg(child.pid, signal.SIGKILL)
            except subprocess.TimeoutExpired:
                problem = f"not done in {limit:.0f} s"
            except OSError as error:
                problem = str(error)
            out.seek(0)
            err.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (out, err))
        if problem:
            print(f"---- {stage.name} ----\n{output[-3000:]}{errors[-3000:]}", flush=True)
        self.outcomes[stage.name] = problem
        return None if problem else output

    def time_pliant(self, workload: str) -> dict[str, Any]:
        size = ["small"] if self.rehearses else []
        command = [str(self.build / "gpu_workloads"), workload, self.folder, *size]
        output = self.run(Stage(f"Pliant's {workload}", command, {}), WORKLOAD_SHARE)
        times: dict[str, Any] = json.loads(output or "{}")
        if times.get("compiles", 1) != 1:
            self.outcomes[f"Pliant's {workload}"] = f"{times['compiles']} compiles"
        return times

    def c_tests(self) -> list[Stage]:
        ctest = ["ctest", "--test-dir", str(self.build), "-C", "cuda", "-L", "cuda"]
        listing = self.run(
            Stage("finding the tests", [*ctest, "--show-only=json-v1"], {}), TEST_SHARE
        )
        stages = []
        for test in json.loads(listing)["tests"] if listing else []:
            properties = {item["name"]: item["value"] for item in test["properties"]}
            settings = dict(setting.split("=", 1) for setting in properties["ENVIRONMENT"])
            settings["PLIANT_CACHE_DIR"] = os.environ["PLIANT_CACHE_DIR"]
            if test["name"] == "cuda_server":
                settings |= search_path(
                    "LD_LIBRARY_PATH", self.prefix / "server", self.prefix / "lib"
                )
            # ctest gives no command for a program that was not built.
            command = test.get("command", [self.build / "tests" / test["name"]])
            stages.append(Stage(test["name"], command, settings))
        return stages

    def front_tests(self) -> list[Stage]:
        stages, libraries = [], search_path("LD_LIBRARY_PATH", self.prefix / "lib")
        sys.path.append(str(self.prefix / "python"))
        settings = libraries | search_path("PYTHONPATH", self.prefix / "python")
        settings |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
        folder = ROOT / "tests/python/cuda"
        pytest = [sys.executable, "-m", "pytest", "-q", f"--confcutdir={folder}"]
        for name, needs in PYTHON_TESTS.items():
            absent = [x for x in ("pliant", "pytest", *needs) if not importlib.util.find_spec(x)]
            if absent:
                self.left_out[name] = " and ".join(absent)
            else:
                stages.append(Stage(name, [*pytest, str(folder / name)], settings))
        if not shutil.which("julia"):
            self.left_out["front.jl"] = "julia"
            return stages
        julia = ["julia", "--startup-file=no", "--compile=min", f"--project={ROOT}/julia"]
        settings = libraries | {"PLIANT_LIBRARY_DIR": str(self.prefix / "julia")}
        return [*stages, Stage("front.jl", [*julia, f"{ROOT}/tests/cuda/front.jl"], settings)]

    def sanitized_tests(self) -> list[Stage]:
        home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        sanitizer = shutil.which("compute-sanitizer") or str(home / "bin/compute-sanitizer")
        command = [sanitizer, "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
        return [
            Stage(
                f"{tool} of {program} {tests}",
                [*command, tool, str(self.build / "tests" / program)],
                {"CMOCKA_TEST_FILTER": tests},
            )
            for tool, program, tests in ([] if self.rehearses else SANITIZED)
        ]

    def test(self, pattern: str) -> None:
        """Four cores are left for the peers, which compile meanwhile."""
        stages = [*self.sanitized_tests(), *self.front_tests(), *self.c_tests()]
        chosen = [stage for stage in stages if re.search(pattern, stage.name)]
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) - len(PEERS), 1)) as pool:
            list(pool.map(lambda stage: self.run(stage, TEST_SHARE), chosen))

    def start_peer(self, name: str) -> subprocess.Popen[str]:
        script, device = (
            Path(__file__).with_name("torch_peer.py"),
            "cpu" if self.rehearses else "cuda",
        )
        command = [sys.executable, str(script), name, self.folder, device]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def hear(self, name: str, peer: subprocess.Popen[str]) -> dict[str, Any]:
        """The peer's next report. One that has none in time is ended."""
        assert peer.stdout
        has_spoken = select.select([peer.stdout], [], [], self.seconds_left())[0]
        line = peer.stdout.readline() if has_spoken else ""
        if not line.startswith("{"):
            self.outcomes[f"torch.compile's {name}"] = "failed" if has_spoken else "out of time"
            peer.kill()
            return {}
        report: dict[str, Any] = json.loads(line)
        return report

    def time_peer(self, name: str, peer: subprocess.Popen[str], distance: float) -> dict[str, Any]:
        self.outcomes[f"{name} agrees with PyTorch, at a distance of {distance:.1e}"] = (
            None if distance <= PEERS[name][1] else f"more than {PEERS[name][1]}"
        )
        assert peer.stdin
        peer.stdin.close()
        return self.hear(name, peer)


def compare(check: Check, pattern: str) -> None:
    workloads = [name for name in ("kv-update", "generate", "train") if re.search(pattern, name)]
    ours = {name: check.time_pliant(name) for name in workloads}
    peers = {name: check.start_peer(name) for name in PEERS if ours.get(PEERS[name][0])}
    check.test(pattern)
    ready = {name: check.hear(name, peer) for name, peer in peers.items()}

    print(f"\n{next((times['device'] for times in ours.values() if times), 'No device')}\n")
    print("| Workload | Pliant, us | torch.compile, us | Ratio | Target | Compiling, s |")
    print("|---|---|---|---|---|---|")
    for name, peer in peers.items():
        theirs = check.time_peer(name, peer, ready[name]["distance"]) if ready[name] else {}
        peer.kill()
        peer.wait()
        workload = PEERS[name][0]
        for measure, seconds in theirs.items():
            row, own = f"{workload} {measure}", ours[workload]
            ratio, target = seconds / own[measure], TARGETS.get(row)
            print(
                f"| {row} | {own[measure] * 1e6:.1f} | {seconds * 1e6:.1f} | {ratio:.2f} | "
                f"{target or ''} | {own['compile seconds']:.1f} and "
                f"{ready[name]['compile seconds']:.1f} |"
            )
            if target and not check.rehearses:
                check.outcomes[f"the target for {row}"] = None if ratio >= target else "missed"
    for workload, times in ours.items():
        print(f"\nPliant's {workload}, in seconds: {json.dumps(times)}", end="")


def report(check: Check) -> None:
    print("\n")
    for stage, absent in check.left_out.items():
        print(f"NOT RUN {stage}: this machine lacks {absent}")
    for stage, problem in sorted(check.outcomes.items(), key=lambda item: bool(item[1])):
        print(f"FAILED  {stage}: {problem}" if problem else f"passed  {stage}")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--prefix", type=Path, default="gpu-prefix", help="of `make gpu-prefix`")
    parser.add_argument("--only", default="", help="a regular expression for the stages to run")
    parser.add_argument("--seconds", type=float, default=480, help="after which stages fail")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the stand-in, to test this script"
    )
    given = parser.parse_args()
    if given.rehearse:
        os.environ["LD_LIBRARY_PATH"] = str(given.build.resolve() / "tests/stand_in")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PLIANT_CACHE_DIR"] = f"{folder}/cache"
        check = Check(given, folder)
        try:
            compare(check, given.only)
        finally:
            report(check)
    return not any(check.outcomes.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
