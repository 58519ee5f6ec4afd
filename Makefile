# A thin front to CMake. Each target first installs whatever it lacks.
#
#   make              builds build/pliant
#   make libraries    builds the shared libraries, in build/lib
#   make install      installs the command, libraries and headers under PREFIX (/usr/local)
#   make demo         trains a small language model on the docs, and lets it write
#   make test         runs the C tests, which need no PyTorch and no models
#   make parquet      installs DuckDB, which reads Parquet; `make` does if it finds Python and pip
#   make wheel        builds the Python package's wheel, in build/dist
#   make test-python  tests that wheel in a Python environment of its own, with no PyTorch
#   make test-peers   compares with PyTorch, transformers and JAX, in another
#   make test-oldest-torch, make test-newest-torch
#                     run some tests of the PyTorch backend at each end of its range of versions
#   make test-previous-jax, make test-newest-jax
#                     run the tests of pliant.jax on the two latest releases of JAX
#   make test-julia   tests the Julia package and its example
#   make test-arm64   cross-compiles the kernel tests, and runs them under QEMU (Debian only)
#   make test-sanitizers  runs the C tests under AddressSanitizer and UBSan
#   make test-threads runs the tests of threads under ThreadSanitizer
#   make test-cuda    runs all CUDA tests on the stand-in, with NVIDIA's headers and compiler
#   make test-all     runs every check that needs no GPU; .ci/run has a quick share
#   make gpu-check    runs them on a GPU, and times workloads beside torch.compile; no network
#   make gpu-prefix   copies the libraries and the package that this needs to gpu-prefix/
#   make fuzz         fuzzes each parser briefly; FUZZ_FLAGS go to libFuzzer, and FUZZERS picks some
#   make bench        runs the benchmarks; BENCH_FLAGS=--help lists the options
#   make bench-peers  runs them in turn with PyTorch, JAX, llama.cpp, ONNX Runtime and OpenVINO
#   make lint         checks format, static analysis and layering; `make format` fixes the format
#   make clean        removes what was built

BUILD ?= build
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
JOBS ?= $(shell nproc)
CACHE_HOME := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
PEERS_ENV ?= $(CACHE_HOME)/pliant-peers
PYTHON_ENV ?= $(CACHE_HOME)/pliant-python
ARM64_ROOT ?= $(CACHE_HOME)/pliant-arm64
BENCH_ENV ?= $(CACHE_HOME)/pliant-bench
CUDA_ENV ?= $(CACHE_HOME)/pliant-cuda
DUCKDB_ENV ?= $(CACHE_HOME)/pliant-duckdb
JULIA_ENV ?= $(CACHE_HOME)/pliant-julia
GPU_PREFIX ?= gpu-prefix
PYTHON ?= python3
GPU_PYTHON ?= $(shell "$(PYTHON)" -c 'import sys; print(*sys.version_info[:2], sep=".")')
LINT_ENV ?= $(CACHE_HOME)/pliant-lint

# CMake reads this only for a new build folder.
export CMAKE_GENERATOR ?= $(if $(shell command -v ninja),Ninja,Unix Makefiles)
MAKEFLAGS += --no-print-directory

CONFIGURE = cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS) >/dev/null
COMPILE = MAKEFLAGS=-s cmake --build "$(BUILD)" --parallel $(JOBS)
ARM64_TESTS ?= base_scalar kernels_matmul kernels_quantized kernels_attention gradients_attention_kernels \
    gradients_cross_entropy_kernel passes_fusion runtime_store runtime_quantize
THREAD_TESTS ?= base_pool runtime_endurance lm_text_tokenizer lm_serve_server
FUZZ_FLAGS ?= -seed=1 -runs=20000 -max_total_time=10
ON_STAND_IN = LD_LIBRARY_PATH="$(abspath $(BUILD))/tests/stand_in"
PEER_TESTS ?= tests/peers tests/python/frameworks tests/python/torch tests/python/jax \
    $(addprefix tests/python/cuda/test_,torch_graphs.py jax_front.py optimize_front.py)
