PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
SMOL := HuggingFaceTB/SmolLM2-135M
BENCHMARKS := $(basename $(notdir $(shell grep -l __main__ benchmarks/*.py)))

.PHONY: demo test test-pretend-gpu reference bench gpu-check

demo: .venv/product
	$(BIN)/tailrace study $(SMOL) $(SMOL)-Instruct facts runs/demo

test: .venv/dev .venv/seaweedfs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q engine jobs kernels store tailrace
	$(PYTEST)
	$(MAKE) test-pretend-gpu

test-pretend-gpu: .venv/dev
	$(PYTEST) -p tests.pretend_gpu.plugin -m gpu $$(grep -rlE 'mark\.gpu|GPUS' tests --include='test_*.py')

reference: .venv/product
	$(BIN)/python -m tailrace.cli.reference > docs/reference.md

bench: .venv/dev
	set -e; for name in $(filter-out blind_% gpu_% vllm_%,$(BENCHMARKS)); do \
		$(BIN)/python -m benchmarks.$$name; done

# It installs nothing and needs no network: it runs in .venv if there is one, or else on PYTHON.
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(PARTS)

# torch goes first, or a package that depends on it would choose another build.
.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/product
	$(INSTALL) --editable '.[dev]'
	touch $@

# A real S3 server, from conda-forge. Without micromamba, the test that needs it is skipped.
.venv/seaweedfs: | .venv/product
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge seaweedfs; fi

include tests/vllm/vllm.mk
