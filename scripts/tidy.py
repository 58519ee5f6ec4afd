"""Runs clang-tidy on each C file that has changed since it last passed.

A file counts as unchanged if its preprocessed text, comments included, its flags, the checks and
clang-tidy's version are those of an earlier pass. So a change to a header checks all its users.

Usage: tidy.py BUILD JOBS PASSES_FOLDER
"""

import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def fingerprint(entry: dict[str, str], checks: bytes) -> str:
    words = shlex.split(entry["command"])
    flags = words[: words.index("-o")]
    text = subprocess.run(
        [*flags, "-E", "-C", "-dD", "-P", entry["file"]],
        cwd=entry["directory"],
        capture_output=True,
        check=True,
    ).stdout
    whole = checks + entry["command"].encode() + text
    # Another clone of the same source has the same fingerprints.
    return hashlib.sha256(whole.replace(bytes(ROOT), b"")).hexdigest()


def check(build: str, passes: Path, checks: bytes, entry: dict[str, str]) -> bool:
    record = passes / fingerprint(entry, checks)
    if record.exists():
        return True
    done = subprocess.run(
        ["clang-tidy", "--quiet", "-p", build, entry["file"]], capture_output=True, check=False
    )
    if done.returncode == 0:
        record.touch()
    else:
        sys.stdout.buffer.write(done.stdout + done.stderr)
    return done.returncode == 0


def main(build: str, jobs: str, passes: str) -> bool:
    Path(passes).mkdir(parents=True, exist_ok=True)
    checks = subprocess.check_output(["clang-tidy", "--version"])
    checks += (ROOT / ".clang-tidy").read_bytes() + (ROOT / "tests/.clang-tidy").read_bytes()
    listed = json.loads(Path(build, "compile_commands.json").read_bytes())
    entries = {entry["file"]: entry for entry in listed}.values()
    with ThreadPoolExecutor(int(jobs)) as pool:
        return all(list(pool.map(partial(check, build, Path(passes), checks), entries)))


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
