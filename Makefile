PYTHON ?= python3
RESULTS ?= benchmarks/results
BIN := .venv/bin
NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# Keeps freed memory in the process, so that neither side of a CPU benchmark pays for page faults.
WARM_HEAP := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=20000000000

.PHONY: extension build test lint format bench gpu-check

# All that the extension needs, so it can compile while pip installs the rest.
.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "setuptools>=77,<81" wheel ninja pybind11
	touch $@

# `yolov5` is the tests' oracle and the benchmarks' peer. Its own pins would replace torch's dependencies.
# With no compiler, pip leaves the extension to `build`, which would otherwise compile it all again.
.venv/ready: .venv/tools pyproject.toml
	CXX=none $(BIN)/pip install -q --no-build-isolation --editable ".[dev]"
	$(BIN)/pip install -q --no-deps yolov5==7.0.14
	test "$$(uname)" != Linux -o -d .venv/triton-3.6 || $(BIN)/pip install -q --no-deps --target .venv/triton-3.6 triton==3.6.0
	touch $@

# Without make's flags, ninja uses every core.
extension: .venv/tools
	MAKEFLAGS= $(BIN)/python setup.py -q build_ext --inplace

build:
	$(MAKE) --no-print-directory -j2 .venv/ready extension

# The workers share cores, on which OpenMP's idle threads would otherwise spin.
# The tests start many Pythons, each of which would compile the package again without its bytecode.
test:
	$(MAKE) --no-print-directory -j2 lint extension
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: build
	$(WARM_HEAP) $(BIN)/yolo-kernels bench $(ARGS)

# Uses the Python at hand and installs nothing. With no PARTS it ends within nine minutes.
# PARTS holds names or patterns, such as "tests train-s-*": see docs/gpu-check.md.
gpu-check:
	set -f; $(PYTHON) -m benchmarks.gpu_check --results $(RESULTS) $(ARGS) $(PARTS)
