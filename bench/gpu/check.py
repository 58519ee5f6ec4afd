"""What `make gpu-check` runs once it has built: the tests, compute-sanitizer, and three workloads
beside torch.compile. The peers compile while the tests run, and each timing has the GPU to itself.
"""

import argparse
import importlib.util
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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


class Check:
    def __init__(self, build: Path, folder: str, rehearses: bool, seconds: float) -> None:
        self.build, self.folder, self.rehearses = build, folder, rehearses
        self.deadline = time.monotonic() + seconds
        self.outcomes: dict[str, str | None] = {}  # what went wrong in each stage

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1)

    def run(self, stage: str, *command: str | Path) -> str | None:
        """The command's output, or None if it failed."""
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=self.seconds_left(), check=False
            )
            problem = f"exit status {done.returncode}" if done.returncode else None
            if problem:
                print(f"---- {stage} ----\n{done.stdout[-3000:]}{done.stderr[-2000:]}", flush=True)
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        self.outcomes[stage] = problem
        return None if problem else done.stdout

    def time_pliant(self, workload: str) -> dict[str, Any]:
        size = ["small"] if self.rehearses else []
        program = self.build / "gpu_workloads"
        output = self.run(f"Pliant's {workload}", program, workload, self.folder, *size)
        times: dict[str, Any] = json.loads(output or "{}")
        if times.get("compiles", 1) != 1:
            self.outcomes[f"Pliant's {workload}"] = f"{times['compiles']} compiles"
        return times

    def test(self) -> None:
        jobs = str(max((os.cpu_count() or 1) // 2, 1))
        ctest = ["ctest", "--test-dir", str(self.build), "--output-on-failure", "--no-tests=error"]
        tier = ["-R", "cuda_device"] if self.rehearses else ["-C", "cuda"]
        self.run("the tests", *ctest, "--parallel", jobs, *tier)

    def test_python(self) -> None:
        """Only if this Python has the package: building that needs more than the libraries do."""
        if self.rehearses or not all(map(importlib.util.find_spec, ("pliant", "pytest"))):
            print("The Python package is not installed here, so its tests are left out.")
            return
        tests = Path(__file__).parents[2] / "tests/python/cuda"
        self.run("the Python package's tests", sys.executable, "-m", "pytest", tests)

    def sanitize(self, tool: str, program: str, tests: str) -> None:
        home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        sanitizer = shutil.which("compute-sanitizer") or home / "bin/compute-sanitizer"
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        stage = f"{tool} of {program} {tests}"
        self.run(stage, sanitizer, *options, self.build / "tests" / program, tests)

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


def compare(check: Check) -> None:
    ours = {name: check.time_pliant(name) for name in ("kv-update", "generate", "train")}
    peers = {name: check.start_peer(name) for name in PEERS if ours[PEERS[name][0]]}
    check.test()
    check.test_python()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: check.sanitize(*job), [] if check.rehearses else SANITIZED))
    ready = {name: check.hear(name, peer) for name, peer in peers.items()}

    print(f"\n{next((times['device'] for times in ours.values() if times), 'No device')}\n")
    print("| Workload | Pliant, us | torch.compile, us | Ratio | Target | Compiling, s |")
    print("|---|---|---|---|---|---|")
    for name, peer in peers.items():
        theirs = check.time_peer(name, peer, ready[name]["distance"]) if ready[name] else {}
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


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--seconds", type=float, default=400, help="after which stages fail")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the stand-in, to test this script"
    )
    given = parser.parse_args()
    if given.rehearse:
        os.environ["LD_LIBRARY_PATH"] = str(given.build.resolve() / "tests/stand_in")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PLIANT_CACHE_DIR"] = f"{folder}/cache"
        check = Check(given.build, folder, given.rehearse, given.seconds)
        compare(check)
    print("\n")
    for stage, problem in check.outcomes.items():
        print(f"FAILED  {stage}: {problem}" if problem else f"passed  {stage}")
    return not any(check.outcomes.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
