PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SMOL := HuggingFaceTB/SmolLM2-135M
BENCHMARKS := $(basename $(notdir $(shell grep -l __main__ tests/benchmarks/*.py)))

.PHONY: demo test bench gpu-check

demo: .venv/product
	$(BIN)/tailrace study $(SMOL) $(SMOL)-Instruct facts runs/demo

test: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

bench: .venv/dev
	set -e; for name in $(filter-out gpu_% vllm_%,$(BENCHMARKS)); do \
		$(BIN)/python -m tests.benchmarks.$$name; done

# Uses the Python that it is given and installs nothing, so that it runs on a machine with no network.
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
	$(PYTHON) -m pytest -m gpu $$(grep -rl mark.gpu tests --include='test_*.py')
	set -e; for name in $(filter gpu_%,$(BENCHMARKS)); do $(PYTHON) -m tests.benchmarks.$$name; done

# torch goes first, or a package that depends on it would choose another build.
.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/product
	$(INSTALL) --editable '.[dev]'
	touch $@

include tests/vllm/vllm.mk