JAX_END_TESTS ?= tests/python/jax
TORCH_END_TESTS ?= $(addprefix tests/python/torch/test_,errors.py returned_views.py \
    sizes_0_and_1.py version.py kv_update.py::test_one_compile_and_no_fallback torch_docs.py)

.PHONY: test-oldest-torch test-newest-torch test-previous-jax test-newest-jax
.PHONY: all libraries julia install demo test wheel test-python test-peers test-julia test-arm64
.PHONY: test-cuda gpu-check gpu-prefix test-threads fuzz bench bench-peers lint format clean
.PHONY: test-sanitizers test-all parquet duckdb duckdb-if-at-hand
.PHONY: configure configure-tests tests stand-in peers peers-with-wheel linters
.NOTPARALLEL:

all: configure duckdb-if-at-hand
	@$(COMPILE) --target pliant_cli

libraries: configure
	@$(COMPILE) --target pliant_lm_shared

install: configure duckdb-if-at-hand
	@$(CONFIGURE) -DCMAKE_INSTALL_PREFIX="$$(realpath -m "$(PREFIX:~/%=$(HOME)/%)")"
	@$(COMPILE) --target installed
	cmake --install "$(BUILD)"

demo: all
	"$(BUILD)/pliant" demo $(wildcard README.md docs/*.md docs/*/*.md)

test: tests
	cd "$(BUILD)" && ctest --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_FLAGS)

test-sanitizers:
	@scripts/install-packages.sh sanitize
	@$(MAKE) test BUILD=build-sanitize CMAKE_FLAGS=-DPLIANT_SANITIZE=address,undefined

test-all: test test-python test-peers lint test-sanitizers test-threads test-cuda test-arm64 \
    test-julia test-oldest-torch test-newest-torch test-previous-jax test-newest-jax
	@$(MAKE) fuzz FUZZ_FLAGS=-max_total_time=60

wheel:
	@scripts/install-packages.sh build python wheel
	@scripts/python-env.sh "$(PYTHON_ENV)" tests/python/requirements.txt
	rm -rf "$(BUILD)/dist"
	"$(PYTHON_ENV)/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$(BUILD)/dist" \
	    --config-settings build-dir="$(BUILD)/wheel" .

