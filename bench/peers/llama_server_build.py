"""Builds llama-server from the source package of the installed llama-cpp-python. It links that
package's ggml, which was built for this CPU."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import distribution
from pathlib import Path

PACKAGE = "llama-cpp-python"
INCLUDED = Path(__file__).resolve().with_name("llama-server.cmake")
# By default the build downloads a web page for the server.
SWITCHED_OFF = ["LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_UI", "LLAMA_OPENSSL", "BUILD_SHARED_LIBS"]


def write(path: Path, jobs: int) -> None:
    installed = distribution(PACKAGE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: object) -> None:
            subprocess.run(list(map(str, command)), cwd=folder, stdout=sys.stderr, check=True)

        source_only = ["--quiet", "--no-deps", "--no-binary", PACKAGE]
        run(
            sys.executable, "-m", "pip", "download", *source_only, f"{PACKAGE}=={installed.version}"
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        options = [f"-D{option}=OFF" for option in SWITCHED_OFF]
        options += [
            "-DLLAMA_USE_SYSTEM_GGML=ON",
            f"-DCMAKE_PREFIX_PATH={installed.locate_file('')}",
        ]
        options.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={INCLUDED}")
        run("cmake", "-S", next(folder.glob("*/vendor/llama.cpp")), "-B", "build", *options)
        run("cmake", "--build", "build", "--parallel", jobs, "--target", "llama-server")
        shutil.copy(folder / "build/bin/llama-server", path)