test-python: wheel stand-in
	"$(PYTHON_ENV)/bin/python" -m pip uninstall --quiet --yes pliant
	"$(PYTHON_ENV)/bin/python" -m pip install --quiet "$(BUILD)"/dist/*.whl
	"$(PYTHON_ENV)/bin/pliant" --version
	"$(PYTHON_ENV)/bin/python" -m pytest tests/python --ignore=tests/python/cuda \
	    $(PEER_TESTS:%=--ignore=%)
	$(ON_STAND_IN) "$(PYTHON_ENV)/bin/python" -m pytest tests/python/cuda/test_dlpack.py

test-peers: tests peers-with-wheel
	$(foreach tests,$(PEER_TESTS),$(if $(findstring /cuda/,$(tests)),$(ON_STAND_IN)) \
	    "$(PEERS_ENV)/bin/python" -m pytest $(tests) &&) true

# conda-forge has the newest PyTorch only for a later Python.
test-newest-torch: export CONDA_PYTHON = 3.13
test-oldest-torch test-newest-torch: test-%-torch: wheel
	@scripts/python-env.sh "$(CACHE_HOME)/pliant-$*-torch" tests/python/torch/$*.txt \
	    "pytorch-cpu=$$(sed -n 's/^torch==//p' tests/python/torch/$*.txt)"
	"$(CACHE_HOME)/pliant-$*-torch/bin/python" -m pip install --quiet --force-reinstall --no-deps \
	    "$(BUILD)"/dist/*.whl
	"$(CACHE_HOME)/pliant-$*-torch/bin/python" -m pytest $(TORCH_END_TESTS)

# The latest releases of JAX need a later Python too.
# Flax 0.12.12, the newest, cannot import its nnx under JAX 0.12.2.
test-newest-jax: JAX_END_TESTS += --ignore=tests/python/jax/test_nnx.py -k 'not nnx'
test-previous-jax test-newest-jax: export CONDA_PYTHON = 3.13
test-previous-jax test-newest-jax: test-%-jax: wheel
	@scripts/python-env.sh "$(CACHE_HOME)/pliant-$*-jax" tests/python/jax/$*.txt pip
	"$(CACHE_HOME)/pliant-$*-jax/bin/python" -m pip install --quiet --force-reinstall --no-deps \
	    "$(BUILD)"/dist/*.whl
	"$(CACHE_HOME)/pliant-$*-jax/bin/python" -m pytest $(JAX_END_TESTS)

# The tests run most of their code once, so Julia is quicker to interpret it than to compile it.
test-julia: export PLIANT_LIBRARY_DIR = $(abspath $(BUILD))/lib
test-julia: export JULIA_DEPOT_PATH = $(abspath $(BUILD))/julia:
test-julia: all libraries julia
	"$$(scripts/find-julia.sh "$(JULIA_ENV)")" --startup-file=no --project=julia --threads=2 \
	    --optimize=0 --compile=min julia/test/runtests.jl $(JULIA_FILES)

test-arm64:
	@scripts/install-packages.sh build arm64
	@scripts/arm64-libraries.sh "$(ARM64_ROOT)"
	@cmake -S . -B "$(BUILD)/arm64" -DCMAKE_TOOLCHAIN_FILE=cmake/arm64.cmake \
	    -DARM64_ROOT="$(ARM64_ROOT)" -DPLIANT_TESTS=ON $(CMAKE_FLAGS) >/dev/null
	@MAKEFLAGS=-s cmake --build "$(BUILD)/arm64" --parallel $(JOBS) --target $(ARM64_TESTS)
	cd "$(BUILD)/arm64" && ctest --output-on-failure --no-tests=error --parallel $(JOBS) \
	    --tests-regex "^($$(echo $(ARM64_TESTS) | tr ' ' '|'))$$"

test-threads:
	@scripts/install-packages.sh build test sanitize
	@cmake -S . -B "$(BUILD)/threads" -DPLIANT_TESTS=ON -DPLIANT_SANITIZE=thread >/dev/null
	@MAKEFLAGS=-s cmake --build "$(BUILD)/threads" --parallel $(JOBS) --target $(THREAD_TESTS)
	cd "$(BUILD)/threads" && "$(CURDIR)/scripts/fixed-addresses.sh" ctest --output-on-failure \
	    --no-tests=error --parallel $(JOBS) --tests-regex "^($$(echo $(THREAD_TESTS) | tr ' ' '|'))$$"

test-cuda: tests
	@scripts/install-packages.sh python
	scripts/test-cuda.sh "$(BUILD)" $(JOBS) "$(CUDA_ENV)" $(CTEST_FLAGS)

gpu-prefix: wheel libraries
	@scripts/install-packages.sh build test
	scripts/gpu-prefix.sh "$(GPU_PREFIX)"
	scripts/gpu-prefix-fronts.sh "$(GPU_PREFIX)" "$(BUILD)" "$(PYTHON_ENV)/bin/python" $(GPU_PYTHON)

# A program that does not build fails only its own stages.
gpu-check:
	@cmake -S . -B "$(BUILD)/gpu" -DPLIANT_GPU_CHECK=ON -DCMAKE_BUILD_TYPE=Release \
	    -DCMAKE_PREFIX_PATH="$(abspath $(GPU_PREFIX))" >/dev/null
	-@MAKEFLAGS=-sk cmake --build "$(BUILD)/gpu" --parallel $(JOBS) \
	    $(if $(filter Ninja,$(CMAKE_GENERATOR)),-- -k 0)
	"$(PYTHON)" bench/gpu/check.py "$(BUILD)/gpu" --prefix "$(GPU_PREFIX)" $(GPU_FLAGS)

fuzz:
	@scripts/install-packages.sh build test fuzz
	@CC=clang cmake -S . -B "$(BUILD)/fuzz" -DPLIANT_TESTS=ON -DPLIANT_FUZZ=ON \
	    -DPLIANT_SANITIZE=address,undefined >/dev/null
	@MAKEFLAGS=-s cmake --build "$(BUILD)/fuzz" --parallel $(JOBS) --target fuzzers
	scripts/fixed-addresses.sh scripts/fuzz.sh "$(BUILD)/fuzz" $(JOBS) "$(FUZZ_FLAGS)" $(FUZZERS)

bench: configure
	@$(COMPILE) --target bench
	"$(BUILD)/bench/bench" --json "$(BUILD)/bench.json" $(BENCH_FLAGS)

bench-peers: wheel
	@scripts/install-packages.sh bench
	@CMAKE_ARGS='-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/bench/peers/llama-cpp.cmake"' \
	    scripts/python-env.sh "$(BENCH_ENV)" bench/peers/requirements.txt pytorch-cpu
	"$(BENCH_ENV)/bin/python" -m pip install --quiet --force-reinstall --no-deps "$(BUILD)"/dist/*.whl
	"$(BENCH_ENV)/bin/python" -m bench.peers --json "$(BUILD)/peers.json" $(BENCH_FLAGS)

# Configured apart, with every option on, so that clang-tidy sees every file.
lint: linters
	@scripts/install-packages.sh build test wheel
	@cmake -S . -B "$(BUILD)/lint" -DPLIANT_TESTS=ON -DPLIANT_PYTHON=ON \
	    -DPython_EXECUTABLE="$(LINT_ENV)/bin/python" >/dev/null
	@cmake --build "$(BUILD)/lint" --target source_identity >/dev/null
	@scripts/lint.sh check "$(LINT_ENV)" "$(BUILD)/lint" $(JOBS)

format: linters
	@scripts/lint.sh format "$(LINT_ENV)"

clean:
	rm -rf "$(BUILD)" build-sanitize

configure:
	@scripts/install-packages.sh build
	@$(CONFIGURE)

configure-tests:
	@scripts/install-packages.sh build test
	@$(CONFIGURE) -DPLIANT_TESTS=ON

tests: configure-tests duckdb-if-at-hand
	@$(COMPILE)

parquet:
	@scripts/install-packages.sh python wheel
	@$(MAKE) duckdb

duckdb:
	@scripts/python-env.sh "$(DUCKDB_ENV)" scripts/duckdb-requirements.txt
	@mkdir -p "$(BUILD)" && ln -sfn "$(DUCKDB_ENV)" "$(BUILD)/duckdb"

# Only Parquet needs it, so a machine with no Python or no network builds all the same.
duckdb-if-at-hand:
	@python3 -c 'import ensurepip' 2>/dev/null && PIP_RETRIES=0 $(MAKE) duckdb 2>/dev/null || \
	    echo "DuckDB is not installed. To read Parquet, run: make parquet" >&2

stand-in: configure-tests
	@$(COMPILE) --target cuda_stand_in

peers:
	@scripts/install-packages.sh browser
	@scripts/python-env.sh "$(PEERS_ENV)" tests/peers/requirements.txt pytorch-cpu

peers-with-wheel: peers wheel
	"$(PEERS_ENV)/bin/python" -m pip install --quiet --force-reinstall --no-deps "$(BUILD)"/dist/*.whl

julia:
	@scripts/find-julia.sh "$(JULIA_ENV)" >/dev/null

linters:
	@scripts/install-packages.sh lint
	@scripts/python-env.sh "$(LINT_ENV)" scripts/lint-requirements.txt
